/* lua/cistern/workers checks the options, and does the waiting. */
#include "binding/tasks/workers.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/value.h"
#include "binding/pools/pools.h"

/* How long a closing Lua state lets its tasks finish, and then how long it lets them stop. */
#define EXIT_GRACE 1.0
#define EXIT_PATIENCE 0.25
#define THREAD_EVENTS (1U << CISTERN_WORKERS_THREAD_START | 1U << CISTERN_WORKERS_THREAD_STOP)

static const char *const presets[] = {"default", "single", "fixed", "cached", NULL};
static const char *const orders[] = {"fifo", "lifo", "priority", NULL};
static const char *const on_fulls[] = {"reject", "wait", "caller_runs", "drop_oldest", NULL};

static const cs_value_spec memory_option = {.name = "max_memory",
                                            .kind = CS_VALUE_BYTES,
                                            .flags = CS_MAY_BE_OFF,
                                            .least = 1 << 20,
                                            .most = INT64_MAX};

cistern_workers *csl_test_workers(lua_State *L, int index) {
    csl_workers *self = luaL_testudata(L, index, CSL_WORKERS);
    return self ? self->workers : NULL;
}

static csl_workers *check_handle(lua_State *L) {
    csl_workers *self = luaL_checkudata(L, 1, CSL_WORKERS);
    luaL_argcheck(L, self->workers, 1, "the workers were collected");
    return self;
}

/* ---- Settings ---- */

static int get_choice(lua_State *L, int index, const char *name, const char *const *choices) {
    lua_getfield(L, index, name);
    int choice = luaL_checkoption(L, lua_gettop(L), NULL, choices);
    lua_pop(L, 1);
    return choice;
}

static cistern_workers_settings check_settings(lua_State *L, int index) {
    return CISTERN_INIT(
        cistern_workers_settings, .min = (int)csl_get_number(L, index, "min"),
        .max = (int)csl_get_number(L, index, "max"), .limit = (int)csl_get_number(L, index, "limit"),
        .queue = (int)csl_get_number(L, index, "queue"), .keep_alive = csl_get_number(L, index, "keep_alive"),
        .submit_timeout = csl_get_number(L, index, "submit_timeout"),
        .order = (cistern_order)get_choice(L, index, "order", orders),
        .on_full = (cistern_on_full)get_choice(L, index, "on_full", on_fulls));
}

static int workers_preset(lua_State *L) {
    cistern_workers_settings settings = {.size = sizeof settings};
    cistern_workers_preset((cistern_preset)luaL_checkoption(L, 1, "default", presets), &settings);
    lua_newtable(L);
    csl_set_integer(L, "min", settings.min);
    csl_set_integer(L, "max", settings.max);
    csl_set_integer(L, "limit", settings.limit);
    csl_set_integer(L, "queue", settings.queue);
    csl_set_number(L, "keep_alive", settings.keep_alive);
    csl_set_number(L, "submit_timeout", settings.submit_timeout);
    csl_set_string(L, "order", orders[settings.order]);
    csl_set_string(L, "on_full", on_fulls[settings.on_full]);
    return 1;
}

static int handle_configure(lua_State *L) {
    csl_workers *self = check_handle(L);
    cistern_workers_settings settings = check_settings(L, 2);
    cistern_error *error = NULL;
    cistern_workers_configure(self->workers, &settings, &error);
    return csl_push_outcome(L, error);
}

/* A program that switches between a few paths gets the same entries again. */
static bool set_paths(csl_host *host, const char *path, const char *cpath) {
    csl_paths *paths = host->all_paths;
    while (paths && (strcmp(paths->path, path) != 0 || strcmp(paths->cpath, cpath) != 0))
        paths = paths->older;
    if (!paths) {
        size_t path_size = strlen(path) + 1, cpath_size = strlen(cpath) + 1;
        paths = malloc(sizeof *paths + path_size + cpath_size);
        if (!paths)
            return false;
        memcpy(paths->path, path, path_size);
        paths->cpath = memcpy(paths->path + path_size, cpath, cpath_size);
        paths->older = host->all_paths;
        host->all_paths = paths;
    }
    atomic_store(&host->paths, paths);
    return true;
}

static int handle_set_paths(lua_State *L) {
    bool set = set_paths(check_handle(L)->host, luaL_checkstring(L, 2), luaL_checkstring(L, 3));
    return csl_push_outcome(L, set ? NULL : cs_error_memory());
}

