/* simulator.load: a closed loop of clients on one pool, for `cistern tune`. Each sends its next statement as
 * soon as its last has ended. It is in C so that the client takes little CPU from a database on the same
 * host. */
#include "base/list.h"
#include "base/text.h"
#include "base/time.h"
#include "common/failure.h"
#include "common/fields.h"
#include "common/objects.h"
#include "simulator/module.h"

#include <inttypes.h>
#include <math.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>

#define TYPE "cistern.load"

enum {
    MAX_CLIENTS = 1024,
    MAX_PARAMS = 32
};

typedef struct {
    cs_link link; /* in `ready` once its call is done */
    cs_link *ready;
    cistern_call *call;
    double started;
} client;

typedef struct {
    cistern_pool *pool;
    int running;
    cs_link ready;
    unsigned short random[3];
    client clients[MAX_CLIENTS];
} load;

/* The arguments and the results of one call of load:run. */
typedef struct {
    cistern_request request;
    int64_t low[MAX_PARAMS], high[MAX_PARAMS];
    int clients;
    double completed, errors, seconds, squares;
    char cause[CISTERN_TEXT_SIZE]; /* of the first error */
} slice;

static void on_done(void *context) {
    client *self = context;
    cs_list_push_back(self->ready, &self->link);
}

static bool send_next(load *self, client *sender, const slice *work, cistern_error **error) {
    char texts[MAX_PARAMS][24];
    cistern_param params[MAX_PARAMS];
    cistern_request request = work->request;
    request.params = params;
    for (size_t i = 0; i < request.count; i++) {
        int64_t step = (int64_t)(erand48(self->random) * (double)(work->high[i] - work->low[i] + 1));
        int length = snprintf(texts[i], sizeof texts[i], "%" PRId64, work->low[i] + step);
        params[i] = (cistern_param){.data = texts[i], .length = (size_t)length};
    }
    sender->ready = &self->ready;
    sender->started = cistern_now();
    sender->call = cistern_call_pool(self->pool, NULL, &request, error);
    if (!sender->call)
        return false;
    self->running++;
    if (cistern_call_done(sender->call))
        on_done(sender);
    else
        cistern_call_notify(sender->call, on_done, sender);
    return true;
}

static void collect(load *self, client *sender, slice *work) {
    cistern_error *error = cistern_call_take_error(sender->call);
    double took = cistern_now() - sender->started;
    cistern_call_free(sender->call);
    sender->call = NULL;
    self->running--;
    if (error) {
        if (work->errors++ == 0)
            cs_text_copy(work->cause, sizeof work->cause, cistern_error_message(error));
        cistern_error_free(error);
        return;
    }
    work->completed++;
    work->seconds += took;
    work->squares += took * took;
}

static bool drive(load *self, slice *work, double until, cistern_error **error) {
    struct pollfd loop = {.fd = cistern_loop_fd(error), .events = POLLIN};
    if (loop.fd < 0)
        return false;
    for (int i = 0; i < work->clients; i++) {
        if (!self->clients[i].call && !send_next(self, &self->clients[i], work, error))
            return false;
    }
    for (double left; self->running > 0 && (left = until - cistern_now()) > 0;) {
        cs_link *link = cs_list_pop_front(&self->ready);
        if (!link) {
            if (poll(&loop, 1, (int)ceil(left * 1000)) > 0)
                cistern_loop_run();
            continue;
        }
        client *sender = CS_CONTAINER(link, client, link);
        collect(self, sender, work);
        if (sender - self->clients < work->clients && !send_next(self, sender, work, error))
            return false;
    }
    return true;
}

static void read_workload(lua_State *L, int index, slice *work) {
    luaL_checktype(L, index, LUA_TTABLE);
    lua_getfield(L, index, "script");
    work->request =
        CISTERN_INIT(cistern_request, .verb = lua_toboolean(L, -1) ? CISTERN_SCRIPT : CISTERN_QUERY);
    lua_getfield(L, index, "sql"); /* stays on the stack */
    work->request.sql = luaL_checklstring(L, -1, &work->request.sql_length);
    lua_getfield(L, index, "ranges");
    luaL_argcheck(L, lua_istable(L, -1) && lua_rawlen(L, -1) <= MAX_PARAMS, index, "bad ranges");
    work->request.count = lua_rawlen(L, -1);
    for (size_t i = 0; i < work->request.count; i++) {
        lua_rawgeti(L, -1, (int)i + 1);
        lua_getfield(L, -1, "low");
        lua_getfield(L, -2, "high");
        work->low[i] = luaL_checkinteger(L, -2);
        work->high[i] = luaL_checkinteger(L, -1);
        lua_pop(L, 3);
    }
}

static int load_run(lua_State *L) {
    load *self = luaL_checkudata(L, 1, TYPE);
    luaL_argcheck(L, self->pool != NULL, 1, "the load is closed");
    lua_Integer clients = luaL_checkinteger(L, 3);
    luaL_argcheck(L, clients >= 0 && clients <= MAX_CLIENTS, 3, "too many clients");
    double seconds = luaL_checknumber(L, 4);
    slice work = {.clients = (int)clients};
    read_workload(L, 2, &work);

    cistern_error *error = NULL;
    double began = cistern_now();
    if (!drive(self, &work, began + seconds, &error))
        return csl_push_failure(L, error);
    double elapsed = cistern_now() - began;

    cistern_stats stats = {.size = sizeof stats};
    cistern_pool_stats(self->pool, &stats);
    lua_createtable(L, 0, 8);
    csl_set_number(L, "elapsed", elapsed);
    csl_set_number(L, "completed", work.completed);
    csl_set_number(L, "errors", work.errors);
    csl_set_number(L, "seconds", work.seconds);
    csl_set_number(L, "squares", work.squares);
    csl_set_number(L, "running", self->running);
    csl_set_number(L, "connect_time", cistern_histogram_quantile(&stats.connect, 0.5));
    csl_set_string(L, "cause", work.cause);
    return 1;
}

static int load_close(lua_State *L) {
    load *self = luaL_checkudata(L, 1, TYPE);
    for (int i = 0; self->pool && i < MAX_CLIENTS; i++)
        cistern_call_free(self->clients[i].call);
    cistern_pool_unref(self->pool);
    self->pool = NULL;
    return 0;
}

static int load_new(lua_State *L) {
    cistern_pool *pool = csl_check_pool(L, 1);
    load *self = csl_new_object(L, sizeof *self, TYPE);
    cs_list_init(&self->ready);
    self->random[0] = (unsigned short)cs_now();
    self->pool = cistern_pool_ref(pool);
    return 1;
}

void csl_open_load(lua_State *L) {
    static const luaL_Reg methods[] = {{"run", load_run}, {"close", load_close}, {NULL, NULL}};
    csl_define_type(L, TYPE, methods, load_close);
    lua_pushcfunction(L, load_new);
    lua_setfield(L, -2, "load");
}
