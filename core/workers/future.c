/* Ending futures, and waiting for them.
 *
 * Most futures end before anybody waits, so a future has no lock of its own. A waiter sets WATCHED under
 * the one lock here, and only a future with that bit takes the lock as it ends.
 */
#include "workers/future.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/process.h"
#include "base/thread.h"

enum {
    DONE = 1,
    WATCHED = 2
};

typedef struct cs_watcher {
    struct cs_watcher *next;
    /* With `notify` the watcher is on the heap. Without, it is a blocked thread's, and `context` is the
     * condition that it sleeps on. */
    void (*notify)(void *context);
    void *context;
} watcher;

static pthread_mutex_t watch_lock = PTHREAD_MUTEX_INITIALIZER;

__attribute__((constructor)) static void keep_lock_over_forks(void) {
    static cs_fork_handler handler = {.lock = &watch_lock};
    cs_on_fork(CS_FORK_FUTURES, &handler);
}

cistern_future *cs_future_new(cistern_future *spare, cistern_error **error) {
    cistern_future *future = spare ? spare : malloc(sizeof *future);
    if (!future) {
        cs_fail_memory(error);
        return NULL;
    }
    *future = (cistern_future){.references = 2, .epoch = cs_fork_epoch()};
    return future;
}

bool cs_future_is_abandoned(const cistern_future *future) {
    return atomic_load(&future->references) == 1 && !(atomic_load(&future->state) & WATCHED);
}

void cs_future_discard(cistern_future *future) {
    cistern_error_free(future->error);
    free(future);
}

cistern_future *cistern_future_ref(cistern_future *future) {
    atomic_fetch_add_explicit(&future->references, 1, memory_order_relaxed);
    return future;
}

void cistern_future_unref(cistern_future *future) {
    if (!future || atomic_fetch_sub(&future->references, 1) != 1)
        return;
    if (future->release)
        future->release(future->argument);
    cs_future_discard(future);
}

void *cistern_future_argument(const cistern_future *future) {
    return future->argument;
}

static bool has_ended(const cistern_future *future) {
    return atomic_load(&future->state) & DONE;
}

bool cistern_future_done(const cistern_future *future) {
    return has_ended(future) || future->epoch != cs_fork_epoch();
}

static void tell_watchers(cistern_future *future) {
    watcher *calls = NULL;
    pthread_mutex_lock(&watch_lock);
    while (future->watchers) {
        watcher *one = future->watchers;
        future->watchers = one->next;
        if (one->notify) {
            one->next = calls;
            calls = one;
        } else {
            pthread_cond_signal(one->context);
        }
    }
    pthread_mutex_unlock(&watch_lock);
    while (calls) {
        watcher call = *calls;
        free(calls);
        call.notify(call.context);
        calls = call.next;
    }
}

void cs_future_end(cistern_future *future) {
    if (atomic_fetch_add(&future->state, DONE) & WATCHED)
        tell_watchers(future);
    cistern_future_unref(future);
}

/* True if the future is not done, and will take the lock when it ends. */
static bool mark_watched_locked(cistern_future *future) {
    return future->epoch == cs_fork_epoch() && !(atomic_fetch_or(&future->state, WATCHED) & DONE);
}

bool cs_future_pin_workers(cistern_future *future, void (*pin)(cistern_workers *workers)) {
    pthread_mutex_lock(&watch_lock);
    bool pinned = future->workers && mark_watched_locked(future);
    if (pinned)
        pin(future->workers);
    pthread_mutex_unlock(&watch_lock);
    return pinned;
}

static bool add_watcher_locked(cistern_future *future, watcher *one) {
    if (!mark_watched_locked(future))
        return false;
    one->next = future->watchers;
    future->watchers = one;
    return true;
}

static watcher *remove_watcher_locked(cistern_future *future, void (*notify)(void *), const void *context) {
    if (future->epoch != cs_fork_epoch())
        return NULL;
    for (watcher **at = &future->watchers; *at; at = &(*at)->next) {
        watcher *one = *at;
        if (one->notify == notify && one->context == context) {
            *at = one->next;
            return one;
        }
    }
    return NULL;
}

