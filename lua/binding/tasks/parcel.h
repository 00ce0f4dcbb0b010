/* Lua values as bytes, on their way from one state to another in the same process. */
#ifndef CSL_TASKS_PARCEL_H
#define CSL_TASKS_PARCEL_H

#include "binding/binding.h"

#define CSL_SMALL_PARCEL 31

/* All zero is empty. Only csl_parcel_move may move it, since a few bytes are kept inside it. */
typedef struct {
    char *data;
    cistern_pool **pools; /* a reference to each pool among the values */
    uint32_t length, capacity, pool_count;
    int count;
    bool has_repeats; /* some table occurs twice */
    char small[CSL_SMALL_PARCEL];
} csl_parcel;

/* Copies the stack from `first` to its top into empty `values`. `noun` ("argument" or "result") is for the
 * error. It may also raise, so `values` needs an owner first. */
bool csl_parcel_pack(lua_State *L, int first, csl_parcel *values, const char *noun, cistern_error **error);
/* Pushes a copy of each value, and returns how many. */
int csl_parcel_push(lua_State *L, const csl_parcel *values);
void csl_parcel_clear(csl_parcel *values);
/* `to` must be empty, and `from` is left so. */
void csl_parcel_move(csl_parcel *to, csl_parcel *from);

#endif
