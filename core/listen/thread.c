#include "listen/thread.h"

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
#include "engine/credentials.h"
#include "engine/dispatch.h"
#include "engine/outbox.h"
#include "engine/sessions.h"
#include "engine/targets.h"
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
    uint64_t user;
    bool held_back; /* it had no credentials to try */
    cs_backend backend;
    cs_link arrived;             /* read from the session, and not yet queued */
    bool starved;                /* one of those was lost */
    char gap[CISTERN_TEXT_SIZE]; /* the loss to report once the channels are back, or empty */
} listening;

/* ---- The queue ---- */

static void receive(void *context, const char *channel, const char *payload, int pid) {
    listening *self = context;
    cs_message *message = cs_message_new(channel, payload, pid);
    if (message)
        cs_list_push_back(&self->arrived, &message->link);
    else
        self->starved = true;
}

static void deliver_locked(listening *self) {
    cistern_listener *listener = self->listener;
    if (cs_list_empty(&self->arrived) && !self->starved)
        return;
    CS_EACH(link, &self->arrived) {
        cs_message *message = cs_message_at(link);
        if (listener->ended || (listener->channels_changed &&
                                !cs_channels_want(&listener->channels, message->notification.channel)))
            free(message);
        else
            cs_messages_add(&listener->queue, message);
    }
    cs_list_init(&self->arrived);
    listener->queue.starved |= self->starved;
    self->starved = false;
    cs_wake_calls_locked(&listener->calls);
}

/* ---- The session ---- */

static cs_patience patience(const listening *self) {
    cs_lock(self->pool);
    cs_patience result = {cs_connect_patience_locked(self->pool).deadline, self->listener->stop};
    cs_unlock(self->pool);
    return result;
}

static bool find_room(listening *self) {
    for (cs_time pause = 0; cs_sleep(self->listener->stop, pause); pause = ROOM_INTERVAL) {
        cs_lock(self->pool);
        self->counted = self->counted || cs_pool_add_outside(self->pool->logic, 1, cs_now());
        bool fits = self->counted && cs_pool_outside_fits(self->pool->logic);
        cs_unlock_and_dispatch(self->pool);
        if (fits)
            return true;
    }
    return false;
}

static bool log_in(listening *self, cs_patience allowed, cistern_error **error) {
    cistern_error_free(cs_follow_files(self->pool)); /* the pool's own connects report a bad edit */
    cs_lock(self->pool);
    cs_target_unref(self->target);
    self->target = cs_target_ref(self->pool->targets.current);
    cs_login *login;
    self->held_back = !cs_take_login_locked(self->pool, &login);
    if (self->held_back)
        cs_fail(error, CISTERN_UNAVAILABLE, "%s", self->pool->credentials.obstacle);
    cs_unlock_and_dispatch(self->pool);
    if (self->held_back)
        return false;
    self->session = cs_session_connect(self->target, login, allowed, error);
    cs_lock(self->pool);
    if (self->session)
        self->user = cs_login_worked_locked(self->pool, self->target, login);
    else if (cs_login_was_refused(*error) && cs_login_refused_locked(self->pool, login, *error))
        cs_report_setback_locked(self->pool, cistern_error_message(*error));
    cs_unlock_and_dispatch(self->pool);
    cs_login_unref(login);
    return self->session != NULL;
}

static bool open_session(listening *self, cistern_error **error) {
    cs_time start = cs_now();
    cs_patience allowed = patience(self);
    if (!log_in(self, allowed, error))
        return false;
    self->backend = (cs_backend){cs_session_backend_pid(self->session), start, cs_now()};
    cs_session_set_handlers(self->session, &(cs_session_handlers){.notification = receive, .context = self});
    bool ok = cs_start_session(self->pool, self->session, allowed, error);
    /* A listening backend that nobody reads holds up the server's queue for everyone. */
    if (ok)
        cs_end_orphans(self->pool, self->session, allowed);
    return ok;
}

