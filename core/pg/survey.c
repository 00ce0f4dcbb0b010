/* Asking the catalog what a statement's names lead to, in the statement's own round trip.
 *
 * A plain read is one that can run no code but the server's own stateless functions. Code is reached by name,
 * through a function, a view, a row policy or a foreign table; or with no name, through an operator, a cast
 * or a domain's check. Every word of the text counts as a name, since a needless one costs only a cleaning.
 */
#include <string.h>

#include "base/text.h"
#include "pg/internal.h"

enum {
    LONGEST_NAME_LITERAL = 4 * CS_NAME_SIZE
};

/* Of pg_proc. Compiled code (languages 12 and 13) is taken at its word if it is not declared volatile. The
 * functions that make XML of a table run queries. */
#define MAY_KEEP_STATE                                                                                       \
    "(case when oid >= 16384 then provolatile = 'v' or prokind = 'a' or prolang not in (12, 13) "            \
    "when provolatile = 'v' then proname !~ '^(random|clock_timestamp|timeofday|gen_random_uuid|uuidv[47]|"  \
    "pg_sleep(_for|_until)?)$' else proname like '%_to_xml%' end)"

#define SURVEY_DATABASE                                                                                      \
    "select exists (select from pg_catalog.pg_proc where " MAY_KEEP_STATE " and oid = any(array("            \
    "select oprcode::pg_catalog.oid from pg_catalog.pg_operator where oid >= 16384 "                         \
    "union select castfunc from pg_catalog.pg_cast where oid >= 16384 "                                      \
    "union select (pg_catalog.regexp_matches(conbin, 'funcid ([0-9]+)', 'g'))[1]::pg_catalog.oid "           \
    "from pg_catalog.pg_constraint where conrelid = 0 and contypid >= 16384))), "                            \
    "pg_catalog.current_setting('default_transaction_isolation') = 'serializable'"

/* Only the schemas that the statement can reach are searched, since each tenant may have the same names. */
#define SURVEY_NAMES                                                                                         \
    "select exists (select from pg_catalog.pg_class where relname = any($1) and relnamespace = any(near) "   \
    "and (relkind in ('v', 'f') or relrowsecurity)) "                                                        \
    "or exists (select from pg_catalog.pg_proc where proname = any($1) and pronamespace = any(near) "        \
    "and " MAY_KEEP_STATE "), "                                                                              \
    "exists (select from pg_catalog.pg_proc where proname = any($1) and pronamespace = any(near) "           \
    "and oid >= 16384 and provolatile = 'i' and prolang not in (12, 13)) or later <> '{}' and ("             \
    "exists (select from pg_catalog.pg_class where relname = any($2) and relnamespace = any(later)) "        \
    "or exists (select from pg_catalog.pg_proc where proname = any($2) and pronamespace = any(later)) "      \
    "or exists (select from pg_catalog.pg_type where typname = any($2) and typnamespace = any(later))) "     \
    "from (select array(select oid from pg_catalog.pg_namespace "                                            \
    "where nspname = any(pg_catalog.current_schemas(true) || $1::pg_catalog.name[])), "                      \
    "array(select oid from pg_catalog.pg_namespace "                                                         \
    "where nspname = any((pg_catalog.current_schemas(false))[2:]) and oid <> 11) offset 0) s(near, later)"

typedef struct {
    char *text;
    size_t length;
} name_list;

/* False if the list is full. */
static bool add_name(name_list *list, const char *name) {
    char element[2 * CS_NAME_SIZE + 4] = "\"", *at = element + 1;
    for (; *name; name++) {
        if (*name == '"' || *name == '\\')
            *at++ = '\\';
        *at++ = *name;
    }
    *at++ = '"';
    *at++ = ',';
    size_t size = (size_t)(at - element);
    if (memmem(list->text, list->length, element, size))
        return true;
    if (list->length + size >= CS_NAME_LIST_SIZE)
        return false;
    memcpy(list->text + list->length, element, size);
    list->length += size;
    return true;
}

static bool is_ascii(const char *text) {
    while (*text && !(*text & 0x80))
        text++;
    return !*text;
}

typedef struct {
    name_list all, bare;
    bool folds_only_ascii;
} collector;

