/* The core's SQL scanner, for the Lua layer. */
#include "pg/sql.h"

#include "binding/binding.h"

/* (text, position). Gives the next token's kind, its name or else its text, and the position after it. */
static int scan(lua_State *L) {
    static const char *const kinds[] = {
        [CS_TOKEN_END] = "end",       [CS_TOKEN_WORD] = "word",     [CS_TOKEN_NAME] = "name",
        [CS_TOKEN_STRING] = "string", [CS_TOKEN_NUMBER] = "number", [CS_TOKEN_PARAMETER] = "parameter",
        [CS_TOKEN_SYMBOL] = "symbol",
    };
    size_t length;
    const char *text = luaL_checklstring(L, 1, &length);
    lua_Integer position = luaL_checkinteger(L, 2);
    luaL_argcheck(L, position >= 1 && (size_t)position <= length + 1, 2, "outside the text");
    cs_scanner scanner = {.at = text + position - 1};
    cs_token token = cs_scan(&scanner);
    char name[CS_NAME_SIZE];
    bool named = token.kind == CS_TOKEN_WORD || token.kind == CS_TOKEN_NAME;
    bool readable = named && cs_token_name(token, name);
    lua_pushstring(L, named && !readable ? "escaped name" : kinds[token.kind]);
    if (readable)
        lua_pushstring(L, name);
    else
        lua_pushlstring(L, token.start, token.length);
    lua_pushinteger(L, scanner.at - text + 1);
    return 3;
}

/* A list with a table for each statement: whether it `begins` a transaction, `commits` or `rolls_back`. */
static int statements(lua_State *L) {
    cs_scanner scanner = {.at = luaL_checkstring(L, 1)};
    lua_newtable(L);
    int count = 0;
    for (cs_sql sql; cs_sql_next(&scanner, &sql);) {
        lua_createtable(L, 0, 3);
        csl_set_boolean(L, "begins", sql.traits & CS_SQL_BEGIN);
        csl_set_boolean(L, "commits", sql.traits & CS_SQL_COMMIT);
        csl_set_boolean(L, "rolls_back", sql.traits & CS_SQL_ROLLBACK);
        lua_rawseti(L, -2, ++count);
    }
    return 1;
}

void csl_open_sql(lua_State *L) {
    static const luaL_Reg functions[] = {{"scan", scan}, {"scan_statements", statements}, {NULL, NULL}};
    luaL_setfuncs(L, functions, 0);
}
