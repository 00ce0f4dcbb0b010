/* JSON text as Lua values, with a memory of whatever they cannot show.
 *
 * Every array has a metatable. An object whose keys are out of jsonb's order, and any table that holds a
 * number which Lua would write otherwise, has a memo in the weak table CSL_JSON_MEMORY. The encoder
 * (json.lua) reads it:
 *
 *   order   an object's keys
 *   values  by key, each such number as it was decoded; in an array, every element that is no table
 *   texts   by key, the text of each such number
 *
 * There is no recursion, so any depth that the server can hold is read, and a long text can be read in
 * slices.
 */
#include "common/json.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/fields.h"
#include "common/numbers.h"

enum {
    EXACT_DIGITS = 15, /* a double holds any number of this many */
    LONGEST_ID = 20,   /* the digits of an unsigned 64-bit integer */
    MANY_MEMBERS = 1024
};

/* The stack. */
enum {
    SOURCE = 1, /* the text, or the reader */
    MEMORY,
    ARRAY_MARK,
    PARENTS, /* by depth */
    KEYS,    /* those of the open objects, end to end */
    ORDERS,  /* by depth, the last memo that held only an order, which the next object may share */
    LEVELS,  /* owns `levels` once they outgrow the C stack */
    SCRATCH, /* room for any long string, once one has been met */
    CURRENT,
    PENDING_KEY /* only between two slices */
};

typedef csl_json_level level;
typedef csl_json_reader reader;

static int malformed(const reader *self) {
    return luaL_error(self->L, "the JSON text is malformed at byte %d", (int)(self->at - self->start) + 1);
}

static char peek(reader *self) {
    while (*self->at == ' ' || *self->at == '\n' || *self->at == '\t' || *self->at == '\r')
        self->at++;
    return *self->at;
}

static bool take(reader *self, char wanted) {
    bool found = peek(self) == wanted;
    self->at += found;
    return found;
}

/* ---- Strings ---- */

static long read_code_unit(const char *at) {
    char digits[5] = {0};
    if (at[0] != '\\' || at[1] != 'u')
        return -1;
    for (int i = 0; i < 4; i++) {
        if (!at[2 + i] || !strchr("0123456789abcdefABCDEF", at[2 + i]))
            return -1;
        digits[i] = at[2 + i];
    }
    return strtol(digits, NULL, 16);
}

/* Half of a surrogate pair, which the json type allows, becomes the three bytes that its number would have.
 */
static char *read_code_point(reader *self, char *out) {
    long code = read_code_unit(self->at);
    if (code < 0)
        malformed(self);
    self->at += 6;
    long low = code >= 0xD800 && code < 0xDC00 ? read_code_unit(self->at) : -1;
    if (low >= 0xDC00 && low < 0xE000) {
        code = 0x10000 + ((code - 0xD800) << 10) + (low - 0xDC00);
        self->at += 6;
    }
    int following = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    *out++ = (char)(following ? 0xFF80 >> following | code >> 6 * following : code);
    while (following-- > 0)
        *out++ = (char)(0x80 | (code >> 6 * following & 0x3F));
    return out;
}

