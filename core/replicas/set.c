#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/sized.h"
#include "base/text.h"
#include "engine/dispatch.h"
#include "engine/lifecycle.h"
#include "engine/signal.h"
#include "options/options.h"
#include "pg/url.h"
#include "replicas/replicas.h"

#define GRACE (5 * CS_SECOND) /* for the callers of one that has been removed */

/* ---- What the options ask for ---- */

typedef struct {
    char name[CISTERN_NAME_SIZE];
    cistern_options *options;
    bool has_password;
} wanted_replica;

typedef struct {
    size_t count;
    wanted_replica list[CISTERN_MAX_REPLICAS];
} plan;

static void clear_plan(plan *plan) {
    for (size_t i = 0; i < plan->count; i++)
        cistern_options_free(plan->list[i].options);
}

/* A name that is too long ends in a hash of the whole. */
static void join_name(char name[CISTERN_NAME_SIZE], const char *first, char separator, const char *second) {
    char whole[1024];
    (void)snprintf(whole, sizeof whole, "%s%c%s", first, separator, second);
    bool fits = strlen(whole) < CISTERN_NAME_SIZE;
    cs_text_copy(name, CISTERN_NAME_SIZE - (fits ? 0 : 9), whole);
    if (!fits)
        (void)snprintf(name + strlen(name), 10, "#%08x", (unsigned)cs_text_hash(whole, strlen(whole)));
}

static bool read_url(wanted_replica *wanted, const char *url, const cs_target *primary,
                     cistern_error **error) {
    cs_keywords own = {0}, settings = {0};
    bool ok = cs_url_read(url, &own, &settings, error);
    const char *host = cs_keywords_get(&own, "host"), *address = cs_keywords_get(&own, "hostaddr");
    ok = ok && ((host && *host) || (address && *address) ||
                cs_fail(error, CISTERN_INVALID, "its URL names no host"));
    cs_target *target =
        ok ? cs_target_new(&(cs_target_parts){.url = url, .primary = primary}, NULL, error) : NULL;
    if (target) {
        const char *port = cs_target_get(target, "port");
        join_name(wanted->name, address && *address ? address : host, ':', *port ? port : "5432");
        wanted->has_password = cs_keywords_get(&own, "password") != NULL;
    }
    cs_target_unref(target);
    cs_keywords_clear(&own);
    cs_keywords_clear(&settings);
    return target != NULL;
}

bool cs_replica_set_sizes(cistern_options *options, const cistern_options *from, const char *name,
                          size_t index, cistern_error **error) {
    const cs_replica_sizes *sizes = cs_options_replica_sizes(from);
    const char *min = cs_replica_sizes_of(sizes, name, index + 1, "min");
    const char *max = cs_replica_sizes_of(sizes, name, index + 1, "max");
    if ((min && !cistern_options_set(options, "min", min, error)) ||
        (max && !cistern_options_set(options, "max", max, error)))
        return false;
    const cs_settings *values = cs_options_values(options);
    if (!min == !max || !cs_options_has(options, "max") || values->min <= values->max)
        return true;
    return cistern_options_set(options, min ? "max" : "min", min ? min : max, error);
}

static bool plan_one(plan *plan, const char *url, const cistern_options *configured, const cs_target *primary,
                     cistern_error **error) {
    wanted_replica *wanted = &plan->list[plan->count++];
    *wanted = (wanted_replica){.options = cs_options_for_replica(configured)};
    if (!wanted->options)
        return cs_fail_memory(error);
    if (!read_url(wanted, url, primary, error))
        return false;
    for (const wanted_replica *earlier = plan->list; earlier < wanted; earlier++)
        if (strcmp(earlier->name, wanted->name) == 0)
            return cs_fail(error, CISTERN_INVALID, "%s is listed twice", wanted->name);
    char name[CISTERN_NAME_SIZE];
    join_name(name, cs_options_values(configured)->name, '/', wanted->name);
    if (!cistern_options_set(wanted->options, "name", name, error) ||
        !cistern_options_set(wanted->options, "url", url, error) ||
        !cs_replica_set_sizes(wanted->options, configured, wanted->name, plan->count - 1, error))
        return false;
    cistern_options *whole = cs_options_complete(wanted->options, error);
    cistern_options_free(whole);
    return whole != NULL;
}

