/* Reading a running pool. */
#include "base/sized.h"
#include "base/text.h"
#include "engine/holder.h"
#include "engine/lease.h"
#include "pg/url.h"

cistern_options *cistern_pool_configured(cistern_pool *pool) {
    cs_lock(pool);
    cistern_options *options = cs_pool_configured(pool->logic);
    cs_unlock(pool);
    return options;
}

void cistern_pool_connects_with(cistern_pool *pool, const char *keyword, char *out, size_t size) {
    cs_lock(pool);
    const char *value = cs_keyword_is_secret(keyword) ? "" : cs_target_get(pool->targets.current, keyword);
    if (strcmp(keyword, "tls_optional") == 0)
        value = pool->targets.current->tls_optional ? "true" : "false";
    cs_text_copy(out, size, value);
    cs_unlock(pool);
}

static bool is_leaked_locked(const cs_connection *connection) {
    return connection->lease && connection->lease->reported && connection->caller_count == 0;
}

void cistern_pool_stats(cistern_pool *pool, cistern_stats *stats) {
    cistern_stats whole = {.size = sizeof whole};
    cistern_pool_start(pool, NULL);
    cs_lock(pool);
    cs_pool_stats(pool->logic, &whole, cs_now());
    whole.left_behind = (int64_t)pool->orphan_count;
    CS_EACH(link, cs_pool_slots(pool->logic, CS_SLOT_BUSY))
        whole.leaked += is_leaked_locked(cs_connection_at(link));
    cs_unlock(pool);
    cs_sized_copy(stats, stats->size, &whole, sizeof whole);
}

size_t cistern_pool_clients(cistern_pool *pool, cistern_client_info *out, size_t capacity) {
    cs_lock(pool);
    size_t count = cs_pool_clients(pool->logic, out, capacity);
    cs_unlock(pool);
    return count;
}

size_t cistern_pool_statements(cistern_pool *pool, cistern_statement_info *out, size_t capacity) {
    cs_lock(pool);
    size_t count = cs_statements_list(pool->statements, out, capacity);
    cs_unlock(pool);
    return count;
}

static cistern_connection_info describe_locked(const cs_connection *connection, cs_time now) {
    static const char *const states[] = {
        [CS_SLOT_CONNECTING] = "connecting", [CS_SLOT_IDLE] = "idle",         [CS_SLOT_BUSY] = "busy",
        [CS_SLOT_CHECKING] = "checking",     [CS_SLOT_CLEANING] = "cleaning", [CS_SLOT_CLOSING] = "closing",
    };
    const cs_slot *slot = &connection->slot;
    cs_holder holder = cs_holder_locked(connection, now);
    cistern_connection_info info = {
        .id = slot->id,
        .state = states[slot->state],
        .backend_pid = connection->backend.pid,
        .uses = slot->uses,
        .age = cs_to_seconds(now - slot->born),
        .held_for = slot->state == CS_SLOT_BUSY ? cs_to_seconds(now - slot->since) : 0,
        .idle_for = cs_to_seconds(holder.idle_for),
        .running = holder.running,
        .sharers = connection->caller_count > 1 ? (int64_t)connection->caller_count - 1 : 0,
        .leaked = is_leaked_locked(connection),
    };
    cs_text_copy(info.holder, sizeof info.holder, holder.name);
    cs_text_copy(info.client, sizeof info.client, holder.client);
    cs_text_copy(info.where, sizeof info.where, holder.where);
    cs_text_copy_sql(info.statement, sizeof info.statement, holder.statement);
    return info;
}

size_t cistern_pool_connections(cistern_pool *pool, cistern_connection_info *out, size_t capacity) {
    size_t count = 0;
    cistern_pool_start(pool, NULL);
    cs_lock(pool);
    cs_time now = cs_now();
    for (cs_slot_state state = 0; state < CS_SLOT_STATES; state++) {
        CS_EACH(link, cs_pool_slots(pool->logic, state)) {
            cistern_connection_info info = describe_locked(cs_connection_at(link), now);
            cs_sized_store(out, capacity, count++, &info, sizeof info);
        }
    }
    cs_unlock(pool);
    return count;
}
