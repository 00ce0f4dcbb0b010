/* Keeps the server's lock waits fresh while the pool may be suffering from them.
 *
 * A look can take seconds to get a connection just when the script is most needed, so each has a thread of
 * its own. A healthy pool makes none: it learns that nobody waits when it asks for the server's room.
 *
 * Waits that were found are followed until they end. They become unknown once no look can vouch for them.
 */
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/thread.h"
#include "sandbox/runner/blockers.h"
#include "sandbox/runner/state.h"

#define SLOW_STATEMENT 0.25
#define SLOW_WAIT 0.05

#define SHORTEST_PAUSE 1.0
#define QUIET_PAUSE 1.5 /* after a look that found no waits */
#define TIME_TO_QUEUE 0.01
#define READS_AGAIN 2
#define LONGEST_BACKOFF 8.0
#define LONGEST_PAUSE 30.0
#define EARLY 0.1 /* polls may come a second apart, and one that is just too soon must not count for none */
/* For which what a look found outlasts the pause after it. A policy acts on waits, so those go sooner. */
#define GRACE 12.0
#define WAITS_GRACE 3.0
/* A pool with no symptoms follows waits while it is in use. It pauses for a part of their age, and spends
 * less of the server's time, but asks no less often than for the server's room. */
#define FOLLOW_FOR 12.0
#define CALM_PAUSE_PER_AGE 0.1
#define CALM_THRIFT 10.0
/* The looks of all processes together may take this much of one of the server's cores. */
#define SERVER_SHARE 0.2
/* The server's processor time, in seconds. A look reads the activity of every session, and with waits its
 * locks. */
#define COST_PER_SESSION 6e-6
#define FULL_COST_PER_SESSION 30e-6
#define CONNECT_COST 0.02 /* with the catalogs that a new session must read */

#define RELEASE_PATIENCE 0.1
/* Under half a second, after which a budget's member would pass its share for housekeeping that waits. So a
 * look only follows a renewal onto the connection that was opened for that. */
#define ACQUIRE_STEP 0.4
enum {
    ACQUIRE_STEPS = 5
};

typedef struct {
    csl_runner *runner;
    cistern_pool *pool;
    double began;
    bool may_open;  /* one connection past `max` */
    int64_t waited; /* sessions, at the last look */
} look;

/* ---- A look's thread ---- */

static cistern_conn *acquire(const look *self, bool *was_stuck, bool *timed_out) {
    cistern_conn *conn = NULL;
    *timed_out = true;
    for (int step = 0; step <= ACQUIRE_STEPS && *timed_out; step++) {
        cistern_view view =
            CISTERN_INIT(cistern_view, .internal = true, .past_max = self->may_open && step == 1,
                         .acquire_timeout = step == 0 ? RELEASE_PATIENCE : ACQUIRE_STEP);
        cistern_error *error = NULL;
        conn = cistern_acquire(self->pool, &view, &error);
        *timed_out = cistern_error_code(error) == CISTERN_TIMEOUT;
        cistern_error_free(error);
        *was_stuck = step > 0;
    }
    return conn;
}

/* The cost is worked out, not timed: processes tend to notice a lock together, and then slow each other's
 * looks. */
static double pause_for_cost(cistern_pool *pool, csl_session_counts sessions, bool has_waits,
                             bool was_stuck) {
    cistern_stats stats = {.size = sizeof stats};
    cistern_pool_stats(pool, &stats);
    double processes =
        fmax((double)sessions.ours / fmax((double)stats.total, 1), (double)stats.fleet_members);
    double cost = (double)sessions.all * (has_waits ? FULL_COST_PER_SESSION : COST_PER_SESSION);
    return (cost + (was_stuck ? CONNECT_COST : 0)) * processes / SERVER_SHARE;
}

/* From half of it to half as much again, so that those processes drift apart. */
static double spread(double pause) {
    return pause * (0.5 + (double)(cs_now() / 1000 % 1000) / 1000);
}

/* A look tends to get its connection at a commit, which wakes all who waited for that row until they queue
 * again. So a sharp fall is believed only if it lasts. */
