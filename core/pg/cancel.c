/* Cancel requests. From version 17 libpq can send one with the session's own encryption; before that it sends
 * the session's key in clear text. The library that is loaded decides, not the one that was built against. */
#include <dlfcn.h>
#include <poll.h>
#include <stdlib.h>

#include "base/process.h"
#include "pg/blocking.h"
#include "pg/internal.h"

/* Nobody waits this long for a cancel. It only frees the thread. */
#define LONGEST_SILENCE_MS 60000

struct cs_cancel {
    PGcancel *plain;
    void *secure; /* a PGcancelConn */
};

static struct {
    void *(*create)(PGconn *conn);
    int (*start)(void *cancel);
    PostgresPollingStatusType (*poll)(void *cancel);
    ConnStatusType (*status)(const void *cancel);
    int (*socket)(const void *cancel);
    void (*finish)(void *cancel);
} newer;

__attribute__((constructor)) static void find_functions(void) {
    *(void **)&newer.create = dlsym(RTLD_DEFAULT, "PQcancelCreate");
    *(void **)&newer.start = dlsym(RTLD_DEFAULT, "PQcancelStart");
    *(void **)&newer.poll = dlsym(RTLD_DEFAULT, "PQcancelPoll");
    *(void **)&newer.status = dlsym(RTLD_DEFAULT, "PQcancelStatus");
    *(void **)&newer.socket = dlsym(RTLD_DEFAULT, "PQcancelSocket");
    *(void **)&newer.finish = dlsym(RTLD_DEFAULT, "PQcancelFinish");
}

/* A session in clear text has shown its key already, and the older way saves it a round trip. */
cs_cancel *cs_cancel_new(cs_session *session) {
    cs_cancel *cancel = calloc(1, sizeof *cancel);
    if (!cancel)
        return NULL;
    cs_fork_block();
    if (newer.create && (session->ssl || PQgssEncInUse(session->conn)))
        cancel->secure = newer.create(session->conn);
    else
        cancel->plain = PQgetCancel(session->conn);
    cs_fork_allow();
    if (cancel->secure || cancel->plain)
        return cancel;
    free(cancel);
    return NULL;
}

static bool send_securely(void *cancel) {
    cs_fork_block();
    PostgresPollingStatusType next = newer.start(cancel) ? PGRES_POLLING_WRITING : PGRES_POLLING_FAILED;
    cs_fork_allow();
    bool sent = false;
    while (next == PGRES_POLLING_READING || next == PGRES_POLLING_WRITING) {
        struct pollfd fd = {.fd = newer.socket(cancel),
                            .events = next == PGRES_POLLING_READING ? POLLIN : POLLOUT};
        if (poll(&fd, 1, LONGEST_SILENCE_MS) == 0)
            return false;
        sent = newer.status(cancel) == CONNECTION_AWAITING_RESPONSE;
        cs_fork_block();
        next = newer.poll(cancel);
        cs_fork_allow();
    }
    /* Any end of the connection is the answer, as it is to PQcancel. A pooler may not end TLS in good order.
     */
    return sent;
}

bool cs_cancel_send(cs_cancel *cancel) {
    char message[256];
    return cancel->secure ? send_securely(cancel->secure) : PQcancel(cancel->plain, message, sizeof message);
}

void cs_cancel_free(cs_cancel *cancel) {
    if (cancel->secure) {
        cs_fork_block();
        newer.finish(cancel->secure);
        cs_fork_allow();
    }
    PQfreeCancel(cancel->plain);
    free(cancel);
}