static bool names_replica(const char *which, const char *name, size_t index) {
    char *end;
    return strcmp(which, name) == 0 || (strtoul(which, &end, 10) == index + 1 && !*end);
}

static bool check_sizes(const cistern_options *options, const plan *plan, cistern_error **error) {
    const cs_replica_sizes *sizes = cs_options_replica_sizes(options);
    for (const cs_replica_size *size = sizes->list; size != sizes->list + sizes->count; size++) {
        bool is_found = strcmp(size->which, "*") == 0;
        for (size_t i = 0; i < plan->count; i++)
            is_found |= names_replica(size->which, plan->list[i].name, i);
        if (!is_found)
            return cs_fail(error, CISTERN_INVALID,
                           "replicas has no \"%s\" among its %zu: use a host:port, a place or \"*\"",
                           size->which, plan->count);
    }
    return true;
}

/* The plan must be cleared, also after a failure. */
static bool make_plan(plan *plan, const cistern_options *configured, const cs_target *primary,
                      cistern_error **error) {
    plan->count = 0;
    const char *urls = cs_options_values(configured)->replicas;
    for (const char *at = urls ? urls : ""; *(at += strspn(at, " \t\r\n")); at += strcspn(at, "\r\n")) {
        if (plan->count == CISTERN_MAX_REPLICAS)
            return cs_fail(error, CISTERN_INVALID, "a pool takes at most %d replicas", CISTERN_MAX_REPLICAS);
        char *url = strndup(at, strcspn(at, "\r\n"));
        cistern_error *failure = NULL;
        bool ok = url ? plan_one(plan, url, configured, primary, &failure) : cs_fail_memory(&failure);
        if (url)
            explicit_bzero(url, strlen(url));
        free(url);
        if (!ok)
            return cs_fail_with(error, cs_error_reword(failure, "replica %zu: %s", plan->count,
                                                       cistern_error_message(failure)));
    }
    return check_sizes(configured, plan, error);
}

static cs_target *latest_target_locked(const cistern_pool *pool) {
    return cs_target_ref(pool->targets.candidate ? pool->targets.candidate : pool->targets.current);
}

static bool check_decision(cistern_pool *pool, const cistern_options *decision, cistern_error **error) {
    plan known = {0};
    cs_lock(pool);
    for (; pool->routes && known.count < pool->routes->count; known.count++)
        memcpy(known.list[known.count].name, cs_replica_at(pool->routes, known.count)->name,
               CISTERN_NAME_SIZE);
    cs_unlock(pool);
    return check_sizes(decision, &known, error);
}

bool cs_replicas_check(cistern_pool *pool, const cistern_options *changes, bool is_decision,
                       cistern_error **error) {
    bool has_sizes = cs_options_replica_sizes(changes)->count > 0;
    if (is_decision)
        return !has_sizes || check_decision(pool, changes, error);
    cs_lock(pool);
    bool has_any = has_sizes || pool->settings->replicas || cs_options_values(changes)->replicas;
    cistern_options *configured = has_any ? cs_pool_would_configure(pool->logic, changes, error) : NULL;
    cs_target *primary = latest_target_locked(pool);
    cs_unlock(pool);
    plan plan = {0};
    bool ok = !has_any || (configured && make_plan(&plan, configured, primary, error));
    clear_plan(&plan);
    cistern_options_free(configured);
    cs_target_unref(primary);
    return ok;
}

/* ---- Their pools ---- */

void cs_replica_unref(cs_replica *replica) {
    if (!replica || atomic_fetch_sub(&replica->references, 1) > 1)
        return;
    cistern_pool_unref(replica->route.pool);
    cistern_pool_unref(replica->probe);
    free(replica);
}

