#include "options/rules.h"

#include <arpa/inet.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/list.h"
#include "base/text.h"

enum {
    MAPPED_BITS = 96,
    ADDRESS_BITS = 128
};

static const char *const booleans[] = {"false", "true", NULL};
static const char *const actions[] = {"wait", "log", "refuse", "revoke", NULL};
static const char *const levels[] = {"false", "true", "info", "warn", "error", NULL};

#define KEY(field) #field, offsetof(cs_rule, field)

static const cs_value_spec keys[CS_RULE_KEYS] = {
    {KEY(deny), CS_VALUE_CHOICE, 0, "false", 0, 0, booleans},
    {KEY(max), CS_VALUE_COUNT, CS_MAY_BE_OFF, "false", 0, INT64_MAX, NULL},
    {KEY(max_waiting), CS_VALUE_COUNT, CS_MAY_BE_OFF, "false", 0, INT64_MAX, NULL},
    {KEY(reserve), CS_VALUE_COUNT, 0, "0", 0, 1000000, NULL},
    {KEY(priority), CS_VALUE_COUNT, 0, "0", -1000000, 1000000, NULL},
    {KEY(shared), CS_VALUE_CHOICE, 0, NULL, 0, 0, booleans},
    {KEY(acquire_timeout), CS_VALUE_DURATION, 0, NULL, 0, 0, NULL},
    {KEY(max_hold), CS_VALUE_DURATION, CS_MAY_BE_OFF, NULL, CS_MILLISECOND, 0, NULL},
    {KEY(on_violation), CS_VALUE_CHOICE, 0, "wait", 0, 0, actions},
    {KEY(log), CS_VALUE_CHOICE, 0, "true", 0, 0, levels},
    {KEY(log_interval), CS_VALUE_DURATION, 0, "10s", CS_MILLISECOND, 0, NULL},
};

const char *cs_rule_log_level(const cs_rule *rule) {
    return rule->log > 1 ? levels[rule->log] : "none";
}

/* ---- Addresses ---- */

/* Returns how many bits the address was written with, or 0 if it is none. */
static int parse_address(const char *text, cs_range *range) {
    *range = (cs_range){.bytes = {[10] = 0xFF, [11] = 0xFF}, .bits = ADDRESS_BITS};
    if (inet_pton(AF_INET, text, range->bytes + MAPPED_BITS / 8) == 1)
        return ADDRESS_BITS - MAPPED_BITS;
    return inet_pton(AF_INET6, text, range->bytes) == 1 ? ADDRESS_BITS : 0;
}

static void widen(cs_range *range, int bits) {
    range->bits = bits;
    for (int i = bits / 8; i < ADDRESS_BITS / 8; i++)
        range->bytes[i] &= i == bits / 8 ? (uint8_t)(0xFF00 >> (bits % 8)) : 0;
}

/* A name such as "api/orders", a place or a statement is not a range. One that was plainly meant as a range
 * must be a good one. */
static bool looks_like_address(const char *text, bool has_prefix) {
    if (!text[strspn(text, ".")] || (strchr(text, ' ') && *text >= 'a' && *text <= 'z'))
        return false;
    if (!text[strspn(text, "0123456789.*")] && strchr(text, '.'))
        return has_prefix || strchr(text, '.') != strrchr(text, '.');
    if (!text[strspn(text, "0123456789abcdefABCDEF.:")] && strchr(text, ':'))
        return has_prefix || strchr(text, ':') != strrchr(text, ':');
    return has_prefix && (strstr(text, "::") || (*text >= '0' && *text <= '9' && strchr(text, '.')));
}

