#include "pg/lift.h"

#include <stdlib.h>
#include <string.h>

#include "pg/scanner.h"

enum {
    INT8_OID = 20,
    INT4_OID = 23,
    MOST_DIGITS = 18
};

/* It gets the type that the server would give the literal. A string's depends on the column, which can
 * change. */
static bool read_integer(cs_token token, cistern_param *param) {
    if (token.kind != CISTERN_TOKEN_NUMBER || token.length > MOST_DIGITS ||
        strspn(token.start, "0123456789") != token.length)
        return false;
    bool is_long = strtoll(token.start, NULL, 10) > INT32_MAX;
    *param = (cistern_param){token.start, token.length, .type = is_long ? INT8_OID : INT4_OID};
    return true;
}

static bool ends_operand(const cs_scanner *scanner) {
    cs_token next = cs_peek(*scanner);
    return next.kind == CISTERN_TOKEN_END || cs_token_is_symbol(next, ");") ||
           (next.start > scanner->at && cs_token_is(next, "and or limit offset order "));
}

/* Grouping compares expressions by their text. The server tells of a name that it cuts only as it parses. */
static bool forbids(cs_token token) {
    return token.kind == CISTERN_TOKEN_PARAMETER || cs_token_is(token, "group distinct ") ||
           (token.kind != CISTERN_TOKEN_STRING && token.length >= CS_NAME_SIZE);
}

bool cs_lift_literals(const cistern_request *script, cs_lifted *lifted) {
    const char *rest = script->sql;
    size_t length = strnlen(rest, CS_LONGEST_LIFTED), count = 0;
    if (length == CS_LONGEST_LIFTED || (script->sql_length && script->sql_length != length) ||
        strchr(rest, '\\'))
        return false;
    char *out = lifted->sql;
    bool is_condition = false;
    cs_scanner scanner = {.at = rest};
    for (cs_token name = {0}, sign = {0}, token; (token = cs_scan(&scanner)).kind != CISTERN_TOKEN_END;
         name = sign, sign = token) {
        if (forbids(token))
            return false;
        is_condition |= cs_token_is(token, "where ");
        if (is_condition && count < CS_MOST_LIFTED && cs_token_is_symbol(sign, "=") &&
            (name.kind == CISTERN_TOKEN_NAME || name.kind == CISTERN_TOKEN_WORD) &&
            read_integer(token, &lifted->params[count]) && ends_operand(&scanner)) {
            out = mempcpy(out, rest, (size_t)(token.start - rest));
            *out++ = '$';
            *out++ = (char)('1' + count++);
            rest = scanner.at;
        }
    }
    stpcpy(out, rest);
    lifted->request = CISTERN_INIT(cistern_request, .verb = CISTERN_QUERY, .sql = lifted->sql,
                                   .params = lifted->params, .count = count, .flags = script->flags);
    return count > 0;
}
