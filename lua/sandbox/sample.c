/* Turns an observation into the table that a script is given. */
#include "sandbox/sample.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/fields.h"

static void set_increase(lua_State *L, const char *name, uint64_t before, uint64_t after) {
    csl_set_integer(L, name, (int64_t)(after - before));
}

static double ratio(double amount, double whole) {
    return whole > 0 ? amount / whole : 0;
}

static void set_option(lua_State *L, const char *name, const char *text) {
    if (strcmp(text, "true") == 0 || strcmp(text, "false") == 0) {
        csl_set_boolean(L, name, text[0] == 't');
        return;
    }
    lua_pushstring(L, text);
    if (lua_isnumber(L, -1)) {
        double number = lua_tonumber(L, -1);
        lua_pop(L, 1);
        if (number == floor(number) && fabs(number) < 1e15)
            lua_pushinteger(L, (lua_Integer)number);
        else
            lua_pushnumber(L, number);
    }
    lua_setfield(L, -2, name);
}

/* The name is replicas.WHICH.KEY. */
static void add_replica_size(lua_State *L, const char *name, const char *value) {
    const char *which = strchr(name, '.') + 1, *key = strrchr(name, '.') + 1;
    csl_enter(L, "replicas");
    if (strspn(which, "0123456789") == (size_t)(key - which - 1))
        lua_pushinteger(L, strtol(which, NULL, 10));
    else
        lua_pushlstring(L, which, (size_t)(key - which - 1));
    lua_pushvalue(L, -1);
    lua_rawget(L, -3);
    if (lua_isnil(L, -1)) {
        lua_pop(L, 1);
        lua_newtable(L);
    }
    set_option(L, key, value);
    lua_rawset(L, -3);
    lua_pop(L, 1);
}

static void add_nested_setting(void *context, const char *client, const char *name, const char *value) {
    lua_State *L = context;
    if (!client && strncmp(name, "replicas.", strlen("replicas.")) == 0)
        add_replica_size(L, name, value);
    if (!client)
        return;
    csl_enter(L, "clients");
    csl_enter(L, client);
    if (name)
        set_option(L, name, value);
    lua_pop(L, 2);
}

void csl_push_settings(lua_State *L, const cistern_options *options) {
    cistern_option_info option = {.size = sizeof option};
    lua_createtable(L, 0, 8);
    if (!options)
        return;
    for (size_t i = 0; cistern_option_at(i, &option); i++) {
        const char *text = option.policy_sees ? cistern_options_get(options, option.name) : NULL;
        if (text && strcmp(option.name, "budget.total") == 0) {
            csl_enter(L, "budget");
            set_option(L, "total", text);
            lua_pop(L, 1);
        } else if (text) {
            set_option(L, option.name, text);
        }
    }
    cistern_options_each(options, add_nested_setting, L);
}

static void push_workers(lua_State *L, const cistern_workers_stats *before,
                         const cistern_workers_stats *after, double interval) {
    double runs = (double)(after->run.count - before->run.count);
    /* A run is counted when it ends, so one that is still going shows only as an active thread. */
    double busy = fmax(ratio(after->run.sum - before->run.sum, interval), (double)after->active);

    lua_createtable(L, 0, 16);
    csl_set_integer(L, "min", after->min);
    csl_set_integer(L, "max", after->max);
    csl_set_integer(L, "limit", after->limit);
    csl_set_integer(L, "threads", after->threads);
    csl_set_integer(L, "active", after->active);
    csl_set_integer(L, "idle", after->idle);
    csl_set_integer(L, "queued", after->queued);
    csl_set_number(L, "oldest_wait", after->oldest_wait);
    csl_set_number(L, "utilization", fmin(1, ratio(busy, (double)after->max)));
    csl_set_number(L, "throughput", ratio(runs, interval));
    csl_set_number(L, "run_mean", ratio(after->run.sum - before->run.sum, runs));
    csl_set_number(L, "wait_p99", cistern_histogram_quantile_between(&before->wait, &after->wait, 0.99));
    set_increase(L, "rejected", before->rejected, after->rejected);
    set_increase(L, "failed", before->failed, after->failed);
}

/* A wait of under a millisecond is only the pool's own bookkeeping. */
static int64_t count_delayed(const cistern_histogram *before, const cistern_histogram *after) {
    uint64_t count = 0;
    for (int i = CISTERN_BUCKETS - 1; cistern_histogram_bound(i) > 0.001; i--)
        count += after->buckets[i] - before->buckets[i];
    return (int64_t)count;
}

