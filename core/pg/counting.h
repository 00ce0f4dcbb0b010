/* Having the server count a statement's rows, so that it can refuse to commit.
 *
 * SQL cannot ask for the last command's count. So the statement gets one more column, in its RETURNING list
 * or around its SELECT, which adds one to a setting of the transaction; and the next command fails unless
 * that has the expected value. A write stays at the top level, where rules, triggers, row policies and WITH
 * treat it as they would have, and the count is made of the very rows that its tag counts.
 */
#ifndef CS_PG_COUNTING_H
#define CS_PG_COUNTING_H

#include "pg/sql.h"

#define CS_COUNTER "cistern.rows"
#define CS_COUNTER_VALUE "pg_catalog.current_setting('" CS_COUNTER "')"
#define CS_COUNT_START "set local " CS_COUNTER " = 0"
/* It fails with CS_COUNT_DIFFERS unless the count is $1. The text is for the server's log. */
#define CS_COUNT_CHECK                                                                                       \
    "select (case when pg_catalog.textne(" CS_COUNTER_VALUE ", $1) then "                                    \
    "pg_catalog.concat('cistern did not expect this many rows: ', " CS_COUNTER_VALUE                         \
    ") end)::pg_catalog.int4"
#define CS_COUNT_DIFFERS "22P02"

enum {
    CS_COUNTING_ROOM = 256, /* the most bytes that counting adds to a text */
    CS_MERGE_RETURNS = 170000
};

typedef struct {
    bool has_rows; /* the statement gives some of its own */
    bool merges;   /* it can be counted only from the server version CS_MERGE_RETURNS */
} cs_counted;

/* Writes the form that counts of the text at `scanner`, whose one statement is `sql`. Returns NULL, or why
 * there is none. */
const char *cs_counting_write(char *to, cs_scanner scanner, const cs_sql *sql, cs_counted *counted);

#endif
