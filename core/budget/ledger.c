#include "budget/ledger.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/list.h"
#include "base/text.h"
#include "budget/sql.h"
#include "engine/call.h"

#define STATEMENT_TIMEOUT 2.0
#define INSTALL_TIMEOUT 5.0
#define MISSING "3F000 42883 42P01" /* the schema, a function or a table */
#define READ_WRITE "set transaction read write; "
enum {
    MOST_PARAMS = 16
};

typedef struct {
    cistern_param items[MOST_PARAMS];
    char numbers[MOST_PARAMS][32];
    size_t count;
} params;

static void add_text(params *list, const char *text) {
    list->items[list->count++] = (cistern_param){.data = text, .length = strlen(text)};
}

static void add_amount(params *list, int64_t number, const char *unit) {
    (void)snprintf(list->numbers[list->count], sizeof list->numbers[0], "%" PRId64 "%s", number, unit);
    add_text(list, list->numbers[list->count]);
}

static void add_number(params *list, int64_t number) {
    add_amount(list, number, "");
}

static cistern_result *run_script(cistern_conn *conn, const char *sql, double timeout,
                                  cistern_error **error) {
    cistern_view view = CISTERN_INIT(cistern_view, .query_timeout = timeout, .internal = true);
    cistern_request request = CISTERN_INIT(cistern_request, .verb = CISTERN_SCRIPT, .sql = sql);
    cistern_result *result = NULL;
    cs_await(cistern_call_conn(conn, &view, &request, error), &result, error);
    return result;
}

/* Anything but numbers, intervals and plain words goes in hex, which no encoding or setting reads otherwise.
 */
static void write_literal(FILE *out, const char *text) {
    if (!text[strspn(text, "0123456789abcdefghijklmnopqrstuvwxyz {},-")]) {
        (void)fprintf(out, "'%s'", text);
        return;
    }
    (void)fputs("convert_from(decode('", out);
    for (; *text; text++)
        (void)fprintf(out, "%02x", (unsigned char)*text);
    (void)fputs("', 'hex'), pg_client_encoding())", out);
}

/* For a session that is read-only by default, and stays so for callers. The step must still be one message,
 * or a member could freeze with a lock held, and a message with two statements takes no parameters. */
static cistern_result *run_read_write(cistern_conn *conn, const char *sql, const params *list,
                                      cistern_error **error) {
    char *script = NULL;
    size_t size;
    FILE *out = open_memstream(&script, &size);
    if (out) {
        (void)fputs(READ_WRITE, out);
        for (char *end; *sql; sql++) {
            if (*sql != '$') {
                (void)fputc(*sql, out);
                continue;
            }
            write_literal(out, list->items[strtol(sql + 1, &end, 10) - 1].data);
            sql = end - 1;
        }
    }
    cistern_result *result = NULL;
    if (out && fclose(out) == 0 && script)
        result = run_script(conn, script, STATEMENT_TIMEOUT, error);
    else
        cs_fail_memory(error);
    free(script);
    return result;
}

/* Frees a failure that has one of these SQLSTATEs, and passes any other on. */
static bool is_excused(cistern_error *failure, const char *sqlstates, cistern_error **error) {
    if (cistern_error_code(failure) != CISTERN_SERVER || !strstr(sqlstates, cistern_error_name(failure)))
        return cs_fail_with(error, failure);
    cistern_error_free(failure);
    return true;
}

static cistern_result *run(cistern_conn *conn, const char *sql, const params *list, cistern_error **error) {
    cistern_view view = CISTERN_INIT(cistern_view, .query_timeout = STATEMENT_TIMEOUT, .internal = true);
    cistern_error *failure = NULL;
    cistern_result *result = cistern_conn_query(conn, &view, sql, list->items, list->count, &failure);
    return !result && is_excused(failure, "25006", error) ? run_read_write(conn, sql, list, error) : result;
}

static const cistern_result *last_part(const cistern_result *result) {
    return cistern_result_next(result) ? cistern_result_next(result) : result;
}

static int row_count(const cistern_result *result) {
    return cistern_result_rows(last_part(result));
}

static const char *text_at(const cistern_result *result, int row, const char *column) {
    result = last_part(result);
    for (int i = 0; i < cistern_result_columns(result); i++) {
        if (strcmp(cistern_result_column_name(result, i), column) == 0) {
            const char *value = cistern_result_value(result, row, i, NULL);
            return value ? value : "";
        }
    }
    return "";
}

static int64_t number_at(const cistern_result *result, int row, const char *column) {
    return strtoll(text_at(result, row, column), NULL, 10);
}

