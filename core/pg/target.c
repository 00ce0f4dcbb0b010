#include "pg/target.h"

#include <libpq-fe.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/list.h"

/* A dead peer is noticed in about a minute, not in the kernel's two hours. */
static const char *const defaults[][2] = {
    {"client_encoding", "UTF8"}, {"keepalives_idle", "30"},     {"keepalives_interval", "10"},
    {"keepalives_count", "3"},   {"tcp_user_timeout", "60000"},
};

static size_t find(const cs_target *target, const char *keyword) {
    size_t i = 0;
    while (i < target->count && strcmp(target->keywords[i], keyword) != 0)
        i++;
    return i;
}

const char *cs_target_get(const cs_target *target, const char *keyword) {
    size_t i = find(target, keyword);
    return i < target->count ? target->values[i] : "";
}

/* The first value given for a keyword stays. False without memory. */
static bool offer(cs_target *target, const char *keyword, const char *value) {
    if (!value || find(target, keyword) < target->count || target->count == CS_MAX_KEYWORDS)
        return true;
    char *keyword_copy = strdup(keyword), *value_copy = strdup(value);
    if (!keyword_copy || !value_copy) {
        free(keyword_copy);
        free(value_copy);
        return false;
    }
    target->keywords[target->count] = keyword_copy;
    target->values[target->count++] = value_copy;
    return true;
}

/* libpq quotes the text that it stumbled on, which can be a piece of the password. */
static bool refuse_url(const char *url, const char *message, cistern_error **error) {
    size_t length = strcspn(message, "\n");
    if (strchr(url, '@') || strcasestr(url, "password")) {
        for (length = 0; message[length] >= ' ' && message[length] <= '~' && message[length] != '"';)
            length += message[length + 1] == '"' && message[length + 2] && message[length + 3] == '"' ? 4 : 1;
        while (length > 0 && strchr(": ", message[length - 1]))
            length--;
    }
    return cs_fail(error, CISTERN_INVALID,
                   "url is malformed: %.*s (expected postgresql://user:password@host:port/database, or "
                   "key=value pairs)",
                   (int)length, message);
}

/* libpq would take the rest of such a password for the host or the database, and show it in errors. */
static bool has_unescaped_password(const char *url) {
    if (strncmp(url, "postgres", strlen("postgres")) != 0 || !strstr(url, "://"))
        return false;
    const char *rest = strpbrk(strstr(url, "://") + 3, "@/");
    /* With no database in the URL, an @ in a password parameter is taken for the end of a user's name. */
    const char *query = strchr(url, '?'), *parameter = query ? strstr(query, "password=") : NULL;
    if (rest && *rest == '@' && parameter && parameter < rest)
        return true;
    return rest && memchr(rest + 1, '@', strcspn(rest + 1, "?"));
}

static bool read_url(cs_target *target, const char *url, cistern_error **error) {
    if (has_unescaped_password(url))
        return cs_fail(
            error, CISTERN_INVALID,
            "url is malformed: write @ as %%40 and / as %%2F in a user name or a password, or give "
            "them in the options user and password");
    char *message = NULL;
    PQconninfoOption *options = PQconninfoParse(url, &message);
    if (!options) {
        bool result = message ? refuse_url(url, message, error) : cs_fail_memory(error);
        PQfreemem(message);
        return result;
    }
    bool ok = true;
    for (PQconninfoOption *option = options; ok && option->keyword; option++)
        ok = offer(target, option->keyword, option->val);
    /* A service file outranks the environment, and libpq reads that only when it connects. */
    bool has_service = *cs_target_get(target, "service") || getenv("PGSERVICE");
    for (PQconninfoOption *option = options; ok && option->keyword; option++) {
        if (option->envvar && (!has_service || strcmp(option->keyword, "service") == 0))
            ok = offer(target, option->keyword, getenv(option->envvar));
    }
    PQconninfoFree(options);
    return ok || cs_fail_memory(error);
}

static size_t count_items(const char *list) {
    size_t count = *list != '\0';
    while ((list = strchr(list, ',')) && list++)
        count++;
    return count;
}

/* A list of one serves every host. */
static char *copy_item(const char *list, size_t index) {
    for (const char *comma; index > 0 && (comma = strchr(list, ',')); index--)
        list = comma + 1;
    return strndup(list, strcspn(list, ","));
}

static bool is_port(const char *text) {
    char *end;
    long port = strtol(text, &end, 10);
    return !*text || (!*end && port >= 1 && port <= 65535);
}

