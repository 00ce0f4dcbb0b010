#include "pg/sql.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "base/list.h"

/* Follows one kind of comma-separated list through the first 64 levels of parentheses. */
typedef struct {
    size_t depth;
    uint64_t inside; /* a bit for each level */
} nesting;

static void set_inside(nesting *list, bool inside) {
    uint64_t bit = list->depth < 64 ? UINT64_C(1) << list->depth : 0;
    list->inside = inside ? list->inside | bit : list->inside & ~bit;
}

static bool is_inside(const nesting *list) {
    return list->depth < 64 && (list->inside >> list->depth & 1);
}

static void follow_brackets(nesting *list, cs_token token) {
    if (cs_token_is_symbol(token, "([")) {
        list->depth++;
        set_inside(list, false);
    } else if (cs_token_is_symbol(token, ")]") && list->depth > 0) {
        list->depth--;
    }
}

static bool ends_statement(cs_token token) {
    return token.kind == CISTERN_TOKEN_END || cs_token_is_symbol(token, ";");
}

static unsigned read_set(cs_scanner rest) {
    cs_token second = cs_scan(&rest), third = cs_scan(&rest);
    /* In `set local.tenant = 1` the word only starts a name. */
    if (cs_token_is_symbol(third, ".=") || cs_token_is(third, "to "))
        return CS_SQL_SETS;
    bool local = cs_token_is(second, "local ");
    cs_token subject = local || cs_token_is(second, "session ") ? third : second;
    if (cs_token_is(subject,
                    "transaction transaction_isolation transaction_read_only transaction_deferrable ") &&
        !cs_token_is_symbol(cs_peek(rest), "."))
        return CS_SQL_HARMLESS | CS_SQL_SETS_MODE;
    return local || cs_token_is(second, "constraints ") ? CS_SQL_HARMLESS : CS_SQL_SETS;
}

static unsigned read_ending(cs_scanner rest, unsigned ending) {
    cs_token token = cs_scan(&rest);
    if (cs_token_is(token, "work transaction "))
        token = cs_scan(&rest);
    if (cs_token_is(token, "prepared "))
        return CS_SQL_ALONE;
    if (cs_token_is(token, "to "))
        return CS_SQL_HARMLESS;
    bool chains = cs_token_is(token, "and ") && cs_token_is(cs_scan(&rest), "chain ");
    return CS_SQL_HARMLESS | ending | (chains ? CS_SQL_BEGIN : 0);
}

static unsigned read_block(cs_scanner rest) {
    static const char *const words[] = {"commit", "rollback", "call"};
    unsigned traits = CS_SQL_MAY_COMMIT | CS_SQL_CHANGES_SCHEMA;
    for (cs_token token; !ends_statement(token = cs_scan(&rest));) {
        for (size_t at = 0; token.kind == CISTERN_TOKEN_STRING && at < token.length; at++) {
            for (size_t i = 0; i < CS_COUNT(words); i++)
                traits |= strncasecmp(token.start + at, words[i], strlen(words[i])) == 0 ? CS_SQL_ALONE : 0;
        }
    }
    return traits;
}