static bool read_steadily(const look *self, cistern_conn *conn, csl_locks *found,
                          csl_session_counts *sessions, cistern_error **error) {
    cistern_view view =
        CISTERN_INIT(cistern_view, .internal = true, .no_cache = true, .query_timeout = CSL_SERVER_TIMEOUT);
    bool ok = csl_read_locks(conn, &view, found, sessions, error);
    for (int i = 0; ok && i < READS_AGAIN && 2 * found->waiting < self->waited; i++) {
        csl_locks again;
        usleep((useconds_t)(spread(TIME_TO_QUEUE) * 1e6));
        ok = csl_read_locks(conn, &view, &again, sessions, error);
        if (ok && again.waiting > found->waiting)
            *found = again;
    }
    return ok;
}

static void publish_locked(csl_runner *runner, const csl_locks *found) {
    csl_lock_watch *watch = &runner->lock_watch;
    if ((watch->found.waiting > 0) != (found->waiting > 0)) {
        watch->has_news = true;
        pthread_cond_signal(&runner->changed);
    }
    watch->found = *found;
    double lasts =
        found->waiting > 0 ? fmax(watch->pause, watch->calm_pause) + WAITS_GRACE : watch->pause + GRACE;
    watch->known_until = cistern_now() + lasts;
}

static void forget_locked(csl_runner *runner) {
    publish_locked(runner, &(csl_locks){0});
    runner->lock_watch.known_until = -INFINITY;
}

static void *run_look(void *argument) {
    look *self = argument;
    csl_locks found;
    csl_session_counts sessions = {0};
    cistern_error *error = NULL;
    bool was_stuck = false, timed_out = false;
    cistern_conn *conn = acquire(self, &was_stuck, &timed_out);
    bool ok = conn && read_steadily(self, conn, &found, &sessions, &error);
    bool has_waits = ok && found.waiting > 0;
    if (conn)
        cistern_release(conn);
    double for_cost = pause_for_cost(self->pool, sessions, has_waits || !ok, was_stuck);

    csl_lock_watch *watch = &self->runner->lock_watch;
    pthread_mutex_lock(&csl_runners_lock);
    /* One that only queued has cost the server nothing, so the next is ready for the first release. */
    if (!timed_out || self->may_open) {
        bool backs_off = !ok || (was_stuck && !has_waits);
        double backoff = backs_off ? fmin(2 * fmax(watch->pause, SHORTEST_PAUSE), LONGEST_BACKOFF) : 0;
        double least = fmin(fmax(for_cost, backoff), LONGEST_PAUSE);
        watch->pause = fmax(spread(least), has_waits ? SHORTEST_PAUSE : QUIET_PAUSE);
        watch->began = self->began;
    }
    if (has_waits)
        watch->calm_pause =
            fmin(fmax(CALM_THRIFT * for_cost, CALM_PAUSE_PER_AGE * found.longest), CSL_ROOM_EVERY);
    watch->refused_until = csl_server_refuses(error) ? cistern_now() + CSL_AFTER_REFUSAL : 0;
    watch->is_looking = false;
    if (ok)
        publish_locked(self->runner, &found);
    else if (watch->found.waiting == 0)
        forget_locked(self->runner); /* there is reason to doubt that now */
    pthread_mutex_unlock(&csl_runners_lock);

    cistern_error_free(error);
    csl_runner_unref(self->runner);
    cistern_pool_unpin(self->pool);
    free(self);
    return NULL;
}

/* ---- The runner's thread ---- */

static bool is_due_locked(const csl_lock_watch *watch, double now) {
    return !watch->is_looking && now >= watch->refused_until && now >= watch->began + watch->pause - EARLY;
}

static void look_if_due(csl_thread *thread, const cistern_stats *stats, bool may_open) {
    csl_runner *runner = thread->runner;
    pthread_mutex_lock(&csl_runners_lock);
    bool is_due = is_due_locked(&runner->lock_watch, stats->at);
    look *self = is_due ? malloc(sizeof *self) : NULL;
    runner->lock_watch.is_looking |= self != NULL;
    int64_t waited = runner->lock_watch.found.waiting;
    pthread_mutex_unlock(&csl_runners_lock);
    if (!self)
        return;
    *self = (look){runner, thread->pool, stats->at, may_open, waited};
    atomic_fetch_add(&runner->references, 1);
    cistern_pool_pin(thread->pool);
    if (cs_thread_start("cistern-locks", run_look, self, NULL))
        return;
    pthread_mutex_lock(&csl_runners_lock);
    runner->lock_watch.is_looking = false;
    pthread_mutex_unlock(&csl_runners_lock);
    cistern_pool_unpin(thread->pool);
    csl_runner_unref(runner);
    free(self);
}

