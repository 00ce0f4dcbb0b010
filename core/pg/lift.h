/* A read whose values are in its text, as one with parameters, which the statement cache can serve. */
#ifndef CS_PG_LIFT_H
#define CS_PG_LIFT_H

#include "cistern.h"

enum {
    CS_LONGEST_LIFTED = 1024,
    CS_MOST_LIFTED = 9
};

typedef struct {
    cistern_request request;
    cistern_param params[CS_MOST_LIFTED]; /* they point into the first text */
    char
        sql[CS_LONGEST_LIFTED + CS_MOST_LIFTED]; /* a parameter is at most one byte longer than its literal */
} cs_lifted;

/* Takes out each integer that is all of what a name equals, after a WHERE. The answer is then
 * the same, but an error may not be. False if there is none. */
bool cs_lift_literals(const cistern_request *script, cs_lifted *lifted);

#endif