static unsigned read_command(cs_token first, cs_scanner rest) {
    static const struct {
        const char *words;
        unsigned traits;
    } commands[] = {
        {"select with values table ", CS_SQL_ROWS | CS_SQL_HARMLESS},
        {"insert update delete merge ", CS_SQL_ROWS | CS_SQL_WRITES},
        {"begin start ", CS_SQL_HARMLESS | CS_SQL_BEGIN},
        {"savepoint release show ", CS_SQL_HARMLESS},
        {"call ", CS_SQL_MAY_COMMIT | CS_SQL_ALONE},
        {"listen load ", CS_SQL_HOLDS},
        {"lock ", CS_SQL_LOCKS},
        {"reset ", CS_SQL_RESETS},
        {"deallocate ", CS_SQL_PREPARES},
        {"create alter drop grant revoke import reassign ", CS_SQL_CHANGES_SCHEMA},
        {"vacuum analyze analyse cluster reindex ", CS_SQL_ALONE},
    };
    for (size_t i = 0; i < CS_COUNT(commands); i++) {
        if (cs_token_is(first, commands[i].words))
            return commands[i].traits;
    }
    if (cs_token_is(first, "commit end "))
        return read_ending(rest, CS_SQL_COMMIT);
    if (cs_token_is(first, "rollback abort "))
        return read_ending(rest, CS_SQL_ROLLBACK);
    if (cs_token_is(first, "discard "))
        return cs_token_is(cs_scan(&rest), "all ") ? CS_SQL_DISCARDS | CS_SQL_ALONE : CS_SQL_RESETS;
    if (cs_token_is(first, "prepare "))
        return cs_token_is(cs_scan(&rest), "transaction ") && cs_scan(&rest).kind == CISTERN_TOKEN_STRING
                   ? CS_SQL_COMMIT
                   : CS_SQL_PREPARES;
    return cs_token_is(first, "set ") ? read_set(rest) : cs_token_is(first, "do ") ? read_block(rest) : 0;
}

bool cs_may_be_the_time(const char *text, size_t length) {
    static const char *const words[] = {"now", "today", "tomorrow", "yesterday"};
    for (size_t at = 0; at < length; at++) {
        char letter = (char)(text[at] | 0x20);
        for (size_t i = 0; i < CS_COUNT(words); i++) {
            if (letter == *words[i] && strncasecmp(text + at, words[i], strlen(words[i])) == 0)
                return true;
        }
    }
    return false;
}

static bool minds_transaction(cs_token token, cs_token previous) {
    if (token.kind == CISTERN_TOKEN_WORD)
        return cs_token_is(token, "current_date current_time current_timestamp localtime localtimestamp ") ||
               (cs_token_is(previous, "for key ") && cs_token_is(token, "update share "));
    bool is_named = previous.kind == CISTERN_TOKEN_WORD || previous.kind == CISTERN_TOKEN_NAME;
    if (!is_named || !cs_token_is_symbol(token, "("))
        return false;
    char name[CS_NAME_SIZE];
    if (!cs_token_name(previous, name))
        return true;
    return strncmp(name, "pg_", 3) == 0 || strncmp(name, "txid_", 5) == 0 ||
           cs_token_is((cs_token){CISTERN_TOKEN_WORD, name, strlen(name), false},
                       "now transaction_timestamp statement_timestamp age mxid_age ");
}

/* Whether set_config's last argument, which starts `rest`, is not plainly true. */
static bool sets_for_session(cs_scanner rest) {
    nesting call = {0};
    cs_token token, last = {0};
    /* A bound keeps nested calls from costing a scan each. */
    for (int left = 64; left > 0 && !ends_statement(token = cs_scan(&rest)); left--, last = token) {
        follow_brackets(&call, token);
        if (call.depth == 0)
            return cs_token_is(last, "false ");
    }
    return false;
}

typedef struct {
    cs_token first, previous;
    unsigned traits;
    nesting sort_keys;
    bool groups;         /* those are GROUP BY's */
    uint64_t parameters; /* a bit for each that has been seen, by its number modulo 64 */
    size_t bodies;       /* BEGIN ATOMIC and CASE that wait for their END */
    bool ends_with_transaction;
} reader;

/* 0 unless it is a parameter. */
static size_t number_of(cs_token token) {
    return token.kind == CISTERN_TOKEN_PARAMETER ? strtoul(token.start + 1, NULL, 10) : 0;
}

static uint64_t bit_of(cs_token parameter) {
    return UINT64_C(1) << number_of(parameter) % 64;
}

/* Whether the key that starts with `token` is only a parameter, give or take brackets, casts and a collation.
 * Grouping by one that was selected is what a query builder writes, and means what it says. */