static bool command(listening *self, const char *verb, const char *channel, cistern_error **error) {
    if (cs_session_is_pooled(self->session))
        return cs_fail(
            error, CISTERN_INVALID,
            "LISTEN cannot hold behind PgBouncer in transaction mode: listen on a pool that connects "
            "to the server itself");
    char sql[2 * CS_MAX_CHANNEL_NAME + 16];
    cs_text_quote_name(sql + snprintf(sql, sizeof sql, "%s ", verb), channel);
    return cs_session_execute(self->session, sql, patience(self), error);
}

/* Brings the session's channels into line. What arrives meanwhile stays behind a gap that is owed. */
static bool subscribe(listening *self, cistern_error **error) {
    cistern_listener *listener = self->listener;
    cs_lock(self->pool);
    for (cs_channel *channel;
         listener->channels_changed && (channel = cs_channels_next_change(&listener->channels));) {
        bool join = !channel->subscribed;
        listener->channels.changing = channel;
        cs_unlock_and_dispatch(self->pool);
        cistern_error *failure = NULL;
        bool ok = command(self, join ? "listen" : "unlisten", channel->name, &failure);
        cs_lock(self->pool);
        listener->channels.changing = NULL;
        if (ok) {
            channel->subscribed = join;
        } else if (!join || channel->kept || cs_session_failure(self->session)) {
            cs_unlock(self->pool);
            return cs_fail_with(error, failure);
        } else {
            cs_fail_with(channel->askers > 0 ? &channel->refusal : NULL, failure);
        }
        if (!*self->gap)
            deliver_locked(self);
    }
    if (*self->gap)
        cs_messages_add_gap(&listener->queue, self->gap);
    deliver_locked(self);
    if (listener->channels_changed)
        cs_wake_calls_locked(&listener->calls);
    *self->gap = '\0';
    listener->channels_changed = false;
    listener->connected = true;
    cs_unlock_and_dispatch(self->pool);
    return true;
}

/* Sleeps until there is something to do. True if the server spoke. */
static bool read_session(listening *self, cs_time duration) {
    cistern_listener *listener = self->listener;
    struct pollfd fds[] = {{.fd = cs_session_fd(self->session), .events = POLLIN},
                           {.fd = listener->bell, .events = POLLIN},
                           {.fd = listener->stop, .events = POLLIN}};
    struct timespec timeout = cs_to_timespec(duration);
    cs_lock(self->pool);
    listener->socket = fds[0].fd;
    cs_unlock(self->pool);
    ppoll(fds, CS_COUNT(fds), &timeout, NULL);
    cs_lock(self->pool);
    listener->socket = -1;
    cs_unlock(self->pool);
    if (fds[1].revents)
        cs_bell_silence(listener->bell);
    if (!fds[0].revents)
        return false;
    cs_fork_block();
    cs_session_look(self->session);
    cs_fork_allow();
    return true;
}

/* Returns why the session is of no more use. A frozen link shows only when a ping goes unanswered. */
static cistern_error *serve(listening *self) {
    cistern_error *error = NULL;
    for (cs_time heard_at = cs_now(); subscribe(self, &error);) {
        cs_lock(self->pool);
        bool leaving = self->listener->ended || self->target != self->pool->targets.current ||
                       cs_user_is_replaced_locked(self->pool, self->user);
        cs_time silence = self->pool->settings->check_after;
        cs_unlock(self->pool);
        if (leaving)
            return cistern_error_new(CISTERN_CONNECTION_LOST, "the pool's connection settings were changed");
        if (cs_session_failure(self->session))
            return cs_error_copy(cs_session_failure(self->session));
        if (!cs_session_has_role(self->session))
            return cistern_error_new(CISTERN_CONNECTION_LOST,
                                     "the server no longer fits target_session_attrs");
        cs_time left = heard_at + (silence > SHORTEST_SILENCE ? silence : SHORTEST_SILENCE) - cs_now();
        if (left <= 0 ? cs_session_ping(self->session, patience(self))
                      : read_session(self, cs_earlier(left, TARGET_INTERVAL)))
            heard_at = cs_now();
    }
    return error;
}

