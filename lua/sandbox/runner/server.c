/* Asks the server what no one pool can see: how many more connections it would accept, and how many the other
 * processes are using. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "sandbox/runner/blockers.h"
#include "sandbox/runner/state.h"

#define ALONE_FOR 2.0 /* how long a count of no peers is trusted */
#define ACQUIRE_TIMEOUT 0.1

static const char ROOM[] =
    "select least("
    " pg_catalog.current_setting('max_connections')::int"
    "  - pg_catalog.current_setting('superuser_reserved_connections')::int"
    "  - coalesce(pg_catalog.current_setting('reserved_connections', true)::int, 0) - a.everyone,"
    " case when not r.rolsuper then nullif(d.datconnlimit, -1) - a.in_database end,"
    " case when not r.rolsuper then nullif(r.rolconnlimit, -1) - a.of_role end), a.may_wait "
    "from pg_catalog.pg_database d, pg_catalog.pg_roles r, lateral ("
    " select count(*) everyone, count(*) filter (where datid = d.oid) in_database,"
    "  count(*) filter (where usesysid = r.oid) of_role,"
    "  count(*) filter (where datid = d.oid and " CSL_MAY_WAIT_FOR_LOCK ") may_wait"
    " from pg_catalog.pg_stat_get_activity(null) where datid is not null and usesysid is not null) a "
    "where d.datname = pg_catalog.current_database() and r.rolname = session_user";

/* A connection in steady use is idle between two statements, so recent use counts too. */
static const char PEERS[] =
    "select count(*) from pg_catalog.pg_stat_get_activity(null) "
    "where application_name = pg_catalog.current_setting('application_name') and pid <> all($1::int[])"
    " and datid = (select oid from pg_catalog.pg_database where datname = pg_catalog.current_database())"
    " and query <> '' and (state <> 'idle' or state_change > pg_catalog.now() - interval '250 ms')";

bool csl_server_would_open(const cistern_stats *stats) {
    return stats->idle == 0 && (stats->busy == 0 || stats->total < stats->max);
}

static bool can_ask(const csl_thread *thread, const cistern_stats *stats) {
    return stats->at >= thread->server.refused_until && !csl_server_would_open(stats) && !stats->down &&
           !stats->paused;
}

bool csl_server_refuses(const cistern_error *error) {
    const char *sqlstate = cistern_error_code(error) == CISTERN_SERVER ? cistern_error_name(error) : "";
    return strncmp(sqlstate, "42", 2) == 0 || strncmp(sqlstate, "0A", 2) == 0;
}

/* Fills in a number for each column. */
static bool ask(csl_thread *thread, const char *sql, const cistern_param *param, int64_t *answers,
                int count) {
    cistern_view view = CISTERN_INIT(cistern_view, .internal = true, .acquire_timeout = ACQUIRE_TIMEOUT,
                                     .query_timeout = CSL_SERVER_TIMEOUT);
    cistern_error *error = NULL;
    cistern_result *result = cistern_query(thread->pool, &view, sql, param, param ? 1 : 0, &error);
    bool answered = result && cistern_result_rows(result) > 0;
    for (int column = 0; answered && column < count; column++) {
        const char *text = cistern_result_value(result, 0, column, NULL);
        answered = text != NULL;
        if (answered)
            answers[column] = strtol(text, NULL, 10);
    }
    if (csl_server_refuses(error))
        thread->server.refused_until = cistern_now() + CSL_AFTER_REFUSAL;
    cistern_result_free(result);
    cistern_error_free(error);
    return answered;
}

void csl_server_measure_room(csl_thread *thread) {
    const cistern_stats *stats = &thread->before.pool;
    bool unused = thread->server.is_measured && stats->acquired == thread->server.acquired;
    if (stats->at < thread->server.next || unused || !can_ask(thread, stats))
        return;
    thread->server.next = stats->at + CSL_ROOM_EVERY;
    int64_t answers[2];
    if (!ask(thread, ROOM, NULL, answers, 2))
        return;
    thread->server.acquired = stats->acquired;
    thread->server.is_measured = true;
    thread->server.capacity = answers[0] + stats->idle + stats->busy;
    csl_lock_watch_note(thread, stats, answers[1] > 0);
}

cistern_connection_info *csl_server_list_connections(cistern_pool *pool, const cistern_stats *stats,
                                                     size_t *count) {
    size_t capacity = (size_t)(stats->limit + stats->total);
    cistern_connection_info *connections = malloc(capacity * sizeof *connections);
    if (connections) {
        connections->size = sizeof *connections;
        size_t found = cistern_pool_connections(pool, connections, capacity);
        *count = found < capacity ? found : capacity;
    }
    return connections;
}

/* An array of the pool's own backends, as text. */
static char *list_backends(cistern_pool *pool, const cistern_stats *stats, size_t *length) {
    size_t count = 0;
    cistern_connection_info *connections = csl_server_list_connections(pool, stats, &count);
    char *text = NULL;
    FILE *out = connections ? open_memstream(&text, length) : NULL;
    if (out) {
        (void)fputs("{0", out);
        for (size_t i = 0; i < count; i++)
            (void)fprintf(out, ",%d", connections[i].backend_pid);
        (void)fputs("}", out);
        (void)fclose(out);
    }
    free(connections);
    return text;
}

void csl_server_count_peers(csl_thread *thread) {
    cistern_stats stats = {.size = sizeof stats};
    cistern_pool_stats(thread->pool, &stats);
    int64_t *peers = &thread->server.peers;
    *peers = stats.at < thread->server.alone_until ? 0 : CSL_UNKNOWN;
    if (*peers == 0 || !can_ask(thread, &stats))
        return;
    size_t length = 0;
    char *own = list_backends(thread->pool, &stats, &length);
    if (own && ask(thread, PEERS, &(cistern_param){.data = own, .length = length}, peers, 1) && *peers == 0)
        thread->server.alone_until = stats.at + ALONE_FOR;
    free(own);
}

void csl_server_fill_in(csl_thread *thread, csl_observation *seen) {
    int64_t room = thread->server.capacity - seen->after->pool.total;
    seen->room = !thread->server.is_measured ? CSL_UNKNOWN : room > 0 ? room : 0;
    seen->peers = thread->server.peers;
    thread->server.peers = CSL_UNKNOWN;
}