static bool split_hosts(cs_target *target, cistern_error **error) {
    const char *hosts = cs_target_get(target, "host"), *addresses = cs_target_get(target, "hostaddr"),
               *ports = cs_target_get(target, "port");
    size_t count = count_items(*addresses ? addresses : hosts);
    count += count == 0;
    if (count > CS_MAX_HOSTS)
        return cs_fail(error, CISTERN_INVALID, "%zu hosts: the limit is %d", count, CS_MAX_HOSTS);
    if ((*hosts && count_items(hosts) != count) || (count_items(ports) > 1 && count_items(ports) != count))
        return cs_fail(error, CISTERN_INVALID, "the lists of hosts, addresses and ports differ in length");
    for (size_t i = 0; i < count; i++) {
        target->host_count++;
        target->hosts[i].host = copy_item(hosts, i);
        target->hosts[i].hostaddr = copy_item(addresses, i);
        target->hosts[i].port = copy_item(ports, i);
        if (!target->hosts[i].host || !target->hosts[i].hostaddr || !target->hosts[i].port)
            return cs_fail_memory(error);
        if (!is_port(target->hosts[i].port))
            return cs_fail(error, CISTERN_INVALID,
                           "the port (in url or port) is not a number from 1 to 65535");
    }
    return true;
}

static bool read_role(cs_target *target, cistern_error **error) {
    static const char *const names[] = {[CS_ROLE_ANY] = "any",
                                        [CS_ROLE_READ_WRITE] = "read-write",
                                        [CS_ROLE_READ_ONLY] = "read-only",
                                        [CS_ROLE_PRIMARY] = "primary",
                                        [CS_ROLE_STANDBY] = "standby"};
    const char *wanted = cs_target_get(target, "target_session_attrs");
    target->shuffle = strcmp(cs_target_get(target, "load_balance_hosts"), "random") == 0;
    target->prefer_standby = strcmp(wanted, "prefer-standby") == 0;
    for (size_t i = 0; i < CS_COUNT(names); i++) {
        if (strcmp(wanted, names[i]) == 0) {
            target->role = (cs_role)i;
            return true;
        }
    }
    return !*wanted || target->prefer_standby ||
           cs_fail(error, CISTERN_INVALID,
                   "target_session_attrs in url must be any, read-write, read-only, primary, standby or "
                   "prefer-standby");
}

static bool fill(cs_target *target, const cs_target_parts *parts, cistern_error **error) {
    if (!offer(target, "host", parts->host) || !offer(target, "port", parts->port) ||
        !offer(target, "dbname", parts->database) || !offer(target, "user", parts->user) ||
        !offer(target, "password", parts->password))
        return cs_fail_memory(error);
    if (!read_url(target, parts->url ? parts->url : "", error))
        return false;
    target->default_encoding = !*cs_target_get(target, "client_encoding");
    target->tls_optional = parts->tls_optional;
    bool ok = offer(target, "fallback_application_name", parts->application);
    for (size_t i = 0; ok && i < CS_COUNT(defaults); i++)
        ok = offer(target, defaults[i][0], defaults[i][1]);
    return (ok || cs_fail_memory(error)) && split_hosts(target, error) && read_role(target, error);
}

cs_target *cs_target_new(const cs_target_parts *parts, cistern_error **error) {
    static atomic_uint serials;
    cs_target *target = calloc(1, sizeof *target);
    if (!target) {
        cs_fail_memory(error);
        return NULL;
    }
    target->references = 1;
    target->serial = atomic_fetch_add(&serials, 1);
    if (fill(target, parts, error))
        return target;
    cs_target_unref(target);
    return NULL;
}

cs_target *cs_target_ref(cs_target *target) {
    if (target)
        atomic_fetch_add(&target->references, 1);
    return target;
}

void cs_target_unref(cs_target *target) {
    if (!target || atomic_fetch_sub(&target->references, 1) > 1)
        return;
    for (size_t i = 0; i < target->count; i++) {
        free(target->keywords[i]);
        free(target->values[i]);
    }
    for (size_t i = 0; i < target->host_count; i++) {
        free(target->hosts[i].host);
        free(target->hosts[i].hostaddr);
        free(target->hosts[i].port);
    }
    free(target);
}

bool cs_target_equal(const cs_target *a, const cs_target *b) {
    for (size_t i = 0; i < a->count; i++) {
        if (strcmp(a->values[i], cs_target_get(b, a->keywords[i])) != 0)
            return false;
    }
    return a->count == b->count && a->tls_optional == b->tls_optional;
}
