/* A counted queue of items. It allocates nothing, and its owner supplies the lock. */
#ifndef CS_WORKERS_QUEUE_H
#define CS_WORKERS_QUEUE_H

#include "workers/item.h"

typedef struct cs_work_queue {
    cs_link arrivals; /* oldest first, in every order */
    cs_heap heap;     /* the same items, under CISTERN_PRIORITY only */
    cistern_order order;
    int64_t count;
    uint64_t turns;
} cs_work_queue;

void cs_work_queue_init(cs_work_queue *queue, cistern_order order);
void cs_work_queue_reorder(cs_work_queue *queue, cistern_order order);
/* The item that is next in order, or NULL. */
cs_work_item *cs_work_queue_next(const cs_work_queue *queue);
/* Takes the item out of its queue, if it is in one, and adds it to `to`, unless that is NULL. */
void cs_work_move(cs_work_item *item, cs_work_queue *to);

static inline cs_work_item *cs_work_item_of(cs_link *link) {
    return CS_CONTAINER(link, cs_work_item, link);
}

#endif