/* A literal can be the name of an object, as in nextval('ids'). */
static bool collect(collector *lists, cs_scanner scanner, bool with_literals) {
    cs_token previous = {0};
    for (cs_token token; (token = cs_scan(&scanner)).kind != CISTERN_TOKEN_END; previous = token) {
        char name[LONGEST_NAME_LITERAL];
        if (token.kind == CISTERN_TOKEN_WORD || token.kind == CISTERN_TOKEN_NAME) {
            if (!cs_token_name(token, name) || !(lists->folds_only_ascii || is_ascii(name)) ||
                !add_name(&lists->all, name) ||
                !(cs_token_is_symbol(previous, ".") || add_name(&lists->bare, name)))
                return false;
        } else if (token.kind == CISTERN_TOKEN_STRING && with_literals && token.length < sizeof name) {
            for (size_t i = 0; i < token.length; i++)
                name[i] = (char)(strchr("'$", token.start[i]) ? ' ' : token.start[i]);
            name[token.length] = '\0';
            if (!collect(lists, (cs_scanner){.at = name}, false))
                return false;
        }
    }
    return true;
}

static void close_list(name_list *list) {
    list->length -= list->length > 1;
    memcpy(list->text + list->length, "}", 2);
}

/* The database is asked again while half of its answer's time is left, so that no verdict is born old. */
static bool knows_database(const cs_session *session, cs_time now) {
    return session->survey.database.known && now + CS_TRUST / 2 < session->survey.database.expires;
}

bool cs_survey_look_up(cs_session *session, const cs_pg_job *job, bool with_literals, cs_names *names,
                       cs_time now) {
    collector lists = {{names->all, 1},
                       {names->bare, 1},
                       cs_reports(session->conn, "server_encoding", "UTF8") &&
                           cs_reports(session->conn, "client_encoding", "UTF8")};
    names->all[0] = names->bare[0] = '{';
    if (now < session->survey.refused_until ||
        !collect(&lists, cs_session_scanner(session, job->sql), with_literals))
        return false;
    close_list(&lists.all);
    close_list(&lists.bare);
    uint64_t key = 31 * cs_text_hash(names->all, lists.all.length) ^
                   cs_text_hash(names->bare, lists.bare.length) ^
                   (job->overrides ? job->overrides->scope : 0);
    cs_verdict *found = &session->survey.names[key % CS_VERDICTS];
    cs_time expires = knows_database(session, now) ? session->survey.database.expires : now + CS_TRUST;
    names->recur = found->key == key && now < found->expires + (found->known ? CS_TRUST / 2 : 0);
    if (found->key != key || now >= found->expires || !found->known)
        *found = (cs_verdict){.key = key, .expires = expires};
    names->verdict = *found;
    return true;
}

void cs_survey_send(cs_session *session, cs_pg_job *job, const cs_names *names, const cs_prepared *statement,
                    cs_time now) {
    cs_step step = {.kind = CS_STEP_SURVEY_DATABASE,
                    .own = CS_OWN_SURVEY_DATABASE,
                    .job = job,
                    .traits = job->traits,
                    .verdict = names->verdict};
    if (!knows_database(session, now))
        cs_pipeline_send_own(session, step, SURVEY_DATABASE, 0, NULL);
    step.kind = CS_STEP_SURVEY_NAMES;
    step.own = CS_OWN_SURVEY_NAMES;
    step.hash = statement ? statement->hash : 0;
    step.number = statement ? statement->number : 0;
    cs_pipeline_send_own(session, step, SURVEY_NAMES, 2, (const char *[]){names->all, names->bare});
}

static bool says_no(const PGresult *result, int column) {
    const char *value = PQgetvalue(result, 0, column);
    return value && *value == 'f';
}

void cs_survey_take(cs_session *session, const cs_step *step, const PGresult *result) {
    cs_verdict verdict = step->verdict, *database = &session->survey.database;
    verdict.known = true;
    verdict.runs_code = !says_no(result, 0);
    if (step->kind == CS_STEP_SURVEY_DATABASE) {
        *database = verdict;
        if (step->job && !(step->job->overrides && step->job->overrides->shape_transaction))
            session->serializable = !says_no(result, 1);
        return;
    }
    verdict.runs_code |= database->runs_code || !database->known;
    verdict.unstable = !says_no(result, 1);
    session->survey.names[verdict.key % CS_VERDICTS] = verdict;
    cs_prepared *statement = cs_cache_find_number(&session->cache, step->hash, step->number);
    if (statement)
        statement->verdict = verdict;
    /* A lease's statement was taken to leave state until this answer. The session held none before it. */
    if (step->job && step->job->on_lease && !step->part && cs_is_plain(&verdict, step->traits)) {
        session->left.possible = false;
        session->left.unchecked = session->left.unchecked ? session->left.unchecked : cs_now();
    }
}

/* The statement was skipped, so it can be sent again; unless it is what a cancel was meant for. */
void cs_survey_take_error(cs_session *session, const cs_step *step, const cistern_error *error) {
    if (strcmp(cistern_error_name(error), "57014") == 0)
        return;
    session->survey.refused_until = cs_now() + 60 * CS_SECOND;
    session->own[step->own].prepared = false;
    session->own[step->own].uses = 0;
    if (step->job)
        step->job->again = true;
}
