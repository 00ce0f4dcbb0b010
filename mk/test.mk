# C tests and specs. A C test NAME_test can have TEST_CFLAGS_NAME_test and TEST_LIBS_NAME_test of its own.

VARIANTS := plain asan tsan
VARIANT_plain := -O1 -g
VARIANT_asan := -O1 -g -fno-omit-frame-pointer -fsanitize=address,undefined -fno-sanitize-recover=all
VARIANT_tsan := -O1 -g -fsanitize=thread

C_TESTS := $(patsubst spec/core/%.c,%,$(wildcard spec/core/*_test.c))
C_TEST_HELPERS := $(filter-out %_test.c,$(wildcard spec/core/*.c spec/core/*/*.c))

# Tests link against an archive, so each takes only the parts that it uses, and can replace one with a fake.
define variant_rules
$(BUILD)/obj/$(1)/%.o: %.c $(SETTINGS)
	$$(call compile,$$(VARIANT_$(1)) -Ispec/core $$(TEST_CFLAGS_$$(*F)))

$(BUILD)/test/$(1)/core.a: $(patsubst %.c,$(BUILD)/obj/$(1)/%.o,$(C_TEST_HELPERS) $(CORE_SOURCES))
	@mkdir -p $$(@D)
	$(Q)rm -f $$@ && $(AR) qcs $$@ $$^

$(BUILD)/test/$(1)/%_test: $(BUILD)/obj/$(1)/spec/core/%_test.o $(BUILD)/test/$(1)/core.a
	$$(call link,$$(VARIANT_$(1)),$$(TEST_LIBS_$$(@F)) -lcmocka $$(LIBS))
endef
$(foreach variant,$(VARIANTS),$(eval $(call variant_rules,$(variant))))

SAN ?= plain
LUA ?= $(RUNTIMES)

.PHONY: ctest spec
ctest: $(SAN:%=$(BUILD)/test/%/$(T:_test=)_test)
	@for test in $^; do $$test || exit; done

spec: $(LUA:%=$(BUILD)/%/cistern/core.so)
	@for lua in $(LUA); do LUA_PATH='lua/?.lua;lua/?/init.lua;./?.lua;./?/init.lua;;' LUA_CPATH="$(BUILD)/$$lua/?.so;;" \
		$$lua $$(command -v busted) $(if $(FILTER),--filter='$(FILTER)') $(T) || exit; done