/* Its second connection is for when the first has been silent. A connect that hangs delays a replica's
 * return. */
static cistern_options *probe_options(const cistern_options *own, bool has_timeout) {
    const char *values[][2] = {
        {"name", cs_options_values(own)->name},
        {"url", cs_options_values(own)->url},
        {"connect_timeout", has_timeout ? cistern_options_get(own, "connect_timeout") : "1.5"},
        {"min", "0"},
        {"max", "2"},
        {"idle_timeout", "2"},
        {"reset", "never"}};
    cistern_options *options = cistern_options_new();
    for (size_t i = 0; options && i < CS_COUNT(values); i++) {
        if (!cistern_options_set(options, values[i][0], values[i][1], NULL)) {
            cistern_options_free(options);
            return NULL;
        }
    }
    return options;
}

/* Makes the pool, or configures it. `login` is NULL to leave the source of its credentials as it is. */
static bool set_up(cistern_pool **pool, const cistern_pool *primary, cs_target *target,
                   cistern_options *options, const cistern_credentials_source *login, cistern_error **error) {
    if (!options)
        return cs_fail_memory(error);
    if (login && !cistern_options_set_credentials(options, login->due ? login : NULL, error))
        return false;
    if (!*pool)
        return (*pool = cs_engine_new(options, primary->hooks, target, error)) != NULL;
    cs_lock(*pool);
    cs_target *earlier = (*pool)->targets.primary;
    (*pool)->targets.primary = cs_target_ref(target);
    cs_unlock(*pool);
    cs_target_unref(earlier);
    return cistern_pool_configure(*pool, options, error);
}

static cs_replica *find_locked(const cistern_pool *pool, const char *name) {
    for (size_t i = 0; pool->routes && i < pool->routes->count; i++)
        if (strcmp(cs_replica_at(pool->routes, i)->name, name) == 0)
            return cs_replica_at(pool->routes, i);
    return NULL;
}

/* A new reference. */
static cs_replica *provide(cistern_pool *pool, const wanted_replica *wanted, cs_target *target,
                           cistern_error **error) {
    cs_lock(pool);
    cs_replica *replica = find_locked(pool, wanted->name);
    bool is_new = !replica, borrows = pool->credentials.source && !wanted->has_password;
    bool has_timeout = pool->settings->has_connect_timeout;
    bool changes_source = is_new || replica->borrows_login != borrows;
    if (replica)
        replica->borrows_login = borrows;
    cs_unlock(pool);
    if (is_new && !(replica = cs_allocate(sizeof *replica, error)))
        return NULL;
    if (is_new) {
        *replica = (cs_replica){.route = {.fresh_at = -CS_NEVER, .complete_at = 1},
                                .borrows_login = borrows,
                                .state = "unknown",
                                .lag = -1};
        replica->id = ++cs_replicas_of(pool)->last_id;
        memcpy(replica->name, wanted->name, sizeof replica->name);
    }
    replica->references++;
    cistern_credentials_source source = {.size = sizeof source,
                                         .due = borrows ? cs_replicas_of(pool)->wake : NULL};
    cistern_options *for_probe = probe_options(wanted->options, has_timeout);
    bool ok =
        set_up(&replica->route.pool, pool, target, wanted->options, changes_source ? &source : NULL, error) &&
        set_up(&replica->probe, pool, target, for_probe, changes_source ? &source : NULL, error);
    cistern_options_free(for_probe);
    if (!ok) {
        cs_replica_unref(replica);
        return NULL;
    }
    return replica;
}

static bool start_set(cistern_pool *pool, cistern_error **error) {
    cs_replicas *set = cs_allocate(sizeof *set, error);
    if (!set || !(set->wake = cistern_signal_new())) {
        free(set);
        return set && cs_fail_memory(error);
    }
    cs_lock(pool);
    pool->routes = &set->routes;
    cs_unlock(pool);
    return true;
}

