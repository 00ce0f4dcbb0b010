#include "loop/timers.h"

#include <stdlib.h>

void cs_timers_init(cs_timers *timers) {
    *timers = (cs_timers){0};
    for (size_t i = 0; i < CS_TIMER_LISTS; i++)
        cs_list_init(&timers->lists[i]);
}

bool cs_timers_reserve(cs_timers *timers, size_t count) {
    if (count < timers->capacity)
        return true;
    size_t capacity = 2 * (count + 2);
    cs_task **heap = reallocarray(timers->heap, capacity, sizeof(cs_task *));
    if (!heap)
        return false;
    timers->heap = heap;
    timers->capacity = capacity;
    return true;
}

static void put(cs_timers *timers, size_t at, cs_task *task) {
    timers->heap[at] = task;
    task->timer = at;
}

static void sift(cs_timers *timers, size_t at, cs_task *task) {
    cs_task **heap = timers->heap;
    for (; at > 1 && heap[at / 2]->deadline > task->deadline; at /= 2)
        put(timers, at, heap[at / 2]);
    for (size_t child = 2 * at; child <= timers->count; at = child, child *= 2) {
        child += child < timers->count && heap[child + 1]->deadline < heap[child]->deadline;
        if (heap[child]->deadline >= task->deadline)
            break;
        put(timers, at, heap[child]);
    }
    put(timers, at, task);
}

static cs_task *task_at(const cs_link *link) {
    return CS_CONTAINER(link, cs_task, in_order);
}

/* The closest fit, which leaves the other lists to shorter timeouts. */
static cs_link *list_for(cs_timers *timers, cs_time deadline) {
    cs_link *best = NULL;
    cs_time best_end = INT64_MIN;
    for (cs_link *list = timers->lists; list < timers->lists + CS_TIMER_LISTS; list++) {
        cs_time end = cs_list_empty(list) ? INT64_MIN + 1 : task_at(list->prev)->deadline;
        if (end <= deadline && end > best_end) {
            best = list;
            best_end = end;
        }
    }
    return best;
}

void cs_timers_set(cs_timers *timers, cs_task *task, cs_time deadline) {
    cs_list_remove(&task->in_order);
    if (task->timer) {
        cs_task *last = timers->heap[timers->count--];
        if (last != task)
            sift(timers, task->timer, last);
        task->timer = 0;
    }
    task->deadline = deadline;
    if (deadline >= CS_NEVER)
        return;
    cs_link *list = list_for(timers, deadline);
    if (list)
        cs_list_push_back(list, &task->in_order);
    else
        sift(timers, ++timers->count, task);
}

cs_task *cs_timers_first(const cs_timers *timers) {
    cs_task *first = timers->count ? timers->heap[1] : NULL;
    for (const cs_link *list = timers->lists; list < timers->lists + CS_TIMER_LISTS; list++) {
        if (!cs_list_empty(list) && (!first || task_at(list->next)->deadline < first->deadline))
            first = task_at(list->next);
    }
    return first;
}
