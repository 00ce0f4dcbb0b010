/* The side door for a burst. While every thread is busy and the queue is first-in first-out, a new task only
 * has to go to its end. So submitters append to an inbox under a lock of its own, and a thread that finds the
 * queue empty takes the whole inbox at once: the two sides meet once a batch instead of once a task.
 *
 * cs_workers_lock empties and shuts the inbox, so the rest of the pool need not know of it.
 *
 * The memory of tasks that have no future to outlive them goes back the same way. Freeing it on another
 * thread than the one that allocated it would cost more than all the rest. A submitter allocates only when no
 * spare has come back, so there are never many more of them than the queue has held.
 */
#include <stdlib.h>

#include "workers/executor.h"

enum {
    FEW_SPARES = 4096,
    SPINS = 200
};

/* How long the memory of a larger burst waits for the next one. */
#define SPARES_LAST CS_SECOND

/* It is held for a few stores, and a mutex would cost a second atomic instruction to release. A holder that
 * was preempted is waited for by sleeping, which lets it run whatever its priority. */
static void lock_inbox(cs_workers_inbox *inbox) {
    while (atomic_exchange_explicit(&inbox->locked, true, memory_order_acquire)) {
        for (int spins = 0; atomic_load_explicit(&inbox->locked, memory_order_relaxed); spins++) {
            if (spins >= SPINS)
                cs_workers_step_aside();
        }
    }
}

static void unlock_inbox(cs_workers_inbox *inbox) {
    atomic_store_explicit(&inbox->locked, false, memory_order_release);
}

void cs_workers_retire_locked(cistern_workers *workers, cistern_future *future, cs_time now) {
    cs_workers_spares *spent = &workers->s.spent;
    future->job.link.next = spent->first;
    spent->first = &future->job.link;
    if (++spent->count > FEW_SPARES)
        workers->s.spares_until = now + SPARES_LAST;
}

void cs_workers_drop_spares_locked(cistern_workers *workers) {
    cs_workers_state *s = &workers->s;
    lock_inbox(&s->inbox);
    cs_workers_spares spent = s->spent, offered = s->inbox.spares;
    s->spent = s->inbox.spares = (cs_workers_spares){0};
    unlock_inbox(&s->inbox);
    s->spares_until = 0;
    cs_workers_unlock(workers);
    cs_workers_free_spares(&spent);
    cs_workers_free_spares(&offered);
    pthread_mutex_lock(&s->lock);
}

void cs_workers_free_spares(cs_workers_spares *spares) {
    for (cs_link *link = spares->first, *next; link; link = next) {
        next = link->next;
        free(cs_future_of(cs_job_of(link)));
    }
}

static cistern_future *take_spare(cs_workers_spares *spares) {
    cs_link *link = spares->first;
    if (!link)
        return malloc(sizeof(cistern_future));
    spares->first = link->next;
    spares->count--;
    cs_future_prefetch(link->next);
    return cs_future_of(cs_job_of(link));
}

cistern_future *cs_workers_slip_in(cistern_workers *workers, const cistern_task *task, bool unheld,
                                   cistern_future *storage) {
    cs_workers_inbox *inbox = &workers->s.inbox;
    cs_workers_follow_fork(workers);
    lock_inbox(inbox);
    cistern_future *future = NULL;
    if (inbox->count < inbox->room)
        future = storage ? storage : take_spare(&inbox->spares);
    if (future) {
        cs_future_describe(future, workers, task, unheld, cs_task_clock_read(&inbox->clock));
        future->place = CS_TASK_QUEUE;
        cs_list_push_back(&inbox->jobs, &future->job.link);
        inbox->count++;
    }
    unlock_inbox(inbox);
    return future;
}

void cs_workers_open_inbox_locked(cistern_workers *workers) {
    cs_workers_state *s = &workers->s;
    int64_t room = workers->settings.queue - s->queue.count;
    if (room <= 0 || s->ready_count + s->running < workers->max || s->queue.order != CISTERN_FIFO)
        return;
    lock_inbox(&s->inbox);
    s->inbox.room = room;
    unlock_inbox(&s->inbox);
    s->inbox_is_open = true;
}

void cs_workers_empty_inbox_locked(cistern_workers *workers, bool shut) {
    cs_workers_state *s = &workers->s;
    cs_workers_inbox *inbox = &s->inbox;
    lock_inbox(inbox);
    s->inbox_is_open = !shut && inbox->count > 0;
    s->stats.submitted += inbox->count;
    cs_job_queue_append(&s->queue, &inbox->jobs, inbox->count);
    inbox->count = 0;
    if (inbox->spares.count < s->spent.count) {
        cs_workers_spares fewer = inbox->spares;
        inbox->spares = s->spent;
        s->spent = fewer;
    }
    inbox->room = s->inbox_is_open ? workers->settings.queue - s->queue.count : 0;
    unlock_inbox(inbox);
}
