/* A pool's membership of a budget: a thread that renews its claim, and holds the pool to its share.
 *
 * It borrows the pool's own connections, so coordination costs the total nothing. The pool never holds more
 * than the ledger has granted: a share is lowered here before the ledger hears of it, and raised after.
 */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#include "base/error.h"
#include "base/process.h"
#include "base/text.h"
#include "base/thread.h"
#include "budget/ledger.h"
#include "engine/engine.h"

#define POLL (100 * CS_MILLISECOND)
#define DRAIN_POLL (5 * CS_MILLISECOND)
#define ACQUIRE_TIMEOUT 1.0
/* With no renewal for this long the share is 0, which leaves time to close before the claim ends. */
#define PATIENCE (CS_BUDGET_CLAIM_TIME - 3 * CS_SECOND)
/* The server keeps a claim whose backends were in use within 5 s. This leaves a margin. */
#define RECENT_USE (3 * CS_SECOND)
/* A leaver's last connection closes just after its last statement. */
#define LEAVING_TIME (100 * CS_MILLISECOND)
#define EXIT_PATIENCE (300 * CS_MILLISECOND)
enum {
    PEAKS = 6
};
#define PEAK_TIME (CS_BUDGET_MEMORY / PEAKS)

struct cs_member {
    cistern_pool *pool;
    cs_link link;        /* members_lock */
    pthread_cond_t wake; /* with the pool's lock */

    /* The rest is its thread's. */
    char budget[CISTERN_NAME_SIZE], host[CISTERN_NAME_SIZE];
    int64_t peaks[PEAKS], peak_index;
    cs_renewal wish;   /* as things are */
    cs_renewal posted; /* as the ledger last heard */
    char *backends;    /* those that it was told of */
    uint64_t opened;   /* the pool's count at that time */
    cs_standing standing;
    cs_orders obeyed;
    cs_fleet fleet; /* as the pool has it */
    bool joined, failed, reclaimed;
    cs_time renewed_at, tried_at;
};

/* Taken before a pool's lock. */
static pthread_mutex_t members_lock;
static pthread_cond_t member_left;
static cs_link members;
static atomic_bool exiting;

/* ---- The share ---- */

static void set_share_locked(cs_member *member, int64_t share, const char *cause) {
    cs_fleet *fleet = &member->fleet;
    fleet->share = share;
    fleet->members = member->standing.members;
    fleet->total = member->standing.total;
    fleet->spare = cs_budget_keeps_spare(&member->wish.member, share);
    fleet->until = member->renewed_at + PATIENCE;
    char reason[CISTERN_TEXT_SIZE];
    if (cause)
        (void)snprintf(reason, sizeof reason, "budget \"%s\": %s", member->budget, cause);
    else
        (void)snprintf(reason, sizeof reason,
                       "budget \"%s\": a share of %lld out of %lld, among %lld members", member->budget,
                       (long long)share, (long long)fleet->total, (long long)fleet->members);
    cs_pool_set_fleet(member->pool->logic, fleet, reason, cs_now());
}

static int64_t recent_peak(cs_member *member, int64_t latest, cs_time now) {
    int64_t index = now / PEAK_TIME, peak = 0;
    for (int i = 0; i < PEAKS && member->peak_index + i < index; i++)
        member->peaks[(index - i) % PEAKS] = 0;
    member->peak_index = index;
    if (latest > member->peaks[index % PEAKS])
        member->peaks[index % PEAKS] = latest;
    for (int i = 0; i < PEAKS; i++)
        peak = member->peaks[i] > peak ? member->peaks[i] : peak;
    return peak;
}

static bool is_configured_locked(const cs_member *member) {
    const char *budget = member->pool->settings->budget_name;
    return budget && strcmp(budget, member->budget) == 0;
}

static void observe_locked(cs_member *member, cs_time now) {
    cs_appetite appetite = cs_pool_appetite(member->pool->logic);
    cs_renewal *wish = &member->wish;
    wish->member = (cs_budget_member){wish->member.id, recent_peak(member, appetite.demand, now),
                                      appetite.min, appetite.max};
    wish->held = appetite.held;
    if (is_configured_locked(member)) { /* or the total is another budget's */
        wish->total = appetite.total;
        wish->total_rank = appetite.total_rank;
    }
    wish->last_order = member->obeyed.last;
    wish->target = member->joined ? cs_budget_share(&member->standing.plan, &wish->member) : 0;
}

static bool is_listed(const cs_member *member, int pid) {
    for (const char *at = member->backends; at && *at; at += 1 + strcspn(at + 1, ","))
        if (strtol(at + 1, NULL, 10) == pid)
            return true;
    return false;
}

