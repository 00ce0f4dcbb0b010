#include "engine/caller.h"

#include "engine/events.h"

void cs_caller_init(cs_caller *caller, const cistern_view *view, const char *client) {
    caller->deadline = view->deadline > 0 ? cs_from_seconds(view->deadline) : CS_NEVER;
    /* The shortest wait must not round to 0, which is the pool's. */
    caller->waiter.timeout =
        view->acquire_timeout > 0 ? cs_after(1, cs_from_seconds(view->acquire_timeout)) : 0;
    caller->past_max = view->internal && view->past_max;
    caller->waiter.client = client;
    caller->waiter.internal = view->internal;
}

void cs_hold_locked(cs_caller *caller, cs_connection *connection) {
    caller->state = CS_CALLER_SERVED;
    caller->connection = connection;
    cs_list_push_back(&connection->callers, &caller->call.link);
    connection->caller_count++;
}

void cs_unhold_locked(cs_caller *caller) {
    cs_list_remove(&caller->call.link);
    caller->connection->caller_count--;
    caller->connection = NULL;
}

void cs_take_answer_locked(cs_caller *caller) {
    const cs_waiter *waiter = &caller->waiter;
    if (!waiter->slot) {
        caller->state = CS_CALLER_REFUSED;
        return;
    }
    cs_hold_locked(caller, cs_connection_of(waiter->slot));
    if (!waiter->internal)
        CS_EMIT(caller->call.pool, CISTERN_EVENT_ACQUIRE, CS_NUMBER("id", waiter->slot->id),
                CS_TEXT("client", waiter->client),
                CS_NUMBER("wait", cs_to_seconds(cs_now() - waiter->arrived)));
}

void cistern_call_time_out(cistern_call *call) {
    cs_caller *caller = cs_caller_of(call);
    if (!caller || cistern_call_done(call))
        return;
    cs_lock(call->pool);
    caller->deadline = caller->waiter.deadline = cs_now();
    cs_unlock(call->pool);
    cs_source_expire_at(&call->source, caller->deadline);
}
