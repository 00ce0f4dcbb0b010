/* What each kind did between two readings, for a recording. No count is lost when a kind is forgotten. */
#ifndef CS_POOL_TALLIES_H
#define CS_POOL_TALLIES_H

#include "pool/pool.h"

#define CS_OTHERS "(other)"

typedef struct {
    uint64_t arrivals, released, timeouts, rejected, errors, query_timeouts, keyed;
    int64_t busy, waiting;                              /* at the reading */
    double hold_seconds, hold_squares, service_seconds; /* of those released */
    double company, company_squares, company_holds;     /* of those too: see cs_account */
    double busy_seconds, wait_seconds;
    cs_time least_hold, longest_wait;
    double hot;      /* arrivals for a key that occurs often among the kind's latest */
    double hot_keys; /* how many equally busy keys would be as concentrated as those */
} cs_tally;

/* Of a kind's latest caller. A timeout is 0 unless the caller had its own. */
typedef struct {
    cs_time acquire_timeout, query_timeout;
    bool is_named; /* some caller had a client's name, though the kind is a statement or a place */
} cs_habits;

/* The server's, on a statement. Text that is not SQL has no telling where its literals end. */
typedef enum {
    CS_VERDICT_NONE,
    CS_VERDICT_NEEDLESS, /* none yet, but it has too few strings for a stray quote to bare one's words */
    CS_VERDICT_INVALID,
    CS_VERDICT_VALID
} cs_verdict;

typedef struct {
    char text[CISTERN_TEXT_SIZE + 1];
    char range[CISTERN_NAME_SIZE]; /* the name of the rule that covers the client's address, or empty */
    bool is_client;
    cs_verdict verdict;
} cs_kind_name;

typedef struct {
    cs_kind_name name;
    cs_habits habits;
    cs_tally tally;
} cs_kind_tally;

typedef struct {
    const char *shape;
    cs_verdict verdict;
    cistern_code code;
    cs_time duration;
} cs_ending;

/* Starts from nothing, or stops. Arrivals and keys are tallied only in between. */
void cs_pool_tally(cs_pool *pool, bool on, cs_time now);
/* Gives those that have anything to show, and starts again from nothing. Unless it `is_last`, a statement
 * whose first call has just come is left for the next reading, by when it will have a verdict. */
size_t cs_pool_take_tallies(cs_pool *pool, cs_kind_tally out[CISTERN_MAX_KINDS], bool is_last, cs_time now);
/* A statement has ended on a busy slot. `waiter` is its own, or NULL on a lease. */
void cs_tally_statement(cs_slot *slot, cs_waiter *waiter, const cs_ending *ending);
/* Of the slot's holder. False if that is housekeeping, or nobody. */
bool cs_pool_name_kind(const cs_pool *pool, const cs_slot *slot, cs_kind_name *name);
void cs_tally_add(cs_tally *sum, const cs_tally *more);

static inline void cs_tally_wait(cs_tally *tally, cs_time waited) {
    tally->wait_seconds += (double)waited * 1e-9;
    tally->longest_wait = waited > tally->longest_wait ? waited : tally->longest_wait;
}

static inline void cs_tally_hold(cs_tally *tally, cs_time held, const cs_account *account) {
    double seconds = (double)held * 1e-9, company = (double)account->company;
    tally->least_hold = tally->released++ > 0 ? cs_earlier(tally->least_hold, held) : held;
    tally->hold_seconds += seconds;
    tally->hold_squares += seconds * seconds;
    tally->service_seconds += (double)cs_earlier(account->service, held) * 1e-9;
    tally->company += company;
    tally->company_squares += company * company;
    tally->company_holds += company * seconds;
}

#endif
