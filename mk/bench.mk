# The demo and the benchmarks.

BENCH_PROGRAMS := $(patsubst bench/programs/%.c,$(BUILD)/bench/%,$(wildcard bench/programs/*.c))

$(BUILD)/bench/%: $(BUILD)/obj/bench/programs/%.o $(CORE)
	$(call link,$(OPTIMIZE),$(LIBS))

# Other files add what their benchmarks need built: `bench-programs: $(BUILD)/something`.
.PHONY: bench bench-programs
bench-programs: build support $(BENCH_PROGRAMS)

bench: bench-programs ## run the benchmarks, or some: ONLY="name..."
	@$(RUN_LUA) bench/run.lua $(ONLY)

.PHONY: demo
demo: build support ## play the night of a sale against the example shop
	@$(RUN_LUA) examples/shop/demo/run.lua
