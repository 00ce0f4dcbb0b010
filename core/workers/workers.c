/* A worker pool's life: making it, its lock, starting again after a fork, statistics, and shutting down.
 * Its threads are detached, and whoever leaves last frees it, so nothing here ever waits for a task. */
#include <sched.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/process.h"
#include "base/sized.h"
#include "base/text.h"
#include "base/thread.h"
#include "workers/executor.h"

/* ---- The lock ---- */

static void reset(cistern_workers *workers) {
    cs_workers_state *s = &workers->s;
    *s = (cs_workers_state){.lock = PTHREAD_MUTEX_INITIALIZER, .timers.before = cs_job_before};
    cs_cond_init(&s->timers_changed);
    cs_job_queue_init(&s->queue, workers->settings.order);
    cs_link *lists[] = {&s->ready, &s->idle, &s->lobby, &s->timed, &s->endings, &s->to_wake, &s->inbox.jobs};
    for (size_t i = 0; i < CS_COUNT(lists); i++)
        cs_list_init(lists[i]);
    atomic_store(&workers->pins, 1);
}

/* The parent's threads may have been anywhere at the fork, so the child reads nothing that they guarded and
 * frees nothing. The epoch is stored doubled, and is odd while one of the child's threads does the reset. */
void cs_workers_start_afresh(cistern_workers *workers) {
    unsigned wanted = cs_fork_epoch() * 2, seen;
    while ((seen = atomic_load_explicit(&workers->epoch, memory_order_acquire)) != wanted) {
        if (seen != wanted + 1 && atomic_compare_exchange_strong(&workers->epoch, &seen, wanted + 1)) {
            reset(workers);
            atomic_store(&workers->epoch, wanted);
        } else {
            sched_yield();
        }
    }
}

void cs_workers_lock(cistern_workers *workers) {
    cs_workers_follow_fork(workers);
    pthread_mutex_lock(&workers->s.lock);
    if (workers->s.inbox_is_open)
        cs_workers_empty_inbox_locked(workers, true);
}

/* Empties the list into a chain that ends with NULL. */
static cs_link *detach(cs_link *list) {
    if (cs_list_empty(list))
        return NULL;
    cs_link *first = list->next;
    list->prev->next = NULL;
    cs_list_init(list);
    return first;
}

void cs_workers_unlock(cistern_workers *workers) {
    cs_link *sleepers = detach(&workers->s.to_wake), *endings = detach(&workers->s.endings);
    pthread_mutex_unlock(&workers->s.lock);
    for (cs_link *next; sleepers; sleepers = next) {
        next = sleepers->next;
        cs_workers_rouse(sleepers);
    }
    for (cs_link *next; endings; endings = next) {
        next = endings->next;
        cs_future_end(cs_future_of(cs_job_of(endings)));
    }
}

void cs_workers_end_locked(cistern_workers *workers, cistern_future *future) {
    cs_workers_state *s = &workers->s;
    future->place = CS_TASK_NOWHERE;
    if (future->fate != CS_FATE_RAN)
        s->stats.cancelled++;
    if (future->period && --s->repeating == 0)
        pthread_cond_signal(&s->timers_changed);
    cs_list_push_back(&s->endings, &future->job.link);
}

/* ---- Making and freeing ---- */

void cs_workers_pin(cistern_workers *workers) {
    atomic_fetch_add(&workers->pins, 1);
}

void cs_workers_unpin(cistern_workers *workers) {
    if (atomic_fetch_sub(&workers->pins, 1) != 1)
        return;
    if (workers->hooks.release)
        workers->hooks.release(workers->hooks.context);
    cistern_future_unref(workers->s.ended);
    cs_workers_free_spares(&workers->s.spent);
    cs_workers_free_spares(&workers->s.inbox.spares);
    pthread_cond_destroy(&workers->s.timers_changed);
    pthread_mutex_destroy(&workers->s.lock);
    free(workers);
}

cistern_workers *cistern_workers_new(const char *name, const cistern_workers_settings *settings,
                                     const cistern_workers_hooks *hooks, cistern_error **error) {
    cistern_workers_settings whole = {.size = sizeof whole};
    cistern_workers_preset(CISTERN_PRESET_DEFAULT, &whole);
    if (settings && !cs_workers_read_settings(&whole, settings, error))
        return NULL;
    cistern_workers *workers = calloc(1, sizeof *workers);
    if (!workers) {
        cs_fail_memory(error);
        return NULL;
    }
    cs_text_copy(workers->name, sizeof workers->name, name ? name : "workers");
    workers->settings = whole;
    workers->min = workers->settings.min;
    workers->max = workers->settings.max;
    workers->decided_min = workers->decided_max = CISTERN_WITHDRAW;
    atomic_init(&workers->references, 1);

    /* The new threads first take the lock, so none calls a hook unless the pool is made. */
    cs_workers_lock(workers);
    bool started = cs_workers_reach_min_locked(workers, error);
    if (started && hooks) {
        cs_sized_copy(&workers->hooks, sizeof *hooks, hooks, CS_SIZE_OR_WHOLE(hooks));
        cistern_workers_select(workers, workers->hooks.mask);
    }
    cs_workers_unlock(workers);
    if (started)
        return workers;
    cistern_workers_unref(workers);
    return NULL;
}

cistern_workers *cistern_workers_ref(cistern_workers *workers) {
    atomic_fetch_add(&workers->references, 1);
    return workers;
}

void cistern_workers_unref(cistern_workers *workers) {
    if (!workers || atomic_fetch_sub(&workers->references, 1) != 1)
        return;
    cistern_workers_shutdown(workers, 0);
    cs_workers_unpin(workers);
}

