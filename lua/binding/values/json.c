/* Gives the Lua layer the JSON decoder, with the marks and the memory that the encoder reads. */
#include "base/text.h"
#include "binding/values/decode.h"

/* The host's lua-cjson has its own marks if it is OpenResty's, and knows no others. */
static void adopt_mark(lua_State *L, int cjson, const char *field, const char *name) {
    lua_getfield(L, cjson, field);
    if (lua_istable(L, -1))
        lua_setfield(L, LUA_REGISTRYINDEX, name);
    else
        lua_pop(L, 1);
}

static int is_utf8(lua_State *L) {
    size_t size, at = 0;
    const char *text = luaL_checklstring(L, 1, &size);
    for (size_t length; at < size && (length = cs_text_character_length(text + at));)
        at += length;
    lua_pushboolean(L, at == size);
    return 1;
}

void csl_open_json(lua_State *L) {
    csl_require(L, "cjson");
    adopt_mark(L, lua_gettop(L), "array_mt", CSL_JSON_ARRAY);
    adopt_mark(L, lua_gettop(L), "empty_array_mt", CSL_EMPTY_ARRAY);
    lua_pop(L, 1);
    luaL_newmetatable(L, CSL_JSON_ARRAY);
    lua_setfield(L, -2, "json_array");
    luaL_newmetatable(L, CSL_EMPTY_ARRAY);
    lua_setfield(L, -2, "empty_array");
    luaL_newmetatable(L, CSL_LOOSE_ARRAY);
    lua_setfield(L, -2, "loose_array");
    csl_push_weak_table(L, CSL_JSON_MEMORY, "k");
    lua_setfield(L, -2, "json_memory");
    lua_pushcfunction(L, csl_decode_json);
    lua_setfield(L, -2, "decode_json");
    lua_pushcfunction(L, csl_decode_json_loosely);
    lua_setfield(L, -2, "decode_json_loosely");
    lua_pushcfunction(L, is_utf8);
    lua_setfield(L, -2, "is_utf8");
}