static bool parse_name(cs_rule *rule, const char *client, cistern_error **error) {
    if (!client || !*client || strlen(client) >= sizeof rule->name)
        return cs_fail(error, CISTERN_INVALID, "clients: a rule's name must be 1 to %zu bytes long",
                       sizeof rule->name - 1);
    char address[sizeof rule->name];
    cs_text_copy(rule->name, sizeof rule->name, client);
    cs_text_copy(address, sizeof address, client);
    char *prefix = strchr(address, '/');
    if (prefix)
        *prefix++ = '\0';
    int width = parse_address(address, &rule->range);
    if (!width && looks_like_address(address, prefix != NULL))
        return cs_fail(error, CISTERN_INVALID,
                       "clients: \"%s\" is a malformed range: \"%s\" is not an IPv4 or IPv6 address", client,
                       address);
    rule->is_range = width > 0;
    if (width && prefix) {
        long bits = strtol(prefix, NULL, 10);
        if (!*prefix || prefix[strspn(prefix, "0123456789")] || bits > width)
            return cs_fail(error, CISTERN_INVALID,
                           "clients: \"%s\" is a malformed range: the prefix length must be from 0 to %d",
                           client, width);
        widen(&rule->range, ADDRESS_BITS - width + (int)bits);
    }
    return true;
}

/* ---- The sorted set ---- */

/* A rule is known by its range if it has one, and otherwise by its name. */
static int compare(const cs_rule *rule, const char *name, const cs_range *range) {
    if (rule->is_range != (range != NULL))
        return range ? -1 : 1;
    if (!range)
        return strcmp(rule->name, name);
    if (rule->range.bits != range->bits)
        return range->bits - rule->range.bits;
    return memcmp(rule->range.bytes, range->bytes, sizeof range->bytes);
}

