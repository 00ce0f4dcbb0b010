#include "engine/upkeep.h"

#include <errno.h>
#include <search.h>
#include <unistd.h>

#include "base/error.h"
#include "base/process.h"
#include "base/thread.h"
#include "loop/poller.h"

/* In seconds. Many pools that connect at once take a thread for each connection. */
#define SPARE_THREADS_LAST 1.0

enum {
    BELL_TAG = 0,       /* a pool's number is never 0 */
    MAX_HELPERS = 10000 /* all that a worker pool may have, so that one pool's chores leave some for others */
};

typedef struct {
    int poller, bell;
    cistern_workers *helpers;
    cs_heap ticks;
    cs_time asleep_until; /* 0 while the manager is sure to look at `ticks` again */
    /* A tree of the places, by number. A forked child can keep a socket in the poller after its pool is
     * freed, so a tag cannot be an address. */
    void *places;
    uint32_t last_number;
} upkeep;

static cs_place *place_at(const cs_heap_node *node) {
    return CS_CONTAINER(node, cs_place, node);
}

static bool is_due_before(const cs_heap_node *a, const cs_heap_node *b) {
    return place_at(a)->due < place_at(b)->due;
}

static int compare_numbers(const void *a, const void *b) {
    uint32_t first = ((const cs_place *)a)->number, second = ((const cs_place *)b)->number;
    return (first > second) - (first < second);
}

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static upkeep shared = {.poller = -1, .bell = -1};

static cistern_pool *find_locked(uint32_t number) {
    cs_place **found = (cs_place **)tfind(&(cs_place){.number = number}, &shared.places, compare_numbers);
    return found ? CS_CONTAINER(*found, cistern_pool, place) : NULL;
}

/* ---- Coming and going ---- */

cistern_workers *cs_upkeep_new_workers(const char *name, int min, int max, cistern_error **error) {
    cistern_workers_settings settings = {.size = sizeof settings};
    cistern_workers_preset(CISTERN_PRESET_CACHED, &settings);
    settings.min = min;
    settings.max = settings.limit = max;
    settings.queue = MAX_HELPERS; /* each waits for one cancel at a time */
    settings.keep_alive = SPARE_THREADS_LAST;
    cistern_workers *workers = cistern_workers_new(name, &settings, NULL, error);
    if (workers)
        cs_workers_never_defer(workers);
    return workers;
}

/* Descriptors are closed under the lock, so that a fork finds them either open or forgotten. */
static void forget_locked(void) {
    if (shared.poller >= 0)
        close(shared.poller);
    if (shared.bell >= 0)
        close(shared.bell);
    shared = (upkeep){.poller = -1, .bell = -1};
}

static bool begin_locked(void *(*manage)(void *), cistern_error **error) {
    shared.ticks.before = is_due_before;
    if ((shared.poller = cs_poller_new()) < 0 || (shared.bell = cs_bell_new()) < 0)
        return cs_fail_system(error, "make the pool's descriptors", errno);
    int failure = cs_poller_watch(shared.poller, shared.bell, CS_POLL_INPUT, BELL_TAG, false);
    if (failure)
        return cs_fail_system(error, "make the pool's descriptors", failure);
    /* A connection has one chore at a time and each gets a thread, so one that is stuck stops no other. */
    return (shared.helpers = cs_upkeep_new_workers("cistern-helper", 1, MAX_HELPERS, error)) &&
           cs_thread_start("cistern-manager", manage, NULL, error);
}

static bool add_locked(cs_place *place, cistern_error **error) {
    do
        shared.last_number++;
    while (shared.last_number == 0 || find_locked(shared.last_number));
    *place = (cs_place){.number = shared.last_number, .due = CS_NEVER};
    return tsearch(place, &shared.places, compare_numbers) || cs_fail_memory(error);
}

