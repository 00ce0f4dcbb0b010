#include "engine/upload.h"

#include <fcntl.h>
#include <semaphore.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/error.h"
#include "engine/dispatch.h"
#include "engine/outbox.h"
#include "pg/blocking.h"
#include "pg/socket.h"

typedef struct cs_upload {
    cs_chore chore;
    cs_statement *statement;
    int fd; /* a copy, since libpq may close its own */
    int64_t moved;
    cs_link ended;
    atomic_bool is_over;
    sem_t left; /* posted as the helper's last touch */
} cs_upload;

static void run(cs_chore *chore) {
    cs_upload *upload = CS_CONTAINER(chore, cs_upload, chore);
    cs_statement *statement = upload->statement;
    cs_session_upload(statement->caller.connection->session, &statement->job, &statement->limits,
                      &upload->ended);
    cs_lock(chore->pool);
    upload->is_over = true;
    cs_wake_call_locked(&statement->caller.call);
    cs_unlock_and_dispatch(chore->pool);
    sem_post(&upload->left);
}

bool cs_upload_start(cs_statement *statement) {
    cs_connection *connection = statement->caller.connection;
    cistern_pool *pool = connection->pool;
    cs_upload *upload = pool->started ? calloc(1, sizeof *upload) : NULL;
    if (!upload || (upload->fd = fcntl(cs_session_fd(connection->session), F_DUPFD_CLOEXEC, 0)) < 0) {
        free(upload);
        return false;
    }
    upload->statement = statement;
    upload->moved = cs_socket_bytes_delivered(upload->fd);
    cs_list_init(&upload->ended);
    sem_init(&upload->left, 0, 0);
    cs_lock(pool);
    connection->upload = upload;
    cs_add_chore_locked(pool, &upload->chore, run);
    cs_unlock_and_dispatch(pool);
    return true;
}

bool cs_upload_is_over(const cs_connection *connection) {
    return connection->upload->is_over;
}

bool cs_upload_has_moved(cs_connection *connection) {
    cs_upload *upload = connection->upload;
    int64_t before = upload->moved;
    upload->moved = cs_socket_bytes_delivered(upload->fd);
    return upload->moved > before;
}

void cs_upload_end(cs_connection *connection, cs_link *ended) {
    cs_upload *upload = connection->upload;
    bool is_cut_off = !upload->is_over;
    if (is_cut_off)
        shutdown(upload->fd, SHUT_RDWR);
    while (sem_wait(&upload->left) != 0)
        continue;
    if (is_cut_off)
        cs_session_break(
            connection->session,
            cistern_error_new(CISTERN_CONNECTION_LOST,
                              "the connection was closed, since a statement was stopped half sent"));
    cs_lock(connection->pool);
    connection->upload = NULL;
    cs_unlock(connection->pool);
    cs_list_append(ended, &upload->ended);
    sem_destroy(&upload->left);
    close(upload->fd);
    free(upload);
}
