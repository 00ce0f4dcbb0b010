/* Renewing a member's claim, on its own thread.
 *
 * It borrows the pool's own connections, and has one more opened if callers hold them all. It never takes one
 * from a caller. A share is lowered here before the ledger hears of it, and raised after.
 */
#include "budget/renewal.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/text.h"
#include "engine/attachments.h"
#include "engine/dispatch.h"
#include "engine/lease.h"

#define ACQUIRE_TIMEOUT 1.0
/* After this long out of touch with the server, the claim may be gone: nothing opens before it has asked. */
#define PATIENCE (CS_BUDGET_CLAIM_TIME - 3 * CS_SECOND)
/* Twice the default max_hold, after which a living member has a connection to renew on. */
#define FULL_SERVER_PATIENCE (600 * CS_SECOND)
#define PARAMS_RETRY (3 * CS_SECOND)
#define LONGEST_FOLLOWING (15 * CS_SECOND)
/* A leaver's last connection closes just after its last statement. */
#define LEAVING_TIME (100 * CS_MILLISECOND)

static const volatile uintptr_t *draining_flag;

void cistern_set_draining_flag(const volatile uintptr_t *flag) {
    draining_flag = flag;
}

/* ---- The share ---- */

/* Even if that passes the total. */
static bool keeps_one(const cs_member *member) {
    return member->newcomer || member->crowded;
}

void cs_member_set_share_locked(cs_member *member, int64_t share, const char *cause) {
    cs_fleet *fleet = &member->fleet;
    fleet->share = share;
    fleet->members = member->standing.members;
    fleet->total = member->standing.total;
    fleet->spare = cs_budget_keeps_spare(&member->claim.member, share);
    fleet->until = member->reached_at + PATIENCE;
    fleet->joining_until = member->joined_at + CS_BUDGET_MEMORY;
    char reason[CISTERN_TEXT_SIZE];
    if (cause)
        (void)snprintf(reason, sizeof reason, "budget \"%s\": %s", member->budget, cause);
    else
        (void)snprintf(reason, sizeof reason,
                       "budget \"%s\": a share of %lld out of %lld, among %lld member%s", member->budget,
                       (long long)share, (long long)fleet->total, (long long)fleet->members,
                       fleet->members == 1 ? "" : "s");
    cs_pool_set_fleet(member->pool->logic, fleet, reason, cs_now());
}

bool cs_member_is_configured_locked(const cs_member *member) {
    const char *budget = member->pool->settings->budget_name;
    return budget && strcmp(budget, member->budget) == 0;
}

void cs_member_observe_locked(cs_member *member, cs_time now) {
    cs_needs needs = cs_pool_needs(member->pool->logic);
    cs_renewal *claim = &member->claim;
    if (!claim->drains && draining_flag && *draining_flag) {
        claim->drains = true;
        member->drained_at = now;
    }
    bool was_deserted = cs_demand_has_stopped(&member->demand, now) &&
                        now - member->fleet_grew_at < CS_BUDGET_MEMORY &&
                        member->demand.arrivals == member->pool->counters->arrivals;
    member->replaced = was_deserted || (claim->drains && now - member->drained_at < CS_BUDGET_MEMORY);
    if (member->replaced)
        cs_demand_forget(&member->demand);
    int64_t demand = cs_demand_note(&member->demand, needs.demand, member->pool->counters->arrivals, now);
    claim->member = (cs_budget_member){claim->member.id, demand, claim->drains ? 0 : needs.min, needs.max};
    claim->held = needs.held;
    if (cs_member_is_configured_locked(member)) { /* or the total is another budget's */
        claim->total = needs.total;
        claim->total_rank = needs.total_rank;
    }
    claim->last_order = member->obeyed.last;
    claim->target = member->joined ? cs_budget_share(&member->standing.plan, &claim->member) : 0;
    claim->target += keeps_one(member) && claim->target == 0;
}