/* Releases the lock. True if no pool is left. */
static bool remove_and_unlock(cs_place *place) {
    cs_heap_remove(&shared.ticks, &place->node);
    tdelete(place, &shared.places, compare_numbers);
    bool is_last = !shared.places;
    cistern_workers *helpers = is_last ? shared.helpers : NULL;
    if (is_last)
        forget_locked();
    pthread_mutex_unlock(&lock);
    cistern_workers_unref(helpers);
    return is_last;
}

bool cs_upkeep_join(cistern_pool *pool, void *(*manage)(void *), cs_threads *threads, cistern_error **error) {
    pthread_mutex_lock(&lock);
    bool is_first = !shared.places;
    if (!add_locked(&pool->place, error) || (is_first && !begin_locked(manage, error))) {
        remove_and_unlock(&pool->place);
        return false;
    }
    threads->helpers = shared.helpers;
    threads->poller = shared.poller;
    pthread_mutex_unlock(&lock);
    return true;
}

bool cs_upkeep_leave(cistern_pool *pool) {
    pthread_mutex_lock(&lock);
    return remove_and_unlock(&pool->place);
}

static void keep_place(void *place) {
    (void)place;
}

/* It has none of the threads, and its pools join afresh. */
static void in_child(void) {
    tdestroy(shared.places, keep_place);
    forget_locked();
}

__attribute__((constructor)) static void register_fork_handlers(void) {
    static cs_fork_handler handler = {.lock = &lock, .in_child = in_child};
    cs_on_fork(CS_FORK_UPKEEP, &handler);
}

/* ---- Ticks and hang-ups ---- */

void cs_upkeep_schedule_locked(cistern_pool *pool, cs_time due) {
    /* A pool that keeps asking for a time in the past must not pass those that are waiting. */
    cs_time now = cs_now();
    due = due < now ? now : due;
    cs_place *place = &pool->place;
    pthread_mutex_lock(&lock);
    if (due < place->due) {
        cs_heap_remove(&shared.ticks, &place->node);
        place->due = due;
        cs_heap_insert(&shared.ticks, &place->node);
    }
    if (due < shared.asleep_until) {
        shared.asleep_until = 0;
        cs_bell_ring(shared.bell);
    }
    pthread_mutex_unlock(&lock);
}

cistern_pool *cs_upkeep_take_due(cs_time now) {
    pthread_mutex_lock(&lock);
    cs_place *first = shared.ticks.root ? place_at(shared.ticks.root) : NULL;
    bool is_due = first && first->due <= now;
    if (is_due) {
        cs_heap_remove(&shared.ticks, &first->node);
        first->due = CS_NEVER;
    }
    pthread_mutex_unlock(&lock);
    return is_due ? CS_CONTAINER(first, cistern_pool, place) : NULL;
}

void cs_upkeep_watch(const cistern_pool *pool, int poller, int fd, uint64_t slot_id) {
    cs_poller_watch(poller, fd, CS_POLL_HANGUP, (uint64_t)pool->place.number << 32 | (uint32_t)slot_id,
                    false);
}

size_t cs_upkeep_wait(cs_hang_up *hang_ups) {
    pthread_mutex_lock(&lock);
    cs_time due = shared.asleep_until = shared.ticks.root ? place_at(shared.ticks.root)->due : CS_NEVER;
    int poller = shared.poller;
    pthread_mutex_unlock(&lock);

    uint64_t tags[CS_POLL_BATCH];
    int count = cs_poller_wait(poller, tags, due < CS_NEVER ? due - cs_now() : CS_NEVER);

    size_t found = 0;
    pthread_mutex_lock(&lock);
    shared.asleep_until = 0;
    for (int i = 0; i < count; i++) {
        cistern_pool *pool = find_locked((uint32_t)(tags[i] >> 32));
        if (pool)
            hang_ups[found++] = (cs_hang_up){pool, (uint32_t)tags[i]};
    }
    pthread_mutex_unlock(&lock);
    return found;
}
