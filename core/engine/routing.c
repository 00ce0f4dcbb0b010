#include "engine/routing.h"

#include <string.h>

enum {
    MOST_REPLICAS_TRIED = 2
};

static _Atomic cs_time last_write;

void cs_note_write(cs_time now) {
    for (cs_time seen = last_write; seen < now && !atomic_compare_exchange_weak(&last_write, &seen, now);)
        continue;
}

double cistern_written_at(void) {
    return last_write ? cs_to_seconds(last_write) : CISTERN_NEVER_WROTE;
}

/* Negative if it takes nobody. */
static double load_of(cistern_pool *replica) {
    cs_lock(replica);
    bool takes = replica->started && !cs_pool_is_down(replica->logic) && !cs_pool_is_paused(replica->logic);
    double load = takes ? cs_pool_load(replica->logic) : -1;
    cs_unlock(replica);
    return load;
}

/* Those that are equally busy take turns. */
static cistern_pool *choose_locked(cistern_pool *home, cs_time written_at) {
    cs_routes *routes = home->routes;
    if (!routes || home->closing || cs_pool_is_paused(home->logic))
        return home;
    cistern_pool *best = home;
    double least = 0;
    cs_time now = routes->used_at = cs_now();
    for (size_t i = 0, first = routes->turn++; i < routes->count; i++) {
        const cs_route_entry *entry = routes->entries[(first + i) % routes->count];
        bool may = entry->answers && cs_is_fresh_locked(home, entry, now) && entry->complete_at >= written_at;
        double load = may ? load_of(entry->pool) : -1;
        if (load >= 0 && (best == home || load < least)) {
            best = entry->pool;
            least = load;
        }
    }
    return best;
}

/* Returns the pool that it leaves, whose pin is the caller's to drop. */
static cistern_pool *move_locked(cs_caller *caller, cistern_pool *home, cistern_pool *to) {
    cistern_pool *from = caller->call.pool;
    cistern_pool_pin(to);
    caller->call.pool = to;
    caller->origin = to == home ? 0 : home->routes->origin;
    return from;
}

void cs_route(cs_caller *caller) {
    cistern_pool *home = caller->call.pool;
    caller->written_at = caller->written_at ? caller->written_at : last_write;
    cs_lock(home);
    cistern_pool *replica = choose_locked(home, caller->written_at);
    if (replica != home)
        caller->call.home = move_locked(caller, home, replica);
    cs_unlock(home);
}

/* Recovery cancels what stands in its way, and has no unlogged tables and no serializable transactions. */
static bool needs_primary(const cistern_error *error) {
    const char *code = cistern_error_name(error);
    return strncmp(code, "40", 2) == 0 || strcmp(code, "0A000") == 0 || strcmp(code, "55000") == 0;
}

static bool is_loss(const cistern_error *error) {
    cistern_code code = cistern_error_code(error);
    return code == CISTERN_CONNECTION_LOST || code == CISTERN_UNAVAILABLE || code == CISTERN_CLOSED;
}

bool cs_reroute(cs_caller *caller, cistern_error *error) {
    cistern_pool *home = caller->call.home;
    if (!home || home == caller->call.pool || home->closing)
        return false;
    cs_time now = cs_now();
    bool lost = is_loss(error);
    if (!(lost || needs_primary(error)) || now >= caller->deadline)
        return false;
    cs_lock(home);
    for (size_t i = 0; i < home->routes->count; i++) {
        cs_route_entry *entry = home->routes->entries[i];
        if (entry->pool != caller->call.pool)
            continue;
        entry->resent++;
        entry->answers &= !lost;
        entry->failed_at = lost ? now : entry->failed_at;
    }
    bool tries_another = lost && ++caller->reroutes < MOST_REPLICAS_TRIED;
    cistern_pool *left =
        move_locked(caller, home, tries_another ? choose_locked(home, caller->written_at) : home);
    cs_unlock(home);
    cistern_pool_unpin(left);
    cistern_error_free(error);
    caller->state = CS_CALLER_NEW;
    caller->joined = false;
    caller->waiter.error = NULL;
    caller->waiter.group = NULL;
    cs_source_expire_at(&caller->call.source, CS_NEVER);
    cs_source_post(&caller->call.source);
    return true;
}
