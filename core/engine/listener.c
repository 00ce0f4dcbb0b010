/* A listener as its owner sees it: asking for channels, and reading the queue. Any thread may do either. */
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "engine/listen.h"
#include "loop/poller.h"

/* What follows a call in memory. One with no channels waits for something to read. */
typedef struct {
    cistern_listener *listener;
    bool reads;
    size_t count;
    cs_channel *channels[];
} wish;

static wish *wish_of(cistern_call *call) {
    return (wish *)(call + 1);
}

static cistern_error *closed(const cistern_listener *listener) {
    return cistern_error_new(CISTERN_CLOSED, "the listener is closed: %s", listener->ended);
}

cs_channel *cs_listener_find_locked(cistern_listener *listener, const char *name) {
    CS_EACH(link, &listener->channels) {
        cs_channel *channel = CS_CONTAINER(link, cs_channel, link);
        if (strcmp(channel->name, name) == 0)
            return channel;
    }
    return NULL;
}

static bool is_claimed(const cs_channel *channel) {
    return channel && (channel->kept || channel->askers > 0);
}

size_t cs_listener_sweep_locked(cistern_listener *listener) {
    size_t claimed = 0;
    for (size_t left = listener->channel_count; left > 0; left--) {
        cs_channel *channel = CS_CONTAINER(cs_list_pop_front(&listener->channels), cs_channel, link);
        claimed += is_claimed(channel);
        if (is_claimed(channel) || channel->subscribed || channel == listener->changing) {
            cs_list_push_back(&listener->channels, &channel->link);
        } else {
            listener->channel_count--;
            free(channel);
        }
    }
    return claimed;
}

void cs_listener_wake_locked(cistern_listener *listener) {
    CS_EACH(link, &listener->calls) {
        cs_post_locked(listener->pool, CS_CONTAINER(link, cistern_call, link));
    }
}

static void unsettle_locked(cistern_listener *listener) {
    listener->unsettled = true;
    if (listener->bell >= 0)
        cs_bell_ring(listener->bell);
}

static void dequeue_locked(cistern_listener *listener, cs_queued *entry) {
    cs_list_remove(&entry->link);
    listener->queued--;
    listener->queued_bytes -= entry->bytes;
}

/* ---- Life ---- */

static void end_locked(cistern_listener *listener, const char *reason) {
    if (listener->ended)
        return;
    listener->ended = reason;
    cs_bell_ring(listener->stop);
    cs_listener_wake_locked(listener);
}

void cs_stop_listeners_locked(cistern_pool *pool) {
    CS_EACH(link, &pool->listeners) {
        end_locked(CS_CONTAINER(link, cistern_listener, link), "its pool was closed");
    }
}

void cs_listener_drop_locked(cistern_listener *listener) {
    if (--listener->users > 0)
        return;
    CS_EACH(link, &listener->queue) {
        free(CS_CONTAINER(link, cs_queued, link));
    }
    CS_EACH(link, &listener->channels) {
        cs_channel *channel = CS_CONTAINER(link, cs_channel, link);
        cistern_error_free(channel->refusal);
        free(channel);
    }
    listener->pool->pins--;
    free(listener);
}

static bool admit_locked(cistern_pool *pool, cistern_error **error) {
    if (pool->closing)
        return cs_fail(error, CISTERN_CLOSED, "pool '%s' is closed", pool->name);
    if (!pool->started)
        return cs_fail(error, CISTERN_INVALID,
                       "a listener needs a thread, which a server's master process may not start");
    int64_t sessions = 1;
    CS_EACH(link, &pool->listeners) {
        sessions += !CS_CONTAINER(link, cistern_listener, link)->ended;
    }
    if (sessions >= pool->settings->limit)
        return cs_fail(error, CISTERN_DENIED,
                       "a further listener would leave pool '%s' no connection within its limit of %lld",
                       pool->name, (long long)pool->settings->limit);
    return true;
}

cistern_listener *cistern_listener_new(cistern_pool *pool, cistern_error **error) {
    if (!cs_ensure_started(pool, error))
        return NULL;
    cistern_listener *listener = malloc(sizeof *listener);
    if (!listener) {
        cs_fail_memory(error);
        return NULL;
    }
    *listener = (cistern_listener){.pool = pool, .users = 1, .socket = -1};
    cs_list_init(&listener->channels);
    cs_list_init(&listener->queue);
    cs_list_init(&listener->calls);
    cs_lock(pool);
    bool ok = admit_locked(pool, error) && cs_listener_start_locked(listener, error);
    pool->pins += ok;
    cs_unlock(pool);
    if (ok)
        return listener;
    free(listener);
    return NULL;
}

