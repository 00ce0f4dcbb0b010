# Formatters and static checks. F="FILE-or-DIRECTORY..." narrows them.

LINT_ROOTS := $(or $(F),$(wildcard core lua spec bench examples scripts))
C_FILES := $(sort $(shell find $(LINT_ROOTS) -name '*.[ch]'))
LUA_FILES := $(sort $(shell find $(LINT_ROOTS) -name '*.lua' -o -path lua/bin/cistern))

# Debian 12 packages neither of these tools. Those on PATH win; otherwise they come from conda-forge.
TOOLS ?= $(CACHE)/lint
TOOL_VERSIONS := stylua=2.5 lua-language-server=3.17
WITH_TOOLS = PATH="$$PATH:$(TOOLS)/bin"

.PHONY: lint format lint-tools lint-format lint-luacheck lint-types lint-layers lint-c
lint: ## check formatting, warnings, types and layers: F="FILE-or-DIRECTORY..."
	@$(MAKE) --keep-going --output-sync lint-format lint-luacheck lint-types lint-layers lint-c
	@echo "lint: clean"

lint format: lint-tools
lint-tools: packages
	@$(WITH_TOOLS); { command -v stylua && command -v lua-language-server; } >/dev/null || { \
		echo "Installing $(TOOL_VERSIONS) from conda-forge into $(TOOLS), unless you put them on PATH"; \
		scripts/setup conda && micromamba create -y -p '$(TOOLS)' -c conda-forge $(TOOL_VERSIONS); }

format: ## format the C and Lua files: F="FILE-or-DIRECTORY..."
	$(if $(C_FILES),@clang-format -i $(C_FILES))
	$(if $(LUA_FILES),@$(WITH_TOOLS) stylua $(LUA_FILES))

lint-format:
	$(if $(C_FILES),@clang-format --dry-run -Werror $(C_FILES))
	$(if $(LUA_FILES),@$(WITH_TOOLS) stylua --check $(LUA_FILES))

lint-luacheck:
	$(if $(LUA_FILES),@luacheck --quiet --no-color --codes $(LUA_FILES))

lint-types:
	$(if $(filter lua/%,$(LUA_FILES)),@$(WITH_TOOLS) lua-language-server --check=lua --checklevel=Warning \
		--configpath='$(CURDIR)/.luarc.json' --logpath='$(abspath $(BUILD))/luals' \
		--metapath='$(abspath $(BUILD))/luals/meta')

lint-layers:
	@lua5.4 scripts/layers.lua

# Compiling leaves an object and its dependencies, so only what changed is checked again. Some of gcc's
# warnings need the optimizer.
LINT_FLAGS = -O2 -Werror -Ispec/core $(TEST_CFLAGS_$(*F))
lint-c: $(patsubst %.c,$(BUILD)/obj/lint/%.o,$(filter %.c,$(C_FILES))) \
	$(patsubst %.c,$(BUILD)/obj/lint-luajit/%.o,$(filter lua/%.c,$(C_FILES)))

$(BUILD)/obj/lint/%.o: %.c .clang-tidy $(SETTINGS)
	$(call compile,$(LINT_FLAGS) $(LUA_CFLAGS_lua5.4))
	$(Q)clang-tidy --quiet $< -- $(FLAGS) $(LINT_FLAGS) $(LUA_CFLAGS_lua5.4) -w -fno-caret-diagnostics

$(BUILD)/obj/lint-luajit/%.o: %.c $(SETTINGS)
	$(call compile,$(LINT_FLAGS) $(LUA_CFLAGS_luajit))
