# Installing and packing.

PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
INCLUDEDIR ?= $(PREFIX)/include
BINDIR ?= $(PREFIX)/bin

PC_DESCRIPTION_cistern := A PostgreSQL connection pool and a worker thread pool
PC_DESCRIPTION_cistern-lua := Lua policies for cistern's pools

.PHONY: install install-lua install-openresty uninstall-openresty rock rock-build rock-install

# Expanded late, since files that are included after this one may add to LIBRARIES.
.SECONDEXPANSION:
install: $$(addprefix install-lib,$$(LIBRARIES)) ## install the C libraries, headers and pkg-config files: PREFIX=
	install -D -m 644 -t '$(DESTDIR)$(INCLUDEDIR)' $(PUBLIC_HEADERS)
	install -D -m 644 -t '$(DESTDIR)$(INCLUDEDIR)/cistern' $(HEADER_PARTS)
	@if [ -z '$(DESTDIR)' ] && [ "$$(id -u)" = 0 ]; then PATH="$$PATH:/sbin" ldconfig; fi

install-lib%: $(BUILD)/lib%.so.$(ABI)
	install -D $< '$(DESTDIR)$(LIBDIR)/lib$*.so.$(VERSION)'
	@ln -sf lib$*.so.$(VERSION) '$(DESTDIR)$(LIBDIR)/$(<F)'
	@ln -sf $(<F) '$(DESTDIR)$(LIBDIR)/lib$*.so'
	@printf '%s\n' 'prefix=$(PREFIX)' 'libdir=$(LIBDIR)' 'includedir=$(INCLUDEDIR)' '' \
		'Name: $*' "Description: $(PC_DESCRIPTION_$*)" 'Version: $(VERSION)' 'Requires: $(PC_REQUIRES_$*)' \
		'Cflags: -I$${includedir}' 'Libs: -L$${libdir} -l$*' > $(BUILD)/$*.pc
	install -D -m 644 -t '$(DESTDIR)$(LIBDIR)/pkgconfig' $(BUILD)/$*.pc

# $(call install_module,RUNTIME,DIRECTORY FOR LUA,DIRECTORY FOR C). An earlier version's files go first, or they
# could be found in place of the new ones.
define install_module
rm -rf '$(2)/cistern'
cd lua && find cistern -type f -exec install -D -m 644 {} '$(2)/{}' ';'
install -D -t '$(3)/cistern' $(call modules,$(1))
endef

install-lua: $(call modules,$(RUNTIMES)) ## install the Lua modules and the command without LuaRocks
	$(call install_module,lua5.4,$(DESTDIR)$(PREFIX)/share/lua/5.4,$(DESTDIR)$(PREFIX)/lib/lua/5.4)
	$(call install_module,luajit,$(DESTDIR)$(PREFIX)/share/lua/5.1,$(DESTDIR)$(PREFIX)/lib/lua/5.1)
	install -D lua/bin/cistern '$(DESTDIR)$(BINDIR)/cistern'

OPENRESTY ?= /usr/local/openresty
OPENRESTY_ROOT = $(abspath $(OPENRESTY))
OPENRESTY_HEADERS = $(OPENRESTY_ROOT)/luajit/include/luajit-2.1
LUA_CFLAGS_openresty = -isystem '$(OPENRESTY_HEADERS)'
$(eval $(call runtime_rules,openresty))
# The command gets its own copy, outside nginx's paths, so that it replaces nothing of the site's.
export ARGPARSE ?= /usr/share/lua/5.1/argparse.lua

ifneq ($(filter install-openresty,$(MAKECMDGOALS)),)
ifeq ($(wildcard $(OPENRESTY_HEADERS)/luajit.h),)
$(error there is no OpenResty in $(OPENRESTY), as luajit/include/luajit-2.1/luajit.h is missing: set OPENRESTY)
endif
ifneq ($(origin ARGPARSE),file)
$(if $(wildcard $(ARGPARSE)),,$(error there is no file $(ARGPARSE): set ARGPARSE to the path of argparse.lua))
endif
endif

