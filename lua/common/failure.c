#include "common/failure.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/list.h"
#include "common/fields.h"
#include "common/numbers.h"

static bool is_integer(const char *key) {
    static const char *const keys[] = {"row", "position", "step", "expected", "actual"};
    for (size_t i = 0; i < CS_COUNT(keys); i++) {
        if (strcmp(key, keys[i]) == 0)
            return true;
    }
    return false;
}

static int push_error(lua_State *L) {
    const cistern_error *error = lua_touserdata(L, 1);
    lua_pushnil(L);
    lua_pushstring(L, cistern_error_message(error));
    lua_pushstring(L, cistern_error_name(error));
    lua_newtable(L);
    const char *key, *value;
    for (size_t i = 0; cs_error_detail_at(error, i, &key, &value); i++) {
        if (is_integer(key))
            csl_set_integer(L, key, strtoll(value, NULL, 10));
        else if (strcmp(key, "retry_after") == 0)
            csl_set_number(L, key, csl_parse_number(value));
        else
            csl_set_string(L, key, value);
    }
    return 4;
}

/* The push is protected, so that running out of memory in it does not leak the error. */
int csl_push_failure(lua_State *L, cistern_error *error) {
    lua_pushcfunction(L, push_error);
    lua_pushlightuserdata(L, error);
    int status = lua_pcall(L, 1, 4, 0);
    cistern_error_free(error);
    return status == 0 ? 4 : lua_error(L);
}

int csl_push_outcome(lua_State *L, cistern_error *error) {
    if (error)
        return csl_push_failure(L, error);
    lua_pushboolean(L, true);
    return 1;
}
