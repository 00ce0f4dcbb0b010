/* The inside of a session, for the files of core/pg alone. */
#ifndef CS_PG_INTERNAL_H
#define CS_PG_INTERNAL_H

#include <string.h>

#include "pg/atomic.h"
#include "pg/cache.h"
#include "pg/login.h"
#include "pg/result.h"
#include "pg/session.h"
#include "pg/sql.h"
#include "pg/target.h"

/* Before libpq 17 a sync is always sent at once, so only the kernel can gather several. */
#ifdef LIBPQ_HAS_SEND_PIPELINE_SYNC
#define CS_LIBPQ_GATHERS true
#else
#define CS_LIBPQ_GATHERS false
#define PQsendPipelineSync PQpipelineSync
#endif

enum {
    CS_FIRST_USER_TYPE = 16384,
    CS_VERDICTS = 64,
    CS_NAME_LIST_SIZE = 4096,
    CS_BEGIN_SIZE = 128,
    CS_PROVEN_SETTINGS = 16
};

/* Why a command was sent, which says what its reply means. */
typedef enum {
    CS_STEP_SYNC,
    CS_STEP_CHECK,  /* fails, and so has the job sent again, unless the session is as it is believed to be */
    CS_STEP_SET_UP, /* comes before the job's statement, which fails with it */
    CS_STEP_BEGIN,  /* a borrower's, which was kept for the job to carry */
    CS_STEP_SURVEY_DATABASE,
    CS_STEP_SURVEY_NAMES,
    CS_STEP_VERIFY, /* parses the user's own text before the form that counts, so that any error fits it */
    CS_STEP_PREPARE,
    CS_STEP_LEARN_TYPES,
    CS_STEP_RUN,
    CS_STEP_START_COUNT,
    CS_STEP_CHECK_COUNT,
    CS_STEP_WRAP,        /* begins a transaction of cistern's own around the job's statement */
    CS_STEP_UNWRAP,      /* commits it */
    CS_STEP_CONSTRAINTS, /* checks the deferred ones, so that the commit has no cause to fail */
    CS_STEP_CLEAN,
    CS_STEP_SEAL, /* ends a cleaning */
    CS_STEP_TIDY  /* may fail without harm */
} cs_step_kind;

/* The statements that cistern sends often enough to prepare them. */
typedef enum {
    CS_OWN_NONE,
    CS_OWN_BEGIN,
    CS_OWN_RESET,
    CS_OWN_USER,
    CS_OWN_UNLOCK,
    CS_OWN_CLOSE,
    CS_OWN_UNLISTEN,
    CS_OWN_TEMP,
    CS_OWN_SEQUENCES,
    CS_OWN_COMMIT,
    CS_OWN_COUNT_PREPARED,
    CS_OWN_SURVEY_DATABASE,
    CS_OWN_SURVEY_NAMES,
    CS_OWN_COUNT
} cs_own;

/* A command in the pipeline, or a batch's row of them, whose reply is still to come. */
typedef struct {
    cs_step_kind kind;
    cs_pg_job *job; /* NULL for housekeeping, and once abandoned */
    size_t part;    /* which of that atomic's it was sent for, from 1; or 0 */
    size_t done, repeats;
    cs_own own;
    bool preparing;   /* `own`, which runs in the next step */
    bool foreground;  /* a sync that ends a job, abandoned or not */
    bool concludes;   /* with its success the job's outcome is known; as a sync, it ends a cleaning */
    bool last_resort; /* it cleans after a DISCARD ALL */
    bool doomed;      /* it belongs to a cleaning that is already being done again */
    unsigned traits;
    size_t position;       /* how many characters of a script come before its statement */
    char *check, *restore; /* in the baseline: the setting that a check doubts */
    uint64_t hash, number; /* the cached statement that it concerns; 0 for none */
    cs_verdict verdict;    /* that statement's, or a survey's without the answer */
} cs_step;

typedef enum {
    CS_SOLO_NONE,
    CS_SOLO_RESULTS, /* collecting results to the end */
    CS_SOLO_ROWS,    /* handing out rows as they come */
    CS_SOLO_COPY_OUT,
    CS_SOLO_COPY_IN
} cs_solo_state;

/* Statements, each after the terminator of the one before, up to an empty one. NULL has none. */
typedef char *cs_script;

struct cs_session {
    PGconn *conn;
    cs_target *target;
    cs_login *login; /* or NULL */
    /* What its server must keep: the target's role, or a standby's where one was preferred and found. */
    cs_role role;
    uint32_t fallback;
    uint32_t database, origin; /* stand for the first; the second also for the pool's way to it */
    int backend_pid;
    cs_time round_trip;
    void *ssl;
    cs_session_handlers handlers;
    cs_session_limits limits; /* those of the last job */

