/* What a statement's text shows, before the server has seen it. */
#ifndef CS_PG_SQL_H
#define CS_PG_SQL_H

#include "pg/scanner.h"

enum {
    CS_SQL_ROWS = 1 << 0,     /* reads or writes rows, and cannot open or end a transaction */
    CS_SQL_WRITES = 1 << 1,   /* one of those that does not only read */
    CS_SQL_HARMLESS = 1 << 2, /* runs no code that could leave state */
    CS_SQL_BEGIN = 1 << 3,    /* a transaction is open after it */
    CS_SQL_COMMIT = 1 << 4,
    CS_SQL_ROLLBACK = 1 << 5,   /* of the whole transaction */
    CS_SQL_SETS_MODE = 1 << 6,  /* SET TRANSACTION, which must come before any query */
    CS_SQL_MAY_COMMIT = 1 << 7, /* a procedure or a block, which can commit part of its work and then fail */
    CS_SQL_ALONE = 1 << 8,      /* the server may refuse it inside a transaction */
    CS_SQL_COPY_IN = 1 << 9,
    CS_SQL_COPY_OUT = 1 << 10,
    CS_SQL_SETS = 1 << 11,     /* changes a setting for the session */
    CS_SQL_HOLDS = 1 << 12,    /* gives the session a lock, a channel, a cursor or a temporary object */
    CS_SQL_PREPARES = 1 << 13, /* makes or drops a prepared statement */
    CS_SQL_RESETS = 1 << 14,
    CS_SQL_CHANGES_SCHEMA = 1 << 15,
    CS_SQL_MOMENTARY = 1 << 16, /* has a literal that may stand for the present time */
    CS_SQL_HAS_PARAMETERS = 1 << 17,
    CS_SQL_SORTS_BY_PARAMETER = 1 << 18,
    CS_SQL_DISCARDS = 1 << 19,          /* DISCARD ALL */
    CS_SQL_ISOLATES = 1 << 20,          /* gives its transaction one snapshot */
    CS_SQL_LOCKS = 1 << 21,             /* LOCK TABLE */
    CS_SQL_MINDS_TRANSACTION = 1 << 22, /* locks rows, or may read its transaction's time, id or statistics */
    CS_SQL_ASKS_TO_WRITE = 1 << 23,     /* READ WRITE, as a transaction's mode */

    CS_SQL_ENDS = CS_SQL_COMMIT | CS_SQL_ROLLBACK,
    CS_SQL_COPY = CS_SQL_COPY_IN | CS_SQL_COPY_OUT,
    CS_SQL_LASTS = CS_SQL_SETS | CS_SQL_HOLDS | CS_SQL_PREPARES,
    CS_SQL_LEAVES_STATE = CS_SQL_LASTS | CS_SQL_RESETS | CS_SQL_DISCARDS
};

#define CS_SORTS_BY_PARAMETER                                                                                \
    "a parameter alone in ORDER BY, GROUP BY or PARTITION BY is a constant, not a column, and has no "       \
    "effect: put the column's name into the SQL with cistern.identifier"

typedef struct {
    const char *start, *end; /* without the comments around it, or its semicolon */
    unsigned traits;
    size_t last_parameter; /* the highest number of any */
} cs_sql;

/* Reads the next statement that is not empty. False if there is none. */
bool cs_sql_next(cs_scanner *scanner, cs_sql *statement);

/* What a whole text shows. */
typedef struct {
    size_t count;
    unsigned first, any, all; /* the traits of its first statement, of any, and of every one */
} cs_sql_summary;

cs_sql_summary cs_sql_summarise(cs_scanner scanner);

/* Whether a date or a time read from this text may be the present one. */
bool cs_may_be_the_time(const char *text, size_t length);

/* Adds CISTERN_USED_ bits to `uses`, which has an entry for each of `count` parameters. */
void cs_sql_parameter_uses(cs_scanner scanner, unsigned char *uses, size_t count);

#endif
