#include "engine/inspect.h"

#include "base/sized.h"
#include "base/text.h"
#include "engine/lease.h"
#include "engine/witness.h"
#include "pg/url.h"

cistern_options *cistern_pool_configured(cistern_pool *pool) {
    cs_lock(pool);
    cistern_options *options = cs_pool_configured(pool->logic);
    cs_unlock(pool);
    return options;
}

cistern_options *cistern_pool_overriding(cistern_pool *pool) {
    cs_lock(pool);
    cistern_options *options = cs_pool_overriding(pool->logic);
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

void cs_stats_locked(cistern_pool *pool, cistern_stats *stats, cs_time now) {
    cs_pool_stats(pool->logic, stats, now);
    stats->left_behind = (int64_t)pool->orphan_count;
    CS_EACH(link, cs_pool_slots(pool->logic, CS_SLOT_BUSY))
        stats->leaked += cs_is_leaked_locked(cs_connection_at(link));
}

void cistern_pool_stats(cistern_pool *pool, cistern_stats *stats) {
    cistern_stats whole = {.size = sizeof whole};
    cistern_pool_start(pool, NULL);
    cs_lock(pool);
    cs_stats_locked(pool, &whole, cs_now());
    cs_unlock(pool);
    cs_sized_copy(stats, stats->size, &whole, sizeof whole);
}

size_t cistern_pool_clients(cistern_pool *pool, cistern_client_info *out, size_t capacity) {
    cs_lock(pool);
    size_t count = cs_pool_clients(pool->logic, out, capacity);
    cs_unlock(pool);
    return count;
}

size_t cistern_pool_kinds(cistern_pool *pool, cistern_kind_info *out, size_t capacity) {
    cs_lock(pool);
    size_t count = cs_pool_kinds(pool->logic, out, capacity, cs_now());
    cs_unlock(pool);
    return count;
}

size_t cistern_pool_keys(cistern_pool *pool, cistern_key_info *out, size_t capacity) {
    cs_lock(pool);
    size_t count = cs_pool_keys(pool->logic, out, capacity, cs_now());
    if (pool->witness)
        pool->witness->hooks->keys_locked(pool->witness);
    cs_unlock(pool);
    return count;
}

size_t cistern_pool_statements(cistern_pool *pool, cistern_statement_info *out, size_t capacity) {
    cs_lock(pool);
    size_t count = cs_statements_list(pool->statements, out, capacity);
    cs_unlock(pool);
    return count;
}
