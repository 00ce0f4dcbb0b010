# Tests that inject faults, and the chaos run.

TEST_LIBS_engine_faults_test := $(foreach name,malloc calloc reallocarray strdup strndup pthread_create \
	clock_gettime,-Xlinker --wrap=$(name))

.PHONY: chaos
chaos: build support ## run transfers through nginx under random faults: MINUTES=2 SEED=n
	@$(RUN_LUA) spec/chaos/main.lua $(or $(MINUTES),2) $(SEED)
