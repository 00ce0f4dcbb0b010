/* Events wait here, in a bounded queue, from the thread where they happened until Lua asks for them. */
#include <stdlib.h>

#include "base/process.h"
#include "base/text.h"
#include "binding/tasks/host.h"

enum {
    MAX_EVENTS = 4096,
    MESSAGE_SIZE = 2048
};

const char *const csl_worker_event_names[] = {
    [CISTERN_WORKERS_THREAD_START] = "thread_start",
    [CISTERN_WORKERS_THREAD_STOP] = "thread_stop",
    [CISTERN_WORKERS_TASK_START] = "task_start",
    [CISTERN_WORKERS_TASK_END] = "task_end",
    [CISTERN_WORKERS_REJECTED] = "rejected",
    [CISTERN_WORKERS_RESIZE] = "resize",
    [CSL_EVENT_TASK_FAILED] = "task_failed",
    [CSL_EVENT_REPLACED] = "replaced",
    [CSL_EVENT_TYPES] = NULL,
};

typedef struct {
    cs_link link;
    int type, min, max;
    double wait, run;
    char module[2 * CISTERN_NAME_SIZE], name[2 * CISTERN_NAME_SIZE], reason[CISTERN_TEXT_SIZE];
    char code[CISTERN_NAME_SIZE], message[MESSAGE_SIZE];
} queued_event;

void csl_host_drop_events(csl_host *host) {
    for (cs_link *link; (link = cs_list_pop_front(&host->events));)
        free(CS_CONTAINER(link, queued_event, link));
    host->event_count = 0;
}

/* What was queued before a fork is the parent's to report. */
static void lock_queue(csl_host *host) {
    csl_lock();
    if (host->events_epoch != cs_fork_epoch())
        csl_host_drop_events(host);
    host->events_epoch = cs_fork_epoch();
}

static queued_event *copy_event(int type, const cistern_workers_event *event) {
    queued_event *copy = malloc(sizeof *copy);
    if (!copy)
        return NULL;
    const csl_task *task = event->argument;
    copy->type = type;
    copy->min = event->min;
    copy->max = event->max;
    copy->wait = event->wait;
    copy->run = event->run;
    cs_text_copy(copy->module, sizeof copy->module, task ? task->key : NULL);
    cs_text_copy(copy->name, sizeof copy->name, task ? task->key + task->name_at : NULL);
    cs_text_copy(copy->reason, sizeof copy->reason, event->reason);
    cs_text_copy(copy->code, sizeof copy->code, event->error ? cistern_error_name(event->error) : NULL);
    cs_text_copy(copy->message, MESSAGE_SIZE, event->error ? cistern_error_message(event->error) : NULL);
    return copy;
}

void csl_host_queue_event(csl_host *host, int type, const cistern_workers_event *event) {
    if (!(atomic_load(&host->wanted) & (1U << type)))
        return;
    queued_event *copy = copy_event(type, event);
    lock_queue(host);
    bool queued = copy && host->event_count < MAX_EVENTS;
    if (queued) {
        cs_list_push_back(&host->events, &copy->link);
        host->event_count++;
    }
    csl_unlock();
    if (!queued) {
        host->events_dropped++;
        free(copy);
    }
}

int csl_host_push_event(lua_State *L, csl_host *host) {
    lock_queue(host);
    cs_link *link = cs_list_pop_front(&host->events);
    host->event_count -= link != NULL;
    csl_unlock();
    if (!link)
        return 0;
    /* Copied to the C stack, since a Lua call may jump out. */
    queued_event event = *CS_CONTAINER(link, queued_event, link);
    free(CS_CONTAINER(link, queued_event, link));

    lua_pushstring(L, csl_worker_event_names[event.type]);
    lua_newtable(L);
    csl_set_text(L, "module", event.module);
    csl_set_text(L, "name", event.name);
    csl_set_text(L, "reason", event.reason);
    csl_set_text(L, "code", event.code);
    csl_set_text(L, "message", event.message);
    bool has_run = event.type == CISTERN_WORKERS_TASK_END || event.type == CSL_EVENT_TASK_FAILED;
    if (has_run || event.type == CISTERN_WORKERS_TASK_START)
        csl_set_number(L, "wait", event.wait);
    if (has_run)
        csl_set_number(L, "run", event.run);
    if (event.type == CISTERN_WORKERS_RESIZE) {
        csl_set_integer(L, "min", event.min);
        csl_set_integer(L, "max", event.max);
    }
    return 2;
}
