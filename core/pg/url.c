/* libpq reads the part of a URL that names the server. The parameters are read here, since libpq refuses a
 * whole string for one that it does not know, with a message that may quote a password. */
#include "pg/url.h"

#include <ctype.h>
#include <libpq-fe.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/list.h"
#include "base/text.h"

#define BLANKS " \t\n\r\f\v"
#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_"

typedef enum {
    KEYWORD, /* libpq has it under another name */
    IMPLIES, /* the same, unless the string gives that keyword itself */
    SETTING, /* of the server */
    IGNORED, /* it only tunes the other driver */
    OPTION,  /* a pool has it as an option */
    REFUSED
} treatment;

/* The first row that matches counts. A NULL `value` matches any, and a NULL `to_value` keeps it. */
static const struct foreign {
    const char *name, *value;
    treatment treatment;
    const char *to, *to_value;
} foreign[] = {
    {"ssl", "true", KEYWORD, CS_WANTS_TLS, NULL},
    {"ssl", "1", KEYWORD, CS_WANTS_TLS, NULL},
    {"ssl", "require", KEYWORD, CS_WANTS_TLS, NULL},
    {"ssl", "no-verify", IMPLIES, "sslmode", "no-verify"},
    {"ssl", "false", IMPLIES, "sslmode", "disable"},
    {"ssl", "0", IMPLIES, "sslmode", "disable"},
    {"ssl", NULL, REFUSED, "sslmode=require, verify-ca, verify-full, prefer or disable", NULL},
    {"sslaccept", "accept_invalid_certs", IMPLIES, "sslrootcert", CS_NO_ROOT},
    {"sslaccept", NULL, REFUSED, "sslmode=verify-full, with the authority's certificate in sslrootcert",
     NULL},
    {"sslfactory", "org.postgresql.ssl.NonValidatingFactory", IMPLIES, "sslmode", "no-verify"},
    {"sslfactory", NULL, REFUSED, "sslmode=verify-full, with the authority's certificate in sslrootcert",
     NULL},
    {"sslidentity", NULL, REFUSED, "sslcert and sslkey, with files in PEM format", NULL},
    {"channelBinding", NULL, KEYWORD, "channel_binding", NULL},
    {"gssEncMode", NULL, KEYWORD, "gssencmode", NULL},
    {"username", NULL, KEYWORD, "user", NULL},
    {"database", NULL, KEYWORD, "dbname", NULL},
    {"ApplicationName", NULL, KEYWORD, "application_name", NULL},
    {"charset", NULL, KEYWORD, "client_encoding", NULL},
    {"encoding", NULL, KEYWORD, "client_encoding", NULL},
    {"connectTimeout", NULL, IMPLIES, "connect_timeout", NULL},
    {"loginTimeout", NULL, KEYWORD, "connect_timeout", NULL},
    {"loadBalanceHosts", "true", KEYWORD, "load_balance_hosts", "random"},
    {"loadBalanceHosts", "false", KEYWORD, "load_balance_hosts", "disable"},
    {"targetServerType", "any", KEYWORD, "target_session_attrs", NULL},
    {"targetServerType", "primary", KEYWORD, "target_session_attrs", "read-write"},
    {"targetServerType", "master", KEYWORD, "target_session_attrs", "read-write"},
    {"targetServerType", "secondary", KEYWORD, "target_session_attrs", "read-only"},
    {"targetServerType", "preferSecondary", KEYWORD, "target_session_attrs", "prefer-standby"},
    {"targetServerType", NULL, REFUSED, "target_session_attrs", NULL},
    {"schema", NULL, SETTING, "search_path", NULL},
    {"currentSchema", NULL, SETTING, "search_path", NULL},
    {"search_path", NULL, SETTING, "search_path", NULL},
    {"timezone", NULL, SETTING, "timezone", NULL},
    {"datestyle", NULL, SETTING, "datestyle", NULL},
    {"statement_timeout", NULL, SETTING, "statement_timeout", NULL},
    {"lock_timeout", NULL, SETTING, "lock_timeout", NULL},
    {"idle_in_transaction_session_timeout", NULL, SETTING, "idle_in_transaction_session_timeout", NULL},
    {"pgbouncer", NULL, IGNORED, NULL, NULL},
    {"supa", NULL, IGNORED, NULL, NULL},
    {"uselibpqcompat", NULL, IGNORED, NULL, NULL},
    {"serverVersion", NULL, IGNORED, NULL, NULL},
    {"reconnect", NULL, IGNORED, NULL, NULL},
    {"prepareThreshold", NULL, IGNORED, NULL, NULL},
    {"prepared_statements", NULL, IGNORED, NULL, NULL},
    {"reWriteBatchedInserts", NULL, IGNORED, NULL, NULL},
    {"stringtype", NULL, IGNORED, NULL, NULL},
    {"tcpKeepAlive", NULL, IGNORED, NULL, NULL},
    {"connection_limit", NULL, OPTION, "max", NULL},
    {"pool", NULL, OPTION, "max", NULL},
    {"pool_size", NULL, OPTION, "max", NULL},
    {"pool_max_conns", NULL, OPTION, "max", NULL},
    {"pool_min_conns", NULL, OPTION, "min", NULL},
    {"pool_timeout", NULL, OPTION, "acquire_timeout", NULL},
    {"socket_timeout", NULL, OPTION, "query_timeout", NULL},
    {"socketTimeout", NULL, OPTION, "query_timeout", NULL},
    {"query_timeout", NULL, OPTION, "query_timeout", NULL},
    {"max_connection_lifetime", NULL, OPTION, "max_lifetime", NULL},
    {"max_idle_connection_lifetime", NULL, OPTION, "idle_timeout", NULL},
    {"statement_cache_size", NULL, OPTION, "statement_cache", NULL},
    {"prepared_statement_cache_size", NULL, OPTION, "statement_cache", NULL},
};