static char *list_backends_locked(cistern_pool *pool) {
    size_t size = 12 * cs_slot_count_locked(pool) + 3, used = 0;
    char *text = malloc(size);
    if (!text)
        return NULL;
    for (cs_slot_state state = CS_SLOT_IDLE; state < CS_SLOT_STATES; state++)
        CS_EACH(link, cs_pool_slots(pool->logic, state))
            used += (size_t)snprintf(text + used, size - used, ",%d", cs_connection_at(link)->backend.pid);
    (void)snprintf(text + used, size - used, used ? "}" : "{}");
    text[0] = '{';
    return text;
}

/* Each busy connection closes when it is released. The server keeps a claim whose backends it sees at work.
 * If it sees none, they are taken from their holders: first one, to renew on, and then all. */
static void lapse_locked(cs_member *member, cs_time now) {
    set_share_locked(member, 0, "the claim could not be renewed");
    cs_link *busy = cs_pool_slots(member->pool->logic, CS_SLOT_BUSY);
    cs_connection *idlest = NULL;
    cs_time longest = 0;
    CS_EACH(link, busy) {
        cs_connection *connection = cs_connection_at(link);
        cs_time idle_for = cs_holder_locked(connection, now).idle_for;
        bool is_seen = member->standing.direct && is_listed(member, connection->backend.pid);
        if (idle_for < RECENT_USE && (is_seen || !member->joined)) /* a newcomer has no claim to lose */
            return;
        if (!idlest || idle_for > longest) {
            idlest = connection;
            longest = idle_for;
        }
    }
    cs_revocation revocation = {"the pool could not renew its claim on the budget", CISTERN_CANCELLED,
                                member->reclaimed};
    if (member->reclaimed) {
        CS_EACH(link, busy)
            cs_revoke_locked(cs_connection_at(link), revocation, now);
    } else if (idlest) {
        cs_revoke_locked(idlest, revocation, now);
        member->reclaimed = true;
    }
}

/* ---- Renewing ---- */

/* Whether the plan was made for needs that this member has outgrown. */
static bool needs_changed(const cs_member *member) {
    const cs_renewal *wish = &member->wish, *posted = &member->posted;
    bool hungrier = wish->member.demand > posted->member.demand && wish->member.demand >= member->fleet.share;
    return hungrier || wish->member.min != posted->member.min || wish->member.max != posted->member.max ||
           wish->total != posted->total || wish->total_rank != posted->total_rank;
}

static bool has_news_locked(const cs_member *member) {
    const cs_renewal *wish = &member->wish, *posted = &member->posted;
    int64_t share = member->fleet.share;
    bool has_shrunk = posted->held > share && wish->held < posted->held;
    bool has_new_backends = share > 0 && member->pool->counters->opened != member->opened;
    return needs_changed(member) || wish->target > share || wish->last_order != posted->last_order ||
           has_shrunk || has_new_backends;
}

static bool is_due_locked(const cs_member *member, cs_time now) {
    int64_t fleet_size = member->standing.members;
    cs_time interval = cs_budget_interval(fleet_size), since = now - member->tried_at;
    bool connects = member->fleet.share == 0; /* each time that it asks */
    if (member->failed || !member->joined)
        return since >= (*member->fleet.problem ? interval : 2 * POLL);
    /* News goes early, and the less so the larger the fleet. */
    if (has_news_locked(member) &&
        since >= interval * fleet_size / (fleet_size + 100) + POLL * (connects ? 2 : 1))
        return true;
    return since >= (connects ? 2 * interval : interval);
}

static bool apply_override(cistern_pool *pool, const cs_orders *orders) {
    if (orders->override_left == 0)
        return cistern_pool_override(pool, NULL, 0, orders->reason, NULL);
    cistern_options *sizes = cistern_options_new();
    bool ok = sizes && (!*orders->min || cistern_options_set(sizes, "min", orders->min, NULL)) &&
              (!*orders->max || cistern_options_set(sizes, "max", orders->max, NULL)) &&
              cistern_pool_override(pool, sizes, cs_to_seconds(orders->override_left), orders->reason, NULL);
    cistern_options_free(sizes);
    return ok;
}

/* A newcomer has nothing to undo, and may have a pause or an override of its own. */
static void obey(cs_member *member) {
    const cs_orders *orders = &member->standing.orders, *obeyed = &member->obeyed;
    if (orders->pause_order != obeyed->pause_order && (member->joined || orders->paused))
        cistern_pool_pause(member->pool, orders->paused);
    bool overrides =
        orders->override_order != obeyed->override_order && (member->joined || orders->override_left > 0);
    if (!overrides || apply_override(member->pool, orders))
        member->obeyed = *orders;
}

