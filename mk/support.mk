# The native parts of spec/support, which the tests, the demo and the benchmarks share.

# Runs a Lua 5.4 script that can require cistern, spec.support.* and bench.*.
RUN_LUA = CISTERN_BUILD='$(abspath $(BUILD))' LUA_CPATH='$(abspath $(BUILD))/lua5.4/?.so;;' \
	LUA_PATH='$(CURDIR)/lua/?.lua;$(CURDIR)/lua/?/init.lua;$(CURDIR)/?.lua;$(CURDIR)/?/init.lua;;' exec lua5.4

.PHONY: support
support: $(BUILD)/support/proxy $(foreach runtime,$(RUNTIMES),$(addprefix $(BUILD)/support/$(runtime)/,system.so observer.so))

$(BUILD)/support/proxy: $(BUILD)/obj/spec/support/native/proxy.o
	$(call link,$(OPTIMIZE),-lm)

define support_rules
$(BUILD)/support/$(1)/%.so: $(BUILD)/obj/$(1)/spec/support/native/%.o
	$$(call link,$$(OPTIMIZE) $$(SHARED),$$(PQ_LIBS))
endef
$(foreach runtime,$(RUNTIMES),$(eval $(call support_rules,$(runtime))))
