# Policies: the Lua files that are built into the sandbox, and libcistern-lua, which runs them for C programs.

POLICY_LUA := lua/sandbox/prelude.lua $(wildcard lua/cistern/base/*.lua lua/cistern/policy/*.lua)

# The assembler reads them, which the compiler's own lists of dependencies do not show.
$(foreach kind,$(RUNTIMES) openresty plain asan tsan,$(BUILD)/obj/$(kind)/lua/sandbox/environment.o): $(POLICY_LUA)

LIBRARIES += cistern-lua
PUBLIC_HEADERS += lua/sandbox/include/cistern-lua.h
PC_REQUIRES_cistern-lua := cistern
LUA_LIBS_lua5.4 ?= $(call package_libs,lua5.4)

POLICY_SOURCES := $(call sources,lua/sandbox lua/sandbox/runner) lua/common/json.c lua/common/numbers.c
# libcistern exports only its public API. These helpers keep no state, and are written on that API.
POLICY_HELPERS := $(addprefix $(BUILD)/obj/core/base/,fail.o text.o value.o)

build: $(BUILD)/libcistern-lua.so

$(BUILD)/libcistern-lua.so.$(ABI): $(POLICY_SOURCES:%.c=$(BUILD)/obj/lua5.4/%.o) $(POLICY_HELPERS) \
		$(BUILD)/libcistern.so
	$(call link,$(OPTIMIZE) $(SHARED) -Xlinker -soname=$(@F) -Xlinker --no-undefined $(BESIDE),\
		-L$(BUILD) -lcistern $(LUA_LIBS_lua5.4) -pthread -lm)

# The C test of the runner, which has it compiled in, so that the sanitizers see it.
TEST_CFLAGS_policy_test := -Ilua/sandbox/include
TEST_LIBS_policy_test = $(LUA_LIBS_lua5.4)
define policy_test_rules
$(POLICY_SOURCES:%.c=$(BUILD)/obj/$(1)/%.o): private FLAGS += $$(LUA_CFLAGS_lua5.4)
$(BUILD)/test/$(1)/policy_test: $(POLICY_SOURCES:%.c=$(BUILD)/obj/$(1)/%.o)
endef
$(foreach variant,plain asan tsan,$(eval $(call policy_test_rules,$(variant))))