static bool post(cs_member *member, cistern_conn *conn, bool leaving, cistern_error **error) {
    cistern_pool *pool = member->pool;
    cs_time now = cs_now();
    cs_lock(pool);
    observe_locked(member, now);
    cs_renewal renewal = member->wish;
    renewal.target = leaving ? 0 : renewal.target;
    bool stops_anyway = leaving && (pool->closing || !pool->settings->budget_name);
    if (renewal.target < member->fleet.share && !stops_anyway)
        set_share_locked(member, renewal.target, leaving ? "the pool has left it" : NULL);
    /* The others would end the idle backends of a claim that has run out, and these now serve elsewhere. */
    char *backends = is_configured_locked(member) ? list_backends_locked(pool) : strdup("{}");
    member->opened = pool->counters->opened;
    cs_unlock(pool);
    if (!backends)
        return cs_fail_memory(error);

    bool urgent = !member->joined || needs_changed(member) || renewal.target > member->fleet.share;
    cs_time plan_after = cs_budget_interval(member->standing.members) * 9 / 10;
    renewal.plan_after =
        urgent ? cs_earlier(member->standing.members * 5 * CS_MILLISECOND, plan_after) : plan_after;
    renewal.held -= member->fleet.share == 0 && renewal.held == 1; /* the one that it asks with */
    renewal.backends = backends;
    renewal.lasts = leaving ? LEAVING_TIME : CS_BUDGET_CLAIM_TIME;
    cs_standing standing;
    if (!cs_ledger_renew(conn, &renewal, &standing, error)) {
        free(backends);
        return false;
    }
    free(member->backends);
    member->backends = backends;
    member->standing = standing;
    member->posted = renewal;
    member->renewed_at = now;
    member->reclaimed = false;
    member->fleet.problem[0] = '\0';
    return true;
}

/* The first answer may bring a plan that changes what to ask for. A newcomer has none before that. */
static bool negotiate(cs_member *member, cistern_conn *conn, cistern_error **error) {
    bool settled = false;
    for (int round = 0; round < 2 && !settled; round++) {
        if (!post(member, conn, false, error))
            return false;
        obey(member);
        bool newcomer = !member->joined;
        member->joined = true;
        cs_lock(member->pool);
        observe_locked(member, cs_now());
        int64_t granted = member->standing.granted, target = member->wish.target;
        if (!newcomer)
            set_share_locked(member, granted < target ? granted : target, NULL);
        cs_unlock(member->pool);
        settled = !newcomer && target == member->posted.target;
    }
    return true;
}

/* The pool reports failed connects by itself. What is left is a refusal, such as for a missing privilege. */
static void note_problem(cs_member *member, const cistern_error *error) {
    const char *sqlstate = cistern_error_name(error);
    bool passing =
        strncmp(sqlstate, "57", 2) == 0 || strncmp(sqlstate, "40", 2) == 0; /* a restart, a conflict */
    if (cistern_error_code(error) != CISTERN_SERVER || passing)
        return;
    char problem[sizeof member->fleet.problem], whole[2 * sizeof problem];
    (void)snprintf(whole, sizeof whole, "budget \"%s\" cannot be claimed: %.300s", member->budget,
                   cistern_error_message(error));
    cs_text_copy(problem, sizeof problem, whole);
    if (strcmp(problem, member->fleet.problem) == 0)
        return;
    memcpy(member->fleet.problem, problem, sizeof problem);
    cistern_pool_emit(member->pool, CISTERN_EVENT_CONNECT_ERROR, &(cistern_field){"message", problem, 0}, 1);
    cs_lock(member->pool);
    if (cs_pool_is_budgeted(member->pool->logic))
        set_share_locked(member, member->fleet.share, NULL);
    cs_unlock(member->pool);
}

static void renew(cs_member *member, bool leaving) {
    cistern_error *error = NULL;
    cistern_view view = CISTERN_INIT(cistern_view, .acquire_timeout = ACQUIRE_TIMEOUT, .internal = true);
    member->tried_at = cs_now();
    cistern_conn *conn = cistern_acquire(member->pool, &view, &error);
    member->failed =
        !(conn && (leaving ? post(member, conn, true, &error) : negotiate(member, conn, &error)));
    if (conn)
        cistern_release(conn);
    if (member->failed)
        note_problem(member, error);
    cistern_error_free(error);
}

/* ---- The thread ---- */

static void leave_at_exit(void) {
    cs_time deadline = cs_now() + EXIT_PATIENCE;
    exiting = true;
    pthread_mutex_lock(&members_lock);
    CS_EACH(link, &members) {
        cs_member *member = CS_CONTAINER(link, cs_member, link);
        cs_lock(member->pool);
        pthread_cond_signal(&member->wake);
        pthread_mutex_unlock(&member->pool->lock);
    }
    while (!cs_list_empty(&members) && cs_cond_wait_until(&member_left, &members_lock, deadline))
        continue;
    pthread_mutex_unlock(&members_lock);
}

