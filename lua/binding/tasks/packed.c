/* Each value is a tag and what the tag calls for. Tables are numbered as they are met, so that one which
 * occurs twice is copied once: the copy has the same shape, and costs no more than the original. */
#include "binding/tasks/packed.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/list.h"
#include "binding/pools/pools.h"
#include "binding/values/rows.h"

enum {
    MAX_DEPTH = 200,
    MAX_MEGABYTES = 256,
    SHOWN_KEYS = 8,
    SLOTS_PER_LEVEL = 12
};

typedef enum {
    NIL,
    FALSE,
    TRUE,
    JSON_NULL,
    INTEGER,
    FLOAT,
    STRING,
    TABLE, /* its marker, the size of its sequence and of the rest; the sequence; then keys and values */
    REPEAT,
    REMEMBERED, /* followed by a table that was decoded from JSON, and its memo */
    POOL,       /* followed by its options, or nil */
    RESULT      /* followed by its rows, and the two values that describe it */
} tag;

/* The metatables that cross. A table's marker is a position here, from 1. */
static const char *const markers[] = {"cistern.bytea", "cistern.array", "cistern.json",
                                      CSL_JSON_ARRAY,  CSL_LOOSE_ARRAY, CSL_EMPTY_ARRAY};

typedef struct {
    uint32_t marker, items, pairs;
} table_head;

void csl_packed_clear(csl_packed *values) {
    for (uint32_t i = 0; i < values->pool_count; i++)
        cistern_pool_unref(values->pools[i]);
    free((void *)values->pools);
    if (values->data != values->small)
        free(values->data);
    *values = (csl_packed){0};
}

void csl_packed_move(csl_packed *to, csl_packed *from) {
    *to = *from;
    if (from->data == from->small)
        to->data = to->small;
    *from = (csl_packed){0};
}

static void push_transfer(lua_State *L, const char *function) {
    csl_require(L, "cistern.workers.pool_transfer");
    lua_getfield(L, -1, function);
    lua_remove(L, -2);
}

/* ---- Packing ---- */

typedef struct {
    lua_State *L;
    csl_packed *out;
    int seen;   /* the stack slot of a table from each table met to its number, negated while it is open */
    int memory; /* that of CSL_JSON_MEMORY, which may be nil */
    int tables;
    int depth;
    int keys[SHOWN_KEYS]; /* the stack slots of the keys that lead to the value in hand */
    cistern_code code;
    const char *problem;
} packer;

static bool refuse(packer *self, cistern_code code, const char *problem) {
    self->code = code;
    self->problem = problem;
    return false;
}

static bool grow(packer *self, size_t extra) {
    const size_t limit = (size_t)MAX_MEGABYTES << 20;
    csl_packed *out = self->out;
    if (extra > limit - out->length)
        return refuse(self, CISTERN_TOO_LARGE,
                      lua_pushfstring(self->L, "passes %d MB in all", MAX_MEGABYTES));
    size_t capacity = 2 * (size_t)out->length + extra + 256;
    capacity = capacity < limit ? capacity : limit;
    bool was_small = out->data == out->small;
    char *data = realloc(was_small ? NULL : out->data, capacity);
    if (!data)
        return refuse(self, CISTERN_NO_RESOURCES, "does not fit in memory");
    if (was_small)
        memcpy(data, out->small, out->length);
    out->data = data;
    out->capacity = (uint32_t)capacity;
    return true;
}

static inline bool put(packer *self, tag kind, const void *bytes, size_t length) {
    csl_packed *out = self->out;
    if (1 + length > out->capacity - out->length && !grow(self, 1 + length))
        return false;
    out->data[out->length] = (char)kind;
    memcpy(out->data + out->length + 1, bytes, length);
    out->length += (uint32_t)(1 + length);
    return true;
}

static bool pack_number(packer *self, int index) {
#if !CSL_LUAJIT
    if (lua_isinteger(self->L, index)) {
        lua_Integer integer = lua_tointeger(self->L, index);
        return put(self, INTEGER, &integer, sizeof integer);
    }
#endif
    lua_Number number = lua_tonumber(self->L, index);
    return put(self, FLOAT, &number, sizeof number);
}

