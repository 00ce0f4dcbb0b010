# Tests that inject faults, and the chaos run.

TEST_LIBS_engine_faults_test := $(foreach name,malloc calloc reallocarray strdup strndup pthread_create \
	clock_gettime,-Xlinker --wrap=$(name))
TEST_LIBS_record_test := $(foreach name,calloc realloc reallocarray pwrite clock_gettime,-Xlinker --wrap=$(name))

.PHONY: chaos
ifeq ($(SAN),asan)
chaos: packages
	@$(MAKE) chaos SAN=plain BUILD=$(BUILD)/asan LTO= CFLAGS='$(VARIANT_asan)' \
		RUN_PREFIX="ASAN_OPTIONS=detect_leaks=0 LD_PRELOAD=$$($(CC) -print-file-name=libasan.so)"
else
chaos: build support ## run the whole API under random faults: MINUTES=2 SEED=n SAN=asan BASELINE_DIR=checkout
	$(if $(filter-out plain,$(SAN)),$(error SAN must be plain or asan))
	@$(RUN_PREFIX) $(RUN_LUA) spec/chaos/main.lua $(or $(MINUTES),2) $(SEED)
endif

FUZZED := spec/pool/json_spec.lua spec/pool/scanner_spec.lua spec/pool/fuzz_spec.lua spec/pool/types_spec.lua spec/policy/zone_spec.lua spec/trace/read_spec.lua spec/trace/fuzz_spec.lua

.PHONY: fuzz
fuzz: ## feed the parsers seeded random input, under ASan and UBSan
	@$(MAKE) spec-asan T='$(FUZZED)'
