/* A pool's statistics and listings as Lua tables. */
#include "base/text.h"
#include "binding/binding.h"

#define INTEGER(from, field) csl_set_integer(L, #field, (int64_t)(from)->field)
#define NUMBER(from, field) csl_set_number(L, #field, (from)->field)
#define BOOLEAN(from, field) csl_set_boolean(L, #field, (from)->field)
#define TEXT(from, field) csl_set_string(L, #field, *(from)->field ? (from)->field : NULL)

static void set_gauges(lua_State *L, const cistern_stats *stats) {
    INTEGER(stats, min);
    INTEGER(stats, max);
    INTEGER(stats, limit);
    INTEGER(stats, total);
    INTEGER(stats, idle);
    INTEGER(stats, busy);
    INTEGER(stats, connecting);
    INTEGER(stats, closing);
    INTEGER(stats, waiting);
    INTEGER(stats, max_waiting);
    INTEGER(stats, left_behind);
    INTEGER(stats, leaked);
    BOOLEAN(stats, paused);
    BOOLEAN(stats, down);
    BOOLEAN(stats, warmed);
    BOOLEAN(stats, is_closed);
    NUMBER(stats, oldest_wait);
    NUMBER(stats, override_left);
    TEXT(stats, last_error);
    TEXT(stats, last_failure);
    INTEGER(stats, asked_max);
    INTEGER(stats, reserved);
    INTEGER(stats, room);
    INTEGER(stats, waiting_at_cap);
    INTEGER(stats, waiting_for_key);
    TEXT(stats, record_error);
    TEXT(stats, credentials_error);
    if (stats->fleet_total > 0) {
        lua_createtable(L, 0, 3);
        csl_set_integer(L, "members", stats->fleet_members);
        csl_set_integer(L, "total", stats->fleet_total);
        csl_set_integer(L, "share", stats->fleet_share);
        lua_setfield(L, -2, "fleet");
    }
}

static void set_counters(lua_State *L, const cistern_stats *stats) {
    INTEGER(stats, arrivals);
    INTEGER(stats, acquired);
    INTEGER(stats, released);
    INTEGER(stats, timeouts);
    INTEGER(stats, rejected);
    INTEGER(stats, opened);
    INTEGER(stats, closed);
    INTEGER(stats, connect_errors);
    INTEGER(stats, credentials_fetches);
    INTEGER(stats, credentials_errors);
    INTEGER(stats, queries);
    INTEGER(stats, errors);
    INTEGER(stats, query_timeouts);
    INTEGER(stats, cancels);
    INTEGER(stats, resets);
    INTEGER(stats, shared);
    INTEGER(stats, leaks);
    INTEGER(stats, resizes);
    INTEGER(stats, policy_errors);
    INTEGER(stats, cache_hits);
    INTEGER(stats, cache_misses);
    INTEGER(stats, cache_evictions);
    INTEGER(stats, events_dropped);
    NUMBER(stats, busy_seconds);
    NUMBER(stats, open_seconds);
    NUMBER(stats, max_seconds);
    lua_newtable(L);
    for (int reason = 0; cistern_close_reason_name(reason); reason++)
        csl_set_integer(L, cistern_close_reason_name(reason), (int64_t)stats->closed_by[reason]);
    lua_setfield(L, -2, "closed_by");
}

/* The list of buckets ends at the last that is not empty. */
static void set_histogram(lua_State *L, const char *name, const cistern_histogram *histogram) {
    lua_createtable(L, 0, 5);
    csl_set_integer(L, "count", (int64_t)histogram->count);
    csl_set_number(L, "sum", histogram->sum);
    csl_set_number(L, "p50", cistern_histogram_quantile(histogram, 0.5));
    csl_set_number(L, "p99", cistern_histogram_quantile(histogram, 0.99));
    int used = CISTERN_BUCKETS;
    while (used > 0 && histogram->buckets[used - 1] == 0)
        used--;
    lua_createtable(L, used, 0);
    for (int i = 0; i < used; i++) {
        lua_pushinteger(L, (lua_Integer)histogram->buckets[i]);
        lua_rawseti(L, -2, i + 1);
    }
    lua_setfield(L, -2, "buckets");
    lua_setfield(L, -2, name);
}

static int stats(lua_State *L) {
    cistern_stats stats = {.size = sizeof stats};
    cistern_pool_stats(csl_check_pool(L, 1), &stats);
    lua_createtable(L, 0, 64);
    set_gauges(L, &stats);
    set_counters(L, &stats);
    set_histogram(L, "wait", &stats.wait);
    set_histogram(L, "hold", &stats.hold);
    set_histogram(L, "query", &stats.query);
    set_histogram(L, "connect", &stats.connect);
    return 1;
}

/* A number that changes with any of the statistics but those that run on in an idle pool, and open_seconds.
 * It makes no table. */
static int stats_mark(lua_State *L) {
    cistern_stats stats = {.size = sizeof stats};
    cistern_pool_stats(csl_check_pool(L, 1), &stats);
    double open_seconds = stats.open_seconds;
    stats.at = stats.open_seconds = stats.max_seconds = 0;
    lua_pushnumber(L, (lua_Number)cs_block_hash(&stats, sizeof stats));
    lua_pushnumber(L, open_seconds);
    return 2;
}

