/* What a member sends to the server. ledger.c gives the statements their parameters. */
#ifndef CS_BUDGET_SQL_H
#define CS_BUDGET_SQL_H

/* Makes the tables and functions that are missing. Any number of members may run it at once. */
extern const char cs_budget_schema[];
extern const char cs_budget_renew[], cs_budget_silent[], cs_budget_check_silent[], cs_budget_borrow[],
    cs_budget_crowded[], cs_budget_read_params[], cs_budget_confirm_params[];
/* Follows cs_budget_check_silent, which alone ends no session. */
extern const char cs_budget_terminate_frozen[];

#endif
