#include "binding/values/decode.h"

#include <string.h>

#include "common/numbers.h"

static const char unfinished = 0;

/* ---- Scalars ---- */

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
    default:
        lua_pushlstring(L, text, length);
    }
}

static unsigned hex_digit(char digit) {
    return ((unsigned char)digit & 0xFU) + ((unsigned char)digit >> 6) * 9U;
}

static void read_bytea_stride(csl_decoder *self, bool hex, const char *text, size_t length, char *bytes) {
    size_t i = self->bytea.at, size = self->bytea.size;
    size_t stop = (size_t)(csl_stride_end(text + i, text + length) - text);
    for (; hex && i + 1 < stop; i += 2)
        bytes[size++] = (char)(hex_digit(text[i]) << 4 | hex_digit(text[i + 1]));
    for (; !hex && i < stop; i++) {
        if (text[i] == '\\' && i + 3 < length && text[i + 1] != '\\') {
            bytes[size++] = (char)((text[i + 1] & 3) << 6 | (text[i + 2] & 7) << 3 | (text[i + 3] & 7));
            i += 3;
        } else {
            bytes[size++] = text[i];
            i += text[i] == '\\';
        }
    }
    csl_spend(&self->pace, i - self->bytea.at);
    self->bytea.at = hex ? stop : i;
    self->bytea.size = size;
}

/* Hex is the default, but a session can ask for the older escape format without the client being told. */
static csl_progress push_bytea(lua_State *L, csl_decoder *self, const char *text, size_t length) {
    bool hex = length >= 2 && text[0] == '\\' && text[1] == 'x';
    size_t room = hex ? length / 2 : length;
    char small[CSL_SMALL_VALUE], *bytes = small;
    small[0] = '\0';
    if (room > sizeof small)
        bytes = self->in_scalar ? lua_touserdata(L, -1) : lua_newuserdata(L, room);
    if (!self->in_scalar) {
        self->bytea.at = hex ? 2 : 0;
        self->bytea.size = 0;
    }
    while (read_bytea_stride(self, hex, text, length, bytes), self->bytea.at < length) {
        if (csl_must_pause(&self->pace))
            return CSL_PAUSED;
    }
    lua_pushlstring(L, bytes, self->bytea.size);
    if (bytes != small)
        lua_remove(L, -2);
    return CSL_DONE;
}

int csl_decode_json_loosely(lua_State *L) {
    return csl_decode_json_marking(L, CSL_LOOSE_ARRAY);
}

/* A short text may be on the C stack, which a pause would lose. */
static csl_progress push_json(lua_State *L, csl_decoder *self, const char *array_mark, const char *text,
                              size_t length) {
    if (!self->in_scalar)
        csl_start_json(&self->json, text, length, array_mark);
    if (length >= CSL_SMALL_VALUE)
        return csl_read_json(L, &self->json, &self->pace);
    csl_pace pace = csl_without_pauses();
    csl_spend(&self->pace, CSL_FUNCTION_WORK + 4 * length);
    return csl_read_json(L, &self->json, &pace);
}

/* A decoder fails by raising, or by returning nil and an error. */
static csl_progress push_decoded(lua_State *L, csl_decoder *self, int decoder, const char *text,
                                 size_t length) {
    int arguments = !self->in_scalar;
    if (arguments) {
        lua_pushvalue(L, decoder);
        lua_pushlstring(L, text, length);
    }
    for (;; arguments = 0) {
        csl_spend(&self->pace, CSL_FUNCTION_WORK);
        if (lua_pcall(L, arguments, 2, 0) != 0)
            return CSL_FAILED;
        if (lua_touserdata(L, -2) != &unfinished)
            break;
        lua_remove(L, -2);
        csl_spend(&self->pace, CSL_STRIDE);
        if (csl_must_pause(&self->pace))
            return CSL_PAUSED;
    }
    bool failed = lua_isnil(L, -2) && !lua_isnil(L, -1);
    lua_remove(L, failed ? -2 : -1);
    return failed ? CSL_FAILED : CSL_DONE;
}

