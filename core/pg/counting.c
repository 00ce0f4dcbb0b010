#include "pg/counting.h"

#include <string.h>

/* The server runs a volatile function in the outermost list once for each row that it gives. */
#define COLUMN                                                                                               \
    "pg_catalog.set_config('" CS_COUNTER "', pg_catalog.int8inc(" CS_COUNTER_VALUE                           \
    "::pg_catalog.int8)::pg_catalog.text, true) is null"
#define BEFORE_SELECT " select *, " COLUMN " from ("
#define AFTER_SELECT ") as counted "

_Static_assert(sizeof BEFORE_SELECT + sizeof AFTER_SELECT <= CS_COUNTING_ROOM, "the longest addition fits");

/* Reads up to and with the first of `words` that is outside parentheses, or else to the end. */
static bool skip_past(cs_scanner *scanner, const char *words) {
    size_t depth = 0;
    for (cs_token token, previous = {0}; (token = cs_scan(scanner)).kind != CISTERN_TOKEN_END;
         previous = token) {
        bool is_name = cs_token_is(previous, "as ") || cs_token_is_symbol(previous, ".");
        if (depth == 0 && !is_name && cs_token_is(token, words))
            return true;
        depth += cs_token_is_symbol(token, "(");
        depth -= depth > 0 && cs_token_is_symbol(token, ")");
    }
    return false;
}

static void skip_parentheses(cs_scanner *scanner) {
    size_t depth = 0;
    for (cs_token token; (token = cs_scan(scanner)).kind != CISTERN_TOKEN_END;) {
        depth += cs_token_is_symbol(token, "(");
        if (cs_token_is_symbol(token, ")") && depth-- <= 1)
            return;
    }
}

/* The token after a list of names, which may be keywords. */
static cs_token skip_names(cs_scanner *scanner) {
    cs_token next;
    do
        cs_scan(scanner);
    while (cs_token_is_symbol(next = cs_scan(scanner), ","));
    return next;
}

/* The first token after the queries of a WITH, each of the form
 * name AS (...) [SEARCH DEPTH FIRST BY names SET name] [CYCLE ... USING name]. */
static cs_token skip_with(cs_scanner *scanner) {
    cs_token next;
    do {
        skip_past(scanner, "as ");
        skip_parentheses(scanner);
        next = cs_scan(scanner);
        if (cs_token_is(next, "search ")) {
            skip_past(scanner, "by ");
            skip_names(scanner);
            cs_scan(scanner);
            next = cs_scan(scanner);
        }
        if (cs_token_is(next, "cycle ")) {
            skip_past(scanner, "using ");
            cs_scan(scanner);
            next = cs_scan(scanner);
        }
    } while (cs_token_is_symbol(next, ","));
    return next;
}

static char *copy_between(char *to, const char *from, const char *end) {
    return mempcpy(to, from, (size_t)(end - from));
}

const char *cs_counting_write(char *to, cs_scanner scanner, const cs_sql *sql, cs_counted *counted) {
    const char *text = scanner.at;
    scanner.at = sql->start;
    cs_token first = cs_scan(&scanner), command = cs_token_is(first, "with ") ? skip_with(&scanner) : first;
    bool writes = cs_token_is(command, "insert update delete merge ");
    bool reads = cs_token_is(command, "select values table ") || cs_token_is_symbol(command, "(");
    if (!(sql->traits & CS_SQL_ROWS) || !(reads || writes) || command.start >= sql->end)
        return "only the rows of a SELECT, an INSERT, an UPDATE, a DELETE or a MERGE can be counted";
    if (sql->traits & CS_SQL_CHANGES_SCHEMA)
        return "the rows of a SELECT INTO cannot be counted: create the table in a step before an INSERT";
    if (cs_token_is_symbol(first, "(") && (sql->traits & CS_SQL_WRITES))
        return "the rows of a WITH that writes cannot be counted inside parentheses: remove them";

    *counted = (cs_counted){.has_rows = reads || skip_past(&scanner, "returning "),
                            .merges = cs_token_is(command, "merge ")};
    /* A WITH that writes must stay at the top level. */
    to = stpcpy(copy_between(to, text, command.start), reads ? BEFORE_SELECT : "");
    to = copy_between(to, command.start, sql->end);
    to = stpcpy(to, reads ? AFTER_SELECT : counted->has_rows ? ", " COLUMN " " : " returning " COLUMN " ");
    stpcpy(to, sql->end);
    return NULL;
}
