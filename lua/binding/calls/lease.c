/* Leases as Lua holds them. */
#include <string.h>

#include "binding/calls/calls.h"

#define LEASE "cistern.lease"
#define DROPPED "the function that had it never returned: its coroutine was ended or dropped"
/* A rollback takes a round trip. One that takes much longer must not hold up a request. */
#define ROLLBACK_PATIENCE 2.0

/* nginx's thread alone has any. */
static cs_link unreported = {&unreported, &unreported};

csl_lease *csl_check_lease(lua_State *L) {
    return luaL_checkudata(L, 1, LEASE);
}

static void detach(csl_lease *lease, const char *how) {
    if (lease->resource.scope)
        lease->resource.scope->leases--;
    csl_untie(&lease->resource);
    cs_list_remove(&lease->link);
    cs_list_remove(&lease->stuck);
    if (lease->call)
        lease->call->lease = NULL;
    lease->call = NULL;
    lease->ended = lease->ended ? lease->ended : how;
}

static void end_lease(csl_lease *lease, const char *how, bool leaked) {
    cistern_conn *conn = lease->conn;
    if (!conn)
        return;
    lease->conn = NULL;
    detach(lease, how);
    cistern_release_leaked(conn, leaked ? lease->ended : NULL);
}

/* nginx's log phase comes after the request's end, and may still release it. */
static void on_request_end(csl_resource *resource) {
    csl_lease *lease = CS_CONTAINER(resource, csl_lease, resource);
    detach(lease, CSL_REQUEST_ENDED);
    cs_list_push_back(&unreported, &lease->link);
    cistern_conn_give_up(lease->conn, CSL_REQUEST_ENDED);
    cistern_loop_wake();
}

void csl_report_leaks(void) {
    while (!cs_list_empty(&unreported))
        end_lease(CS_CONTAINER(unreported.next, csl_lease, link), NULL, true);
}

void csl_take_back(csl_lease *lease, const char *reason) {
    lease->resource.owner = (csl_owner){0};
    lease->user = lease->taker = NULL;
    lease->bound = false;
    cs_list_remove(&lease->stuck);
    lease->rollback_deadline = cistern_now() + ROLLBACK_PATIENCE;
    lease->rolling_back = cistern_conn_give_up(lease->conn, reason);
}

static void on_owner_end(csl_resource *resource) {
    csl_take_back(CS_CONTAINER(resource, csl_lease, resource), DROPPED);
}

static int take_back(lua_State *L) {
    csl_lease *lease = csl_check_lease(L);
    if (!lease->ended)
        on_owner_end(&lease->resource);
    return 0;
}

bool csl_is_used_by_any(lua_State *L, const csl_lease *lease, int threads) {
    for (lua_pushnil(L); lua_next(L, threads); lua_pop(L, 1))
        if (lease->user && lease->user == lua_tothread(L, -2)) {
            lua_pop(L, 2);
            return true;
        }
    return false;
}

/* (a set of coroutines that will never go on) */
static int take_back_from(lua_State *L) {
    luaL_checktype(L, 1, LUA_TTABLE);
    CS_EACH(link, &csl_state_of(L)->leases) {
        csl_lease *lease = CS_CONTAINER(link, csl_lease, link);
        if ((lease->bound || lease->taker == lease->user) && csl_is_used_by_any(L, lease, 1))
            csl_take_back(lease, DROPPED);
    }
    return 0;
}

/* NULL once the rollback is over. */
static cistern_call *await_rollback(csl_lease *lease) {
    double left = lease->rollback_deadline - cistern_now();
    cistern_call *call = left > 0 ? cistern_call_undone(lease->pool, lease->rolling_back, left, NULL) : NULL;
    if (call && !cistern_call_done(call))
        return call;
    cistern_call_free(call);
    lease->rolling_back = 0;
    return NULL;
}

/* It does not wait for csl_check_owners to find that an owner has ended. */
static csl_lease *find_rolling_back(lua_State *L, const csl_scope *scope) {
    CS_EACH(link, &csl_state_of(L)->leases) {
        csl_lease *lease = CS_CONTAINER(link, csl_lease, link);
        if (lease->resource.scope != scope)
            continue;
        if (lease->call && csl_owner_has_ended(&lease->call->resource.owner))
            csl_end_call(lease->call);
        if (csl_owner_has_ended(&lease->resource.owner))
            on_owner_end(&lease->resource);
        if (lease->rolling_back)
            return lease;
    }
    return NULL;
}

bool csl_push_rollback_call(lua_State *L) {
    const csl_scope *scope = csl_scope_of(L);
    if (!scope || scope->leases == 0 || !find_rolling_back(L, scope))
        return false;
    /* Making a userdata can collect a lease, so it is found again. */
    csl_call *call = csl_new_call(L);
    for (csl_lease *lease; !call->call && (lease = find_rolling_back(L, scope));)
        call->call = await_rollback(lease);
    return call->call != NULL;
}

static int collect(lua_State *L) {
    end_lease(lua_touserdata(L, 1), "it was garbage-collected", true);
    return 0;
}

static int release(lua_State *L) {
    end_lease(csl_check_lease(L), "it was released", false);
    return 0;
}

