#include "engine/standby.h"

#include <fcntl.h>
#include <unistd.h>

#include "base/error.h"
#include "engine/connection.h"
#include "engine/credentials.h"
#include "engine/dispatch.h"
#include "engine/outbox.h"
#include "engine/sessions.h"

#define LOOK_INTERVAL (2 * CS_SECOND)
#define MOVE_INTERVAL (50 * CS_MILLISECOND)

enum {
    LOOKS_PER_FULL_LOOK = 4
};

/* The next connection to move, an idle one if there is any. `hosts` gets the bits of all such. */
static cs_connection *find_fallen_locked(cistern_pool *pool, uint32_t *hosts) {
    static const cs_slot_state states[] = {CS_SLOT_IDLE, CS_SLOT_CHECKING, CS_SLOT_CLEANING, CS_SLOT_BUSY};
    cs_connection *first = NULL;
    *hosts = 0;
    for (size_t i = 0; i < CS_COUNT(states); i++) {
        CS_EACH(link, cs_pool_slots(pool->logic, states[i])) {
            cs_connection *connection = cs_connection_at(link);
            uint32_t fallback = cs_session_fallback(connection->session);
            *hosts |= fallback;
            if (!first && fallback && !connection->slot.condemned)
                first = connection;
        }
    }
    return first;
}

static cs_session *log_in(cistern_pool *pool, cs_target *target, uint32_t skipped, cs_patience patience) {
    cs_login *login;
    cs_lock(pool);
    bool may = cs_take_login_locked(pool, &login);
    cs_unlock_and_dispatch(pool);
    cistern_error *error = NULL;
    cs_session *session =
        may ? cs_session_connect_only(target, login, true, skipped, patience, &error) : NULL;
    if (cs_login_was_refused(error)) {
        cs_lock(pool);
        cs_doubt_login_locked(pool, login);
        cs_unlock_and_dispatch(pool);
    }
    cistern_error_free(error);
    cs_login_unref(login);
    return session;
}

/* Whether a standby takes a session as far as the pool would. A login alone proves too little. */
static bool standby_serves(cistern_pool *pool, cs_target *target, uint32_t skipped) {
    cs_lock(pool);
    cs_time start = cs_now();
    cs_patience patience = {cs_connect_patience_locked(pool).deadline, pool->search_stop};
    cs_unlock(pool);
    cs_patience for_login = {start + (patience.deadline - start) / 2, patience.stop};
    cs_session *session = log_in(pool, target, skipped, for_login);
    if (!session)
        return false;
    cistern_error *failure = NULL;
    bool ok = cs_start_session(pool, session, patience, &failure);
    cs_end_session(pool, session, &(cs_backend){cs_session_backend_pid(session), start, cs_now()});
    if (!ok) {
        cs_error_reword(failure, "the standby cannot be used: %s", cistern_error_message(failure));
        cs_lock(pool);
        cs_report_setback_locked(pool, cistern_error_message(failure));
        cs_unlock(pool);
    }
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
    cs_unlock_and_dispatch(pool);
    return more;
}

/* Until the last one's replacement has its place, the standby may only seem to have room for another. */
static bool await_replacement(cistern_pool *pool) {
    cs_time deadline = cs_now() + LOOK_INTERVAL;
    while (cs_sleep(pool->search_stop, MOVE_INTERVAL)) {
        cs_lock(pool);
        bool replaced = cs_list_empty(cs_pool_slots(pool->logic, CS_SLOT_CLOSING)) &&
                        cs_list_empty(cs_pool_slots(pool->logic, CS_SLOT_CONNECTING));
        cs_unlock(pool);
        if (replaced || cs_now() >= deadline)
            return true;
    }
    return false;
}

/* One name may lead to several servers, so a pool with room asks even the hosts that it is on, but seldom. */
static bool asks_all_locked(cistern_pool *pool, unsigned look) {
    return look % LOOKS_PER_FULL_LOOK == 0 && !cs_pool_is_budgeted(pool->logic) &&
           (int64_t)cs_pool_total(pool->logic) < pool->settings->limit && cs_list_empty(&pool->addons);
}

static void search(cs_chore *chore) {
    cistern_pool *pool = chore->pool;
    for (unsigned look = 1;; look++) {
        uint32_t hosts;
        bool going = cs_sleep(pool->search_stop, LOOK_INTERVAL);
        cs_lock(pool);
        if (!going || !pool->targets.current->prefer_standby || !find_fallen_locked(pool, &hosts))
            break;
        cs_target *target = cs_target_ref(pool->targets.current);
        hosts = asks_all_locked(pool, look) ? 0 : hosts;
        cs_unlock(pool);
        cs_time round = cs_now();
        while (standby_serves(pool, target, hosts) && move_one(pool, round) && await_replacement(pool))
            continue;
        cs_target_unref(target);
    }
    /* Under the lock, so that a fork finds the descriptor either open or forgotten. */
    close(pool->search_stop);
    pool->search_stop = -1;
    cs_unlock(pool);
}

/* If it cannot start, the next connection that falls back tries again. */
void cs_seek_standby_locked(cistern_pool *pool) {
    if (!pool->threads.helpers || pool->closing || pool->search_stop >= 0)
        return;
    cs_open_stop_locked(pool);
    pool->search_stop = fcntl(pool->threads.stop, F_DUPFD_CLOEXEC, 0);
    if (pool->search_stop >= 0)
        cs_add_chore_locked(pool, &pool->standby_search, search);
}
