/* A pool's member of a budget: a thread that joins, renews when that is due, and leaves. */
#ifndef CS_BUDGET_MEMBER_H
#define CS_BUDGET_MEMBER_H

#include "base/time.h"
#include "cistern.h"

/* Joins or leaves a budget, as the settings say. Returns when to try again, or CS_NEVER. */
cs_time cs_follow_budget_locked(cistern_pool *pool);

#endif
