/* A listener's thread. It owns one session, outside the pool's slots, and replaces it whenever it is lost. */
#include "engine/listen.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/process.h"
#include "base/text.h"
#include "base/thread.h"
#include "loop/poller.h"

#define FIRST_BACKOFF (50 * CS_MILLISECOND)
#define LONGEST_BACKOFF CS_SECOND
#define ROOM_INTERVAL (20 * CS_MILLISECOND)
#define TARGET_INTERVAL (250 * CS_MILLISECOND)
#define SHORTEST_SILENCE (50 * CS_MILLISECOND)

typedef struct {
    cistern_listener *listener;
    cistern_pool *pool;
    bool counted; /* toward the pool's limit */
    cs_target *target;
    cs_session *session;
    cs_backend backend;
    cs_link arrived;             /* read from the session, and not yet queued */
    bool starved;                /* one of those was lost */
    char gap[CISTERN_TEXT_SIZE]; /* the loss to report once the channels are back, or empty */
} watch;

/* ---- The queue ---- */

static cs_queued *new_entry(const char *channel, const char *text, int pid) {
    size_t text_size = strlen(text) + 1, channel_size = channel ? strlen(channel) + 1 : 0;
    size_t bytes = sizeof(cs_queued) + text_size + channel_size;
    cs_queued *entry = malloc(bytes);
    if (!entry)
        return NULL;
    *entry = (cs_queued){.notification = CISTERN_INIT(cistern_notification, .pid = pid), .bytes = bytes};
    *(channel ? &entry->notification.payload : &entry->notification.gap) =
        memcpy(entry->text, text, text_size);
    if (channel)
        entry->notification.channel = memcpy(entry->text + text_size, channel, channel_size);
    return entry;
}

static void receive(void *context, const char *channel, const char *payload, int pid) {
    watch *watch = context;
    cs_queued *entry = new_entry(channel, payload, pid);
    if (entry)
        cs_list_push_back(&watch->arrived, &entry->link);
    else
        watch->starved = true;
}

static void enqueue_locked(cistern_listener *listener, cs_queued *entry) {
    cs_list_push_back(&listener->queue, &entry->link);
    listener->queued++;
    listener->queued_bytes += entry->bytes;
}

/* A gap that is last in the queue has not been read, so it covers this loss too. */
static void report_gap_locked(cistern_listener *listener, const char *reason) {
    if (listener->queued > 0 && CS_CONTAINER(listener->queue.prev, cs_queued, link)->notification.gap)
        return;
    cs_queued *entry = new_entry(NULL, reason, 0);
    if (entry)
        enqueue_locked(listener, entry);
    else
        listener->starved = true;
}

static bool is_unwanted_locked(cistern_listener *listener, const char *name) {
    const cs_channel *channel = cs_listener_find_locked(listener, name);
    return !channel || !cs_channel_is_wanted(channel);
}

static void deliver_locked(watch *watch) {
    cistern_listener *listener = watch->listener;
    if (cs_list_empty(&watch->arrived) && !watch->starved)
        return;
    CS_EACH(link, &watch->arrived) {
        cs_queued *entry = CS_CONTAINER(link, cs_queued, link);
        if (listener->ended ||
            (listener->unsettled && is_unwanted_locked(listener, entry->notification.channel))) {
            free(entry);
        } else if (listener->queued < CS_MAX_NOTIFICATIONS &&
                   listener->queued_bytes + entry->bytes <= CS_MAX_NOTIFICATION_BYTES) {
            enqueue_locked(listener, entry);
        } else {
            free(entry);
            report_gap_locked(listener,
                              "the queue overflowed: notifications came faster than they were read");
        }
    }
    cs_list_init(&watch->arrived);
    listener->starved |= watch->starved;
    watch->starved = false;
    cs_listener_wake_locked(listener);
}

/* ---- The session ---- */

static cs_patience patience(const watch *watch) {
    cs_lock(watch->pool);
    cs_patience result = {cs_patience_locked(watch->pool).deadline, watch->listener->stop};
    cs_unlock(watch->pool);
    return result;
}

static bool find_room(watch *watch) {
    for (cs_time pause = 0; cs_sleep(watch->listener->stop, pause); pause = ROOM_INTERVAL) {
        cs_lock(watch->pool);
        watch->counted = watch->counted || cs_pool_add_outside(watch->pool->logic, 1, cs_now());
        bool fits = watch->counted && cs_pool_outside_fits(watch->pool->logic);
        cs_unlock(watch->pool);
        if (fits)
            return true;
    }
    return false;
}

