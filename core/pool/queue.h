/* The queue's parts. A waiter stands in one line: its key's, and then the one for its lane and work. */
#ifndef CS_POOL_QUEUE_H
#define CS_POOL_QUEUE_H

#include "base/heap.h"
#include "options/rules.h"
#include "pool/pool.h"

typedef struct cs_group cs_group;

/* The callers that share one rule's cap. Without rules there is a single lane. */
struct cs_lane {
    const cs_rule *rule;
    cs_group *group;
    int64_t cap;
    int64_t busy, waiting;
    int64_t admitted; /* those waiters that no key holds back */
    cs_link lines;
    int64_t merit; /* as its lines have it */
    /* What this lane last added to the queue's sums. */
    int64_t demand, capped, unmet, claiming;
};

/* First come, first served. */
struct cs_line {
    cs_link waiters;
    int64_t waiting;
    cs_work *work; /* NULL in a key's */
    cs_link link;  /* among its lane's, or the spare ones */
    cs_link owned; /* in `all_lines` */
    int64_t merit; /* what its rule makes it worth: higher is served first */
    cs_heap_node by_merit, by_age, by_excess;
    /* How fast it has moved since it was last empty, over the current and the previous period. */
    cs_time backlog_since, moved_at, period_start, previous_start;
    int64_t served, previously_served;
    cs_time unsettled_until; /* a while after a stall of its own, unless it has emptied since */
    cs_time shedding_until;  /* a little after its latest early refusal */
    cs_time shed_patience;   /* the time that the refused caller had */
};

/* The bits of a merit above a rule's priority. */
enum {
    CS_MERIT_CLAIMS = 1 << 22,
    CS_MERIT_UNCAPPED = 1 << 23
};

typedef struct {
    cs_link arrivals; /* every waiter but the internal ones */
    cs_link internal;
    int64_t waiting, internal_waiting;
    int64_t demand;    /* waiters that no cap or key holds back */
    int64_t capped;    /* those that a cap does */
    int64_t unmet;     /* reserved connections that their clients are not using */
    int64_t claiming;  /* waiters that those are for */
    int64_t room;      /* connections that waiters were last told to leave to other work */
    cs_link backlog;   /* the work that has demand */
    cs_heap by_age;    /* the lines that have demand */
    cs_heap by_excess; /* all lines, the first to lose a waiter at the top */
    /* There is a line for each waiter, in use or spare, so that one can always move on without memory. */
    cs_link spare_lines;
    cs_link all_lines;
    int64_t line_count;
    uint64_t tickets;
    int passed_over;         /* connections lent since the oldest waiter had a turn */
    cs_time moved_at;        /* when a waiter last got a connection */
    cs_time unsettled_until; /* as a line's, after a stall of the whole pool */
    cs_time next_look;       /* for connections that are stuck */
} cs_queue;

static inline bool cs_lane_capped(const cs_lane *lane) {
    return lane->busy >= lane->cap;
}

static inline bool cs_lane_claims(const cs_lane *lane) {
    return lane->busy < lane->rule->reserve;
}

static inline cs_waiter *cs_line_head(const cs_line *line) {
    return CS_CONTAINER(line->waiters.next, cs_waiter, line_link);
}

/* lines.c */
void cs_lane_init(cs_lane *lane, cs_group *group, const cs_rule *rule);
/* Must follow each change of a lane's counts. */
void cs_lane_update(cs_queue *queue, cs_lane *lane);
void cs_lines_init(cs_queue *queue);
void cs_work_init_lines(cs_work *work);
/* Makes sure of a line for one more waiter. False without memory. */
bool cs_lines_reserve(cs_queue *queue);
/* Frees spare lines, down to one for each of `waiters`. */
void cs_lines_trim(cs_queue *queue, int64_t waiters);
void cs_lines_free(cs_queue *queue);
/* The line for the account's lane and work, which the caller must then join. */
cs_line *cs_line_for(cs_queue *queue, const cs_account *account);
void cs_line_join(cs_pool *pool, cs_line *line, cs_waiter *waiter);
void cs_line_leave(cs_pool *pool, cs_waiter *waiter, bool served);
void cs_line_restart_clock(cs_line *line, cs_time now);
/* Callers served a second while it has been backed up, or 0 if too few were to tell. */
double cs_line_rate(const cs_line *line, cs_time now);
/* Puts a waiter last in a list, or back in its place. `offset` is of its link. */
void cs_waiter_insert(cs_link *list, cs_waiter *waiter, size_t offset, bool is_returning);

/* stalls.c */
/* Sets `unsettled_until` if the line or the pool is stalled. For a waiter that has just joined the line, or
 * is about to be served from it. */
void cs_look_for_stall(cs_pool *pool, cs_line *line, const cs_waiter *waiter);

/* queue.c */
void cs_queue_init(cs_queue *queue);
/* Whether a new caller with this key, which may be NULL, can go on to ask for a connection. */
bool cs_queue_key_is_open(const cs_pool *pool, const cs_key *key);
/* For a caller that its key no longer holds back, once. */
void cs_queue_note_arrival(cs_pool *pool, cs_account *account);
/* Follows cs_lines_reserve. */
void cs_queue_add(cs_pool *pool, cs_waiter *waiter, bool admitted);
void cs_queue_remove(cs_pool *pool, cs_waiter *waiter, bool served);
/* Lets those in the key's line go on that may. Must follow each change of the key's counts. */
void cs_queue_admit_next(cs_pool *pool, cs_key *key);
/* Returns an admitted waiter to its key's line, if the key has all its connections by now. */
bool cs_queue_send_back(cs_pool *pool, cs_waiter *waiter);
/* Takes every waiter out of its lane, and puts it back once the lanes have been made anew. */
void cs_queue_leave_lanes(cs_pool *pool);
void cs_queue_rejoin_lanes(cs_pool *pool);
/* The line whose turn it is to take a connection, or to share one; or NULL. Its lane may be crowded. */
cs_line *cs_queue_next(cs_pool *pool, bool to_share);
/* The line that should lose a waiter to make room for one in `line`, or NULL. */
cs_line *cs_queue_victim(const cs_queue *queue, const cs_line *line);

/* fairness.c */
/* How long the waiter may be passed over before that counts as starving. */
cs_time cs_bearable_wait(const cs_waiter *waiter);
/* 0 if the waiter may take a connection, or else how many it must leave to other work. */
int64_t cs_restraint(cs_pool *pool, const cs_waiter *waiter);

#endif