static csl_progress push_scalar(lua_State *L, csl_decoder *self, int plan, const char *text, size_t length) {
    csl_kind kind = (csl_kind)lua_tointeger(L, plan);
    lua_CFunction function = kind ? NULL : lua_tocfunction(L, plan);
    csl_progress progress = CSL_DONE;
    if (kind == CSL_BYTEA)
        progress = push_bytea(L, self, text, length);
    else if (kind)
        csl_push_simple(L, kind, text, length);
    else if (function == csl_decode_json || function == csl_decode_json_loosely)
        progress =
            push_json(L, self, function == csl_decode_json ? CSL_JSON_ARRAY : CSL_LOOSE_ARRAY, text, length);
    else
        progress = push_decoded(L, self, plan, text, length);
    self->in_scalar = progress == CSL_PAUSED;
    return progress;
}

/* ---- Arrays ---- */

/* The stack above an array's base. Its open lists come after these. */
enum {
    ELEMENT_PLAN = 1,
    DELIMITER,
    ROOM /* for any one element, unless the text is short */
};

typedef struct {
    const char *end;
    char *element;
    int plan;
    char delimiter;
} array_text;

static csl_progress malformed(lua_State *L) {
    lua_pushliteral(L, "the array's text is malformed");
    return CSL_FAILED;
}

static csl_progress copy_element(lua_State *L, csl_decoder *self, const array_text *array) {
    const char *at = self->array.at;
    bool quoted = self->array.quoted;
    char *out = array->element + self->array.element_length;
    const char *stop = csl_stride_end(at, array->end);
    for (; at < stop && (quoted ? *at != '"' : *at != array->delimiter && *at != '}'); at++) {
        at += *at == '\\' && at + 1 < array->end;
        *out++ = *at;
    }
    if (at == array->end)
        return malformed(L);
    csl_spend(&self->pace, (size_t)(at - self->array.at));
    *out = '\0';
    self->array.element_length = (size_t)(out - array->element);
    self->array.at = at + (at < stop && quoted);
    self->array.place = at < stop ? CSL_DECODING_ELEMENT : CSL_COPYING_ELEMENT;
    return CSL_DONE;
}

/* The element of an array of domains may be an array itself. That is read in one go. */
static csl_progress push_inner_array(lua_State *L, int plan, const char *text, size_t length) {
    csl_decoder inner;
    csl_start_decoder(&inner, csl_without_pauses());
    luaL_checkstack(L, CSL_DECODER_SLOTS, "the array is too deep");
    return csl_push_value(L, &inner, plan, text, length);
}

static csl_progress add_element(lua_State *L, csl_decoder *self, const array_text *array) {
    int plan = self->array.base + ELEMENT_PLAN;
    size_t length = self->array.element_length;
    csl_progress progress = CSL_DONE;
    if (!self->array.quoted && length == 4 && memcmp(array->element, "NULL", 4) == 0)
        lua_rawgeti(L, array->plan, 3);
    else if (lua_istable(L, plan))
        progress = push_inner_array(L, plan, array->element, length);
    else
        progress = push_scalar(L, self, plan, array->element, length);
    if (progress != CSL_DONE)
        return progress;
    /* Also for a decoder that returns nothing: an array has no holes. */
    if (lua_isnil(L, -1)) {
        lua_pop(L, 1);
        lua_pushlightuserdata(L, NULL);
    }
    lua_rawseti(L, -2, self->array.counts[self->array.depth - 1]);
    self->array.place = CSL_BETWEEN_ELEMENTS;
    return CSL_DONE;
}

static csl_progress open_list(lua_State *L, csl_decoder *self) {
    if (*self->array.at != '{' || self->array.depth == CSL_MAX_DIMENSIONS)
        return malformed(L);
    lua_newtable(L);
    self->array.counts[self->array.depth++] = 0;
    if (*++self->array.at == '}') {
        luaL_getmetatable(L, CSL_EMPTY_ARRAY);
        lua_setmetatable(L, -2);
    }
    return CSL_DONE;
}

