/* The settings in force. From the weakest: the configuration, the policy's decisions, an override, `limit`
 * and the budget. Each change builds what it needs first and then commits, so it applies whole or not at all.
 */
#include <inttypes.h>
#include <string.h>

#include "base/error.h"
#include "options/options.h"
#include "pool/state.h"

static bool budget_binds(const cs_pool *pool) {
    return pool->layers.budgeted && pool->layers.fleet.share <= pool->settings.limit;
}

static void resolve(cs_pool *pool) {
    cs_layers *layers = &pool->layers;
    cs_settings *settings = &pool->settings;
    *settings = *cs_options_values(layers->configured);
    cs_options_overlay(settings, layers->decided);
    cs_options_overlay(settings, layers->override);
    layers->asked_min = settings->min;
    layers->asked_max = settings->max;
    layers->ceiling = budget_binds(pool) ? cs_most(layers->fleet.share - layers->outside, 0)
                                         : cs_most(settings->limit - layers->outside, 1);
    bool spare = budget_binds(pool) && layers->fleet.spare && layers->ceiling > 1;
    settings->max = cs_least(settings->max, layers->ceiling - spare);
    settings->min = cs_least(settings->min, settings->max);
    /* Reserves may take every connection only where somebody chose that. Otherwise one is left for the rest.
     */
    int64_t reserved = pool->clients.reserved;
    bool chosen = reserved == settings->max && settings->max == layers->asked_max;
    layers->reserve_cut = reserved < settings->max || chosen ? 0 : reserved - cs_most(settings->max - 1, 0);
}

void cs_layers_apply(cs_pool *pool, const char *source, const char *reason, bool rules_changed) {
    const cs_layers *layers = &pool->layers;
    const cs_settings *settings = &pool->settings;
    cs_settings old = *settings;
    int64_t old_asked_max = layers->asked_max;
    bool was_clamped = old_asked_max > old.max;
    resolve(pool);
    bool clamped = layers->asked_max > settings->max;
    bool resized = settings->min != old.min || settings->max != old.max;
    bool retuned =
        strcmp(source, "configure") != 0 && (rules_changed || !cs_settings_same_decidables(settings, &old));
    if (old.limit == 0) /* the pool is being made */
        return;
    /* A policy repeats its decision several times a second, which must not make the pool look again. */
    if (!resized && !retuned && layers->asked_max == old_asked_max && strcmp(source, "policy") == 0)
        return;
    pool->stats.resizes += resized;
    if (settings->max_per_key > old.max_per_key)
        CS_EACH(link, &pool->keys.table.all)
            cs_queue_admit_next(pool, CS_ENTRY_OF(link, cs_key));
    if ((resized || retuned || (clamped && !was_clamped)) && cs_wants(pool, CISTERN_EVENT_RESIZE)) {
        cistern_field fields[10] = {CS_NUMBER("min", settings->min),
                                    CS_NUMBER("max", settings->max),
                                    CS_TEXT("reason", reason && *reason ? reason : source),
                                    CS_TEXT("source", source),
                                    CS_NUMBER("old_min", old.min),
                                    CS_NUMBER("old_max", old.max)};
        size_t count = 6;
        if (clamped) {
            fields[count++] = CS_TEXT("clamped_by", budget_binds(pool) ? "budget" : "limit");
            fields[count++] = CS_NUMBER("asked_min", layers->asked_min);
            fields[count++] = CS_NUMBER("asked_max", layers->asked_max);
        }
        if (layers->reserve_cut > 0)
            fields[count++] = CS_NUMBER("reserve_cut", layers->reserve_cut);
        pool->sink.emit(pool->sink.context, CISTERN_EVENT_RESIZE, fields, count);
    }
    cs_wake_at(pool, pool->now); /* any expiry may have moved */
    cs_rebalance(pool);
}

static void replace(cistern_options **place, cistern_options *options) {
    cistern_options_free(*place);
    *place = options;
}

/* The policy's rules stand in for the configured rules of the same names, and leave the others alone. Leaves
 * `book` empty if the result is what is in force. */
static bool prepare_rules(const cs_pool *pool, const cistern_options *configured,
                          const cistern_options *decided, cs_rulebook *book, cistern_error **error) {
    const cs_rules *below = cs_options_rules(configured), *above = cs_options_rules(decided);
    cs_rules rules = {0};
    bool ok = (!below || cs_rules_merge(&rules, below)) && (!above || cs_rules_merge(&rules, above));
    if (ok && !(pool->clients.book.groups && cs_rules_equal(&rules, &pool->clients.book.rules)))
        ok = cs_rulebook_make(book, &rules);
    cs_rules_clear(&rules);
    return ok || cs_fail_memory(error);
}

