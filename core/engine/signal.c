/* A type of call: a wait for a signal, by which any thread ends a wait in another's loop. */
#include "engine/signal.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "base/process.h"
#include "engine/call.h"

struct cistern_signal {
    atomic_int references;
    bool raised;   /* lock */
    cs_link calls; /* lock */
};

/* One for all signals, so that a fork can take it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

__attribute__((constructor)) static void register_fork_handlers(void) {
    static cs_fork_handler handler = {.lock = &lock};
    cs_on_fork(CS_FORK_SIGNALS, &handler);
}

cistern_signal *cistern_signal_new(void) {
    cistern_signal *signal = calloc(1, sizeof *signal);
    if (signal) {
        signal->references = 1;
        cs_list_init(&signal->calls);
    }
    return signal;
}

cistern_signal *cistern_signal_ref(cistern_signal *signal) {
    atomic_fetch_add(&signal->references, 1);
    return signal;
}

void cistern_signal_unref(cistern_signal *signal) {
    if (signal && atomic_fetch_sub(&signal->references, 1) == 1)
        free(signal);
}

void cs_signal_raise(cistern_signal *signal) {
    pthread_mutex_lock(&lock);
    signal->raised = true;
    cs_loop *last = NULL;
    for (cs_link *link; (link = cs_list_pop_front(&signal->calls));) {
        cistern_call *call = cs_call_at(link);
        cs_loop *loop = call->epoch == cs_fork_epoch() ? cs_source_post(&call->source) : NULL;
        if (loop && last)
            cs_loop_wake(last);
        last = loop ? loop : last;
    }
    pthread_mutex_unlock(&lock);
    if (last)
        cs_loop_wake(last);
}

void cistern_signal_raise(cistern_signal *signal) {
    cs_signal_raise(signal);
    cs_loop_run_ready();
}

void cistern_signal_lower(cistern_signal *signal) {
    pthread_mutex_lock(&lock);
    signal->raised = false;
    pthread_mutex_unlock(&lock);
}

typedef struct {
    cistern_call call;
    cistern_signal *signal; /* or NULL */
} signal_call;

static void end(cistern_call *call) {
    cistern_signal *signal = ((signal_call *)call)->signal;
    pthread_mutex_lock(&lock);
    bool raised = signal && cs_list_empty(&call->link);
    cs_list_remove(&call->link);
    pthread_mutex_unlock(&lock);
    cistern_signal_unref(signal);
    cs_call_finish(call, raised ? NULL : cistern_error_new(CISTERN_PENDING, "the wait timed out"));
}

static void run(cistern_call *call, unsigned causes) {
    (void)causes;
    end(call);
}

static const cs_call_type signal_type = {CS_EXTENDS_CALL, run, end, NULL};

cistern_call *cistern_call_signal(cistern_signal *signal, double timeout, cistern_error **error) {
    signal_call *self = cs_call_new(&signal_type, NULL, sizeof *self, 0, error);
    if (!self)
        return NULL;
    cistern_call *call = &self->call;
    bool raised = false;
    if (signal) {
        self->signal = cistern_signal_ref(signal);
        pthread_mutex_lock(&lock);
        raised = signal->raised;
        if (!raised)
            cs_list_push_back(&signal->calls, &call->link);
        pthread_mutex_unlock(&lock);
    }
    if (raised || !(timeout > 0))
        end(call);
    else
        cs_source_expire_at(&call->source, cs_after(cs_now(), cs_from_seconds(timeout)));
    cs_loop_run_ready();
    return call;
}
