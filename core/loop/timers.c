#include "loop/timers.h"

static cs_task *task_of(const cs_heap_node *node) {
    return CS_CONTAINER(node, cs_task, in_heap);
}

static bool expires_before(const cs_heap_node *a, const cs_heap_node *b) {
    return task_of(a)->deadline < task_of(b)->deadline;
}

void cs_timers_init(cs_timers *timers) {
    *timers = (cs_timers){.heap.before = expires_before};
    for (size_t i = 0; i < CS_TIMER_LISTS; i++)
        cs_list_init(&timers->lists[i]);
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
    cs_heap_remove(&timers->heap, &task->in_heap);
    task->deadline = deadline;
    if (deadline >= CS_NEVER)
        return;
    cs_link *list = list_for(timers, deadline);
    if (list)
        cs_list_push_back(list, &task->in_order);
    else
        cs_heap_insert(&timers->heap, &task->in_heap);
}

cs_task *cs_timers_first(const cs_timers *timers) {
    cs_task *first = timers->heap.root ? task_of(timers->heap.root) : NULL;
    for (const cs_link *list = timers->lists; list < timers->lists + CS_TIMER_LISTS; list++) {
        if (!cs_list_empty(list) && (!first || task_at(list->next)->deadline < first->deadline))
            first = task_at(list->next);
    }
    return first;
}
