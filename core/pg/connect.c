/* Opening a session.
 *
 * libpq walks a list of hosts itself, but without blocking it never gives up on a silent one. So each host
 * gets an attempt of its own, and the next starts when those before it have failed or have been slow. While
 * one is silent the others are asked again, since a standby among them may be promoted meanwhile.
 */
#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "base/error.h"
#include "base/process.h"
#include "pg/blocking.h"
#include "pg/internal.h"

#define HEAD_START CS_SECOND
/* A caller is waiting, and the pool moves to a standby later by itself. */
#define STANDBY_PATIENCE (2500 * CS_MILLISECOND)

typedef struct {
    PGconn *conn; /* NULL unless it is under way */
    bool writing;
    bool in_clear;     /* the host has said that it has no TLS */
    bool has_settings; /* in its start-up packet */
} attempt;

typedef struct {
    cs_target *target;
    cs_login *login;
    const char *wanted_role;        /* in place of the target's own, or NULL */
    uint32_t skipped;               /* hosts, by bit */
    attempt attempts[CS_MAX_HOSTS]; /* by host */
    size_t winner;
    size_t open;
    char failures[1024];
    bool refused; /* some host would not take the login */
} race;

static void note_failure(race *race, const char *text) {
    size_t used = strlen(race->failures);
    if (!strstr(race->failures, text))
        snprintf(race->failures + used, sizeof race->failures - used, "%s", text);
}

static void note_failed_login(race *race, const PGconn *conn) {
    char text[2 * sizeof race->failures];
    snprintf(text, sizeof text, "%s", PQerrorMessage(conn));
    if (race->login)
        race->refused |= cs_login_read_failure(text) || PQconnectionNeedsPassword(conn);
    note_failure(race, text);
}

static void give_up(race *race, attempt *attempt) {
    cs_fork_block();
    PQfinish(attempt->conn);
    cs_fork_allow();
    attempt->conn = NULL;
    race->open--;
}

/* libpq 18 leaves no message when it fails to start for lack of descriptors. */
static void note_failed_start(race *race, const PGconn *conn, int number) {
    const char *message = conn ? PQerrorMessage(conn) : "out of memory\n";
    char text[256], cause[128];
    snprintf(text, sizeof text, "could not start to connect: %s\n", strerror_r(number, cause, sizeof cause));
    note_failure(race, *message ? message : text);
}

static void ignore_notice(void *context, const PGresult *result) {
    (void)context;
    (void)result;
}

/* ---- What libpq is told ---- */

/* The server's settings that libpq has no keyword for, or would no longer find in the environment. */
static bool list_settings(const cs_target *target, cs_keywords *settings) {
    return cs_keywords_offer_all(settings, &target->settings) &&
           cs_environment_lost_settings(&target->environment, settings);
}

static void put_escaped(FILE *out, const char *text, const char *special) {
    for (; *text; text++) {
        if (strchr(special, *text))
            fputc('\\', out);
        fputc(*text, out);
    }
}

/* Ends a stream from open_memstream. Its text is NULL if any of it was lost. */
static bool end_text(FILE *out, char **text) {
    bool ok = out && !ferror(out);
    if ((out && fclose(out) != 0) || !ok) {
        free(*text);
        *text = NULL;
    }
    return *text != NULL;
}

/* In the start-up packet they are the session's defaults, which RESET goes back to. */
static bool add_settings(cs_keywords *keywords, const cs_keywords *settings) {
    const char *given = cs_keywords_get(keywords, "options");
    char *text = NULL;
    size_t size;
    FILE *out = open_memstream(&text, &size);
    if (out)
        fputs(given ? given : "", out);
    for (size_t i = 0; out && i < settings->count; i++) {
        fprintf(out, " -c %s=", settings->items[i].name);
        put_escaped(out, settings->items[i].value, "\\ \t\n\r\f\v");
    }
    bool ok = end_text(out, &text) && cs_keywords_set(keywords, "options", text);
    free(text);
    return ok;
}

