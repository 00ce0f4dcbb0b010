/* The tail of a pool's queue, under a mutex of its own, as in a two-lock queue. While every thread is busy
 * and the order is first-in first-out, a new task only has to go to the end. So submitters append here, and a
 * thread that finds the queue empty takes all at once: the two sides meet once a batch, not once a task.
 *
 * The memory of futures that nobody held goes back the same way, since malloc and free on different threads
 * contend for a lock too. With either lock shared, small tasks run at about a quarter of the rate.
 */
#ifndef CS_WORKERS_INBOX_H
#define CS_WORKERS_INBOX_H

#include <pthread.h>

#include "workers/future.h"
#include "workers/queue.h"

#define CS_CACHE_LINE 64

typedef struct {
    cs_work_queue *queue;
    /* Under the pool's lock. */
    bool is_open, has_spares;
    cs_link spent; /* recycled since the last drain, which makes them spares */

    /* Under `lock`, and padded so that submitters share no cache line with the pool's threads. */
    char before[CS_CACHE_LINE];
    pthread_mutex_t lock;
    cs_link items, spares;
    int64_t count, room;
    char after[CS_CACHE_LINE];
} cs_inbox;

void cs_inbox_init(cs_inbox *inbox, cs_work_queue *queue);
/* Memory for a future, or NULL. */
cistern_future *cs_inbox_take_spare(cs_inbox *inbox);
/* False if it is closed or full. */
bool cs_inbox_add(cs_inbox *inbox, cs_work_item *item);

/* Moves its items to the queue, and returns how many. If there were none, or `capacity` is 0, it closes.
 * Otherwise it takes more for as long as they and the queue are within `capacity`. */
int64_t cs_inbox_drain_locked(cs_inbox *inbox, int64_t capacity);
void cs_inbox_open_locked(cs_inbox *inbox, int64_t capacity);
/* Takes over the memory of a future that has no more use. */
void cs_inbox_recycle_locked(cs_inbox *inbox, cistern_future *future);
void cs_inbox_free_spares_locked(cs_inbox *inbox);

#endif
