#include "record/recorder.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/process.h"
#include "base/text.h"
#include "base/thread.h"
#include "engine/addon.h"
#include "engine/dispatch.h"
#include "engine/events.h"
#include "engine/inspect.h"
#include "engine/outbox.h"
#include "engine/registry.h"
#include "record/writer.h"

#define LAST_PATIENCE CS_SECOND
#define HUNG_AFTER (2 * CS_SECOND)
#define CLOSING_POLL (2 * CS_MILLISECOND)
enum {
    LONGEST_LINE = 86400 /* seconds */
};

typedef struct {
    cistern_pool *pool;
    cs_writer writer;   /* its thread's */
    cs_reading reading; /* its thread's */

    /* the pool's lock */
    cs_addon addon;
    pthread_cond_t wake;
    cs_notebook notebook;
    int64_t second; /* of the wall clock, in which the next reading starts */
    cistern_stats before;
    cs_time writing_since; /* or CS_NEVER */
    cs_time retired_at;    /* or CS_NEVER. From then on `last` is its thread's */
    cs_reading last;

    char folder[];
} recorder;

static atomic_int running;
static atomic_bool exiting;

static recorder *current_locked(const cistern_pool *pool) {
    return pool->witness ? CS_CONTAINER(pool->witness, recorder, notebook.witness) : NULL;
}

/* NULL if all is well. The event comes once for each spell of trouble. */
static void report_locked(cistern_pool *pool, const char *folder, const char *problem) {
    char *shown = pool->counters->record_error;
    bool is_new = problem && !*shown;
    *shown = '\0';
    if (problem) {
        char path[CISTERN_TEXT_SIZE / 2];
        cs_text_copy(path, sizeof path, folder);
        (void)snprintf(shown, CISTERN_TEXT_SIZE, "cannot record in %s: %.100s", path, problem);
    }
    if (is_new)
        CS_EMIT(pool, CISTERN_EVENT_RECORD_ERROR, {"message", shown, 0});
}

/* ---- Readings ---- */

/* If the wall clock has been set, only the other says how long the reading is. */
static void set_span(recorder *self, cs_reading *reading, double elapsed) {
    int64_t end = (int64_t)reading->time + reading->is_last, length = end - self->second;
    if (length < 1 || fabs((double)length - elapsed) > 2)
        length = llround(fmax(elapsed, 1));
    reading->second.length = length < LONGEST_LINE ? length : LONGEST_LINE;
    reading->second.time = end - reading->second.length;
    self->second = end;
}

static void read_locked(recorder *self, cs_reading *reading, double time) {
    cistern_pool *pool = self->pool;
    cs_second *second = &reading->second;
    cs_time now = cs_now();
    cistern_stats stats;
    cs_stats_locked(pool, &stats, now);
    reading->time = time;
    set_span(self, reading, stats.at - self->before.at);
    second->min = stats.min;
    second->max = stats.max;
    second->open = stats.idle + stats.busy;
    second->busy = stats.busy;
    second->waiting = stats.waiting;
    second->waiting_at_cap = stats.waiting_at_cap;
    second->waiting_for_key = stats.waiting_for_key;
    second->fleet_share = stats.fleet_share;
    second->leaked = stats.leaked;
    second->paused = stats.paused;
    second->down = stats.down;
    second->overridden = stats.override_left > 0;
    second->opened = stats.connect.count - self->before.connect.count;
    second->connect_errors = stats.connect_errors - self->before.connect_errors;
    second->open_seconds = stats.open_seconds - self->before.open_seconds;
    second->connect_seconds = stats.connect.sum - self->before.connect.sum;
    second->count = cs_pool_take_tallies(pool->logic, second->kinds, reading->is_last, now);
    self->before = stats;
    cs_list_init(&reading->notes);
    reading->skipped = cs_notebook_collect_locked(&self->notebook, &reading->notes);
    reading->words = self->notebook.words;
    reading->most_bytes = pool->settings->record_size;
}

static void retire_locked(recorder *self) {
    self->last.is_last = true;
    read_locked(self, &self->last, cs_unix_time());
    self->retired_at = cs_now();
    cs_set_witness_locked(self->pool, NULL);
    cs_pool_tally(self->pool->logic, false, self->retired_at);
    pthread_cond_signal(&self->wake);
}

/* ---- Its thread ---- */

/* False once it has been retired. */
static bool await_reading(recorder *self) {
    cistern_pool *pool = self->pool;
    cs_lock(pool);
    double time;
    while (self->retired_at == CS_NEVER && (int64_t)(time = cs_unix_time()) == self->second)
        cs_cond_wait_until(&self->wake, &pool->lock,
                           cs_now() + cs_from_seconds((double)(self->second + 1) - time) + CS_MICROSECOND);
    bool goes_on = self->retired_at == CS_NEVER;
    if (goes_on) {
        read_locked(self, &self->reading, cs_unix_time());
        self->writing_since = cs_now();
    }
    cs_unlock(pool);
    return goes_on;
}

static void write_down(recorder *self, cs_reading *reading) {
    char buffer[CISTERN_TEXT_SIZE];
    int failure = cs_writer_write(&self->writer, reading);
    const char *problem = failure ? strerror_r(failure, buffer, sizeof buffer) : NULL;
    char denial[CISTERN_NAME_SIZE];
    if (failure == EACCES) { /* a server's workers run as another user than the one who set it up */
        (void)snprintf(denial, sizeof denial, "user %u may not write there", geteuid());
        problem = denial;
    }
    cs_lock(self->pool);
    self->writing_since = CS_NEVER;
    if (self->retired_at == CS_NEVER || self->pool->closing)
        report_locked(self->pool, self->folder, problem);
    cs_unlock(self->pool);
}

