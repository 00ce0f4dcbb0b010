/* The inside of a session, for the files of core/pg alone. */
#ifndef CS_PG_INTERNAL_H
#define CS_PG_INTERNAL_H

#include "pg/cache.h"
#include "pg/result.h"
#include "pg/session.h"
#include "pg/target.h"

/* Before libpq 17 a sync is always sent at once, so only the kernel can gather several. */
#ifdef LIBPQ_HAS_SEND_PIPELINE_SYNC
#define CS_LIBPQ_GATHERS true
#else
#define CS_LIBPQ_GATHERS false
#define PQsendPipelineSync PQpipelineSync
#endif

enum {
    CS_REPORTED_SETTINGS = 10
};

/* What was sent up to one sync. */
typedef struct {
    cs_pg_job *job; /* NULL for housekeeping, and once abandoned */
    uint64_t hash;  /* with `number`, the cached statement that it uses; 0 for none */
    uint64_t number;
    unsigned traits;
    bool preparing; /* the next result answers a prepare */
    size_t rows_done;
} cs_segment;

typedef enum {
    CS_SOLO_NONE,
    CS_SOLO_RESULTS, /* collecting results to the end */
    CS_SOLO_ROWS,    /* handing out rows as they come */
    CS_SOLO_COPY_OUT,
    CS_SOLO_COPY_IN
} cs_solo_state;

struct cs_session {
    PGconn *conn;
    uint64_t serial;
    int backend_pid;
    cs_time round_trip;
    void *ssl;
    cs_role role;
    cs_session_handlers handlers;

    cistern_error *failure;
    bool cut_short;      /* it broke while the server may have been running a statement */
    bool in_transaction; /* as of the last time that nothing was in flight */
    bool unflushed, corked;
    bool dirty;
    bool has_own_statements, init_prepares; /* SQL PREPARE was used by a borrower, or by init_sql */
    char *baseline[CS_REPORTED_SETTINGS];

    cs_cache cache;
    uint64_t cache_generation;

    cs_segment *segments; /* a ring */
    size_t first_segment, segment_count, segment_capacity;

    struct {
        cs_solo_state state;
        cistern_verb verb;
        unsigned traits;
        cs_pg_job *job;
        cistern_error *error; /* reported once the server is ready again */
        bool abandoned;
    } solo;

    int64_t result_limit;
    int64_t bytes_read;
    int64_t meter_start; /* bytes_read when the reply in hand was found to take several reads, or -1 */
};

/* Takes over `conn`, also when it fails for lack of memory. */
cs_session *cs_session_new(PGconn *conn, cs_role role);
void cs_session_free(cs_session *session);
/* Takes the session's present settings for its clean state. */
void cs_session_mark_clean(cs_session *session);
/* Breaks the session with libpq's last message. */
void cs_session_lose(cs_session *session);
/* Notes what a successful result did to the session. Returns an error if it is a failure in disguise. */
cistern_error *cs_session_accept(cs_session *session, PGresult *result, unsigned traits, cs_pg_job *job);
/* The error for a result that is not a success, or NULL if the result broke the session. */
cistern_error *cs_session_reject(cs_session *session, const PGresult *result, unsigned traits);
void cs_session_finish(cs_session *session, cs_pg_job *job, cs_link *finished);

bool cs_pipeline_submit(cs_session *session, cs_pg_job *job, const cs_session_limits *limits, cs_time now);
void cs_pipeline_parse(cs_session *session, cs_link *finished);
cs_segment *cs_pipeline_segment(const cs_session *session, size_t index);

bool cs_solo_submit(cs_session *session, cs_pg_job *job);
void cs_solo_parse(cs_session *session, cs_link *finished);

#endif