static bool is_constant_key(const reader *reader, cs_token token, cs_scanner rest) {
    int depth = 0;
    for (; depth < 8 && cs_token_is_symbol(token, "("); depth++)
        token = cs_scan(&rest);
    if (token.kind != CISTERN_TOKEN_PARAMETER || (reader->groups && (reader->parameters & bit_of(token))))
        return false;
    for (token = cs_scan(&rest);; token = cs_scan(&rest)) {
        if (cs_token_is_symbol(token, ":") || cs_token_is(token, "collate "))
            cs_scan(&rest);
        else if (depth > 0 && cs_token_is_symbol(token, ")"))
            depth--;
        else
            break;
    }
    return depth == 0 &&
           (ends_statement(token) || cs_token_is_symbol(token, ",)") ||
            cs_token_is(token, "asc desc nulls limit offset fetch for having order window union "));
}

static unsigned read_sorting(reader *reader, cs_token token, cs_scanner rest) {
    nesting *keys = &reader->sort_keys;
    bool starts_key = is_inside(keys) &&
                      (cs_token_is(reader->previous, "by ") || cs_token_is_symbol(reader->previous, ","));
    bool constant = starts_key && is_constant_key(reader, token, rest);
    if (cs_token_is(token, "order group partition ") && cs_token_is(cs_peek(rest), "by ")) {
        set_inside(keys, true);
        reader->groups = cs_token_is(token, "group ");
    } else if (cs_token_is(token, "on ") && cs_token_is(reader->previous, "distinct ")) {
        reader->groups = false;
        cs_scan(&rest);
        cs_token first = cs_scan(&rest);
        constant = is_constant_key(reader, first, rest);
    } else if (is_inside(keys) &&
               cs_token_is(token, "select limit offset returning on for set union window ")) {
        set_inside(keys, false);
    }
    reader->parameters |= token.kind == CISTERN_TOKEN_PARAMETER ? bit_of(token) : 0;
    return constant ? CS_SQL_SORTS_BY_PARAMETER : 0;
}

static unsigned read_word(reader *reader, cs_token word, cs_scanner rest) {
    cs_token previous = reader->previous;
    if (cs_token_is(word, "insert update delete merge "))
        return cs_token_is(previous, "for key ") ? 0 : CS_SQL_WRITES;
    if (cs_token_is(word, "into "))
        return cs_token_is(previous, "insert merge ") ? 0 : CS_SQL_WRITES | CS_SQL_CHANGES_SCHEMA;
    if (cs_token_is(word, "temp temporary "))
        return cs_token_is(previous, "create replace local global into ") &&
                       cs_peek(rest).kind != CISTERN_TOKEN_SYMBOL &&
                       !cs_token_is(cs_peek(rest), "values select ")
                   ? CS_SQL_HOLDS
                   : 0;
    if (cs_token_is(word, "pg_advisory_lock pg_advisory_lock_shared pg_try_advisory_lock "
                          "pg_try_advisory_lock_shared "))
        return CS_SQL_HOLDS;
    if (cs_token_is(word, "set_config "))
        return sets_for_session(rest) ? CS_SQL_SETS : 0;
    if (cs_token_is(word, "pg_settings "))
        return cs_token_is(reader->first, "update ") ? CS_SQL_SETS : 0;
    if (reader->traits & CS_SQL_ROWS)
        return 0;

    if (cs_token_is(word, "serializable repeatable "))
        return reader->traits & (CS_SQL_BEGIN | CS_SQL_SETS_MODE) ? CS_SQL_ISOLATES : 0;
    if (cs_token_is(word, "write "))
        return cs_token_is(previous, "read ") && cs_token_is(reader->first, "begin start set ")
                   ? CS_SQL_ASKS_TO_WRITE
                   : 0;
    if (cs_token_is(word, "hold "))
        return cs_token_is(previous, "with ") && cs_token_is(reader->first, "declare ") ? CS_SQL_HOLDS : 0;
    /* COPY's grammar takes STDIN and STDOUT for the same thing: only FROM or TO gives the direction. */
    if (cs_token_is(word, "stdin stdout ") && cs_token_is(reader->first, "copy ") &&
        reader->sort_keys.depth == 0)
        return cs_token_is(previous, "from ") ? CS_SQL_COPY_IN
               : cs_token_is(previous, "to ") ? CS_SQL_COPY_OUT
                                              : 0;
    if (cs_token_is(word, "concurrently database tablespace subscription system "))
        return CS_SQL_ALONE;
    reader->ends_with_transaction |= cs_token_is(word, "drop ") && cs_token_is(previous, "commit ");
    if (cs_token_is(word, "atomic ")
            ? cs_token_is(previous, "begin ")
            : reader->bodies > 0 && cs_token_is(word, "case ") && !cs_token_is_symbol(cs_peek(rest), ",;"))
        reader->bodies++;
    else if (reader->bodies > 0 && cs_token_is(word, "end "))
        reader->bodies--;
    return 0;
}

