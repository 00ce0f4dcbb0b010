#include "binding/values/json_rows.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "binding/values/json_text.h"

#define BETWEEN_ROWS ", \n "

enum {
    KEY_BLOCK = 16 /* a short key is copied as one block, whatever follows it */
};

typedef struct {
    const char *plan; /* kept alive on the stack */
    const char *key;  /* quoted, with the brace or comma before it and its colon */
    size_t key_length;
} column_layout;

struct csl_json_rows {
    const cistern_result *result, *part;
    csl_shape shape;
    int plans, list; /* on the stack. The list has the texts, if there are several */
    int texts, rows, row, column, columns;
    bool in_row;
    column_layout *layout; /* with the keys after it; NULL between arrays */
    csl_json_writer writer;
};

csl_json_rows *csl_new_json_rows(const cistern_result *result, int plans, csl_shape shape) {
    while (shape == CSL_SCRIPT && result && cistern_result_next(result))
        result = cistern_result_next(result);
    csl_json_rows *self = malloc(sizeof *self);
    if (self)
        *self = (csl_json_rows){.result = result, .part = result, .shape = shape, .plans = plans};
    return self;
}

void csl_free_json_rows(csl_json_rows *self) {
    if (!self)
        return;
    csl_clear_json_writer(&self->writer);
    free(self->layout);
    free(self);
}

/* Pushes each column's plan. False if one has none. */
static bool push_plans(lua_State *L, csl_json_rows *self) {
    self->columns = cistern_result_columns(self->part);
    luaL_checkstack(L, self->columns + LUA_MINSTACK, "too many columns");
    for (int column = 0; column < self->columns; column++) {
        lua_pushinteger(L, csl_type_key(self->part, cistern_result_column_type(self->part, column)));
        lua_rawget(L, self->plans);
        if (lua_type(L, -1) != LUA_TSTRING)
            return false;
    }
    return true;
}

static bool lay_out(lua_State *L, csl_json_rows *self) {
    size_t size = KEY_BLOCK;
    for (int column = 0; column < self->columns; column++)
        size += sizeof(column_layout) + sizeof ",\"\":" +
                CSL_JSON_ESCAPE_SIZE * strlen(cistern_result_column_name(self->part, column));
    if (!(self->layout = malloc(size)))
        return false;
    self->in_row = false;
    char *key = (char *)(self->layout + self->columns);
    for (int column = 0; column < self->columns; column++) {
        const char *name = cistern_result_column_name(self->part, column);
        *key = column == 0 ? '{' : ',';
        char *end = csl_quote_json(key + 1, name, strlen(name));
        *end++ = ':';
        self->layout[column] =
            (column_layout){lua_tostring(L, column - self->columns), key, (size_t)(end - key)};
        key = end;
    }
    return true;
}

static inline bool add(csl_json_writer *writer, const char *text, size_t length) {
    if (!csl_reserve_json(writer, length))
        return false;
    memcpy(writer->text + writer->length, text, length);
    writer->length += length;
    return true;
}

#define ADD(writer, literal) add(writer, literal, sizeof(literal) - 1)

static inline bool add_key(csl_json_writer *writer, const column_layout *column) {
    if (column->key_length > KEY_BLOCK)
        return add(writer, column->key, column->key_length);
    if (!add(writer, column->key, KEY_BLOCK))
        return false;
    writer->length -= KEY_BLOCK - column->key_length;
    return true;
}

static csl_progress write_row(csl_json_rows *self) {
    csl_json_writer *writer = &self->writer;
    for (; self->column < self->columns; self->column++) {
        const column_layout *column = &self->layout[self->column];
        if (csl_must_pause(&writer->pace))
            return CSL_PAUSED;
        if (writer->depth == 0 && !add_key(writer, column))
            return CSL_FAILED;
        size_t length;
        const char *text = cistern_result_value(self->part, self->row, self->column, &length);
        csl_progress progress = text                  ? csl_write_json(writer, column->plan, text, length)
                                : ADD(writer, "null") ? CSL_DONE
                                                      : CSL_FAILED;
        if (progress != CSL_DONE)
            return progress;
        csl_spend(&writer->pace, length + column->key_length);
    }
    csl_spend(&writer->pace, CSL_VALUE_WORK);
    if (csl_must_pause(&writer->pace))
        return CSL_PAUSED;
    return (self->columns > 0 ? ADD(writer, "}") : ADD(writer, "{}")) ? CSL_DONE : CSL_FAILED;
}

/* Pushes what has been written, or adds it to the list. */
static void take_text(lua_State *L, csl_json_rows *self) {
    lua_pushlstring(L, self->writer.text, self->writer.length);
    self->writer.length = 0;
    if (self->list)
        lua_rawseti(L, self->list, ++self->texts);
}

static csl_progress write_rows(lua_State *L, csl_json_rows *self) {
    bool joined = self->shape != CSL_STREAMED;
    for (int total = cistern_result_rows(self->part); self->row < total; self->row++) {
        if (!self->in_row) {
            if (joined && !(self->rows++ > 0 ? ADD(&self->writer, BETWEEN_ROWS) : ADD(&self->writer, "[")))
                return CSL_FAILED;
            self->column = 0;
        }
        csl_progress progress = write_row(self);
        self->in_row = progress != CSL_DONE;
        if (self->in_row)
            return progress;
        if (!joined)
            take_text(L, self);
    }
    return CSL_DONE;
}

static bool end_array(lua_State *L, csl_json_rows *self) {
    if (!(self->rows > 0 ? ADD(&self->writer, "]") : ADD(&self->writer, "[]")))
        return false;
    self->rows = 0;
    take_text(L, self);
    return true;
}

static int fail(const csl_json_rows *self, cistern_error **error) {
    if (self->writer.problem) {
        const char *column = cistern_result_column_name(self->part, self->column);
        *error = cistern_error_new(CISTERN_INVALID,
                                   "the statement ran, but its column '%s' cannot be written as JSON: %s",
                                   column, self->writer.problem);
        cs_error_set(cs_error_set(*error, "column", column), "outcome", "unknown");
    } else {
        *error = cs_error_memory();
    }
    return 0;
}

int csl_push_json_rows(lua_State *L, csl_json_rows *self, csl_pace pace, cistern_error **error) {
    self->writer.pace = pace;
    if (!self->list && (self->shape == CSL_STREAMED || self->shape == CSL_EACH)) {
        lua_newtable(L);
        self->list = lua_gettop(L);
    }
    while (self->part) {
        if (!self->layout && !push_plans(L, self))
            return csl_push_types(L, self->result);
        csl_progress progress = self->layout || lay_out(L, self) ? write_rows(L, self) : CSL_FAILED;
        if (progress != CSL_DONE)
            return progress == CSL_PAUSED ? 0 : fail(self, error);
        const cistern_result *ended = self->part;
        self->part = cistern_result_next(ended);
        self->row = 0;
        if (self->part && self->shape != CSL_EACH)
            continue;
        free(self->layout);
        self->layout = NULL;
        lua_pop(L, self->columns);
        if (self->shape == CSL_STREAMED)
            csl_make_result(L, ended);
        else if (self->shape == CSL_EACH && !end_array(L, self))
            return fail(self, error);
    }
    return self->list || end_array(L, self) ? 1 : fail(self, error);
}