static void commit(cs_pool *pool, const cs_rulebook *book, const char *source, const char *reason) {
    if (book->groups)
        cs_clients_install(pool, book);
    cs_layers_apply(pool, source, reason, book->groups != NULL);
}

static bool check_name(const cs_pool *pool, const cistern_options *options, cistern_error **error) {
    if (pool->layers.configured && cs_options_has(options, "name") &&
        strcmp(cs_options_values(options)->name, pool->settings.name) != 0)
        return cs_fail(error, CISTERN_INVALID, "name cannot change once a pool is made");
    return true;
}

bool cs_pool_configure(cs_pool *pool, const cistern_options *options, cs_time now, cistern_error **error) {
    cs_advance(pool, now);
    cs_layers *layers = &pool->layers;
    if (!check_name(pool, options, error))
        return false;
    cistern_options *given = cs_options_merge(layers->given, options);
    if (!given)
        return cs_fail_memory(error);
    cistern_options *configured = cs_options_complete(given, error);
    cs_rulebook book = {0};
    if (!configured || !prepare_rules(pool, configured, layers->decided, &book, error)) {
        cistern_options_free(given);
        cistern_options_free(configured);
        return false;
    }
    cistern_options *old = layers->configured; /* the settings point into it until the commit */
    replace(&layers->given, given);
    layers->configured = configured;
    commit(pool, &book, "configure", "configure");
    cistern_options_free(old);
    return true;
}

static bool check_decidable(const cs_pool *pool, const cistern_options *options, const char *who,
                            cistern_error **error) {
    const cs_settings *values = cs_options_values(options);
    const char *name = cs_options_undecidable(options), *budget = pool->settings.budget_name;
    if (name)
        return cs_fail(error, CISTERN_INVALID, "%s cannot set %s; only configure can", who, name);
    if (cs_options_has(options, "budget.name") &&
        strcmp(values->budget_name ? values->budget_name : "", budget ? budget : "") != 0)
        return cs_fail(error, CISTERN_INVALID, "%s can set a budget's total, but not its name", who);
    if (values->budget_total && !budget)
        return cs_fail(error, CISTERN_INVALID, "%s cannot set budget.total: the pool has no budget", who);
    if (cs_options_has(options, "max") && values->min > values->max)
        return cs_fail(error, CISTERN_INVALID, "min (%" PRId64 ") must not be more than max (%" PRId64 ")",
                       values->min, values->max);
    return true;
}

/* Where a new decision contradicts what is left of earlier ones, the new one wins. */
static cistern_options *add_decision(const cs_pool *pool, const cistern_options *decision) {
    cistern_options *decided =
        cs_options_merge(cs_options_withdraws(decision) ? NULL : pool->layers.decided, decision);
    if (!decided || !cs_options_has(decided, "max"))
        return decided;
    const cs_settings *values = cs_options_values(decided);
    bool sets_max = cs_options_has(decision, "max");
    if (values->min <= values->max ||
        cs_options_set_count(decided, sets_max ? "min" : "max", sets_max ? values->max : values->min, NULL))
        return decided;
    cistern_options_free(decided);
    return NULL;
}

static bool check_decided_rules(const cs_pool *pool, const cistern_options *decided, const cs_rulebook *book,
                                cistern_error **error) {
    cs_settings settings = *cs_options_values(pool->layers.configured);
    cs_options_overlay(&settings, decided);
    return cs_rules_check(&book->rules, cs_least(settings.max, settings.limit), error);
}

bool cs_pool_decide(cs_pool *pool, const cistern_options *decision, const char *reason, cs_time now,
                    cistern_error **error) {
    cs_advance(pool, now);
    if (decision && !check_decidable(pool, decision, "a policy", error))
        return false;
    cistern_options *decided = decision ? add_decision(pool, decision) : NULL;
    if (decision && !decided)
        return cs_fail_memory(error);
    cs_rulebook book = {0};
    if (!prepare_rules(pool, pool->layers.configured, decided, &book, error) ||
        (decision && !check_decided_rules(pool, decided, &book, error))) {
        cs_rulebook_free(&book);
        cistern_options_free(decided);
        return false;
    }
    replace(&pool->layers.decided, decided);
    commit(pool, &book, "policy", reason);
    return true;
}

