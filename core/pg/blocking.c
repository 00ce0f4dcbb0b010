#include "pg/blocking.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/error.h"
#include "base/process.h"
#include "pg/internal.h"

bool cs_sleep(int stop, cs_time duration) {
    struct timespec timeout = cs_to_timespec(duration);
    return ppoll(&(struct pollfd){.fd = stop, .events = POLLIN}, 1, &timeout, NULL) <= 0;
}

static bool wait_for(int fd, bool writing, cs_patience patience) {
    struct pollfd fds[] = {{.fd = fd, .events = writing ? POLLIN | POLLOUT : POLLIN},
                           {.fd = patience.stop, .events = POLLIN}};
    for (cs_time left; (left = patience.deadline - cs_now()) > 0;) {
        struct timespec timeout = cs_to_timespec(left);
        if (ppoll(fds, CS_COUNT(fds), &timeout, NULL) > 0)
            return !fds[1].revents;
    }
    return false;
}

static cs_wait advance(cs_session *session, bool readable) {
    cs_link finished;
    cs_list_init(&finished);
    cs_fork_block();
    cs_wait wait = cs_session_advance(session, readable, &finished);
    cs_fork_allow();
    return wait;
}

bool cs_session_await(cs_session *session, cs_patience patience) {
    for (cs_wait wait = advance(session, false); wait != CS_WAIT_NOTHING; wait = advance(session, true)) {
        if (!wait_for(cs_session_fd(session), wait == CS_WAIT_OUTPUT, patience))
            return false;
    }
    return !session->failure;
}

bool cs_session_drain(cs_session *session, cs_patience patience) {
    cs_session_abandon(session, NULL);
    advance(session, true);
    return cs_session_await(session, patience);
}

void cs_session_run(cs_session *session, cs_pg_job *job, const cs_session_limits *limits,
                    cs_patience patience) {
    cs_fork_block();
    bool submitted = cs_session_submit(session, job, limits, cs_now());
    cs_fork_allow();
    if (submitted && !cs_session_await(session, patience)) {
        cs_session_break(session,
                         cistern_error_new(CISTERN_CONNECTION_LOST, "the server did not answer in time"));
        advance(session, false);
    }
}

void cs_session_upload(cs_session *session, cs_pg_job *job, const cs_session_limits *limits, cs_link *ended) {
    cs_patience endless = {CS_NEVER, -1};
    while (PQflush(session->conn) == 1 && wait_for(cs_session_fd(session), true, endless))
        continue;
    PQsetnonblocking(session->conn, 0);
    if (!cs_session_submit(session, job, limits, cs_now()))
        cs_list_push_back(ended, &job->link);
    /* One that goes solo is sent only once its set-up has been answered. */
    for (bool readable = false; job->solo && cs_list_empty(ended); readable = true) {
        if (cs_session_advance(session, readable, ended) != CS_WAIT_NOTHING && job->solo &&
            cs_list_empty(ended))
            wait_for(cs_session_fd(session), false, endless);
    }
    PQsetnonblocking(session->conn, 1);
}

cistern_result *cs_session_ask(cs_session *session, const char *sql, cs_patience patience,
                               cistern_error **error) {
    cs_pg_job job;
    cs_pg_job_init_text(&job, CISTERN_SCRIPT, sql);
    job.raw = true;
    cs_session_limits limits = session->limits;
    limits.result_bytes = INT64_MAX;
    cs_session_run(session, &job, &limits, patience);
    if (!job.error)
        return job.result;
    cistern_result_free(job.result);
    cs_fail_with(error, job.error);
    return NULL;
}

bool cs_session_execute(cs_session *session, const char *sql, cs_patience patience, cistern_error **error) {
    cistern_result *result = cs_session_ask(session, sql, patience, error);
    bool ok = result != NULL;
    cistern_result_free(result);
    return ok;
}

bool cs_session_ping(cs_session *session, cs_patience patience) {
    cistern_error *error = NULL;
    if (cs_session_execute(session, "-- ping", patience, &error))
        return true;
    cs_session_break(session, error);
    session->cut_short = false; /* nothing is left to cancel */
    return false;
}

bool cs_session_reset(cs_session *session, bool discard, cs_patience patience) {
    bool open = cs_session_in_transaction(session);
    if (open && !session->pooler.per_transaction && !cs_session_execute(session, "rollback", patience, NULL))
        return false;
    cs_fork_block();
    if (session->pooler.per_transaction && open)
        cs_pooler_end_loan(session, NULL, true);
    else if (!session->pooler.per_transaction && (discard || cs_session_is_dirty(session)))
        cs_cleaning_start(session, false, discard);
    cs_fork_allow();
    return cs_session_await(session, patience);
}

void cs_session_warm(cs_session *session, const char *sql, const cs_session_limits *limits,
                     cs_patience patience) {
    if (session->pooler.per_transaction)
        return;
    cs_pg_job job;
    cs_pg_job_init_text(&job, CISTERN_QUERY, sql);
    job.repeated = true;
    job.rows = 0;
    cs_session_run(session, &job, limits, patience);
    cs_pg_job_reset(&job);
}

/* The server keeps its end open until the backend's process has gone, and so has left max_connections. */
bool cs_session_close(cs_session *session, cs_patience patience) {
    bool gone = !cs_session_is_running(session);
    int fd = fcntl(cs_session_fd(session), F_DUPFD_CLOEXEC, 0);
    cs_fork_block();
    cs_session_free(session);
    cs_fork_allow();
    if (fd < 0)
        return gone;
    /* A backend that is sent no farewell, because libpq could not flush it, ends when it reads this. */
    shutdown(fd, SHUT_WR);
    bool closed = false;
    while (!closed && wait_for(fd, false, patience)) {
        char unwanted[16384];
        ssize_t count = recv(fd, unwanted, sizeof unwanted, MSG_DONTWAIT);
        closed = count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR);
    }
    close(fd);
    /* A proxy may close its end while the backend behind it still runs. */
    return closed && gone;
}
