#include "engine/sending.h"

#include "base/error.h"
#include "engine/completion.h"
#include "engine/dispatch.h"
#include "engine/sharing.h"
#include "engine/upload.h"

enum {
    BURST = 3 /* fewer syncs than this do not repay the two system calls of a cork */
};

/* Sends and reads what it can, and completes the statements that have ended, and any in `refused`. */
static void drive(cs_connection *connection, bool readable, cs_link *refused) {
    cs_session *session = connection->session;
    cs_link ended;
    cs_list_init(&ended);
    for (bool again = readable;; readable = false) {
        cs_wait wait = cs_session_advance(session, readable, &ended);
        int failure = wait == CS_WAIT_NOTHING || !cs_session_is_running(session)
                          ? 0
                          : cs_source_watch(&connection->source, cs_session_fd(session), &connection->polled,
                                            wait == CS_WAIT_OUTPUT, again || wait != CS_WAIT_REPLY);
        if (!failure)
            break;
        cistern_error *error;
        cs_fail_system(&error, "watch the connection", failure);
        cs_session_break(session, error);
    }
    if (refused)
        cs_list_append(&ended, refused);
    if (!cs_list_empty(&ended))
        cs_complete_jobs(connection, &ended);
}

static void note_sent(cs_statement *statement, int group_size, cs_time now) {
    cs_connection *connection = statement->caller.connection;
    statement->sent = connection->used = true;
    statement->boarded = false;
    statement->sent_at = now;
    if (statement->caller.joined)
        statement->waited = now - statement->asked_at;
    statement->group_size = group_size;
    if (connection->sent++ == 0 || statement->patient)
        connection->stirred_at = statement->patient ? now : 0;
    cs_source_expire_at(&statement->caller.call.source,
                        cs_earlier(cs_statement_due(statement),
                                   group_size > 1 ? now + cs_group_patience(connection) : CS_NEVER));
}

/* ---- Those that have boarded ---- */

static cs_statement *statement_at(cs_link *link) {
    return (cs_statement *)cs_call_at(link);
}

/* They are the last of the connection's callers. NULL if there are none. */
static cs_link *first_boarded(cs_connection *connection) {
    cs_link *first = NULL;
    for (cs_link *link = connection->callers.prev;
         link != &connection->callers && statement_at(link)->boarded; link = link->prev)
        first = link;
    return first;
}

/* A stalled group is cancelled, which frees its locks, only once nobody is behind it. Others can be with
 * `pipeline`, so there a group has one statement's locks. */
static bool goes_with(const cs_statement *first, const cs_statement *other, bool is_queue) {
    return cs_overrides_equal(first->job.overrides, other->job.overrides) &&
           (!is_queue || first->shape == other->shape);
}

/* Links the jobs of those that can go with `first`, and counts them. `as_of` is when the session was asked
 * before.
 */
static int link_group(cs_connection *connection, cs_statement *first, bool is_queue, cs_time as_of) {
    int size = 1;
    cs_statement *last = first;
    cs_link *link = first->caller.call.link.next, *end = &connection->callers;
    if (link == end || !cs_may_group(connection, first, as_of))
        return size;
    for (; link != end && size < CS_LARGEST_GROUP; link = link->next, size++) {
        cs_statement *next = statement_at(link);
        if (!goes_with(first, next, is_queue) || !cs_may_group(connection, next, as_of))
            break;
        last->job.companion = &next->job;
        last = next;
    }
    return size;
}

/* One that the session refuses is put in `refused`. */
static void submit_boarded(cs_connection *connection, const cs_session_limits *limits, bool is_queue,
                           cs_link *refused) {
    cs_time now = cs_now(), opened_at = connection->group.opened_at;
    /* What was believed as they boarded must not run out half way through them. */
    cs_time as_of = now - opened_at < CS_TRUST / 10 ? opened_at : now;
    cs_link *end = &connection->callers;
    for (cs_link *link = first_boarded(connection); link != end; link = link->next)
        statement_at(link)->limits = *limits;
    for (cs_link *link = first_boarded(connection); link != end;) {
        cs_statement *first = statement_at(link);
        int size = link_group(connection, first, is_queue, as_of);
        if (connection->caller_count - connection->sent - (size_t)size + 1 >= BURST)
            cs_session_cork(connection->session, true);
        if (size > 1) {
            cs_session_submit_group(connection->session, &first->job, as_of);
        } else if (!cs_session_submit(connection->session, &first->job, &first->limits, as_of)) {
            first->boarded = false;
            cs_list_push_back(refused, &first->job.link);
            link = link->next;
            continue;
        }
        for (int i = 0; i < size; i++, link = link->next)
            note_sent(statement_at(link), size, now);
    }
    cs_session_cork(connection->session, false);
}

