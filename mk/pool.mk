# The tests of the pool's logic.

TEST_LIBS_pool_random_test := -Wl,--wrap=malloc,--wrap=calloc
# Or the compiler turns the rig's own realloc(NULL, size) into a malloc, which that test makes fail.
TEST_CFLAGS_pool_rig := -fno-builtin
