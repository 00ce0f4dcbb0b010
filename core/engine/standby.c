/* Moving back to a standby, under target_session_attrs=prefer-standby.
 *
 * While any connection has fallen back on a primary, one helper asks the other hosts now and then. Its
 * session has no slot, so that a silent host keeps nobody from connecting. No server gets more than the
 * pool's limit for it, since one of the pool's connections is elsewhere.
 */
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/process.h"
#include "engine/engine.h"

#define LOOK_INTERVAL (2 * CS_SECOND)
#define MOVE_INTERVAL (50 * CS_MILLISECOND)

enum {
    LOOKS_PER_FULL_LOOK = 4
};

typedef struct {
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

static bool rest(const seeker *seeker, cs_time duration) {
    struct timespec timeout = cs_to_timespec(duration);
    return ppoll(&(struct pollfd){.fd = seeker->stop, .events = POLLIN}, 1, &timeout, NULL) <= 0;
}

/* One at a time, and a lent one only when it comes back. It stops if a replacement falls back too. */
static void move_back(const seeker *seeker, cs_time found_at) {
    cistern_pool *pool = seeker->pool;
    for (bool moved = true; moved && rest(seeker, MOVE_INTERVAL);) {
        uint32_t hosts;
        cs_lock(pool);
        cs_connection *connection = find_fallen_locked(pool, &hosts);
        moved = connection && connection->backend.earliest < found_at;
        if (moved)
            cs_pool_condemn(pool->logic, &connection->slot, CISTERN_CLOSE_WRONG_ROLE, cs_now());
        cs_unlock(pool);
    }
}

/* One name may lead to several servers, so a pool with room asks even the hosts that it is on, but seldom. */
static bool asks_all_locked(seeker *seeker) {
    cistern_pool *pool = seeker->pool;
    return ++seeker->looks % LOOKS_PER_FULL_LOOK == 0 && !cs_pool_is_budgeted(pool->logic) &&
           (int64_t)cs_slot_count_locked(pool) < pool->settings->limit && cs_list_empty(&pool->listeners);
}

static void seek(cs_job *job) {
    seeker *self = CS_CONTAINER(job, seeker, job);
    cistern_pool *pool = self->pool;
    for (;;) {
        uint32_t hosts;
        bool going = rest(self, LOOK_INTERVAL);
        cs_lock(pool);
        if (!going || !pool->target->prefer_standby || !find_fallen_locked(pool, &hosts))
            break;
        cs_target *target = cs_target_ref(pool->target);
        cs_patience patience = {cs_patience_locked(pool).deadline, self->stop};
        hosts = asks_all_locked(self) ? 0 : hosts;
        cs_unlock(pool);
        if (cs_standby_answers(target, hosts, patience))
            move_back(self, cs_now());
        cs_target_unref(target);
    }
    pool->seeking_standby = 0;
    pool->pins--;
    cs_unlock(pool);
    close(self->stop);
    free(self);
}

/* If it cannot start, the next connection that falls back tries again. */
void cs_seek_standby(cistern_pool *pool) {
    cs_lock(pool);
    bool needed = pool->helpers && !pool->closing && pool->seeking_standby != cs_fork_epoch();
    int stop = needed ? fcntl(pool->stop, F_DUPFD_CLOEXEC, 0) : -1;
    seeker *self = stop >= 0 ? malloc(sizeof *self) : NULL;
    cistern_workers *helpers = self ? cistern_workers_ref(pool->helpers) : NULL;
    if (self) {
        *self = (seeker){.pool = pool, .stop = stop};
        pool->seeking_standby = cs_fork_epoch();
        pool->pins++;
    }
    cs_unlock(pool);
    bool posted = self && cs_workers_post(helpers, &self->job, seek, NULL);
    cistern_workers_unref(helpers);
    if (!posted && stop >= 0)
        close(stop);
    if (posted || !self)
        return;
    free(self);
    cs_lock(pool);
    pool->seeking_standby = 0;
    pool->pins--;
    cs_unlock(pool);
}
