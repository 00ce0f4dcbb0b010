/* pg_blocking_pids stops the whole lock manager for each waiter that it is asked about, and its answers
 * together grow with the square of a queue. So pg_locks is read once, and only if somebody waits, and the
 * chains are followed here.
 *
 * pg_locks does not show a queue's order. A holder whose mode conflicts with that of any waiter is taken to
 * block them all, since the others are as a rule queued behind that one.
 */
#include "sandbox/runner/blockers.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/list.h"
#include "base/text.h"
#include "base/time.h"

#define IN_DATABASE                                                                                          \
    "datid = (select oid from pg_catalog.pg_database where datname = pg_catalog.current_database())"
#define SAME_APPLICATION "application_name = pg_catalog.current_setting('application_name')"
#define MS_SINCE(time) "(extract(epoch from pg_catalog.clock_timestamp() - " time ") * 1000)::bigint"

// clang-format off
static const char ANY_WAITS[] =
    "select count(*) filter (where " IN_DATABASE " and " CSL_MAY_WAIT_FOR_LOCK "),"
    " count(*) filter (where " IN_DATABASE " and " SAME_APPLICATION "), count(*) "
    "from pg_catalog.pg_stat_get_activity(null)";
enum { MAY_WAIT, OUR_SESSIONS, ALL_SESSIONS };

/* Nobody waits for a lock on the fast path. One who waits for a row waits for a transaction, and only the
 * tuple lock that it holds meanwhile names the table. `is true` keeps the planner, which expects few rows, to a
 * hash in place of a nested loop. */
static const char REQUESTS[] =
    "with sessions as materialized ("
    " select pid, " SAME_APPLICATION " and pg_catalog.pg_get_userbyid(usesysid) = session_user as ours"
    " from pg_catalog.pg_stat_get_activity(null) where " IN_DATABASE "), "
    "locks as materialized ("
    " select pg_catalog.concat_ws(' ', locktype, database, relation, page, tuple, virtualxid, transactionid,"
    "  classid, objid, objsubid) collate \"C\" as tag, pid, granted, mode, locktype, relation, waitstart"
    " from pg_catalog.pg_locks where not fastpath and mode <> 'SIReadLock') "
    "select dense_rank() over (order by tag) - 1, pid, granted::int, mode, locktype, relation,"
    " " MS_SINCE("waitstart") ", (pid in (select pid from sessions where ours))::int "
    "from locks where locktype = 'tuple' and pid in (select pid from sessions)"
    " or tag in (select tag from locks where not granted and (pid in (select pid from sessions)) is true) "
    "order by 1";
enum { LOCK, PID, GRANTED, MODE, LOCK_TYPE, RELATION, WAITED, OURS };

static const char WORST_ROOTS[] =
    "select place, " MS_SINCE("xact_start") ","
    " case when state like 'idle%' then " MS_SINCE("state_change") " end,"
    " nullif(relation, 0)::pg_catalog.regclass, application_name,"
    " case when usesysid is not null then pg_catalog.pg_get_userbyid(usesysid) end, state,"
    " case when state is not null then query end "
    "from (select row[1]::int as place, row[2]::int as root, row[3] as blocked, row[4]::oid as relation from ("
    "  select pg_catalog.string_to_array(line, ' ')::bigint[] as row"
    "  from pg_catalog.unnest(pg_catalog.string_to_array($1, ',')) line) lines) roots"
    " left join lateral pg_catalog.pg_stat_get_activity(root) on true "
    "where leader_pid is null order by blocked desc, xact_start, root limit $2";
enum { PLACE, AGE, IDLE_FOR, RELATION_NAME, APPLICATION, USER, STATE, STATEMENT };

/* PostgreSQL's table of conflicting modes, in the same order across as down. */
static const struct { const char *name, *conflicts; } MODES[] = {
    {"AccessShareLock",          ".......X"},
    {"RowShareLock",             "......XX"},
    {"RowExclusiveLock",         "....XXXX"},
    {"ShareUpdateExclusiveLock", "...XXXXX"},
    {"ShareLock",                "..XX.XXX"},
    {"ShareRowExclusiveLock",    "..XXXXXX"},
    {"ExclusiveLock",            ".XXXXXXX"},
    {"AccessExclusiveLock",      "XXXXXXXX"},
};
// clang-format on

static const char *text_at(const cistern_result *result, int row, int column) {
    const char *text = cistern_result_value(result, row, column, NULL);
    return text ? text : "";
}

static int64_t number_at(const cistern_result *result, int row, int column) {
    return strtoll(text_at(result, row, column), NULL, 10);
}

/* An index that the server gives back, kept within its array whatever it sends. */
static size_t index_at(const cistern_result *result, int row, int column, int count) {
    return (uint64_t)number_at(result, row, column) % (uint64_t)count;
}

static double seconds_at(const cistern_result *result, int row, int column) {
    return *text_at(result, row, column) ? fmax((double)number_at(result, row, column) / 1000, 0) : -1;
}

