/* A member's statements against the budget's tables. Each blocks, on a lease that the caller holds. */
#ifndef CS_BUDGET_LEDGER_H
#define CS_BUDGET_LEDGER_H

#include "budget/share.h"
#include "cistern.h"

typedef struct {
    const char *budget, *host, *pool;
    cs_budget_member member;
    int64_t target; /* the share that it asks for */
    int64_t held;
    int64_t total, total_rank; /* its own idea of the total; see cs_appetite */
    int64_t last_order;        /* the latest that it has carried out */
    const char *backends;      /* an array of process ids, as SQL writes one */
    cs_time lasts;             /* the claim */
    cs_time plan_after;        /* it offers to make a new plan if the last is older than this */
} cs_renewal;

/* What operators have told every member to do. Orders are numbered from 1. */
typedef struct {
    int64_t last, pause_order, override_order;
    bool paused;
    char min[24], max[24]; /* empty if the override leaves it alone */
    cs_time override_left;
    char reason[CISTERN_TEXT_SIZE];
} cs_orders;

typedef struct {
    int64_t granted, total, members;
    bool direct; /* no pooler is between the member and the server */
    cs_budget_plan plan;
    cs_orders orders;
} cs_standing;

/* Also makes the tables if they are missing, and a new plan if that is this member's turn. */
bool cs_ledger_renew(cistern_conn *conn, const cs_renewal *renewal, cs_standing *standing,
                     cistern_error **error);

#endif
