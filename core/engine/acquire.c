/* A type of call: getting a connection as a lease. */
#include "base/sized.h"
#include "engine/checkout.h"
#include "engine/dispatch.h"
#include "engine/lease.h"
#include "engine/routing.h"

typedef struct {
    cs_caller caller;
    cs_lease *lease; /* made beforehand, so that nothing can fail once it is served */
} acquisition;

static void lend(acquisition *self, cs_time now) {
    cistern_call *call = &self->caller.call;
    if (self->lease->pool != call->pool) {
        cistern_pool_pin(call->pool);
        cistern_pool_unpin(self->lease->pool);
        self->lease->pool = call->pool;
    }
    cs_lock(call->pool);
    cs_connection *connection = self->caller.connection;
    cs_unhold_locked(&self->caller);
    connection->lease = self->lease;
    self->lease->connection = connection;
    cs_park_locked(connection, now);
    cs_unlock_and_dispatch(call->pool);
    cs_call_finish(call, NULL);
}

static void refuse(acquisition *self) {
    cs_lease_free(self->lease);
    self->lease = NULL;
    cs_call_finish(&self->caller.call, self->caller.waiter.error);
}

static void run(cistern_call *call, unsigned causes) {
    (void)causes;
    acquisition *self = (acquisition *)call;
    cs_time now = cs_now();
    cs_caller_state state;
    do {
        cs_lock(call->pool);
        state = cs_check_out_locked(&self->caller, now);
        cs_unlock_and_dispatch(call->pool);
    } while (state == CS_CALLER_SERVED && cs_replace_if_dead(&self->caller, now));

    if (state == CS_CALLER_SERVED)
        lend(self, now);
    else if (state == CS_CALLER_REFUSED && !cs_reroute(&self->caller, self->caller.waiter.error))
        refuse(self);
}

static void abandon(cistern_call *call) {
    acquisition *self = (acquisition *)call;
    if (cs_withdraw(&self->caller))
        refuse(self);
    else
        lend(self, cs_now());
}

static void release_untaken(cistern_call *call) {
    cistern_release(((acquisition *)call)->lease);
}

static const cs_call_type acquire_type = {CS_EXTENDS_CALLER, run, abandon, release_untaken};

cistern_call *cistern_call_acquire(cistern_pool *pool, const cistern_view *view, cistern_error **error) {
    view = cs_sized_read(view, &(cistern_view){0}, sizeof *view);
    cs_lease *lease = cistern_pool_start(pool, error) ? cs_lease_new(pool, view, error) : NULL;
    if (!lease)
        return NULL;
    acquisition *self = cs_call_new(&acquire_type, pool, sizeof *self, cs_caller_measure(view), error);
    if (!self) {
        cs_lease_free(lease);
        return NULL;
    }
    self->lease = lease;
    cs_caller_init(&self->caller, view, (char *)(self + 1));
    cs_caller_name_lease(&self->caller, view);
    if (view->read_only)
        cs_route(&self->caller);
    run(&self->caller.call, 0);
    cs_loop_run_ready();
    return &self->caller.call;
}

cistern_conn *cistern_call_take_conn(cistern_call *call) {
    if (call->type != &acquire_type || !call->done)
        return NULL;
    acquisition *self = (acquisition *)call;
    cs_lease *lease = self->lease;
    self->lease = NULL;
    return lease;
}

cistern_conn *cistern_acquire(cistern_pool *pool, const cistern_view *view, cistern_error **error) {
    /* The place in a C program is the address that this returns to. */
    cistern_view placed = *(const cistern_view *)cs_sized_read(view, &(cistern_view){0}, sizeof placed);
    placed.size = sizeof placed;
    placed.variant += (uintptr_t)__builtin_return_address(0);
    cistern_call *call = cistern_call_acquire(pool, &placed, error);
    if (!call)
        return NULL;
    cistern_call_wait(call);
    cs_lease *lease = cistern_call_take_conn(call);
    cs_await(call, NULL, error);
    return lease;
}