static bool open_session(watch *watch, cistern_error **error) {
    cistern_error_free(cs_follow_files(watch->pool)); /* the pool's own connects report a bad edit */
    cs_lock(watch->pool);
    cs_target_unref(watch->target);
    watch->target = cs_target_ref(watch->pool->target);
    cs_unlock(watch->pool);
    cs_time start = cs_now();
    cs_patience allowed = patience(watch);
    if (!(watch->session = cs_session_connect(watch->target, allowed, error)))
        return false;
    watch->backend = (cs_backend){cs_session_backend_pid(watch->session), start, cs_now()};
    cs_session_set_handlers(watch->session,
                            &(cs_session_handlers){.notification = receive, .context = watch});
    bool ok = cs_start_session(watch->pool, watch->session, allowed, error);
    /* A listening backend that nobody reads holds up the server's queue for everyone. */
    if (ok)
        cs_end_orphans(watch->pool, watch->session, allowed);
    return ok;
}

static bool command(watch *watch, const char *verb, const char *channel, cistern_error **error) {
    if (cs_session_is_pooled(watch->session))
        return cs_fail(
            error, CISTERN_INVALID,
            "LISTEN cannot hold behind PgBouncer in transaction mode: listen on a pool that connects "
            "to the server itself");
    char sql[2 * CS_MAX_CHANNEL_NAME + 16], *at = sql + snprintf(sql, sizeof sql, "%s \"", verb);
    for (; *channel; channel++) {
        if (*channel == '"')
            *at++ = '"';
        *at++ = *channel;
    }
    memcpy(at, "\"", 2);
    return cs_session_execute(watch->session, sql, patience(watch), error);
}

/* A channel whose subscription must change. Leaving comes first, so that the session stays within the bound.
 */
static cs_channel *next_change_locked(cistern_listener *listener) {
    cs_listener_sweep_locked(listener);
    cs_channel *to_join = NULL;
    CS_EACH(link, &listener->channels) {
        cs_channel *channel = CS_CONTAINER(link, cs_channel, link);
        if (channel->subscribed && !cs_channel_is_wanted(channel))
            return channel;
        if (!to_join && !channel->subscribed && cs_channel_is_wanted(channel))
            to_join = channel;
    }
    return to_join;
}

/* Brings the session's channels into line. What arrives meanwhile stays behind a gap that is owed. */
static bool settle(watch *watch, cistern_error **error) {
    cistern_listener *listener = watch->listener;
    cs_lock(watch->pool);
    for (cs_channel *channel; listener->unsettled && (channel = next_change_locked(listener));) {
        bool join = !channel->subscribed;
        listener->changing = channel;
        cs_unlock(watch->pool);
        cistern_error *failure = NULL;
        bool ok = command(watch, join ? "listen" : "unlisten", channel->name, &failure);
        cs_lock(watch->pool);
        listener->changing = NULL;
        if (ok) {
            channel->subscribed = join;
        } else if (!join || channel->kept || cs_session_failure(watch->session)) {
            cs_unlock(watch->pool);
            return cs_fail_with(error, failure);
        } else {
            cs_fail_with(channel->askers > 0 ? &channel->refusal : NULL, failure);
        }
        if (!*watch->gap)
            deliver_locked(watch);
    }
    if (*watch->gap)
        report_gap_locked(listener, watch->gap);
    deliver_locked(watch);
    if (listener->unsettled)
        cs_listener_wake_locked(listener);
    *watch->gap = '\0';
    listener->unsettled = false;
    listener->connected = true;
    cs_unlock(watch->pool);
    return true;
}

/* Sleeps until there is something to do. True if the server spoke. */
static bool read_session(watch *watch, cs_time duration) {
    cistern_listener *listener = watch->listener;
    struct pollfd fds[] = {{.fd = cs_session_fd(watch->session), .events = POLLIN},
                           {.fd = listener->bell, .events = POLLIN},
                           {.fd = listener->stop, .events = POLLIN}};
    struct timespec timeout = cs_to_timespec(duration);
    cs_lock(watch->pool);
    listener->socket = fds[0].fd;
    cs_unlock(watch->pool);
    ppoll(fds, CS_COUNT(fds), &timeout, NULL);
    cs_lock(watch->pool);
    listener->socket = -1;
    cs_unlock(watch->pool);
    if (fds[1].revents)
        cs_bell_silence(listener->bell);
    if (!fds[0].revents)
        return false;
    cs_fork_block();
    cs_session_look(watch->session);
    cs_fork_allow();
    return true;
}