static bool list_keywords(race *race, size_t host, cs_keywords *keywords) {
    const cs_target *target = race->target;
    attempt *attempt = &race->attempts[host];
    const char *own[][2] = {{"host", target->hosts[host].host},
                            {"hostaddr", target->hosts[host].hostaddr},
                            {"port", target->hosts[host].port},
                            {"target_session_attrs", race->wanted_role},
                            {"sslmode", attempt->in_clear ? "disable" : NULL}};
    cs_keywords settings = {0};
    bool ok = (!race->login || cs_keywords_offer_all(keywords, &race->login->keywords)) &&
              cs_keywords_offer_all(keywords, &target->keywords) &&
              cs_environment_lost_files(&target->environment, keywords) &&
              (target->refuses_settings || list_settings(target, &settings));
    for (size_t i = 0; ok && i < CS_COUNT(own); i++) {
        if (own[i][1] && (*own[i][1] || cs_keywords_get(keywords, own[i][0])))
            ok = cs_keywords_set(keywords, own[i][0], own[i][1]);
    }
    attempt->has_settings = settings.count > 0;
    ok = ok && (!attempt->has_settings || add_settings(keywords, &settings));
    cs_keywords_clear(&settings);
    if (!cs_libpq_knows("load_balance_hosts"))
        cs_keywords_remove(keywords, "load_balance_hosts");
    /* libpq need not find the file again. But with no name it would turn to PGSERVICE's. */
    if (target->service == CS_SERVICE_READ && !getenv("PGSERVICE"))
        cs_keywords_remove(keywords, "service");
    return ok;
}

/* Only in a string does an empty value count, and keep libpq from taking the environment's. NULL without
 * memory. */
static char *describe_attempt(race *race, size_t host) {
    cs_keywords keywords = {0};
    char *text = NULL;
    size_t size;
    FILE *out = list_keywords(race, host, &keywords) ? open_memstream(&text, &size) : NULL;
    for (size_t i = 0; out && i < keywords.count; i++) {
        fprintf(out, " %s='", keywords.items[i].name);
        put_escaped(out, keywords.items[i].value, "\\'");
        fputc('\'', out);
    }
    end_text(out, &text);
    cs_keywords_clear(&keywords);
    return text;
}

/* ---- The race ---- */

static void start_attempt(race *race, size_t host) {
    attempt *attempt = &race->attempts[host];
    char *conninfo = describe_attempt(race, host);
    cs_fork_block();
    attempt->conn = conninfo ? PQconnectStart(conninfo) : NULL;
    int number = errno;
    cs_fork_allow();
    if (conninfo)
        explicit_bzero(conninfo, strlen(conninfo));
    free(conninfo);
    attempt->writing = true;
    race->open++;
    PQsetNoticeReceiver(attempt->conn, ignore_notice, NULL);
    if (race->login)
        PQsetErrorVerbosity(attempt->conn, PQERRORS_VERBOSE);
    if (PQstatus(attempt->conn) == CONNECTION_BAD) {
        note_failed_start(race, attempt->conn, number);
        give_up(race, attempt);
    }
}

static bool step(race *race, attempt *attempt) {
    cs_fork_block();
    PostgresPollingStatusType status = PQconnectPoll(attempt->conn);
    cs_fork_allow();
    attempt->writing = status == PGRES_POLLING_WRITING;
    if (status != PGRES_POLLING_FAILED)
        return status == PGRES_POLLING_OK;
    /* sslmode=prefer would also go on in clear text after a failed handshake or a refused login. Only the
     * message tells this case from those, so in another language the connect fails. */
    const char *message = PQerrorMessage(attempt->conn);
    bool lacks_tls = race->target->tls_optional && !attempt->in_clear &&
                     strstr(message, ": server does not support SSL, but SSL was required\n") &&
                     !strstr(message, "FATAL");
    bool refuses_settings = attempt->has_settings && strstr(message, "unsupported startup parameter");
    attempt->in_clear = lacks_tls;
    if (refuses_settings)
        race->target->refuses_settings = true;
    else if (!lacks_tls)
        note_failed_login(race, attempt->conn);
    give_up(race, attempt);
    if (lacks_tls || refuses_settings)
        start_attempt(race, (size_t)(attempt - race->attempts));
    return false;
}

