# Installs what the goals on the command line need, before anything is compiled. scripts/setup has the sets.

NEEDS_library := library
NEEDS_build := library build
NEEDS_install := $(NEEDS_build)
NEEDS_install-lua := $(NEEDS_build)
NEEDS_install-openresty := library openresty
NEEDS_support := $(NEEDS_build) servers
NEEDS_demo := $(NEEDS_support) demo
NEEDS_bench := $(NEEDS_support) bench
NEEDS_test := $(NEEDS_support) test
NEEDS_ctest := $(NEEDS_test)
NEEDS_spec := $(NEEDS_test)
NEEDS_spec-asan := $(NEEDS_test)
NEEDS_fuzz := $(NEEDS_test)
NEEDS_chaos := $(NEEDS_test)
NEEDS_test-newest := $(NEEDS_test) conda
NEEDS_lint := $(NEEDS_build) lint
NEEDS_ci-packages := $(NEEDS_test) $(NEEDS_lint)
NEEDS_format := lint
NEEDS_rock := rock

.PHONY: packages ci-packages
ci-packages: packages lint-tools
packages:
	@CC='$(firstword $(CC))' scripts/setup $(foreach goal,$(or $(MAKECMDGOALS),build),$(NEEDS_$(goal)))

$(SETTINGS): | packages