/* Any name or operator may. A label and a number's sign are neither. */
static bool may_lead_to_code(cs_token token, cs_token previous, cs_scanner rest) {
    if (token.kind == CISTERN_TOKEN_WORD || token.kind == CISTERN_TOKEN_NAME)
        return !cs_token_is(previous, "as ") && !cs_token_is(token, "select values true false null as ");
    bool is_sign = cs_token_is_symbol(token, "-") && cs_peek(rest).kind == CISTERN_TOKEN_NUMBER &&
                   (cs_token_is(previous, "select ") || cs_token_is_symbol(previous, "(,"));
    return token.kind == CISTERN_TOKEN_SYMBOL && !cs_token_is_symbol(token, "(),") && !is_sign;
}

static void read_token(reader *reader, cs_token token, cs_scanner rest) {
    /* After a dot, or as a label, any keyword is a name. */
    bool is_name = cs_token_is(reader->previous, "as ") && cs_token_is(token, "case end into temp ");
    is_name |= cs_token_is_symbol(reader->previous, ".") && !cs_token_is_symbol(cs_peek(rest), "(");
    if (reader->traits & CS_SQL_ROWS)
        reader->traits |= read_sorting(reader, token, rest) |
                          (minds_transaction(token, reader->previous) ? CS_SQL_MINDS_TRANSACTION : 0);
    follow_brackets(&reader->sort_keys, token);
    if (token.kind == CISTERN_TOKEN_WORD && !is_name)
        reader->traits |= read_word(reader, token, rest);
    else if (token.kind == CISTERN_TOKEN_STRING && (reader->traits & CS_SQL_ROWS) &&
             (token.obscure || cs_may_be_the_time(token.start, token.length)))
        reader->traits |= CS_SQL_MOMENTARY;
    else if (token.kind == CISTERN_TOKEN_PARAMETER)
        reader->traits |= CS_SQL_HAS_PARAMETERS;
    if ((reader->traits & CS_SQL_ROWS) && (reader->traits & CS_SQL_HARMLESS) &&
        may_lead_to_code(token, reader->previous, rest))
        reader->traits &= ~(unsigned)CS_SQL_HARMLESS;
}