/* ---- Who waits for whom ---- */

/* A lock, with those who hold it or wait for it. */
typedef struct {
    int first_row, end_row;
    int waiting;
    double longest;
    bool is_blocked_by[CS_COUNT(MODES)];
    const void *reached_from; /* the latest root whose chains led here */
} queue;

/* A row of REQUESTS. */
typedef struct {
    int pid, row;
    bool granted, ours;
    size_t mode;
    queue *queue;
    int blocked, blocked_ours; /* for a root's most awaited lock: all who are behind that session */
} request;

/* Each array has room for an entry for every row. */
typedef struct {
    const cistern_result *rows;
    int count;
    queue *queues;
    request *requests;            /* by pid, and a session's wait before what it holds */
    const request **first_of_row; /* the first request of the row's session */
    const request **to_visit;
} graph;

static size_t find_mode(const char *name) {
    size_t mode = 0;
    while (mode + 1 < CS_COUNT(MODES) && strcmp(name, MODES[mode].name) != 0)
        mode++;
    return mode;
}

static int compare_requests(const void *left, const void *right) {
    const request *a = left, *b = right;
    return a->pid != b->pid ? (a->pid > b->pid) - (a->pid < b->pid) : a->granted - b->granted;
}

static void read_requests(graph *g, csl_locks *locks) {
    for (int row = 0; row < g->count; row++) {
        queue *q = &g->queues[index_at(g->rows, row, LOCK, g->count)];
        request *r = &g->requests[row];
        *r = (request){.pid = (int)number_at(g->rows, row, PID),
                       .row = row,
                       .granted = number_at(g->rows, row, GRANTED) != 0,
                       .ours = number_at(g->rows, row, OURS) != 0,
                       .mode = find_mode(text_at(g->rows, row, MODE)),
                       .queue = q};
        q->first_row = q->end_row > 0 ? q->first_row : row;
        q->end_row = row + 1;
        if (r->granted)
            continue;
        q->waiting++;
        for (size_t mode = 0; mode < CS_COUNT(MODES); mode++)
            q->is_blocked_by[mode] |= MODES[r->mode].conflicts[mode] == 'X';
        locks->waiting++;
        q->longest = fmax(q->longest, seconds_at(g->rows, row, WAITED));
        locks->longest = fmax(locks->longest, q->longest);
    }
    qsort(g->requests, (size_t)g->count, sizeof *g->requests, compare_requests);
    const request *first = g->requests;
    for (const request *r = first; r < g->requests + g->count; r++) {
        first = r->pid == first->pid ? first : r;
        g->first_of_row[r->row] = first;
    }
}

#define EACH_OF_SESSION(r, g, first)                                                                         \
    for (const request *r = (first); r < (g)->requests + (g)->count && r->pid == (first)->pid; r++)

static bool blocks(const request *r) {
    return r->granted && r->queue->is_blocked_by[r->mode];
}

/* The first request of the row's session, if that row is its wait. */
static const request *waiter_at(const graph *g, int row) {
    const request *first = g->first_of_row[row];
    return first->row == row && !first->granted ? first : NULL;
}

/* A session waits in one queue, and a queue is entered once, so nobody is counted twice. */
static void count_blocked(const graph *g, const request *root, request *into) {
    int blocked = 0;
    for (int next = -1; next < blocked; next++) {
        const request *session = next < 0 ? root : g->to_visit[next];
        EACH_OF_SESSION(r, g, session) {
            if (!blocks(r) || r->queue->reached_from == root)
                continue;
            r->queue->reached_from = root;
            for (int row = r->queue->first_row; row < r->queue->end_row; row++)
                if (waiter_at(g, row) && blocked < g->count)
                    g->to_visit[blocked++] = waiter_at(g, row);
        }
    }
    into->blocked = blocked;
    for (int i = 0; i < blocked; i++)
        into->blocked_ours += g->to_visit[i]->ours;
}

static const request *most_awaited(const graph *g, const request *root) {
    const request *most = NULL;
    EACH_OF_SESSION(r, g, root)
        most = blocks(r) && (!most || r->queue->waiting > most->queue->waiting) ? r : most;
    return most;
}

static int64_t find_relation(const graph *g, const queue *q) {
    if (strcmp(text_at(g->rows, q->first_row, LOCK_TYPE), "transactionid") != 0)
        return number_at(g->rows, q->first_row, RELATION);
    for (int row = q->first_row; row < q->end_row; row++) {
        const request *waiter = waiter_at(g, row);
        if (!waiter)
            continue;
        EACH_OF_SESSION(r, g, waiter)
            if (strcmp(text_at(g->rows, r->row, LOCK_TYPE), "tuple") == 0)
                return number_at(g->rows, r->row, RELATION);
    }
    return 0;
}

