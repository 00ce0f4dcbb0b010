/* Which leases are stuck behind a call, because the coroutine that would go on with them is the one that
 * waits. deadlocks.lua decides when to look, and asks the server about locks. */
#include "base/error.h"
#include "binding/calls/calls.h"

/* A lease that no function is bound to may have been handed to another coroutine, which has yet to use it. */
#define HANDOVER_TIME 1.0

static csl_lease *lease_at(cs_link *link) {
    return CS_CONTAINER(link, csl_lease, link);
}

static size_t count_leases(lua_State *L) {
    size_t count = 0;
    CS_EACH(link, &csl_state_of(L)->leases) {
        count++;
    }
    return count;
}

/* One that has been timed out is about to let its caller go on. */
static bool is_pending(const csl_call *call) {
    return call->call && !call->deadlock && !cistern_call_done(call->call);
}

/* Whether the caller may hold a lease besides the one that the call runs on. Most calls stop here. */
static int may_hold_more(lua_State *L) {
    const csl_call *call = csl_check_call(L);
    const cs_link *leases = &csl_state_of(L)->leases;
    bool more = !cs_list_empty(leases) && (!call->lease || leases->next != leases->prev);
    const csl_scope *scope = more ? csl_scope_of(L) : NULL;
    if (more && (scope || csl_coroutine_of(L)))
        more = scope && scope->leases > (call->lease != NULL);
    lua_pushboolean(L, more);
    return 1;
}

/* A lease that was lent to a helper goes back to the coroutine that took it, which may also use it meanwhile.
 */
static csl_relation relation_in_nginx(lua_State *L, const csl_lease *lease, const csl_coroutine *waiter) {
    bool below = csl_is_in_subrequest_of(L, &lease->resource);
    csl_relation of_user = csl_relation_of(lease->user, waiter, below);
    if (lease->bound || !lease->taker || lease->taker == lease->user)
        return of_user;
    csl_relation of_taker = csl_relation_of(lease->taker, waiter, below);
    if (csl_thread_has_ended(lease->user))
        return of_taker;
    return of_taker == CSL_APART ? CSL_APART : of_user;
}

static csl_relation relation_of(lua_State *L, const csl_call *call, const csl_lease *lease, bool blocks) {
    if (lease == call->lease || !lease->user || lease->resource.scope != csl_scope_of(L))
        return CSL_APART;
    if (!lease->resource.scope)
        return blocks || (lease->user == L && (lease->bound || lease->taker == L)) ? CSL_SAME_THREAD
                                                                                   : CSL_APART;
    return csl_coroutine_of(L) ? relation_in_nginx(L, lease, csl_coroutine_of(L)) : CSL_APART;
}

static bool is_certain(const csl_lease *lease) {
    return lease->relation == CSL_ENDED_HANDLER || (lease->bound && lease->relation == CSL_SAME_THREAD);
}

/* (call, whether its wait blocks the thread, how long it has waited, the set of coroutines that go on all the
 * same or nil). True if any is stuck behind it. */
static int find_stuck(lua_State *L) {
    csl_call *call = csl_check_call(L);
    while (cs_list_pop_front(&call->stuck))
        continue;
    CS_EACH(link, &csl_state_of(L)->leases) {
        csl_lease *lease = lease_at(link);
        csl_relation relation =
            is_pending(call) ? relation_of(L, call, lease, lua_toboolean(L, 2)) : CSL_APART;
        if (relation == CSL_APART || !cs_list_empty(&lease->stuck) ||
            (lua_istable(L, 4) && csl_is_used_by_any(L, lease, 4)))
            continue;
        lease->relation = relation;
        lease->awaited = call;
        lease->blocked = lua_toboolean(L, 2);
        if (is_certain(lease) || lua_tonumber(L, 3) >= HANDOVER_TIME)
            cs_list_push_back(&call->stuck, &lease->stuck);
    }
    lua_pushboolean(L, !cs_list_empty(&call->stuck));
    return 1;
}

/* Acquiring for other coroutines until the pool is empty is a common way to limit them, so a plain lease
 * counts only if it has a stream open, or no other coroutine can run. */
static bool keeps_queue_waiting(const csl_lease *lease) {
    if (cs_list_empty(&lease->stuck) || !is_pending(lease->awaited))
        return false;
    cistern_conn_status status = cistern_conn_state(lease->conn);
    return lease->bound || lease->relation == CSL_ENDED_HANDLER ||
           (status == CISTERN_CONN_BUSY && !lease->call) || (lease->blocked && status != CISTERN_CONN_IDLE);
}

/* One with no transaction may be a leader's, whose lock must not go unnoticed. */
static bool may_take_back(const csl_lease *lease, bool for_lock) {
    return lease->relation >= CSL_ENDED_THREAD &&
           (cistern_conn_state(lease->conn) != CISTERN_CONN_IDLE ||
            !(for_lock || cistern_conn_shows_session_state(lease->conn)));
}

