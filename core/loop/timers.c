#include "loop/timers.h"

#include <stdlib.h>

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

void cs_timers_set(cs_timers *timers, cs_task *task, cs_time deadline) {
    size_t at = task->timer;
    task->deadline = deadline;
    if (deadline < CS_NEVER) {
        sift(timers, at ? at : ++timers->count, task);
    } else if (at) {
        cs_task *last = timers->heap[timers->count--];
        task->timer = 0;
        if (last != task)
            sift(timers, at, last);
    }
}