static bool pack_string(packer *self, int index) {
    size_t length;
    const char *text = lua_tolstring(self->L, index, &length);
    uint32_t short_length = (uint32_t)length; /* `grow` refuses what this would cut */
    csl_packed *out = self->out;
    if (!put(self, STRING, &short_length, sizeof short_length) ||
        (length > out->capacity - out->length && !grow(self, length)))
        return false;
    memcpy(out->data + out->length, text, length);
    out->length += short_length;
    return true;
}

static bool pack_handle(packer *self, cistern_pool *pool) {
    csl_packed *out = self->out;
    uint32_t position = 0;
    while (position < out->pool_count && out->pools[position] != pool)
        position++;
    if (position == out->pool_count) {
        cistern_pool **pools = (cistern_pool **)realloc((void *)out->pools, (position + 1) * sizeof(void *));
        if (!pools)
            return refuse(self, CISTERN_NO_RESOURCES, "does not fit in memory");
        out->pools = pools;
        out->pools[out->pool_count++] = cistern_pool_ref(pool);
    }
    return put(self, POOL, &position, sizeof position);
}

/* The metatable is on top of the stack. */
static uint32_t find_marker(lua_State *L) {
    for (uint32_t i = 0; i < CS_COUNT(markers); i++) {
        luaL_getmetatable(L, markers[i]);
        bool found = lua_rawequal(L, -1, -2);
        lua_pop(L, 1);
        if (found)
            return i + 1;
    }
    return 0;
}

static void note_table(packer *self, int index, int number) {
    lua_pushvalue(self->L, index);
    lua_pushinteger(self->L, number);
    lua_rawset(self->L, self->seen);
}

static bool pack(packer *self, int index);

/* After a failure the keys stay on the stack, for the message. */
static bool pack_fields(packer *self, int index, table_head head) {
    lua_State *L = self->L;
    uint32_t head_at = self->out->length + 1;
    if (!put(self, TABLE, &head, sizeof head))
        return false;
    int key = lua_gettop(L) + 1;
    if (self->depth < SHOWN_KEYS)
        self->keys[self->depth] = key;
    self->depth++;
    for (lua_pushnil(L); lua_next(L, index); lua_pop(L, 1)) {
        bool in_sequence =
            head.pairs == 0 && lua_type(L, key) == LUA_TNUMBER && lua_tonumber(L, key) == head.items + 1;
        *(in_sequence ? &head.items : &head.pairs) += 1;
        if ((!in_sequence && !pack(self, key)) || !pack(self, key + 1))
            return false;
    }
    self->depth--;
    memcpy(self->out->data + head_at, &head, sizeof head);
    return true;
}

static bool pack_plain_table(packer *self, int index, uint32_t marker) {
    lua_State *L = self->L;
    lua_pushvalue(L, index);
    lua_rawget(L, self->seen);
    int number = (int)lua_tointeger(L, -1);
    lua_pop(L, 1);
    if (number < 0)
        return refuse(self, CISTERN_INVALID, "is a table that contains itself (a cycle)");
    if (number > 0) {
        self->out->has_repeats = true;
        return put(self, REPEAT, &number, sizeof number);
    }
    number = ++self->tables;
    note_table(self, index, -number);
    if (!pack_fields(self, index, (table_head){.marker = marker}))
        return false;
    note_table(self, index, number);
    return true;
}

static bool pack_with_memo(packer *self, int index, uint32_t marker) {
    lua_State *L = self->L;
    if (lua_isnil(L, self->memory))
        return pack_plain_table(self, index, marker);
    lua_pushvalue(L, index);
    lua_rawget(L, self->memory);
    int memo = lua_gettop(L);
    bool packed = lua_isnil(L, memo)
                      ? pack_plain_table(self, index, marker)
                      : put(self, REMEMBERED, "", 0) && pack_plain_table(self, index, marker) &&
                            pack_plain_table(self, memo, 0);
    if (packed)
        lua_pop(L, 1);
    return packed;
}

