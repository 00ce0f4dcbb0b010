/* Plain blocking libpq, so that specs can look at the server by a way that shares nothing with cistern. */
#include <lauxlib.h>
#include <libpq-fe.h>
#include <lua.h>

static const char SESSION[] = "spec.session";

static void ignore_notice(void *context, const char *message) {
    (void)context;
    (void)message;
}

static int close_session(lua_State *L) {
    PGconn **session = luaL_checkudata(L, 1, SESSION);
    PQfinish(*session);
    *session = NULL;
    return 0;
}

static int open_session(lua_State *L) {
    const char *const names[] = {"connect_timeout", "dbname", "application_name", NULL};
    const char *const values[] = {"30", luaL_checkstring(L, 1), "observer", NULL};
    PGconn **session = lua_newuserdata(L, sizeof(PGconn *));
    *session = PQconnectdbParams(names, values, 1);
    luaL_setmetatable(L, SESSION);
    if (PQstatus(*session) != CONNECTION_OK) {
        lua_pushnil(L);
        lua_pushstring(L, PQerrorMessage(*session));
        return 2;
    }
    PQsetNoticeProcessor(*session, ignore_notice, NULL);
    return 1;
}

static void push_rows(lua_State *L, const PGresult *result) {
    lua_newtable(L);
    for (int row = 0; row < PQntuples(result); row++) {
        lua_newtable(L);
        for (int column = 0; column < PQnfields(result); column++) {
            if (PQgetisnull(result, row, column))
                continue;
            lua_pushstring(L, PQgetvalue(result, row, column));
            lua_setfield(L, -2, PQfname(result, column));
        }
        lua_rawseti(L, -2, row + 1);
    }
}

/* session:sql(text) -> the last statement's rows, as text. Raises on failure. */
static int run_sql(lua_State *L) {
    PGconn **session = luaL_checkudata(L, 1, SESSION);
    PGresult *result = PQexec(*session, luaL_checkstring(L, 2));
    if (PQresultStatus(result) != PGRES_TUPLES_OK && PQresultStatus(result) != PGRES_COMMAND_OK) {
        PQclear(result);
        return luaL_error(L, "%s", PQerrorMessage(*session));
    }
    push_rows(L, result);
    PQclear(result);
    return 1;
}

__attribute__((visibility("default"))) int luaopen_observer(lua_State *L) {
    static const luaL_Reg methods[] = {
        {"sql", run_sql}, {"close", close_session}, {"__gc", close_session}, {NULL, NULL}};
    luaL_newmetatable(L, SESSION);
    luaL_setfuncs(L, methods, 0);
    lua_pushvalue(L, -1);
    lua_setfield(L, -2, "__index");
    lua_pushcfunction(L, open_session);
    return 1;
}
