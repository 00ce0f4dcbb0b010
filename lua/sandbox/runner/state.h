/* The runner: a pool's policy thread, and what it shares with those who set it up and read it.
 *
 * A pool with no policy gets a watcher when a caller wants its lock waits: a runner with no settings, whose
 * thread only follows those, and ends once they are no longer wanted.
 *
 * One lock guards every runner, and is taken across a fork, so a child finds each of them whole. No other is
 * taken while it is held, so it can be taken under any of the pool's locks.
 */
#ifndef CSL_RUNNER_STATE_H
#define CSL_RUNNER_STATE_H

#include "sandbox/runner/params.h"
#include "sandbox/runner/phrases.h"
#include "sandbox/schedule.h"

#define CSL_SERVER_TIMEOUT 1.0 /* for each question to the server */
#define CSL_ROOM_EVERY 5.0
#define CSL_AFTER_REFUSAL 300.0

/* Times are on the cistern_now clock. */
typedef struct {
    csl_locks found;
    double known_until;
    bool has_news; /* for the thread: waits have begun or ended */
    bool is_looking;
    double began, pause; /* the latest look, and the time from that to the next */
    double calm_pause;   /* the least of that for a pool with no symptoms, after one that found waits */
    double refused_until;
    double wanted_until; /* by a caller, whether or not there is a script */
} csl_lock_watch;

typedef struct {
    atomic_int references; /* the attachment, the threads, and callers */
    bool is_watcher;       /* constant */

    /* Under the lock. */
    pid_t started_in;
    pthread_cond_t changed; /* only in that process */
    bool stopping;
    bool is_watching; /* a watcher has its thread */
    uint64_t version; /* of the fields from here to `incoming`; the thread never changes it */
    cistern_policy_status status;
    double interval;
    char *params, *server_params;
    cistern_workers *workers;
    csl_script *script;   /* the one in use, which a forked child loads afresh */
    csl_policy *incoming; /* a caller's load of it, for the thread to take: another load could fail */
    csl_windows windows;
    uint64_t given_problem; /* a hash of why the path that a caller last gave did not load, or 0 */
    cistern_policy_decision history[CISTERN_POLICY_DECISIONS];
    uint64_t decisions;
    csl_lock_watch lock_watch;

    /* The thread's. Like the pool's own settings, they last over a fork. */
    bool has_decided;
    int decided_min, decided_max; /* or CISTERN_KEEP */
} csl_runner;

/* The thread's own. Times are on the cistern_now clock. */
typedef struct {
    csl_runner *runner;
    cistern_pool *pool;

    /* Copies of the runner's settings, as of `version`. */
    uint64_t version;
    char path[sizeof((cistern_policy_status *)NULL)->path];
    csl_params params;
    cistern_workers *workers;
    bool dry_run;

    csl_policy *policy;
    csl_schedule schedule;
    csl_reading before, after;
    double next_run, next_poll, next_count, next_windows;

    bool is_fresh;                  /* the script has not yet had a decision applied */
    uint64_t fingerprint;           /* of the latest decision */
    bool failed;                    /* the latest run did, or its decision was refused */
    char window[CISTERN_NAME_SIZE]; /* that the latest run followed, or empty */
    char misfit[sizeof((cistern_policy_status *)NULL)->error]; /* why a parameter is ignored, or empty */

    /* What the script has been shown. */
    struct {
        bool keys;
        csl_phrases names;  /* of kinds and of blockers */
        csl_phrases values; /* of parameters */
        bool has_all_values;
    } shown;

    struct {
        uint64_t seen, acted_on; /* hashes of what it read as, or of why it could not be read */
        double stable_at;        /* if it still reads as `seen` */
        bool was_readable;
        char problem[sizeof((cistern_policy_status *)NULL)->error];
        double next_reminder;
    } file;

    struct {
        bool is_measured;
        int64_t capacity;  /* how many connections of this pool it would accept */
        uint64_t acquired; /* the pool's count of leases when that was measured */
        int64_t peers;     /* counted since the latest run, or CSL_UNKNOWN */
        double next, refused_until, alone_until;
        uint64_t failures;     /* the pool's refusals and timeouts, when lock waits were last considered */
        double recovered_at;   /* when it will count as over its symptoms of them, or INFINITY */
        double followed_until; /* after which it is too idle to follow them */
    } server;
} csl_thread;

/* state.c */
extern pthread_mutex_t csl_runners_lock;
void csl_runner_unref(csl_runner *runner);
/* Makes a script the one in use. */
void csl_runner_use_locked(csl_runner *runner, csl_script *script, const csl_windows *windows);
/* `runner` may be NULL. False if there is no memory, and then `params` is empty. */
bool csl_params_copy(csl_params *params, csl_runner *runner, cistern_pool *pool);
/* Frees a policy whose calendar sets what the pool would refuse, and returns NULL. Takes NULL. */
csl_policy *csl_keep_if_suited(csl_policy *policy, cistern_pool *pool, bool has_workers,
                               cistern_error **error);
/* Tells the pool's recording which script is in use. */
void csl_record_script(csl_runner *runner, cistern_pool *pool);
void csl_emit_message(cistern_pool *pool, cistern_event_type type, const char *message);
/* Puts it in the status, with the state of the file and the open window; empty for none. */
void csl_thread_show_problem(const csl_thread *thread, const char *problem);
/* The same, with a `policy_error` event. */
void csl_thread_report(const csl_thread *thread, const char *problem);

/* thread.c: the thread takes a reference to the runner. */
bool csl_thread_start(csl_runner *runner, cistern_pool *pool, cistern_error **error);

/* apply.c */
bool csl_apply_decision(csl_thread *thread, csl_decision *decision, double time, cistern_error **error);

/* reload.c: gives the policy that has replaced the one in use, or NULL. It may bring `next_poll` forward. */
csl_policy *csl_reload_if_edited(csl_thread *thread, double now);

/* server.c: these ask only if that is due, and can be done without opening a connection. */
void csl_server_measure_room(csl_thread *thread);
void csl_server_count_peers(csl_thread *thread);
/* The last room, corrected for what the pool has opened or closed since. A count of peers is given once. */
void csl_server_fill_in(csl_thread *thread, csl_observation *seen);
/* Whether the server does not have what a question reads, or forbids it. */
bool csl_server_refuses(const cistern_error *error);
/* Whether a question would make the pool open a connection. */
bool csl_server_would_open(const cistern_stats *stats);
/* The caller frees the list. */
cistern_connection_info *csl_server_list_connections(cistern_pool *pool, const cistern_stats *stats,
                                                     size_t *count);

/* privacy.c */
void csl_note_shown(csl_thread *thread, const csl_observation *seen);
/* The `visit` of a survey, whose context is the thread. */
void csl_note_param(void *context, const char *text, bool is_key);
bool csl_problem_is_private(const csl_thread *thread, const char *problem);
/* These two need a script. */
bool csl_text_is_private(const csl_thread *thread, const char *text);
bool csl_rule_is_private(const csl_thread *thread, const char *name);
/* Tells the pool's recording of the open window, and what it may keep of a reason or a problem. */
void csl_record_run(const csl_thread *thread, const char *text);

/* lock_watch.c */
void csl_lock_watch_poll(csl_thread *thread, const cistern_stats *stats);
/* Takes what the server said beside its room. */
void csl_lock_watch_note(csl_thread *thread, const cistern_stats *stats, bool may_have_waits);
/* False if they are unknown. For any thread. */
bool csl_lock_watch_read(csl_runner *runner, csl_locks *locks);

#endif