/* Called after a connect, so that the handler runs before those that shut libraries down. */
static void watch_exit(void) {
    (void)atexit(leave_at_exit); /* without it, a claim just runs out */
}

static void forget_members(void) {
    pthread_mutex_init(&members_lock, NULL);
    cs_cond_init(&member_left);
    cs_list_init(&members);
}

__attribute__((constructor)) static void watch_forks(void) {
    forget_members();
    static cs_fork_handler handler = {.in_child = forget_members};
    cs_on_fork(CS_FORK_MEMBERS, &handler);
}

static bool is_over_locked(const cs_member *member) {
    const cistern_pool *pool = member->pool;
    size_t at_work = cs_pool_waiting(pool->logic) + cs_pool_count(pool->logic, CS_SLOT_BUSY);
    return exiting || pool->forced || (pool->closing && at_work == 0) || !is_configured_locked(member);
}

static void serve_locked(cs_member *member) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    cistern_pool *pool = member->pool;
    while (!is_over_locked(member)) {
        cs_time now = cs_now();
        observe_locked(member, now);
        if (!is_due_locked(member, now)) {
            cs_cond_wait_until(&member->wake, &pool->lock, now + (pool->closing ? DRAIN_POLL : POLL));
            continue;
        }
        if (now - member->renewed_at >= PATIENCE)
            lapse_locked(member, now);
        cs_unlock(pool);
        renew(member, false);
        if (member->joined)
            pthread_once(&once, watch_exit);
        cs_lock(pool);
    }
}

static void *run(void *argument) {
    cs_member *member = argument;
    cistern_pool *pool = member->pool;
    pthread_mutex_lock(&members_lock);
    cs_list_push_back(&members, &member->link);
    pthread_mutex_unlock(&members_lock);

    cs_lock(pool);
    serve_locked(member);
    bool says_goodbye = member->joined && !member->failed && !pool->forced;
    cs_unlock(pool);
    if (says_goodbye)
        renew(member, true);

    pthread_mutex_lock(&members_lock);
    cs_list_remove(&member->link);
    pthread_cond_broadcast(&member_left);
    pthread_mutex_unlock(&members_lock);
    cs_lock(pool);
    pool->member = NULL;
    cs_pool_linger(pool->logic, false, cs_now());
    if (!pool->settings->budget_name)
        cs_pool_set_fleet(pool->logic, NULL, "the budget was removed", cs_now());
    else
        cs_wake_manager_locked(pool, 0); /* its name may have changed */
    pool->pins--;
    cs_unlock(pool);
    pthread_cond_destroy(&member->wake);
    free(member->backends);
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

static bool join_locked(cistern_pool *pool, cistern_error **error) {
    cs_member *member = malloc(sizeof *member);
    if (!member)
        return cs_fail_memory(error);
    *member = (cs_member){.pool = pool, .renewed_at = cs_now(), .tried_at = -CS_NEVER};
    member->wish = (cs_renewal){.budget = member->budget, .host = member->host, .pool = pool->name};
    cs_text_copy(member->budget, sizeof member->budget, pool->settings->budget_name);
    gethostname(member->host, sizeof member->host - 1);
    cs_cond_init(&member->wake);
    pthread_t thread;
    if (!make_id(&member->wish.member.id, error) ||
        !cs_thread_start(&thread, "cistern-budget", run, member, error)) {
        pthread_cond_destroy(&member->wake);
        free(member);
        return false;
    }
    pthread_detach(thread);
    pool->member = member;
    pool->pins++;
    cs_pool_linger(pool->logic, true, cs_now());
    /* A pool that is already at work keeps its connections until it has an answer. */
    if (cs_slot_count_locked(pool) == 0)
        set_share_locked(member, 0, "the pool is joining it");
    return true;
}

cs_time cs_follow_budget_locked(cistern_pool *pool) {
    bool is_wanted = pool->settings->budget_name && !pool->closing && !exiting;
    if (pool->member && !is_wanted)
        pthread_cond_signal(&pool->member->wake);
    cistern_error *error = NULL;
    if (pool->member || !is_wanted || join_locked(pool, &error))
        return CS_NEVER;
    cs_fleet none = {0};
    cs_text_copy(none.problem, sizeof none.problem, cistern_error_message(error));
    cistern_error_free(error);
    cs_pool_set_fleet(pool->logic, &none, none.problem, cs_now());
    return cs_now() + CS_SECOND;
}
