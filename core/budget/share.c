#include "budget/share.h"

#include <sys/param.h>

enum {
    AFFORDS_SPARE = 8,        /* a share this large keeps a spare even while its callers wait */
    RENEWALS_A_SECOND = 1000, /* for the whole fleet, until the interval is at its longest */
};
#define LONGEST_INTERVAL (2500 * CS_MILLISECOND)

/* What the member would hold with every tier up to this one met. */
static int64_t need(const cs_budget_member *member, int64_t tier) {
    if (tier < CS_TIER_CALLED)
        return 0;
    if (tier == CS_TIER_CALLED)
        return member->demand > 0;
    if (tier >= CS_TIER_MAX)
        return member->max + 1;
    int64_t wanted = tier == CS_TIER_PRESENT ? 1 : MAX(member->demand, tier == CS_TIER_MIN ? member->min : 0);
    wanted = MAX(MIN(wanted, member->max), 1);
    return wanted + (wanted + 1 >= AFFORDS_SPARE);
}

int64_t cs_budget_share(const cs_budget_plan *plan, const cs_budget_member *member) {
    return MIN(need(member, plan->tier),
               need(member, plan->tier - 1) + plan->level + (member->id <= plan->last_id));
}

static int64_t cost(cs_budget_plan plan, const cs_budget_member *members, size_t count) {
    int64_t sum = 0;
    for (size_t i = 0; i < count; i++)
        sum += cs_budget_share(&plan, &members[i]);
    return sum;
}

cs_budget_plan cs_budget_divide(int64_t total, const cs_budget_member *members, size_t count) {
    cs_budget_plan plan = {.tier = CS_TIER_CALLED, .level = total + 1, .last_id = -1};
    int64_t met = 0;
    for (; plan.tier < CS_TIERS; plan.tier++) {
        int64_t sum = cost(plan, members, count);
        if (sum > total)
            break;
        met = sum;
    }
    if (plan.tier == CS_TIERS)
        return plan;
    /* Half of what nobody needs stays unclaimed, so a burst or a new member need not wait for others to
     * shrink. */
    if (plan.tier == CS_TIER_MAX)
        total = met + (total - met + 1) / 2;

    int64_t affordable = 0, too_high = plan.level;
    while (too_high - affordable > 1) {
        plan.level = (affordable + too_high) / 2;
        *(cost(plan, members, count) <= total ? &affordable : &too_high) = plan.level;
    }
    plan.level = affordable;
    int64_t left = total - cost(plan, members, count);
    for (size_t i = 0; i < count && left > 0; i++) {
        int64_t without = cs_budget_share(&plan, &members[i]);
        plan.last_id = members[i].id;
        left -= cs_budget_share(&plan, &members[i]) - without;
    }
    return plan;
}

bool cs_budget_keeps_spare(const cs_budget_member *member, int64_t share) {
    return share >= AFFORDS_SPARE || share > need(member, CS_TIER_MIN);
}

cs_time cs_budget_interval(int64_t members) {
    return MIN(MAX(members * CS_SECOND / RENEWALS_A_SECOND, CS_SECOND), LONGEST_INTERVAL);
}