static void note_loss(listening *self, const cistern_error *cause) {
    cistern_listener *listener = self->listener;
    cs_lock(self->pool);
    deliver_locked(self);
    bool had_channels = false;
    CS_EACH(link, &listener->channels.list) {
        cs_channel *channel = cs_channel_at(link);
        had_channels |= channel->subscribed;
        channel->subscribed = false;
    }
    if (had_channels && !*self->gap)
        cs_text_copy(self->gap, sizeof self->gap, cistern_error_message(cause));
    cs_text_copy(listener->problem, sizeof listener->problem, cistern_error_message(cause));
    listener->connected = false;
    listener->channels_changed = true;
    cs_unlock_and_dispatch(self->pool);
}

/* ---- The addon ---- */

static void close_bells(cistern_listener *listener) {
    if (listener->bell >= 0)
        close(listener->bell);
    if (listener->stop >= 0)
        close(listener->stop);
    listener->bell = listener->stop = -1;
}

static void *run(void *argument) {
    cistern_listener *listener = argument;
    listening self = {.listener = listener, .pool = listener->pool};
    cs_list_init(&self.arrived);
    unsigned seed = (unsigned)cs_now();
    for (cs_time backoff = 0; find_room(&self);) {
        cistern_error *cause = NULL;
        if (open_session(&self, &cause))
            cause = serve(&self);
        note_loss(&self, cause);
        cistern_error_free(cause);
        bool lasted = self.session && cs_now() - self.backend.latest > LONGEST_BACKOFF;
        if (self.session) {
            cs_session_set_handlers(self.session, &(cs_session_handlers){0});
            cs_end_session(self.pool, self.session, &self.backend);
        }
        self.session = NULL;
        backoff =
            lasted || self.held_back || !backoff ? FIRST_BACKOFF : cs_earlier(2 * backoff, LONGEST_BACKOFF);
        cs_sleep(self.listener->stop, backoff / 2 + rand_r(&seed) % (backoff / 2));
    }
    cs_target_unref(self.target);
    cs_lock(self.pool);
    if (self.counted)
        cs_pool_add_outside(self.pool->logic, -1, cs_now());
    close_bells(listener);
    cs_list_remove(&listener->addon.link);
    cs_unlock_and_dispatch(self.pool);
    cs_listener_unref(listener);
    return NULL;
}

static cistern_listener *listener_of(cs_addon *addon) {
    return CS_CONTAINER(addon, cistern_listener, addon);
}

static void close_locked(cs_addon *addon) {
    cs_listener_end_locked(listener_of(addon), "its pool was closed");
}

static void in_child(cs_addon *addon) {
    cistern_listener *listener = listener_of(addon);
    if (listener->socket >= 0)
        close(listener->socket);
    close_bells(listener);
    listener->ended = "it belongs to the parent process";
    listener->references--;
    cs_list_init(&listener->calls);
}

static const cs_addon_hooks hooks = {.close_locked = close_locked, .in_child = in_child};

static bool admit_locked(cistern_pool *pool, cistern_error **error) {
    if (pool->closing)
        return cs_fail(error, CISTERN_CLOSED, "pool '%s' is closed", pool->name);
    if (!pool->started)
        return cs_fail(error, CISTERN_INVALID,
                       "a listener needs a thread, which a server's master process may not start");
    int64_t sessions = 1;
    CS_EACH(link, &pool->addons)
        sessions += cs_addon_at(link)->hooks == &hooks && !listener_of(cs_addon_at(link))->ended;
    if (sessions >= pool->settings->limit)
        return cs_fail(error, CISTERN_DENIED,
                       "a further listener would leave pool '%s' no connection within its limit of %lld",
                       pool->name, (long long)pool->settings->limit);
    return true;
}

bool cs_listener_start_locked(cistern_listener *listener, cistern_error **error) {
    if (!admit_locked(listener->pool, error))
        return false;
    listener->bell = cs_bell_new();
    listener->stop = listener->bell < 0 ? -1 : cs_bell_new();
    if (listener->stop < 0)
        cs_fail_system(error, "make the listener's descriptors", errno);
    if (listener->stop < 0 || !cs_thread_start("cistern-listen", run, listener, error)) {
        close_bells(listener);
        return false;
    }
    listener->references++;
    listener->addon.hooks = &hooks;
    cs_list_push_back(&listener->pool->addons, &listener->addon.link);
    return true;
}
