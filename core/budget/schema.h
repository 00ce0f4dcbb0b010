/* The tables and functions that a budget keeps in PostgreSQL. */
#ifndef CS_BUDGET_SCHEMA_H
#define CS_BUDGET_SCHEMA_H

/* A script that makes those that are missing. Any number of members may run it at once. */
extern const char cs_budget_schema[];

#endif