void csl_release_leases(lua_State *L) {
    csl_state *state = csl_find_state(L);
    while (state && !cs_list_empty(&state->leases))
        end_lease(CS_CONTAINER(state->leases.next, csl_lease, link), "its task ended", true);
}

/* Another request's coroutine could be freed before this one ends. */
void csl_note_use(lua_State *L, csl_lease *lease) {
    if (lease->bound)
        return;
    const void *coroutine = csl_coroutine_of(L);
    if (lease->resource.scope)
        lease->user = lease->resource.scope == csl_scope_of(L) ? coroutine : NULL;
    else
        lease->user = coroutine ? coroutine : L;
    cs_list_remove(&lease->stuck);
}

/* (lease, bound) */
static int bind(lua_State *L) {
    csl_lease *lease = csl_check_lease(L);
    lease->bound = false;
    lease->resource.owner = (csl_owner){0};
    if (lease->ended)
        return 0;
    csl_note_use(L, lease);
    lease->bound = lua_toboolean(L, 2);
    if (lease->bound)
        csl_tie_to_coroutine(L, &lease->resource);
    return 0;
}

csl_lease *csl_new_lease(lua_State *L, cistern_pool *pool) {
    csl_lease *lease = csl_new_object(L, sizeof *lease, LEASE);
    *lease = (csl_lease){.resource = {.on_request_end = on_request_end, .on_owner_end = on_owner_end},
                         .pool = pool};
    cs_list_init(&lease->resource.link);
    cs_list_init(&lease->stuck);
    return lease;
}

bool csl_fill_lease(lua_State *L, csl_lease *lease, cistern_call *acquire) {
    if (!csl_tie_to_request(L, &lease->resource))
        return false;
    if (lease->resource.scope)
        lease->resource.scope->leases++;
    lease->conn = cistern_call_take_conn(acquire);
    cs_list_push_back(&csl_state_of(L)->leases, &lease->link);
    csl_note_use(L, lease);
    lease->taker = lease->user;
    return true;
}

static int lease_state(lua_State *L) {
    static const char *const names[] = {
        [CISTERN_CONN_IDLE] = "idle",
        [CISTERN_CONN_IN_TRANSACTION] = "transaction",
        [CISTERN_CONN_FAILED_TRANSACTION] = "failed",
        [CISTERN_CONN_BUSY] = "busy",
        [CISTERN_CONN_GONE] = "gone",
    };
    const csl_lease *lease = csl_check_lease(L);
    lua_pushstring(L, lease->ended ? "released" : names[cistern_conn_state(lease->conn)]);
    return 1;
}

static int ask(lua_State *L, bool (*question)(const cistern_conn *)) {
    const csl_lease *lease = csl_check_lease(L);
    lua_pushboolean(L, !lease->ended && question(lease->conn));
    return 1;
}

static int has_session_state(lua_State *L) {
    return ask(L, cistern_conn_has_session_state);
}

static int shows_session_state(lua_State *L) {
    return ask(L, cistern_conn_shows_session_state);
}

/* Whether the present nginx request has it, and whether that is the very request or subrequest that took it.
 */
static int is_this_requests(lua_State *L) {
    const csl_lease *lease = csl_check_lease(L);
    lua_pushboolean(L, lease->resource.scope && lease->resource.scope == csl_scope_of(L));
    lua_pushboolean(L, !csl_is_anothers(L, &lease->resource));
    return 2;
}

static int endings(lua_State *L) {
    const csl_lease *lease = csl_check_lease(L);
    if (!lease->conn)
        return 0;
    cistern_endings found = cistern_conn_endings(lease->conn);
    lua_pushinteger(L, (lua_Integer)found.commits);
    lua_pushinteger(L, (lua_Integer)found.rollbacks);
    return 2;
}

static int keep(lua_State *L) {
    const csl_lease *lease = csl_check_lease(L);
    if (!lease->ended)
        cistern_conn_keep(lease->conn, lua_toboolean(L, 2));
    return 0;
}

/* (lease, sql) */
static int defer_begin(lua_State *L) {
    csl_lease *lease = csl_check_lease(L);
    size_t length;
    const char *sql = luaL_checklstring(L, 2, &length);
    bool deferred = !lease->ended && strlen(sql) == length && cistern_conn_defer_begin(lease->conn, sql);
    if (deferred)
        csl_note_use(L, lease);
    lua_pushboolean(L, deferred);
    return 1;
}

/* In the shape of a failure, or true if there is none. */
static int take_notice(lua_State *L) {
    const csl_lease *lease = csl_check_lease(L);
    return csl_push_outcome(L, lease->conn ? cistern_conn_take_notice(lease->conn) : NULL);
}

void csl_open_lease(lua_State *L) {
    static const luaL_Reg functions[] = {
        {"release", release},
        {"bind", bind},
        {"take_back", take_back},
        {"take_back_from", take_back_from},
        {"lease_state", lease_state},
        {"has_session_state", has_session_state},
        {"shows_session_state", shows_session_state},
        {"is_this_requests", is_this_requests},
        {"endings", endings},
        {"keep", keep},
        {"defer_begin", defer_begin},
        {"take_notice", take_notice},
        {NULL, NULL},
    };
    csl_define_type(L, LEASE, NULL, collect);
    csl_add_call_functions(L, functions);
}