static bool pack_table(packer *self, int index) {
    lua_State *L = self->L;
    if (self->depth >= MAX_DEPTH)
        return refuse(self, CISTERN_INVALID, lua_pushfstring(L, "is nested more than %d deep", MAX_DEPTH));
    luaL_checkstack(L, SLOTS_PER_LEVEL, "nested tables");
    if (lua_isnil(L, self->seen)) {
        lua_createtable(L, 0, 1);
        lua_replace(L, self->seen);
        lua_getfield(L, LUA_REGISTRYINDEX, CSL_JSON_MEMORY);
        lua_replace(L, self->memory);
    }
    if (!lua_getmetatable(L, index))
        return pack_with_memo(self, index, 0);

    uint32_t marker = find_marker(L);
    lua_pushliteral(L, "handle");
    lua_rawget(L, index);
    cistern_pool *pool = csl_test_pool(L, -1);
    lua_pop(L, 2);

    int top = lua_gettop(L);
    bool packed;
    if (pool) {
        push_transfer(L, "leave");
        lua_pushvalue(L, index);
        lua_call(L, 1, 1);
        packed = pack_handle(self, pool) && pack(self, top + 1);
    } else if (csl_push_result_fields(L, index)) {
        packed = put(self, RESULT, "", 0) && pack_plain_table(self, index, 0) && pack(self, top + 1) &&
                 pack(self, top + 2);
    } else {
        packed = pack_with_memo(self, index, marker);
    }
    if (packed)
        lua_settop(L, top);
    return packed;
}

static bool refuse_type(packer *self, int index) {
    lua_State *L = self->L;
    const char *type = lua_isthread(L, index) ? "coroutine" : luaL_typename(L, index);
    if (luaL_getmetafield(L, index, "__name") && lua_type(L, -1) == LUA_TSTRING)
        type = lua_pushfstring(L, "%s (%s)", type, lua_tostring(L, -1));
    return refuse(self, CISTERN_INVALID, lua_pushfstring(L, "is a %s", type));
}

static bool pack(packer *self, int index) {
    lua_State *L = self->L;
    switch (lua_type(L, index)) {
    case LUA_TNIL:
        return put(self, NIL, "", 0);
    case LUA_TBOOLEAN:
        return put(self, lua_toboolean(L, index) ? TRUE : FALSE, "", 0);
    case LUA_TNUMBER:
        return pack_number(self, index);
    case LUA_TSTRING:
        return pack_string(self, index);
    case LUA_TTABLE:
        return pack_table(self, index);
    case LUA_TLIGHTUSERDATA:
        return lua_touserdata(L, index) ? refuse_type(self, index) : put(self, JSON_NULL, "", 0);
    default:
        return refuse_type(self, index);
    }
}

static void describe_path(const packer *self, char *text, size_t size) {
    size_t used = 0;
    text[0] = '\0';
    for (int level = 0; level < self->depth && level < SHOWN_KEYS; level++) {
        int key = self->keys[level], type = lua_type(self->L, key);
        if (type == LUA_TSTRING)
            used += (size_t)snprintf(text + used, size - used, ".%.40s", lua_tostring(self->L, key));
        else if (type == LUA_TNUMBER)
            used += (size_t)snprintf(text + used, size - used, "[%.17g]", lua_tonumber(self->L, key));
        else
            used += (size_t)snprintf(text + used, size - used, "[a %s key]", lua_typename(self->L, type));
    }
}

bool csl_pack(lua_State *L, int first, csl_packed *values, const char *noun, cistern_error **error) {
    int last = lua_gettop(L);
    luaL_checkstack(L, SLOTS_PER_LEVEL, "too many values");
    lua_settop(L, last + 2);
    packer self = {.L = L, .out = values, .seen = last + 1, .memory = last + 2};
    values->data = values->small;
    values->capacity = sizeof values->small;
    int index = first;
    while (index <= last && pack(&self, index))
        index++;
    if (index > last) {
        values->count = index - first;
    } else {
        char path[SHOWN_KEYS * 48];
        describe_path(&self, path, sizeof path);
        cs_fail(error, self.code, "%s %d%s%s%s %s, so it cannot be copied to another thread", noun,
                index - first + 1, self.depth ? " at " : "", path, self.depth > SHOWN_KEYS ? "..." : "",
                self.problem);
    }
    lua_settop(L, last);
    return index > last;
}

/* ---- Unpacking ---- */