typedef struct {
    cs_keywords *keywords, *settings;
    bool is_url, is_jdbc;
    bool is_foreign;  /* its scheme is another driver's, to which a + in a parameter is a blank */
    bool wants_check; /* JDBC's ssl=true, which checks the certificate unless something else says not to */
    bool in_password; /* what comes next may be the rest of a password that was not escaped */
    bool has_host, has_port; /* among the parameters so far */
    int number;              /* of the parameter */
    cistern_error **error;
} reader;

/* ---- One parameter ---- */

bool cs_keyword_is_secret(const char *name) {
    return strstr(name, "password") || strstr(name, "secret") || strstr(name, "_key");
}

static const struct foreign *find_foreign(const char *name, const char *value) {
    for (const struct foreign *row = foreign; row < foreign + CS_COUNT(foreign); row++) {
        if (strcasecmp(row->name, name) == 0 && (!row->value || strcasecmp(row->value, value) == 0))
            return row;
    }
    return NULL;
}

/* Prisma's `schema` is one name, in which letter case counts. */
static bool set_schema(cs_keywords *settings, const char *name) {
    char *quoted = malloc(2 * strlen(name) + 3);
    if (!quoted)
        return false;
    cs_text_quote_name(quoted, name);
    bool ok = cs_keywords_set(settings, "search_path", quoted);
    free(quoted);
    return ok;
}

static bool translate(reader *reader, const struct foreign *row, const char *value) {
    value = row->to_value ? row->to_value : value;
    bool ok = true;
    if (row->treatment == OPTION)
        return cs_fail(reader->error, CISTERN_INVALID,
                       "url has %s, which is another driver's: take it out, and set the pool's option %s",
                       row->name, row->to);
    if (row->treatment == REFUSED)
        return cs_fail(reader->error, CISTERN_INVALID,
                       "url has %s, which is another driver's: in its place write %s", row->name, row->to);
    if (row->treatment == KEYWORD)
        ok = cs_keywords_set(reader->keywords, row->to, value);
    else if (row->treatment == IMPLIES)
        ok = cs_keywords_offer(reader->keywords, row->to, value);
    else if (row->treatment == SETTING && *value)
        ok = strcmp(row->name, "schema") == 0 ? set_schema(reader->settings, value)
                                              : cs_keywords_set(reader->settings, row->to, value);
    return ok || cs_fail_memory(reader->error);
}

static bool refuse_unknown(const reader *reader, const char *name) {
    char subject[96];
    if (reader->in_password || !*name || name[strspn(name, LETTERS ".-")])
        snprintf(subject, sizeof subject, "parameter %d, whose name may be a piece of the password",
                 reader->number);
    else
        snprintf(subject, sizeof subject, "\"%.63s\"", name);
    return cs_fail(reader->error, CISTERN_INVALID,
                   "url has %s, which libpq %d does not know: correct it or take it out, or for a setting of "
                   "the server write %s",
                   subject, PQlibVersion() / 10000,
                   reader->is_url ? "options=-c%20name%3Dvalue" : "options='-c name=value'");
}

/* SQLAlchemy lists several hosts by repeating these two parameters. */
static bool add_to_list(reader *reader, const char *name, const char *value, bool *seen) {
    char *list = NULL;
    if (*seen && asprintf(&list, "%s,%s", cs_keywords_get(reader->keywords, name), value) < 0)
        return cs_fail_memory(reader->error);
    *seen = true;
    bool ok = cs_keywords_set(reader->keywords, name, list ? list : value);
    free(list);
    return ok || cs_fail_memory(reader->error);
}

