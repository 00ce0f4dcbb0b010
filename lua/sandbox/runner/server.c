/* Asks the server what no one pool can see: how many more connections it would accept, and how many the other
 * processes are using. */
#include <stdio.h>
#include <stdlib.h>

#include "sandbox/runner/state.h"

#define EVERY 5.0
#define AFTER_REFUSAL 300.0 /* the server does not have what the statement reads, or forbids it */
#define ALONE_FOR 2.0       /* how long a count of no peers is trusted */
#define ACQUIRE_TIMEOUT 0.1
#define QUERY_TIMEOUT 1.0

static const char ROOM[] =
    "select least("
    " pg_catalog.current_setting('max_connections')::int"
    "  - pg_catalog.current_setting('superuser_reserved_connections')::int"
    "  - coalesce(pg_catalog.current_setting('reserved_connections', true)::int, 0) - a.everyone,"
    " case when not r.rolsuper then nullif(d.datconnlimit, -1) - a.in_database end,"
    " case when not r.rolsuper then nullif(r.rolconnlimit, -1) - a.of_role end) "
    "from pg_catalog.pg_database d, pg_catalog.pg_roles r, lateral ("
    " select count(*) everyone, count(*) filter (where datid = d.oid) in_database,"
    "  count(*) filter (where usesysid = r.oid) of_role"
    " from pg_catalog.pg_stat_get_activity(null) where datid is not null and usesysid is not null) a "
    "where d.datname = pg_catalog.current_database() and r.rolname = session_user";

/* A connection in steady use is idle between two statements, so recent use counts too. */
static const char PEERS[] =
    "select count(*) from pg_catalog.pg_stat_get_activity(null) "
    "where application_name = pg_catalog.current_setting('application_name') and pid <> all($1::int[])"
    " and datid = (select oid from pg_catalog.pg_database where datname = pg_catalog.current_database())"
    " and query <> '' and (state <> 'idle' or state_change > pg_catalog.now() - interval '250 ms')";

static bool can_ask(const csl_thread *thread, const cistern_stats *stats) {
    bool would_open = stats->idle == 0 && (stats->busy == 0 || stats->total < stats->max);
    return stats->at >= thread->server.refused_until && !would_open && !stats->down && !stats->paused;
}

static bool ask(csl_thread *thread, const char *sql, const cistern_param *param, int64_t *answer) {
    cistern_view view = CISTERN_INIT(cistern_view, .internal = true, .acquire_timeout = ACQUIRE_TIMEOUT,
                                     .query_timeout = QUERY_TIMEOUT);
    cistern_error *error = NULL;
    cistern_result *result = cistern_query(thread->pool, &view, sql, param, param ? 1 : 0, &error);
    const char *text =
        result && cistern_result_rows(result) ? cistern_result_value(result, 0, 0, NULL) : NULL;
    bool answered = text != NULL;
    if (answered)
        *answer = strtol(text, NULL, 10);
    if (cistern_error_code(error) == CISTERN_SERVER)
        thread->server.refused_until = cistern_now() + AFTER_REFUSAL;
    cistern_result_free(result);
    cistern_error_free(error);
    return answered;
}

void csl_server_measure_room(csl_thread *thread) {
    const cistern_stats *stats = &thread->before.pool;
    bool unused = thread->server.is_measured && stats->acquired == thread->server.acquired;
    if (stats->at < thread->server.next || unused || !can_ask(thread, stats))
        return;
    thread->server.next = stats->at + EVERY;
    int64_t room;
    if (!ask(thread, ROOM, NULL, &room))
        return;
    thread->server.acquired = stats->acquired;
    thread->server.is_measured = true;
    thread->server.capacity = room + stats->idle + stats->busy;
}

/* An array of the pool's own backends, as text. */
static char *list_backends(cistern_pool *pool, size_t capacity, size_t *length) {
    cistern_connection_info *connections = malloc(capacity * sizeof *connections);
    char *text = NULL;
    FILE *out = connections ? open_memstream(&text, length) : NULL;
    if (out) {
        connections->size = sizeof *connections;
        size_t count = cistern_pool_connections(pool, connections, capacity);
        (void)fputs("{0", out);
        for (size_t i = 0; i < count && i < capacity; i++)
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
    char *own = list_backends(thread->pool, (size_t)(stats.limit + stats.total), &length);
    if (own && ask(thread, PEERS, &(cistern_param){.data = own, .length = length}, peers) && *peers == 0)
        thread->server.alone_until = stats.at + ALONE_FOR;
    free(own);
}

void csl_server_fill_in(csl_thread *thread, csl_observation *seen) {
    int64_t room = thread->server.capacity - seen->after->pool.total;
    seen->room = !thread->server.is_measured ? CSL_UNKNOWN : room > 0 ? room : 0;
    seen->peers = thread->server.peers;
    thread->server.peers = CSL_UNKNOWN;
}
