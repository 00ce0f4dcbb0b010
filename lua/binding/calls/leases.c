/* Leases as Lua holds them. */
#include "base/error.h"
#include "binding/calls/call.h"

#define DROPPED "the function that had it never returned: its coroutine was ended or dropped"
/* A rollback takes a round trip. One that takes much longer must not hold up a request. */
#define UNDO_PATIENCE 2.0

/* nginx's thread alone has any. */
static cs_link unreported = {&unreported, &unreported};

static csl_lease *check_lease(lua_State *L) {
    return luaL_checkudata(L, 1, CSL_LEASE);
}

static void forget(csl_lease *lease, const char *how) {
    if (lease->held.scope)
        lease->held.scope->leases--;
    csl_untie(&lease->held);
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
    forget(lease, how);
    cistern_release_leaked(conn, leaked ? lease->ended : NULL);
}

/* nginx's log phase comes after the request's end, and may still release it. */
static void end_with_request(csl_held *held, const char *reason) {
    csl_lease *lease = CS_CONTAINER(held, csl_lease, held);
    forget(lease, reason);
    cs_list_push_back(&unreported, &lease->link);
    cistern_conn_give_up(lease->conn, reason);
    cistern_loop_wake();
}

void csl_report_leaks(void) {
    while (!cs_list_empty(&unreported))
        end_lease(CS_CONTAINER(unreported.next, csl_lease, link), NULL, true);
}

void csl_take_back(csl_lease *lease, const char *reason) {
    lease->held.owner = (csl_owner){0};
    lease->user = lease->taker = NULL;
    lease->bound = false;
    cs_list_remove(&lease->stuck);
    lease->undone_by = cistern_now() + UNDO_PATIENCE;
    lease->undoing = cistern_conn_give_up(lease->conn, reason);
}

static void orphan(csl_held *held) {
    csl_take_back(CS_CONTAINER(held, csl_lease, held), DROPPED);
}

static int take_back(lua_State *L) {
    csl_lease *lease = check_lease(L);
    if (!lease->ended)
        orphan(&lease->held);
    return 0;
}

/* NULL once the rollback is over. */
static cistern_call *await_undoing(csl_lease *lease) {
    double left = lease->undone_by - cistern_now();
    cistern_call *call = left > 0 ? cistern_call_undone(lease->pool, lease->undoing, left, NULL) : NULL;
    if (call && !cistern_call_done(call))
        return call;
    cistern_call_free(call);
    lease->undoing = 0;
    return NULL;
}

static csl_lease *find_undoing(lua_State *L, const csl_scope *scope) {
    CS_EACH(link, &csl_state_of(L)->leases) {
        csl_lease *lease = CS_CONTAINER(link, csl_lease, link);
        if (lease->held.scope == scope && lease->call && csl_owner_has_ended(&lease->call->held.owner))
            csl_end_call(lease->call);
        if (lease->held.scope == scope && csl_owner_has_ended(&lease->held.owner))
            orphan(&lease->held);
        if (lease->held.scope == scope && lease->undoing)
            return lease;
    }
    return NULL;
}

/* Gives a call to wait for, while the server has yet to undo what an ended coroutine of this request held. */
static int next_undoing(lua_State *L) {
    const csl_scope *scope = csl_scope_of(L);
    if (!scope || scope->leases == 0 || !find_undoing(L, scope))
        return 0;
    /* Making a userdata can collect a lease, so it is found again. */
    csl_call *call = csl_new_call(L);
    for (csl_lease *lease; !call->call && (lease = find_undoing(L, scope));)
        call->call = await_undoing(lease);
    return call->call != NULL;
}

static int collect(lua_State *L) {
    end_lease(lua_touserdata(L, 1), "it was garbage-collected", true);
    return 0;
}

static int release(lua_State *L) {
    end_lease(check_lease(L), "it was released", false);
    return 0;
}

void csl_release_leases_of(csl_state *state) {
    while (!cs_list_empty(&state->leases))
        end_lease(CS_CONTAINER(state->leases.next, csl_lease, link), "its task ended", true);
}

static const void *identify(lua_State *L) {
    const csl_coroutine *coroutine = csl_coroutine_of(L);
    return coroutine ? (const void *)coroutine : L;
}

