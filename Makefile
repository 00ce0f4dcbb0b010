BUILD ?= build
CFLAGS ?= -O2 -g
FLAGS := -std=c11 -D_GNU_SOURCE -fPIC -fvisibility=hidden -pthread -Wall -Wextra -MMD -MP \
	-Icore/include -Icore -Ilua $(shell pkg-config --cflags libpq)
LIBS := $(shell pkg-config --libs libpq) -pthread -lm -ldl
SHARED := -shared -Wl,-z,nodelete

CORE := $(patsubst %.c,$(BUILD)/obj/%.o,$(wildcard core/*/*.c))
BINDING := $(wildcard lua/binding/*.c lua/binding/*/*.c)

.PHONY: build
build: $(BUILD)/libcistern.so $(BUILD)/lua5.4/cistern/core.so $(BUILD)/luajit/cistern/core.so

$(BUILD)/obj/%.o: %.c
	@mkdir -p $(@D)
	$(CC) $(FLAGS) $(CFLAGS) -c $< -o $@

$(BUILD)/libcistern.so: $(CORE)
	$(CC) $(CFLAGS) $(SHARED) $^ $(LIBS) -o $@

define runtime
$(BUILD)/obj/$(1)/%.o: %.c
	@mkdir -p $$(@D)
	$$(CC) $$(FLAGS) $$(CFLAGS) $(shell pkg-config --cflags $(1)) -c $$< -o $$@

$(BUILD)/$(1)/cistern/core.so: $(CORE) $(BINDING:%.c=$(BUILD)/obj/$(1)/%.o)
	@mkdir -p $$(@D)
	$$(CC) $$(CFLAGS) $$(SHARED) $$^ $$(LIBS) -o $$@
endef
$(eval $(call runtime,lua5.4))
$(eval $(call runtime,luajit))

-include $(shell find $(BUILD) -name '*.d' 2>/dev/null)
