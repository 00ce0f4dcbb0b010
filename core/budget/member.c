#include "budget/member.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/random.h>
#include <unistd.h>

#include "base/error.h"
#include "base/process.h"
#include "base/text.h"
#include "base/thread.h"
#include "budget/renewal.h"
#include "engine/closing.h"
#include "engine/connection.h"
#include "engine/credentials.h"
#include "engine/dispatch.h"
#include "engine/outbox.h"

#define EXIT_PATIENCE CS_SECOND
#define UNLIST_PATIENCE (2 * CS_SECOND)

/* Taken before a pool's lock. */
static pthread_mutex_t members_lock;
static pthread_cond_t member_left;
static cs_link members;
static atomic_bool exiting;

static void leave_at_exit(void) {
    cs_time deadline = cs_now() + EXIT_PATIENCE;
    exiting = true;
    pthread_mutex_lock(&members_lock);
    CS_EACH(link, &members) {
        cs_member *member = CS_CONTAINER(link, cs_member, link);
        cs_lock(member->pool);
        cs_pool_hasten(member->pool->logic, cs_now());
        pthread_cond_signal(&member->wake);
        cs_unlock_and_dispatch(member->pool);
    }
    while (!cs_list_empty(&members) && cs_cond_wait_until(&member_left, &members_lock, deadline))
        continue;
    pthread_mutex_unlock(&members_lock);
}

/* Called after a connect, so that the handler runs before those that shut libraries down. */
static void register_exit_handler(void) {
    (void)atexit(leave_at_exit); /* without it, a claim just runs out */
}

static void forget_members(void) {
    pthread_mutex_init(&members_lock, NULL);
    cs_cond_init(&member_left);
    cs_list_init(&members);
}

__attribute__((constructor)) static void register_fork_handlers(void) {
    forget_members();
    static cs_fork_handler handler = {.in_child = forget_members};
    cs_on_fork(CS_FORK_MEMBERS, &handler);
}

static bool is_idle_locked(const cistern_pool *pool) {
    return cs_pool_waiting(pool->logic) + cs_pool_count(pool->logic, CS_SLOT_BUSY) == 0;
}

static bool is_over_locked(const cs_member *member) {
    const cistern_pool *pool = member->pool;
    return exiting || pool->close.forced || (pool->closing && is_idle_locked(pool)) ||
           !cs_member_is_configured_locked(member);
}

static bool has_outdated_locked(cistern_pool *pool, cs_slot_state state) {
    CS_EACH(link, cs_pool_slots(pool->logic, state))
        if (cs_connection_at(link)->slot.outdated)
            return true;
    return false;
}

/* Leases stay on a server that the pool has moved from, and its members must not take them for a frozen
 * member's. No connection of the pool may be free to say so. */
static void follow_target(cs_member *member) {
    cistern_pool *pool = member->pool;
    cs_lock(pool);
    bool has_moved = member->target != pool->targets.current;
    bool has_leases = has_moved && member->listed && has_outdated_locked(pool, CS_SLOT_BUSY);
    if (has_leases)
        cs_open_stop_locked(pool);
    cs_patience patience = {cs_now() + UNLIST_PATIENCE, pool->threads.stop};
    cs_login *login = NULL;
    bool may_log_in = has_leases && cs_take_login_locked(pool, &login);
    cs_unlock_and_dispatch(pool);
    bool unlisted = may_log_in && cs_ledger_unlist(member->target, login, member->claim.member.id, patience);
    cs_login_unref(login);
    if (!has_moved || (has_leases && !unlisted))
        return;
    cs_lock(pool);
    if (!has_outdated_locked(pool, CS_SLOT_IDLE)) {
        cs_target_unref(member->target);
        member->target = cs_target_ref(pool->targets.current);
    }
    cs_unlock(pool);
}

/* Sleeps until a renewal is due. False once it is time to leave. */
static bool await_renewal(cs_member *member) {
    cistern_pool *pool = member->pool;
    bool is_due = false;
    cs_lock(pool);
    while (!is_due && !is_over_locked(member)) {
        cs_time now = cs_now();
        cs_member_observe_locked(member, now);
        is_due = cs_member_is_due_locked(member, now);
        bool hurries = pool->closing || cs_member_hurries(member, now);
        if (!is_due)
            cs_cond_wait_until(&member->wake, &pool->lock,
                               now + (hurries ? CS_MEMBER_QUICK_POLL : CS_MEMBER_POLL));
    }
    cs_unlock(pool);
    return is_due;
}

static void follow_removal_locked(cistern_pool *pool) {
    if (!pool->settings->budget_name && cs_pool_is_budgeted(pool->logic))
        cs_pool_set_fleet(pool->logic, NULL, "the budget was removed", cs_now());
}

