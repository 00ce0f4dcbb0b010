/* One request to the server, with its own copy of the SQL and parameters, and then its outcome. */
#ifndef CS_PG_JOB_H
#define CS_PG_JOB_H

#include "base/list.h"
#include "base/time.h"
#include "cistern.h"
#include "pg/overrides.h"

enum {
    CS_MAX_MESSAGE = 0x3F000000 /* a little under the server's limit of 1 GB on one message */
};

typedef struct cs_atomic cs_atomic;

typedef struct cs_pg_job {
    cs_link link; /* in the list of finished jobs */
    cistern_verb verb;
    /* The SQL, its terminator, and then, if any parameter has a type, a copy of `types`. */
    const char *sql;
    size_t key_length;
    uint64_t hash; /* of that key without any trace comments, so that all of a statement's runs share it */
    int count;
    size_t rows;
    const char **values;
    int *lengths, *formats;
    unsigned *types;               /* NULL if the server infers them all */
    const cs_overrides *overrides; /* or NULL */
    bool repeated;                 /* seen lately, so worth a place in the cache */
    bool traced;        /* its SQL has a trace comment, which the server must see with this call alone */
    bool uncached;      /* parsed and planned afresh */
    bool on_lease;      /* its borrower keeps the session after it */
    bool read_only;     /* the server must refuse any write */
    bool raw;           /* cistern's own script, which needs no set-up and no cleaning */
    bool null_elements; /* a parameter is an array that holds NULL */
    cs_atomic *atomic;  /* its parts, if it is one */

    /* Of one of those parts. */
    struct cs_pg_job *whole;
    size_t number;       /* from 1 */
    const char *own_sql; /* the user's text, if `sql` is a form of it that counts rows */

    /* Of a plain read that may travel with others: see group.c. */
    uint64_t belief;        /* stands for the session's knowledge that said so, or 0 */
    cs_time believed_until; /* it is set for any that is sent as `plain` */
    bool grouped;
    struct cs_pg_job *companion; /* the next that ends at its sync */

    unsigned traits;
    bool plain;   /* it was sent as a read that has no effect, and so can be sent twice */
    bool noticed; /* a notice came while it was in flight, and may be its own */
    bool begins;  /* it carried the BEGIN of its transaction */
    cistern_result *result, *last_part;
    cistern_error *error;
    bool solo; /* it starts, outside the pipeline, at its sync */
    bool hit, missed;
    bool generic; /* a hit that the server may have run with a plan made for no values in particular */
    unsigned evictions;
    bool again;                     /* it is sent once more at its sync */
    bool committed;                 /* its outcome is known, and only a cleaning is still to come */
    bool may_commit, may_roll_back; /* by its text */
    bool more;                      /* its stream or COPY goes on */
    bool stale;                     /* it changed the schema, or found it changed */
} cs_pg_job;

/* Whether the verb goes on with an open stream or COPY. */
static inline bool cs_pg_continues(cistern_verb verb) {
    return verb == CISTERN_FETCH || verb == CISTERN_PUT || verb == CISTERN_PUT_END;
}

/* Whether it starts one, or goes on with one. */
static inline bool cs_pg_streams(cistern_verb verb) {
    return verb >= CISTERN_STREAM && verb <= CISTERN_PUT_END;
}

/* These name a batch's row or an atomic's step, from 0, in the error's details. */
cistern_error *cs_pg_in_row(cistern_error *error, size_t index);
cistern_error *cs_pg_in_step(cistern_error *error, size_t index);
/* Checks a request, and tells how many bytes its copy needs. */
bool cs_pg_job_measure(const cistern_request *request, size_t *size, cistern_error **error);
/* `memory` has that size, and is aligned for a pointer. Returns the size again. */
size_t cs_pg_job_init(cs_pg_job *job, const cistern_request *request, void *memory);
/* Sets `sql`, and what follows from it. */
void cs_pg_job_set_key(cs_pg_job *job, const char *key, size_t key_length);
/* A job that borrows `sql`. */
void cs_pg_job_init_text(cs_pg_job *job, cistern_verb verb, const char *sql);
/* Frees the outcome, so that the job can be sent again or dropped. */
void cs_pg_job_reset(cs_pg_job *job);
/* Whether one of the statements that gave its result was a commit. */
bool cs_pg_job_has_commit(const cs_pg_job *job);
/* Whether its result has a column of a type that a client may have to look up. */
bool cs_pg_job_has_rare_type(const cs_pg_job *job);
/* Keeps the first error, and frees any later one. */
void cs_pg_job_fail(cs_pg_job *job, cistern_error *error);

#endif
