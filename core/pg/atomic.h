/* A job of several statements that commit together: its copy of them, and which ones it refuses.
 *
 * What the public API calls an atomic's steps are its parts here, as a script's statements are.
 */
#ifndef CS_PG_ATOMIC_H
#define CS_PG_ATOMIC_H

#include "pg/counting.h"
#include "pg/job.h"

typedef struct {
    cs_pg_job job;  /* what is sent for it; the outcome goes to its `whole` */
    cs_sql read;    /* the user's statement */
    char *counting; /* room for the form that counts its rows, if it has an `expect` */
    cs_counted counted;
    int64_t expect;
} cs_part;

struct cs_atomic {
    char begin[sizeof "begin isolation level read uncommitted read write deferrable"];
    bool isolates; /* it has one snapshot */
    unsigned retries;
    cs_scanner scanner;  /* with which the parts were read */
    cs_sql_summary text; /* of them, and the commit */
    cs_part parts[];
};

/* These two are as cs_pg_job_measure and cs_pg_job_init are for the other verbs. */
bool cs_atomic_measure(const cistern_request *request, size_t *size, cistern_error **error);
/* Returns NULL, or the refusal of one of its statements. The job's `sql` is all of them as one script. */
cistern_error *cs_atomic_init(cs_pg_job *job, const cistern_request *request, void *memory);
/* Reads them again, for a server that has other rules than the usual. It leaves the job's `sql`, which other
 * threads look at. */
cistern_error *cs_atomic_read(cs_atomic *atomic, cs_scanner scanner);
/* Whether it failed for a conflict with another transaction, and is known to have kept nothing. */
bool cs_atomic_conflicted(const cs_pg_job *job);

/* The part's statement as its user wrote it. */
static inline const char *cs_part_sql(const cs_part *part) {
    return part->job.own_sql ? part->job.own_sql : part->job.sql;
}

#endif
