/* Waiting outside nginx. A plain script blocks. In cqueues and luv, which resume coroutines from Lua, a wait
 * has a ticket that comes back once it is over: C never yields. */
#include "binding/calls/calls.h"

static int block(lua_State *L) {
    const csl_call *call = csl_check_call(L);
    while (!csl_wait_is_over(call))
        cistern_loop_wait();
    /* The wait may have used up a wake-up that was meant for an event loop on this thread. */
    if (!cs_list_empty(&csl_state_of(L)->ready))
        cistern_loop_wake();
    return 0;
}

/* Takes calls, and gives the place of the first whose wait is over. */
static int block_for_any(lua_State *L) {
    csl_check_call(L);
    for (;; cistern_loop_wait()) {
        for (int i = 1; i <= lua_gettop(L); i++) {
            if (csl_wait_is_over(csl_check_call_at(L, i))) {
                lua_pushinteger(L, i);
                return 1;
            }
        }
    }
}

static void note_ready(void *context) {
    csl_call *call = context;
    if (cs_list_empty(&call->ready))
        cs_list_push_back(&call->state->ready, &call->ready);
    cistern_loop_wake();
}

/* Nothing if the wait is over already. */
static int new_ticket(lua_State *L) {
    csl_call *call = csl_check_call(L);
    if (csl_wait_is_over(call))
        return 0;
    call->state = csl_state_of(L);
    call->ticket = ++call->state->tickets;
    csl_notify_when_over(call, note_ready, call);
    lua_pushinteger(L, call->ticket);
    return 1;
}

static int next_ready(lua_State *L) {
    cs_link *link = cs_list_pop_front(&csl_state_of(L)->ready);
    if (!link)
        return 0;
    lua_pushinteger(L, CS_CONTAINER(link, csl_call, ready)->ticket);
    return 1;
}

static int loop_fd(lua_State *L) {
    cistern_error *error = NULL;
    lua_pushinteger(L, cistern_loop_fd(&error));
    return error ? csl_push_failure(L, error) : 1;
}

static int loop_run(lua_State *L) {
    (void)L;
    cistern_loop_run();
    return 0;
}

void csl_open_waiting(lua_State *L) {
    static const luaL_Reg functions[] = {
        {"block", block},     {"new_ticket", new_ticket}, {"next_ready", next_ready},
        {"loop_fd", loop_fd}, {"loop_run", loop_run},     {"block_for_any", block_for_any},
        {NULL, NULL},
    };
    csl_add_call_functions(L, functions);
}
