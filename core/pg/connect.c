/* Opening a session.
 *
 * libpq walks a list of hosts itself, but without blocking it never gives up on a silent one. So each host
 * gets an attempt of its own, and the next starts when those before it have failed or have been slow. While
 * one is silent the others are asked again, since a standby among them may be promoted meanwhile.
 */
#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "base/process.h"
#include "pg/blocking.h"
#include "pg/internal.h"

#define HEAD_START CS_SECOND

typedef struct {
    PGconn *conn; /* NULL unless it is under way */
    bool writing;
    bool in_clear; /* the host has said that it has no TLS */
} attempt;

typedef struct {
    cs_target *target;
    const char *wanted_role;        /* in place of the target's own, or NULL */
    attempt attempts[CS_MAX_HOSTS]; /* by host */
    size_t open;
    char failures[1024];
} race;

static void note_failure(race *race, const char *text) {
    size_t used = strlen(race->failures);
    if (!strstr(race->failures, text))
        snprintf(race->failures + used, sizeof race->failures - used, "%s", text);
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

static void start_attempt(race *race, size_t host) {
    const cs_target *target = race->target;
    const char *own[][2] = {{"host", target->hosts[host].host},
                            {"hostaddr", target->hosts[host].hostaddr},
                            {"port", target->hosts[host].port},
                            {"target_session_attrs", race->wanted_role},
                            {"sslmode", race->attempts[host].in_clear ? "disable" : NULL}};
    const char *keywords[CS_MAX_KEYWORDS + CS_COUNT(own) + 1], *values[CS_COUNT(keywords)];
    size_t count = 0;
    for (size_t i = 0; i < target->count; i++, count++) {
        keywords[count] = target->keywords[i];
        values[count] = target->values[i];
        /* An empty value is ignored, so it could not override the whole list. */
        for (size_t j = 0; j < 3; j++)
            values[count] = strcmp(keywords[count], own[j][0]) == 0 ? NULL : values[count];
    }
    for (size_t i = 0; i < CS_COUNT(own); i++, count++) {
        keywords[count] = own[i][0];
        values[count] = own[i][1];
    }
    keywords[count] = values[count] = NULL;

    attempt *attempt = &race->attempts[host];
    cs_fork_block();
    attempt->conn = PQconnectStartParams(keywords, values, 0);
    int number = errno;
    cs_fork_allow();
    attempt->writing = true;
    race->open++;
    PQsetNoticeReceiver(attempt->conn, ignore_notice, NULL);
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
    attempt->in_clear = race->target->tls_optional && !attempt->in_clear &&
                        strstr(message, ": server does not support SSL, but SSL was required\n") &&
                        !strstr(message, "FATAL");
    if (!attempt->in_clear)
        note_failure(race, message);
    give_up(race, attempt);
    if (attempt->in_clear)
        start_attempt(race, (size_t)(attempt - race->attempts));
    return false;
}

static attempt *find_winner(race *race, cs_patience patience) {
    size_t hosts = race->target->host_count, turns = 0;
    cs_time now = cs_now(), next_start = now;
    cs_time head_start = cs_earlier(HEAD_START, (patience.deadline - now) / (cs_time)hosts);
    size_t first = race->target->shuffle ? (size_t)(now / CS_MICROSECOND) : race->target->first_host;
    for (; now < patience.deadline && (race->open > 0 || turns < hosts); now = cs_now()) {
        if (race->open == 0 || (race->open < hosts && now >= next_start)) {
            size_t host = (first + turns++) % hosts;
            if (!race->attempts[host].conn) {
                start_attempt(race, host);
                next_start = race->attempts[host].conn || turns >= hosts ? cs_now() + head_start : now;
            }
            continue;
        }
        struct pollfd fds[CS_MAX_HOSTS + 1];
        for (size_t i = 0; i < hosts; i++) {
            fds[i] = (struct pollfd){.fd = PQsocket(race->attempts[i].conn),
                                     .events = race->attempts[i].writing ? POLLOUT : POLLIN};
        }
        fds[hosts] = (struct pollfd){.fd = patience.stop, .events = POLLIN};
        cs_time until = race->open < hosts ? cs_earlier(next_start, patience.deadline) : patience.deadline;
        struct timespec timeout = cs_to_timespec(until - now);
        if (ppoll(fds, hosts + 1, &timeout, NULL) <= 0)
            continue;
        if (fds[hosts].revents)
            break;
        for (size_t i = 0; i < hosts; i++) {
            if (fds[i].revents && step(race, &race->attempts[i]))
                return &race->attempts[i];
            if (fds[i].revents && !race->attempts[i].conn && turns < hosts)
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
    if (race->target->role == CS_ROLE_READ_WRITE || race->target->role == CS_ROLE_PRIMARY)
        race->target->first_host = (size_t)(winner - race->attempts);
    return winner->conn;
}

cs_session *cs_session_connect(cs_target *target, cs_patience patience, cistern_error **error) {
    race race = {.target = target};
    PGconn *conn = NULL;
    if (target->prefer_standby) {
        cs_time now = cs_now();
        race.wanted_role = "standby";
        conn = run_race(&race, (cs_patience){now + (patience.deadline - now) / 2, patience.stop});
        race.wanted_role = "any";
        race.failures[0] = '\0';
    }
    if (!conn)
        conn = run_race(&race, patience);
    if (!conn) {
        const char *cause = *race.failures ? race.failures : "connect_timeout left no time to connect";
        cs_fail_with(error, cs_libpq_error(cause, CISTERN_UNAVAILABLE, ""));
        return NULL;
    }
    cs_session *session = cs_session_new(conn, target);
    if (!session)
        cs_fail_memory(error);
    return session;
}