/* Gives the position where the rule is, or would be. */
static bool search(const cs_rules *rules, const char *name, const cs_range *range, size_t *position) {
    size_t low = 0, high = rules->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (compare(rules->items[middle], name, range) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    *position = low;
    return low < rules->count && compare(rules->items[low], name, range) == 0;
}

static bool locate(const cs_rules *rules, const cs_rule *rule, size_t *position) {
    return search(rules, rule->name, rule->is_range ? &rule->range : NULL, position);
}

static bool put(cs_rules *rules, const cs_rule *rule) {
    size_t at;
    if (!locate(rules, rule, &at)) {
        cs_rule **items = (cs_rule **)realloc((void *)rules->items, (rules->count + 1) * sizeof(cs_rule *));
        if (!items)
            return false;
        rules->items = items;
        cs_rule *added = malloc(sizeof *added);
        if (!added)
            return false;
        memmove((void *)(items + at + 1), (void *)(items + at), (rules->count++ - at) * sizeof(cs_rule *));
        items[at] = added;
    }
    *rules->items[at] = *rule;
    return true;
}

size_t cs_rules_find(const cs_rules *rules, const char *name) {
    size_t at;
    return search(rules, name, NULL, &at) ? at : rules->count;
}

size_t cs_rules_match(const cs_rules *rules, const char *client) {
    size_t at;
    cs_range range;
    if (search(rules, client, NULL, &at))
        return at;
    if (rules->count > 0 && parse_address(client, &range)) {
        /* One search for each prefix length that some rule has. */
        for (int bits = ADDRESS_BITS; bits >= 0;) {
            widen(&range, bits);
            if (search(rules, NULL, &range, &at))
                return at;
            if (at == rules->count)
                break;
            int next = rules->items[at]->range.bits;
            bits = next < bits ? next : bits - 1;
        }
    }
    return cs_rules_find(rules, "*");
}

/* ---- Changing and reading ---- */

static bool set_key(cs_rule *rule, const char *key, const char *value, cistern_error **error) {
    const cs_value_spec *spec = cs_value_find(keys, CS_RULE_KEYS, key);
    if (!spec) {
        const char *names[CS_RULE_KEYS];
        for (size_t i = 0; i < CS_RULE_KEYS; i++)
            names[i] = keys[i].name;
        return cs_fail(error, CISTERN_INVALID, "clients[\"%s\"]: unknown key \"%.40s\"; did you mean \"%s\"?",
                       rule->name, cs_value_shown(key), cs_text_nearest(key, names, CS_RULE_KEYS));
    }
    cistern_error *cause = NULL;
    if (!cs_value_parse(spec, value, rule, &cause))
        return cs_fail_with(
            error, cs_error_reword(cause, "clients[\"%s\"]: %s", rule->name, cistern_error_message(cause)));
    cs_value_format(spec, rule, rule->text[spec - keys]);
    return true;
}

bool cs_rules_set(cs_rules *rules, const char *client, const char *key, const char *value,
                  cistern_error **error) {
    cs_rule rule = {.acquire_timeout = -1};
    size_t at;
    if (!parse_name(&rule, client, error))
        return false;
    if (locate(rules, &rule, &at)) {
        if (strcmp(rules->items[at]->name, client) != 0)
            return cs_fail(error, CISTERN_INVALID, "clients: \"%s\" and \"%s\" are the same range",
                           rules->items[at]->name, client);
        rule = *rules->items[at];
    } else if (rules->count >= CS_MOST_RULES) {
        return cs_fail(error, CISTERN_INVALID, "clients: there can be at most %d rules", CS_MOST_RULES);
    } else {
        for (size_t i = 0; i < CS_RULE_KEYS; i++)
            if (keys[i].fallback)
                cs_value_parse(&keys[i], keys[i].fallback, &rule, NULL);
        rule.shared = strcmp(client, "*") != 0;
    }
    if (key && !set_key(&rule, key, value, error))
        return false;
    return put(rules, &rule) || cs_fail_memory(error);
}

bool cs_rules_merge(cs_rules *rules, const cs_rules *from) {
    for (size_t i = 0; i < from->count; i++)
        if (!put(rules, from->items[i]))
            return false;
    return true;
}

void cs_rules_clear(cs_rules *rules) {
    for (size_t i = 0; i < rules->count; i++)
        free(rules->items[i]);
    free((void *)rules->items);
    *rules = (cs_rules){0};
}

bool cs_rules_equal(const cs_rules *a, const cs_rules *b) {
    if (a->count != b->count)
        return false;
    for (size_t i = 0; i < a->count; i++) {
        if (strcmp(a->items[i]->name, b->items[i]->name) != 0)
            return false;
        for (size_t k = 0; k < CS_RULE_KEYS; k++)
            if (!cs_value_equal(&keys[k], a->items[i], b->items[i]))
                return false;
    }
    return true;
}

bool cs_rules_check(const cs_rules *rules, int64_t max, cistern_error **error) {
    int64_t reserved = 0;
    for (size_t i = 0; i < rules->count; i++) {
        const cs_rule *rule = rules->items[i];
        if (rule->reserve > rule->max)
            return cs_fail(error, CISTERN_INVALID,
                           "clients[\"%s\"]: reserve (%" PRId64 ") is more than its max (%" PRId64 ")",
                           rule->name, rule->reserve, rule->max);
        if (rule->reserve > 0 && rule->deny)
            return cs_fail(error, CISTERN_INVALID, "clients[\"%s\"]: a denied client cannot have a reserve",
                           rule->name);
        if (rule->reserve > 0 && cs_rule_is_per_client(rule))
            return cs_fail(
                error, CISTERN_INVALID,
                "clients[\"%s\"]: a reserve is for all of a rule's clients together, so beside max or "
                "max_waiting it needs shared = true",
                rule->name);
        reserved += rule->reserve;
    }
    if (reserved > max)
        return cs_fail(error, CISTERN_INVALID,
                       "clients: the reserves add up to %" PRId64 ", which is more than max (%" PRId64 ")",
                       reserved, max);
    return true;
}

void cs_rules_each(const cs_rules *rules,
                   void (*visit)(void *context, const char *client, const char *name, const char *value),
                   void *context) {
    for (size_t i = 0; i < rules->count; i++) {
        const cs_rule *rule = rules->items[i];
        bool empty = true;
        for (size_t k = 0; k < CS_RULE_KEYS; k++) {
            if (rule->text[k][0]) {
                visit(context, rule->name, keys[k].name, rule->text[k]);
                empty = false;
            }
        }
        if (empty)
            visit(context, rule->name, NULL, NULL);
    }
}