/* Closes a list, or opens its next member. The text is terminated, so looking at its end is safe. */
static csl_progress find_member(lua_State *L, csl_decoder *self, const array_text *array) {
    if (*self->array.at == '}') {
        self->array.at++;
        if (--self->array.depth > 0)
            lua_rawseti(L, -2, self->array.counts[self->array.depth - 1]);
        return CSL_DONE;
    }
    if (self->array.counts[self->array.depth - 1]++ > 0 &&
        (self->array.at == array->end || *self->array.at++ != array->delimiter))
        return malformed(L);
    csl_spend(&self->pace, CSL_VALUE_WORK);
    if (*self->array.at == '{')
        return open_list(L, self);
    self->array.quoted = *self->array.at == '"';
    self->array.at += self->array.quoted;
    self->array.element_length = 0;
    self->array.place = CSL_COPYING_ELEMENT;
    return CSL_DONE;
}

static csl_progress open_array(lua_State *L, csl_decoder *self, int plan, const char *text, size_t length) {
    self->array.base = lua_gettop(L);
    lua_rawgeti(L, plan, 1);
    lua_rawgeti(L, plan, 2);
    if (length < CSL_SMALL_VALUE)
        lua_pushnil(L);
    else
        lua_newuserdata(L, length + 1);
    /* Bounds other than 1 come first, as in [0:1]={7,8}. A Lua list always starts at 1. */
    const char *equals = *text == '[' ? strchr(text, '=') : NULL;
    self->array.at = equals ? equals + 1 : text;
    self->array.depth = 0;
    self->array.place = CSL_BETWEEN_ELEMENTS;
    return open_list(L, self);
}

static csl_progress push_array(lua_State *L, csl_decoder *self, int plan, const char *text, size_t length) {
    csl_progress progress = self->in_array ? CSL_DONE : open_array(L, self, plan, text, length);
    int base = self->array.base;
    char small[CSL_SMALL_VALUE], *room = lua_touserdata(L, base + ROOM);
    array_text array = {text + length, room ? room : small, plan, *luaL_checkstring(L, base + DELIMITER)};
    while (progress == CSL_DONE && self->array.depth > 0) {
        if (self->array.place == CSL_BETWEEN_ELEMENTS)
            progress = find_member(L, self, &array);
        if (self->array.place == CSL_COPYING_ELEMENT)
            progress = copy_element(L, self, &array);
        if (self->array.place == CSL_DECODING_ELEMENT)
            progress = add_element(L, self, &array);
        if (progress == CSL_DONE && room && csl_must_pause(&self->pace))
            progress = CSL_PAUSED;
    }
    self->in_array = progress == CSL_PAUSED;
    if (self->in_array)
        return progress;
    if (progress == CSL_DONE && self->array.at != array.end)
        progress = malformed(L);
    lua_replace(L, base + 1);
    lua_settop(L, base + 1);
    lua_rawgeti(L, plan, 4);
    if (progress == CSL_DONE && lua_istable(L, -1))
        lua_setmetatable(L, -2);
    lua_settop(L, base + 1);
    return progress;
}

csl_progress csl_push_value(lua_State *L, csl_decoder *self, int plan, const char *text, size_t length) {
    return (lua_istable(L, plan) ? push_array : push_scalar)(L, self, plan, text, length);
}

/* (plan, text) */
static int decode(lua_State *L) {
    size_t length;
    const char *text = luaL_checklstring(L, 2, &length);
    csl_decoder decoder;
    csl_start_decoder(&decoder, csl_without_pauses());
    luaL_checkstack(L, CSL_DECODER_SLOTS, "the array is too deep");
    if (csl_push_value(L, &decoder, 1, text, length) == CSL_DONE)
        return 1;
    lua_pushnil(L);
    lua_insert(L, -2);
    return 2;
}

void csl_open_decode(lua_State *L) {
    lua_pushcfunction(L, decode);
    lua_setfield(L, -2, "decode");
    lua_pushlightuserdata(L, (void *)&unfinished);
    lua_setfield(L, -2, "unfinished");
    lua_newtable(L);
    csl_set_integer(L, "text", CSL_TEXT);
    csl_set_integer(L, "boolean", CSL_BOOLEAN);
    csl_set_integer(L, "integer", CSL_INTEGER);
    csl_set_integer(L, "float", CSL_FLOAT);
    csl_set_integer(L, "bytea", CSL_BYTEA);
    lua_setfield(L, -2, "kinds");
}