typedef struct {
    lua_State *L;
    const csl_packed *values;
    const char *at;
    int made; /* the stack slot of the tables by number, or 0 if none repeats */
    int tables;
} unpacker;

static inline void take(unpacker *self, void *out, size_t size) {
    memcpy(out, self->at, size);
    self->at += size;
}

static void set_marker(lua_State *L, const char *name) {
    luaL_getmetatable(L, name);
    if (lua_isnil(L, -1)) {
        csl_require(L, "cistern.core");
        lua_pop(L, 2);
        luaL_getmetatable(L, name);
    }
    lua_setmetatable(L, -2);
}

static void unpack(unpacker *self);

static void unpack_table(unpacker *self) {
    lua_State *L = self->L;
    table_head head;
    take(self, &head, sizeof head);
    luaL_checkstack(L, SLOTS_PER_LEVEL, "nested tables");
    lua_createtable(L, (int)head.items, (int)head.pairs);
    if (self->made) {
        lua_pushvalue(L, -1);
        lua_rawseti(L, self->made, ++self->tables);
    }
    for (int i = 1; i <= (int)head.items; i++) {
        unpack(self);
        lua_rawseti(L, -2, i);
    }
    for (uint32_t i = 0; i < head.pairs; i++) {
        unpack(self);
        unpack(self);
        lua_rawset(L, -3);
    }
    if (head.marker)
        set_marker(L, markers[head.marker - 1]);
}

static void unpack_remembered(unpacker *self) {
    lua_State *L = self->L;
    luaL_checkstack(L, SLOTS_PER_LEVEL, "nested tables");
    unpack(self);
    csl_push_weak_table(L, CSL_JSON_MEMORY, "k");
    lua_pushvalue(L, -2);
    unpack(self);
    lua_rawset(L, -3);
    lua_pop(L, 1);
}

static void unpack_pool(unpacker *self) {
    lua_State *L = self->L;
    uint32_t position;
    take(self, &position, sizeof position);
    luaL_checkstack(L, SLOTS_PER_LEVEL, "nested tables");
    push_transfer(L, "arrive");
    csl_push_pool(L, self->values->pools[position]);
    unpack(self);
    lua_call(L, 2, 1);
}

static void unpack_result(unpacker *self) {
    luaL_checkstack(self->L, SLOTS_PER_LEVEL, "nested tables");
    csl_require(self->L, "cistern.core");
    lua_pop(self->L, 1);
    for (int i = 0; i < 3; i++)
        unpack(self);
    csl_set_result_fields(self->L);
}

static void unpack(unpacker *self) {
    lua_State *L = self->L;
    tag kind = (tag)*self->at++;
    union {
        lua_Integer integer;
        lua_Number number;
        uint32_t length;
        int table;
    } value;
    switch (kind) {
    case NIL:
        lua_pushnil(L);
        break;
    case FALSE:
    case TRUE:
        lua_pushboolean(L, kind == TRUE);
        break;
    case JSON_NULL:
        lua_pushlightuserdata(L, NULL);
        break;
    case INTEGER:
        take(self, &value.integer, sizeof value.integer);
        lua_pushinteger(L, value.integer);
        break;
    case FLOAT:
        take(self, &value.number, sizeof value.number);
        lua_pushnumber(L, value.number);
        break;
    case STRING:
        take(self, &value.length, sizeof value.length);
        lua_pushlstring(L, self->at, value.length);
        self->at += value.length;
        break;
    case TABLE:
        unpack_table(self);
        break;
    case REPEAT:
        take(self, &value.table, sizeof value.table);
        lua_rawgeti(L, self->made, value.table);
        break;
    case REMEMBERED:
        unpack_remembered(self);
        break;
    case POOL:
        unpack_pool(self);
        break;
    case RESULT:
        unpack_result(self);
        break;
    }
}

int csl_unpack(lua_State *L, const csl_packed *values) {
    unpacker self = {.L = L, .values = values, .at = values->data};
    luaL_checkstack(L, values->count + 1, "too many values");
    if (values->has_repeats) {
        lua_newtable(L);
        self.made = lua_gettop(L);
    }
    for (int i = 0; i < values->count; i++)
        unpack(&self);
    if (self.made)
        lua_remove(L, self.made);
    return values->count;
}
