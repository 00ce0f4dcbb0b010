/* A result is a plain list of rows. Its other fields come from its metatable, which is shared by all results
 * with the same command tag and column names, so a repeated query builds nothing but its rows. An empty
 * one needs CSL_EMPTY_ARRAY instead, to be encoded as a list, so its own is kept in a weak table.
 */
#include "binding/values/rows.h"

#include <string.h>

#include "base/error.h"

enum {
    MAX_COLUMNS = 1664,        /* PostgreSQL's own limit */
    FIRST_UNFIXED_TYPE = 10000 /* an OID from here on differs between databases */
};

#define DISPLACED "cistern.displaced_metatables"

static const char metatables_key = 0; /* its address is quicker to look up than a name */

static int64_t type_key(const cistern_result *part, uint32_t type) {
    return type < FIRST_UNFIXED_TYPE ? type : csl_type_base(part) + type;
}

/* Pushes a result's own metatable, or else any other that the value has. */
static bool push_metatable(lua_State *L, int index) {
    if (!lua_getmetatable(L, index))
        return false;
    luaL_getmetatable(L, CSL_EMPTY_ARRAY);
    bool displaced = lua_rawequal(L, -1, -2);
    lua_pop(L, 1 + displaced);
    if (!displaced)
        return true;
    lua_getfield(L, LUA_REGISTRYINDEX, DISPLACED);
    lua_pushvalue(L, index);
    lua_rawget(L, -2);
    lua_remove(L, -2);
    bool found = !lua_isnil(L, -1);
    lua_pop(L, !found);
    return found;
}

/* Gives the list at `rows` the metatable on top of the stack, and leaves the list on top. */
static void set_metatable(lua_State *L, int rows) {
    if (lua_rawlen(L, rows) == 0) {
        lua_getfield(L, LUA_REGISTRYINDEX, DISPLACED);
        lua_pushvalue(L, rows);
        lua_pushvalue(L, -3);
        lua_rawset(L, -3);
        luaL_getmetatable(L, CSL_EMPTY_ARRAY);
    }
    lua_setmetatable(L, rows);
    lua_settop(L, rows);
}

/* A metatable's entry 1 is its signature: the tag and each column's name, with a zero byte after each. */
static int index_result(lua_State *L) {
    const char *key = lua_type(L, 2) == LUA_TSTRING ? lua_tostring(L, 2) : "";
    if (!*key || !push_metatable(L, 1))
        return 0;
    lua_getfield(L, -1, "__index");
    if (lua_istable(L, -1)) {
        lua_getfield(L, -1, key);
        return 1;
    }
    lua_pop(L, 1);
    if (strcmp(key, "affected") == 0) {
        lua_rawgeti(L, -1, 2);
        return 1;
    }
    lua_rawgeti(L, -1, 1);
    size_t length;
    const char *signature = luaL_checklstring(L, -1, &length), *end = signature + length;
    if (strcmp(key, "tag") == 0) {
        lua_pushstring(L, signature);
        return 1;
    }
    if (strcmp(key, "columns") != 0)
        return 0;
    lua_newtable(L);
    int count = 0;
    for (const char *name = signature + strlen(signature) + 1; name < end; name += strlen(name) + 1) {
        lua_pushstring(L, name);
        lua_rawseti(L, -2, ++count);
    }
    return 1;
}

bool csl_push_result_fields(lua_State *L, int index) {
    int top = lua_gettop(L);
    if (!push_metatable(L, index))
        return false;
    lua_pushliteral(L, "__index");
    lua_rawget(L, -2);
    if (lua_tocfunction(L, -1) != index_result) {
        lua_settop(L, top);
        return false;
    }
    lua_pop(L, 1);
    lua_rawgeti(L, top + 1, 1);
    lua_rawgeti(L, top + 1, 2);
    lua_remove(L, top + 1);
    return true;
}

void csl_set_result_fields(lua_State *L) {
    int rows = lua_gettop(L) - 2, signature = rows + 1, affected = rows + 2, metatables = rows + 3;
    lua_pushlightuserdata(L, (void *)&metatables_key);
    lua_rawget(L, LUA_REGISTRYINDEX);
    lua_pushvalue(L, signature);
    lua_rawget(L, metatables);
    if (lua_isnil(L, -1)) {
        lua_createtable(L, 2, 1);
        lua_pushvalue(L, signature);
        lua_rawseti(L, -2, 1);
        lua_pushvalue(L, affected);
        lua_rawseti(L, -2, 2);
        lua_pushcfunction(L, index_result);
        lua_setfield(L, -2, "__index");
        lua_pushvalue(L, signature);
        lua_pushvalue(L, -2);
        lua_rawset(L, metatables);
    }
    set_metatable(L, rows);
}