static void set_pool_figures(lua_State *L, const cistern_stats *before, const cistern_stats *after,
                             const cistern_sample *sample) {
    csl_set_integer(L, "min", after->min);
    csl_set_integer(L, "max", after->max);
    csl_set_integer(L, "limit", after->limit);
    csl_set_integer(L, "total", after->total);
    csl_set_integer(L, "idle", after->idle);
    csl_set_integer(L, "busy", after->busy);
    csl_set_integer(L, "connecting", after->connecting);
    csl_set_integer(L, "waiting", after->waiting);
    csl_set_integer(L, "max_waiting", after->max_waiting);
    csl_set_boolean(L, "down", after->down);
    csl_set_boolean(L, "paused", after->paused);
    csl_set_boolean(L, "overridden", after->override_left > 0);

    csl_set_number(L, "interval", sample->interval);
    csl_set_number(L, "arrival_rate", sample->arrival_rate);
    csl_set_number(L, "throughput", sample->throughput);
    csl_set_number(L, "utilization", sample->utilization);
    csl_set_number(L, "concurrency", ratio(after->busy_seconds - before->busy_seconds, sample->interval));
    csl_set_number(L, "hold_mean", sample->hold_mean);
    csl_set_number(L, "hold_p50", cistern_histogram_quantile_between(&before->hold, &after->hold, 0.5));
    csl_set_number(L, "wait_p50", sample->wait_p50);
    csl_set_number(L, "wait_p99", sample->wait_p99);
    csl_set_number(L, "oldest_wait", sample->oldest_wait);
    csl_set_integer(L, "delayed", count_delayed(&before->wait, &after->wait));
    csl_set_number(L, "connect_time", ratio(after->connect.sum, (double)after->connect.count));
    csl_set_integer(L, "timeouts", (int64_t)sample->timeouts);
    csl_set_integer(L, "rejected", (int64_t)sample->rejected);
    csl_set_integer(L, "errors", (int64_t)sample->errors);
    set_increase(L, "opened", before->opened, after->opened);
    set_increase(L, "connect_errors", before->connect_errors, after->connect_errors);
}

/* One that is new has done nothing yet. */
static void push_replica(lua_State *L, const csl_lists *before, const csl_replica *now) {
    const csl_replica *then = now;
    for (size_t i = 0; i < before->replica_count; i++)
        then = before->replicas[i].info.id == now->info.id ? &before->replicas[i] : then;
    cistern_sample sample = {.size = sizeof sample};
    cistern_sample_between(&then->stats, &now->stats, &sample);
    lua_createtable(L, 0, 32);
    set_pool_figures(L, &then->stats, &now->stats, &sample);
    csl_set_string(L, "name", now->info.name);
    csl_set_string(L, "state", now->info.state);
    csl_set_number(L, "lag", now->info.lag >= 0 ? now->info.lag : 0);
    set_increase(L, "resent", then->info.resent, now->info.resent);
}

void csl_push_sample(lua_State *L, const csl_observation *seen) {
    const csl_reading *before = seen->before, *after = seen->after;
    cistern_sample sample = {.size = sizeof sample};
    cistern_sample_between(&before->pool, &after->pool, &sample);
    lua_createtable(L, 0, 34);
    csl_set_number(L, "time", seen->time);
    csl_set_boolean(L, "failed", seen->failed);
    set_pool_figures(L, &before->pool, &after->pool, &sample);

    csl_push_settings(L, seen->configured);
    if (seen->workers) {
        csl_enter(L, "workers");
        csl_set_integer(L, "min", seen->workers->min);
        csl_set_integer(L, "max", seen->workers->max);
        lua_pop(L, 1);
    }
    lua_setfield(L, -2, "configured");

    csl_set_lists(L, &before->lists, &after->lists, sample.interval);
    lua_createtable(L, (int)after->lists.replica_count, 0);
    for (size_t i = 0; i < after->lists.replica_count; i++) {
        push_replica(L, &before->lists, &after->lists.replicas[i]);
        lua_rawseti(L, -2, (int)i + 1);
    }
    lua_setfield(L, -2, "replicas");
    if (seen->workers) {
        push_workers(L, &before->workers, &after->workers, sample.interval);
        lua_setfield(L, -2, "workers");
    }
    if (seen->room != CSL_UNKNOWN)
        csl_set_integer(L, "server", seen->room);
    if (seen->peers != CSL_UNKNOWN)
        csl_set_integer(L, "peers", seen->peers);
    if (seen->locks) {
        csl_push_locks(L, seen->locks);
        lua_setfield(L, -2, "locks");
    }
    if (after->pool.fleet_total > 0) {
        csl_enter(L, "fleet");
        csl_set_integer(L, "members", after->pool.fleet_members);
        csl_set_integer(L, "total", after->pool.fleet_total);
        csl_set_integer(L, "share", after->pool.fleet_share);
        lua_pop(L, 1);
    }
}
