/* Client rules as they were written: parsing them, and finding the one that covers a name. */
#ifndef CS_OPTIONS_RULES_H
#define CS_OPTIONS_RULES_H

#include "base/value.h"

enum {
    CS_MOST_RULES = 4096,
    CS_RULE_KEYS = 11
};

typedef enum {
    CS_VIOLATION_WAIT,
    CS_VIOLATION_LOG,
    CS_VIOLATION_REFUSE,
    CS_VIOLATION_REVOKE
} cs_violation;

/* IPv4 is held as IPv4-mapped IPv6, so both spellings of an address match the same ranges. */
typedef struct {
    uint8_t bytes[16];
    int bits;
} cs_range;

typedef struct {
    char name[CISTERN_NAME_SIZE];
    bool is_range;
    cs_range range;
    int64_t deny, max, max_waiting, reserve, priority, shared;
    cs_time acquire_timeout; /* negative: the pool's */
    cs_time max_hold;        /* 0: the pool's */
    int64_t on_violation;    /* a cs_violation */
    int64_t log;             /* 0: no events */
    cs_time log_interval;
    char text[CS_RULE_KEYS][CS_VALUE_SIZE]; /* empty for a key that was not given */
} cs_rule;

/* Sorted, so that a lookup is a binary search: names, then ranges from the narrowest. */
typedef struct {
    cs_rule **items;
    size_t count;
} cs_rules;

bool cs_rules_set(cs_rules *rules, const char *client, const char *key, const char *value,
                  cistern_error **error);
/* Copies each rule of `from` into `rules`, in place of any for the same clients. False without memory. */
bool cs_rules_merge(cs_rules *rules, const cs_rules *from);
void cs_rules_clear(cs_rules *rules);
bool cs_rules_equal(const cs_rules *a, const cs_rules *b);
/* Checks what no single key shows: keys that contradict each other, and reserves beyond `max`. */
bool cs_rules_check(const cs_rules *rules, int64_t max, cistern_error **error);
void cs_rules_each(const cs_rules *rules,
                   void (*visit)(void *context, const char *client, const char *name, const char *value),
                   void *context);
/* The index of the rule with that name, or `count`. */
size_t cs_rules_find(const cs_rules *rules, const char *name);
/* The index of the rule with that name, else of the narrowest range that holds it, else of "*", else
 * `count`. */
size_t cs_rules_match(const cs_rules *rules, const char *client);
const char *cs_rule_log_level(const cs_rule *rule);

/* Whether each client that the rule covers has a `max` and `max_waiting` of its own. */
static inline bool cs_rule_is_per_client(const cs_rule *rule) {
    return !rule->shared && (rule->max < INT64_MAX || rule->max_waiting < INT64_MAX);
}

#endif