static void *run(void *argument) {
    recorder *self = argument;
    cistern_pool *pool = self->pool;
    while (await_reading(self))
        write_down(self, &self->reading);
    write_down(self, &self->last);

    cs_writer_release(&self->writer);
    cs_lock(pool);
    cs_list_remove(&self->addon.link);
    cs_unlock_and_dispatch(pool);
    pthread_cond_destroy(&self->wake);
    free(self);
    cistern_pool_unpin(pool);
    running--;
    return NULL;
}

/* ---- The process ---- */

/* exit may have been called from a signal's handler, in a thread that has the lock. */
static bool lock_before(pthread_mutex_t *lock, cs_time deadline) {
    while (pthread_mutex_trylock(lock) != 0) {
        if (cs_now() >= deadline)
            return false;
        usleep(100);
    }
    return true;
}

static void finish_at_exit(void) {
    cs_time deadline = cs_now() + LAST_PATIENCE;
    exiting = true;
    if (running == 0 || !lock_before(&cs_all_pools.lock, deadline))
        return;
    CS_EACH(link, &cs_all_pools.pools) {
        cistern_pool *pool = CS_CONTAINER(link, cistern_pool, registered);
        if (!lock_before(&pool->lock, deadline))
            continue;
        if (current_locked(pool))
            retire_locked(current_locked(pool));
        cs_unlock(pool);
    }
    pthread_mutex_unlock(&cs_all_pools.lock);
    while (running > 0 && cs_now() < deadline)
        usleep(500);
}

static void forget_recorders(void) {
    running = 0;
}

__attribute__((constructor)) static void register_handlers(void) {
    static cs_fork_handler handler = {.in_child = forget_recorders};
    cs_on_fork(CS_FORK_MEMBERS, &handler);
    (void)atexit(finish_at_exit); /* without it, the last part of a second is lost */
}

/* ---- Following the settings ---- */

static void wake_manager_locked(cs_addon *addon) {
    cs_wake_manager_locked(CS_CONTAINER(addon, recorder, addon)->pool, 0);
}

static const cs_addon_hooks hooks = {.close_locked = wake_manager_locked};

/* The thread's first step is to take the lock. */
static bool start_locked(cistern_pool *pool, const char *folder, cistern_error **error) {
    recorder *self = cs_allocate(sizeof *self + strlen(folder) + 1, error);
    if (!self)
        return false;
    self->pool = pool;
    self->writer.folder = memcpy(self->folder, folder, strlen(folder));
    self->writer.pool = pool->name;
    self->writer.started = cs_unix_time();
    cs_cond_init(&self->wake);
    if (!cs_thread_start("cistern-record", run, self, error)) {
        pthread_cond_destroy(&self->wake);
        free(self);
        return false;
    }
    running++;
    cistern_pool_pin(pool);
    self->addon.hooks = &hooks;
    cs_list_push_back(&pool->addons, &self->addon.link);
    self->second = (int64_t)self->writer.started;
    self->writing_since = self->retired_at = CS_NEVER;
    cs_time now = cs_now();
    cs_stats_locked(pool, &self->before, now);
    cs_pool_tally(pool->logic, true, now);
    cs_notebook_open_locked(&self->notebook, pool);
    return true;
}

/* A closing pool stops waiting for those whose disk hangs. Returns when the next is given up. */
static cs_time give_up_locked(cistern_pool *pool, cs_time now) {
    cs_time due = CS_NEVER;
    CS_EACH(link, &pool->addons) {
        if (cs_addon_at(link)->hooks != &hooks)
            continue;
        const recorder *self = CS_CONTAINER(link, recorder, addon.link);
        if (self->retired_at == CS_NEVER)
            continue;
        cs_time deadline = cs_earlier(self->retired_at + LAST_PATIENCE, self->writing_since + HUNG_AFTER);
        if (now >= deadline)
            cs_list_remove(link);
        else
            due = cs_earlier(due, deadline);
    }
    return due;
}

static bool has_callers_locked(const cistern_pool *pool) {
    return cs_pool_waiting(pool->logic) + cs_pool_count(pool->logic, CS_SLOT_BUSY) > 0;
}

cs_time cs_follow_record_locked(cistern_pool *pool) {
    const char *folder = pool->settings->record;
    recorder *self = current_locked(pool);
    bool has_moved = self && (!folder || strcmp(folder, self->folder) != 0);
    if (has_moved || (self && pool->closing && !has_callers_locked(pool)))
        retire_locked(self);
    if (has_moved || !folder)
        report_locked(pool, NULL, NULL);

    cistern_error *error = NULL;
    if (folder && !pool->witness && !pool->closing && !exiting && !start_locked(pool, folder, &error))
        report_locked(pool, folder, cistern_error_message(error));
    cistern_error_free(error);

    cs_time now = cs_now(), due = give_up_locked(pool, now);
    self = current_locked(pool);
    if (self && now - self->writing_since > HUNG_AFTER)
        report_locked(pool, folder, "the disk does not answer");
    if (self && pool->closing)
        return now + CLOSING_POLL;
    return folder ? cs_earlier(due, now + CS_SECOND) : due;
}