static bool take(reader *reader, const char *name, const char *value) {
    reader->number++;
    if (reader->is_jdbc && strcmp(name, "ssl") == 0 && (!*value || strcasecmp(value, "true") == 0))
        return reader->wants_check = true;
    if (strcmp(name, "requiressl") == 0) {
        name = "sslmode";
        value = *value == '1' ? "require" : "prefer";
    }
    if (reader->is_url && !reader->is_foreign && strcmp(name, "ssl") == 0 && strcmp(value, "true") == 0) {
        name = "sslmode"; /* libpq knows this one spelling, and lets it replace any mode before it */
        value = "require";
    }
    if (reader->is_foreign && (strcmp(name, "host") == 0 || strcmp(name, "port") == 0))
        return add_to_list(reader, name, value, *name == 'h' ? &reader->has_host : &reader->has_port);
    if (!cs_is_keyword(name)) {
        const struct foreign *row = find_foreign(name, value);
        return row ? translate(reader, row, value) : refuse_unknown(reader, name);
    }
    reader->in_password |= cs_keyword_is_secret(name);
    return cs_keywords_set(reader->keywords, name, value) || cs_fail_memory(reader->error);
}

/* ---- The two forms ---- */

static bool malformed(const reader *reader, const char *cause, size_t length) {
    return cs_fail(reader->error, CISTERN_INVALID,
                   "url is malformed: %.*s (expected postgresql://user:password@host:port/database, or "
                   "key=value pairs)",
                   (int)length, cause);
}

#define MALFORMED(reader, cause) malformed(reader, cause, strlen(cause))

/* Ends the value that starts at `at`, and returns what follows it. NULL if a quote is left open. */
static char *unquote(char *at) {
    bool quoted = *at == '\'';
    char *to = at;
    for (at += quoted; *at && (quoted ? *at != '\'' : !strchr(BLANKS, *at));) {
        at += *at == '\\';
        if (*at)
            *to++ = *at++;
    }
    bool ended = !*at;
    *to = '\0';
    return ended && quoted ? NULL : at + !ended;
}

static bool read_pairs(reader *reader, char *at) {
    while (*(at += strspn(at, BLANKS))) {
        char *name = at, *end = name + strcspn(name, "=" BLANKS), *sign = end + strspn(end, BLANKS);
        if (*sign != '=' || memmem(name, (size_t)(end - name), "://", 3))
            return MALFORMED(reader, "it has another scheme, or a word with no \"=\" after it");
        *end = '\0';
        char *value = sign + 1 + strspn(sign + 1, BLANKS);
        if (!(at = unquote(value)))
            return MALFORMED(reader, "a quote is not closed");
        if (!take(reader, name, value))
            return false;
    }
    return true;
}

static bool decode(const reader *reader, char *text) {
    char *to = text;
    if (PQlibVersion() >= 180000) { /* which drops blanks around a name or a value */
        text += strspn(text, " ");
        for (size_t length = strlen(text); length > 0 && text[length - 1] == ' ';)
            text[--length] = '\0';
    }
    for (; *text; text++, to++) {
        *to = (char)(*text == '+' && reader->is_foreign ? ' ' : *text);
        if (*text != '%')
            continue;
        if (!isxdigit((unsigned char)text[1]) || !isxdigit((unsigned char)text[2]) ||
            !(*to = (char)strtol((char[]){text[1], text[2], '\0'}, NULL, 16)))
            return MALFORMED(reader, "a parameter has %00, or a % that must be written %25");
        text += 2;
    }
    *to = '\0';
    return true;
}

/* After a wrong separator the next parameter, be it sslmode or a password, would pass for part of a value.
 * libpq allows no second =. Other drivers' manuals have one in `options`, as in -c%20name=value. */
static bool runs_on(const reader *reader, const char *name, const char *value) {
    return strchr(value, '=') &&
           (!reader->is_foreign || strcmp(name, "options") != 0 || strpbrk(value, "?;"));
}

static bool read_query(reader *reader, char *query) {
    reader->in_password = strchr(query, '@') != NULL;
    for (char *name; (name = strsep(&query, "&"));) {
        char *value = name;
        if (!*name)
            continue;
        strsep(&value, "=");
        if (!value && !(reader->is_jdbc && strcmp(name, "ssl") == 0))
            return MALFORMED(reader, "a parameter has no \"=\", or an & must be written %26");
        if (value && runs_on(reader, name, value))
            return MALFORMED(
                reader,
                "a parameter has a second \"=\": join parameters by &, and write = in a value as %3D");
        if (!decode(reader, name) || (value && !decode(reader, value)) ||
            !take(reader, name, value ? value : ""))
            return false;
    }
    return !reader->wants_check || cs_keywords_offer(reader->keywords, "sslmode", "verify-full") ||
           cs_fail_memory(reader->error);
}

