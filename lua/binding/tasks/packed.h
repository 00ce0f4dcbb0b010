/* Lua values as bytes, on their way from one state to another in the same process. */
#ifndef CSL_TASKS_PACKED_H
#define CSL_TASKS_PACKED_H

#include "binding/binding.h"

#define CSL_SMALL_PACKED 31

/* All zero is empty. Only csl_packed_move may move it, since a few bytes are kept inside it. */
typedef struct {
    char *data;
    cistern_pool **pools; /* a reference to each pool among the values */
    uint32_t length, capacity, pool_count;
    int count;
    bool has_repeats; /* some table occurs twice */
    char small[CSL_SMALL_PACKED];
} csl_packed;

/* Copies the stack from `first` to its top into empty `values`. `noun` ("argument" or "result") is for the
 * error. It may also raise, so `values` needs an owner first. */
bool csl_pack(lua_State *L, int first, csl_packed *values, const char *noun, cistern_error **error);
/* Pushes a copy of each value, and returns how many. */
int csl_unpack(lua_State *L, const csl_packed *values);
void csl_packed_clear(csl_packed *values);
/* `to` must be empty, and `from` is left so. */
void csl_packed_move(csl_packed *to, csl_packed *from);

#endif
