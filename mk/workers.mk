# The worker pool's tests, examples and benchmarks.

TEST_LIBS_workers_faults_test := -Wl,--wrap=pthread_create,--wrap=malloc,--wrap=calloc

# The examples link against the shared libraries, as a user's program does.
EXAMPLE_LIBS = -L$(BUILD) -Wl,-rpath,'$$ORIGIN/..' -pthread

$(BUILD)/examples/exam-server: $(BUILD)/obj/examples/exam-server/server.o \
	$(BUILD)/obj/examples/exam-server/exam.o $(BUILD)/libcistern.so
	$(call link,$(OPTIMIZE),$(EXAMPLE_LIBS) -lcistern)

$(BUILD)/examples/exam-load: $(BUILD)/obj/examples/exam-server/load.o
	$(call link,$(OPTIMIZE))

$(BUILD)/obj/examples/embed/embed.o $(BUILD)/obj/lint/examples/embed/embed.o: \
	private FLAGS += -Ilua/sandbox/include
$(BUILD)/examples/embed: $(BUILD)/obj/examples/embed/embed.o $(BUILD)/libcistern-lua.so $(BUILD)/libcistern.so
	$(call link,$(OPTIMIZE),$(EXAMPLE_LIBS) -lcistern-lua -lcistern)

.PHONY: c-examples
c-examples: $(addprefix $(BUILD)/examples/,exam-server exam-load embed) ## build the C examples, in build/examples

test-programs bench-programs: c-examples