void cistern_listener_free(cistern_listener *listener) {
    if (!listener)
        return;
    cistern_pool *pool = listener->pool;
    cs_lock(pool);
    end_locked(listener, "its owner closed it");
    cs_listener_drop_locked(listener);
    cs_unlock_and_settle(pool);
}

/* ---- Calls ---- */

static bool is_answered_locked(const wish *wish, cistern_error **error) {
    const cistern_listener *listener = wish->listener;
    if (listener->ended) {
        *error = closed(listener);
        return true;
    }
    if (wish->reads)
        return listener->queued > 0 || listener->starved;
    bool all = listener->connected;
    for (size_t i = 0; i < wish->count; i++) {
        if (wish->channels[i]->refusal) {
            *error = cs_error_copy(wish->channels[i]->refusal);
            return true;
        }
        all = all && wish->channels[i]->subscribed;
    }
    /* While it is unsettled, the thread may be half way through leaving one of them. */
    return all && !listener->unsettled;
}

static cistern_error *silence_locked(const cistern_listener *listener) {
    bool lost = !listener->connected && *listener->problem;
    return cistern_error_new(CISTERN_PENDING, "no notification came in time%s%s",
                             lost ? ", and the listener is reconnecting: " : "",
                             lost ? listener->problem : "");
}

static cistern_error *lateness_locked(const wish *wish) {
    const cistern_listener *listener = wish->listener;
    if (wish->reads)
        return silence_locked(listener);
    if (!listener->connected && *listener->problem)
        return cistern_error_new(CISTERN_UNAVAILABLE, "cannot listen: %s", listener->problem);
    if (!cs_pool_outside_fits(listener->pool->logic))
        return cistern_error_new(CISTERN_TIMEOUT,
                                 "cannot listen: pool '%s' is using all of its limit or budget",
                                 listener->pool->name);
    return cistern_error_new(CISTERN_UNAVAILABLE, "cannot listen: the server did not answer in time");
}

/* Leaves the lock. A call that fails leaves the channels as they were. */
static void conclude(cistern_call *call, cistern_error *error) {
    wish *wish = wish_of(call);
    cistern_pool *pool = wish->listener->pool;
    for (size_t i = 0; i < wish->count; i++) {
        cs_channel *channel = wish->channels[i];
        channel->kept |= !error;
        if (--channel->askers == 0) {
            cistern_error_free(channel->refusal);
            channel->refusal = NULL;
        }
    }
    if (error && !wish->reads)
        unsettle_locked(wish->listener);
    cs_list_remove(&call->link);
    cs_listener_drop_locked(wish->listener);
    cs_unlock(pool);
    cs_call_finish(call, error);
}

/* Leaves the lock. */
static void review(cistern_call *call, bool expired) {
    cistern_error *error = NULL;
    if (is_answered_locked(wish_of(call), &error))
        conclude(call, error);
    else if (expired)
        conclude(call, lateness_locked(wish_of(call)));
    else
        cs_unlock(wish_of(call)->listener->pool);
}

static void run(cs_task *task, unsigned causes) {
    cistern_call *call = CS_CONTAINER(task, cistern_call, task);
    cs_lock(wish_of(call)->listener->pool);
    review(call, causes & CS_TASK_EXPIRED);
}

static void abandon(cistern_call *call) {
    cs_lock(wish_of(call)->listener->pool);
    conclude(call, cistern_error_new(CISTERN_CANCELLED, "the call was abandoned"));
}

/* Takes the lock if it succeeds. */
static cistern_call *begin(cistern_listener *listener, size_t channels, cistern_error **error) {
    cistern_call *call = cs_call_new(sizeof(wish) + channels * sizeof(cs_channel *), run, abandon, error);
    if (!call)
        return NULL;
    *wish_of(call) = (wish){.listener = listener};
    cs_lock(listener->pool);
    listener->users++;
    cs_list_push_back(&listener->calls, &call->link);
    return call;
}

static cistern_call *let_wait(cistern_call *call, cs_time timeout) {
    review(call, timeout == 0);
    if (!call->done)
        cs_task_expire_at(&call->task, cs_after(cs_now(), timeout));
    cs_loop_run_ready();
    return call;
}