install-openresty: $(call modules,openresty) ## install the Lua modules and the command into OpenResty: OPENRESTY=
	$(call install_module,openresty,$(DESTDIR)$(OPENRESTY_ROOT)/site/lualib,$(DESTDIR)$(OPENRESTY_ROOT)/site/lualib)
	install -D -m 644 '$(ARGPARSE)' '$(DESTDIR)$(OPENRESTY_ROOT)/site/cistern/argparse.lua'
	install -D scripts/cistern-on-openresty '$(DESTDIR)$(OPENRESTY_ROOT)/bin/cistern'
	@[ '$(DESTDIR)$(BINDIR)' -ef '$(DESTDIR)$(OPENRESTY_ROOT)/bin' ] || \
		{ (umask 022 && mkdir -p '$(DESTDIR)$(BINDIR)') && \
			ln -sfv '$(OPENRESTY_ROOT)/bin/cistern' '$(DESTDIR)$(BINDIR)/cistern'; } || \
		echo 'cistern is installed, but for that link: put $(OPENRESTY_ROOT)/bin on PATH, or set BINDIR' >&2

uninstall-openresty: ## remove what install-openresty installed; takes the same settings
	rm -rf $(foreach path,site/lualib/cistern site/cistern bin/cistern,'$(DESTDIR)$(OPENRESTY_ROOT)/$(path)')
	@[ "$$(readlink '$(DESTDIR)$(BINDIR)/cistern')" != '$(OPENRESTY_ROOT)/bin/cistern' ] || \
		rm -v '$(DESTDIR)$(BINDIR)/cistern'

# LuaRocks calls the next two targets, with its interpreter and directories in ROCK_*.
ifdef ROCK_LUA
ROCK_LUA_VERSION := $(shell '$(ROCK_LUA)' -e 'print(jit and "LuaJIT" or _VERSION)')
ROCK_COMMAND := lua/bin/cistern
ifeq ($(ROCK_LUA_VERSION),Lua 5.4)
ROCK_RUNTIME := lua5.4
LUA_CFLAGS_lua5.4 := -isystem '$(ROCK_LUA_INCDIR)'
else ifeq ($(ROCK_LUA_VERSION),LuaJIT)
ROCK_RUNTIME := luajit
LUA_CFLAGS_luajit := $(if $(wildcard $(ROCK_LUA_INCDIR)/luajit.h),-isystem '$(ROCK_LUA_INCDIR)',$(LUA_CFLAGS_luajit))
else ifeq ($(ROCK_LUA_VERSION),Lua 5.1)
# LuaJIT shares Lua 5.1's tree, and Debian's LuaRocks names the plain interpreter for it.
ROCK_RUNTIME := luajit
ROCK_COMMAND := scripts/cistern-on-luajit
else
$(error cistern runs on Lua 5.4 and LuaJIT, but LuaRocks is set to $(ROCK_LUA_VERSION); pass --lua-version)
endif

rock-build: $(call modules,$(ROCK_RUNTIME))

rock-install:
	$(call install_module,$(ROCK_RUNTIME),$(ROCK_LUADIR),$(ROCK_LIBDIR))
	install -D $(ROCK_COMMAND) '$(ROCK_BINDIR)/cistern'
endif

ROCK := cistern-$(VERSION)-1
ROCK_URL ?= git+file://$(CURDIR)

rock: packages ## pack the last commit as a source rock, in build/
	@mkdir -p $(BUILD)
	sed 's|url = "git+file://."|url = "$(ROCK_URL)"|' rockspec/$(ROCK).rockspec > $(BUILD)/$(ROCK).rockspec
	cd $(BUILD) && rm -f $(ROCK).src.rock && luarocks pack $(ROCK).rockspec
