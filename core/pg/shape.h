/* A statement without its literals, as a short name that all of its runs share. */
#ifndef CS_PG_SHAPE_H
#define CS_PG_SHAPE_H

#include "cistern.h"

typedef struct {
    /* The text of cistern_sql_shape. One that is too long is cut, and ends in a hash of the whole. */
    char name[CISTERN_NAME_SIZE];
    uint64_t hash; /* of that text */
    bool is_whole; /* nothing but literals is left out of it */
    /* A bit for each table that it seems to read, and another for each that it seems to write; or with no
     * table, for each function. It is a guess at which statements one lock would stop. The lowest is never
     * set. */
    uint64_t tables;
    size_t strings; /* how many it had. One that was not read to its end counts one more */
} cs_shape;

void cs_sql_shape(const char *sql, cs_shape *found);
/* Whether it opens a transaction and does nothing else, and so says nothing of the work that follows. */
bool cs_sql_only_begins(const char *sql);

#endif
