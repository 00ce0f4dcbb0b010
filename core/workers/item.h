/* The node by which a worker pool holds a piece of work. Its fields belong to the pool. The rest of cistern
 * posts items of its own, which need no future. */
#ifndef CS_WORKERS_ITEM_H
#define CS_WORKERS_ITEM_H

#include "base/heap.h"
#include "base/list.h"
#include "base/time.h"
#include "cistern.h"

typedef struct cs_work_item {
    cs_link link;
    struct cs_work_queue *queue;            /* that it is in, or NULL */
    void (*run)(struct cs_work_item *item); /* NULL in the item inside a future */
    cs_time since;                          /* when it became due */
    /* Its place under CISTERN_PRIORITY: the lowest rank comes first, then the lowest turn. */
    int64_t rank;
    uint64_t turn;
    cs_heap_node node;
} cs_work_item;

/* Queues an item that the caller owns, whatever the queue's bound and cistern_defer_threads say. It allocates
 * nothing, and fails only if the pool has no thread and cannot start one, or has ended. The pool does not
 * touch the item once `run` is called, so `run` may free it or post it again, even after the pool's last
 * reference was dropped. No shutdown drops an item. */
bool cs_workers_post(cistern_workers *workers, cs_work_item *item, void (*run)(cs_work_item *item),
                     cistern_error **error);
/* Has tasks go to threads too, whatever cistern_defer_threads says. No other thread may have the pool yet. */
void cs_workers_never_defer(cistern_workers *workers);

#endif
