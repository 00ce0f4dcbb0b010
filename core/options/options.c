/* The table of options, and sets of them. A set keeps each value both as its text and parsed. */
#include "options/options.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/list.h"
#include "base/sized.h"
#include "base/text.h"
#include "base/value.h"

enum {
    MOST_CONNECTIONS = 100000,
    LONGEST_TEXT = 1 << 20,
    LONGEST_FOLDER = 4000,
    LEAST_RECORDING = 16384
};

/* A row's flags, beside CS_MAY_BE_OFF. */
enum {
    SECRET = 2,
    TARGET = 4,    /* it says where to connect, or as whom */
    DECIDABLE = 8, /* a policy or an override may set it; it is a number */
    VISIBLE = 16,  /* a policy is shown it, as it is any that it may set */
    FOLDER = 32
};

static const char *const resets[] = {"auto", "always", "never", NULL};
static const char *const booleans[] = {"false", "true", NULL};

#define FIELD(field) #field, offsetof(cs_settings, field)
#define TEXT(field, flags)                                                                                   \
    { FIELD(field), CS_VALUE_TEXT, flags, NULL, 0, LONGEST_TEXT, NULL }
#define COUNT(field, flags, fallback, least, most)                                                           \
    { FIELD(field), CS_VALUE_COUNT, flags, fallback, least, most, NULL }
#define BYTES(field, flags, fallback)                                                                        \
    { FIELD(field), CS_VALUE_BYTES, flags, fallback, 1, INT64_MAX, NULL }
#define DURATION(field, flags, fallback, least)                                                              \
    { FIELD(field), CS_VALUE_DURATION, flags, fallback, least, 0, NULL }

/* `min` and `max` have no upper bound here, since a policy's proposal is clamped rather than refused. */
static const cs_value_spec table[] = {
    {FIELD(name), CS_VALUE_TEXT, 0, "default", 1, CISTERN_NAME_SIZE - 1, NULL},
    TEXT(url, TARGET | SECRET),
    TEXT(host, TARGET),
    TEXT(port, TARGET),
    TEXT(database, TARGET),
    TEXT(user, TARGET),
    TEXT(password, TARGET | SECRET),
    {FIELD(tls_optional), CS_VALUE_CHOICE, TARGET, "false", 0, 0, booleans},
    TEXT(init_sql, CS_MAY_BE_OFF),
    COUNT(min, DECIDABLE, "2", 0, INT64_MAX),
    COUNT(max, DECIDABLE, "10", 1, INT64_MAX),
    COUNT(limit, VISIBLE, "64", 1, MOST_CONNECTIONS),
    COUNT(max_waiting, DECIDABLE, "4096", 0, INT32_MAX),
    COUNT(max_per_key, CS_MAY_BE_OFF | DECIDABLE, "2", 1, INT64_MAX),
    COUNT(max_uses, CS_MAY_BE_OFF, "false", 1, INT64_MAX),
    DURATION(acquire_timeout, DECIDABLE, "5", 0),
    DURATION(query_timeout, CS_MAY_BE_OFF | DECIDABLE, "60", CS_MILLISECOND),
    DURATION(connect_timeout, 0, "5", CS_MILLISECOND),
    DURATION(idle_timeout, CS_MAY_BE_OFF | DECIDABLE, "600", CS_MILLISECOND),
    DURATION(max_lifetime, CS_MAY_BE_OFF, "1800", CS_MILLISECOND),
    DURATION(check_after, CS_MAY_BE_OFF, "5", 0),
    DURATION(max_hold, CS_MAY_BE_OFF, "300", CS_MILLISECOND),
    DURATION(leak_after, CS_MAY_BE_OFF, "30", CS_MILLISECOND),
    {FIELD(warn_at), CS_VALUE_FRACTION, 0, "0.8", 0, 0, NULL},
    DURATION(reclaim_after, CS_MAY_BE_OFF, "false", CS_MILLISECOND),
    DURATION(slow_query, CS_MAY_BE_OFF, "1", 0),
    COUNT(statement_cache, 0, "128", 0, 65536),
    BYTES(statement_cache_size, 0, "1048576"),
    DURATION(statement_idle, CS_MAY_BE_OFF, "600", CS_MILLISECOND),
    COUNT(pipeline, DECIDABLE, "1", 1, 1024),
    {FIELD(group_reads), CS_VALUE_CHOICE, 0, "true", 0, 0, booleans},
    BYTES(max_result_size, CS_MAY_BE_OFF, "268435456"),
    TEXT(replicas, CS_MAY_BE_OFF | SECRET),
    DURATION(max_replica_lag, CS_MAY_BE_OFF | DECIDABLE, "5", 100 * CS_MILLISECOND),
    {FIELD(reset), CS_VALUE_CHOICE, 0, "auto", 0, 0, resets},
    {FIELD(record), CS_VALUE_TEXT, CS_MAY_BE_OFF | FOLDER, NULL, 1, LONGEST_FOLDER, NULL},
    {FIELD(record_size), CS_VALUE_BYTES, 0, "1073741824", LEAST_RECORDING, INT64_MAX, NULL},
    {"budget.name", offsetof(cs_settings, budget_name), CS_VALUE_TEXT, CS_MAY_BE_OFF, NULL, 1,
     CISTERN_NAME_SIZE - 1, NULL},
    {"budget.total", offsetof(cs_settings, budget_total), CS_VALUE_COUNT, DECIDABLE, NULL, 1, 1000000, NULL},
};