/* Returns why the session is of no more use. A frozen link shows only when a ping goes unanswered. */
static cistern_error *serve(watch *watch) {
    cistern_error *error = NULL;
    for (cs_time heard_at = cs_now(); settle(watch, &error);) {
        cs_lock(watch->pool);
        bool leaving = watch->listener->ended || watch->target != watch->pool->target;
        cs_time silence = watch->pool->settings->check_after;
        cs_unlock(watch->pool);
        if (leaving)
            return cistern_error_new(CISTERN_CONNECTION_LOST, "the pool's connection settings were changed");
        if (cs_session_failure(watch->session))
            return cs_error_copy(cs_session_failure(watch->session));
        if (!cs_session_has_role(watch->session))
            return cistern_error_new(CISTERN_CONNECTION_LOST,
                                     "the server no longer fits target_session_attrs");
        cs_time left = heard_at + (silence > SHORTEST_SILENCE ? silence : SHORTEST_SILENCE) - cs_now();
        if (left <= 0 ? cs_session_ping(watch->session, patience(watch))
                      : read_session(watch, cs_earlier(left, TARGET_INTERVAL)))
            heard_at = cs_now();
    }
    return error;
}

static void note_loss(watch *watch, const cistern_error *cause) {
    cistern_listener *listener = watch->listener;
    cs_lock(watch->pool);
    deliver_locked(watch);
    bool had_channels = false;
    CS_EACH(link, &listener->channels) {
        cs_channel *channel = CS_CONTAINER(link, cs_channel, link);
        had_channels |= channel->subscribed;
        channel->subscribed = false;
    }
    if (had_channels && !*watch->gap)
        cs_text_copy(watch->gap, sizeof watch->gap, cistern_error_message(cause));
    cs_text_copy(listener->problem, sizeof listener->problem, cistern_error_message(cause));
    listener->connected = false;
    listener->unsettled = true;
    cs_unlock(watch->pool);
}

static void close_bells(cistern_listener *listener) {
    if (listener->bell >= 0)
        close(listener->bell);
    if (listener->stop >= 0)
        close(listener->stop);
    listener->bell = listener->stop = -1;
}

static void *run(void *argument) {
    cistern_listener *listener = argument;
    watch watch = {.listener = listener, .pool = listener->pool};
    cs_list_init(&watch.arrived);
    unsigned seed = (unsigned)cs_now();
    for (cs_time backoff = 0; find_room(&watch);) {
        cistern_error *cause = NULL;
        if (open_session(&watch, &cause))
            cause = serve(&watch);
        note_loss(&watch, cause);
        cistern_error_free(cause);
        bool lasted = watch.session && cs_now() - watch.backend.latest > LONGEST_BACKOFF;
        if (watch.session) {
            cs_session_set_handlers(watch.session, &(cs_session_handlers){0});
            cs_dismiss(watch.pool, watch.session, &watch.backend);
        }
        watch.session = NULL;
        backoff = lasted || !backoff ? FIRST_BACKOFF : cs_earlier(2 * backoff, LONGEST_BACKOFF);
        cs_sleep(watch.listener->stop, backoff / 2 + rand_r(&seed) % (backoff / 2));
    }
    cs_target_unref(watch.target);
    cs_lock(watch.pool);
    if (watch.counted)
        cs_pool_add_outside(watch.pool->logic, -1, cs_now());
    close_bells(listener);
    cs_list_remove(&listener->link);
    cs_listener_drop_locked(listener);
    cs_unlock(watch.pool);
    return NULL;
}

bool cs_listener_start_locked(cistern_listener *listener, cistern_error **error) {
    pthread_t thread;
    listener->bell = cs_bell_new();
    listener->stop = listener->bell < 0 ? -1 : cs_bell_new();
    if (listener->stop < 0)
        cs_fail_system(error, "make the listener's descriptors", errno);
    if (listener->stop < 0 || !cs_thread_start(&thread, "cistern-listen", run, listener, error)) {
        close_bells(listener);
        return false;
    }
    pthread_detach(thread);
    listener->users++;
    cs_list_push_back(&listener->pool->listeners, &listener->link);
    return true;
}

void cs_forget_listeners(cistern_pool *pool) {
    for (cs_link *link; (link = cs_list_pop_front(&pool->listeners));) {
        cistern_listener *listener = CS_CONTAINER(link, cistern_listener, link);
        if (listener->socket >= 0)
            close(listener->socket);
        close_bells(listener);
        listener->ended = "it belongs to the parent process";
        listener->users--;
        cs_list_init(&listener->calls);
    }
}
