# The library and the Lua modules, as they are shipped.

VERSION := $(shell sed -n 's/.*define CISTERN_VERSION "\(.*\)"/\1/p' core/include/cistern.h)
ABI := 0
SONAME := libcistern.so.$(ABI)

# What `make install` installs. A library NAME has a rule for $(BUILD)/libNAME.so.$(ABI).
LIBRARIES := cistern
PUBLIC_HEADERS := $(wildcard core/include/*.h)
HEADER_PARTS := $(wildcard core/include/cistern/*.h)

CORE_SOURCES := $(wildcard core/*.c core/*/*.c)
CORE := $(CORE_SOURCES:%.c=$(BUILD)/obj/%.o)
# $(call sources,FOLDER...) lists their C files. $(call modules,RUNTIME...) lists the C modules for Lua.
sources = $(wildcard $(1:%=%/*.c))
modules = $(foreach runtime,$(1),$(addprefix $(BUILD)/$(runtime)/cistern/,core.so simulator.so))

BINDING_SOURCES := $(call sources,lua/common lua/sandbox lua/sandbox/runner lua/binding lua/binding/*)
SIMULATOR_SOURCES := $(call sources,lua/common lua/sandbox lua/simulator)
# The simulator drives the pool's logic, which is private, so it links that again. None of it keeps state for
# the process: threads, forks and real pools stay in core.so, beside it.
POOL_LOGIC := $(filter-out core/base/process.c core/base/thread.c,\
	$(call sources,core/base core/options core/metrics core/pool)) core/budget/share.c core/budget/demand.c

# Calls within one library bind directly, so that they can be inlined across files.
OPTIMIZE = $(CFLAGS) $(LTO) -fno-plt -fno-semantic-interposition
# nodelete: lua_close unloads a module, though its threads may still be running.
# build-id: nginx's master tells by it that the module was upgraded.
SHARED := -shared -Wl,--build-id -Wl,-z,nodelete -Wl,-Bsymbolic-functions
# Has the loader look for our other libraries in the same directory.
BESIDE = -Xlinker -rpath='$$ORIGIN'

# $(call compile,FLAGS) and $(call link,FLAGS,LIBRARIES) are whole recipes.
define compile
@mkdir -p $(@D)
$(Q)$(CC) $(FLAGS) $(1) -MMD -MP -c $< -o $@
endef

define link
@mkdir -p $(@D)
@echo "link $@"
$(Q)$(CC) $(1) $(LDFLAGS) $(filter %.o,$^) $(filter %.a,$^) $(2) -o $@
endef

.PHONY: build library FORCE
library: $(BUILD)/libcistern.so ## build libcistern alone, which needs no Lua
build: $(BUILD)/libcistern.so $(call modules,$(RUNTIMES)) ## build libcistern and the Lua modules

# Rewritten only when the settings change, which then rebuilds every object.
SETTINGS := $(BUILD)/obj/settings
$(SETTINGS): FORCE
	@mkdir -p $(@D)
	@echo '$(CC) $(FLAGS) $(OPTIMIZE) $(LDFLAGS)' > $@.new
	@cmp -s $@.new $@ && rm $@.new || mv $@.new $@

$(BUILD)/obj/%.o: %.c $(SETTINGS)
	$(call compile,$(OPTIMIZE))

# Where libpq looks for the system's service file.
%/core/pg/environment.o: private FLAGS += -DCS_PG_SYSCONFDIR='"$(PQ_SYSCONFDIR)"'

$(BUILD)/$(SONAME): $(CORE)
	$(call link,$(OPTIMIZE) $(SHARED) -Xlinker -soname=$(SONAME),$(LIBS))

$(BUILD)/lib%.so: $(BUILD)/lib%.so.$(ABI)
	$(Q)ln -sf $(<F) $@

define runtime_rules
$(BUILD)/obj/$(1)/%.o: %.c $(SETTINGS)
	$$(call compile,$$(OPTIMIZE) $$(LUA_CFLAGS_$(1)))

$(BUILD)/$(1)/cistern/core.so: $(CORE) $(BINDING_SOURCES:%.c=$(BUILD)/obj/$(1)/%.o)
	$$(call link,$$(OPTIMIZE) $$(SHARED),$$(LIBS))

$(BUILD)/$(1)/cistern/simulator.so: $(POOL_LOGIC:%.c=$(BUILD)/obj/%.o) \
		$(SIMULATOR_SOURCES:%.c=$(BUILD)/obj/$(1)/%.o) $(BUILD)/$(1)/cistern/core.so
	$$(call link,$$(OPTIMIZE) $$(SHARED) $$(BESIDE),-L$$(@D) -l:core.so -pthread -lm)
endef
$(foreach runtime,$(RUNTIMES),$(eval $(call runtime_rules,$(runtime))))