/* Pushes a table for each entry that `list` gives. The count can grow between asking for it and reading. */
#define LISTING(function, type, list, fill)                                                                  \
    static int function(lua_State *L) {                                                                      \
        cistern_pool *pool = csl_check_pool(L, 1);                                                           \
        type *entries = NULL; /* NOLINT(bugprone-macro-parentheses): a type */                               \
        size_t capacity = 0, count;                                                                          \
        while ((count = list(pool, entries, capacity)) > capacity) {                                         \
            capacity = count + 8;                                                                            \
            entries = lua_newuserdata(L, capacity * sizeof *entries);                                        \
            entries->size = sizeof *entries;                                                                 \
        }                                                                                                    \
        lua_createtable(L, (int)count, 0);                                                                   \
        for (size_t i = 0; i < count; i++) {                                                                 \
            lua_createtable(L, 0, 8);                                                                        \
            fill(L, &entries[i]);                                                                            \
            lua_rawseti(L, -2, (int)i + 1);                                                                  \
        }                                                                                                    \
        return 1;                                                                                            \
    }

static void fill_client(lua_State *L, const cistern_client_info *info) {
    csl_set_string(L, "name", info->name);
    INTEGER(info, busy);
    INTEGER(info, waiting);
    INTEGER(info, acquired);
    INTEGER(info, timeouts);
    INTEGER(info, rejected);
    INTEGER(info, violations);
    NUMBER(info, wait_seconds);
    NUMBER(info, hold_seconds);
}

static void fill_kind(lua_State *L, const cistern_kind_info *info) {
    csl_set_string(L, "name", info->name);
    BOOLEAN(info, is_client);
    INTEGER(info, busy);
    INTEGER(info, waiting);
    INTEGER(info, arrivals);
    INTEGER(info, acquired);
    INTEGER(info, released);
    INTEGER(info, timeouts);
    INTEGER(info, rejected);
    NUMBER(info, hold_seconds);
    NUMBER(info, busy_seconds);
    NUMBER(info, since);
    set_histogram(L, "wait", &info->wait);
    csl_set_number(L, "wait_seconds", info->wait.sum);
    csl_set_number(L, "wait_p99", cistern_histogram_quantile(&info->wait, 0.99));
}

static void fill_key(lua_State *L, const cistern_key_info *info) {
    lua_pushlstring(L, info->key, info->key_length);
    lua_setfield(L, -2, "key");
    INTEGER(info, busy);
    INTEGER(info, waiting);
    INTEGER(info, acquired);
    INTEGER(info, released);
    INTEGER(info, refused);
    BOOLEAN(info, is_full);
    NUMBER(info, hold_seconds);
}

static void fill_connection(lua_State *L, const cistern_connection_info *info) {
    INTEGER(info, id);
    TEXT(info, state);
    if (info->backend_pid)
        INTEGER(info, backend_pid);
    INTEGER(info, uses);
    NUMBER(info, age);
    NUMBER(info, held_for);
    NUMBER(info, idle_for);
    BOOLEAN(info, running);
    TEXT(info, client);
    TEXT(info, where);
    TEXT(info, statement);
    TEXT(info, holder);
    INTEGER(info, sharers);
    BOOLEAN(info, leaked);
}

static void fill_statement(lua_State *L, const cistern_statement_info *info) {
    csl_set_string(L, "sql", info->sql);
    INTEGER(info, calls);
    INTEGER(info, errors);
    NUMBER(info, seconds);
    NUMBER(info, slowest);
}

static void fill_replica(lua_State *L, const cistern_replica_info *info) {
    INTEGER(info, id);
    TEXT(info, name);
    TEXT(info, state);
    TEXT(info, reason);
    if (info->lag >= 0)
        NUMBER(info, lag);
    INTEGER(info, resent);
}

LISTING(replicas, cistern_replica_info, cistern_pool_replicas, fill_replica)
LISTING(clients, cistern_client_info, cistern_pool_clients, fill_client)
LISTING(kinds, cistern_kind_info, cistern_pool_kinds, fill_kind)
LISTING(keys, cistern_key_info, cistern_pool_keys, fill_key)
LISTING(connections, cistern_connection_info, cistern_pool_connections, fill_connection)
LISTING(statements, cistern_statement_info, cistern_pool_statements, fill_statement)

void csl_open_inspect(lua_State *L) {
    static const luaL_Reg functions[] = {
        {"stats", stats},       {"clients", clients},         {"list_kinds", kinds},
        {"keys", keys},         {"connections", connections}, {"statements", statements},
        {"replicas", replicas}, {"stats_mark", stats_mark},   {NULL, NULL},
    };
    luaL_setfuncs(L, functions, 0);
    lua_createtable(L, CISTERN_BUCKETS, 0);
    for (int i = 0; i < CISTERN_BUCKETS; i++) {
        lua_pushnumber(L, cistern_histogram_bound(i));
        lua_rawseti(L, -2, i + 1);
    }
    lua_setfield(L, -2, "bucket_bounds");
}
