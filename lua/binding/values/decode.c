#include "binding/values/decode.h"

#include <string.h>

#include "common/numbers.h"

enum {
    MAX_DIMENSIONS = 6, /* PostgreSQL's own limit */
    SMALL_BYTEA = 512
};

static unsigned hex_digit(char digit) {
    return ((unsigned char)digit & 0xFU) + ((unsigned char)digit >> 6) * 9U;
}

/* Hex is the default, but a session can ask for the older escape format without the client being told. */
static void push_bytea(lua_State *L, const char *text, size_t length) {
    bool hex = length >= 2 && text[0] == '\\' && text[1] == 'x';
    size_t room = hex ? length / 2 : length, size = 0;
    char small[SMALL_BYTEA], *bytes = room <= sizeof small ? small : lua_newuserdata(L, room);
    small[0] = '\0';
    for (size_t i = 2; hex && i + 1 < length; i += 2)
        bytes[size++] = (char)(hex_digit(text[i]) << 4 | hex_digit(text[i + 1]));
    for (size_t i = 0; !hex && i < length; i++) {
        if (text[i] == '\\' && i + 3 < length && text[i + 1] != '\\') {
            bytes[size++] = (char)((text[i + 1] & 3) << 6 | (text[i + 2] & 7) << 3 | (text[i + 3] & 7));
            i += 3;
        } else {
            bytes[size++] = text[i];
            i += text[i] == '\\';
        }
    }
    lua_pushlstring(L, bytes, size);
    if (bytes != small)
        lua_remove(L, -2);
}

void csl_push_simple(lua_State *L, csl_kind kind, const char *text, size_t length) {
    switch (kind) {
    case CSL_BOOLEAN:
        lua_pushboolean(L, *text == 't');
        break;
    case CSL_INTEGER:
        if (!csl_push_integer(L, text, strlen(text)))
            lua_pushstring(L, text);
        break;
    case CSL_FLOAT:
        lua_pushnumber(L, csl_parse_number(text));
        break;
    case CSL_BYTEA:
        push_bytea(L, text, length);
        break;
    default:
        lua_pushlstring(L, text, length);
    }
}

typedef struct {
    const char *at, *end;
    char *element; /* room for any one element */
    int plan;
    char delimiter;
} array_reader;

static bool malformed(lua_State *L) {
    lua_pushliteral(L, "the array's text is malformed");
    return false;
}

static bool push_element(lua_State *L, array_reader *reader) {
    const char *at = reader->at;
    bool quoted = *at == '"';
    size_t length = 0;
    for (at += quoted; at < reader->end && (quoted ? *at != '"' : *at != reader->delimiter && *at != '}');
         at++) {
        at += *at == '\\' && at + 1 < reader->end;
        reader->element[length++] = *at;
    }
    if (at == reader->end)
        return malformed(L);
    reader->element[length] = '\0';
    reader->at = at + quoted;
    if (!quoted && strcmp(reader->element, "NULL") == 0)
        lua_pushnil(L);
    else if (!csl_push_value(L, reader->plan, reader->element, length))
        return false;
    /* Also for a decoder that returns nothing: an array has no holes. */
    if (lua_isnil(L, -1)) {
        lua_pop(L, 1);
        lua_pushlightuserdata(L, NULL);
    }
    return true;
}

/* The text is terminated, so looking at its end is safe. */
static bool push_dimension(lua_State *L, array_reader *reader, int depth) {
    if (*reader->at != '{' || depth > MAX_DIMENSIONS)
        return malformed(L);
    lua_newtable(L);
    reader->at++;
    if (*reader->at == '}') {
        luaL_getmetatable(L, CSL_EMPTY_ARRAY);
        lua_setmetatable(L, -2);
    }
    for (int count = 1; *reader->at != '}'; count++) {
        if (count > 1 && (reader->at == reader->end || *reader->at++ != reader->delimiter))
            return malformed(L);
        if (!(*reader->at == '{' ? push_dimension(L, reader, depth + 1) : push_element(L, reader)))
            return false;
        lua_rawseti(L, -2, count);
    }
    reader->at++;
    return true;
}

static bool push_array(lua_State *L, int plan, const char *text, size_t length) {
    int top = lua_gettop(L);
    luaL_checkstack(L, MAX_DIMENSIONS + 8, "the array is too deep");
    lua_rawgeti(L, plan, 1);
    lua_rawgeti(L, plan, 2);
    array_reader reader = {text, text + length, NULL, top + 1, *luaL_checkstring(L, -1)};
    char small[SMALL_BYTEA];
    reader.element = length < sizeof small ? small : lua_newuserdata(L, length + 1);
    /* Bounds other than 1 come first, as in [0:1]={7,8}. A Lua list always starts at 1. */
    const char *equals = *text == '[' ? strchr(text, '=') : NULL;
    reader.at = equals ? equals + 1 : text;
    bool ok = push_dimension(L, &reader, 1) && (reader.at == reader.end || malformed(L));
    lua_replace(L, top + 1);
    lua_settop(L, top + 1);
    return ok;
}

/* A decoder fails by raising, or by returning nil and an error. */
static bool push_decoded(lua_State *L, int decoder, const char *text, size_t length) {
    lua_pushvalue(L, decoder);
    lua_pushlstring(L, text, length);
    if (lua_pcall(L, 1, 2, 0) != 0)
        return false;
    bool failed = lua_isnil(L, -2) && !lua_isnil(L, -1);
    lua_remove(L, failed ? -2 : -1);
    return !failed;
}

bool csl_push_value(lua_State *L, int plan, const char *text, size_t length) {
    switch (lua_type(L, plan)) {
    case LUA_TTABLE:
        return push_array(L, plan, text, length);
    case LUA_TFUNCTION:
        return push_decoded(L, plan, text, length);
    default:
        csl_push_simple(L, (csl_kind)lua_tointeger(L, plan), text, length);
        return true;
    }
}
