/* A pool's membership of a budget: a thread that renews its claim, and holds the pool to its share.
 *
 * It borrows the pool's own connections, and has one more opened if callers hold them all. It never takes one
 * from a caller. A share is lowered here before the ledger hears of it, and raised after.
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
#define QUICK_POLL (10 * CS_MILLISECOND)
#define ACQUIRE_TIMEOUT 1.0
/* After this long out of touch with the server, the claim may be gone: nothing opens before it has asked. */
#define PATIENCE (CS_BUDGET_CLAIM_TIME - 3 * CS_SECOND)
/* Twice the default max_hold, after which a living member has a connection to renew on. */
#define FULL_SERVER_PATIENCE (600 * CS_SECOND)
#define LONGEST_WATCH (15 * CS_SECOND)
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
    uint64_t opened;   /* the pool's count at that time */
    cs_standing standing;
    cs_orders obeyed;
    cs_fleet fleet; /* as the pool has it */
    cs_watch watch;
    bool joined, failed;
    bool listed;   /* the ledger may know its backends */
    bool newcomer; /* it may borrow: what held the total when it joined may still do so */
    cs_time joined_at, reached_at, tried_at, looked_at, watch_end;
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
    fleet->until = member->reached_at + PATIENCE;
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
    wish->target += member->newcomer && wish->target == 0;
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

/* ---- Renewing ---- */

static bool is_young(const cs_member *member, cs_time now) {
    return member->joined && now - member->joined_at < CS_BUDGET_MEMORY;
}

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
    cs_time pause = connects ? 2 * POLL : is_young(member, now) ? 2 * QUICK_POLL : POLL;
    if (member->failed || !member->joined)
        return since >= (*member->fleet.problem ? interval : 2 * POLL);
    /* News goes early, and the less so the larger the fleet. */
    if (has_news_locked(member) && since >= interval * fleet_size / (fleet_size + 100) + pause)
        return true;
    return since >= (now < member->watch_end ? CS_SECOND / 2 : connects ? 2 * interval : interval);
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
    cs_lock(pool);
    observe_locked(member, cs_now());
    cs_renewal renewal = member->wish;
    if (leaving)
        renewal.target = 0;
    else if (member->joined && renewal.target < member->fleet.share)
        set_share_locked(member, renewal.target, NULL);
    char *backends = leaving ? strdup("{}") : list_backends_locked(pool);
    member->opened = pool->counters->opened;
    bool is_surplus =
        renewal.held > member->fleet.share && conn->connection && conn->connection->slot.uses == 0;
    cs_unlock(pool);
    if (!backends)
        return cs_fail_memory(error);

    bool urgent = !member->joined || needs_changed(member) || renewal.target > member->fleet.share;
    cs_time plan_after = cs_budget_interval(member->standing.members) * 9 / 10;
    renewal.plan_after =
        urgent ? cs_earlier(member->standing.members * 5 * CS_MILLISECOND, plan_after) : plan_after;
    renewal.held -= is_surplus;                            /* the one that was opened to ask with */
    renewal.held += member->newcomer && renewal.held == 0; /* what is held is claimed, whatever is left */
    renewal.backends = backends;
    renewal.lasts = leaving ? LEAVING_TIME : CS_BUDGET_CLAIM_TIME;
    member->listed = true;
    bool ok = cs_ledger_renew(conn, &renewal, &member->standing, error);
    free(backends);
    if (ok) {
        member->listed = !leaving;
        member->posted = renewal;
        member->fleet.problem[0] = '\0';
    }
    return ok;
}

/* Whoever plans looks for silent members first, and follows any that it finds for a while. The others look
 * now and then, since a planner of an earlier release does not. */
static bool survey(cs_member *member, cistern_conn *conn, cistern_error **error) {
    cs_time now = cs_now();
    bool follows = now < member->watch_end;
    if (member->standing.plans || follows ||
        now - member->looked_at >= member->standing.members * CS_SECOND / 4) {
        member->looked_at = now;
        if (!cs_ledger_watch(conn, member->budget, FULL_SERVER_PATIENCE, &member->watch, error))
            return false;
        if (member->watch.suspects == 0)
            member->watch_end = 0;
        else if (!follows)
            member->watch_end = now + LONGEST_WATCH;
    }
    return !(member->standing.plans || follows) ||
           cs_ledger_plan(conn, member->budget, &member->standing, error);
}

static bool borrow(cs_member *member, cistern_conn *conn, cistern_error **error) {
    const cs_renewal *posted = &member->posted;
    int64_t granted = member->standing.granted;
    bool is_served = (granted >= posted->target || granted >= posted->member.demand) &&
                     cs_budget_share(&member->standing.plan, &posted->member) > 0;
    if (!member->newcomer || is_served)
        return true;
    cs_time now = cs_now();
    int64_t obstacles = 0;
    if (!cs_ledger_borrow(conn, posted, now - member->joined_at, &member->standing, &obstacles, error))
        return false;
    member->newcomer = obstacles > 0 || is_young(member, now);
    return true;
}

