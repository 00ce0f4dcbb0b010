/* Two types of call, which wait until a listener has some channels, or has something to read. */
#include "base/error.h"
#include "engine/call.h"
#include "listen/state.h"

typedef struct {
    cistern_call call;
    cistern_listener *listener;
    size_t count;
    cs_channel *channels[]; /* that it has asked for */
} listener_call;

typedef struct {
    cs_call_type call;
    /* Whether it has its outcome, as it must once it has `expired`. */
    bool (*is_over_locked)(const listener_call *self, bool expired, cistern_error **error);
} listener_call_type;

/* A call that fails leaves the channels as they were. */
static void leave_locked(listener_call *self, bool succeeded) {
    for (size_t i = 0; i < self->count; i++)
        cs_channel_answered(self->channels[i], succeeded);
    if (!succeeded && self->count > 0)
        cs_listener_note_change_locked(self->listener);
    cs_list_remove(&self->call.link);
}

static void run(cistern_call *call, unsigned causes) {
    listener_call *self = (listener_call *)call;
    cistern_error *error = NULL;
    cs_lock(call->pool);
    bool over =
        ((const listener_call_type *)call->type)->is_over_locked(self, causes & CS_SOURCE_EXPIRED, &error);
    if (over)
        leave_locked(self, !error);
    cs_unlock(call->pool);
    if (over)
        cs_call_finish(call, error);
}

static void abandon(cistern_call *call) {
    cs_lock(call->pool);
    leave_locked((listener_call *)call, false);
    cs_unlock(call->pool);
    cs_call_finish(call, cistern_error_new(CISTERN_CANCELLED, "the call was abandoned"));
}

static void dispose(cistern_call *call) {
    cs_listener_unref(((listener_call *)call)->listener);
}

static listener_call *new_call(const listener_call_type *type, cistern_listener *listener, size_t channels,
                               cistern_error **error) {
    listener_call *self =
        cs_call_new(&type->call, listener->pool, sizeof *self, channels * sizeof(cs_channel *), error);
    if (self) {
        self->listener = listener;
        listener->references++;
    }
    return self;
}

/* For a call that is in the listener's list. */
static void begin_waiting(cistern_call *call, cs_time timeout) {
    run(call, timeout == 0 ? CS_SOURCE_EXPIRED : 0);
    if (!call->done)
        cs_source_expire_at(&call->source, cs_after(cs_now(), timeout));
    cs_loop_run_ready();
}

/* ---- Channels ---- */

static cistern_error *lateness_locked(const cistern_listener *listener) {
    if (!listener->connected && *listener->problem)
        return cistern_error_new(CISTERN_UNAVAILABLE, "cannot listen: %s", listener->problem);
    if (!cs_pool_outside_fits(listener->pool->logic))
        return cistern_error_new(CISTERN_TIMEOUT,
                                 "cannot listen: pool '%s' is using all of its limit or budget",
                                 listener->pool->name);
    return cistern_error_new(CISTERN_UNAVAILABLE, "cannot listen: the server did not answer in time");
}

static bool is_subscribed_locked(const listener_call *self, bool expired, cistern_error **error) {
    const cistern_listener *listener = self->listener;
    /* After a change, the thread may be half way through leaving one of them. */
    bool all = listener->connected && !listener->channels_changed;
    if (listener->ended)
        *error = cs_listener_silence_locked(listener);
    for (size_t i = 0; i < self->count && !*error; i++) {
        if (self->channels[i]->refusal)
            *error = cs_error_copy(self->channels[i]->refusal);
        all = all && self->channels[i]->subscribed;
    }
    if (!all && !*error && expired)
        *error = lateness_locked(listener);
    return all || *error;
}

static const listener_call_type listen_type = {{CS_EXTENDS_CALL, run, abandon, dispose},
                                               is_subscribed_locked};

cistern_call *cistern_call_listen(cistern_listener *listener, const char *const *channels, size_t count,
                                  double timeout, cistern_error **error) {
    listener_call *self = new_call(&listen_type, listener, count, error);
    if (!self)
        return NULL;
    cistern_error *failure = NULL;
    cs_lock(listener->pool);
    cs_time patience = timeout > 0 ? cs_from_seconds(timeout) : listener->pool->settings->acquire_timeout;
    cs_list_push_back(&listener->calls, &self->call.link);
    for (size_t i = 0; i < count && !failure; i++) {
        self->channels[i] = cs_channels_ask(&listener->channels, channels[i], &failure);
        self->count += !failure;
    }
    cs_listener_note_change_locked(listener);
    if (failure)
        leave_locked(self, false);
    cs_unlock(listener->pool);
    if (failure)
        cs_call_finish(&self->call, failure);
    else
        begin_waiting(&self->call, patience);
    return &self->call;
}

bool cistern_listen(cistern_listener *listener, const char *const *channels, size_t count, double timeout,
                    cistern_error **error) {
    return cs_await(cistern_call_listen(listener, channels, count, timeout, error), NULL, error);
}

/* ---- Notifications ---- */

static bool is_readable_locked(const listener_call *self, bool expired, cistern_error **error) {
    const cistern_listener *listener = self->listener;
    bool readable = listener->queue.count > 0 || listener->queue.starved;
    if (listener->ended || (expired && !readable))
        *error = cs_listener_silence_locked(listener);
    return readable || *error;
}

static const listener_call_type notification_type = {{CS_EXTENDS_CALL, run, abandon, dispose},
                                                     is_readable_locked};

cistern_call *cistern_call_notification(cistern_listener *listener, double timeout, cistern_error **error) {
    listener_call *self = new_call(&notification_type, listener, 0, error);
    if (!self)
        return NULL;
    cs_lock(listener->pool);
    cs_list_push_back(&listener->calls, &self->call.link);
    cs_unlock(listener->pool);
    begin_waiting(&self->call, cs_from_seconds(timeout));
    return &self->call;
}
