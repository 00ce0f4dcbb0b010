/* Where a lease is taken, and what else on the stack tells its work from other work that is taken there. */
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "base/list.h"
#include "base/text.h"
#include "binding/calls/calls.h"

enum {
    FRAMES_SEARCHED = 16,
    FRAMES_OF_VARIANT = 3,
    ARGUMENTS_OF_VARIANT = 3,
    LISTS_ENTERED = 2, /* a list of statements, each with its parameters */
    LONGEST_OPENING = 128
};

static void mix_in(cistern_view *view, const char *text, int line) {
    view->variant = 31 * view->variant + cs_text_hash(text, strlen(text)) + (uint64_t)line;
}

void csl_mix_in_function(lua_State *L, cistern_view *view) {
    lua_Debug function;
    lua_getinfo(L, ">S", &function);
    mix_in(view, function.short_src, function.linedefined);
}

static bool is_statement(const char *text) {
    static const char *const commands[] = {"select", "insert", "update", "delete", "merge", "with", "call"};
    for (size_t i = 0; i < CS_COUNT(commands); i++) {
        size_t length = strlen(commands[i]);
        if (strncasecmp(text, commands[i], length) == 0 && (text[length] == ' ' || text[length] == '\n'))
            return true;
    }
    return false;
}

/* Pops the value on top. If that is a statement, or a list that starts with one, it mixes in the text before
 * anything that may differ from run to run. Other text could be a user's, and make each call new work. */
static void mix_in_statement(lua_State *L, cistern_view *view) {
    for (int depth = 0; depth < LISTS_ENTERED && lua_istable(L, -1); depth++) {
        lua_rawgeti(L, -1, 1);
        lua_remove(L, -2);
    }
    const char *text = lua_type(L, -1) == LUA_TSTRING ? lua_tostring(L, -1) : "";
    text = cistern_sql_token(text).start;
    if (is_statement(text)) {
        char opening[LONGEST_OPENING];
        cs_text_copy(opening, sizeof opening, text);
        opening[strcspn(opening, "'$-/0123456789")] = '\0';
        mix_in(view, opening, 0);
    }
    lua_pop(L, 1);
}

/* A function that is called in the tail has no line above it to go by, but may have been given its work. */
static void mix_in_arguments(lua_State *L, cistern_view *view, lua_Debug *frame) {
    for (int n = 1; n <= ARGUMENTS_OF_VARIANT && lua_getlocal(L, frame, n); n++) {
        if (lua_isfunction(L, -1))
            csl_mix_in_function(L, view);
        else
            mix_in_statement(L, view);
    }
}

void csl_find_place(lua_State *L, const char *library, cistern_view *view, char where[CISTERN_TEXT_SIZE]) {
    lua_Debug frame;
    int found = 0;
    for (int level = 1;
         level <= FRAMES_SEARCHED && found < FRAMES_OF_VARIANT && lua_getstack(L, level, &frame); level++) {
        lua_getinfo(L, "Sl", &frame);
        const char *file = *frame.source == '@' ? frame.source + 1 : frame.short_src;
        if (frame.currentline <= 0 || strncmp(frame.source, library, strlen(library)) == 0 ||
            strstr(file, "/lapis/db"))
            continue;
        if (found++ > 0) {
            mix_in(view, frame.short_src, frame.currentline);
        } else {
            snprintf(where, CISTERN_TEXT_SIZE, "%s:%d", file, frame.currentline);
            view->where = where;
            mix_in_arguments(L, view, &frame);
        }
    }
}
