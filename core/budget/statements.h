/* The steps that a member sends as text. ledger.c gives them their parameters. */
#ifndef CS_BUDGET_STATEMENTS_H
#define CS_BUDGET_STATEMENTS_H

extern const char cs_budget_renew[], cs_budget_silent[], cs_budget_check_silent[], cs_budget_borrow[],
    cs_budget_crowded[];
/* Follows cs_budget_check_silent, which alone ends no session. */
extern const char cs_budget_terminate_frozen[];

#endif