static char *list_backends_locked(cistern_pool *pool) {
    size_t size = 12 * cs_pool_total(pool->logic) + 3, used = 0;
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

bool cs_member_hurries(const cs_member *member, cs_time now) {
    return is_young(member, now) || member->replaced;
}

/* Whether the plan was made for needs that this member has outgrown. */
static bool needs_changed(const cs_member *member) {
    const cs_renewal *claim = &member->claim, *posted = &member->posted;
    bool hungrier =
        claim->member.demand > posted->member.demand && claim->member.demand >= member->fleet.share;
    bool gives_way = member->replaced && claim->member.demand < posted->member.demand;
    return hungrier || gives_way || claim->drains != posted->drains ||
           claim->member.min != posted->member.min || claim->member.max != posted->member.max ||
           claim->total != posted->total || claim->total_rank != posted->total_rank;
}

/* A young member that is short keeps asking, since the others are about to give way. */
static bool is_urgent(const cs_member *member, cs_time now) {
    return !member->joined || needs_changed(member) ||
           (is_young(member, now) && member->claim.member.demand > member->fleet.share);
}

static bool has_news_locked(const cs_member *member, cs_time now) {
    const cs_renewal *claim = &member->claim, *posted = &member->posted;
    int64_t share = member->fleet.share;
    bool has_shrunk = posted->held > share && claim->held < posted->held;
    bool has_new_backends = share > 0 && member->pool->counters->opened != member->opened;
    bool may_be_replaced = cs_demand_has_stopped(&member->demand, now) &&
                           !cs_demand_has_stopped(&member->demand, member->tried_at);
    return is_urgent(member, now) || claim->target > share || claim->last_order != posted->last_order ||
           has_shrunk || has_new_backends || may_be_replaced;
}

bool cs_member_is_due_locked(const cs_member *member, cs_time now) {
    int64_t fleet_size = member->standing.members;
    cs_time interval = cs_budget_interval(fleet_size), since = now - member->tried_at;
    bool connects = member->fleet.share == 0; /* each time that it asks */
    cs_time pause = connects                         ? 2 * CS_MEMBER_POLL
                    : cs_member_hurries(member, now) ? 2 * CS_MEMBER_QUICK_POLL
                                                     : CS_MEMBER_POLL;
    if (member->failed || !member->joined)
        return since >= (*member->fleet.problem ? interval : 2 * CS_MEMBER_POLL);
    /* News goes early, and the less so the larger the fleet. */
    if (has_news_locked(member, now) && since >= interval * fleet_size / (fleet_size + 100) + pause)
        return true;
    return since >= (now < member->follows_until ? CS_SECOND / 2 : connects ? 2 * interval : interval);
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

static bool is_refusal(const cistern_error *error) {
    /* a conflict, a lack of resources, a lock, a restart or a timeout */
    static const char *const passing[] = {"40", "53", "55P03", "57"};
    for (size_t i = 0; i < CS_COUNT(passing); i++)
        if (strncmp(cistern_error_name(error), passing[i], strlen(passing[i])) == 0)
            return false;
    return cistern_error_code(error) == CISTERN_SERVER;
}

static bool post(cs_member *member, cistern_conn *conn, bool leaving, cistern_error **error) {
    cistern_pool *pool = member->pool;
    cs_lock(pool);
    cs_member_observe_locked(member, cs_now());
    cs_renewal renewal = member->claim;
    if (leaving)
        renewal.target = 0;
    else if (member->joined && renewal.target < member->fleet.share)
        cs_member_set_share_locked(member, renewal.target, NULL);
    const cs_slot *slot = conn->connection ? &conn->connection->slot : NULL;
    bool has_moved = slot && slot->outdated && member->target != pool->targets.current;
    char *backends = leaving || has_moved ? strdup("{}") : list_backends_locked(pool);
    member->opened = pool->counters->opened;
    bool is_surplus = renewal.held > member->fleet.share && slot && slot->uses == 0;
    cs_unlock_and_dispatch(pool);
    if (!backends)
        return cs_fail_memory(error);

    bool urgent = is_urgent(member, cs_now()) || renewal.target > member->fleet.share;
    cs_time plan_after = cs_budget_interval(member->standing.members) * 9 / 10;
    renewal.plan_after =
        urgent ? cs_earlier(member->standing.members * 5 * CS_MILLISECOND, plan_after) : plan_after;
    renewal.held -= is_surplus;                             /* the one that was opened to ask with */
    renewal.held += keeps_one(member) && renewal.held == 0; /* what is held is claimed, whatever is left */
    renewal.backends = backends;
    renewal.lasts = leaving ? LEAVING_TIME : CS_BUDGET_CLAIM_TIME;
    bool ok = cs_ledger_renew(conn, &renewal, &member->standing, error);
    free(backends);
    if (ok) {
        member->listed = !leaving;
        member->posted = renewal;
        member->fleet.problem[0] = '\0';
    } else if (!is_refusal(*error)) {
        member->listed = true; /* it may have been carried out */
    }
    return ok;
}

/* Whoever plans looks for silent members first, and follows any that it finds for a while. The others look
 * now and then, since a planner of an earlier release does not. */
static bool plan(cs_member *member, cistern_conn *conn, cistern_error **error) {
    cs_time now = cs_now();
    bool follows = now < member->follows_until;
    if (member->standing.plans || follows ||
        now - member->looked_at >= member->standing.members * CS_SECOND / 4) {
        member->looked_at = now;
        int64_t silent;
        if (!cs_ledger_check_silent(conn, member->budget, FULL_SERVER_PATIENCE, &silent, error))
            return false;
        if (silent == 0)
            member->follows_until = 0;
        else if (!follows)
            member->follows_until = now + LONGEST_FOLLOWING;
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

static bool check_crowding(cs_member *member, cistern_conn *conn, cistern_error **error) {
    const cs_renewal *posted = &member->posted;
    const cs_standing *standing = &member->standing;
    if (posted->member.demand > 0 &&
        (standing->granted == 0 || cs_budget_share(&standing->plan, &posted->member) == 0))
        return cs_ledger_is_crowded(conn, posted, standing->total, &member->crowded, error);
    member->crowded = false;
    return true;
}

/* The first answer may bring a plan that changes what to ask for. Before it, there is none to ask by. */
static bool negotiate(cs_member *member, cistern_conn *conn, cistern_error **error) {
    bool agreed = false;
    for (int round = 0; round < 2 && !agreed; round++) {
        int64_t fleet_size = member->standing.members;
        if (!post(member, conn, false, error))
            return false;
        obey(member);
        bool first = !member->joined;
        if (first) {
            member->joined = member->newcomer = true;
            member->joined_at = cs_now();
        }
        bool ok = plan(member, conn, error) &&
                  (first || (check_crowding(member, conn, error) && borrow(member, conn, error)));
        if (!first && member->standing.members > fleet_size)
            member->fleet_grew_at = cs_now();
        cs_lock(member->pool);
        cs_member_observe_locked(member, cs_now());
        int64_t granted = member->standing.granted, target = member->claim.target;
        granted += member->crowded && granted == 0;
        if (!first)
            cs_member_set_share_locked(member, granted < target ? granted : target, NULL);
        cs_unlock_and_dispatch(member->pool);
        if (!ok)
            return false;
        agreed = !first && target == member->posted.target;
    }
    return true;
}

void cs_member_set_params(cs_member *member, char *json) {
    pthread_mutex_lock(&member->pool->control);
    cs_set_fleet_params(member->pool, json);
    pthread_mutex_unlock(&member->pool->control);
}

/* False as well if the policy cannot use one of them. It says why, and takes the others. */
static bool take_params(cs_member *member, cistern_conn *conn, cistern_error **error) {
    char *json;
    int64_t order;
    if (!cs_ledger_read_params(conn, &member->claim, &json, &order, error))
        return false;
    pthread_mutex_lock(&member->pool->control);
    cs_set_fleet_params(member->pool, json);
    bool accepts = cs_accepts_fleet_params(member->pool);
    pthread_mutex_unlock(&member->pool->control);
    return accepts && (order == 0 || cs_ledger_confirm_params(conn, &member->claim, order, error));
}

/* A member that cannot read them keeps those that it has, and its share. */
static void follow_params(cs_member *member, cistern_conn *conn) {
    bool is_news = member->params.order != member->standing.orders.last;
    if (!is_news && (member->params.are_taken || cs_now() < member->params.retry_at))
        return;
    bool is_first_try = is_news || member->params.retry_at == 0;
    cistern_error *error = NULL;
    member->params.are_taken = take_params(member, conn, &error);
    member->params.order = member->standing.orders.last;
    member->params.retry_at = cs_now() + PARAMS_RETRY;
    if (error && is_first_try && is_refusal(error)) {
        char problem[2 * CISTERN_TEXT_SIZE];
        (void)snprintf(problem, sizeof problem,
                       "the policy parameters of budget \"%s\" cannot be read: %.300s", member->budget,
                       cistern_error_message(error));
        cistern_pool_emit(member->pool, CISTERN_EVENT_POLICY_ERROR, &(cistern_field){"message", problem, 0},
                          1);
    }
    cistern_error_free(error);
}

/* The pool reports failed connects by itself. What is left is a refusal, such as for a missing privilege. */
static void note_problem(cs_member *member, const cistern_error *error) {
    if (!is_refusal(error))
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
    bool is_slow = cistern_error_code(error) == CISTERN_QUERY_TIMEOUT ||
                   (cistern_error_code(error) == CISTERN_SERVER && !is_refusal(error));
    bool is_stuck = is_slow && (!member->joined || member->newcomer);
    cs_lock(member->pool);
    if (cs_pool_is_budgeted(member->pool->logic))
        cs_member_set_share_locked(member, member->fleet.share ? member->fleet.share : is_stuck, NULL);
    cs_unlock_and_dispatch(member->pool);
}

void cs_member_renew(cs_member *member, bool leaving) {
    cistern_error *error = NULL;
    cistern_view view = CISTERN_INIT(cistern_view, .acquire_timeout = ACQUIRE_TIMEOUT, .internal = true);
    member->tried_at = cs_now();
    cistern_conn *conn = cistern_acquire(member->pool, &view, &error);
    member->failed = true;
    if (conn) {
        /* A process that was frozen just now has a connection that says nothing of its claim. */
        member->reached_at = cs_earlier(cs_now(), member->tried_at + cs_from_seconds(ACQUIRE_TIMEOUT));
        member->failed = !(leaving ? post(member, conn, true, &error) : negotiate(member, conn, &error));
        if (member->failed) {
            note_problem(member, error);
            carry_on(member, error);
        } else if (!leaving) {
            follow_params(member, conn);
        }
        cistern_release(conn);
    }
    cistern_error_free(error);
}