bool cistern_future_watch(cistern_future *future, void (*notify)(void *context), void *context,
                          cistern_error **error) {
    watcher *one = malloc(sizeof *one);
    if (!one)
        return cs_fail_memory(error);
    *one = (watcher){.notify = notify, .context = context};
    pthread_mutex_lock(&watch_lock);
    bool added = add_watcher_locked(future, one);
    pthread_mutex_unlock(&watch_lock);
    if (!added) {
        free(one);
        notify(context);
    }
    return true;
}

bool cistern_future_unwatch(cistern_future *future, void (*notify)(void *context), void *context) {
    pthread_mutex_lock(&watch_lock);
    watcher *one = remove_watcher_locked(future, notify, context);
    pthread_mutex_unlock(&watch_lock);
    bool found = one != NULL;
    free(one);
    return found;
}

static size_t first_done(cistern_future *const *futures, size_t count) {
    size_t i = 0;
    while (i < count && !cistern_future_done(futures[i]))
        i++;
    return i;
}

/* Returns the position of a future that is done, or `count` at the deadline. */
static size_t block(cistern_future *const *futures, watcher *watchers, size_t count, cs_time deadline) {
    pthread_cond_t woken;
    cs_cond_init(&woken);
    pthread_mutex_lock(&watch_lock);
    for (size_t i = 0; i < count; i++) {
        watchers[i] = (watcher){.context = &woken};
        add_watcher_locked(futures[i], &watchers[i]);
    }
    bool in_time = true;
    while (in_time && first_done(futures, count) == count)
        in_time = cs_cond_wait_until(&woken, &watch_lock, deadline);
    for (size_t i = 0; i < count; i++)
        remove_watcher_locked(futures[i], NULL, &woken);
    pthread_mutex_unlock(&watch_lock);
    pthread_cond_destroy(&woken);
    return first_done(futures, count);
}

static cs_time deadline_after(double timeout) {
    return cs_after(cs_now(), cs_from_seconds(timeout));
}

static bool wait_until(cistern_future *future, cs_time deadline) {
    watcher one;
    return cistern_future_done(future) || (cs_now() < deadline && block(&future, &one, 1, deadline) == 0);
}

bool cistern_future_wait(cistern_future *future, double timeout, cistern_error **error) {
    static const char *const reasons[] = {
        [CS_CANCELLED_BY_CALLER] = "the task was cancelled",
        [CS_CANCELLED_FOR_ROOM] = "the task was dropped from a full queue to make room for a newer one",
        [CS_CANCELLED_BY_SHUTDOWN] = "the task was cancelled because its workers were closed",
        [CS_CANCELLED_BY_FORK] = "the task belongs to the process that this one was forked from",
    };
    if (!cistern_future_done(future) && !wait_until(future, deadline_after(timeout)))
        return cs_fail(error, CISTERN_PENDING, "the task is not done after %g s", timeout);
    if (!has_ended(future))
        return cs_fail(error, CISTERN_CANCELLED, "%s", reasons[CS_CANCELLED_BY_FORK]);
    if (future->error)
        return cs_fail_with(error, cs_error_copy(future->error));
    return !future->cancelled || cs_fail(error, CISTERN_CANCELLED, "%s", reasons[future->cancelled]);
}

bool cistern_future_wait_all(cistern_future *const *futures, size_t count, double timeout,
                             cistern_error **error) {
    cs_time deadline = deadline_after(timeout);
    size_t pending = 0;
    /* The last tends to end last, so that one sleep serves for all. */
    for (size_t i = count; i-- > 0;)
        pending += !wait_until(futures[i], deadline);
    return pending == 0 || cs_fail(error, CISTERN_PENDING, "%zu of %zu tasks are not done after %g s",
                                   pending, count, timeout);
}

bool cistern_future_wait_any(cistern_future *const *futures, size_t count, double timeout, size_t *index,
                             cistern_error **error) {
    if (count == 0)
        return cs_fail(error, CISTERN_INVALID, "there is no future to wait for");
    *index = first_done(futures, count);
    if (*index < count)
        return true;
    watcher *watchers = calloc(count, sizeof *watchers);
    if (!watchers)
        return cs_fail_memory(error);
    *index = block(futures, watchers, count, deadline_after(timeout));
    free(watchers);
    return *index < count ||
           cs_fail(error, CISTERN_PENDING, "none of %zu tasks is done after %g s", count, timeout);
}
