# C tests and specs. A C test NAME_test can have TEST_CFLAGS_NAME_test and TEST_LIBS_NAME_test of its own.

VARIANTS := plain asan tsan
VARIANT_plain := -O1 -g -DCS_CHECKED
VARIANT_asan := $(VARIANT_plain) -fno-omit-frame-pointer -fsanitize=address,undefined -fno-sanitize-recover=all
VARIANT_tsan := $(VARIANT_plain) -fsanitize=thread

C_TESTS := $(patsubst spec/core/%.c,%,$(wildcard spec/core/*_test.c))
C_TEST_HELPERS := $(filter-out %_test.c,$(wildcard spec/core/*.c spec/core/*/*.c))

# Tests link against an archive, so each takes only the parts that it uses, and can replace one with a fake.
define variant_rules
$(BUILD)/obj/$(1)/%.o: %.c $(SETTINGS)
	$$(call compile,$$(VARIANT_$(1)) -Ispec/core $$(TEST_CFLAGS_$$(*F)))

$(BUILD)/test/$(1)/core.a: $(patsubst %.c,$(BUILD)/obj/$(1)/%.o,$(C_TEST_HELPERS) $(CORE_SOURCES))
	@mkdir -p $$(@D)
	$(Q)rm -f $$@ && $(AR) qcs $$@ $$^

$(BUILD)/test/$(1)/%_test: $(BUILD)/obj/$(1)/spec/core/%_test.o $(BUILD)/test/$(1)/core.a
	$$(call link,$$(VARIANT_$(1)),$$(TEST_LIBS_$$(@F)) -lcmocka $$(LIBS))
endef
$(foreach variant,$(VARIANTS),$(eval $(call variant_rules,$(variant))))

SPECS := $(sort $(shell find spec -name '*_spec.lua'))
# The slowest go first, so that no core is left idle at the end.
SPECS := $(filter spec/release/%,$(SPECS)) $(filter-out spec/release/%,$(SPECS))
SAN ?= plain
LUA ?= $(RUNTIMES)
# Specs spend much of their time waiting, so more of them run than there are cores.
TEST_JOBS ?= $(shell expr $(JOBS) + 1)
RUN_TESTS = $(RUN_PREFIX) $(RUN_LUA) spec/support/run.lua --jobs=$(TEST_JOBS) --runtimes='$(LUA)' \
	$(if $(FILTER),--filter='$(FILTER)') $(if $(TIMEOUT),--timeout=$(TIMEOUT))

ALL_C_TESTS := $(foreach variant,$(VARIANTS),$(C_TESTS:%=$(BUILD)/test/$(variant)/%))
CHOSEN_C_TESTS := $(foreach variant,$(SAN),$(addprefix $(BUILD)/test/$(variant)/,\
	$(if $(T),$(addsuffix _test,$(T:_test=)),$(C_TESTS))))
CHOSEN_SPECS := $(if $(T),$(filter $(T) $(addsuffix /%,$(T:/=)),$(SPECS)),$(SPECS))

# Other files add what their specs need built: `test-programs: $(BUILD)/something`.
.PHONY: test test-programs ctest spec
test-programs: build support

test: test-programs $(ALL_C_TESTS) ## run every test
	@$(RUN_TESTS) $(SPECS) $(ALL_C_TESTS)

ctest: support $(CHOSEN_C_TESTS) ## run C tests: T=pool SAN="plain asan tsan"
	@$(RUN_TESTS) --verbose $(CHOSEN_C_TESTS)

spec: test-programs ## run specs: T="FILE-or-DIRECTORY..." LUA=luajit FILTER=pattern
	@$(RUN_TESTS) --verbose $(CHOSEN_SPECS)

# The interpreters are not instrumented, so the sanitizer is preloaded. It would report their leaks as well.
.PHONY: spec-asan
spec-asan: packages ## run specs on a module built with ASan and UBSan; takes what `spec` takes
	@$(MAKE) spec BUILD=$(BUILD)/asan LTO= CFLAGS='$(VARIANT_asan)' \
		RUN_PREFIX="ASAN_OPTIONS=detect_leaks=0 LD_PRELOAD=$$($(CC) -print-file-name=libasan.so)"