/* The first answer may bring a plan that changes what to ask for. Before it, there is none to ask by. */
static bool negotiate(cs_member *member, cistern_conn *conn, cistern_error **error) {
    bool settled = false;
    for (int round = 0; round < 2 && !settled; round++) {
        if (!post(member, conn, false, error))
            return false;
        obey(member);
        bool first = !member->joined;
        if (first) {
            member->joined = member->newcomer = true;
            member->joined_at = cs_now();
        }
        bool ok = survey(member, conn, error) && (first || borrow(member, conn, error));
        cs_lock(member->pool);
        observe_locked(member, cs_now());
        int64_t granted = member->standing.granted, target = member->wish.target;
        if (!first)
            set_share_locked(member, granted < target ? granted : target, NULL);
        cs_unlock(member->pool);
        if (!ok)
            return false;
        settled = !first && target == member->posted.target;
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
}

/* While the ledger does not answer, a member keeps the share that it had. A newcomer has one connection. */
static void carry_on(cs_member *member, const cistern_error *error) {
    bool is_stuck =
        cistern_error_code(error) == CISTERN_QUERY_TIMEOUT && (!member->joined || member->newcomer);
    cs_lock(member->pool);
    if (cs_pool_is_budgeted(member->pool->logic))
        set_share_locked(member, member->fleet.share ? member->fleet.share : is_stuck, NULL);
    cs_unlock(member->pool);
}

static void renew(cs_member *member, bool leaving) {
    cistern_error *error = NULL;
    cistern_view view = CISTERN_INIT(cistern_view, .acquire_timeout = ACQUIRE_TIMEOUT, .internal = true);
    member->tried_at = cs_now();
    cistern_conn *conn = cistern_acquire(member->pool, &view, &error);
    member->failed = true;
    if (conn) {
        member->reached_at = cs_now();
        member->failed = !(leaving ? post(member, conn, true, &error) : negotiate(member, conn, &error));
        if (member->failed) {
            note_problem(member, error);
            carry_on(member, error);
        }
        cistern_release(conn);
    }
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

static bool is_idle_locked(const cistern_pool *pool) {
    return cs_pool_waiting(pool->logic) + cs_pool_count(pool->logic, CS_SLOT_BUSY) == 0;
}

static bool is_over_locked(const cs_member *member) {
    const cistern_pool *pool = member->pool;
    return exiting || pool->forced || (pool->closing && is_idle_locked(pool)) ||
           !is_configured_locked(member);
}

static void serve_locked(cs_member *member) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    cistern_pool *pool = member->pool;
    while (!is_over_locked(member)) {
        cs_time now = cs_now();
        observe_locked(member, now);
        if (!is_due_locked(member, now)) {
            bool hurries = pool->closing || is_young(member, now);
            cs_cond_wait_until(&member->wake, &pool->lock, now + (hurries ? QUICK_POLL : POLL));
            continue;
        }
        cs_unlock(pool);
        renew(member, false);
        if (member->joined)
            pthread_once(&once, watch_exit);
        cs_lock(pool);
    }
}

static void follow_removal_locked(cistern_pool *pool) {
    if (!pool->settings->budget_name && cs_pool_is_budgeted(pool->logic))
        cs_pool_set_fleet(pool->logic, NULL, "the budget was removed", cs_now());
}

/* The others would take a leaver for a frozen member, so one whose sessions go on insists until it is heard.
 */
static void leave_locked(cs_member *member) {
    cistern_pool *pool = member->pool;
    while (member->listed && !pool->forced) {
        follow_removal_locked(pool);
        bool is_ending = exiting || (pool->closing && is_idle_locked(pool));
        if (is_ending && member->failed)
            return;
        cs_unlock(pool);
        renew(member, true);
        cs_lock(pool);
        if (*member->fleet.problem)
            return;
        if (member->failed && !is_ending)
            cs_cond_wait_until(&member->wake, &pool->lock, member->tried_at + 2 * POLL);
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
    leave_locked(member);
    cs_unlock(pool);

    pthread_mutex_lock(&members_lock);
    cs_list_remove(&member->link);
    pthread_cond_broadcast(&member_left);
    pthread_mutex_unlock(&members_lock);
    cs_lock(pool);
    pool->member = NULL;
    cs_pool_linger(pool->logic, false, cs_now());
    follow_removal_locked(pool);
    cs_wake_manager_locked(pool, 0); /* its name may have changed */
    pool->pins--;
    cs_unlock(pool);
    pthread_cond_destroy(&member->wake);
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
    *member = (cs_member){.pool = pool, .reached_at = cs_now(), .tried_at = -CS_NEVER};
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
    /* A pool that is already at work keeps its size until it has an answer. */
    cistern_stats stats;
    cs_pool_stats(pool->logic, &stats, cs_now());
    observe_locked(member, cs_now());
    if (stats.total == 0 || cs_pool_is_budgeted(pool->logic))
        set_share_locked(member, stats.fleet_share, "the pool is joining it");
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