/* These have parts of their own. They are here so that a misspelling of one is still put right. */
static const char *const groups[] = {"clients", "budget"};

bool cistern_option_at(size_t index, cistern_option_info *info) {
    static const char *const kinds[] = {"text", "count", "bytes", "duration", "fraction", "choice"};
    if (index >= CS_COUNT(table))
        return false;
    const cs_value_spec *spec = &table[index];
    cistern_option_info whole = {
        .name = spec->name,
        .kind = kinds[spec->kind],
        .fallback = spec->fallback,
        .least = spec->kind == CS_VALUE_DURATION ? cs_to_seconds(spec->least) : (double)spec->least,
        .policy_sets = spec->flags & DECIDABLE,
        .policy_sees = spec->flags & (DECIDABLE | VISIBLE),
    };
    cs_sized_copy(info, info->size, &whole, sizeof whole);
    return true;
}

struct cistern_options {
    cs_settings values; /* its text points into `text` */
    char *text[CS_COUNT(table)];
    bool unset[CS_COUNT(table)]; /* these take back what an earlier set gave */
    bool has_rules, withdraws;
    bool implies;
    cs_time implied_timeout;
    cs_rules rules;
    cs_replica_sizes replica_sizes;
    bool has_credentials;
    cistern_credentials_source credentials;
};

cistern_options *cistern_options_new(void) {
    return calloc(1, sizeof(cistern_options));
}

static void free_text(char *text) {
    if (text)
        explicit_bzero(text, strlen(text)); /* it may be a password */
    free(text);
}

void cistern_options_free(cistern_options *options) {
    if (!options)
        return;
    for (size_t i = 0; i < CS_COUNT(table); i++)
        free_text(options->text[i]);
    cs_rules_clear(&options->rules);
    cs_replica_sizes_clear(&options->replica_sizes);
    free(options);
}

static const cs_value_spec *find(const char *name) {
    return cs_value_find(table, CS_COUNT(table), name);
}

static bool store(cistern_options *options, const cs_value_spec *spec, const char *value,
                  cistern_error **error) {
    cs_settings values = options->values;
    char plain[CS_VALUE_SIZE];
    if (!cs_value_parse(spec, value, &values, error))
        return false;
    if (spec->kind != CS_VALUE_TEXT)
        cs_value_format(spec, &values, plain);
    char *copy = strdup(spec->kind == CS_VALUE_TEXT ? value : plain);
    if (!copy)
        return cs_fail_memory(error);
    options->values = values;
    if (spec->kind == CS_VALUE_TEXT)
        cs_value_parse(spec, copy, &options->values, NULL);
    free_text(options->text[spec - table]);
    options->text[spec - table] = copy;
    options->unset[spec - table] = false;
    return true;
}