/* Frees the result of a statement that was run for its effect. */
static bool succeeded(cistern_result *result) {
    bool ok = result != NULL;
    cistern_result_free(result);
    return ok;
}

/* An override's total outranks a policy's, and that a configured one. Among equals the smallest holds. */
static int64_t agree_total(const cistern_result *survey) {
    int64_t total = 0, rank = -1;
    for (int row = 0; row < row_count(survey); row++) {
        int64_t its_total = number_at(survey, row, "total"), its_rank = number_at(survey, row, "total_rank");
        if (its_rank > rank || (its_rank == rank && its_total < total)) {
            total = its_total;
            rank = its_rank;
        }
    }
    return total;
}

static bool divide(const cistern_result *survey, cs_standing *standing, cistern_error **error) {
    int count = row_count(survey);
    cs_budget_member *members = calloc((size_t)count + 1, sizeof *members);
    if (!members)
        return cs_fail_memory(error);
    for (int row = 0; row < count; row++)
        members[row] = (cs_budget_member){number_at(survey, row, "id"), number_at(survey, row, "demand"),
                                          number_at(survey, row, "min"), number_at(survey, row, "max")};
    standing->members = count;
    standing->total = count > 0 ? agree_total(survey) : standing->total;
    standing->plan = cs_budget_divide(standing->total, members, (size_t)count);
    free(members);
    return true;
}

bool cs_ledger_plan(cistern_conn *conn, const char *budget, cs_standing *standing, cistern_error **error) {
    params list = {0};
    add_text(&list, budget);
    cs_standing old = *standing;
    cistern_result *result =
        run(conn, "select id, demand, min, max, total, total_rank from cistern.survey_v1($1)", &list, error);
    bool ok = result && divide(result, standing, error);
    cistern_result_free(result);
    if (!ok || (old.total == standing->total && old.members == standing->members &&
                memcmp(&old.plan, &standing->plan, sizeof old.plan) == 0))
        return ok;
    add_number(&list, standing->total);
    add_number(&list, standing->members);
    add_number(&list, standing->plan.tier);
    add_number(&list, standing->plan.level);
    add_number(&list, standing->plan.last_id);
    return succeeded(run(conn,
                         "update cistern.budgets_v1 set total = $2, members = $3, tier = $4, level = $5, "
                         "last_id = $6 where name = $1",
                         &list, error));
}

static void read_standing(const cistern_result *result, cs_standing *standing) {
    *standing = (cs_standing){
        .granted = number_at(result, 0, "granted"),
        .total = number_at(result, 0, "total"),
        .members = number_at(result, 0, "members"),
        .plans = *text_at(result, 0, "plans") == 't',
        .plan = {number_at(result, 0, "tier"), number_at(result, 0, "level"),
                 number_at(result, 0, "last_id")},
        .orders = {.last = number_at(result, 0, "last_order"),
                   .pause_order = number_at(result, 0, "pause_order"),
                   .override_order = number_at(result, 0, "override_order"),
                   .paused = *text_at(result, 0, "paused") == 't',
                   .override_left = cs_from_seconds((double)number_at(result, 0, "override_ms") / 1000)},
    };
    cs_orders *orders = &standing->orders;
    cs_text_copy(orders->min, sizeof orders->min, text_at(result, 0, "override_min"));
    cs_text_copy(orders->max, sizeof orders->max, text_at(result, 0, "override_max"));
    cs_text_copy(orders->reason, sizeof orders->reason, text_at(result, 0, "override_reason"));
}

bool cs_ledger_renew(cistern_conn *conn, const cs_renewal *renewal, cs_standing *standing,
                     cistern_error **error) {
    const cs_budget_member *member = &renewal->member;
    const int64_t numbers[] = {
        renewal->target, renewal->held,  member->demand,      renewal->drains ? -1 : member->min,
        member->max,     renewal->total, renewal->total_rank, renewal->last_order};
    params list = {0};
    add_text(&list, renewal->budget);
    add_number(&list, member->id);
    add_text(&list, renewal->host);
    add_number(&list, getpid());
    add_text(&list, renewal->pool);
    for (size_t i = 0; i < CS_COUNT(numbers); i++)
        add_number(&list, numbers[i]);
    add_text(&list, renewal->backends);
    add_amount(&list, renewal->lasts / CS_MILLISECOND, " ms");
    add_amount(&list, renewal->plan_after / CS_MILLISECOND, " ms");

    cistern_error *failure = NULL;
    cistern_result *result = run(conn, cs_budget_renew, &list, &failure);
    if (!result && is_excused(failure, MISSING, error) &&
        succeeded(run_script(conn, cs_budget_schema, INSTALL_TIMEOUT, error)))
        result = run(conn, cs_budget_renew, &list, error);
    if (!result)
        return false;
    read_standing(result, standing);
    cistern_result_free(result);
    return true;
}

