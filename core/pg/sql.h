/* What can be told about a statement from its text alone. This is a guess, used only where a wrong one costs
 * a needless reset or a later error. */
#ifndef CS_PG_SQL_H
#define CS_PG_SQL_H

enum {
    CS_SQL_LEAVES_STATE = 1 << 0, /* takes a session lock, or may change a setting, with no tag to show it */
    CS_SQL_LOCAL_SET = 1 << 1,    /* a SET that ends with the transaction */
    CS_SQL_SAYS_TEMP = 1 << 2,
    CS_SQL_COMMIT = 1 << 3,
    CS_SQL_MAY_COMMIT = 1 << 4, /* a procedure or a block, which can commit part of its work and then fail */
    CS_SQL_COPY_IN = 1 << 5,
    CS_SQL_COPY_OUT = 1 << 6,
    CS_SQL_PLAIN = 1 << 7 /* reads or writes rows, and cannot open or end a transaction */
};

unsigned cs_sql_traits(const char *sql);

#endif