static cistern_error *ask_locked(wish *wish, const char *name) {
    cistern_listener *listener = wish->listener;
    size_t length = strlen(name);
    if (length == 0 || length > CS_MAX_CHANNEL_NAME)
        return cistern_error_new(CISTERN_INVALID, "a channel's name must have 1 to %d bytes, not %zu",
                                 CS_MAX_CHANNEL_NAME, length);
    bool full =
        listener->channel_count >= CS_MAX_CHANNELS && cs_listener_sweep_locked(listener) >= CS_MAX_CHANNELS;
    cs_channel *channel = cs_listener_find_locked(listener, name);
    if (full && !is_claimed(channel))
        return cistern_error_new(CISTERN_INVALID, "a listener takes at most %d channels", CS_MAX_CHANNELS);
    if (!channel) {
        if (!(channel = calloc(1, sizeof *channel)))
            return cs_error_memory();
        memcpy(channel->name, name, length + 1);
        cs_list_push_back(&listener->channels, &channel->link);
        listener->channel_count++;
    }
    channel->askers++;
    wish->channels[wish->count++] = channel;
    return NULL;
}

cistern_call *cistern_call_listen(cistern_listener *listener, const char *const *channels, size_t count,
                                  double timeout, cistern_error **error) {
    cistern_call *call = begin(listener, count, error);
    if (!call)
        return NULL;
    for (size_t i = 0; i < count; i++) {
        cistern_error *failure = ask_locked(wish_of(call), channels[i]);
        if (failure) {
            conclude(call, failure);
            cs_loop_run_ready();
            return call;
        }
    }
    unsettle_locked(listener);
    return let_wait(call, timeout > 0 ? cs_from_seconds(timeout) : listener->pool->settings->acquire_timeout);
}

cistern_call *cistern_call_notification(cistern_listener *listener, double timeout, cistern_error **error) {
    cistern_call *call = begin(listener, 0, error);
    if (!call)
        return NULL;
    wish_of(call)->reads = true;
    return let_wait(call, cs_from_seconds(timeout));
}

bool cistern_listen(cistern_listener *listener, const char *const *channels, size_t count, double timeout,
                    cistern_error **error) {
    return cs_await(cistern_call_listen(listener, channels, count, timeout, error), NULL, error);
}

void cistern_unlisten(cistern_listener *listener, const char *name) {
    cs_lock(listener->pool);
    CS_EACH(link, &listener->channels) {
        cs_channel *channel = CS_CONTAINER(link, cs_channel, link);
        channel->kept &= name && strcmp(channel->name, name) != 0;
    }
    CS_EACH(link, &listener->queue) {
        cs_queued *entry = CS_CONTAINER(link, cs_queued, link);
        if (entry->notification.channel && (!name || strcmp(entry->notification.channel, name) == 0)) {
            dequeue_locked(listener, entry);
            free(entry);
        }
    }
    unsettle_locked(listener);
    cs_unlock_and_settle(listener->pool);
}

/* ---- Reading ---- */

static cistern_notification *take(cistern_listener *listener, cistern_error **error) {
    cs_queued *entry = NULL;
    cs_lock(listener->pool);
    if (listener->ended) {
        *error = closed(listener);
    } else if (listener->starved) {
        listener->starved = false;
        *error = cistern_error_new(CISTERN_NO_RESOURCES, "notifications were lost for lack of memory");
    } else if (listener->queued > 0) {
        entry = CS_CONTAINER(listener->queue.next, cs_queued, link);
        dequeue_locked(listener, entry);
    } else {
        *error = silence_locked(listener);
    }
    cs_unlock_and_settle(listener->pool);
    return entry ? &entry->notification : NULL;
}

cistern_notification *cistern_listener_wait(cistern_listener *listener, double timeout,
                                            cistern_error **error) {
    /* Another reader may take what a call was woken for. */
    for (double deadline = cistern_now() + timeout;;) {
        cistern_error *failure = NULL;
        cistern_notification *notification = take(listener, &failure);
        double left = deadline - cistern_now();
        if (notification)
            return notification;
        if (cistern_error_code(failure) != CISTERN_PENDING || !(left > 0)) {
            cs_fail_with(error, failure);
            return NULL;
        }
        cistern_error_free(failure);
        if (!cs_await(cistern_call_notification(listener, left, error), NULL, error))
            return NULL;
    }
}

void cistern_notification_free(cistern_notification *notification) {
    free(notification); /* the first member of its cs_queued */
}