static bool refuse_unknown(const char *name, cistern_error **error) {
    const char *names[CS_COUNT(table) + CS_COUNT(groups)];
    for (size_t i = 0; i < CS_COUNT(names); i++)
        names[i] = i < CS_COUNT(table) ? table[i].name : groups[i - CS_COUNT(table)];
    const char *nearest = cs_text_nearest(name, names, CS_COUNT(names));
    if (strcmp(nearest, name) == 0)
        return cs_fail(error, CISTERN_INVALID, "%s cannot be set to a plain value here", name);
    return cs_fail(error, CISTERN_INVALID, "unknown option \"%.64s\"; did you mean \"%s\"?",
                   cs_value_shown(name), nearest);
}

/* It stays the same folder if the process changes its directory. */
static bool store_folder(cistern_options *options, const cs_value_spec *spec, const char *path,
                         cistern_error **error) {
    if (path && (strcmp(path, "true") == 0 || strstr(path, "://")))
        return cs_fail(error, CISTERN_INVALID, "%s must be the path of a folder, or false", spec->name);
    if (!path || !*path || *path == '/' || strcmp(path, "false") == 0)
        return store(options, spec, path, error);
    char whole[2 * LONGEST_FOLDER];
    if (!getcwd(whole, LONGEST_FOLDER))
        return cs_fail_system(error, "find the current directory", errno);
    size_t length = strlen(whole);
    (void)snprintf(whole + length, sizeof whole - length, "%s%s", length > 1 ? "/" : "", path);
    return store(options, spec, whole, error);
}

bool cistern_options_set(cistern_options *options, const char *name, const char *value,
                         cistern_error **error) {
    if (value && strcmp(name, "budget") == 0 && strcmp(value, "false") == 0)
        name = "budget.name";
    if (cs_is_replica_size(name))
        return cs_replica_sizes_set(&options->replica_sizes, name, value, error);
    const cs_value_spec *spec = find(name);
    if (!spec)
        return refuse_unknown(name, error);
    /* Only `url` is kept secret, so a URL must not get into the options that are shown. */
    bool names_server = (spec->flags & (TARGET | SECRET)) == TARGET;
    if (names_server && value && (strstr(value, "://") || strstr(value, "password=")))
        return cs_fail(error, CISTERN_INVALID, "%s holds a connection string, which belongs in url", name);
    return (spec->flags & FOLDER ? store_folder : store)(options, spec, value, error);
}

static void unset(cistern_options *options, const cs_value_spec *spec) {
    free_text(options->text[spec - table]);
    options->text[spec - table] = NULL;
    options->unset[spec - table] = true;
    memset((char *)&options->values + spec->offset, 0,
           spec->kind == CS_VALUE_TEXT ? sizeof(char *) : sizeof(int64_t));
}

bool cistern_options_unset(cistern_options *options, const char *name, cistern_error **error) {
    if (strcmp(name, "budget") == 0)
        return cistern_options_unset(options, "budget.name", error) &&
               cistern_options_unset(options, "budget.total", error);
    const cs_value_spec *spec = find(name);
    if (!spec)
        return refuse_unknown(name, error);
    if (spec == find("name"))
        return cs_fail(error, CISTERN_INVALID, "name cannot be unset");
    unset(options, spec);
    return true;
}

bool cistern_options_set_credentials(cistern_options *options, const cistern_credentials_source *source,
                                     cistern_error **error) {
    const cistern_credentials_source *whole =
        cs_sized_read(source, &(cistern_credentials_source){0}, sizeof *whole);
    if (source && !whole->fetch == !whole->due)
        return cs_fail(error, CISTERN_INVALID, "a source of credentials needs either fetch or due");
    options->has_credentials = true;
    options->credentials = *whole;
    return true;
}

const cistern_credentials_source *cs_options_credentials(const cistern_options *options) {
    return options && options->has_credentials ? &options->credentials : NULL;
}

void cs_options_imply_timeout(cistern_options *options, cs_time timeout) {
    options->implies = true;
    options->implied_timeout = timeout;
}

bool cs_options_names_target(const cistern_options *options) {
    for (size_t i = 0; i < CS_COUNT(table); i++)
        if ((table[i].flags & TARGET) && (options->text[i] || options->unset[i]))
            return true;
    return false;
}

