/* One PostgreSQL session. Nothing here blocks, and one thread at a time uses it.
 *
 * Statements go through libpq's pipeline, so several can be in flight. Each job, or group of plain reads, has
 * a sync of its own. What a pipeline cannot carry (streams, COPY and most scripts of several statements) has
 * the session to itself.
 *
 * A cleaning runs in the background: the session counts as idle, and the next job is queued behind it.
 */
#ifndef CS_PG_SESSION_H
#define CS_PG_SESSION_H

#include "base/time.h"
#include "pg/job.h"

/* For how long what was read in the catalog is believed. Nothing tells a client of another's migration. */
#define CS_TRUST CS_SECOND

typedef struct cs_session cs_session;

typedef enum {
    CS_CLEAN_AS_NEEDED,
    CS_CLEAN_BY_HELPER, /* its owner calls cs_session_reset after every use */
    CS_CLEAN_NEVER      /* but for a view's settings */
} cs_cleaning;

typedef struct {
    int64_t cache_count, cache_bytes;
    cs_time cache_idle;
    uint64_t cache_generation; /* when it changes, every cached statement goes */
    int64_t result_bytes;
    cs_cleaning cleaning;
} cs_session_limits;

/* What the session waits for. */
typedef enum {
    CS_WAIT_NOTHING,
    CS_WAIT_REPLY,  /* input, none of which has been left unread */
    CS_WAIT_MORE,   /* input, some of which may be waiting */
    CS_WAIT_OUTPUT, /* input, or room to write */
} cs_wait;

/* Queues a job and sends what it can. The job ends in a later cs_session_advance, unless this returns false:
 * then it has its error, and nothing was sent. */
bool cs_session_submit(cs_session *session, cs_pg_job *job, const cs_session_limits *limits, cs_time now);
/* Whether the session knows the job for a plain read that nobody could tell had shared a transaction. */
bool cs_session_may_group(cs_session *session, cs_pg_job *job, const cs_session_limits *limits, cs_time now);
/* Sends `first` and its companions under one sync. It has just said so of each, and they have the same
 * settings. */
void cs_session_submit_group(cs_session *session, cs_pg_job *first, cs_time now);
/* Keeps a BEGIN for the next job to carry. False if it has to be sent by itself, or `sql` is something else.
 */
bool cs_session_defer_begin(cs_session *session, const char *sql, const cs_overrides *overrides,
                            bool read_only);
/* While corked, submitted jobs gather, and then reach the server together. True if the change leaves
 * something for cs_session_advance to send. */
bool cs_session_cork(cs_session *session, bool corked);
/* Sends and parses what it can, after one read if `readable`. Jobs that end are added to `finished`. */
cs_wait cs_session_advance(cs_session *session, bool readable, cs_link *finished);
/* Forgets a job in flight, or with NULL an open stream or COPY. Its reply will be read and dropped. */
void cs_session_abandon(cs_session *session, cs_pg_job *job);
/* Gives the session up for `cause`, which it takes over. Jobs in flight end in the next advance. */
void cs_session_break(cs_session *session, cistern_error *cause);

/* CISTERN_CONN_BUSY while anything is in flight, abandoned or not, and CISTERN_CONN_GONE once it is broken.
 */
cistern_conn_status cs_session_status(const cs_session *session);
/* Why it is broken, or NULL. */
const cistern_error *cs_session_failure(const cs_session *session);
/* Whether the server may still be running a statement. */
bool cs_session_is_running(const cs_session *session);
/* Whether a borrower may have left state in it, and whether a statement's text showed some. */
bool cs_session_may_have_state(const cs_session *session);
bool cs_session_shows_state(const cs_session *session);
/* Whether it must be cleaned before another borrower has it. */
bool cs_session_is_dirty(const cs_session *session);
/* Whether it is, and needs no helper for that. If it is idle too, the second sends a cleaning, and does not
 * wait. */
bool cs_session_cleaning_is_due(const cs_session *session);
void cs_session_clean(cs_session *session);
/* Notes that its borrower has gone. Returns how many cleanings of state that showed were not yet counted. */
unsigned cs_session_turn_over(cs_session *session);
/* Whether one caller's job may be queued behind another's. */
bool cs_session_can_be_shared(const cs_session *session);
/* Whether each transaction may be on another of the server's sessions, as behind PgBouncer. */
bool cs_session_is_pooled(const cs_session *session);
/* Whether the server still has the role that target_session_attrs asked for, and a pooler its mode. */
bool cs_session_has_role(const cs_session *session);
/* Reads whatever an idle session was sent. False if that shows it to be dead. */
bool cs_session_look(cs_session *session);

int cs_session_fd(const cs_session *session);
int cs_session_backend_pid(const cs_session *session);
/* The server's own backend, also behind a pooler. Its pid is 0 if each transaction may have another. */
cistern_backend cs_session_backend(const cs_session *session);
/* If a standby was preferred and another server answered, that host's bit. Otherwise 0. It is constant. */
uint32_t cs_session_fallback(const cs_session *session);
/* How long a trivial statement took when the session was last initialised. */
cs_time cs_session_round_trip(const cs_session *session);

/* Both run on whichever thread is reading. Without a handler, notices and notifications are dropped. */
typedef struct {
    void (*notice)(void *context, const cistern_error *notice);
    void (*notification)(void *context, const char *channel, const char *payload, int backend_pid);
    void *context;
} cs_session_handlers;

void cs_session_set_handlers(cs_session *session, const cs_session_handlers *handlers);

#endif
