#include "pg/environment.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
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

static void clear_service(cs_service *service) {
    free(service->name);
    free(service->path);
    cs_keywords_clear(&service->keywords);
    *service = (cs_service){0};
}

bool cs_environment_copy(cs_environment *environment, const cs_environment *from) {
    cs_service *service = &environment->service;
    environment->user = from->user;
    return cs_keywords_offer_all(&environment->variables, &from->variables) &&
           (!from->service.name ||
            ((service->name = strdup(from->service.name)) && (service->path = strdup(from->service.path)) &&
             cs_keywords_offer_all(&service->keywords, &from->service.keywords)));
}

void cs_environment_clear(cs_environment *environment) {
    cs_keywords_clear(&environment->variables);
    clear_service(&environment->service);
}

bool cs_environment_is_whole(const cs_environment *environment) {
    for (size_t i = 0; i < environment->variables.count; i++) {
        const char *name = environment->variables.items[i].name;
        if (strcmp(name, "HOME") != 0 && !getenv(name))
            return false;
    }
    return true;
}

static const char *variable(const cs_environment *environment, const char *name) {
    const char *value = cs_keywords_get(&environment->variables, name);
    return value ? value : getenv(name);
}

/* A worker that runs as another user has a home of its own. */
static const char *captured_home(const cs_environment *environment) {
    const char *home = cs_keywords_get(&environment->variables, "HOME");
    return home && *home && environment->user == geteuid() ? home : NULL;
}

/* libpq has no keywords for these, and sends them by itself. */
static const struct {
    const char *variable, *setting;
} sent[] = {{"PGDATESTYLE", "datestyle"}, {"PGTZ", "timezone"}, {"PGGEQO", "geqo"}};

bool cs_environment_outranks(const cs_keywords *settings) {
    for (size_t i = 0; i < CS_COUNT(sent); i++) {
        if (getenv(sent[i].variable) && cs_keywords_get(settings, sent[i].setting))
            return true;
    }
    return false;
}

bool cs_environment_lost_settings(const cs_environment *environment, cs_keywords *settings) {
    bool ok = true;
    for (size_t i = 0; ok && i < CS_COUNT(sent); i++) {
        const char *value = cs_keywords_get(&environment->variables, sent[i].variable);
        if (value && !getenv(sent[i].variable) && strcasecmp(value, "default") != 0)
            ok = cs_keywords_offer(settings, sent[i].setting, value);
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
            ok = cs_keywords_offer(keywords, option->keyword, variable(environment, option->envvar));
    }
    PQconninfoFree(options);
    const char *requires_tls = variable(environment, "PGREQUIRESSL");
    /* A libpq that lacks this variable minds no value of it. */
    const char *balance = variable(environment, "PGLOADBALANCEHOSTS");
    return ok &&
           cs_keywords_offer(keywords, "sslmode", requires_tls && *requires_tls == '1' ? "require" : NULL) &&
           cs_keywords_offer(keywords, "load_balance_hosts",
                             balance && strcmp(balance, "random") == 0 ? balance : NULL);
}

/* ---- The service file ---- */

typedef struct {
    const char *name;
    char path[PATH_MAX]; /* of the last file that was read */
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
    snprintf(service->path, sizeof service->path, "%s", path);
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
    const char *path = variable(environment, "PGSERVICEFILE");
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

static bool find_service(const cs_environment *environment, service *service, cistern_error **error) {
    const char *directory = variable(environment, "PGSYSCONFDIR");
    return read_users_file(environment, service, error) &&
           read_if_there(service, directory ? directory : CS_PG_SYSCONFDIR, "pg_service.conf", error);
}

/* Another file's service of that name could lead to another server. */
static bool read_again(const cs_environment *environment, service *service, cistern_error **error) {
    const char *path = environment->service.path;
    /* It is no fault that nginx's workers cannot read their master's files. */
    if (environment->user != geteuid() && faccessat(AT_FDCWD, path, R_OK, AT_EACCESS) != 0 && errno == EACCES)
        return false;
    return read_service(service, path, error) &&
           (service->found || cs_fail(error, CISTERN_INVALID, "the service file \"%s\" no longer has \"%s\"",
                                      path, service->name));
}

static bool remember(cs_service *known, const service *service) {
    clear_service(known);
    return (known->name = strdup(service->name)) && (known->path = strdup(service->path)) &&
           cs_keywords_offer_all(&known->keywords, &service->keywords);
}

static bool update_service(cs_environment *environment, const char *name, cs_service_state *state,
                           cistern_error **stale, cistern_error **error) {
    service service = {.name = name};
    bool is_known = environment->service.name && strcmp(environment->service.name, name) == 0;
    bool ok =
        is_known ? read_again(environment, &service, stale) : find_service(environment, &service, error);
    if (ok)
        *state = service.in_ldap ? CS_SERVICE_IN_LDAP : service.found ? CS_SERVICE_READ : CS_SERVICE_MISSING;
    if (ok && *state == CS_SERVICE_READ)
        ok = remember(&environment->service, &service) || cs_fail_memory(error);
    else
        ok |= is_known;
    cs_keywords_clear(&service.keywords);
    return ok;
}

bool cs_environment_fill(cs_environment *environment, cs_keywords *keywords, cs_service_state *state,
                         cistern_error **stale, cistern_error **error) {
    if (!cs_keywords_offer(keywords, "service", variable(environment, "PGSERVICE")))
        return cs_fail_memory(error);
    const char *name = cs_keywords_get(keywords, "service");
    *state = CS_SERVICE_READ;
    if (name && !update_service(environment, name, state, stale, error))
        return false;
    return *state != CS_SERVICE_READ ||
           ((!name || cs_keywords_offer_all(keywords, &environment->service.keywords)) &&
            offer_variables(environment, keywords)) ||
           cs_fail_memory(error);
}