bool cs_options_set_count(cistern_options *options, const char *name, int64_t count, cistern_error **error) {
    char text[24];
    (void)snprintf(text, sizeof text, "%" PRId64, count);
    return store(options, find(name), text, error);
}

bool cistern_options_set_client(cistern_options *options, const char *client, const char *key,
                                const char *value, cistern_error **error) {
    if (!cs_rules_set(&options->rules, client, key, value, error))
        return false;
    options->has_rules = true;
    return true;
}

void cistern_options_clear_clients(cistern_options *options) {
    options->has_rules = true;
}

void cistern_options_withdraw_others(cistern_options *decision) {
    decision->withdraws = true;
}

const char *cistern_options_get(const cistern_options *options, const char *name) {
    if (cs_is_replica_size(name))
        return cs_replica_sizes_get(&options->replica_sizes, name);
    const cs_value_spec *spec = find(name);
    return spec && !(spec->flags & SECRET) ? options->text[spec - table] : NULL;
}

void cistern_options_each(const cistern_options *options,
                          void (*visit)(void *context, const char *client, const char *name,
                                        const char *value),
                          void *context) {
    for (size_t i = 0; i < CS_COUNT(table); i++)
        if (options->text[i] && !(table[i].flags & SECRET))
            visit(context, NULL, table[i].name, options->text[i]);
    for (size_t i = 0; i < options->replica_sizes.count; i++)
        visit(context, NULL, options->replica_sizes.list[i].name, options->replica_sizes.list[i].value);
    cs_rules_each(&options->rules, visit, context);
}

bool cistern_options_check_clients(const cistern_options *options, cistern_error **error) {
    return cs_rules_check(&options->rules, cs_options_has(options, "max") ? options->values.max : INT64_MAX,
                          error);
}

const cs_settings *cs_options_values(const cistern_options *options) {
    return &options->values;
}

bool cs_options_has(const cistern_options *options, const char *name) {
    return options && options->text[find(name) - table];
}

const cs_rules *cs_options_rules(const cistern_options *options) {
    return options && options->has_rules ? &options->rules : NULL;
}

const cs_replica_sizes *cs_options_replica_sizes(const cistern_options *options) {
    return &options->replica_sizes;
}

cistern_options *cs_options_for_replica(const cistern_options *options) {
    static const char *const own[] = {"name", "replicas", "record", "budget.name", "budget.total"};
    cistern_options *copy = cs_options_merge(options, NULL);
    if (!copy)
        return NULL;
    for (size_t i = 0; i < CS_COUNT(table); i++) {
        bool is_own = table[i].flags & TARGET;
        for (size_t j = 0; j < CS_COUNT(own); j++)
            is_own |= &table[i] == find(own[j]);
        if (is_own || !copy->text[i])
            unset(copy, &table[i]);
        copy->unset[i] &= !is_own;
    }
    cs_replica_sizes_clear(&copy->replica_sizes);
    copy->implies = false;
    return copy;
}

bool cs_options_withdraws(const cistern_options *decision) {
    return decision->withdraws;
}

cistern_options *cs_options_merge(const cistern_options *base, const cistern_options *changes) {
    cistern_options *merged = cistern_options_new();
    bool ok = merged != NULL;
    for (size_t i = 0; ok && i < CS_COUNT(table); i++) {
        const cistern_options *from = changes && (changes->text[i] || changes->unset[i]) ? changes : base;
        if (from && from->text[i])
            ok = store(merged, &table[i], from->text[i], NULL);
        else if (from && !base)
            merged->unset[i] = true;
    }
    /* A total goes with its budget, or the next budget would be given it unasked. */
    if (ok && cs_options_has(changes, "budget.name") && !changes->values.budget_name)
        unset(merged, find("budget.total"));
    /* Likewise sizes go with the list of replicas that they are for. */
    size_t urls = (size_t)(find("replicas") - table);
    if (ok && base && !(changes && (changes->text[urls] || changes->unset[urls])))
        ok = cs_replica_sizes_merge(&merged->replica_sizes, &base->replica_sizes);
    ok = ok && (!changes || cs_replica_sizes_merge(&merged->replica_sizes, &changes->replica_sizes));
    const cistern_options *implying = changes && changes->implies ? changes : base;
    if (ok && implying && implying->implies)
        cs_options_imply_timeout(merged, implying->implied_timeout);
    const cs_rules *rules = cs_options_rules(cs_options_rules(changes) ? changes : base);
    if (ok && rules) {
        merged->has_rules = true;
        ok = cs_rules_merge(&merged->rules, rules);
    }
    if (ok)
        return merged;
    cistern_options_free(merged);
    return NULL;
}

