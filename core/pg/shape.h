/* A statement without its literals, as a short name that all of its runs share. */
#ifndef CS_PG_SHAPE_H
#define CS_PG_SHAPE_H

#include "cistern.h"

/* Each literal becomes `?`, and a list of them, or of like rows, becomes one. Comments go, and blanks become
 * one space. A shape that is too long is cut, and ends in a hash of the rest. */
void cs_sql_shape(const char *sql, char name[CISTERN_NAME_SIZE]);
/* Whether it opens a transaction and does nothing else, and so says nothing of the work that follows. */
bool cs_sql_only_begins(const char *sql);

#endif