/* ---- Making and collecting ---- */

static void on_event(void *context, const cistern_workers_event *event) {
    if (event->type == CISTERN_WORKERS_THREAD_START)
        csl_host_enter(context);
    else if (event->type == CISTERN_WORKERS_THREAD_STOP)
        csl_host_leave();
    else if (event->type == CISTERN_WORKERS_TASK_END && event->error)
        csl_host_queue_event(context, CSL_EVENT_TASK_FAILED, event);
    csl_host_queue_event(context, (int)event->type, event);
}

static void free_host(void *context) {
    csl_host *host = context;
    csl_task_state_close(atomic_load(&host->spare));
    csl_host_drop_events(host);
    for (csl_paths *paths = host->all_paths, *older; paths; paths = older) {
        older = paths->older;
        free(paths);
    }
    free(host->init);
    free(host);
}

/* (name, settings, path, cpath, max_memory, init) */
static int workers_new(lua_State *L) {
    const char *name = luaL_checkstring(L, 1), *path = luaL_checkstring(L, 3),
               *cpath = luaL_checkstring(L, 4);
    cistern_workers_settings settings = check_settings(L, 2);
    const char *init = luaL_optstring(L, 6, NULL);
    int64_t max_memory;
    cistern_error *error = NULL;
    if (!cs_value_parse(&memory_option, luaL_checkstring(L, 5), &max_memory, &error))
        return csl_push_failure(L, error);
    csl_workers *self = csl_new_object(L, sizeof *self, CSL_WORKERS);

    csl_host *host = calloc(1, sizeof *host);
    if (!host)
        return csl_push_failure(L, cs_error_memory());
    cs_list_init(&host->events);
    host->max_memory = (uint64_t)max_memory;
    host->init = init ? strdup(init) : NULL;
    cistern_workers_hooks hooks = CISTERN_INIT(cistern_workers_hooks, .context = host, .mask = THREAD_EVENTS,
                                               .event = on_event, .release = free_host);
    error = cs_error_memory();
    if ((host->init || !init) && set_paths(host, path, cpath))
        self->workers = cistern_workers_new(name, &settings, &hooks, &error);
    if (!self->workers) {
        free_host(host);
        return csl_push_failure(L, error);
    }
    self->host = host;
    return 1;
}

static void pop_dropped(csl_workers *self) {
    cistern_future *last = self->dropped;
    self->dropped = ((csl_task *)cistern_future_argument(last))->dropped_before;
    cistern_future_unref(last);
}

/* Lua keeps every open pool, so an open one is collected only as its state closes. */
static int handle_collect(lua_State *L) {
    csl_workers *self = luaL_checkudata(L, 1, CSL_WORKERS);
    if (self->workers && !self->closed) {
        cistern_workers_shutdown(self->workers, 0);
        if (!cistern_workers_wait(self->workers, EXIT_GRACE, NULL)) {
            cistern_workers_shutdown_now(self->workers, NULL, NULL);
            cistern_workers_wait(self->workers, EXIT_PATIENCE, NULL);
        }
    }
    if (self->workers && !cistern_workers_wait(self->workers, 0, NULL))
        csl_close_pools_at_exit();
    while (self->dropped)
        pop_dropped(self);
    cistern_workers_unref(self->workers);
    self->workers = NULL;
    return 0;
}

static int handle_start(lua_State *L) {
    cistern_error *error = NULL;
    cistern_workers_start(check_handle(L)->workers, &error);
    return csl_push_outcome(L, error);
}

static int workers_stopping(lua_State *L) {
    lua_pushboolean(L, cistern_task_stopping());
    return 1;
}

/* ---- Closing ---- */

static int handle_shutdown(lua_State *L) {
    csl_workers *self = check_handle(L);
    double grace = luaL_checknumber(L, 2);
    self->closed = true;
    cistern_workers_shutdown(self->workers, grace);
    return 0;
}

static void keep_dropped(void *context, cistern_future *future) {
    csl_workers *self = context;
    ((csl_task *)cistern_future_argument(future))->dropped_before = self->dropped;
    self->dropped = cistern_future_ref(future);
}