static void set_fields(lua_State *L, const cistern_result *part) {
    luaL_Buffer buffer;
    luaL_buffinit(L, &buffer);
    for (int column = -1, columns = cistern_result_columns(part); column < columns; column++) {
        const char *text = column < 0 ? cistern_result_tag(part) : cistern_result_column_name(part, column);
        luaL_addlstring(&buffer, text, strlen(text) + 1);
    }
    luaL_pushresult(&buffer);
    lua_pushinteger(L, (lua_Integer)cistern_result_affected(part));
    csl_set_result_fields(L);
}

typedef enum {
    NAMED,
    NAMED_SPARSE,
    LISTED
} row_form;

typedef struct {
    int base; /* each column's name and then its plan lie on the stack above this */
    int columns;
    row_form form;
    unsigned char kinds[MAX_COLUMNS]; /* a csl_kind, or 0 for another plan */
} layout;

/* False if a column has no plan. */
static bool lay_out(lua_State *L, const cistern_result *part, int plans, layout *layout) {
    layout->base = lua_gettop(L);
    layout->columns = cistern_result_columns(part);
    if (layout->columns > MAX_COLUMNS)
        luaL_error(L, "a result has more than %d columns", MAX_COLUMNS);
    luaL_checkstack(L, 2 * layout->columns + LUA_MINSTACK, "too many columns");
    for (int column = 0; column < layout->columns; column++) {
        lua_pushstring(L, cistern_result_column_name(part, column));
        lua_pushinteger(L, type_key(part, cistern_result_column_type(part, column)));
        lua_rawget(L, plans);
        if (lua_isnil(L, -1))
            return false;
        layout->kinds[column] = (unsigned char)lua_tointeger(L, -1);
    }
    return true;
}

static cistern_error *push_row(lua_State *L, const cistern_result *part, int row, const layout *layout) {
    bool listed = layout->form == LISTED;
    lua_createtable(L, listed ? layout->columns : 0, listed ? 0 : layout->columns);
    for (int column = 0; column < layout->columns; column++) {
        csl_kind kind = layout->kinds[column];
        size_t length = 0;
        const char *text = cistern_result_value(part, row, column, csl_needs_length(kind) ? &length : NULL);
        int name = layout->base + 1 + 2 * column;
        if (!text && layout->form == NAMED_SPARSE)
            continue;
        if (!listed)
            lua_pushvalue(L, name);
        if (!text && listed) {
            lua_pushlightuserdata(L, NULL);
        } else if (!text) {
            lua_pushnil(L); /* an earlier column may have the same name */
        } else if (kind) {
            csl_push_simple(L, kind, text, length);
        } else if (!csl_push_value(L, name + 1, text, length)) {
            cistern_error *error = cistern_error_new(
                CISTERN_INVALID, "the statement ran, but its column '%s' cannot be decoded: %s",
                lua_tostring(L, name), lua_isstring(L, -1) ? lua_tostring(L, -1) : "an error");
            return cs_error_set(cs_error_set(error, "column", lua_tostring(L, name)), "outcome", "unknown");
        }
        if (listed)
            lua_rawseti(L, -2, column + 1);
        else
            lua_rawset(L, -3);
    }
    return NULL;
}

/* Pushes the rows of the parts from `first` up to `end`, which have the same columns. */
static bool push_rows(lua_State *L, const cistern_result *first, const cistern_result *end, int plans,
                      row_form form, cistern_error **error) {
    lua_createtable(L, cistern_result_rows(first), 0);
    int rows = lua_gettop(L), count = 0;
    layout layout;
    layout.form = form;
    if (!lay_out(L, first, plans, &layout))
        return false;
    const cistern_result *last = first;
    for (const cistern_result *part = first; part != end; last = part, part = cistern_result_next(part)) {
        for (int row = 0, total = cistern_result_rows(part); row < total; row++) {
            if ((*error = push_row(L, part, row, &layout)))
                return false;
            lua_rawseti(L, rows, ++count);
        }
    }
    lua_settop(L, rows);
    set_fields(L, last);
    return true;
}

