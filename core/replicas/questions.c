#include "replicas/questions.h"

#include <stdlib.h>

#include "base/text.h"
#include "engine/call.h"

#define IDENTITY                                                                                             \
    "(select system_identifier from pg_catalog.pg_control_system()) || ' ' || pg_catalog.current_database()"

/* The place for the next record lies past a new page's header, where no replay ends. */
#define ASK_PRIMARY                                                                                          \
    "select " IDENTITY ", pg_catalog.pg_current_wal_flush_lsn() - '0/0', next - case "                       \
    "when next % pg_catalog.pg_size_bytes(pg_catalog.current_setting('wal_segment_size')) = 40 then 40 "     \
    "when next % pg_catalog.current_setting('wal_block_size')::int = 24 then 24 else 0 end, "                \
    "('x' || pg_catalog.left(pg_catalog.pg_walfile_name(pg_catalog.pg_current_wal_lsn()), "                  \
    "8))::bit(32)::int8 "                                                                                    \
    "from (select pg_catalog.pg_current_wal_insert_lsn() - '0/0' offset 0) as log(next)"

/* Without pg_read_all_stats only the control file tells the timeline, which is late to have a new one. */
#define ASK_REPLICA                                                                                          \
    "select " IDENTITY ", pg_catalog.pg_last_wal_replay_lsn() - '0/0', "                                     \
    "pg_catalog.pg_last_wal_receive_lsn() - '0/0', pg_catalog.pg_is_in_recovery()::int, "                    \
    "(select pg_catalog.count(*) from pg_catalog.pg_stat_wal_receiver), greatest(0, 1000 * "                 \
    "extract(epoch from pg_catalog.now() - pg_catalog.pg_last_xact_replay_timestamp()))::int8, greatest("    \
    "(select received_tli from pg_catalog.pg_stat_wal_receiver), "                                           \
    "(select min_recovery_end_timeline from pg_catalog.pg_control_recovery()), "                             \
    "(select timeline_id from pg_catalog.pg_control_checkpoint()))"

static void ask(cs_question *question, cistern_pool *pool, const char *sql, cs_time wait, bool past_max) {
    question->asked_at = cs_now();
    cistern_view view = CISTERN_INIT(cistern_view, .internal = true, .past_max = past_max, .no_cache = true,
                                     .acquire_timeout = cs_to_seconds(wait),
                                     .query_timeout = cs_to_seconds(CS_ANSWER_PATIENCE));
    question->call = cistern_call_pool(pool, &view, &CISTERN_INIT(cistern_request, .sql = sql), NULL);
}

/* A full pool must soon count as silence, so that the replicas' own word keeps them in use. */
void cs_ask_primary(cs_question *question, cistern_pool *pool, const cs_trail *trail, cs_time interval) {
    bool is_overdue =
        trail->count == 0 || cs_now() - trail->marks[trail->count - 1].last_at >= CS_ANSWER_PATIENCE;
    bool insists = is_overdue && *trail->silence && !trail->is_gone;
    ask(question, pool, ASK_PRIMARY, is_overdue ? CS_ANSWER_PATIENCE : interval, insists);
}

/* A server that refuses connects is known at once, and so is its return. */
void cs_ask_replica(cs_question *question, cistern_pool *probe) {
    cistern_pool_try_once(probe);
    ask(question, probe, ASK_REPLICA, CS_ANSWER_PATIENCE, false);
}

static uint64_t number_at(const cistern_result *result, int column) {
    const char *text = cistern_result_value(result, 0, column, NULL);
    return text ? strtoull(text, NULL, 10) : 0;
}

/* NULL with the code and the message. */
static cistern_result *take_answer(cs_question *question, cistern_code *code,
                                   char message[CISTERN_TEXT_SIZE]) {
    cistern_result *result = NULL;
    cistern_error *error = NULL;
    cs_await(question->call, &result, &error);
    question->call = NULL;
    *code = error ? cistern_error_code(error) : CISTERN_OK;
    if (error)
        cs_text_copy(message, CISTERN_TEXT_SIZE,
                     *code == CISTERN_QUERY_TIMEOUT || *code == CISTERN_TIMEOUT
                         ? "it did not answer within 1 s"
                         : cistern_error_message(error));
    cistern_error_free(error);
    return result;
}

uint32_t cs_hear_primary(cs_question *question, cs_trail *trail) {
    cistern_code code;
    cistern_result *result = take_answer(question, &code, trail->silence);
    trail->is_gone = code == CISTERN_UNAVAILABLE;
    if (!result)
        return 0;
    cs_trail_set_timeline(trail, number_at(result, 3));
    cs_trail_add(trail, cistern_result_value(result, 0, 0, NULL), number_at(result, 1), number_at(result, 2),
                 question->asked_at);
    uint32_t origin = cistern_result_origin(result);
    cistern_result_free(result);
    return origin;
}

cistern_code cs_hear_replica(cs_question *question, cs_standing *standing) {
    cistern_code code;
    cistern_result *result = take_answer(question, &code, standing->failure);
    if (!result)
        return code;
    cs_report report = {.asked_at = question->asked_at,
                        .answered_at = cs_now(),
                        .replayed = number_at(result, 1),
                        .received = number_at(result, 2),
                        .is_standby = number_at(result, 3),
                        .is_streaming = number_at(result, 4),
                        .timeline = number_at(result, 6),
                        .idle_for = (cs_time)number_at(result, 5) * CS_MILLISECOND};
    cs_text_copy(report.identity, sizeof report.identity, cistern_result_value(result, 0, 0, NULL));
    cs_standing_add(standing, &report);
    cistern_result_free(result);
    return code;
}
