/* What callers are counted under: clients, kinds, work and keys. Each has a table whose memory is bounded,
 * however many names there are. */
#ifndef CS_POOL_ACCOUNTS_H
#define CS_POOL_ACCOUNTS_H

#include "pool/queue.h"
#include "pool/table.h"
#include "pool/tallies.h"

/* A rule in force. */
struct cs_group {
    cs_lane lane;
    cs_time log_period_end;
    int logged;
    uint64_t suppressed;
};

typedef struct {
    cs_rules rules;
    cs_group *groups; /* one for each rule, and one more for the clients that none covers */
} cs_rulebook;

struct cs_client {
    cs_entry entry;
    cs_lane *lane;                /* its rule's, or `own_lane` */
    cistern_client_info *figures; /* `own_figures`, or those of all the clients that have none */
    bool has_own_rule;
    bool has_called;
    cs_time heavy_until; /* a while after it last had several callers at once */
    cs_time log_after;
    cs_lane own_lane;
    cistern_client_info own_figures;
};

typedef struct {
    cs_rulebook book;
    int64_t reserved; /* the sum of the reserves */
    bool has_ranks;   /* some rule has a reserve or a priority */
    size_t tracked;
    cs_client unnamed;
    cistern_client_info others;
    cs_table table;
} cs_clients;

/* What an operator sees, and what has a fair share. */
struct cs_kind {
    cs_entry entry;
    bool is_client;
    uint64_t served_turn; /* a ticket, drawn when it was last served from the queue */
    cs_time counted_at;   /* the time up to which `figures.busy_seconds` goes */
    uint64_t last_work;   /* the hash of its latest caller's statement or place */
    cs_time mixed_until;
    cistern_kind_info figures;
    cs_tally tally;
    cs_habits habits;
    cs_verdict verdict;
    struct cs_recent_keys *recent_keys; /* or NULL; only while the pool tallies */
};

typedef struct {
    cs_kind others;
    bool tallies; /* see cs_pool_tally */
    cs_table table;
} cs_kinds;

/* Why work was last held back. It is zeroed when the work may go on. */
typedef struct {
    int64_t room;
    int64_t free, lane_busy; /* as they were then */
    cs_time until;
    bool as_suspect, though_sound;
} cs_last_restraint;

/* Calls that can be expected to take alike: one statement or place, for one client or hot key or for all the
 * rest. */
struct cs_work {
    cs_entry entry;
    uint64_t statement;             /* the same in all the parts of one statement or place */
    cs_group *group;                /* of the rule that has its name, or NULL */
    uint64_t tables, latest_tables; /* of all its statements, and of the last that was sent; see cs_waiter */
    /* Its connections. */
    int64_t busy;
    int64_t taken;      /* since it last released one */
    uint64_t since_sum; /* of their `since`, modulo 2^64 */
    cs_time hold;       /* a moving average, or a guess until `released_at` is set */
    cs_time best_hold;  /* the same, but quick to fall and very slow to rise */
    cs_time released_at;
    cs_time overloaded_until;
    /* Its callers, since it was last silent for long. */
    int64_t arrivals, priority;
    const cs_lane *lane; /* the last one's. It is only compared, as it may be gone */
    double recent;       /* their count, fading with time */
    cs_time first_at, last_at, longest_gap;
    cs_time overlapped_at; /* when one last came while a connection was lent */
    /* Its place in the queue. */
    cs_heap lines; /* those that no cap holds back, the most deserving first */
    cs_link backlog_link;
    uint64_t served_turn; /* as a kind's */
    cs_last_restraint restraint;
    bool of_key;
    bool shares; /* its last caller could share a connection */
};

typedef struct {
    cs_work others;
    cs_time slow_release_at; /* when slow work last gave a connection back */
    cs_time first_hold;      /* of the statement or place that was new last */
    cs_time guess;           /* at the hold of the next */
    cs_table table;
} cs_works;

struct cs_key {
    cs_entry entry;
    int64_t busy;
    int64_t admitted; /* its waiters that have gone on to wait for a connection, and hold a place */
    cs_line line;     /* the others */
    cs_link hot_link; /* among the hot keys, which each hold a reference */
    cs_time since, crowded_until;
    uint64_t acquired, released, refused;
    double hold_seconds;
};