/* For WORST_ROOTS. The place is that of the root's most awaited lock among the requests. */
static char *list_roots(const graph *g, size_t *length) {
    char *text = NULL;
    FILE *out = open_memstream(&text, length);
    if (!out)
        return NULL;
    const char *separator = "";
    for (const request *r = g->requests; r < g->requests + g->count; r++) {
        const request *held = r == g->first_of_row[r->row] && r->granted ? most_awaited(g, r) : NULL;
        if (!held)
            continue;
        ptrdiff_t place = held - g->requests;
        count_blocked(g, r, &g->requests[place]);
        (void)fprintf(out, "%s%td %d %d %lld", separator, place, r->pid, held->blocked,
                      (long long)find_relation(g, held->queue));
        separator = ",";
    }
    if (fclose(out) == 0)
        return text;
    free(text);
    return NULL;
}

/* ---- The blockers ---- */

static void read_blocker(const graph *g, const cistern_result *roots, int row, csl_blocker *blocker) {
    const request *held = &g->requests[index_at(roots, row, PLACE, g->count)];
    *blocker = (csl_blocker){
        .pid = held->pid,
        .blocked = held->blocked,
        .blocked_ours = held->blocked_ours,
        .ours = held->ours,
        .blocking_for = held->queue->longest,
        .age = seconds_at(roots, row, AGE),
        .idle_for = seconds_at(roots, row, IDLE_FOR),
    };
    cs_text_copy(blocker->lock, sizeof blocker->lock, text_at(g->rows, held->row, LOCK_TYPE));
    cs_text_copy(blocker->mode, sizeof blocker->mode, MODES[held->mode].name);
    cs_text_copy(blocker->relation, sizeof blocker->relation, text_at(roots, row, RELATION_NAME));
    cs_text_copy(blocker->application, sizeof blocker->application, text_at(roots, row, APPLICATION));
    cs_text_copy(blocker->user, sizeof blocker->user, text_at(roots, row, USER));
    /* The holder of a hot row has often gone on to its next transaction since the locks were read. */
    if (strcmp(blocker->lock, "transactionid") == 0 && held->pid && blocker->age < blocker->blocking_for) {
        blocker->age = blocker->idle_for = -1;
        return;
    }
    cs_text_copy(blocker->state, sizeof blocker->state, held->pid ? text_at(roots, row, STATE) : "prepared");
    cistern_sql_shape(text_at(roots, row, STATEMENT), blocker->statement, sizeof blocker->statement);
}

static bool read_blockers(cistern_conn *conn, const cistern_view *view, const graph *g, csl_locks *locks,
                          cistern_error **error) {
    size_t length = 0;
    char most[16], *list = list_roots(g, &length);
    if (!list)
        return cs_fail_memory(error);
    cistern_param params[] = {
        {.data = list, .length = length},
        {.data = most, .length = (size_t)snprintf(most, sizeof most, "%d", CSL_BLOCKERS)}};
    cistern_result *roots = cistern_conn_query(conn, view, WORST_ROOTS, params, CS_COUNT(params), error);
    free(list);
    if (!roots)
        return false;
    for (int row = 0; row < cistern_result_rows(roots) && row < CSL_BLOCKERS; row++)
        read_blocker(g, roots, row, &locks->blockers[locks->blocker_count++]);
    cistern_result_free(roots);
    return true;
}

static bool follow_chains(cistern_conn *conn, const cistern_view *view, const cistern_result *rows,
                          csl_locks *locks, cistern_error **error) {
    size_t count = (size_t)cistern_result_rows(rows);
    if (count == 0)
        return true;
    graph g = {rows,
               (int)count,
               calloc(count, sizeof(queue)),
               calloc(count, sizeof(request)),
               (const request **)calloc(count, sizeof(request *)),
               (const request **)calloc(count, sizeof(request *))};
    bool ok = g.queues && g.requests && g.first_of_row && g.to_visit;
    if (ok)
        read_requests(&g, locks);
    ok = ok ? read_blockers(conn, view, &g, locks, error) : cs_fail_memory(error);
    free(g.queues);
    free(g.requests);
    free((void *)g.first_of_row);
    free((void *)g.to_visit);
    return ok;
}

bool csl_read_locks(cistern_conn *conn, const cistern_view *view, csl_locks *locks,
                    csl_session_counts *sessions, cistern_error **error) {
    cistern_result *result = cistern_conn_query(conn, view, ANY_WAITS, NULL, 0, error);
    if (!result)
        return false;
    bool any_waits = number_at(result, 0, MAY_WAIT) > 0;
    *locks = (csl_locks){.time = cs_unix_time()};
    *sessions = (csl_session_counts){number_at(result, 0, ALL_SESSIONS), number_at(result, 0, OUR_SESSIONS)};
    cistern_result_free(result);
    if (!any_waits)
        return true;
    result = cistern_conn_query(conn, view, REQUESTS, NULL, 0, error);
    bool ok = result && follow_chains(conn, view, result, locks, error);
    cistern_result_free(result);
    return ok;
}
