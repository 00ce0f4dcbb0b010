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