/* At a backslash or a zero byte. Writes up to four bytes, and returns their end. */
static char *read_escape(reader *self, char *out) {
    static const char escapes[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    const char *escape = *self->at && self->at[1] ? strchr(escapes, self->at[1]) : NULL;
    if (!escape)
        return read_code_point(self, out);
    *out = meanings[escape - escapes];
    self->at += 2;
    return out + 1;
}

static void push_string(reader *self) {
    if (!take(self, '"'))
        malformed(self);
    size_t run = strcspn(self->at, "\"\\");
    if (self->at[run] == '"') {
        lua_pushlstring(self->L, self->at, run);
        self->at += run + 1;
        return;
    }
    luaL_Buffer buffer;
    luaL_buffinit(self->L, &buffer);
    for (;; run = strcspn(self->at, "\"\\")) {
        luaL_addlstring(&buffer, self->at, run);
        self->at += run;
        if (*self->at == '"')
            break;
        char bytes[4];
        luaL_addlstring(&buffer, bytes, (size_t)(read_escape(self, bytes) - bytes));
    }
    self->at++;
    luaL_pushresult(&buffer);
}

/* At its opening quote. */
static bool is_long_string(const reader *self) {
    if (self->end - self->at <= CSL_STRIDE)
        return false;
    const char *at = self->at + 1, *stop = self->at + CSL_STRIDE;
    while (at < stop && *at != '"')
        at += 1 + (*at == '\\');
    return at >= stop;
}

static void open_long_string(reader *self) {
    if (lua_isnil(self->L, SCRATCH)) {
        lua_newuserdata(self->L, (size_t)(self->end - self->at));
        lua_replace(self->L, SCRATCH);
    }
    self->at++;
    self->string_length = 0;
    self->place = CSL_JSON_IN_STRING;
}

/* Reads a stride of it. True once it has been pushed. */
static bool push_long_string(reader *self) {
    char *string = lua_touserdata(self->L, SCRATCH), *out = string + self->string_length;
    for (const char *stop = csl_stride_end(self->at, self->end + 1); self->at < stop && *self->at != '"';) {
        if (*self->at && *self->at != '\\')
            *out++ = *self->at++;
        else
            out = read_escape(self, out);
    }
    self->string_length = (size_t)(out - string);
    if (*self->at != '"')
        return false;
    self->at++;
    lua_pushlstring(self->L, string, self->string_length);
    return true;
}

/* ---- Numbers ---- */

static size_t skip_digits(reader *self) {
    const char *from = self->at;
    while (*self->at >= '0' && *self->at <= '9')
        self->at++;
    if (self->at == from)
        malformed(self);
    return (size_t)(self->at - from);
}

/* jsonb spells 1e300 out. No id is that long, and a float that has just these digits loses nothing. */
static bool is_spelled_out_float(const char *digits, size_t count, double value) {
    int significant = (int)count;
    while (digits[significant - 1] == '0')
        significant--;
    if (count <= LONGEST_ID || significant > EXACT_DIGITS + 2 || !isfinite(value))
        return false;
    char text[2 * CSL_NUMBER_SIZE];
    snprintf(text, sizeof text, "%.*e", significant - 1, fabs(value));
    const char *rest = text + 1 + strcspn(text + 1, "0123456789");
    return text[0] == digits[0] && strncmp(rest, digits + 1, (size_t)significant - 1) == 0;
}

/* True if the value would not be written as it was read. */
static bool push_number(reader *self) {
    lua_State *L = self->L;
    const char *start = self->at, *digits = self->at += *self->at == '-';
    size_t whole = skip_digits(self), fraction = 0;
    if (*self->at == '.') {
        self->at++;
        fraction = skip_digits(self);
    }
    bool scaled = *self->at == 'e' || *self->at == 'E';
    if (scaled) {
        self->at += 1 + (self->at[1] == '+' || self->at[1] == '-');
        skip_digits(self);
    }
    if (whole > 1 && *digits == '0')
        malformed(self);
    size_t length = (size_t)(self->at - start);
    bool integral = !fraction && !scaled;
    if (integral && csl_push_integer(L, start, length))
        return *start == '-' && *digits == '0';

    double value = csl_parse_number(start);
    if (integral ? !is_spelled_out_float(digits, whole, value) : !isfinite(value)) {
        lua_pushlstring(L, start, length);
        return true;
    }
    lua_pushnumber(L, value);
    if (!scaled && whole + fraction <= EXACT_DIGITS && self->at[-1] != '0' && fabs(value) >= 1e-4)
        return false;
    char text[CSL_NUMBER_SIZE];
    return csl_format_number(L, -1, text) != length || memcmp(text, start, length) != 0;
}

/* ---- Memos ---- */

/* Gives the current table the memo on top of the stack, which stays there. */
static void attach_memo(lua_State *L) {
    lua_pushvalue(L, CURRENT);
    lua_pushvalue(L, -2);
    lua_rawset(L, MEMORY);
}

static void push_memo(reader *self) {
    level *level = &self->levels[self->depth];
    if (level->has_memo) {
        lua_pushvalue(self->L, CURRENT);
        lua_rawget(self->L, MEMORY);
    } else {
        lua_newtable(self->L);
        attach_memo(self->L);
    }
    level->has_memo = true;
}

/* In a table of the memo on top of the stack. */
static void set_in(lua_State *L, const char *name, int key, int value) {
    csl_enter(L, name);
    lua_pushvalue(L, key);
    lua_pushvalue(L, value);
    lua_rawset(L, -3);
    lua_pop(L, 1);
}

/* The key and the value are on top of the stack. With no `text`, forgets what a repeated key had before. */
static void remember(reader *self, const char *text) {
    lua_State *L = self->L;
    int value = lua_gettop(L), key = value - 1, spelling = value + 1;
    if (text)
        lua_pushlstring(L, text, (size_t)(self->at - text));
    else
        lua_pushnil(L);
    push_memo(self);
    set_in(L, "texts", key, spelling);
    set_in(L, "values", key, text ? value : spelling);
    lua_settop(L, value);
}

/* The last of the members that the next step of closing a table takes. */
static int take_members(reader *self, level *level) {
    int left = level->count - level->remembered, taken = left < MANY_MEMBERS ? left : MANY_MEMBERS;
    csl_spend(self->pace, (size_t)taken * CSL_VALUE_WORK);
    return level->remembered += taken;
}

static void remember_elements(reader *self, level *level) {
    lua_State *L = self->L;
    push_memo(self);
    csl_enter(L, "values");
    int first = level->remembered + 1, last = take_members(self, level);
    for (int i = first; i <= last; i++) {
        lua_rawgeti(L, CURRENT, i);
        /* A child may come to hold its parent, which LuaJIT's weak tables would then never let go. */
        if (lua_istable(L, -1))
            lua_pop(L, 1);
        else
            lua_rawseti(L, -2, i);
    }
}

/* Whether the memo on top of the stack has the current object's keys for its order. */
static bool has_order(reader *self, int count) {
    lua_State *L = self->L;
    if (lua_isnil(L, -1))
        return false;
    lua_getfield(L, -1, "order");
    bool same = (int)lua_rawlen(L, -1) == count;
    for (int i = 1; same && i <= count; i++) {
        lua_rawgeti(L, -1, i);
        lua_rawgeti(L, KEYS, self->key_count - count + i);
        same = lua_rawequal(L, -1, -2);
        lua_pop(L, 2);
    }
    lua_pop(L, 1);
    return same;
}

/* One so long is not shared. */
static void remember_long_order(reader *self, level *level) {
    lua_State *L = self->L;
    push_memo(self);
    csl_enter(L, "order");
    int first = level->remembered + 1, last = take_members(self, level);
    for (int i = first; i <= last; i++) {
        lua_rawgeti(L, KEYS, self->key_count - level->count + i);
        lua_rawseti(L, -2, i);
    }
}

static void remember_order(reader *self, level *level) {
    lua_State *L = self->L;
    level->remembered = level->count;
    lua_rawgeti(L, ORDERS, self->depth);
    if (!has_order(self, level->count)) {
        lua_createtable(L, 0, 1);
        lua_createtable(L, level->count, 0);
        for (int i = 1; i <= level->count; i++) {
            lua_rawgeti(L, KEYS, self->key_count - level->count + i);
            lua_rawseti(L, -2, i);
        }
        lua_setfield(L, -2, "order");
        lua_pushvalue(L, -1);
        lua_rawseti(L, ORDERS, self->depth);
    }
    if (level->has_memo) {
        push_memo(self);
        lua_getfield(L, -2, "order");
        lua_setfield(L, -2, "order");
    } else {
        attach_memo(L);
    }
}

/* ---- Structure ---- */

/* The key and the new table are on top of the stack. */
static void descend(reader *self, bool is_array) {
    lua_State *L = self->L;
    if (is_array) {
        lua_pushvalue(L, ARRAY_MARK);
        lua_setmetatable(L, -2);
    }
    lua_pushvalue(L, -1);
    lua_insert(L, -3);
    lua_rawset(L, CURRENT);
    lua_pushvalue(L, CURRENT);
    lua_rawseti(L, PARENTS, ++self->depth);
    lua_replace(L, CURRENT);
    if (self->depth == self->capacity) {
        size_t size = (size_t)self->capacity * sizeof(level);
        self->levels = memcpy(lua_newuserdata(L, 2 * size), self->levels, size);
        self->capacity *= 2;
        lua_replace(L, LEVELS);
    }
    self->levels[self->depth] = (level){.is_array = is_array};
}

/* Takes several steps if the table has much to remember. */
static void ascend(reader *self) {
    level *level = &self->levels[self->depth];
    if (level->is_array ? !level->has_memo : !level->unsorted)
        level->remembered = level->count;
    else if (level->is_array)
        remember_elements(self, level);
    else if (level->count > MANY_MEMBERS)
        remember_long_order(self, level);
    else
        remember_order(self, level);
    lua_settop(self->L, CURRENT);
    self->place = level->remembered < level->count ? CSL_JSON_AT_CLOSE : CSL_JSON_AT_MEMBER;
    if (self->place == CSL_JSON_AT_CLOSE)
        return;
    self->key_count -= level->is_array ? 0 : level->count;
    lua_pop(self->L, 1);
    lua_rawgeti(self->L, PARENTS, self->depth--);
}

/* jsonb has shorter keys first, and the encoder writes them so. */
static void push_key(reader *self, level *level) {
    lua_State *L = self->L;
    push_string(self);
    if (level->count > 1 && !level->unsorted) {
        size_t length, length_before;
        lua_rawgeti(L, KEYS, self->key_count);
        const char *key = lua_tolstring(L, -2, &length), *before = lua_tolstring(L, -1, &length_before);
        level->unsorted = length == length_before ? memcmp(before, key, length) >= 0 : length < length_before;
        lua_pop(L, 1);
    }
    lua_pushvalue(L, -1);
    lua_rawseti(L, KEYS, ++self->key_count);
    if (!take(self, ':'))
        malformed(self);
}

static bool take_word(reader *self, const char *word) {
    bool found = strncmp(self->at, word, strlen(word)) == 0;
    self->at += found ? strlen(word) : 0;
    return found;
}

/* The key and the value are on top of the stack. */
static void set_member(reader *self, const char *spelled) {
    const level *level = &self->levels[self->depth];
    if (spelled || (level->has_memo && level->unsorted))
        remember(self, spelled);
    lua_rawset(self->L, CURRENT);
    self->place = CSL_JSON_AT_MEMBER;
}

/* Reads the next member of the current table, or opens it if it is a table or a long string. */
static void read_member(reader *self) {
    lua_State *L = self->L;
    level *level = &self->levels[self->depth];
    level->count++;
    if (level->is_array)
        lua_pushinteger(L, level->count);
    else
        push_key(self, level);
    char first = peek(self);
    const char *spelled = NULL, *start = self->at;
    if (first == '[' || first == '{') {
        self->at++;
        lua_newtable(L);
        descend(self, first == '[');
        return;
    }
    if (first == '"' && is_long_string(self)) {
        open_long_string(self);
        return;
    }
    if (first == '"')
        push_string(self);
    else if (first == '-' || (first >= '0' && first <= '9'))
        spelled = push_number(self) ? start : NULL;
    else if (take_word(self, "null"))
        lua_pushlightuserdata(L, NULL);
    else if (take_word(self, "true") || take_word(self, "false"))
        lua_pushboolean(L, first == 't');
    else
        malformed(self);
    set_member(self, spelled);
}

static void step(reader *self) {
    const level *level = &self->levels[self->depth];
    if (self->place == CSL_JSON_IN_STRING) {
        if (push_long_string(self))
            set_member(self, NULL);
    } else if (self->place == CSL_JSON_AT_CLOSE || take(self, level->is_array ? ']' : '}')) {
        ascend(self);
    } else if (level->count == 0 || take(self, ',')) {
        read_member(self);
    } else {
        malformed(self);
    }
}

/* The document is read as the only element of a list. */
static void begin(reader *self) {
    lua_State *L = self->L;
    lua_settop(L, SOURCE);
    lua_getfield(L, LUA_REGISTRYINDEX, CSL_JSON_MEMORY);
    if (lua_isnil(L, MEMORY)) {
        lua_newtable(L);
        lua_replace(L, MEMORY);
    }
    luaL_getmetatable(L, self->array_mark);
    for (int slot = PARENTS; slot <= CURRENT; slot++) {
        if (slot == LEVELS || slot == SCRATCH)
            lua_pushnil(L);
        else
            lua_newtable(L);
    }
    self->place = CSL_JSON_AT_MEMBER;
    read_member(self);
}

/* Pushes the value, unless it has paused. */
static bool read_slice(lua_State *L, reader *self, csl_pace *pace) {
    const char *counted = self->at;
    self->L = L;
    self->pace = pace;
    if (self->capacity == CSL_FEW_JSON_LEVELS)
        self->levels = self->few;
    if (self->place == CSL_JSON_AT_START)
        begin(self);
    for (;; step(self)) {
        csl_spend(pace, (size_t)(self->at - counted) + CSL_VALUE_WORK);
        counted = self->at;
        if (self->depth == 0 && self->place == CSL_JSON_AT_MEMBER)
            break;
        if (csl_must_pause(pace))
            return false;
    }
    peek(self);
    if (self->at != self->end)
        malformed(self);
    lua_rawgeti(L, CURRENT, 1);
    return true;
}

void csl_start_json(reader *self, const char *text, size_t length, const char *array_mark) {
    self->start = self->at = text;
    self->end = text + length;
    self->array_mark = array_mark;
    self->place = CSL_JSON_AT_START;
    self->few[0] = (level){.is_array = true};
    self->depth = self->key_count = 0;
    self->capacity = CSL_FEW_JSON_LEVELS;
}

/* At a pause it returns its whole stack, which is its arguments the next time. */
static int read_protected(lua_State *L) {
    reader *self = lua_touserdata(L, SOURCE);
    if (self->place != CSL_JSON_IN_STRING)
        lua_settop(L, CURRENT);
    if (read_slice(L, self, self->pace))
        return 1;
    lua_settop(L, PENDING_KEY);
    return PENDING_KEY;
}

csl_progress csl_read_json(lua_State *L, reader *self, csl_pace *pace) {
    int kept = self->place == CSL_JSON_AT_START ? 0 : PENDING_KEY, base = lua_gettop(L) - kept;
    self->pace = pace;
    lua_pushcfunction(L, read_protected);
    lua_pushlightuserdata(L, self);
    if (kept) {
        lua_replace(L, base + SOURCE);
        lua_insert(L, base + 1);
    }
    if (lua_pcall(L, kept ? kept : 1, LUA_MULTRET, 0) != 0)
        return CSL_FAILED;
    return lua_gettop(L) == base + 1 ? CSL_DONE : CSL_PAUSED;
}

int csl_decode_json_marking(lua_State *L, const char *array_mark) {
    size_t length;
    const char *text = luaL_checklstring(L, SOURCE, &length);
    reader self;
    csl_pace pace = csl_without_pauses();
    csl_start_json(&self, text, length, array_mark);
    read_slice(L, &self, &pace);
    return 1;
}

int csl_decode_json(lua_State *L) {
    return csl_decode_json_marking(L, CSL_JSON_ARRAY);
}
