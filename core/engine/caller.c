#include "engine/caller.h"

#include <string.h>

#include "base/text.h"
#include "engine/events.h"

enum {
    KNOWN_SHAPES = 64
};

static size_t client_size(const cistern_view *view) {
    return view->client ? strlen(view->client) + 1 : 0;
}

static size_t key_length(const cistern_view *view) {
    return view->key && !view->key_length ? strlen(view->key) : view->key_length;
}

/* One that is too long is refused unread. */
static size_t key_size(const cistern_view *view) {
    size_t length = view->key ? key_length(view) : 0;
    return length <= CISTERN_MAX_KEY ? length : 0;
}

size_t cs_caller_measure(const cistern_view *view) {
    return client_size(view) + key_size(view);
}

void cs_caller_init(cs_caller *caller, const cistern_view *view, char *memory) {
    caller->deadline = view->deadline > 0 ? cs_from_seconds(view->deadline) : CS_NEVER;
    /* The shortest wait must not round to 0, which is the pool's. */
    caller->waiter.timeout =
        view->acquire_timeout > 0 ? cs_after(1, cs_from_seconds(view->acquire_timeout)) : 0;
    caller->waiter.query_timeout = cs_from_seconds(view->query_timeout);
    caller->past_max = view->internal && view->past_max;
    caller->written_at = view->written_at < 0 ? 1 : cs_from_seconds(view->written_at);
    caller->waiter.internal = view->internal;
    caller->waiter.work = caller->work;
    if (view->key) {
        caller->waiter.key = memcpy(memory, view->key, key_size(view));
        caller->waiter.key_length = key_length(view);
    }
    if (view->client)
        caller->waiter.client = memcpy(memory + key_size(view), view->client, client_size(view));
}

const cs_shape *cs_shape_of(const char *sql, uint64_t hash) {
    static _Thread_local struct {
        uint64_t hash;
        cs_shape shape;
    } known[KNOWN_SHAPES];
    size_t index = hash % KNOWN_SHAPES;
    if (known[index].hash != hash) {
        known[index].hash = hash;
        cs_sql_shape(sql, &known[index].shape);
    }
    return &known[index].shape;
}

void cs_caller_name_statement(cs_caller *caller, const cs_shape *shape) {
    memcpy(caller->work, shape->name, sizeof caller->work);
    caller->waiter.has_strings = shape->strings > 1;
    caller->waiter.tables = shape->tables ? shape->tables : CS_NO_TABLES;
}

/* A place goes by its file's name alone, which a rule can give wherever the program is installed. */
void cs_caller_name_lease(cs_caller *caller, const cistern_view *view) {
    if (view->statement && !cs_sql_only_begins(view->statement)) {
        cs_pg_job job;
        cs_pg_job_init_text(&job, CISTERN_QUERY, view->statement);
        cs_caller_name_statement(caller, cs_shape_of(job.sql, job.hash));
        return;
    }
    const char *where = view->where ? view->where : "", *slash = strrchr(where, '/');
    cs_text_copy(caller->work, sizeof caller->work, slash ? slash + 1 : where);
    caller->waiter.variant = view->variant + cs_text_hash(where, strlen(where));
}

void cs_hold_locked(cs_caller *caller, cs_connection *connection) {
    caller->state = CS_CALLER_SERVED;
    caller->connection = connection;
    caller->joined = connection->caller_count > 0;
    cs_list_push_back(&connection->callers, &caller->call.link);
    connection->caller_count++;
}

void cs_unhold_locked(cs_caller *caller) {
    cs_list_remove(&caller->call.link);
    caller->connection->caller_count--;
    caller->connection = NULL;
}

void cs_take_answer_locked(cs_caller *caller) {
    const cs_waiter *waiter = &caller->waiter;
    if (!waiter->slot) {
        caller->state = CS_CALLER_REFUSED;
        return;
    }
    cs_hold_locked(caller, cs_connection_of(waiter->slot));
    if (!waiter->internal)
        CS_EMIT(caller->call.pool, CISTERN_EVENT_ACQUIRE, CS_NUMBER("id", waiter->slot->id),
                CS_TEXT("client", waiter->client),
                CS_NUMBER("wait", cs_to_seconds(cs_now() - waiter->arrived)));
}

void cistern_call_time_out(cistern_call *call) {
    cs_caller *caller = cs_caller_of(call);
    if (!caller || cistern_call_done(call))
        return;
    cs_lock(call->pool);
    caller->deadline = caller->waiter.deadline = cs_now();
    cs_unlock(call->pool);
    cs_source_expire_at(&call->source, caller->deadline);
}

bool cistern_call_has_written(const cistern_call *call) {
    const cs_statement *statement = cs_statement_of(call);
    return statement && statement->has_written;
}

cistern_delays cistern_call_delays(const cistern_call *call) {
    const cs_statement *statement = cs_statement_of(call);
    return statement ? (cistern_delays){cs_to_seconds(statement->waited), statement->retries}
                     : (cistern_delays){0};
}
