#include "engine/history.h"

#include <string.h>

#include "engine/lease.h"
#include "pg/sql.h"

/* A statement that keeps a connection longer than this, beyond the round trip, does not share one. */
#define QUICK (10 * CS_MILLISECOND)
#define APART (5 * CS_SECOND)

void cs_statement_prepare_locked(cs_statement *statement, cs_time now) {
    const cistern_pool *pool = statement->caller.call.pool;
    statement->limits = cs_session_limits_locked(pool);
    if (statement->lease)
        statement->lease->all_notices = statement->all_notices;
    if (statement->lease && statement->caller.waiter.tables != CS_NO_TABLES)
        cs_pool_note_tables(&statement->lease->connection->slot, statement->caller.waiter.tables);
    if (!statement->query_timeout)
        statement->query_timeout = pool->settings->query_timeout;
    /* What is learnt of a statement lasts a second, so one that comes less often would only pay for it. */
    const cs_statement_record *record = cs_statements_find(pool->statements, statement->job.hash);
    if (record) {
        statement->job.repeated = now - record->ran_at < CS_TRUST;
        statement->job.uncached |= record->replans > 0;
    }
    statement->is_quick = record && !record->exclusive && record->cost < QUICK;
    const cs_read_record *read = cs_statements_find_read(pool->statements, statement->shape);
    statement->read_cost = read && now >= read->apart_until ? read->cost : CS_NEVER;
}

/* A belief holds for one state of the schema, and for settings under which names mean the same. */
static uint64_t grounds_of(const cs_statement *statement, uint64_t generation) {
    return generation + (statement->job.overrides ? statement->job.overrides->scope : 0);
}

bool cs_is_known_plain_locked(const cs_statement *statement, cs_time now) {
    const cistern_pool *pool = statement->caller.call.pool;
    const cs_read_record *read = cs_statements_find_read(pool->statements, statement->shape);
    return read && statement->has_whole_shape && now < read->plain_until && now >= read->apart_until &&
           read->grounds == grounds_of(statement, pool->cache_generation);
}

bool cs_needs_lease(const cs_statement *statement) {
    const cistern_error *error = statement->job.error;
    if (statement->only_plain && statement->job.noticed)
        return true;
    /* A cancel or a lock's timeout says nothing of the text, and must end the call. */
    return statement->is_lifted && error && cistern_error_code(error) == CISTERN_SERVER &&
           strncmp(cistern_error_name(error), "57", 2) != 0 &&
           strcmp(cistern_error_name(error), "55P03") != 0;
}

static void remember_read_locked(const cs_statement *statement, cs_time cost, cs_time now) {
    const cs_pg_job *job = &statement->job;
    bool is_plain = job->plain && !(job->traits & CS_SQL_MINDS_TRANSACTION);
    cs_read_record *read =
        cs_statements_record_read(statement->caller.call.pool->statements, statement->shape, cost, is_plain);
    if (read && cs_needs_lease(statement))
        read->apart_until = now + APART;
    if (!read || !is_plain || !statement->has_whole_shape)
        return;
    uint64_t grounds = grounds_of(statement, statement->limits.cache_generation);
    if (read->grounds != grounds || read->plain_until < job->believed_until)
        read->plain_until = job->believed_until;
    read->grounds = grounds;
}

const cs_statement_record *cs_remember_locked(const cs_statement *statement, cs_time now) {
    const cs_connection *connection = statement->caller.connection;
    const cs_pg_job *job = &statement->job;
    cs_statements *table = connection->pool->statements;
    cs_time duration = now - statement->sent_at;
    /* Time spent behind other statements on a shared connection is not this one's cost. */
    cs_time cost =
        cs_earlier(duration, now - connection->last_reply) - cs_session_round_trip(connection->session);
    cost /= statement->group_size;
    /* With room to spare, so that the record's own cut is the one that counts. */
    char untraced[CISTERN_TEXT_SIZE + 1];
    if (job->traced)
        cistern_sql_untraced(job->sql, untraced, sizeof untraced);
    cs_statement_record *record = cs_statements_record(table, job->hash, job->traced ? untraced : job->sql,
                                                       duration, cost, job->error != NULL);
    record->exclusive |= (job->traits & CS_SQL_LEAVES_STATE) || !(job->traits & CS_SQL_ROWS);
    record->ran_at = now;
    cs_statement_judge_plan(record, cost, job->generic);
    if (!job->atomic)
        remember_read_locked(statement, cost, now);
    return record;
}

void cs_keep_apart_locked(const cs_statement *statement, cs_time now) {
    cs_read_record *read = cs_statements_find_read(statement->caller.call.pool->statements, statement->shape);
    if (read)
        read->apart_until = now + APART;
}
