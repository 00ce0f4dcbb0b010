#include "workers/inbox.h"

#include <stdlib.h>

void cs_inbox_init(cs_inbox *inbox, cs_work_queue *queue) {
    *inbox = (cs_inbox){.queue = queue, .lock = PTHREAD_MUTEX_INITIALIZER};
    cs_list_init(&inbox->spent);
    cs_list_init(&inbox->items);
    cs_list_init(&inbox->spares);
}

cistern_future *cs_inbox_take_spare(cs_inbox *inbox) {
    pthread_mutex_lock(&inbox->lock);
    cs_link *link = cs_list_pop_front(&inbox->spares);
    pthread_mutex_unlock(&inbox->lock);
    return link ? CS_CONTAINER(link, cistern_future, item.link) : NULL;
}

bool cs_inbox_add(cs_inbox *inbox, cs_work_item *item) {
    pthread_mutex_lock(&inbox->lock);
    bool added = inbox->count < inbox->room;
    if (added) {
        item->queue = inbox->queue;
        cs_list_push_back(&inbox->items, &item->link);
        inbox->count++;
    }
    pthread_mutex_unlock(&inbox->lock);
    return added;
}

int64_t cs_inbox_drain_locked(cs_inbox *inbox, int64_t capacity) {
    pthread_mutex_lock(&inbox->lock);
    int64_t count = inbox->count;
    cs_list_append(&inbox->queue->arrivals, &inbox->items);
    cs_list_append(&inbox->spares, &inbox->spent);
    inbox->queue->count += count;
    inbox->count = 0;
    inbox->is_open = count > 0 && capacity > 0;
    inbox->room = inbox->is_open ? capacity - inbox->queue->count : 0;
    pthread_mutex_unlock(&inbox->lock);
    return count;
}

void cs_inbox_open_locked(cs_inbox *inbox, int64_t capacity) {
    pthread_mutex_lock(&inbox->lock);
    inbox->is_open = true;
    inbox->room = capacity - inbox->queue->count;
    pthread_mutex_unlock(&inbox->lock);
}

void cs_inbox_recycle_locked(cs_inbox *inbox, cistern_future *future) {
    cs_list_push_back(&inbox->spent, &future->item.link);
    inbox->has_spares = true;
}

void cs_inbox_free_spares_locked(cs_inbox *inbox) {
    pthread_mutex_lock(&inbox->lock);
    cs_list_append(&inbox->spent, &inbox->spares);
    pthread_mutex_unlock(&inbox->lock);
    CS_EACH(link, &inbox->spent) {
        free(CS_CONTAINER(link, cistern_future, item.link));
    }
    cs_list_init(&inbox->spent);
    inbox->has_spares = false;
}