bool cs_ledger_check_silent(cistern_conn *conn, const char *budget, cs_time patience, int64_t *silent,
                            cistern_error **error) {
    params list = {0};
    add_text(&list, budget);
    *silent = 0;
    /* The whole statement takes the server milliseconds to plan, and is seldom needed. */
    cistern_result *result = run(conn, cs_budget_silent, &list, error);
    bool ok = result != NULL, is_needed = ok && row_count(result) > 0;
    cistern_result_free(result);
    if (!is_needed)
        return ok;

    add_amount(&list, CS_BUDGET_CLAIM_TIME / CS_MILLISECOND, " ms");
    add_amount(&list, patience / CS_MILLISECOND, " ms");
    char *sql;
    if (asprintf(&sql, "%s%s", cs_budget_check_silent, cs_budget_terminate_frozen) < 0)
        return cs_fail_memory(error);
    cistern_error *failure = NULL;
    result = run(conn, sql, &list, &failure);
    free(sql);
    /* An administrator may have revoked pg_terminate_backend. */
    if (!result && is_excused(failure, "42501", error))
        result = run(conn, cs_budget_check_silent, &list, error);
    if (!result)
        return false;
    *silent = number_at(result, 0, "silent");
    cistern_result_free(result);
    return true;
}

bool cs_ledger_borrow(cistern_conn *conn, const cs_renewal *renewal, cs_time age, cs_standing *standing,
                      int64_t *obstacles, cistern_error **error) {
    params list = {0};
    add_text(&list, renewal->budget);
    add_number(&list, renewal->member.id);
    add_number(&list, renewal->target < renewal->member.demand ? renewal->target : renewal->member.demand);
    add_amount(&list, age / CS_MILLISECOND, " ms");
    cistern_result *result = run(conn, cs_budget_borrow, &list, error);
    if (!result)
        return false;
    if (row_count(result) > 0) {
        int64_t granted = number_at(result, 0, "granted");
        standing->granted = granted > standing->granted ? granted : standing->granted;
        *obstacles = number_at(result, 0, "obstacles");
    }
    cistern_result_free(result);
    return true;
}

bool cs_ledger_is_crowded(cistern_conn *conn, const cs_renewal *renewal, int64_t total, bool *crowded,
                          cistern_error **error) {
    params list = {0};
    add_text(&list, renewal->budget);
    add_number(&list, renewal->member.id);
    add_number(&list, total);
    cistern_result *result = run(conn, cs_budget_crowded, &list, error);
    if (!result)
        return false;
    *crowded = *text_at(result, 0, "crowded") == 't';
    cistern_result_free(result);
    return true;
}

bool cs_ledger_read_params(cistern_conn *conn, const cs_renewal *renewal, char **json, int64_t *order,
                           cistern_error **error) {
    params list = {0};
    *json = NULL;
    *order = 0;
    cistern_result *result =
        run(conn, "select where to_regclass('cistern.params_v1') is not null", &list, error);
    if (!result || row_count(result) == 0)
        return succeeded(result);
    cistern_result_free(result);

    add_text(&list, renewal->budget);
    result = run(conn, cs_budget_read_params, &list, error);
    if (!result)
        return false;
    const char *text = row_count(result) > 0 ? text_at(result, 0, "params") : "";
    if (row_count(result) > 0)
        *order = number_at(result, 0, "last_order");
    bool ok = !*text || (*json = strdup(text)) || cs_fail_memory(error);
    cistern_result_free(result);
    return ok;
}

bool cs_ledger_confirm_params(cistern_conn *conn, const cs_renewal *renewal, int64_t order,
                              cistern_error **error) {
    params list = {0};
    add_text(&list, renewal->budget);
    add_number(&list, renewal->member.id);
    add_number(&list, order);
    return succeeded(run(conn, cs_budget_confirm_params, &list, error));
}

bool cs_ledger_unlist(cs_target *target, cs_login *login, int64_t id, cs_patience patience) {
    cs_session *session = cs_session_connect(target, login, patience, NULL);
    if (!session)
        return false;
    char sql[128];
    (void)snprintf(sql, sizeof sql,
                   READ_WRITE "update cistern.members_v1 set backends = '{}' where id = %" PRId64, id);
    bool ok = cs_session_execute(session, sql, patience, NULL);
    cs_session_close(session, patience);
    return ok;
}
