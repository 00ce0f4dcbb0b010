#include "base/process.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "base/time.h"
#include "cistern.h"

/* A name lookup can take far longer, and must not hold up a fork for all that time. */
#define PATIENCE (250 * CS_MILLISECOND)

/* An exit handler may be waiting for a thread to end. */
#define ENDING_PATIENCE (2 * CS_SECOND)

static pthread_mutex_t handlers_lock = PTHREAD_MUTEX_INITIALIZER; /* before every rank */
static cs_fork_handler *handlers[CS_FORK_RANKS];

static atomic_uint epoch = 1;
static atomic_uint news;
static atomic_bool deferred;
static atomic_int blockers; /* threads between cs_fork_block and cs_fork_allow */
static atomic_int stopping; /* forks under way, and the exit */
static _Thread_local bool exiting, ending;
static pthread_key_t ending_key;
static bool has_ending_key;

static void nap(void) {
    struct timespec length = cs_to_timespec(200 * CS_MICROSECOND);
    nanosleep(&length, NULL);
}

static void stop_blockers(void) {
    atomic_fetch_add(&stopping, 1);
    cs_time deadline = cs_now() + PATIENCE;
    while (atomic_load(&blockers) > 0 && cs_now() < deadline)
        nap();
}

void cs_on_fork(cs_fork_rank rank, cs_fork_handler *handler) {
    pthread_mutex_lock(&handlers_lock);
    handler->next = handlers[rank];
    handlers[rank] = handler;
    pthread_mutex_unlock(&handlers_lock);
}

bool cistern_hold_over_forks(void (*lock)(void), void (*unlock)(void)) {
    cs_fork_handler *handler = malloc(sizeof *handler);
    if (!handler)
        return false;
    *handler = (cs_fork_handler){.before = lock, .in_parent = unlock, .in_child = unlock};
    cs_on_fork(CS_FORK_INNERMOST, handler);
    return true;
}

static void before_fork(void) {
    pthread_mutex_lock(&handlers_lock);
    for (int rank = 0; rank < CS_FORK_RANKS; rank++) {
        for (const cs_fork_handler *handler = handlers[rank]; handler; handler = handler->next) {
            if (handler->before)
                handler->before();
            if (handler->lock)
                pthread_mutex_lock(handler->lock);
        }
    }
    stop_blockers();
}

static void after_fork(bool is_child) {
    for (int rank = CS_FORK_RANKS - 1; rank >= 0; rank--) {
        for (const cs_fork_handler *handler = handlers[rank]; handler; handler = handler->next) {
            void (*after)(void) = is_child ? handler->in_child : handler->in_parent;
            if (handler->lock)
                pthread_mutex_unlock(handler->lock);
            if (after)
                after();
        }
    }
    pthread_mutex_unlock(&handlers_lock);
}

static void in_parent(void) {
    atomic_fetch_sub(&stopping, 1);
    after_fork(false);
}

static void in_child(void) {
    atomic_fetch_add(&epoch, 1);
    atomic_store(&deferred, false);
    atomic_store(&blockers, 0);
    atomic_store(&stopping, 0);
    after_fork(true);
}

static void block(cs_time deadline) {
    for (;;) {
        atomic_fetch_add(&blockers, 1);
        if (atomic_load(&stopping) == 0 || exiting || ending || cs_now() >= deadline)
            return;
        atomic_fetch_sub(&blockers, 1);
        nap();
    }
}

void cs_fork_block_to_end(void) {
    if (has_ending_key && pthread_setspecific(ending_key, &ending_key) == 0) {
        block(cs_now() + ENDING_PATIENCE);
        ending = true;
    }
}

/* A thread's destructors run in rounds. This one asks for a second, which follows all of the first. */
static void at_thread_end(void *round) {
    if (round != &ending_key || pthread_setspecific(ending_key, &ending) != 0)
        cs_fork_allow();
}

__attribute__((constructor)) static void register_fork_handlers(void) {
    pthread_atfork(before_fork, in_parent, in_child);
    has_ending_key = pthread_key_create(&ending_key, at_thread_end) == 0;
}

unsigned cs_fork_epoch(void) {
    return atomic_load_explicit(&epoch, memory_order_relaxed);
}

bool cs_threads_deferred(void) {
    return atomic_load(&deferred);
}

void cistern_defer_threads(bool defer) {
    atomic_store(&deferred, defer);
}

void cs_fork_block(void) {
    block(CS_NEVER);
}

void cs_fork_allow(void) {
    atomic_fetch_sub(&blockers, 1);
}

static void at_exit(void) {
    exiting = true;
    stop_blockers();
}

void cs_hold_blockers_at_exit(void) {
    atexit(at_exit);
}

void cs_count_news(void) {
    atomic_fetch_add(&news, 1);
}

unsigned cs_news(void) {
    return atomic_load(&news);
}