    cistern_error *failure;
    bool cut_short; /* it broke while the server may have been running a statement */
    bool unflushed, corked;

    cs_step *steps; /* a ring */
    size_t first_step, step_count, step_capacity;
    size_t foreground_count;

    /* What borrowers have done since the last cleaning was sent. */
    struct {
        bool possible;     /* code has run that could have left state */
        unsigned seen;     /* the traits that show some */
        bool configured;   /* a view's settings were sent */
        bool in_force;     /* and have not failed */
        cs_time unchecked; /* when a read was first taken for plain, or 0 */
    } left;
    /* A BEGIN that travels with the next job. */
    struct {
        char sql[CS_BEGIN_SIZE];
        unsigned traits;
        bool pending;                        /* the server has yet to confirm it */
        bool carried;                        /* by the job in flight */
        uint64_t proven[CS_PROVEN_SETTINGS]; /* views' settings that the server has taken */
    } begin;
    bool wrapped; /* a transaction of cistern's own is open */
    bool changed_schema;
    bool lost_role; /* as of the end of the last cleaning */
    unsigned resets;

    /* What a cleaning brings back. */
    struct {
        cs_script restore;   /* settings that RESET ALL loses */
        cs_script checks;    /* for the last of those, which only some of a pooler's sessions may have */
        size_t checked_from; /* where in `restore` they start */
        cs_script whole_init, init; /* init_sql, and the same without its PREPAREs */
        char prepared_count[24];    /* how many statements init_sql prepares */
        bool needs_discard;         /* init_sql prepares some where they cannot be left out */
        bool unproven;              /* init_sql does more than set, and has yet to run a second time */
        bool undoing;               /* the last cleaning undoes settings that are known of */
    } baseline;

    struct {
        char name[CS_STATEMENT_NAME_SIZE]; /* empty before the first */
        uint64_t awaited;                  /* its number, until the server has confirmed it */
    } seal;

    struct {
        unsigned uses;
        bool prepared;
        char name[CS_STATEMENT_NAME_SIZE];
    } own[CS_OWN_COUNT];

    cs_cache cache;
    uint64_t cache_generation;
    uint64_t belief;   /* changes when the verdicts are forgotten, and differs between sessions */
    bool serializable; /* by default */
    struct {
        cs_verdict database, names[CS_VERDICTS];
        cs_time refused_until;
    } survey;

    struct {
        int backend_pid;      /* the server's own, if it differs from the one that libpq was given; or 0 */
        bool per_transaction; /* the next transaction may be on another of the server's sessions */
        bool set_up_due;      /* a borrower's is, which has not had init_sql and the settings yet */
        bool skipped;         /* a failure kept a cleaning from running */
        unsigned traits;      /* of the open transaction's statements */
        bool dropped;         /* a lease's state was cleaned away with its transaction */
    } pooler;

    struct {
        cs_solo_state state;
        cistern_verb verb;
        unsigned traits;
        cs_pg_job *job;
        cistern_error *error; /* reported once the server is ready again */
        bool abandoned;
    } solo;

    int64_t bytes_read;
    int64_t meter_start; /* bytes_read when the reply in hand was found to take several reads, or -1 */
};

/* Whether that is the server's last report of a setting. */
static inline bool cs_reports(const PGconn *conn, const char *setting, const char *wanted) {
    const char *value = PQparameterStatus(conn, setting);
    return value && strcmp(value, wanted) == 0;
}

/* ---- session.c ---- */

/* Takes over `conn`, also when it fails for lack of memory. */
cs_session *cs_session_new(PGconn *conn, cs_target *target);
void cs_session_free(cs_session *session);
/* Breaks the session with libpq's last message. */
void cs_session_lose(cs_session *session);
/* The error for a result that is not a success, or NULL if the result broke the session. */
cistern_error *cs_session_reject(cs_session *session, const PGresult *result, unsigned traits);
/* Notes what a successful result did to the session. Returns an error if it is a failure in disguise. */
cistern_error *cs_session_accept(cs_session *session, PGresult *result, unsigned traits);
void cs_session_finish(cs_session *session, cs_pg_job *job, cs_link *finished);
/* Sends what libpq has gathered, as far as it can, unless the session is corked. */
void cs_session_push(cs_session *session);
bool cs_session_fits_role(const cs_session *session);
/* Whether the next statement will find a transaction open. */
bool cs_session_in_transaction(const cs_session *session);
bool cs_session_in_failed_transaction(const cs_session *session);
/* A scanner that reads `sql` as the server now would. */
cs_scanner cs_session_scanner(const cs_session *session, const char *sql);

/* ---- pipeline.c ---- */

cs_step *cs_pipeline_step(const cs_session *session, size_t index);
/* Comes before a run of sends. False without memory; otherwise one job's sync is sure of a step. */
bool cs_pipeline_enter(cs_session *session);
/* Follows a send by libpq, which gave `sent`. A failure breaks the session. A part's reply goes to its whole.
 */
