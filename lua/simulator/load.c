/* simulator.load: a closed loop of clients on one pool, for `cistern tune`. Each sends its next request as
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
    MAX_PARAMS = 32,
    MAX_STATEMENTS = 256
};

typedef enum {
    MODE_QUERY,
    MODE_SCRIPT,
    MODE_LEASE, /* takes a connection, and sends each statement once the last has been answered */
    MODE_ATOMIC
} mode;

typedef struct {
    cs_link link; /* in `ready` once its call is done */
    cs_link *ready;
    cistern_call *call;
    double started;
    int64_t values[MAX_PARAMS]; /* of this request */
    cistern_conn *lease;
    size_t sent; /* statements, on the lease */
} client;

typedef struct {
    cistern_pool *pool;
    int running;
    cs_link ready;
    unsigned short random[3];
    client clients[MAX_CLIENTS];
} load;

typedef struct {
    cistern_step step;
    size_t ranges[MAX_PARAMS]; /* of each parameter */
    cistern_param params[MAX_PARAMS];
} statement;

/* The arguments and the results of one call of load:run. */
typedef struct {
    mode mode;
    statement statements[MAX_STATEMENTS];
    size_t statement_count, range_count;
    int64_t low[MAX_PARAMS], high[MAX_PARAMS];
    char texts[MAX_PARAMS][24]; /* the values of the call that is being made, which copies them */
    int clients;
    double completed, errors, seconds, squares;
    char cause[CISTERN_TEXT_SIZE]; /* of the first error */
} slice;

static void on_done(void *context) {
    client *self = context;
    cs_list_push_back(self->ready, &self->link);
}

static cistern_step bind_values(slice *work, size_t index, const client *sender) {
    statement *own = &work->statements[index];
    for (size_t i = 0; i < own->step.count; i++) {
        char *text = work->texts[own->ranges[i]];
        int length = snprintf(text, sizeof work->texts[0], "%" PRId64, sender->values[own->ranges[i]]);
        own->params[i] = (cistern_param){.data = text, .length = (size_t)length};
    }
    return own->step;
}

static cistern_call *make_call(load *self, client *sender, slice *work, cistern_error **error) {
    if (work->mode == MODE_LEASE && !sender->lease)
        return cistern_call_acquire(self->pool, NULL, error);
    if (work->mode == MODE_ATOMIC) {
        cistern_step steps[MAX_STATEMENTS];
        for (size_t i = 0; i < work->statement_count; i++)
            steps[i] = bind_values(work, i, sender);
        cistern_request request = CISTERN_INIT(cistern_request, .verb = CISTERN_ATOMIC, .steps = steps,
                                               .step_count = work->statement_count);
        return cistern_call_pool(self->pool, NULL, &request, error);
    }
    cistern_step step = bind_values(work, sender->sent++, sender);
    cistern_request request = CISTERN_INIT(
        cistern_request, .verb = work->mode == MODE_SCRIPT ? CISTERN_SCRIPT : CISTERN_QUERY, .sql = step.sql,
        .sql_length = step.sql_length, .params = step.params, .count = step.count);
    return sender->lease ? cistern_call_conn(sender->lease, NULL, &request, error)
                         : cistern_call_pool(self->pool, NULL, &request, error);
}

/* Goes on with its lease, or else starts a request. */
static bool send_next(load *self, client *sender, slice *work, cistern_error **error) {
    if (!sender->lease) {
        for (size_t i = 0; i < work->range_count; i++) {
            double width = (double)(work->high[i] - work->low[i] + 1);
            sender->values[i] = work->low[i] + (int64_t)(erand48(self->random) * width);
        }
        sender->sent = 0;
        sender->started = cistern_now();
    }
    sender->ready = &self->ready;
    sender->call = make_call(self, sender, work, error);
    if (!sender->call)
        return false;
    self->running++;
    if (cistern_call_done(sender->call))
        on_done(sender);
    else
        cistern_call_notify(sender->call, on_done, sender);
    return true;
}

static void release(client *sender) {
    if (sender->lease)
        cistern_release(sender->lease);
    sender->lease = NULL;
}

static void collect(load *self, client *sender, slice *work) {
    cistern_error *error = cistern_call_take_error(sender->call);
    double took = cistern_now() - sender->started;
    if (work->mode == MODE_LEASE && !sender->lease)
        sender->lease = cistern_call_take_conn(sender->call);
    cistern_call_free(sender->call);
    sender->call = NULL;
    self->running--;
    if (sender->lease && !error && sender->sent < work->statement_count)
        return;
    release(sender);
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
        if ((sender->lease || sender - self->clients < work->clients) &&
            !send_next(self, sender, work, error))
            return false;
    }
    return true;
}

/* Pushes a list of the table that is on top, and returns its length. */
static size_t push_list(lua_State *L, const char *field, size_t longest) {
    lua_getfield(L, -1, field);
    if (!lua_istable(L, -1) || lua_rawlen(L, -1) > longest)
        luaL_error(L, "the workload has bad %s", field);
    return lua_rawlen(L, -1);
}

/* Its text stays in the workload's table. */
static void read_statement(lua_State *L, statement *own, size_t range_count) {
    own->step = CISTERN_INIT(cistern_step, .params = own->params);
    lua_getfield(L, -1, "sql");
    luaL_checktype(L, -1, LUA_TSTRING);
    own->step.sql = lua_tolstring(L, -1, &own->step.sql_length);
    lua_pop(L, 1);
    own->step.count = push_list(L, "ranges", MAX_PARAMS);
    for (size_t i = 0; i < own->step.count; i++, lua_pop(L, 1)) {
        lua_rawgeti(L, -1, (int)i + 1);
        own->ranges[i] = (size_t)luaL_checkinteger(L, -1) - 1;
        if (own->ranges[i] >= range_count)
            luaL_error(L, "the workload has no such range");
    }
    lua_pop(L, 1);
}

static void read_workload(lua_State *L, int index, slice *work) {
    static const char *const modes[] = {"query", "script", "lease", "atomic", NULL};
    luaL_checktype(L, index, LUA_TTABLE);
    lua_getfield(L, index, "mode");
    work->mode = (mode)luaL_checkoption(L, -1, NULL, modes);
    lua_pushvalue(L, index);
    work->range_count = push_list(L, "ranges", MAX_PARAMS);
    for (size_t i = 0; i < work->range_count; i++, lua_pop(L, 3)) {
        lua_rawgeti(L, -1, (int)i + 1);
        lua_getfield(L, -1, "low");
        lua_getfield(L, -2, "high");
        work->low[i] = luaL_checkinteger(L, -2);
        work->high[i] = luaL_checkinteger(L, -1);
    }
    lua_pop(L, 1);
    work->statement_count = push_list(L, "statements", MAX_STATEMENTS);
    for (size_t i = 0; i < work->statement_count; i++, lua_pop(L, 1)) {
        lua_rawgeti(L, -1, (int)i + 1);
        read_statement(L, &work->statements[i], work->range_count);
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
    for (int i = 0; self->pool && i < MAX_CLIENTS; i++) {
        cistern_call_free(self->clients[i].call);
        release(&self->clients[i]);
    }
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
