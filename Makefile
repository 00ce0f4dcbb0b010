# Settings that every part of the build shares. The rules are in mk/, one file to a topic; `make help` lists them.

.DEFAULT_GOAL := build
.DELETE_ON_ERROR:
.SECONDARY:
.SUFFIXES:

# Your own settings, such as `LTO :=` for quicker links. Git ignores the file.
-include local.mk

JOBS ?= $(shell nproc)
ifeq ($(MAKELEVEL),0)
MAKEFLAGS += -j$(JOBS)
endif
MAKEFLAGS += --no-print-directory

BUILD ?= build
CFLAGS ?= -O2 -g
# Only gcc can be relied on to have its linker plugin installed.
LTO ?= $(if $(findstring Free Software,$(shell $(CC) --version)),-flto=auto)
RUNTIMES := lua5.4 luajit
# Tools from conda-forge are kept here, across checkouts.
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/cistern

# V=1 shows each command in full.
Q := $(if $(V),,@)

# Asked for only when a recipe runs, by which time the packages are installed.
package_cflags = $(patsubst -I%,-isystem %,$(shell pkg-config --cflags $(1)))
package_libs = $(shell pkg-config --libs $(1))
# A libpq that is not the system's: PQ_DIR, or PQ_INCDIR and PQ_LIBDIR. LuaRocks passes them even when it has only
# found the system's, and then pkg-config knows better.
PQ_LIBDIR ?= $(if $(PQ_DIR),$(PQ_DIR)/lib)
PQ_INCDIR ?= $(or $(PQ_DIR),$(PQ_LIBDIR)/..)/include
ifneq ($(filter-out /lib /lib64 /usr/lib /usr/lib64 /lib/%-linux-gnu /usr/lib/%-linux-gnu,$(abspath $(PQ_LIBDIR))),)
PQ_HEADER := $(firstword $(wildcard $(foreach folder,. postgresql pgsql,$(PQ_INCDIR)/$(folder)/libpq-fe.h)))
PQ_CFLAGS ?= -isystem $(abspath $(dir $(or $(PQ_HEADER),$(error libpq-fe.h is not in $(PQ_INCDIR): set PQ_INCDIR))))
PQ_LIBS ?= -lpq
PQ_PREFIX := $(abspath $(or $(PQ_DIR),$(PQ_LIBDIR)/..))
override LDFLAGS += -L$(abspath $(PQ_LIBDIR)) -Xlinker -rpath=$(abspath $(PQ_LIBDIR))
endif
PQ_PREFIX ?= $(shell pkg-config --variable=prefix libpq)
PQ_SYSCONFDIR ?= $(shell '$(PQ_PREFIX)/bin/pg_config' --sysconfdir 2>/dev/null)
PQ_CFLAGS ?= $(call package_cflags,libpq)
PQ_LIBS ?= $(call package_libs,libpq)
LUA_CFLAGS_lua5.4 ?= $(call package_cflags,lua5.4)
LUA_CFLAGS_luajit ?= $(call package_cflags,luajit)

FLAGS = -std=c11 -D_GNU_SOURCE -fPIC -fvisibility=hidden -pthread -Wall -Wextra \
	-Icore/include -Icore -Ilua $(PQ_CFLAGS) $(CPPFLAGS)
LIBS = $(PQ_LIBS) -pthread -lm -ldl

# build.mk comes first, since the others use its lists of sources.
include mk/build.mk $(filter-out mk/build.mk,$(sort $(wildcard mk/*.mk)))

.PHONY: help clean
help: ## list these targets
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/\1|\2/p' Makefile mk/*.mk | awk -F'|' '{ printf "  %-14s %s\n", $$1, $$2 }'

clean: ## remove everything that was built
	rm -rf $(BUILD)

-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)
