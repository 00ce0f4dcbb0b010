/* Results and errors, from libpq's form into the public one. */
#ifndef CS_PG_RESULT_H
#define CS_PG_RESULT_H

#include <libpq-fe.h>

#include "pg/job.h"

struct cistern_result {
    PGresult *pg; /* NULL for COPY data */
    cistern_result *next;
    uint32_t origin;
    int rows, columns; /* those of `pg` that are the user's */
    size_t length;
    char data[];
};

/* Appends a part to the job's result, which takes over `pg`; without memory it fails the job instead. */
void cs_result_append(cs_pg_job *job, PGresult *pg, const char *data, size_t length);
/* Hides the column that counted its rows, and the rows too unless the statement has some of its own. */
void cs_result_hide_count(cistern_result *part, bool has_rows);
/* An error or a notice, with the server's fields as its details. */
cistern_error *cs_result_error(const PGresult *pg, cistern_code code, const char *prefix);
/* Whether an error or a notice means that the session is over. */
bool cs_result_is_fatal(const PGresult *pg);
/* Whether the command ended its transaction and kept the work. */
bool cs_result_commits(PGresult *pg);
/* Whether the values of one part come to more than `bytes`. */
bool cs_result_exceeds(const cistern_result *part, int64_t bytes);
/* libpq's message on one line, after `prefix`. */
cistern_error *cs_libpq_error(const char *message, cistern_code code, const char *prefix);

#endif
