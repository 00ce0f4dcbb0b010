/* Plain values are written here; arrays and JSON by a function of the Lua layer. */
#include "binding/values/params.h"

#include <string.h>

#include "base/list.h"

#define BYTEA "cistern.bytea"
#define TYPED "cistern.typed"     /* { text, OID } */
#define ENCODED "cistern.encoded" /* { text, its form } */
#define ENCODER "cistern.encoder"

enum {
    LUAJIT_CDATA = 10
};

/* What a parameter's text was made from. */
enum {
    FORM_ARRAY = 1 << 0,
    FORM_JSON_LIST = 1 << 1,
    FORM_BACKSLASH = 1 << 2, /* it has one that bytea would take for an escape */
    FORM_NULL_ELEMENT = 1 << 3,
    FORM_BYTEA = 1 << 4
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
static const char *unwrap(lua_State *L, int index, cistern_param *param, unsigned char *form) {
    param->bytea = is_marked(L, index, BYTEA);
    if (param->bytea) {
        *form |= FORM_BYTEA;
        lua_rawgeti(L, index, 1);
    } else if (is_marked(L, index, TYPED)) {
        lua_rawgeti(L, index, 2);
        param->type = (uint32_t)lua_tointeger(L, -1);
        lua_pop(L, 1);
        lua_rawgeti(L, index, 1);
    } else {
        if (!is_marked(L, index, ENCODED)) {
            lua_getfield(L, LUA_REGISTRYINDEX, ENCODER);
            lua_pushvalue(L, index);
            lua_call(L, 1, 2);
            if (lua_isnil(L, -2))
                return lua_tostring(L, -1);
            lua_pop(L, 1);
            lua_replace(L, index);
        }
        lua_rawgeti(L, index, 2);
        *form |= (unsigned char)lua_tointeger(L, -1);
        lua_pop(L, 1);
        lua_rawgeti(L, index, 1);
    }
    lua_replace(L, index);
    param->data = lua_tolstring(L, index, &param->length);
    return NULL;
}

static const char *read_param(lua_State *L, int index, cistern_param *param, char *number,
                              unsigned char *form) {
    *param = (cistern_param){0};
    int type = lua_type(L, index);
    if (type == LUA_TSTRING) {
        param->data = lua_tolstring(L, index, &param->length);
        *form |= memchr(param->data, '\\', param->length) ? FORM_BACKSLASH : 0;
    } else if (type == LUA_TNUMBER) {
        param->data = number;
        param->length = csl_format_number(L, index, number);
    } else if (type == LUA_TBOOLEAN) {
        param->data = lua_toboolean(L, index) ? "true" : "false";
        param->length = strlen(param->data);
    } else if (type == LUA_TTABLE) {
        return unwrap(L, index, param, form);
    } else if (type == LUAJIT_CDATA && push_cdata_digits(L, index)) {
        lua_replace(L, index);
        param->data = lua_tolstring(L, index, &param->length);
    } else if (type != LUA_TNIL && (type != LUA_TLIGHTUSERDATA || lua_touserdata(L, index))) {
        return lua_pushfstring(L, "is a %s, which PostgreSQL cannot take", luaL_typename(L, index));
    }
    return NULL;
}

static void make_room(lua_State *L, csl_params *room, size_t values, size_t columns) {
    room->params = room->few_params;
    room->numbers = room->few_numbers;
    room->forms = room->few_forms;
    if (values > CSL_FEW_PARAMS || columns > CSL_FEW_PARAMS) {
        room->params = lua_newuserdata(L, values * (sizeof *room->params + sizeof *room->numbers) + columns);
        room->numbers = (void *)(room->params + values);
        room->forms = (void *)(room->numbers + values);
    }
    memset(room->forms, 0, columns);
}

static cistern_error *read_into(lua_State *L, int index, csl_params *room, cistern_request *request,
                                size_t i) {
    unsigned char *form = &room->forms[i % request->count];
    const char *problem = read_param(L, index, &room->params[i], room->numbers[i], form);
    request->flags |= *form & FORM_NULL_ELEMENT ? CISTERN_NULL_ELEMENTS : 0;
    if (!problem && (*form & FORM_BYTEA) && (*form & FORM_BACKSLASH))
        problem =
            "is marked with cistern.bytea in some rows, and in others is a string with a backslash: mark "
            "them all";
    return problem ? cistern_param_error(request, i, problem) : NULL;
}

cistern_error *csl_read_listed_params(lua_State *L, int list, int first, cistern_request *request,
                                      csl_params *room) {
    size_t count = (request->verb == CISTERN_BATCH ? request->rows : 1) * request->count;
    make_room(L, room, count, request->count);
    request->params = room->params;
    lua_createtable(L, (int)count, 0);
    int texts = lua_gettop(L);
    for (size_t i = 0; i < count; i++) {
        lua_rawgeti(L, list, first + (int)i);
        cistern_error *error = read_into(L, texts + 1, room, request, i);
        if (error)
            return error;
        lua_rawseti(L, texts, (int)i + 1);
    }
    return NULL;
}

cistern_error *csl_read_params(lua_State *L, int first, cistern_request *request, csl_params *room) {
    if (request->verb == CISTERN_BATCH) {
        luaL_checktype(L, first, LUA_TTABLE);
        request->rows = (size_t)luaL_checkinteger(L, first + 1);
        request->count = (size_t)luaL_checkinteger(L, first + 2);
        return csl_read_listed_params(L, first, 1, request, room);
    }
    request->count = lua_gettop(L) >= first ? (size_t)(lua_gettop(L) - first + 1) : 0;
    make_room(L, room, request->count, request->count);
    request->params = room->params;
    cistern_error *error = NULL;
    for (size_t i = 0; i < request->count && !error; i++)
        error = read_into(L, first + (int)i, room, request, i);
    return error;
}

bool csl_push_suspects(lua_State *L, const cistern_request *request, const csl_params *room) {
    const unsigned char *forms = room->forms;
    unsigned all = 0;
    for (size_t i = 0; i < request->count; i++)
        all |= forms[i];
    if (!(all & (FORM_ARRAY | FORM_JSON_LIST | FORM_BACKSLASH)) || !request->sql)
        return false;
    unsigned char *uses = lua_newuserdata(L, request->count);
    cistern_sql_parameter_uses(request->sql, uses, request->count);
    bool any = false;
    for (size_t i = 0; i < request->count; i++) {
        bool in_list = uses[i] & CISTERN_USED_IN_LIST, array = forms[i] & FORM_ARRAY;
        bool list = array ? uses[i] & CISTERN_USED_AS_ONE : in_list && (forms[i] & FORM_JSON_LIST);
        bool backslash = (forms[i] & FORM_BACKSLASH) && (uses[i] & CISTERN_USED_AS_BYTES);
        if (!list && !backslash)
            continue;
        if (!any)
            lua_newtable(L);
        any = true;
        lua_createtable(L, 0, 5);
        csl_set_integer(L, "index", (int64_t)i + 1);
        csl_set_boolean(L, "array", array);
        csl_set_boolean(L, "list", list);
        csl_set_boolean(L, "in_list", in_list);
        csl_set_boolean(L, "backslash", backslash);
        lua_rawseti(L, -2, (int)lua_rawlen(L, -2) + 1);
    }
    return any;
}

/* A plain value's text as a parameter, or nil and the problem. */
static int param_text(lua_State *L) {
    lua_settop(L, 1);
    cistern_param param;
    char number[CSL_NUMBER_SIZE];
    unsigned char form = 0;
    const char *problem = read_param(L, 1, &param, number, &form);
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

void csl_open_params(lua_State *L) {
    static const char *const markers[] = {BYTEA, TYPED, ENCODED, "cistern.array", "cistern.json"};
    static const luaL_Reg functions[] = {
        {"param_text", param_text}, {"set_encoder", set_encoder}, {NULL, NULL}};
    luaL_setfuncs(L, functions, 0);
    lua_pushlightuserdata(L, NULL);
    lua_setfield(L, -2, "null");

    lua_newtable(L);
    for (size_t i = 0; i < CS_COUNT(markers); i++) {
        luaL_newmetatable(L, markers[i]);
        lua_setfield(L, -2, markers[i] + strlen("cistern."));
    }
    lua_setfield(L, -2, "markers");
    lua_newtable(L);
    csl_set_integer(L, "array", FORM_ARRAY);
    csl_set_integer(L, "json_list", FORM_JSON_LIST);
    csl_set_integer(L, "backslash", FORM_BACKSLASH);
    csl_set_integer(L, "null_element", FORM_NULL_ELEMENT);
    lua_setfield(L, -2, "forms");
}