void cs_pipeline_expect(cs_session *session, cs_step step, int sent);
void cs_pipeline_send(cs_session *session, cs_step step, const char *sql, int count,
                      const char *const *values);
/* The same for `step.own`, which is prepared once it has proved common. */
void cs_pipeline_send_own(cs_session *session, cs_step step, const char *sql, int count,
                          const char *const *values);
/* `job` ends, or starts on its own, at this sync. Without `foreground` nobody waits for it. */
void cs_pipeline_sync(cs_session *session, cs_pg_job *job, bool foreground);
/* A command that nobody waits for, with a sync of its own, so that its failure stops nothing after it. */
void cs_pipeline_send_alone(cs_session *session, const char *sql);
/* The server has dropped every prepared statement, or will have by the next command. */
void cs_pipeline_forget_statements(cs_session *session);
void cs_pipeline_parse(cs_session *session, cs_link *finished);

/* ---- submit.c ---- */

/* Sends a job that starts a statement, with what must go before and after it. False if it is refused. */
bool cs_submit(cs_session *session, cs_pg_job *job, cs_time now);
/* Ends a job's commands with its sync, or starts it solo if nothing is in its way. */
void cs_submit_end(cs_session *session, cs_pg_job *job);
/* Sends the whole text of the step's job, uncached. */
void cs_submit_text(cs_session *session, cs_step step);
/* Sends a statement that reads or writes rows, on a session that holds nothing, through its entry in the
 * cache if that fits. True if it is a plain read. */
bool cs_submit_reusing(cs_session *session, cs_pg_job *job, cs_prepared *statement, cs_time now);
void cs_submit_null_elements(cs_session *session, cs_pg_job *job, bool local);
/* What goes before a job's statement, on a session of the server's own. One that `cannot_write` needs no more
 * to be read-only. */
void cs_submit_set_up(cs_session *session, cs_pg_job *job, bool cannot_write);
/* Notes what a job that has been sent may leave in the session. */
void cs_submit_note_effects(cs_session *session, cs_pg_job *job, cs_sql_summary text, cs_time now);
void cs_submit_note_miss(const cs_session *session, cs_pg_job *job);
/* What its text shows. `statement` is its entry in the cache, or NULL. */
cs_sql_summary cs_submit_summarise(const cs_session *session, const cs_pg_job *job,
                                   const cs_prepared *statement);

/* A script, one statement at a time. It starts with only its scanner set. */
typedef struct {
    cs_scanner scanner;
    cs_sql sql;
    const char *start, *end; /* with the comments around it, which may be hints or name a trace */
    size_t position;
} cs_parts;

bool cs_submit_next_part(const cs_session *session, cs_parts *parts);
void cs_submit_part(cs_session *session, cs_step step, const cs_parts *parts);

/* ---- group.c: plain reads under one sync ---- */

/* Whether cs_session_may_group has said so, on grounds that still hold. */
static inline bool cs_is_believed(const cs_session *session, const cs_pg_job *job, cs_time now) {
    return job->belief == session->belief && now < job->believed_until;
}

/* Has a grouped job sent again, by itself, if the others may be why its step was skipped or failed. */
void cs_group_take_failure(const cs_step *step, const PGresult *result);
/* Takes `job` out of those that end at this step. */
void cs_group_leave(cs_step *step, cs_pg_job *job);

/* ---- begin.c: a BEGIN that travels with the statement after it ---- */

void cs_begin_send(cs_session *session, cs_pg_job *job);
/* At the end of a job, or of one that was abandoned. True if it sent more, at whose sync the job ends. */
bool cs_begin_follow_up(cs_session *session, cs_pg_job *job);
/* A job with these settings has succeeded. */
void cs_begin_note_proven(cs_session *session, const cs_overrides *overrides);

/* ---- parts.c: an atomic's ---- */

/* Why this session cannot take the job, or NULL. */
cistern_error *cs_parts_refusal(const cs_session *session, cs_pg_job *job);
/* From the BEGIN to the COMMIT. */
void cs_parts_send(cs_session *session, cs_pg_job *job, cs_time now);
void cs_parts_send_one(cs_session *session, cs_part *part, cs_time now);
/* At the end of a job, or of one that was abandoned: rolls back an atomic that failed, and cleans after any.
 */
void cs_parts_follow_up(cs_session *session, const cs_pg_job *job);
/* These take a step of a job's part. The first follows the job's taking its result. */
void cs_parts_take_rows(const cs_step *step);
cistern_error *cs_parts_explain(const cs_step *step, cistern_error *error);
void cs_parts_take_farewell(const cs_session *session, const cs_step *step, const PGresult *result);

/* ---- solo.c ---- */

