/* How a budget's total is divided. This is arithmetic alone, so the simulator uses it as it is.
 *
 * Needs are met tier by tier, and the tier at which the total runs out is split evenly. One member works
 * out a plan for the whole fleet; the plan is three numbers, from which each member finds its own share.
 */
#ifndef CS_BUDGET_SHARE_H
#define CS_BUDGET_SHARE_H

#include <stdbool.h>
#include <stddef.h>

#include "base/time.h"

/* A claim that is not renewed for this long ends. */
#define CS_BUDGET_CLAIM_TIME (10 * CS_SECOND)
/* A member's demand is its peak over this long. */
#define CS_BUDGET_MEMORY (3 * CS_SECOND)

typedef enum {
    CS_TIER_CALLED,  /* one connection for each member that has callers */
    CS_TIER_PRESENT, /* one for each member */
    CS_TIER_DEMAND,
    CS_TIER_MIN,
    CS_TIER_MAX,
    CS_TIERS
} cs_budget_tier;

typedef struct {
    int64_t id;       /* unique; lower ones get what does not divide evenly */
    int64_t demand;   /* the most connections lent and callers waiting at once, lately */
    int64_t min, max; /* as they would be without a budget */
} cs_budget_member;

typedef struct {
    int64_t tier;    /* those before it are met in full */
    int64_t level;   /* each member gets up to this many of its need in that tier, */
    int64_t last_id; /* and those up to this id get one more */
} cs_budget_plan;

/* `members` are in order of id. */
cs_budget_plan cs_budget_divide(int64_t total, const cs_budget_member *members, size_t count);
int64_t cs_budget_share(const cs_budget_plan *plan, const cs_budget_member *member);
/* Whether one connection of the share is kept from callers, so that the claim can be renewed while they
 * hold all the others. It is opened only then. */
bool cs_budget_keeps_spare(const cs_budget_member *member, int64_t share);
/* How often each member renews its claim. */
cs_time cs_budget_interval(int64_t members);

#endif