/* The whole order is shuffled, or the host after a dead one would get its share too. Returns the count. */
static size_t order_hosts(const race *race, size_t order[CS_MAX_HOSTS]) {
    const cs_target *target = race->target;
    uint32_t draws[CS_MAX_HOSTS];
    bool shuffle = target->shuffle && getrandom(draws, sizeof draws, GRND_NONBLOCK) == sizeof draws;
    size_t count = 0, first = target->first_host;
    for (size_t i = 0; i < target->host_count; i++) {
        size_t host = (first + i) % target->host_count, place = shuffle ? draws[i] % (count + 1) : count;
        if (race->skipped >> host & 1)
            continue;
        order[count] = host;
        order[count++] = order[place];
        order[place] = host;
    }
    return count;
}

static attempt *find_winner(race *race, cs_patience patience) {
    size_t order[CS_MAX_HOSTS], hosts = order_hosts(race, order), turns = 0;
    if (hosts == 0)
        return NULL;
    cs_time now = cs_now(), next_start = now;
    cs_time head_start = cs_earlier(HEAD_START, (patience.deadline - now) / (cs_time)hosts);
    for (; now < patience.deadline && (race->open > 0 || turns < hosts); now = cs_now()) {
        if (race->open == 0 || (race->open < hosts && now >= next_start)) {
            /* One that has expired is better replaced than tried on a silent host to the end. */
            if (turns >= hosts && race->refused && race->login->has_worked)
                break;
            size_t host = order[turns++ % hosts];
            if (!race->attempts[host].conn) {
                start_attempt(race, host);
                next_start = race->attempts[host].conn || turns >= hosts ? cs_now() + head_start : now;
            }
            continue;
        }
        struct pollfd fds[CS_MAX_HOSTS + 1];
        for (size_t i = 0; i < hosts; i++) {
            const attempt *attempt = &race->attempts[order[i]];
            fds[i] =
                (struct pollfd){.fd = PQsocket(attempt->conn), .events = attempt->writing ? POLLOUT : POLLIN};
        }
        fds[hosts] = (struct pollfd){.fd = patience.stop, .events = POLLIN};
        cs_time until = race->open < hosts ? cs_earlier(next_start, patience.deadline) : patience.deadline;
        struct timespec timeout = cs_to_timespec(until - now);
        if (ppoll(fds, hosts + 1, &timeout, NULL) <= 0)
            continue;
        if (fds[hosts].revents)
            break;
        for (size_t i = 0; i < hosts; i++) {
            attempt *attempt = &race->attempts[order[i]];
            if (fds[i].revents && step(race, attempt))
                return attempt;
            if (fds[i].revents && !attempt->conn && turns < hosts)
                next_start = now;
        }
    }
    return NULL;
}

static PGconn *run_race(race *race, cs_patience patience) {
    attempt *winner = find_winner(race, patience);
    for (attempt *other = race->attempts; other < race->attempts + race->target->host_count; other++) {
        if (other == winner || !other->conn)
            continue;
        char text[256];
        snprintf(text, sizeof text, "connection to server at \"%s\", port %s timed out (connect_timeout)\n",
                 PQhost(other->conn), PQport(other->conn));
        note_failure(race, text);
        give_up(race, other);
    }
    if (!winner)
        return NULL;
    race->winner = (size_t)(winner - race->attempts);
    if (race->target->role == CS_ROLE_READ_WRITE || race->target->role == CS_ROLE_PRIMARY)
        race->target->first_host = race->winner;
    return winner->conn;
}

/* ---- Sessions ---- */

