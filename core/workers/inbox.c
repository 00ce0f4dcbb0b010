/* The side door for a burst. While every thread is busy and the queue is first-in first-out, a new task only
 * has to go to its end. So submitters append to an inbox under a lock of its own, and a thread that finds the
 * queue empty takes the whole inbox at once: the two sides meet once a batch instead of once a task.
 *
 * cs_workers_lock empties and shuts the inbox, so the rest of the pool need not know of it.
 *
 * The memory of tasks that have no future to outlive them goes back the same way. Freeing it on another
 * thread than the one that allocated it would cost more than all the rest.
 */
#include <stdlib.h>

#include "workers/executor.h"

enum {
    MAX_SPARE = 8192
};

void cs_workers_retire_locked(cistern_workers *workers, cistern_future *future) {
    cs_workers_spares *spent = &workers->s.spent;
    if (spent->count >= MAX_SPARE) {
        future->release = NULL;
        cs_workers_end_locked(workers, future);
        return;
    }
    future->job.link.next = spent->first;
    spent->first = &future->job.link;
    spent->count++;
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
    __builtin_prefetch(link->next, 1);
    return cs_future_of(cs_job_of(link));
}

cistern_future *cs_workers_slip_in(cistern_workers *workers, const cistern_future *model,
                                   cistern_future *storage) {
    cs_workers_inbox *inbox = &workers->s.inbox;
    cs_workers_follow_fork(workers);
    pthread_mutex_lock(&inbox->lock);
    cistern_future *future = NULL;
    if (inbox->count < inbox->room)
        future = storage ? storage : take_spare(&inbox->spares);
    if (future) {
        *future = *model;
        future->place = CS_TASK_QUEUE;
        future->job.rank = -(int64_t)future->priority;
        cs_list_push_back(&inbox->jobs, &future->job.link);
        inbox->count++;
    }
    pthread_mutex_unlock(&inbox->lock);
    return future;
}

void cs_workers_open_inbox_locked(cistern_workers *workers) {
    cs_workers_state *s = &workers->s;
    int64_t room = workers->settings.queue - s->queue.count;
    if (room <= 0 || s->ready_count + s->running < workers->max || s->queue.order != CISTERN_FIFO)
        return;
    pthread_mutex_lock(&s->inbox.lock);
    s->inbox.room = room;
    pthread_mutex_unlock(&s->inbox.lock);
    s->inbox_is_open = true;
}

void cs_workers_empty_inbox_locked(cistern_workers *workers, bool shut) {
    cs_workers_state *s = &workers->s;
    cs_workers_inbox *inbox = &s->inbox;
    pthread_mutex_lock(&inbox->lock);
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
    pthread_mutex_unlock(&inbox->lock);
}
