#include "pg/environment.h"

#include <ctype.h>
#include <libpq-fe.h>
#include <limits.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/list.h"
#include "base/process.h"

/* The build asks pg_config, since libpq does not tell. */
#ifndef CS_PG_SYSCONFDIR
#define CS_PG_SYSCONFDIR ""
#endif

/* ---- Variables ---- */

bool cs_environment_capture(cs_environment *environment) {
    environment->user = geteuid();
    bool ok = cs_keywords_offer(&environment->variables, "HOME", getenv("HOME"));
    for (char **entry = environ; ok && entry && *entry; entry++) {
        char name[64];
        size_t length = strcspn(*entry, "=");
        if (strncmp(*entry, "PG", 2) != 0 || length >= sizeof name || !(*entry)[length])
            continue;
        *(char *)mempcpy(name, *entry, length) = '\0';
        ok = cs_keywords_offer(&environment->variables, name, *entry + length + 1);
    }
    return ok;
}

const char *cs_environment_get(const cs_environment *environment, const char *name) {
    const char *value = cs_keywords_get(&environment->variables, name);
    return value ? value : getenv(name);
}

/* A worker that runs as another user has a home of its own. */
static const char *captured_home(const cs_environment *environment) {
    const char *home = cs_keywords_get(&environment->variables, "HOME");
    return home && *home && environment->user == geteuid() ? home : NULL;
}

bool cs_environment_lost_settings(const cs_environment *environment, cs_keywords *settings) {
    static const char *const names[][2] = {
        {"PGDATESTYLE", "datestyle"}, {"PGTZ", "timezone"}, {"PGGEQO", "geqo"}};
    bool ok = true;
    for (size_t i = 0; ok && i < CS_COUNT(names); i++) {
        const char *value = cs_keywords_get(&environment->variables, names[i][0]);
        if (value && !getenv(names[i][0]) && strcasecmp(value, "default") != 0)
            ok = cs_keywords_offer(settings, names[i][1], value);
    }
    return ok;
}

bool cs_environment_lost_files(const cs_environment *environment, cs_keywords *keywords) {
    static const char *const files[][2] = {{"passfile", ".pgpass"},
                                           {"sslcert", ".postgresql/postgresql.crt"},
                                           {"sslkey", ".postgresql/postgresql.key"},
                                           {"sslrootcert", ".postgresql/root.crt"},
                                           {"sslcrl", ".postgresql/root.crl"}};
    const char *home = getenv("HOME") ? NULL : captured_home(environment);
    bool ok = true;
    for (size_t i = 0; home && ok && i < CS_COUNT(files); i++) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/%s", home, files[i][1]);
        if (access(path, F_OK) == 0)
            ok = cs_keywords_offer(keywords, files[i][0], path);
    }
    return ok;
}

static bool offer_variables(const cs_environment *environment, cs_keywords *keywords) {
    PQconninfoOption *options = PQconninfoParse("", NULL);
    bool ok = options != NULL;
    for (PQconninfoOption *option = options; ok && option->keyword; option++) {
        if (option->envvar)
            ok =
                cs_keywords_offer(keywords, option->keyword, cs_environment_get(environment, option->envvar));
    }
    PQconninfoFree(options);
    const char *requires_tls = cs_environment_get(environment, "PGREQUIRESSL");
    return ok &&
           cs_keywords_offer(keywords, "sslmode", requires_tls && *requires_tls == '1' ? "require" : NULL) &&
           cs_keywords_offer(keywords, "load_balance_hosts",
                             cs_environment_get(environment, "PGLOADBALANCEHOSTS"));
}

/* ---- The service file ---- */

typedef struct {
    const char *name;
    cs_keywords keywords;
    bool found, in_ldap;
} service;

static char *trim(char *line) {
    for (size_t length = strlen(line); length > 0 && isspace((unsigned char)line[length - 1]);)
        line[--length] = '\0';
    while (isspace((unsigned char)*line))
        line++;
    return line;
}

/* No message quotes a line, which may hold a password. */
static bool read_service(service *service, const char *path, cistern_error **error) {
    FILE *file = fopen(path, "re");
    if (!file)
        return cs_fail(error, CISTERN_INVALID, "the service file \"%s\" cannot be opened", path);
    char *buffer = NULL;
    size_t size = 0, name_length = strlen(service->name);
    bool ok = true;
    for (int number = 1; ok && !service->in_ldap && getline(&buffer, &size, file) >= 0; number++) {
        char *line = trim(buffer), *value = strchr(line, '=');
        if (*line == '[' && service->found)
            break;
        if (*line == '[')
            service->found =
                strncmp(line + 1, service->name, name_length) == 0 && line[name_length + 1] == ']';
        if (!service->found || !*line || *line == '#' || *line == '[')
            continue;
        if (value)
            *value++ = '\0';
        if (strncmp(line, "ldap", strlen("ldap")) == 0)
            service->in_ldap = true;
        else if (!value || strcmp(line, "service") == 0 || !cs_is_keyword(line))
            ok = cs_fail(
                error, CISTERN_INVALID,
                "line %d of the service file \"%s\" must be keyword=value, with no blanks around the = "
                "and any of libpq's keywords but service",
                number, path);
        else
            ok = cs_keywords_offer(&service->keywords, line, value) || cs_fail_memory(error);
    }
    free(buffer);
    fclose(file);
    return ok;
}

static bool read_if_there(service *service, const char *directory, const char *name, cistern_error **error) {
    if (service->found || !directory || !*directory)
        return true;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", directory, name);
    return access(path, F_OK) != 0 || read_service(service, path, error);
}

static bool read_users_file(const cs_environment *environment, service *service, cistern_error **error) {
    const char *path = cs_environment_get(environment, "PGSERVICEFILE");
    if (path)
        return read_service(service, path, error);
    const char *home = captured_home(environment) ? captured_home(environment) : getenv("HOME");
    char buffer[4096];
    struct passwd entry, *user = NULL;
    if (!home || !*home) {
        cs_fork_block();
        getpwuid_r(geteuid(), &entry, buffer, sizeof buffer, &user);
        cs_fork_allow();
    }
    return read_if_there(service, user ? user->pw_dir : home, ".pg_service.conf", error);
}

bool cs_environment_fill(const cs_environment *environment, cs_keywords *keywords, bool *deferred,
                         cistern_error **error) {
    if (!cs_keywords_offer(keywords, "service", cs_environment_get(environment, "PGSERVICE")))
        return cs_fail_memory(error);
    service service = {.name = cs_keywords_get(keywords, "service")};
    const char *directory = cs_environment_get(environment, "PGSYSCONFDIR");
    bool ok = !service.name ||
              (read_users_file(environment, &service, error) &&
               read_if_there(&service, directory ? directory : CS_PG_SYSCONFDIR, "pg_service.conf", error));
    *deferred = service.name && (!service.found || service.in_ldap);
    if (ok && !*deferred)
        ok = (cs_keywords_offer_all(keywords, &service.keywords) && offer_variables(environment, keywords)) ||
             cs_fail_memory(error);
    cs_keywords_clear(&service.keywords);
    return ok;
}
