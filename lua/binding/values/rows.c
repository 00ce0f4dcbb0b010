#include "binding/values/rows.h"

#include "base/error.h"

static bool joins_parts(const csl_rows *self) {
    return self->shape <= CSL_STREAMED || self->shape == CSL_ONE;
}

void csl_start_rows(lua_State *L, csl_rows *self, const cistern_result *result, int plans, bool listed,
                    csl_shape shape) {
    self->result = self->part = result;
    self->shape = shape;
    self->listed = listed;
    self->plans = plans;
    self->null = self->twin = self->list = self->results = 0;
    self->in_row = self->in_value = false;
    csl_start_decoder(&self->decoder, (csl_pace){0});
    if (shape == CSL_FILLED) {
        lua_getfield(L, plans, "null");
        self->null = lua_gettop(L);
    }
    if (shape < CSL_TOTAL && (!joins_parts(self) || !result))
        lua_newtable(L);
}

/* Pushes the list for the rows, and what reads them. False if a column has no plan. */
static bool lay_out(lua_State *L, csl_rows *self) {
    const cistern_result *part = self->part;
    self->columns = cistern_result_columns(part);
    if (self->columns > CSL_MAX_COLUMNS)
        luaL_error(L, "a result has more than %d columns", CSL_MAX_COLUMNS);
    luaL_checkstack(L, 2 * self->columns + CSL_DECODER_SLOTS, "too many columns");
    if (self->shape == CSL_SCRIPT && !cistern_result_next(part)) {
        lua_createtable(L, cistern_result_rows(part), 0);
        self->twin = lua_gettop(L);
    }
    lua_createtable(L, cistern_result_rows(part), 0);
    self->list = lua_gettop(L);
    self->rows = self->row = 0;
    for (int column = 0; column < self->columns; column++) {
        lua_pushstring(L, cistern_result_column_name(part, column));
        lua_pushinteger(L, csl_type_key(part, cistern_result_column_type(part, column)));
        lua_rawget(L, self->plans);
        if (lua_isnil(L, -1))
            return false;
        csl_kind kind = (csl_kind)lua_tointeger(L, -1);
        self->kinds[column] = kind == CSL_BYTEA ? 0 : (unsigned char)kind;
    }
    return true;
}

/* The reason is on top of the stack. */
static cistern_error *undecodable(lua_State *L, const char *column) {
    cistern_error *error =
        cistern_error_new(CISTERN_INVALID, "the statement ran, but its column '%s' cannot be decoded: %s",
                          column, lua_isstring(L, -1) ? lua_tostring(L, -1) : "an error");
    return cs_error_set(cs_error_set(error, "column", column), "outcome", "unknown");
}

/* Sets the columns of the row on top of the stack. False at a pause or a failure. */
static bool fill_row(lua_State *L, csl_rows *self, cistern_error **error) {
    bool listed = self->listed;
    for (int column = self->column; column < self->columns; column++) {
        csl_kind kind = self->kinds[column];
        size_t length = 0;
        const char *text =
            cistern_result_value(self->part, self->row, column, csl_needs_length(kind) ? &length : NULL);
        int name = self->list + 1 + 2 * column;
        if (!text && self->shape == CSL_SPARSE)
            continue;
        if (!listed && !self->in_value)
            lua_pushvalue(L, name);
        if (!text && listed) {
            lua_pushlightuserdata(L, NULL);
        } else if (!text) {
            lua_pushnil(L); /* an earlier column may have the same name */
        } else if (kind) {
            csl_push_simple(L, kind, text, length);
        } else {
            csl_progress progress = csl_push_value(L, &self->decoder, name + 1, text, length);
            self->in_value = progress == CSL_PAUSED;
            self->column = column;
            if (progress == CSL_FAILED)
                *error = undecodable(L, lua_tostring(L, name));
            if (progress != CSL_DONE)
                return false;
        }
        if (self->null && lua_isnil(L, -1))
            lua_copy(L, self->null, -1);
        if (listed)
            lua_rawseti(L, -2, column + 1);
        else
            lua_rawset(L, -3);
        csl_spend(&self->decoder.pace, length);
        if (csl_must_pause(&self->decoder.pace)) {
            self->column = column + 1;
            return false;
        }
    }
    return true;
}

static bool add_rows(lua_State *L, csl_rows *self, cistern_error **error) {
    for (int total = cistern_result_rows(self->part); self->row < total; self->row++) {
        if (!self->in_row) {
            if (csl_must_pause(&self->decoder.pace))
                return false;
            lua_createtable(L, self->listed ? self->columns : 0, self->listed ? 0 : self->columns);
            self->column = 0;
        }
        self->in_row = !fill_row(L, self, error);
        if (self->in_row)
            return false;
        self->rows++;
        if (self->twin) {
            lua_pushvalue(L, -1);
            lua_rawseti(L, self->twin, self->rows);
        }
        lua_rawseti(L, self->list, self->rows);
        csl_spend(&self->decoder.pace, CSL_VALUE_WORK * (size_t)(self->columns + 1));
    }
    return true;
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
        lua_pushinteger(L, csl_type_key(description, cistern_result_parameter_type(description, i)));
        lua_rawseti(L, -2, i + 1);
    }
    return 1;
}

int csl_push_rows(lua_State *L, csl_rows *self, csl_pace pace, cistern_error **error) {
    if (self->shape == CSL_TOTAL || self->shape == CSL_COPIED)
        return push_totals(L, self->result, self->shape == CSL_COPIED);
    if (self->shape == CSL_PARAMETERS)
        return push_parameters(L, self->result);
    self->decoder.pace = pace;
    while (self->part) {
        if (csl_must_pause(&self->decoder.pace))
            return 0;
        if (!self->list && !lay_out(L, self))
            return csl_push_types(L, self->result);
        if (!add_rows(L, self, error))
            return 0;
        const cistern_result *ended = self->part;
        self->part = cistern_result_next(ended);
        self->row = 0;
        if (self->part && joins_parts(self))
            continue;
        lua_settop(L, self->list);
        self->list = 0;
        csl_make_result(L, ended);
        if (!joins_parts(self))
            lua_rawseti(L, self->twin ? -3 : -2, ++self->results);
        csl_spend(&self->decoder.pace, CSL_FUNCTION_WORK);
    }
    return self->twin ? 2 : 1;
}

void csl_open_rows(lua_State *L) {
    lua_newtable(L);
    csl_set_integer(L, "query", CSL_QUERY);
    csl_set_integer(L, "stream", CSL_STREAMED);
    csl_set_integer(L, "each", CSL_EACH);
    csl_set_integer(L, "script", CSL_SCRIPT);
    csl_set_integer(L, "one", CSL_ONE);
    csl_set_integer(L, "sparse", CSL_SPARSE);
    csl_set_integer(L, "filled", CSL_FILLED);
    csl_set_integer(L, "total", CSL_TOTAL);
    csl_set_integer(L, "parameters", CSL_PARAMETERS);
    csl_set_integer(L, "copied", CSL_COPIED);
    lua_setfield(L, -2, "shapes");
}
