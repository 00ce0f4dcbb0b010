/* When a prepared statement may stand in for its text.
 *
 * A prepare fixes a statement's literals, the objects that its names mean and its parameters' types. The
 * server parses it again when one of those objects changes, but keeps the types, and tells nobody. So an
 * entry is used only where a fresh parse must give the same, or where the server's refusal can be made good
 * unseen.
 */
#include <stdlib.h>
#include <string.h>

#include "pg/internal.h"

enum {
    DEALLOCATIONS_AT_ONCE = 256,
    CUSTOM_PLANS = 5 /* the server plans this many runs for their values before it tries a generic plan */
};

static uint64_t key_of(const cs_pg_job *job) {
    return job->hash ^ (job->overrides ? job->overrides->scope : 0);
}

/* A refusal inside a transaction would abort it. State may have changed what any name or literal means.
 * The server shows a prepared statement by its first text, and so with another call's trace comment. */
static bool may_use_cache(const cs_session *session, const cs_pg_job *job) {
    return job->verb == CISTERN_QUERY && !job->uncached && !job->traced && !job->null_elements &&
           !session->left.possible && !session->pooler.per_transaction && !cs_session_in_transaction(session);
}

cs_prepared *cs_reuse_find(cs_session *session, cs_pg_job *job, cs_time now) {
    const cs_session_limits *limits = &session->limits;
    cs_cache *cache = &session->cache;
    if (session->cache_generation != limits->cache_generation) {
        session->cache_generation = limits->cache_generation;
        cs_reuse_forget(session);
    }
    job->evictions +=
        cs_cache_trim(cache, limits->cache_count, limits->cache_bytes, now - limits->cache_idle);
    cs_prepared *statement =
        may_use_cache(session, job) ? cs_cache_find(cache, key_of(job), job->sql, job->key_length) : NULL;
    if (statement && now >= statement->verdict.expires) {
        cs_cache_evict(cache, statement);
        return NULL;
    }
    if (statement)
        cs_cache_touch(cache, statement, now);
    return statement;
}

void cs_reuse_forget(cs_session *session) {
    cs_cache_trim(&session->cache, 0, 0, 0);
    memset(&session->survey, 0, sizeof session->survey);
    session->belief += 2;
    /* A survey that is on its way may have been answered before the change. */
    for (size_t i = 0; i < session->step_count; i++)
        cs_pipeline_step(session, i)->verdict.expires = 0;
}

bool cs_reuse_wants(const cs_session *session, const cs_pg_job *job) {
    return job->repeated && may_use_cache(session, job) && session->limits.cache_count > 0 &&
           (int64_t)job->key_length <= session->limits.cache_bytes &&
           !(job->traits & (CS_SQL_MOMENTARY | CS_SQL_LEAVES_STATE | CS_SQL_CHANGES_SCHEMA));
}

cs_prepared *cs_reuse_admit(cs_session *session, cs_pg_job *job, const cs_verdict *verdict, cs_time now) {
    const cs_session_limits *limits = &session->limits;
    cs_cache *cache = &session->cache;
    job->evictions +=
        cs_cache_trim(cache, limits->cache_count - 1, limits->cache_bytes - (int64_t)job->key_length, 0);
    cs_prepared *statement = cs_cache_add(cache, key_of(job), job->sql, job->key_length, now);
    if (statement) {
        statement->traits = job->traits;
        statement->verdict = *verdict;
        statement->settings = job->overrides ? job->overrides->hash : 0;
    }
    return statement;
}

bool cs_reuse_count_run(cs_prepared *statement) {
    statement->runs += statement->runs <= CUSTOM_PLANS;
    return statement->runs > CUSTOM_PLANS;
}

void cs_reuse_take_types(cs_session *session, const cs_step *step, const PGresult *description) {
    cs_prepared *statement = cs_cache_find_number(&session->cache, step->hash, step->number);
    int count = PQnparams(description);
    /* The uses lie behind the types. */
    if (!statement || !(statement->types = calloc((size_t)count + 1, sizeof *statement->types + 1)))
        return;
    unsigned char *uses = (unsigned char *)(statement->types + count);
    cs_sql_parameter_uses(cs_session_scanner(session, statement->key), uses, (size_t)count);
    statement->type_count = count;
    for (int i = 0; i < count; i++) {
        uint32_t type = PQparamtype(description, i);
        statement->types[i] = (uses[i] & CISTERN_USED_UNCAST) || type >= CS_FIRST_USER_TYPE ? type : 0;
    }
}

bool cs_reuse_fits(const cs_prepared *statement, const cs_pg_job *job) {
    if (!statement->types || !statement->verdict.known || statement->verdict.unstable ||
        statement->type_count != job->count)
        return false;
    /* A plan holds the results of immutable functions, and one behind a row policy often reads a setting. */
    if (statement->verdict.runs_code && statement->settings != (job->overrides ? job->overrides->hash : 0))
        return false;
    bool plain = cs_is_plain(&statement->verdict, statement->traits);
    for (int i = 0; i < job->count; i++) {
        bool declared = !statement->types[i] || (job->types && job->types[i]);
        if (!declared && !cs_passes_unchanged(statement->types[i], job->values[i], plain))
            return false;
    }
    return true;
}

static bool is(const char *text, const char *wanted) {
    return text && strcmp(text, wanted) == 0;
}

/* With a context, an error came from inside a function, which may have done things already. One with a
 * position comes from analysing the text. */
static bool never_started(const cistern_error *error) {
    const char *routine = cistern_error_detail(error, "routine");
    return !cistern_error_detail(error, "context") &&
           (cistern_error_detail(error, "position") || is(routine, "RevalidateCachedQuery") ||
            is(routine, "FetchPreparedStatement"));
}

void cs_reuse_take_error(cs_session *session, const cs_step *step, const cistern_error *error) {
    cs_pg_job *job = step->job;
    if (!job->hit || step->part > 1)
        return;
    const char *code = cistern_error_name(error);
    bool refused = never_started(error);
    /* A plain read has no effects, so it is repeated after anything that an old type could have caused. */
    bool suspect = cs_is_plain(&step->verdict, step->traits) &&
                   (strncmp(code, "22", 2) == 0 || strncmp(code, "23", 2) == 0 ||
                    strncmp(code, "42", 2) == 0 || is(code, "XX000"));
    if (!refused && !suspect)
        return;
    job->again = job->uncached = true;
    job->stale |= refused;
    cs_prepared *statement = cs_cache_find_number(&session->cache, step->hash, step->number);
    if (is(code, "26000"))
        cs_cache_clear(&session->cache);
    else if (statement)
        cs_cache_evict(&session->cache, statement);
}

/* Each has its own sync, so that a failure reaches no caller. */
void cs_reuse_deallocate(cs_session *session) {
    char sql[sizeof "deallocate " + CS_STATEMENT_NAME_SIZE];
    for (int i = 0; i < DEALLOCATIONS_AT_ONCE && !cs_list_empty(&session->cache.evicted); i++) {
        cs_cache_pop_evicted(&session->cache, stpcpy(sql, "deallocate "));
        cs_pipeline_send_alone(session, sql);
    }
}
