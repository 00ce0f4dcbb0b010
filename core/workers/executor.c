/* What the other files build on: a pool's lock and memory, a task's moves, and the count of its threads.
 * Those are detached, and whoever leaves last frees the pool, so nothing ever has to wait for a task. */
#include "workers/executor.h"

#include <sched.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/process.h"
#include "base/thread.h"

static void reset(cistern_workers *workers) {
    cs_workers_state *state = &workers->state;
    *state = (cs_workers_state){.lock = PTHREAD_MUTEX_INITIALIZER};
    cs_work_queue_init(&state->blocked, CISTERN_FIFO);
    cs_work_queue_init(&state->scheduled, CISTERN_PRIORITY);
    cs_work_queue_init(&state->queued, workers->settings.order);
    cs_work_queue_init(&state->ready, CISTERN_FIFO);
    cs_inbox_init(&state->inbox, &state->queued);
    cs_list_init(&state->finished);
    cs_list_init(&state->idle);
    cs_cond_init(&state->schedule_changed);
    atomic_store(&workers->pins, 1);
}

/* The parent's threads may have been anywhere at the fork, so the child reads nothing that they guarded and
 * frees nothing. The epoch is stored doubled, and is odd while one of the child's threads does the reset. */
void cs_workers_follow_fork(cistern_workers *workers) {
    unsigned wanted = cs_fork_epoch() * 2, seen;
    while ((seen = atomic_load(&workers->epoch)) != wanted) {
        if (seen != wanted + 1 && atomic_compare_exchange_strong(&workers->epoch, &seen, wanted + 1)) {
            reset(workers);
            atomic_store(&workers->epoch, wanted);
        } else {
            sched_yield();
        }
    }
}

void cs_workers_lock(cistern_workers *workers) {
    cs_workers_state *state = &workers->state;
    cs_workers_follow_fork(workers);
    pthread_mutex_lock(&state->lock);
    if (state->inbox.is_open)
        state->stats.submitted += cs_inbox_drain_locked(&state->inbox, 0);
}

void cs_workers_unlock(cistern_workers *workers) {
    cs_link finished = {&finished, &finished};
    cs_list_append(&finished, &workers->state.finished);
    pthread_mutex_unlock(&workers->state.lock);
    CS_EACH(link, &finished) {
        cs_future_end(CS_CONTAINER(link, cistern_future, item.link));
    }
}

void cs_workers_pin(cistern_workers *workers) {
    atomic_fetch_add(&workers->pins, 1);
}

void cs_workers_unpin(cistern_workers *workers) {
    if (atomic_fetch_sub(&workers->pins, 1) != 1)
        return;
    if (workers->hooks.release)
        workers->hooks.release(workers->hooks.context);
    cistern_future_unref(workers->state.ended);
    pthread_cond_destroy(&workers->state.schedule_changed);
    pthread_mutex_destroy(&workers->state.inbox.lock);
    pthread_mutex_destroy(&workers->state.lock);
    free(workers);
}

void cs_workers_emit(cistern_workers *workers, cistern_workers_event event) {
    event.size = sizeof event;
    if (atomic_load(&workers->mask) & (1U << event.type))
        workers->hooks.event(workers->hooks.context, &event);
}

bool cs_workers_fail_closed(const cistern_workers *workers, cistern_error **error) {
    return cs_fail(error, CISTERN_CLOSED, "workers '%s' are closed", workers->name);
}

/* ---- A task's moves ---- */

void cs_workers_queue_locked(cistern_workers *workers, cs_work_item *item) {
    const cistern_future *future = cs_future_of(item);
    item->rank = future ? -(int64_t)future->priority : 0;
    cs_work_move(item, &workers->state.queued);
}

void cs_workers_set_due_locked(cistern_workers *workers, cs_work_item *item, cs_time due) {
    cs_workers_state *state = &workers->state;
    item->rank = item->since = due;
    cs_work_move(item, &state->scheduled);
    if (cs_work_queue_next(&state->scheduled) == item)
        pthread_cond_signal(&state->schedule_changed);
}

void cs_workers_finish_locked(cistern_workers *workers, cistern_future *future, cs_cancel_reason cancelled) {
    cs_workers_state *state = &workers->state;
    cs_work_move(&future->item, NULL);
    cs_list_push_back(&state->finished, &future->item.link);
    future->cancelled = cancelled;
    if (cancelled)
        state->stats.cancelled++;
    if (future->period)
        state->repeating--;
    if (future->scheduled && state->scheduled.count == 0 && state->repeating == 0)
        pthread_cond_signal(&state->schedule_changed);
}

/* ---- The count of threads ---- */

bool cs_workers_start_thread_locked(cistern_workers *workers, const char *name, void *(*run)(void *),
                                    cistern_error **error) {
    if (!cs_thread_start(name, run, workers, error)) {
        workers->state.stats.thread_errors++;
        return false;
    }
    cs_workers_pin(workers);
    workers->state.alive++;
    return true;
}

void cs_workers_check_end_locked(cistern_workers *workers) {
    cs_workers_state *state = &workers->state;
    if (!workers->closed || state->alive > 0 || state->has_ended)
        return;
    state->has_ended = true;
    if (state->ended)
        cs_workers_finish_locked(workers, state->ended, CS_NOT_CANCELLED);
}

void cs_workers_leave(cistern_workers *workers) {
    cs_workers_lock(workers);
    workers->state.alive--;
    cs_workers_check_end_locked(workers);
    cs_workers_unlock(workers);
    cs_workers_unpin(workers);
}