static int is_deadlocked(lua_State *L) {
    const csl_call *call = csl_check_call(L);
    size_t room = count_leases(L), count = 0;
    cistern_wait *waits = lua_newuserdata(L, room * sizeof *waits);
    bool holds_one = false;
    CS_EACH(link, &csl_state_of(L)->leases) {
        const csl_lease *lease = lease_at(link);
        if (count < room && lease->pool == call->pool && keeps_queue_waiting(lease)) {
            waits[count++] = (cistern_wait){lease->conn, lease->awaited->call};
            holds_one |= lease->awaited == call;
        }
    }
    lua_pushboolean(L, holds_one && cistern_call_is_deadlocked(call->call, waits, count));
    return 1;
}

/* The backend that runs the call, and a list of pairs: a stuck lease's backend, and that of the call that it
 * is stuck behind. Nothing if the first is not known. */
static int list_backends(lua_State *L) {
    const csl_call *call = csl_check_call(L);
    int room = 2 * (int)count_leases(L), count = 0;
    /* The table has its room first, since an allocation can collect a lease. */
    lua_createtable(L, room, 0);
    cistern_backend own = is_pending(call) ? cistern_call_backend(call->call) : (cistern_backend){0};
    CS_EACH(link, &csl_state_of(L)->leases) {
        const csl_lease *lease = lease_at(link);
        if (cs_list_empty(&lease->stuck) || !is_pending(lease->awaited))
            continue;
        cistern_backend pair[] = {cistern_conn_backend(lease->conn),
                                  cistern_call_backend(lease->awaited->call)};
        if (!pair[0].pid || !pair[1].pid || pair[0].database != own.database ||
            pair[1].database != own.database)
            continue;
        for (size_t i = 0; i < CS_COUNT(pair) && count < room; i++) {
            lua_pushinteger(L, pair[i].pid);
            lua_rawseti(L, -2, ++count);
        }
    }
    lua_pushinteger(L, own.pid);
    lua_insert(L, -2);
    return own.pid ? 2 : 0;
}

static const char *place_of(const csl_lease *lease) {
    const char *where = cistern_conn_where(lease->conn);
    return where ? where : "an unknown place";
}

/* (call, the backend whose lock it waits for, or nil for the queue). If the lease's holder has ended, that is
 * rolled back. Otherwise the call fails, and for a statement this gives its connection's id. */
static int break_deadlock(lua_State *L) {
    csl_call *call = csl_check_call(L);
    int pid = (int)lua_tointeger(L, 2);
    csl_lease *cause = NULL;
    CS_EACH(link, &call->stuck) {
        csl_lease *lease = CS_CONTAINER(link, csl_lease, stuck);
        bool fits = pid ? cistern_conn_backend(lease->conn).pid == pid
                        : lease->pool == call->pool && keeps_queue_waiting(lease);
        cause = fits && (!cause || lease->relation > cause->relation) ? lease : cause;
    }
    if (!cause || !is_pending(call))
        return 0;
    if (may_take_back(cause, pid != 0)) {
        csl_take_back(cause, "its handler or thread had ended, and its request was waiting for it");
        return 0;
    }
    call->deadlock = cistern_error_new(
        CISTERN_TIMEOUT,
        pid ? "the caller waits on itself: the statement needs a lock that is held by its own connection, "
              "acquired at %s. Run it on that connection, or end that transaction first"
            : "the caller waits on itself: no connection can come free while it holds the one acquired at "
              "%s. Use that connection, or release it first",
        place_of(cause));
    cs_error_set(call->deadlock, "held_at", place_of(cause));
    cistern_call_time_out(call->call);
    lua_pushinteger(L, (lua_Integer)cistern_call_backend(call->call).id);
    return pid != 0;
}

static cistern_error *blame(cistern_error *error, const char *what, const csl_lease *lease) {
    cs_error_reword(error, "%s; the caller itself %s the connection acquired at %s",
                    cistern_error_message(error), what, place_of(lease));
    return cs_error_set(error, "held_at", place_of(lease));
}

cistern_error *csl_explain_timeout(lua_State *L, csl_call *call, cistern_error *error) {
    cistern_code code = cistern_error_code(error);
    if (!call->pool || (code != CISTERN_TIMEOUT && code != CISTERN_QUERY_TIMEOUT))
        return error;
    if (call->deadlock)
        return cs_error_set(cs_error_reword(error, "%s", cistern_error_message(call->deadlock)), "held_at",
                            cistern_error_detail(call->deadlock, "held_at"));
    CS_EACH(link, &csl_state_of(L)->leases) {
        const csl_lease *lease = lease_at(link);
        if (relation_of(L, call, lease, false) != CSL_SAME_THREAD)
            continue;
        cistern_conn_status status = cistern_conn_state(lease->conn);
        if (code == CISTERN_TIMEOUT && lease->pool == call->pool && status != CISTERN_CONN_GONE)
            return blame(error, "holds", lease);
        if (code == CISTERN_QUERY_TIMEOUT && status == CISTERN_CONN_IN_TRANSACTION)
            return blame(error, "has a transaction open on", lease);
    }
    return error;
}

void csl_open_deadlocks(lua_State *L) {
    static const luaL_Reg functions[] = {
        {"may_hold_more", may_hold_more},   {"find_stuck", find_stuck},
        {"is_deadlocked", is_deadlocked},   {"list_backends", list_backends},
        {"break_deadlock", break_deadlock}, {NULL, NULL},
    };
    csl_add_call_functions(L, functions);
}