/* libpq quotes the text that it stumbled on, which can be a piece of the password. */
static bool refuse_address(const reader *reader, const char *message) {
    size_t length = 0;
    while (message[length] >= ' ' && message[length] <= '~' && message[length] != '"')
        length += message[length + 1] == '"' && message[length + 2] && message[length + 3] == '"' ? 4 : 1;
    while (length > 0 && strchr(": ", message[length - 1]))
        length--;
    return malformed(reader, message, length);
}

static bool read_address(reader *reader, const char *address) {
    char *url, *message = NULL;
    if (asprintf(&url, "postgresql://%s", address) < 0)
        return cs_fail_memory(reader->error);
    PQconninfoOption *options = PQconninfoParse(url, &message);
    bool ok = options != NULL;
    for (PQconninfoOption *option = options; ok && option->keyword; option++)
        ok = cs_keywords_offer(reader->keywords, option->keyword, option->val);
    ok = ok || (message ? refuse_address(reader, message) : cs_fail_memory(reader->error));
    PQconninfoFree(options);
    PQfreemem(message);
    explicit_bzero(url, strlen(url));
    free(url);
    return ok;
}

/* libpq would take the rest of such a password for the host or the database, and show it in errors. */
static bool has_unescaped_password(const char *address) {
    const char *rest = strpbrk(address, "@/");
    /* With no database in the URL, an @ in a password parameter is taken for the end of a user's name. */
    const char *query = strchr(address, '?'), *parameter = query ? strstr(query, "password=") : NULL;
    if (rest && *rest == '@' && parameter && parameter < rest)
        return true;
    return rest && memchr(rest + 1, '@', strcspn(rest + 1, "?"));
}

static bool read_url(reader *reader, char *address) {
    if (has_unescaped_password(address))
        return cs_fail(
            reader->error, CISTERN_INVALID,
            "url is malformed: write @ as %%40 and / as %%2F in a user name or a password, or give "
            "them in the options user and password");
    char *user_end = strpbrk(address, "@/");
    char *query = strchr(user_end && *user_end == '@' ? user_end : address, '?');
    if (query)
        *query++ = '\0';
    return read_address(reader, address) && (!query || read_query(reader, query));
}

/* What follows the scheme, or NULL if this is no URL of PostgreSQL's. */
static char *skip_scheme(reader *reader, char *url) {
    static const char *const schemes[] = {"postgresql", "postgres", "postgis", "pgsql", "ecto"};
    bool is_jdbc = strncmp(url, "jdbc:", strlen("jdbc:")) == 0;
    char *scheme = is_jdbc ? url + strlen("jdbc:") : url;
    size_t length = strspn(scheme, LETTERS);
    char *end = scheme + length + (scheme[length] == '+' ? strspn(scheme + length, LETTERS "+") : 0);
    for (size_t i = 0; i < CS_COUNT(schemes) && strncmp(end, "://", 3) == 0; i++) {
        if (strlen(schemes[i]) == length && strncmp(scheme, schemes[i], length) == 0) {
            reader->is_url = true;
            reader->is_jdbc = is_jdbc;
            reader->is_foreign = is_jdbc || i > 1 || end > scheme + length;
            return end + 3;
        }
    }
    return NULL;
}

/* In `options`, the name of a setting may end in "password". */
static bool has_password(const char *value, bool is_options) {
    static const char *const signs[] = {"password=", "pwd="};
    for (size_t i = 0; i < CS_COUNT(signs); i++) {
        for (const char *at = value; (at = strcasestr(at, signs[i])); at++) {
            if (!is_options || at == value || strchr("?&;," BLANKS, at[-1]))
                return true;
        }
    }
    const char *url = is_options ? NULL : strstr(value, "://");
    return url && strchr(url, '@');
}

bool cs_check_for_passwords(const cs_keywords *list, const char *source, cistern_error **error) {
    for (size_t i = 0; i < list->count; i++) {
        const char *name = list->items[i].name;
        if (!cs_keyword_is_secret(name) && has_password(list->items[i].value, strcmp(name, "options") == 0))
            return cs_fail(
                error, CISTERN_INVALID,
                "%s is malformed: its %s runs on into a password, or is a whole URL. A URL's parameters "
                "follow a ? and are joined by &, key=value pairs by blanks, and a service has one to a line",
                source, name);
    }
    return true;
}

bool cs_url_read(const char *url, cs_keywords *keywords, cs_keywords *settings, cistern_error **error) {
    reader reader = {.keywords = keywords, .settings = settings, .error = error};
    char *copy = strdup(url);
    if (!copy)
        return cs_fail_memory(error);
    char *address = skip_scheme(&reader, copy);
    bool ok = address ? read_url(&reader, address) : read_pairs(&reader, copy);
    explicit_bzero(copy, strlen(url));
    free(copy);
    return ok && cs_check_for_passwords(keywords, "url", error) &&
           cs_check_for_passwords(settings, "url", error);
}