typedef struct {
    cs_link hot; /* from the one that was last crowded longest ago */
    int hot_count;
    cs_table table;
} cs_keys;

/* Of work that has demand. */
static inline cs_line *cs_work_first_line(const cs_work *work) {
    return CS_CONTAINER(work->lines.root, cs_line, by_merit);
}

/* accounts.c */
/* Finds what the waiter is counted under. On failure its account has what was found, and must be closed. */
bool cs_account_open(cs_pool *pool, cs_waiter *waiter, cistern_error **error);
void cs_account_close(cs_pool *pool, cs_account *account);
/* Sets its lane by the rules in force. */
void cs_account_bind(cs_account *account);

/* clients.c */
/* Takes `rules` over, whether or not it succeeds. */
bool cs_rulebook_make(cs_rulebook *book, cs_rules *rules);
void cs_rulebook_free(cs_rulebook *book);
/* The group of the rule that has exactly this name, or NULL. */
cs_group *cs_rulebook_find(const cs_rulebook *book, const char *name);
/* Starts afresh under the rules in force, without freeing any client. */
void cs_clients_init(cs_pool *pool);
/* Takes `book` over, and moves every lease and waiter under it. */
void cs_clients_install(cs_pool *pool, const cs_rulebook *book);
/* A new reference, or NULL. */
cs_client *cs_client_find(cs_pool *pool, const char *name, cistern_error **error);
void cs_client_drop(cs_pool *pool, cs_client *client);

/* kinds.c */
void cs_kinds_init(cs_kinds *kinds);
/* A new reference. Without room, it is to the kind that stands for all others. */
cs_kind *cs_kind_find(cs_pool *pool, cs_name name, bool is_client);
void cs_kind_arrive(cs_kind *kind, uint64_t work, cs_time now);
void cs_kind_add_busy(cs_kind *kind, int change, cs_time now);

/* tallies.c */
void cs_tally_arrival(cs_pool *pool, const cs_waiter *waiter);
/* The kind is about to be forgotten, so what it has had since the last reading goes to the others. */
void cs_tally_evict(cs_pool *pool, cs_kind *kind);
void cs_tallies_free(cs_kinds *kinds);

/* work.c */
void cs_works_init(cs_works *works);
/* A new reference, as for a kind. */
cs_work *cs_work_find(cs_pool *pool, cs_name name);
/* Exchanges a reference to `whole` for one to the part of it that is a client's or a key's. */
cs_work *cs_work_part(cs_pool *pool, cs_work *whole, const cs_client *client, const cs_key *key);
void cs_work_arrive(cs_pool *pool, cs_work *work, const cs_lane *lane);
void cs_work_take(cs_work *work, const cs_slot *slot);
/* Undoes cs_work_take, before the slot's `since` changes. */
void cs_work_return(cs_work *work, const cs_slot *slot);
void cs_work_note_hold(cs_pool *pool, cs_work *work, cs_time held);
/* How long its calls take now: as they lately did, or as long as those that are stuck have been. */
cs_time cs_work_pace(const cs_pool *pool, const cs_work *work);
/* Arrivals a second. */
double cs_work_rate(const cs_work *work, cs_time now);
/* Whether more of it is to be expected. Work that has no steady record is not, once it has been silent for
 * `patience`. */
bool cs_work_is_expected(const cs_work *work, cs_time patience, cs_time now);

/* keys.c */
void cs_keys_init(cs_keys *keys);
/* A new reference, or NULL. */
cs_key *cs_key_find(cs_pool *pool, const char *text, size_t length, cistern_error **error);
void cs_key_drop(cs_pool *pool, cs_key *key);

static inline bool cs_key_is_crowded(const cs_key *key, cs_time now) {
    return now < key->crowded_until || key->line.waiting > 0;
}

/* Whether it is among the few crowded keys that are kept, and known each by itself. */
static inline bool cs_key_is_hot(const cs_key *key) {
    return !cs_list_empty(&key->hot_link);
}

#endif
