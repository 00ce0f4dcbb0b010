/* A script can tamper with what lists its windows, so they are read raw, and any value is tolerated. */
#include "sandbox/windows.h"

#include <math.h>

#include "base/list.h"
#include "common/fields.h"
#include "sandbox/sandbox.h"

static const char *const texts[] = {"name", "timezone"};
static const char *const times[] = {"warm_from", "from", "to", "cool_until", "from_offset", "to_offset"};
static const char *const sizes[] = {"min", "max"};

static void push_raw(lua_State *L, const char *name) {
    lua_pushstring(L, name);
    lua_rawget(L, -2);
}

static double read_number(lua_State *L, const char *name) {
    push_raw(L, name);
    double number = lua_type(L, -1) == LUA_TNUMBER ? lua_tonumber(L, -1) : -1;
    lua_pop(L, 1);
    return number;
}

int csl_read_windows(lua_State *L) {
    csl_windows *windows = lua_touserdata(L, 1);
    luaL_checktype(L, 2, LUA_TTABLE);
    for (; windows->count < CSL_WINDOWS; lua_pop(L, 1)) {
        lua_rawgeti(L, 2, (int)windows->count + 1);
        if (!lua_istable(L, -1))
            break;
        csl_window *window = &windows->list[windows->count++];
        window->is_private = false;
        for (size_t i = 0; i < CS_COUNT(texts); i++, lua_pop(L, 1)) {
            push_raw(L, texts[i]);
            csl_copy_line(window->texts[i], CISTERN_NAME_SIZE, lua_tostring(L, -1));
        }
        for (size_t i = 0; i < CS_COUNT(times); i++)
            window->times[i] = read_number(L, times[i]);
        for (size_t i = 0; i < CS_COUNT(sizes); i++)
            window->sizes[i] = (int64_t)fmin(fmax(read_number(L, sizes[i]), -1), INT32_MAX);
    }
    return 0;
}

void csl_push_windows(lua_State *L, const csl_windows *windows) {
    lua_createtable(L, (int)windows->count, 0);
    for (size_t n = 0; n < windows->count; n++) {
        const csl_window *window = &windows->list[n];
        lua_createtable(L, 0, 10);
        for (size_t i = 0; i < CS_COUNT(texts); i++)
            csl_set_text(L, texts[i], window->texts[i]);
        for (size_t i = 0; i < CS_COUNT(times); i++)
            csl_set_number(L, times[i], window->times[i]);
        for (size_t i = 0; i < CS_COUNT(sizes); i++)
            if (window->sizes[i] >= 0)
                csl_set_integer(L, sizes[i], window->sizes[i]);
        if (window->is_private)
            csl_set_boolean(L, "is_private", true);
        lua_rawseti(L, -2, (int)n + 1);
    }
}