/* Leaves the earlier entries in `routes`. */
static void swap_entries(cistern_pool *pool, cs_routes *routes) {
    cs_lock(pool);
    cs_routes earlier = *pool->routes;
    pool->routes->count = routes->count;
    memcpy(pool->routes->entries, routes->entries, sizeof routes->entries);
    for (size_t i = 0; i < routes->count; i++)
        pool->routes->are_known &= strcmp(cs_replica_at(routes, i)->state, "unknown") != 0;
    cs_replicas_follow_decision_locked(pool);
    if (pool->started)
        pool->hooks->follow_settings_locked(pool);
    cs_unlock_and_dispatch(pool);
    *routes = earlier;
}

static bool carry_out(cistern_pool *pool, const plan *plan, cs_target *target, cistern_error **error) {
    if (!pool->routes && !start_set(pool, error))
        return false;
    cs_routes routes = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < plan->count; i++) {
        cs_replica *replica = provide(pool, &plan->list[i], target, error);
        if ((ok = replica != NULL))
            routes.entries[routes.count++] = &replica->route;
    }
    if (ok)
        swap_entries(pool, &routes);
    for (size_t i = 0; i < routes.count; i++) {
        cs_replica *replica = cs_replica_at(&routes, i);
        cs_lock(pool);
        bool stays = find_locked(pool, replica->name) == replica;
        cs_unlock(pool);
        if (!stays) {
            cs_begin_close(replica->probe, cs_now());
            cs_begin_close(replica->route.pool, cs_now() + GRACE);
        }
        cs_replica_unref(replica);
    }
    return ok;
}

bool cs_replicas_follow(cistern_pool *pool, cistern_error **error) {
    pthread_mutex_lock(&pool->control);
    cs_lock(pool);
    bool is_needed = !pool->closing && (pool->routes || pool->settings->replicas);
    cistern_options *configured = is_needed ? cs_pool_configured(pool->logic) : NULL;
    cs_target *target = latest_target_locked(pool);
    cs_unlock(pool);
    plan plan = {0};
    bool ok = !is_needed || (configured ? make_plan(&plan, configured, target, error) &&
                                              carry_out(pool, &plan, target, error)
                                        : cs_fail_memory(error));
    pthread_mutex_unlock(&pool->control);
    clear_plan(&plan);
    cistern_options_free(configured);
    cs_target_unref(target);
    return ok;
}

void cs_replicas_follow_decision_locked(cistern_pool *pool) {
    if (pool->routes) {
        cs_replicas_of(pool)->has_news = true;
        cs_signal_raise(cs_replicas_of(pool)->wake);
    }
}

void cs_replicas_free(cistern_pool *pool) {
    if (!pool->routes)
        return;
    for (size_t i = 0; i < pool->routes->count; i++)
        cs_replica_unref(cs_replica_at(pool->routes, i));
    cistern_signal_unref(cs_replicas_of(pool)->wake);
    free(pool->routes);
}

/* ---- Reading ---- */

size_t cistern_pool_replicas(cistern_pool *pool, cistern_replica_info *out, size_t capacity) {
    cs_lock(pool);
    size_t count = pool->routes ? pool->routes->count : 0;
    for (size_t i = 0; i < count; i++) {
        const cs_replica *replica = cs_replica_at(pool->routes, i);
        cistern_replica_info info = {
            .id = replica->id, .state = replica->state, .lag = replica->lag, .resent = replica->route.resent};
        memcpy(info.name, replica->name, sizeof info.name);
        memcpy(info.reason, replica->reason, sizeof info.reason);
        cs_sized_store(out, capacity, i, &info, sizeof info);
    }
    cs_unlock(pool);
    return count;
}

cistern_pool *cistern_pool_replica(cistern_pool *pool, const char *name) {
    cs_lock(pool);
    const cs_replica *replica = find_locked(pool, name);
    cistern_pool *found = replica ? cistern_pool_ref(replica->route.pool) : NULL;
    cs_unlock(pool);
    return found;
}