static void push_dropped(lua_State *L, const csl_task *task) {
    lua_createtable(L, 0, 3);
    csl_set_string(L, "module", task->key);
    csl_set_string(L, "name", task->key + task->name_at);
    lua_createtable(L, task->values.count, 1);
    csl_set_integer(L, "n", task->values.count);
    int arguments = lua_gettop(L);
    for (int i = csl_unpack(L, &task->values); i > 0; i--)
        lua_rawseti(L, arguments, i);
    lua_setfield(L, -2, "args");
}

/* Gives the list of tasks that never ran. */
static int handle_shutdown_now(lua_State *L) {
    csl_workers *self = check_handle(L);
    self->closed = true;
    int count = (int)cistern_workers_shutdown_now(self->workers, keep_dropped, self);
    lua_createtable(L, count, 0);
    for (; count > 0; count--) {
        push_dropped(L, cistern_future_argument(self->dropped));
        lua_rawseti(L, -2, count);
        pop_dropped(self);
    }
    return 1;
}

/* ---- Statistics and events ---- */

static void set_times(lua_State *L, const char *prefix, const cistern_histogram *times) {
    const struct {
        const char *suffix;
        double seconds;
    } figures[] = {{"seconds", times->sum},
                   {"mean", times->count ? times->sum / (double)times->count : 0},
                   {"p50", cistern_histogram_quantile(times, 0.5)},
                   {"p99", cistern_histogram_quantile(times, 0.99)}};
    for (size_t i = 0; i < CS_COUNT(figures); i++) {
        lua_pushfstring(L, "%s_%s", prefix, figures[i].suffix);
        lua_pushnumber(L, figures[i].seconds);
        lua_rawset(L, -3);
    }
}

static int handle_stats(lua_State *L) {
    csl_workers *self = check_handle(L);
    cistern_workers_stats stats = {.size = sizeof stats};
    cistern_workers_read_stats(self->workers, &stats);
    lua_newtable(L);
#define COUNT(field) csl_set_integer(L, #field, (int64_t)stats.field)
    COUNT(min);
    COUNT(max);
    COUNT(limit);
    COUNT(queue);
    COUNT(threads);
    COUNT(active);
    COUNT(idle);
    COUNT(queued);
    COUNT(scheduled);
    COUNT(peak_threads);
    COUNT(submitted);
    COUNT(completed);
    COUNT(failed);
    COUNT(cancelled);
    COUNT(rejected);
    COUNT(caller_ran);
    COUNT(threads_started);
    COUNT(thread_errors);
#undef COUNT
    csl_set_integer(L, "replaced", (int64_t)self->host->replaced);
    csl_set_integer(L, "events_dropped", (int64_t)self->host->events_dropped);
    csl_set_number(L, "oldest_wait", stats.oldest_wait);
    csl_set_boolean(L, "is_closed", stats.is_closed);
    set_times(L, "wait", &stats.wait);
    set_times(L, "run", &stats.run);
    return 1;
}

static int handle_select(lua_State *L) {
    csl_workers *self = check_handle(L);
    unsigned bit = 1U << luaL_checkoption(L, 2, NULL, csl_worker_event_names);
    unsigned wanted = lua_toboolean(L, 3) ? self->host->wanted | bit : self->host->wanted & ~bit;
    self->host->wanted = wanted;
    if (wanted & (1U << CSL_EVENT_TASK_FAILED))
        wanted |= 1U << CISTERN_WORKERS_TASK_END;
    cistern_workers_select(self->workers, wanted | THREAD_EVENTS);
    return 0;
}

static int handle_next_event(lua_State *L) {
    return csl_host_push_event(L, check_handle(L)->host);
}

void csl_open_workers(lua_State *L) {
    static const luaL_Reg methods[] = {{"set_paths", handle_set_paths},
                                       {"configure", handle_configure},
                                       {"start", handle_start},
                                       {"stats", handle_stats},
                                       {"select", handle_select},
                                       {"next", handle_next_event},
                                       {"shutdown", handle_shutdown},
                                       {"shutdown_now", handle_shutdown_now},
                                       {NULL, NULL}};
    static const luaL_Reg functions[] = {{"workers", workers_new},
                                         {"workers_preset", workers_preset},
                                         {"task_stopping", workers_stopping},
                                         {NULL, NULL}};
    csl_define_type(L, CSL_WORKERS, methods, handle_collect);
    luaL_setfuncs(L, functions, 0);
}
