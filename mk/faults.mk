# Tests that inject faults, and the chaos run.

TEST_LIBS_engine_faults_test := $(foreach name,malloc calloc reallocarray strdup strndup pthread_create \
	clock_gettime,-Xlinker --wrap=$(name))

.PHONY: chaos
chaos: build support ## run transfers through nginx under random faults: MINUTES=2 SEED=n
	@$(RUN_LUA) spec/chaos/main.lua $(or $(MINUTES),2) $(SEED)

FUZZED := spec/pool/json_spec.lua spec/pool/scanner_spec.lua spec/pool/fuzz_spec.lua spec/pool/types_spec.lua spec/policy/zone_spec.lua spec/trace/read_spec.lua

.PHONY: fuzz
fuzz: ## feed the parsers seeded random input, under ASan and UBSan
	@$(MAKE) spec-asan T='$(FUZZED)'
