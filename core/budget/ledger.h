/* A member's statements against the budget's tables. Each blocks, on a lease that the caller holds. */
#ifndef CS_BUDGET_LEDGER_H
#define CS_BUDGET_LEDGER_H

#include "budget/share.h"
#include "cistern.h"
#include "pg/blocking.h"

typedef struct {
    const char *budget, *host, *pool;
    cs_budget_member member;
    int64_t target; /* the share that it asks for */
    int64_t held;
    bool drains;               /* its process has been replaced */
    int64_t total, total_rank; /* its own idea of the total; see cs_needs */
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
    bool plans; /* it is this member's turn to make a plan */
    cs_budget_plan plan;
    cs_orders orders;
} cs_standing;

/* Also makes the tables if they are missing. */
bool cs_ledger_renew(cistern_conn *conn, const cs_renewal *renewal, cs_standing *standing,
                     cistern_error **error);
/* Keeps the claims of silent members that have sessions, and ends the sessions of those that are frozen. One
 * that cannot have connected counts as frozen only after `patience`. It must come before each plan.
 * `silent` gets the number of silent members that still have sessions. */
bool cs_ledger_check_silent(cistern_conn *conn, const char *budget, cs_time patience, int64_t *silent,
                            cistern_error **error);
/* Ends the claims that have run out, and divides the total among the rest. */
bool cs_ledger_plan(cistern_conn *conn, const char *budget, cs_standing *standing, cistern_error **error);
/* Raises a newcomer's grant toward `target`, as far as its callers need, although the total is claimed.
 * `obstacles` gets the number of sessions that it may borrow against. */
bool cs_ledger_borrow(cistern_conn *conn, const cs_renewal *renewal, cs_time age, cs_standing *standing,
                      int64_t *obstacles, cistern_error **error);
/* Whether it is only for members that drain that `total` does not reach this one. */
bool cs_ledger_is_crowded(cistern_conn *conn, const cs_renewal *renewal, int64_t total, bool *crowded,
                          cistern_error **error);
/* Reads the fleet's policy parameters. `json` gets a JSON object, which the caller frees, or NULL, and
 * `order` the latest that changed them, or 0. */
bool cs_ledger_read_params(cistern_conn *conn, const cs_renewal *renewal, char **json, int64_t *order,
                           cistern_error **error);
/* Notes that this member has applied them, up to that order. */
bool cs_ledger_confirm_params(cistern_conn *conn, const cs_renewal *renewal, int64_t order,
                              cistern_error **error);
/* Takes a member's backends off the ledger at `target`, on a session of its own. */
bool cs_ledger_unlist(cs_target *target, cs_login *login, int64_t id, cs_patience patience);

#endif