static cs_session *conclude(const race *race, PGconn *conn, cistern_error **error) {
    if (!conn) {
        const char *cause = *race->failures ? race->failures : "connect_timeout left no time to connect";
        cistern_error *failure = cs_libpq_error(cause, CISTERN_UNAVAILABLE, "");
        cs_fail_with(error, race->refused ? cs_login_mark_refusal(failure) : failure);
        return NULL;
    }
    PQsetErrorVerbosity(conn, PQERRORS_DEFAULT);
    cs_target *target = race->target;
    bool on_standby = target->prefer_standby &&
                      (strcmp(race->wanted_role, "standby") == 0 || cs_reports(conn, "in_hot_standby", "on"));
    cs_session *session = cs_session_new(conn, target);
    if (!session) {
        cs_fail_memory(error);
        return NULL;
    }
    session->login = cs_login_ref(race->login);
    if (race->login)
        race->login->has_worked = true;
    if (on_standby)
        session->role = CS_ROLE_STANDBY;
    else if (target->prefer_standby)
        session->fallback = 1U << race->winner;
    return session;
}

cs_session *cs_session_connect_only(cs_target *target, cs_login *login, bool standby, uint32_t skipped,
                                    cs_patience patience, cistern_error **error) {
    race race = {
        .target = target, .login = login, .wanted_role = standby ? "standby" : "primary", .skipped = skipped};
    cs_time start = cs_now();
    PGconn *conn = run_race(&race, patience);
    if (conn && standby)
        target->standby_login = cs_now() - start;
    return conclude(&race, conn, error);
}

/* A standby that is known to be slow gets its time, though never more than half of it all. */
static cs_patience patience_for_standby(const cs_target *target, cs_patience patience) {
    cs_time now = cs_now(), usual = 2 * target->standby_login;
    cs_time wait = usual > STANDBY_PATIENCE ? usual : STANDBY_PATIENCE;
    return (cs_patience){now + cs_earlier(wait, (patience.deadline - now) / 2), patience.stop};
}

cs_session *cs_session_connect(cs_target *target, cs_login *login, cs_patience patience,
                               cistern_error **error) {
    /* libpq may have a system file of its own, but without its variables it would look in the wrong ones. */
    if (target->service == CS_SERVICE_MISSING && !cs_environment_is_whole(&target->environment)) {
        cs_fail(error, CISTERN_UNAVAILABLE, "definition of service \"%s\" not found",
                cs_target_get(target, "service"));
        return NULL;
    }
    cs_session *session =
        target->prefer_standby
            ? cs_session_connect_only(target, login, true, 0, patience_for_standby(target, patience), NULL)
            : NULL;
    if (session)
        return session;
    race race = {.target = target, .login = login, .wanted_role = target->prefer_standby ? "any" : NULL};
    return conclude(&race, run_race(&race, patience), error);
}

/* A pooler may also drop the start-up packet's settings without a word, and PGTZ outranks the URL's there. */
static bool lacks_settings(cs_session *session, cs_patience patience) {
    return session->target->refuses_settings || cs_environment_outranks(&session->target->settings) ||
           !cs_session_is_direct(session, patience);
}

/* NULL without memory. */
static char *set_before(cs_session *session, const cs_keywords *settings, const char *init_sql) {
    char *text = NULL;
    size_t size;
    FILE *out = open_memstream(&text, &size);
    bool ok = out != NULL;
    for (size_t i = 0; ok && i < settings->count; i++) {
        const char *value = settings->items[i].value;
        char *literal = PQescapeLiteral(session->conn, value, strlen(value));
        if ((ok = literal != NULL))
            fprintf(out, "select pg_catalog.set_config('%s', %s, false);", settings->items[i].name, literal);
        PQfreemem(literal);
    }
    if (ok)
        fputs(init_sql ? init_sql : "", out);
    if (end_text(out, &text) && ok)
        return text;
    free(text);
    return NULL;
}

bool cs_session_start(cs_session *session, const char *init_sql, cs_patience patience,
                      cistern_error **error) {
    cs_keywords settings = {0};
    char *sql = NULL;
    bool ok = list_settings(session->target, &settings);
    if (ok && settings.count > 0 && lacks_settings(session, patience))
        ok = (init_sql = sql = set_before(session, &settings, init_sql)) != NULL;
    cs_keywords_clear(&settings);
    ok = ok ? cs_session_initialise(session, init_sql, patience, error) : cs_fail_memory(error);
    free(sql);
    return ok;
}