bool cs_pool_override(cs_pool *pool, const cistern_options *sizes, cs_time duration, const char *reason,
                      cs_time now, cistern_error **error) {
    cs_advance(pool, now);
    if (sizes && !check_decidable(pool, sizes, "an override", error))
        return false;
    if (cs_options_rules(sizes))
        return cs_fail(error, CISTERN_INVALID, "an override cannot set clients; configure or a policy can");
    if (sizes && cs_options_replica_sizes(sizes)->count > 0)
        return cs_fail(error, CISTERN_INVALID, "an override is for one server: give a replica its own");
    if (sizes && duration <= 0)
        return cs_fail(error, CISTERN_INVALID, "an override needs a duration above 0");
    cistern_options *override = sizes ? cs_options_merge(sizes, NULL) : NULL;
    if (sizes && !override)
        return cs_fail_memory(error);
    replace(&pool->layers.override, override);
    pool->layers.override_end = cs_after(pool->now, duration);
    cs_layers_apply(pool, "override", sizes || (reason && *reason) ? reason : "the override was ended",
                    false);
    return true;
}

void cs_layers_tick(cs_pool *pool) {
    if (!pool->layers.override)
        return;
    if (pool->now < pool->layers.override_end) {
        cs_wake_at(pool, pool->layers.override_end);
        return;
    }
    replace(&pool->layers.override, NULL);
    cs_layers_apply(pool, "override", "the override ended", false);
}

void cs_pool_set_fleet(cs_pool *pool, const cs_fleet *fleet, const char *reason, cs_time now) {
    cs_advance(pool, now);
    if (!fleet || !pool->layers.budgeted || fleet->share < pool->layers.fleet.share) {
        pool->layers.cut_from = fleet ? cs_growth_allowance(pool) : 0;
        pool->layers.cut_at = pool->now;
    }
    pool->layers.budgeted = fleet != NULL;
    pool->layers.fleet = fleet ? *fleet : (cs_fleet){0};
    cs_layers_apply(pool, "budget", reason, false);
}

bool cs_pool_is_budgeted(const cs_pool *pool) {
    return pool->layers.budgeted;
}

cs_needs cs_pool_needs(cs_pool *pool) {
    const cs_layers *layers = &pool->layers;
    cs_note_peak(pool);
    int64_t max = cs_least(layers->asked_max + layers->outside, pool->settings.limit);
    int64_t allowance = cs_growth_allowance(pool);
    cs_needs needs = {
        .demand = cs_least(layers->outside ? cs_most(pool->peak, 1) + layers->outside : pool->peak, max),
        .min = cs_least(cs_most(layers->asked_min, pool->clients.reserved) + layers->outside, max),
        .max = max,
        .held = cs_most(cs_total(pool), allowance > pool->settings.max ? allowance : 0) + layers->outside,
        .total = pool->settings.budget_total,
        .total_rank = cs_options_has(layers->override, "budget.total")
                          ? 2
                          : cs_options_has(layers->decided, "budget.total"),
    };
    pool->peak = 0;
    return needs;
}

bool cs_pool_add_outside(cs_pool *pool, int change, cs_time now) {
    cs_advance(pool, now);
    if (change > 0 && pool->layers.outside + change >= pool->settings.limit)
        return false;
    pool->layers.outside += change;
    cs_layers_apply(pool, "limit",
                    change > 0 ? "a session outside the pool needs room" : "a session outside the pool ended",
                    false);
    return true;
}

bool cs_pool_outside_fits(const cs_pool *pool) {
    int64_t allowed = budget_binds(pool) ? pool->layers.fleet.share : pool->settings.limit;
    return cs_total(pool) + pool->layers.outside <= allowed;
}

const cs_settings *cs_pool_settings(const cs_pool *pool) {
    return &pool->settings;
}

cistern_options *cs_pool_configured(const cs_pool *pool) {
    return cs_options_merge(pool->layers.configured, NULL);
}

cistern_options *cs_pool_would_configure(const cs_pool *pool, const cistern_options *options,
                                         cistern_error **error) {
    cistern_options *given = cs_options_merge(pool->layers.given, options);
    cistern_options *configured = given ? cs_options_complete(given, error) : NULL;
    if (!given)
        cs_fail_memory(error);
    cistern_options_free(given);
    return configured;
}

cistern_options *cs_pool_overriding(const cs_pool *pool) {
    return pool->layers.override ? cs_options_merge(pool->layers.override, NULL) : NULL;
}

const cistern_options *cs_pool_decided(const cs_pool *pool) {
    return pool->layers.decided;
}

bool cs_pool_is_outranked(const cs_pool *pool) {
    cs_settings asked = *cs_options_values(pool->layers.configured);
    cs_options_overlay(&asked, pool->layers.decided);
    cs_options_overlay(&asked, pool->layers.override);
    cs_settings decided = asked;
    cs_options_overlay(&decided, pool->layers.decided);
    return !cs_settings_same_decidables(&asked, &decided);
}

void cs_layers_free(cs_layers *layers) {
    cistern_options_free(layers->given);
    cistern_options_free(layers->configured);
    cistern_options_free(layers->decided);
    cistern_options_free(layers->override);
}