static bool has_slow_statement(cistern_pool *pool, const cistern_stats *stats) {
    size_t count = 0;
    cistern_connection_info *connections = csl_server_list_connections(pool, stats, &count);
    bool found = false;
    for (size_t i = 0; i < count && !found; i++)
        found = connections[i].running && connections[i].held_for >= SLOW_STATEMENT;
    free(connections);
    return found;
}

static bool has_room(const csl_thread *thread, const cistern_stats *stats) {
    return stats->total < stats->limit && (stats->fleet_total == 0 || stats->total < stats->fleet_share) &&
           (!thread->server.is_measured || stats->total < thread->server.capacity);
}

/* Whether the pool looks as it does when its statements wait for locks. */
static bool has_symptoms(csl_thread *thread, const cistern_stats *stats) {
    uint64_t before = thread->server.failures;
    thread->server.failures = stats->timeouts + stats->rejected + stats->query_timeouts;
    return stats->busy > 0 && !stats->down &&
           (thread->server.failures > before || stats->oldest_wait >= SLOW_WAIT ||
            has_slow_statement(thread->pool, stats));
}

/* For a pool with no symptoms, which opens no connection to look on. */
static void follow_waits(csl_thread *thread, const cistern_stats *stats) {
    csl_lock_watch *watch = &thread->runner->lock_watch;
    bool can_follow = stats->at < thread->server.followed_until && stats->total > 0 && !stats->down;
    pthread_mutex_lock(&csl_runners_lock);
    /* The end of its symptoms is likely the end of the lock, however long a pause that had called for. */
    if (stats->at >= thread->server.recovered_at) {
        thread->server.recovered_at = INFINITY;
        watch->pause = watch->calm_pause = 0;
    }
    if (watch->found.waiting > 0 && !can_follow)
        forget_locked(thread->runner);
    bool is_time = watch->found.waiting > 0 && stats->at >= watch->began + watch->calm_pause - EARLY;
    pthread_mutex_unlock(&csl_runners_lock);
    if (is_time && !csl_server_would_open(stats) && !stats->paused)
        look_if_due(thread, stats, false);
}

void csl_lock_watch_poll(csl_thread *thread, const cistern_stats *stats) {
    csl_lock_watch *watch = &thread->runner->lock_watch;
    pthread_mutex_lock(&csl_runners_lock);
    if (watch->found.waiting > 0 && stats->at >= watch->known_until)
        forget_locked(thread->runner); /* so that the script hears of it */
    bool is_wanted = thread->policy || stats->at < watch->wanted_until;
    bool is_looking = watch->is_looking;
    pthread_mutex_unlock(&csl_runners_lock);
    if (!is_wanted || is_looking)
        return;
    if (has_symptoms(thread, stats)) {
        thread->server.recovered_at = stats->at + SHORTEST_PAUSE - EARLY;
        thread->server.followed_until = stats->at + FOLLOW_FOR;
        look_if_due(thread, stats, has_room(thread, stats));
    } else {
        follow_waits(thread, stats);
    }
}

void csl_lock_watch_note(csl_thread *thread, const cistern_stats *stats, bool may_have_waits) {
    csl_runner *runner = thread->runner;
    pthread_mutex_lock(&csl_runners_lock);
    /* It takes a look to say that known waits have ended. */
    may_have_waits |= runner->lock_watch.found.waiting > 0;
    if (!may_have_waits)
        publish_locked(runner, &(csl_locks){.time = cs_unix_time()});
    pthread_mutex_unlock(&csl_runners_lock);
    if (may_have_waits) {
        thread->server.followed_until = stats->at + FOLLOW_FOR;
        look_if_due(thread, stats, false);
    }
}

bool csl_lock_watch_read(csl_runner *runner, csl_locks *locks) {
    pthread_mutex_lock(&csl_runners_lock);
    bool is_known = cistern_now() < runner->lock_watch.known_until;
    if (is_known)
        *locks = runner->lock_watch.found;
    pthread_mutex_unlock(&csl_runners_lock);
    return is_known;
}