bool cs_sql_next(cs_scanner *scanner, cs_sql *statement) {
    cs_token token;
    while (cs_token_is_symbol(token = cs_scan(scanner), ";"))
        continue;
    if (token.kind == CISTERN_TOKEN_END)
        return false;
    reader reader = {.first = token};
    cs_scanner rest = *scanner;
    while (cs_token_is_symbol(reader.first, "("))
        reader.first = cs_scan(&rest);
    unsigned command = reader.traits = read_command(reader.first, rest);
    statement->start = token.start;
    statement->last_parameter = 0;
    /* A rule's actions and a function's body have semicolons of their own. */
    while (token.kind != CISTERN_TOKEN_END &&
           (!cs_token_is_symbol(token, ";") || reader.sort_keys.depth > 0 || reader.bodies > 0)) {
        read_token(&reader, token, *scanner);
        statement->end = token.start + token.length;
        if (number_of(token) > statement->last_parameter)
            statement->last_parameter = number_of(token);
        reader.previous = token;
        token = cs_scan(scanner);
    }
    /* A definition only mentions what it will do when it is used. */
    bool defines =
        (command & CS_SQL_CHANGES_SCHEMA) && !cs_token_is(cs_peek(rest), "temp temporary local global or ");
    unsigned unmeant = defines || reader.ends_with_transaction ? CS_SQL_SETS | CS_SQL_HOLDS : 0;
    statement->traits = reader.traits & ~unmeant;
    return true;
}

const char *cistern_sql_statement(const char *sql, cistern_sql_effects *effects) {
    cs_scanner scanner = {.at = sql};
    cs_sql statement;
    if (!cs_sql_next(&scanner, &statement))
        return NULL;
    *effects = (cistern_sql_effects){.begins = statement.traits & CS_SQL_BEGIN,
                                     .commits = statement.traits & CS_SQL_COMMIT,
                                     .rolls_back = statement.traits & CS_SQL_ROLLBACK};
    return scanner.at;
}

cs_sql_summary cs_sql_summarise(cs_scanner scanner) {
    cs_sql_summary summary = {.all = ~0U};
    for (cs_sql statement; cs_sql_next(&scanner, &statement); summary.count++) {
        summary.first = summary.count == 0 ? statement.traits : summary.first;
        summary.any |= statement.traits;
        summary.all &= statement.traits;
    }
    return summary;
}

static unsigned use_under_cast(cs_scanner type) {
    bool is_text = cs_token_is(cs_scan(&type), "text varchar json jsonb ");
    return (is_text ? 0 : CISTERN_USED_AS_BYTES) |
           (cs_token_is_symbol(cs_scan(&type), "[") ? 0 : CISTERN_USED_AS_ONE);
}

static unsigned use_of_parameter(const cs_token before[2], bool in_list, cs_scanner rest) {
    cs_token next = cs_scan(&rest);
    bool opened = cs_token_is_symbol(before[0], "(");
    unsigned use = in_list && cs_token_is_symbol(before[0], "(,") ? CISTERN_USED_IN_LIST : 0;
    if ((cs_token_is_symbol(next, ":") && next.length == 2) ||
        (opened && cs_token_is(before[1], "cast ") && cs_token_is(next, "as ")))
        return use | use_under_cast(rest);
    bool quantified = opened && cs_token_is(before[1], "any all some ") && cs_token_is_symbol(next, ")");
    return use | CISTERN_USED_UNCAST | CISTERN_USED_AS_BYTES | (quantified ? 0 : CISTERN_USED_AS_ONE);
}

void cs_sql_parameter_uses(cs_scanner scanner, unsigned char *uses, size_t count) {
    nesting list = {0};
    cs_token before[2] = {{0}};
    for (cs_token token; (token = cs_scan(&scanner)).kind != CISTERN_TOKEN_END;
         before[1] = before[0], before[0] = token) {
        follow_brackets(&list, token);
        if (cs_token_is_symbol(token, "(") && cs_token_is(before[0], "in "))
            set_inside(&list, !cs_token_is(cs_peek(scanner), "select with values "));
        size_t number = number_of(token);
        if (number >= 1 && number <= count)
            uses[number - 1] |= (unsigned char)use_of_parameter(before, is_inside(&list), scanner);
    }
}

void cistern_sql_parameter_uses(const char *sql, unsigned char *uses, size_t count) {
    cs_sql_parameter_uses((cs_scanner){.at = sql}, memset(uses, 0, count), count);
}
