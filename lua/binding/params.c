/* Lua values as parameters. Plain values are written here; arrays and JSON by a function of the Lua layer. */
#include <string.h>

#include "binding/values.h"
#include "pg/job.h"

#define BYTEA "cistern.bytea"
#define TYPED "cistern.typed" /* { text, OID } */
#define ENCODER "cistern.encoder"

enum {
    LUAJIT_CDATA = 10
};

/* A 64-bit integer of LuaJIT's FFI prints as its digits and LL or ULL. */
static bool push_cdata_digits(lua_State *L, int index) {
    if (!luaL_callmeta(L, index, "__tostring"))
        return false;
    const char *text = lua_tostring(L, -1);
    size_t digits = text ? strspn(text, "-0123456789") : 0;
    bool is_integer = digits > 0 && (strcmp(text + digits, "LL") == 0 || strcmp(text + digits, "ULL") == 0);
    if (is_integer) {
        lua_pushlstring(L, text, digits);
        lua_insert(L, -2);
    }
    lua_pop(L, 1);
    return is_integer;
}

static bool is_marked(lua_State *L, int index, const char *marker) {
    if (!lua_getmetatable(L, index))
        return false;
    luaL_getmetatable(L, marker);
    bool same = lua_rawequal(L, -1, -2);
    lua_pop(L, 2);
    return same;
}

/* Replaces a marked table with its text. Returns NULL or the problem, which it leaves on the stack. */
static const char *unwrap(lua_State *L, int index, cistern_param *param) {
    param->bytea = is_marked(L, index, BYTEA);
    if (param->bytea) {
        lua_rawgeti(L, index, 1);
    } else if (is_marked(L, index, TYPED)) {
        lua_rawgeti(L, index, 2);
        param->type = (uint32_t)lua_tointeger(L, -1);
        lua_pop(L, 1);
        lua_rawgeti(L, index, 1);
    } else {
        lua_getfield(L, LUA_REGISTRYINDEX, ENCODER);
        lua_pushvalue(L, index);
        lua_call(L, 1, 2);
        if (lua_isnil(L, -2))
            return lua_tostring(L, -1);
        lua_pop(L, 1);
    }
    lua_replace(L, index);
    param->data = lua_tolstring(L, index, &param->length);
    return NULL;
}

static const char *read_param(lua_State *L, int index, cistern_param *param, char *number) {
    *param = (cistern_param){0};
    int type = lua_type(L, index);
    if (type == LUA_TSTRING) {
        param->data = lua_tolstring(L, index, &param->length);
    } else if (type == LUA_TNUMBER) {
        param->data = number;
        param->length = csl_format_number(L, index, number);
    } else if (type == LUA_TBOOLEAN) {
        param->data = lua_toboolean(L, index) ? "true" : "false";
        param->length = strlen(param->data);
    } else if (type == LUA_TTABLE) {
        return unwrap(L, index, param);
    } else if (type == LUAJIT_CDATA && push_cdata_digits(L, index)) {
        lua_replace(L, index);
        param->data = lua_tolstring(L, index, &param->length);
    } else if (type != LUA_TNIL && (type != LUA_TLIGHTUSERDATA || lua_touserdata(L, index))) {
        return lua_pushfstring(L, "is a %s, which PostgreSQL cannot take", luaL_typename(L, index));
    }
    return NULL;
}

static cistern_param *push_room(lua_State *L, size_t count, char **numbers) {
    cistern_param *params = lua_newuserdata(L, count * (sizeof *params + CSL_NUMBER_SIZE));
    *numbers = (char *)(params + count);
    return params;
}

cistern_error *csl_read_params(lua_State *L, int first, csl_few_params *few, cistern_request *request) {
    size_t count = lua_gettop(L) >= first ? (size_t)(lua_gettop(L) - first + 1) : 0;
    char *numbers = (char *)few->numbers;
    cistern_param *params = count <= CSL_FEW_PARAMS ? few->params : push_room(L, count, &numbers);
    request->params = params;
    request->count = count;
    for (size_t i = 0; i < count; i++) {
        const char *problem = read_param(L, first + (int)i, &params[i], numbers + i * CSL_NUMBER_SIZE);
        if (problem)
            return cs_pg_parameter_error(request, i, problem);
    }
    return NULL;
}

cistern_error *csl_read_param_list(lua_State *L, int list, cistern_request *request) {
    size_t count = request->rows * request->count;
    char *numbers;
    cistern_param *params = push_room(L, count, &numbers);
    request->params = params;
    int at = lua_gettop(L) + 1;
    for (size_t i = 0; i < count; i++) {
        lua_rawgeti(L, list, (int)i + 1);
        const char *problem = read_param(L, at, &params[i], numbers + i * CSL_NUMBER_SIZE);
        if (problem)
            return cs_pg_parameter_error(request, i, problem);
        lua_rawseti(L, list, (int)i + 1);
    }
    return NULL;
}

/* A plain value's text as a parameter, or nil and the problem. */
static int param_text(lua_State *L) {
    lua_settop(L, 1);
    cistern_param param;
    char number[CSL_NUMBER_SIZE];
    const char *problem = read_param(L, 1, &param, number);
    if (problem || !param.data)
        lua_pushnil(L);
    else
        lua_pushlstring(L, param.data, param.length);
    lua_pushstring(L, problem);
    return 2;
}

static int set_encoder(lua_State *L) {
    luaL_checktype(L, 1, LUA_TFUNCTION);
    lua_settop(L, 1);
    lua_setfield(L, LUA_REGISTRYINDEX, ENCODER);
    return 0;
}

void csl_open_values(lua_State *L) {
    static const luaL_Reg functions[] = {
        {"param_text", param_text}, {"set_encoder", set_encoder}, {NULL, NULL}};
    luaL_setfuncs(L, functions, 0);
    lua_pushlightuserdata(L, NULL);
    lua_setfield(L, -2, "null");

    lua_newtable(L);
    luaL_newmetatable(L, BYTEA);
    lua_setfield(L, -2, "bytea");
    luaL_newmetatable(L, TYPED);
    lua_setfield(L, -2, "typed");
    luaL_newmetatable(L, "cistern.array");
    lua_setfield(L, -2, "array");
    luaL_newmetatable(L, "cistern.json");
    lua_setfield(L, -2, "json");
    lua_setfield(L, -2, "markers");
    csl_open_rows(L);
}