/* The others would take a leaver for a frozen member, so one whose sessions go on insists until it is heard.
 */
static void leave(cs_member *member) {
    cistern_pool *pool = member->pool;
    while (member->listed) {
        cs_lock(pool);
        follow_removal_locked(pool);
        bool is_forced = pool->close.forced, is_last_try = exiting || (pool->closing && is_idle_locked(pool));
        cs_unlock_and_dispatch(pool);
        if (is_forced)
            return;
        follow_target(member);
        if (is_last_try && member->failed)
            return;
        cs_member_renew(member, true);
        cs_lock(pool);
        if (member->failed && !is_last_try)
            cs_cond_wait_until(&member->wake, &pool->lock,
                               member->tried_at + (*member->fleet.problem ? CS_SECOND : 2 * CS_MEMBER_POLL));
        cs_unlock(pool);
    }
}

static void *run(void *argument) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    cs_member *member = argument;
    cistern_pool *pool = member->pool;
    pthread_mutex_lock(&members_lock);
    cs_list_push_back(&members, &member->link);
    pthread_mutex_unlock(&members_lock);

    while (await_renewal(member)) {
        follow_target(member);
        cs_member_renew(member, false);
        if (member->joined)
            pthread_once(&once, register_exit_handler);
    }
    if (!exiting)
        cs_member_set_params(member, NULL);
    leave(member);

    pthread_mutex_lock(&members_lock);
    cs_list_remove(&member->link);
    pthread_cond_broadcast(&member_left);
    pthread_mutex_unlock(&members_lock);
    cs_lock(pool);
    cs_list_remove(&member->addon.link);
    cs_update_linger_locked(pool);
    follow_removal_locked(pool);
    cs_wake_manager_locked(pool, 0); /* its name may have changed */
    cs_unlock_and_dispatch(pool);
    cistern_pool_unpin(pool);
    pthread_cond_destroy(&member->wake);
    cs_target_unref(member->target);
    free(member);
    return NULL;
}

/* Older members get lower ids, so a newcomer does not upset who has the odd connections. */
static bool make_id(int64_t *id, cistern_error **error) {
    uint32_t noise;
    if (getrandom(&noise, sizeof noise, 0) != sizeof noise)
        return cs_fail_system(error, "choose an id", errno);
    *id = (int64_t)((uint64_t)time(NULL) << 28 | noise >> 4);
    return true;
}

static void wake_locked(cs_addon *addon) {
    pthread_cond_signal(&CS_CONTAINER(addon, cs_member, addon)->wake);
}

static const cs_addon_hooks hooks = {.needs_connection = true, .close_locked = wake_locked};

static bool join_locked(cistern_pool *pool, cistern_error **error) {
    cs_member *member = malloc(sizeof *member);
    if (!member)
        return cs_fail_memory(error);
    *member = (cs_member){.addon.hooks = &hooks, .pool = pool, .reached_at = cs_now(), .tried_at = -CS_NEVER};
    member->claim = (cs_renewal){.budget = member->budget, .host = member->host, .pool = pool->name};
    cs_text_copy(member->budget, sizeof member->budget, pool->settings->budget_name);
    gethostname(member->host, sizeof member->host - 1);
    cs_cond_init(&member->wake);
    if (!make_id(&member->claim.member.id, error) || !cs_thread_start("cistern-budget", run, member, error)) {
        pthread_cond_destroy(&member->wake);
        free(member);
        return false;
    }
    member->target = cs_target_ref(pool->targets.current);
    cistern_pool_pin(pool);
    cs_list_push_back(&pool->addons, &member->addon.link);
    cs_update_linger_locked(pool);
    /* A pool that is already at work keeps its size until it has an answer. */
    cistern_stats stats;
    cs_pool_stats(pool->logic, &stats, cs_now());
    cs_member_observe_locked(member, cs_now());
    if (stats.total == 0 || cs_pool_is_budgeted(pool->logic))
        cs_member_set_share_locked(member, stats.fleet_share, "the pool is joining it");
    return true;
}

cs_time cs_follow_budget_locked(cistern_pool *pool) {
    bool is_wanted = pool->settings->budget_name && !pool->closing && !exiting;
    CS_EACH(link, &pool->addons) {
        if (cs_addon_at(link)->hooks != &hooks)
            continue;
        if (!is_wanted)
            wake_locked(cs_addon_at(link));
        return CS_NEVER;
    }
    cistern_error *error = NULL;
    if (!is_wanted || join_locked(pool, &error))
        return CS_NEVER;
    cs_fleet none = {0};
    cs_text_copy(none.problem, sizeof none.problem, cistern_error_message(error));
    cistern_error_free(error);
    cs_pool_set_fleet(pool->logic, &none, none.problem, cs_now());
    return cs_now() + CS_SECOND;
}