/* Another request's coroutine could be freed before this one ends. */
void csl_note_use(lua_State *L, csl_lease *lease) {
    if (lease->bound)
        return;
    bool is_known = !lease->held.scope || (lease->held.scope == csl_scope_of(L) && csl_coroutine_of(L));
    lease->user = is_known ? identify(L) : NULL;
    cs_list_remove(&lease->stuck);
}

/* (lease, bound) */
static int bind(lua_State *L) {
    csl_lease *lease = check_lease(L);
    lease->bound = false;
    lease->held.owner = (csl_owner){0};
    if (lease->ended)
        return 0;
    csl_note_use(L, lease);
    lease->bound = lua_toboolean(L, 2);
    if (lease->bound)
        csl_tie_to_coroutine(L, &lease->held);
    return 0;
}

static int take_lease(lua_State *L) {
    csl_call *call = luaL_checkudata(L, 1, CSL_CALL);
    csl_lease *lease = csl_new_object(L, sizeof *lease, CSL_LEASE);
    *lease = (csl_lease){.held = {.let_go = end_with_request, .orphaned = orphan}, .pool = call->pool};
    cs_list_init(&lease->held.link);
    cs_list_init(&lease->stuck);
    cistern_error *error = csl_take_outcome(L, call);
    if (!error && !csl_tie_to_request(L, &lease->held))
        error = cs_error_memory();
    if (!error) {
        lease->conn = cistern_call_take_conn(call->call);
        cs_list_push_back(&csl_state_of(L)->leases, &lease->link);
        csl_note_use(L, lease);
        lease->taker = lease->user;
    }
    if (lease->held.scope)
        lease->held.scope->leases++;
    csl_end_call(call);
    return error ? csl_push_failure(L, error) : 1;
}

static int lease_state(lua_State *L) {
    static const char *const names[] = {
        [CISTERN_CONN_IDLE] = "idle",
        [CISTERN_CONN_IN_TRANSACTION] = "transaction",
        [CISTERN_CONN_FAILED_TRANSACTION] = "failed",
        [CISTERN_CONN_BUSY] = "busy",
        [CISTERN_CONN_GONE] = "gone",
    };
    const csl_lease *lease = check_lease(L);
    lua_pushstring(L, lease->ended ? "released" : names[cistern_conn_state(lease->conn)]);
    return 1;
}

static int ask(lua_State *L, bool (*question)(const cistern_conn *)) {
    const csl_lease *lease = check_lease(L);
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
    const csl_lease *lease = check_lease(L);
    lua_pushboolean(L, lease->held.scope && lease->held.scope == csl_scope_of(L));
    lua_pushboolean(L, !csl_is_anothers(L, &lease->held));
    return 2;
}

static int endings(lua_State *L) {
    const csl_lease *lease = check_lease(L);
    if (!lease->conn)
        return 0;
    cistern_endings found = cistern_conn_endings(lease->conn);
    lua_pushinteger(L, (lua_Integer)found.commits);
    lua_pushinteger(L, (lua_Integer)found.rollbacks);
    return 2;
}

static int keep(lua_State *L) {
    const csl_lease *lease = check_lease(L);
    if (!lease->ended)
        cistern_conn_keep(lease->conn);
    return 0;
}

/* In the shape of a failure, or true if there is none. */
static int take_notice(lua_State *L) {
    const csl_lease *lease = check_lease(L);
    return csl_push_outcome(L, lease->conn ? cistern_conn_take_notice(lease->conn) : NULL);
}

void csl_open_leases(lua_State *L) {
    static const luaL_Reg functions[] = {
        {"take_lease", take_lease},
        {"release", release},
        {"bind", bind},
        {"take_back", take_back},
        {"next_undoing", next_undoing},
        {"lease_state", lease_state},
        {"has_session_state", has_session_state},
        {"shows_session_state", shows_session_state},
        {"is_this_requests", is_this_requests},
        {"endings", endings},
        {"keep", keep},
        {"take_notice", take_notice},
        {NULL, NULL},
    };
    csl_define_type(L, CSL_LEASE, NULL, collect);
    luaL_setfuncs(L, functions, 1);
}