/* False if no caller is left on the connection, which may then be another thread's. */
static bool drop_unfit(cs_connection *connection) {
    cs_time now = cs_now();
    bool is_lost = cs_session_failure(connection->session);
    size_t left = connection->caller_count;
    for (cs_link *link = first_boarded(connection), *next; left > 0 && link != &connection->callers;
         link = next) {
        cs_statement *statement = statement_at(link);
        next = link->next;
        if (now >= statement->caller.deadline) {
            left--;
            cs_statement_stop_late(statement);
        } else if (is_lost) {
            left -= cs_statement_ask_again(statement);
        }
    }
    return left > 0;
}

/* Those on a connection that has been revoked are about to be told so. */
static void depart(cs_connection *connection, bool readable) {
    cistern_pool *pool = connection->pool;
    cs_lock(pool);
    bool is_revoked = connection->revoked.reason, is_queue = pool->settings->pipeline > 1;
    cs_session_limits limits = cs_session_limits_locked(pool);
    cs_unlock(pool);
    connection->group.is_open = false;
    if (!is_revoked && !drop_unfit(connection))
        return;
    cs_link refused;
    cs_list_init(&refused);
    if (!is_revoked && first_boarded(connection))
        submit_boarded(connection, &limits, is_queue, &refused);
    drive(connection, readable, &refused);
}

static void on_socket(cs_source *source, unsigned causes) {
    cs_connection *connection = CS_CONTAINER(source, cs_connection, source);
    bool readable = causes & CS_SOURCE_SOCKET;
    if (connection->stirred_at && readable)
        connection->stirred_at = cs_now();
    if (first_boarded(connection))
        depart(connection, readable);
    else if (readable)
        drive(connection, true, NULL);
}

void cs_schedule_departure(cs_connection *connection, bool may_wait) {
    bool is_full = connection->group.is_open && !cs_group_has_room(connection);
    if (may_wait && !is_full)
        cs_source_postpone(&connection->source);
    else
        cs_source_post(&connection->source);
}

/* ---- The first on a connection ---- */

static bool open_to_sharers(cs_connection *connection, cs_time now) {
    cs_list_push_back(cs_loop_shareable(connection->source.loop), &connection->shareable);
    cs_lock(connection->pool);
    bool gathered = cs_gather_sharers_locked(connection, now);
    cs_unlock_and_dispatch(connection->pool);
    return gathered;
}

void cs_statement_send(cs_statement *statement, bool may_wait, cs_time now) {
    cs_caller *caller = &statement->caller;
    cs_connection *connection = caller->connection;
    statement->sent_at = now;
    if (now >= caller->deadline) {
        cs_statement_stop_late(statement);
        return;
    }
    if (!connection->source.loop)
        cs_source_add(caller->call.source.loop, &connection->source, on_socket);
    bool shares = caller->waiter.share_key;
    if (shares && (may_wait || statement->has_followers) && cs_may_group(connection, statement, now)) {
        cs_open_group(connection, statement, now);
        open_to_sharers(connection, now);
        cs_schedule_departure(connection, may_wait);
        return;
    }
    connection->used = true;
    if (statement->is_bulky && cs_upload_start(statement)) {
        note_sent(statement, 1, now);
        return;
    }
    if (!cs_session_submit(connection->session, &statement->job, &statement->limits, now)) {
        cs_statement_stop(statement, NULL);
        return;
    }
    note_sent(statement, 1, now);
    if (shares && statement->queues && open_to_sharers(connection, now))
        cs_source_post(&connection->source);
    drive(connection, false, NULL);
}

void cs_statement_follow_upload(cs_statement *statement) {
    cs_connection *connection = statement->caller.connection;
    cs_link ended;
    cs_list_init(&ended);
    cs_upload_end(connection, &ended);
    connection->stirred_at = statement->patient ? cs_now() : 0;
    /* Its deadline may have passed in the same turn. */
    cs_source_expire_at(&statement->caller.call.source, cs_statement_due(statement));
    drive(connection, true, &ended);
}
