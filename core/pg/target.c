#include "pg/target.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/list.h"
#include "base/text.h"
#include "pg/url.h"

/* For connect_timeout=0, libpq's "for ever". By then the kernel and the server have both given up. */
#define LONGEST_CONNECT (130 * CS_SECOND)

/* A dead peer is noticed in about a minute, not in the kernel's two hours. */
static const char *const defaults[][2] = {
    {"keepalives_idle", "30"},
    {"keepalives_interval", "10"},
    {"keepalives_count", "3"},
    {"tcp_user_timeout", "60000"},
};

const char *cs_target_get(const cs_target *target, const char *keyword) {
    const char *value = cs_keywords_get(&target->keywords, keyword);
    return value ? value : "";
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
    return !*text || (!end[strspn(end, " \t")] && port >= 1 && port <= 65535);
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
        const char *colon = strchr(target->hosts[i].host, ':');
        if (colon && !strchr(colon + 1, ':') && !strchr("/@", *target->hosts[i].host) && !*addresses)
            return cs_fail(
                error, CISTERN_INVALID,
                "a host (in url or host) has a port in it: write that as port, or list the hosts as in "
                "postgresql://one:5432,two:5433/database");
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
    const char *balance = cs_target_get(target, "load_balance_hosts");
    target->shuffle = strcmp(balance, "random") == 0;
    if (*balance && !target->shuffle && strcmp(balance, "disable") != 0)
        return cs_fail(error, CISTERN_INVALID, "load_balance_hosts must be random or disable");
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

static bool read_timeout(cs_target *target, cistern_error **error) {
    const char *text = cs_target_get(target, "connect_timeout");
    char *end;
    errno = 0;
    long long seconds = strtoll(text, &end, 10);
    if (*end == '.') { /* a fraction is rounded up */
        seconds += *text != '-' && seconds < INT32_MAX && strpbrk(end, "123456789");
        end += 1 + strspn(end + 1, "0123456789");
    }
    if (end[strspn(end, " \t")] || errno || seconds > INT32_MAX)
        return cs_fail(error, CISTERN_INVALID,
                       "connect_timeout in url, the service file or PGCONNECT_TIMEOUT must be a number "
                       "of seconds");
    if (*text)
        target->connect_timeout = seconds > 0 ? seconds * CS_SECOND : LONGEST_CONNECT;
    return true;
}

/* Turns other drivers' TLS settings into libpq's, now that every source has had its say. */
static bool resolve_tls(cs_target *target) {
    cs_keywords *keywords = &target->keywords;
    const char *mode = cs_target_get(target, "sslmode");
    bool wants_tls = cs_keywords_get(&target->given, CS_WANTS_TLS) != NULL;
    /* node-postgres has this mode, and Heroku's manual puts it in PGSSLMODE. */
    bool unchecked = strcmp(mode, "no-verify") == 0;
    /* sslrootcert=system makes verify-full libpq's default. */
    bool checked = *mode ? strncmp(mode, "verify", strlen("verify")) == 0
                         : strcmp(cs_target_get(target, "sslrootcert"), "system") == 0;
    cs_keywords_remove(keywords, CS_WANTS_TLS);
    if (unchecked && !cs_keywords_get(&target->given, "sslrootcert") &&
        !cs_keywords_set(keywords, "sslrootcert", CS_NO_ROOT))
        return false;
    return checked || !(wants_tls || unchecked) || cs_keywords_set(keywords, "sslmode", "require");
}

static bool add_defaults(cs_target *target) {
    cs_keywords *keywords = &target->keywords;
    target->default_encoding = !*cs_target_get(target, "client_encoding");
    /* An empty one, as for libpq, is the server's own. */
    bool ok = resolve_tls(target) &&
              (cs_keywords_get(&target->given, "client_encoding") || !target->default_encoding ||
               cs_keywords_set(keywords, "client_encoding", "UTF8"));
    for (size_t i = 0; ok && i < CS_COUNT(defaults); i++)
        ok = *cs_target_get(target, defaults[i][0]) ||
             cs_keywords_set(keywords, defaults[i][0], defaults[i][1]);
    return ok;
}

/* From the strongest: the parts, the URL, the service, the environment, cistern's defaults. */
static bool resolve(cs_target *target, cistern_error **stale, cistern_error **error) {
    if (!cs_keywords_offer_all(&target->keywords, &target->given))
        return cs_fail_memory(error);
    if (!cs_environment_fill(&target->environment, &target->keywords, &target->service, stale, error) ||
        !cs_check_for_passwords(&target->keywords, "an option, a PG variable or the service", error))
        return false;
    if (!add_defaults(target) ||
        !cs_keywords_offer(&target->keywords, "fallback_application_name", target->application))
        return cs_fail_memory(error);
    return split_hosts(target, error) && read_role(target, error) && read_timeout(target, error);
}

/* The primary's password is only for its user. */
static bool inherit(cs_target *target, const cs_target *primary) {
    static const char *const own[] = {"host", "hostaddr", "port", "target_session_attrs",
                                      "load_balance_hosts"};
    const char *user = cs_keywords_get(&target->given, "user");
    cs_keywords inherited = {0};
    bool ok = cs_keywords_offer_all(&inherited, &primary->given);
    for (size_t i = 0; i < CS_COUNT(own); i++)
        cs_keywords_remove(&inherited, own[i]);
    if (user && strcmp(user, cs_target_get(primary, "user")) != 0)
        cs_keywords_remove(&inherited, "password");
    ok = ok && cs_keywords_offer_all(&target->given, &inherited) &&
         cs_keywords_offer(&target->given, "target_session_attrs", "any") &&
         cs_keywords_offer_all(&target->settings, &primary->settings);
    cs_keywords_clear(&inherited);
    return ok;
}

static bool read_parts(cs_target *target, const cs_target_parts *parts, cistern_error **error) {
    const char *named[][2] = {{"host", parts->host},
                              {"port", parts->port},
                              {"dbname", parts->database},
                              {"user", parts->user},
                              {"password", parts->password}};
    if (!cs_url_read(parts->url ? parts->url : "", &target->given, &target->settings, error))
        return false;
    for (size_t i = 0; i < CS_COUNT(named); i++) {
        if (named[i][1] && !cs_keywords_set(&target->given, named[i][0], named[i][1]))
            return cs_fail_memory(error);
    }
    return !parts->primary || inherit(target, parts->primary) || cs_fail_memory(error);
}

static cs_target *start(const cs_target *earlier, const char *application, bool tls_optional) {
    static atomic_uint serials;
    cs_target *target = calloc(1, sizeof *target);
    if (!target)
        return NULL;
    target->references = 1;
    target->serial = atomic_fetch_add(&serials, 1);
    target->tls_optional = tls_optional;
    cs_text_copy(target->application, sizeof target->application, application);
    cs_environment *environment = &target->environment;
    if (earlier ? cs_environment_copy(environment, &earlier->environment)
                : cs_environment_capture(environment))
        return target;
    cs_target_unref(target);
    return NULL;
}

cs_target *cs_target_new(const cs_target_parts *parts, const cs_target *earlier, cistern_error **error) {
    const cs_target *primary = parts->primary;
    cs_target *target = primary ? start(primary, primary->application, primary->tls_optional)
                                : start(earlier, parts->application, parts->tls_optional);
    if (target ? read_parts(target, parts, error) && resolve(target, NULL, error) : cs_fail_memory(error))
        return target;
    cs_target_unref(target);
    return NULL;
}

cs_target *cs_target_reread(const cs_target *target, cistern_error **error) {
    cs_target *fresh = start(target, target->application, target->tls_optional);
    cistern_error *stale = NULL;
    bool ok = fresh && cs_keywords_offer_all(&fresh->given, &target->given) &&
              cs_keywords_offer_all(&fresh->settings, &target->settings) && resolve(fresh, &stale, error);
    if (stale)
        cs_fail_with(ok ? error : NULL, stale);
    if (ok && !cs_target_equal(fresh, target))
        return fresh;
    cs_target_unref(fresh);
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
    cs_keywords_clear(&target->given);
    cs_keywords_clear(&target->keywords);
    cs_keywords_clear(&target->settings);
    cs_environment_clear(&target->environment);
    for (size_t i = 0; i < target->host_count; i++) {
        free(target->hosts[i].host);
        free(target->hosts[i].hostaddr);
        free(target->hosts[i].port);
    }
    free(target);
}

bool cs_target_equal(const cs_target *a, const cs_target *b) {
    /* Under a service, who gave a value decides whether an edit of the file can change it. */
    return cs_keywords_equal(&a->keywords, &b->keywords) && cs_keywords_equal(&a->settings, &b->settings) &&
           (!*cs_target_get(a, "service") || cs_keywords_equal(&a->given, &b->given)) &&
           a->service == b->service && a->tls_optional == b->tls_optional;
}
