# Policies: the Lua files that are built into the sandbox.

POLICY_LUA := lua/binding/policy/prelude.lua $(wildcard lua/cistern/policy/*.lua)

# The assembler reads them, which the compiler's own lists of dependencies do not show.
$(foreach kind,$(RUNTIMES) asan tsan,$(BUILD)/obj/$(kind)/lua/binding/policy/environment.o): $(POLICY_LUA)