static int push_types(lua_State *L, const cistern_result *result) {
    lua_pushboolean(L, false);
    lua_newtable(L);
    for (const cistern_result *part = result; part; part = cistern_result_next(part)) {
        for (int column = 0; column < cistern_result_columns(part); column++) {
            lua_pushinteger(L, type_key(part, cistern_result_column_type(part, column)));
            lua_pushboolean(L, true);
            lua_rawset(L, -3);
        }
    }
    return 2;
}

static int push_totals(lua_State *L, const cistern_result *result, bool with_data) {
    luaL_Buffer buffer;
    luaL_buffinit(L, &buffer);
    int64_t affected = 0;
    for (const cistern_result *part = result; part; part = cistern_result_next(part)) {
        size_t length;
        const char *data = cistern_result_data(part, &length);
        if (data)
            luaL_addlstring(&buffer, data, length);
        else
            affected += cistern_result_affected(part);
    }
    luaL_pushresult(&buffer);
    lua_pushinteger(L, (lua_Integer)affected);
    return with_data ? 2 : 1;
}

static int push_parameters(lua_State *L, const cistern_result *description) {
    lua_newtable(L);
    for (int i = 0; i < cistern_result_parameters(description); i++) {
        lua_pushinteger(L, type_key(description, cistern_result_parameter_type(description, i)));
        lua_rawseti(L, -2, i + 1);
    }
    return 1;
}

int csl_push_result(lua_State *L, const cistern_result *result, int plans, bool arrays, csl_shape shape,
                    cistern_error **error) {
    if (shape == CSL_TOTAL || shape == CSL_COPIED)
        return push_totals(L, result, shape == CSL_COPIED);
    if (shape == CSL_PARAMETERS)
        return push_parameters(L, result);
    row_form form = arrays ? LISTED : shape == CSL_SPARSE ? NAMED_SPARSE : NAMED;
    if (shape == CSL_ONE && result)
        return push_rows(L, result, NULL, plans, form, error) || *error ? 1 : push_types(L, result);
    lua_newtable(L);
    int count = 0;
    for (const cistern_result *part = result; part; part = cistern_result_next(part)) {
        if (!push_rows(L, part, cistern_result_next(part), plans, form, error))
            return *error ? 1 : push_types(L, result);
        lua_rawseti(L, -2, ++count);
    }
    return 1;
}

/* (plan, text) */
static int decode(lua_State *L) {
    size_t length;
    const char *text = luaL_checklstring(L, 2, &length);
    if (csl_push_value(L, 1, text, length))
        return 1;
    lua_pushnil(L);
    lua_insert(L, -2);
    return 2;
}

/* (list, fields) */
static int as_result(lua_State *L) {
    luaL_checktype(L, 1, LUA_TTABLE);
    luaL_checktype(L, 2, LUA_TTABLE);
    lua_createtable(L, 0, 1);
    lua_pushvalue(L, 2);
    lua_setfield(L, -2, "__index");
    set_metatable(L, 1);
    return 1;
}

void csl_open_rows(lua_State *L) {
    static const luaL_Reg functions[] = {{"as_result", as_result}, {"decode", decode}, {NULL, NULL}};
    luaL_setfuncs(L, functions, 0);
    csl_push_weak_table(L, DISPLACED, "k");
    luaL_getmetatable(L, CSL_EMPTY_ARRAY);
    lua_pushcfunction(L, index_result);
    lua_setfield(L, -2, "__index");
    lua_pop(L, 2);
    lua_pushlightuserdata(L, (void *)&metatables_key);
    csl_push_weak_table(L, "cistern.result_metatables", "v");
    lua_rawset(L, LUA_REGISTRYINDEX);

    lua_newtable(L);
    csl_set_integer(L, "text", CSL_TEXT);
    csl_set_integer(L, "boolean", CSL_BOOLEAN);
    csl_set_integer(L, "integer", CSL_INTEGER);
    csl_set_integer(L, "float", CSL_FLOAT);
    csl_set_integer(L, "bytea", CSL_BYTEA);
    lua_setfield(L, -2, "kinds");
    lua_newtable(L);
    csl_set_integer(L, "one", CSL_ONE);
    csl_set_integer(L, "each", CSL_EACH);
    csl_set_integer(L, "sparse", CSL_SPARSE);
    csl_set_integer(L, "total", CSL_TOTAL);
    csl_set_integer(L, "parameters", CSL_PARAMETERS);
    csl_set_integer(L, "copied", CSL_COPIED);
    lua_setfield(L, -2, "shapes");
}
