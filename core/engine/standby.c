/* Moving back to a standby, under target_session_attrs=prefer-standby.
 *
 * While any connection has fallen back on a primary, one helper asks the other hosts now and then. Its
 * session has no slot, so that a silent host keeps nobody from connecting. No server gets more than the
 * pool's limit for it, since one of the pool's connections is elsewhere.
 */
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/error.h"
#include "engine/engine.h"

#define LOOK_INTERVAL (2 * CS_SECOND)
#define MOVE_INTERVAL (50 * CS_MILLISECOND)

enum {
    LOOKS_PER_FULL_LOOK = 4
};

typedef struct cs_seeker {
    cs_job job;
    cistern_pool *pool; /* pinned */
    int stop;           /* a copy of the pool's, which may be closed first */
    unsigned looks;
} seeker;

/* The next connection to move, an idle one if there is any. `hosts` gets the bits of all such. */
static cs_connection *find_fallen_locked(cistern_pool *pool, uint32_t *hosts) {
    static const cs_slot_state states[] = {CS_SLOT_IDLE, CS_SLOT_CHECKING, CS_SLOT_CLEANING, CS_SLOT_BUSY};
    cs_connection *first = NULL;
    *hosts = 0;
    for (size_t i = 0; i < CS_COUNT(states); i++) {
        CS_EACH(link, cs_pool_slots(pool->logic, states[i])) {
            cs_connection *connection = cs_connection_at(link);
            *hosts |= connection->fallback;
            if (!first && connection->fallback && !connection->slot.condemned)
                first = connection;
        }
    }
    return first;
}

/* Whether a standby takes a session as far as the pool would. A login alone proves too little. */
static bool standby_serves(const seeker *seeker, cs_target *target, uint32_t skipped) {
    cistern_pool *pool = seeker->pool;
    cs_lock(pool);
    cs_time start = cs_now();
    cs_patience patience = {cs_patience_locked(pool).deadline, seeker->stop};
    cs_unlock(pool);
    uint32_t fallback;
    cs_patience for_login = {start + (patience.deadline - start) / 2, seeker->stop};
    cs_session *session = cs_session_reach_only(target, true, skipped, for_login, &fallback);
    if (!session)
        return false;
    cistern_error *cause = NULL, *failure = NULL;
    bool ok = cs_start_session(pool, session, patience, &cause);
    cs_dismiss(pool, session, &(cs_backend){cs_session_backend_pid(session), start, cs_now()});
    if (!ok) {
        cs_fail(&failure, CISTERN_UNAVAILABLE, "the standby cannot be used: %s",
                cistern_error_message(cause));
        cs_lock(pool);
        cs_report_setback_locked(pool, failure);
        cs_unlock(pool);
    }
    cistern_error_free(cause);
    cistern_error_free(failure);
    return ok;
}

/* A lent one moves only when it comes back. False if none is left that was opened before `round`, so a
 * replacement that falls back too ends it. */
static bool move_one(cistern_pool *pool, cs_time round) {
    uint32_t hosts;
    cs_lock(pool);
    cs_connection *connection = find_fallen_locked(pool, &hosts);
    bool moves = connection && connection->backend.earliest < round;
    if (moves)
        cs_pool_condemn(pool->logic, &connection->slot, CISTERN_CLOSE_WRONG_ROLE, cs_now());
    bool more = moves && find_fallen_locked(pool, &hosts);
    cs_unlock(pool);
    return more;
}

/* Until the last one's replacement has its place, the standby may only seem to have room for another. */
static bool await_replacement(const seeker *seeker) {
    cistern_pool *pool = seeker->pool;
    cs_time deadline = cs_now() + LOOK_INTERVAL;
    while (cs_sleep(seeker->stop, MOVE_INTERVAL)) {
        cs_lock(pool);
        bool settled = cs_list_empty(cs_pool_slots(pool->logic, CS_SLOT_CLOSING)) &&
                       cs_list_empty(cs_pool_slots(pool->logic, CS_SLOT_CONNECTING));
        cs_unlock(pool);
        if (settled || cs_now() >= deadline)
            return true;
    }
    return false;
}

/* One name may lead to several servers, so a pool with room asks even the hosts that it is on, but seldom. */
static bool asks_all_locked(seeker *seeker) {
    cistern_pool *pool = seeker->pool;
    return ++seeker->looks % LOOKS_PER_FULL_LOOK == 0 && !cs_pool_is_budgeted(pool->logic) &&
           (int64_t)cs_slot_count_locked(pool) < pool->settings->limit && cs_list_empty(&pool->listeners);
}

/* Under the lock, so that a fork finds the descriptor either open or forgotten. */
static void drop_seeker_locked(cistern_pool *pool) {
    close(pool->seeker->stop);
    free(pool->seeker);
    pool->seeker = NULL;
}

void cs_forget_seeker(cistern_pool *pool) {
    if (pool->seeker)
        drop_seeker_locked(pool);
}

static void seek(cs_job *job) {
    seeker *self = CS_CONTAINER(job, seeker, job);
    cistern_pool *pool = self->pool;
    for (;;) {
        uint32_t hosts;
        bool going = cs_sleep(self->stop, LOOK_INTERVAL);
        cs_lock(pool);
        if (!going || !pool->target->prefer_standby || !find_fallen_locked(pool, &hosts))
            break;
        cs_target *target = cs_target_ref(pool->target);
        hosts = asks_all_locked(self) ? 0 : hosts;
        cs_unlock(pool);
        cs_time round = cs_now();
        while (standby_serves(self, target, hosts) && move_one(pool, round) && await_replacement(self))
            continue;
        cs_target_unref(target);
    }
    drop_seeker_locked(pool);
    pool->pins--;
    cs_unlock(pool);
}

/* If it cannot start, the next connection that falls back tries again. */
void cs_seek_standby(cistern_pool *pool) {
    cs_lock(pool);
    bool needed = pool->helpers && !pool->closing && !pool->seeker;
    int stop = needed ? fcntl(pool->stop, F_DUPFD_CLOEXEC, 0) : -1;
    seeker *self = stop >= 0 ? malloc(sizeof *self) : NULL;
    cistern_workers *helpers = self ? cistern_workers_ref(pool->helpers) : NULL;
    if (self) {
        *self = (seeker){.pool = pool, .stop = stop};
        pool->seeker = self;
        pool->pins++;
    } else if (stop >= 0) {
        close(stop);
    }
    cs_unlock(pool);
    bool posted = self && cs_workers_post(helpers, &self->job, seek, NULL);
    cistern_workers_unref(helpers);
    if (posted || !self)
        return;
    cs_lock(pool);
    drop_seeker_locked(pool);
    pool->pins--;
    cs_unlock(pool);
}
