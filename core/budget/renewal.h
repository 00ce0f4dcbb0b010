/* A member's state, and what its thread says to the ledger. */
#ifndef CS_BUDGET_RENEWAL_H
#define CS_BUDGET_RENEWAL_H

#include "budget/demand.h"
#include "budget/ledger.h"
#include "engine/addon.h"
#include "engine/state.h"

#define CS_MEMBER_POLL (100 * CS_MILLISECOND)
#define CS_MEMBER_QUICK_POLL (10 * CS_MILLISECOND)

typedef struct {
    cs_addon addon;
    cistern_pool *pool;
    cs_link link;        /* members_lock */
    pthread_cond_t wake; /* with the pool's lock */

    /* The rest is its thread's. */
    char budget[CISTERN_NAME_SIZE], host[CISTERN_NAME_SIZE];
    cs_target *target; /* whose ledger knows it; the pool's, unless that has just changed */
    cs_demand_memory demand;
    cs_renewal claim;  /* as things are */
    cs_renewal posted; /* as the ledger last heard */
    uint64_t opened;   /* the pool's count at that time */
    cs_standing standing;
    cs_orders obeyed;
    struct {
        bool are_taken;
        int64_t order; /* the fleet's last, of any kind, when they were last asked for */
        cs_time retry_at;
    } params;
    cs_fleet fleet; /* as the pool has it */
    bool joined, failed;
    bool listed;   /* the ledger may know its backends */
    bool newcomer; /* it may borrow: what held the total when it joined may still do so */
    bool crowded;  /* it has callers, and members that drain leave it no share */
    bool replaced; /* it has begun to drain, or its callers stopped as others joined */
    cs_time joined_at, reached_at, tried_at, looked_at, follows_until;
    cs_time fleet_grew_at, drained_at;
} cs_member;

bool cs_member_is_configured_locked(const cs_member *member);
/* `cause` may be NULL. */
void cs_member_set_share_locked(cs_member *member, int64_t share, const char *cause);
/* Brings `claim` up to date. */
void cs_member_observe_locked(cs_member *member, cs_time now);
/* Whether connections are changing hands between it and others, so that callers wait for its every step. */
bool cs_member_hurries(const cs_member *member, cs_time now);
bool cs_member_is_due_locked(const cs_member *member, cs_time now);
/* Takes over the text, which may be NULL. */
void cs_member_set_params(cs_member *member, char *json);
/* Sets `failed`. */
void cs_member_renew(cs_member *member, bool leaving);

#endif
