/* The core's SQL scanner, for the Lua layer. */
#include "binding/binding.h"

/* (text, position). Gives the next token's kind, its name or else its text, and the position after it. */
static int scan(lua_State *L) {
    static const char *const kinds[] = {
        [CISTERN_TOKEN_END] = "end",       [CISTERN_TOKEN_WORD] = "word",
        [CISTERN_TOKEN_NAME] = "name",     [CISTERN_TOKEN_STRING] = "string",
        [CISTERN_TOKEN_NUMBER] = "number", [CISTERN_TOKEN_PARAMETER] = "parameter",
        [CISTERN_TOKEN_SYMBOL] = "symbol",
    };
    size_t length;
    const char *text = luaL_checklstring(L, 1, &length);
    lua_Integer position = luaL_checkinteger(L, 2);
    luaL_argcheck(L, position >= 1 && (size_t)position <= length + 1, 2, "outside the text");
    cistern_token token = cistern_sql_token(text + position - 1);
    lua_pushstring(L,
                   token.kind == CISTERN_TOKEN_NAME && !token.has_name ? "escaped name" : kinds[token.kind]);
    if (token.has_name)
        lua_pushstring(L, token.name);
    else
        lua_pushlstring(L, token.start, token.length);
    lua_pushinteger(L, token.start + token.length - text + 1);
    return 3;
}

/* A list with a table for each statement: whether it `begins` a transaction, `commits` or `rolls_back`. */
static int statements(lua_State *L) {
    const char *rest = luaL_checkstring(L, 1);
    lua_newtable(L);
    int count = 0;
    for (cistern_sql_effects effects; (rest = cistern_sql_statement(rest, &effects));) {
        lua_createtable(L, 0, 3);
        csl_set_boolean(L, "begins", effects.begins);
        csl_set_boolean(L, "commits", effects.commits);
        csl_set_boolean(L, "rolls_back", effects.rolls_back);
        lua_rawseti(L, -2, ++count);
    }
    return 1;
}

static int shape(lua_State *L) {
    char text[1024];
    cistern_sql_shape(luaL_checkstring(L, 1), text, sizeof text);
    lua_pushstring(L, text);
    return 1;
}

static int untraced(lua_State *L) {
    size_t length;
    const char *sql = luaL_checklstring(L, 1, &length);
    char *text = lua_newuserdata(L, length + 1);
    lua_pushlstring(L, text, cistern_sql_untraced(sql, text, length + 1));
    return 1;
}

void csl_open_sql(lua_State *L) {
    static const luaL_Reg functions[] = {{"scan", scan},
                                         {"shape", shape},
                                         {"untraced", untraced},
                                         {"scan_statements", statements},
                                         {NULL, NULL}};
    luaL_setfuncs(L, functions, 0);
}