static bool check_order(const char *low_name, int64_t low, const char *high_name, int64_t high,
                        cistern_error **error) {
    return low <= high ||
           cs_fail(error, CISTERN_INVALID, "%s (%" PRId64 ") must not be more than %s (%" PRId64 ")",
                   low_name, low, high_name, high);
}

/* A default gives way to a size that was chosen. */
static bool fit_defaults(cistern_options *all, const cistern_options *given, cistern_error **error) {
    const cs_settings *values = &all->values;
    if (values->max > MOST_CONNECTIONS)
        return cs_fail(error, CISTERN_INVALID, "max must be at most %d", MOST_CONNECTIONS);
    if (values->max > values->limit) {
        if (!cs_options_has(given, "limit") && !cs_options_set_count(all, "limit", values->max, error))
            return false;
        if (!cs_options_has(given, "max") && !cs_options_set_count(all, "max", values->limit, error))
            return false;
    }
    return values->min <= values->max || cs_options_has(given, "min") ||
           cs_options_set_count(all, "min", values->max, error);
}

static bool check_budget(const cistern_options *all, cistern_error **error) {
    if (all->values.budget_name && !all->values.budget_total)
        return cs_fail(error, CISTERN_INVALID, "budget needs a total");
    if (all->values.budget_total && !all->values.budget_name)
        return cs_fail(error, CISTERN_INVALID, "budget needs a name");
    return true;
}

cistern_options *cs_options_complete(const cistern_options *given, cistern_error **error) {
    cistern_options *all = cs_options_merge(given, NULL);
    if (!all) {
        cs_fail_memory(error);
        return NULL;
    }
    bool ok = true;
    all->values.has_connect_timeout = cs_options_has(all, "connect_timeout");
    if (all->implied_timeout && !all->values.has_connect_timeout)
        ok = cs_options_set_count(all, "connect_timeout", all->implied_timeout / CS_SECOND, error);
    for (size_t i = 0; ok && i < CS_COUNT(table); i++)
        if (!all->text[i] && table[i].fallback)
            ok = store(all, &table[i], table[i].fallback, error);
    const cs_settings *values = &all->values;
    if (ok && fit_defaults(all, given, error) && check_order("min", values->min, "max", values->max, error) &&
        check_order("max", values->max, "limit", values->limit, error) && check_budget(all, error) &&
        cs_rules_check(&all->rules, values->max, error))
        return all;
    cistern_options_free(all);
    return NULL;
}

const char *cs_options_undecidable(const cistern_options *options) {
    for (size_t i = 0; i < CS_COUNT(table); i++)
        if (options->text[i] && !(table[i].flags & DECIDABLE) && &table[i] != find("budget.name"))
            return table[i].name;
    return NULL;
}

bool cs_option_is_figure(const char *name) {
    return find(name) && find(name)->kind != CS_VALUE_TEXT && !(find(name)->flags & TARGET);
}

bool cs_settings_same_decidables(const cs_settings *a, const cs_settings *b) {
    for (size_t i = 0; i < CS_COUNT(table); i++)
        if ((table[i].flags & DECIDABLE) && !cs_value_equal(&table[i], a, b))
            return false;
    return true;
}

void cs_options_overlay(cs_settings *settings, const cistern_options *layer) {
    if (!layer)
        return;
    for (size_t i = 0; i < CS_COUNT(table); i++)
        if (layer->text[i] && (table[i].flags & DECIDABLE))
            memcpy((char *)settings + table[i].offset, (const char *)&layer->values + table[i].offset,
                   sizeof(int64_t));
    if (settings->min > settings->max && cs_options_has(layer, "max"))
        settings->min = settings->max;
    else if (settings->min > settings->max)
        settings->max = settings->min;
}