/* With nothing else in flight. */
void cs_solo_begin(cs_session *session, cs_pg_job *job);
bool cs_solo_continue(cs_session *session, cs_pg_job *job);
void cs_solo_parse(cs_session *session, cs_link *finished);

/* ---- coercion.c: which values mean the same through a parameter's old type as through a new one ---- */

/* `text` is NULL for SQL's NULL. With `repeatable`, a failure does no harm, since the statement is sent
 * again; otherwise the type must take the value too, and must be one that cannot be dropped. */
bool cs_passes_unchanged(uint32_t type, const char *text, bool repeatable);

/* ---- reuse.c: when a prepared statement may stand in for its text ---- */

/* The job's entry in the cache, if it has one that is still believed. */
cs_prepared *cs_reuse_find(cs_session *session, cs_pg_job *job, cs_time now);
/* Whether the statement, by its text and the session's state, is one that the cache would take. */
bool cs_reuse_wants(const cs_session *session, const cs_pg_job *job);
cs_prepared *cs_reuse_admit(cs_session *session, cs_pg_job *job, const cs_verdict *verdict, cs_time now);
/* Whether the entry is ready, and its parameters' types cannot alter the job's values. */
bool cs_reuse_fits(const cs_prepared *statement, const cs_pg_job *job);
/* True from the run at which the server may turn to a generic plan. */
bool cs_reuse_count_run(cs_prepared *statement);
/* Evicts every statement, and forgets every verdict. */
void cs_reuse_forget(cs_session *session);
void cs_reuse_take_types(cs_session *session, const cs_step *step, const PGresult *description);
/* Has the job sent again, as text, if its cached statement may be to blame for `error`. */
void cs_reuse_take_error(cs_session *session, const cs_step *step, const cistern_error *error);
void cs_reuse_deallocate(cs_session *session);

/* ---- survey.c: what the catalog says of a statement's names ---- */

typedef struct {
    char all[CS_NAME_LIST_SIZE];  /* an array's text */
    char bare[CS_NAME_LIST_SIZE]; /* those that follow no dot */
    cs_verdict verdict;
    bool recur; /* the session has met the same ones lately */
} cs_names;

static inline bool cs_is_plain(const cs_verdict *verdict, unsigned traits) {
    return verdict->known && !verdict->runs_code && !(traits & (CS_SQL_WRITES | CS_SQL_LEAVES_STATE));
}

/* Fills in the verdict if one is believed, and otherwise leaves it unknown. False if none can be had. */
bool cs_survey_look_up(cs_session *session, const cs_pg_job *job, bool with_literals, cs_names *names,
                       cs_time now);
/* The answer goes to `statement` too, which may be NULL. */
void cs_survey_send(cs_session *session, cs_pg_job *job, const cs_names *names, const cs_prepared *statement,
                    cs_time now);
void cs_survey_take(cs_session *session, const cs_step *step, const PGresult *result);
void cs_survey_take_error(cs_session *session, const cs_step *step, const cistern_error *error);

/* ---- cleaning.c ---- */

/* The statements of a cleaning, with no sync. */
void cs_cleaning_send(cs_session *session);
/* A whole cleaning that nobody waits for, after a rollback if one is asked for. */
void cs_cleaning_start(cs_session *session, bool roll_back, bool discard);
/* Starts one if plain reads alone have run for longer than their verdicts are believed. */
void cs_cleaning_catch_up(cs_session *session, cs_time now);
/* Comes first in a job's commands. */
void cs_cleaning_check(cs_session *session, cs_pg_job *job);
void cs_cleaning_take(cs_session *session, const cs_step *step, const PGresult *result);
void cs_cleaning_send_script(cs_session *session, cs_step step, const char *script);
void cs_cleaning_send_settings(cs_session *session, cs_pg_job *job);

/* ---- pooler.c: behind a pooler that gives each transaction any of the server's sessions ---- */

/* The refusal of what cannot hold there, or NULL. */
cistern_error *cs_pooler_refusal(const cs_session *session, const cs_pg_job *job, cs_sql_summary text);
void cs_pooler_send(cs_session *session, cs_pg_job *job, cs_sql_summary text);
/* Ends any transaction that is `open`, and cleans. It commits only for a job with no error. */
void cs_pooler_end_loan(cs_session *session, cs_pg_job *job, bool open);
/* A backend other than the first shows that the pooler is in transaction mode after all. */
void cs_pooler_note_backend(cs_session *session, const char *pid);
bool cs_pooler_has_changed(const cs_session *session);
/* At the end of a job, or of one that was abandoned. True if it sent more, at whose sync the job ends. */
bool cs_pooler_follow_up(cs_session *session, cs_pg_job *job);
/* Adds the cause to an error that a transaction of cistern's own brought about. */
cistern_error *cs_pooler_explain(const cs_session *session, cistern_error *error);

#endif