const char *cistern_workers_name(const cistern_workers *workers) {
    return workers->name;
}

bool cs_workers_launch_locked(cistern_workers *workers, const char *name, void *(*run)(void *),
                              cistern_error **error) {
    pthread_t thread;
    if (!cs_thread_start(&thread, name, run, workers, error)) {
        workers->s.stats.thread_errors++;
        return false;
    }
    pthread_detach(thread);
    cs_workers_pin(workers);
    workers->s.alive++;
    return true;
}

/* ---- Watching ---- */

void cistern_workers_select(cistern_workers *workers, uint32_t mask) {
    atomic_store(&workers->mask, workers->hooks.event ? mask : 0);
}

void cs_workers_emit(cistern_workers *workers, cistern_workers_event event) {
    event.size = sizeof event;
    if (cs_workers_wants(workers, event.type))
        workers->hooks.event(workers->hooks.context, &event);
}

static void read_stats_locked(const cistern_workers *workers, cistern_workers_stats *stats) {
    const cs_workers_state *s = &workers->s;
    *stats = s->stats;
    stats->min = workers->min;
    stats->max = workers->max;
    stats->limit =
        workers->settings.limit > workers->settings.max ? workers->settings.limit : workers->settings.max;
    stats->queue = workers->settings.queue;
    stats->threads = s->threads;
    stats->active = s->ready_count + s->running;
    stats->idle = stats->threads - stats->active;
    stats->queued = s->queue.count;
    stats->scheduled = s->timed_count;
    stats->is_closed = workers->closed;
    if (s->queue.count > 0)
        stats->oldest_wait = cs_to_seconds(cs_now() - cs_job_of(s->queue.arrivals.next)->since);
}

void cistern_workers_read_stats(cistern_workers *workers, cistern_workers_stats *stats) {
    cistern_workers_stats whole;
    cs_workers_lock(workers);
    read_stats_locked(workers, &whole);
    cs_workers_unlock(workers);
    cs_sized_copy(stats, CS_SIZE_OR_WHOLE(stats), &whole, sizeof whole);
}

/* ---- Shutting down ---- */

static void check_end_locked(cistern_workers *workers) {
    cs_workers_state *s = &workers->s;
    if (!workers->closed || s->alive > 0 || s->has_ended)
        return;
    s->has_ended = true;
    if (s->ended)
        cs_workers_end_locked(workers, s->ended);
}

void cs_workers_depart(cistern_workers *workers) {
    cs_workers_lock(workers);
    workers->s.alive--;
    check_end_locked(workers);
    cs_workers_unlock(workers);
    cs_workers_unpin(workers);
}

static void close_locked(cistern_workers *workers) {
    workers->closed = true;
    cs_workers_empty_lobby_locked(workers);
    cs_workers_wake_all_locked(workers);
    check_end_locked(workers);
}

/* Cancels the tasks that repeat, and those that are due after `horizon`. */
static void cancel_later_locked(cistern_workers *workers, cs_link *list, cs_time horizon) {
    CS_EACH(link, list) {
        cs_job *job = cs_job_of(link);
        if (!job->run && (cs_future_of(job)->period || job->since > horizon))
            cs_workers_cancel_locked(workers, cs_future_of(job), CS_FATE_SHUT_DOWN);
    }
}

void cistern_workers_shutdown(cistern_workers *workers, double grace) {
    cs_workers_lock(workers);
    close_locked(workers);
    cancel_later_locked(workers, &workers->s.timed, cs_after(cs_now(), cs_from_seconds(grace)));
    cancel_later_locked(workers, &workers->s.queue.arrivals, CS_NEVER);
    cs_workers_unlock(workers);
}

size_t cistern_workers_shutdown_now(cistern_workers *workers,
                                    void (*dropped)(void *context, cistern_future *future), void *context) {
    cs_workers_state *s = &workers->s;
    cs_workers_lock(workers);
    cancel_later_locked(workers, &s->queue.arrivals, -1);
    cancel_later_locked(workers, &s->timed, -1);
    cs_link *link = detach(&s->endings);
    atomic_store(&workers->halting, true);
    close_locked(workers);
    cs_workers_unlock(workers);

    size_t count = 0;
    for (cs_link *next; link; link = next) {
        next = link->next;
        cistern_future *future = cistern_future_ref(cs_future_of(cs_job_of(link)));
        cs_future_end(future);
        count += !future->has_run;
        if (dropped && !future->has_run)
            dropped(context, future);
        cistern_future_unref(future);
    }
    return count;
}

cistern_future *cistern_workers_ended(cistern_workers *workers, cistern_error **error) {
    cs_workers_state *s = &workers->s;
    cs_workers_lock(workers);
    check_end_locked(workers);
    if (!s->ended) {
        s->ended = cs_future_new(error);
        if (s->ended && s->has_ended)
            cs_workers_end_locked(workers, s->ended);
    }
    cistern_future *ended = s->ended ? cistern_future_ref(s->ended) : NULL;
    cs_workers_unlock(workers);
    return ended;
}

bool cistern_workers_wait(cistern_workers *workers, double timeout, cistern_error **error) {
    cistern_future *ended = cistern_workers_ended(workers, error);
    if (!ended)
        return false;
    bool done = cistern_future_wait(ended, timeout, NULL);
    cistern_future_unref(ended);
    if (done)
        return true;
    cistern_workers_stats stats = {.size = sizeof stats};
    cistern_workers_read_stats(workers, &stats);
    return cs_fail(error, CISTERN_PENDING,
                   "workers '%s' still have %lld tasks running and %lld waiting after %g s", workers->name,
                   (long long)stats.active, (long long)stats.queued + stats.scheduled, timeout);
}
