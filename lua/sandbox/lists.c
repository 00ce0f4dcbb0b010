#include "sandbox/lists.h"

#include <stdlib.h>
#include <string.h>

#include "common/fields.h"

/* A zeroed first entry says that each is whole. */
bool csl_lists_allocate(csl_lists *lists) {
    lists->clients = calloc(lists->client_count + 1, sizeof *lists->clients);
    lists->kinds = calloc(lists->kind_count + 1, sizeof *lists->kinds);
    lists->keys = calloc(lists->key_count + 1, sizeof *lists->keys);
    if (lists->clients && lists->kinds && lists->keys)
        return true;
    csl_lists_free(lists);
    return false;
}

void csl_lists_free(csl_lists *lists) {
    free(lists->clients);
    free(lists->kinds);
    free(lists->keys);
    free(lists->replicas);
    *lists = (csl_lists){0};
}

#define INCREASE(field) ((double)(now->field - then->field))

static void set_ratio(lua_State *L, const char *name, double amount, double whole) {
    csl_set_number(L, name, whole > 0 ? amount / whole : 0);
}

/* The pool lists its clients in a steady order, so the search starts where the last one ended. */
static const cistern_client_info *earlier_client(const csl_lists *before, const cistern_client_info *now,
                                                 size_t *next) {
    static const cistern_client_info nothing;
    for (size_t tried = 0; tried < before->client_count; tried++) {
        const cistern_client_info *then = &before->clients[(*next)++ % before->client_count];
        if (strcmp(then->name, now->name) == 0)
            return then->acquired <= now->acquired ? then : &nothing;
    }
    return &nothing;
}

static void push_client(lua_State *L, const cistern_client_info *then, const cistern_client_info *now,
                        double interval) {
    lua_createtable(L, 0, 8);
    csl_set_integer(L, "busy", now->busy);
    csl_set_integer(L, "waiting", now->waiting);
    set_ratio(L, "throughput", INCREASE(acquired), interval);
    set_ratio(L, "wait_mean", INCREASE(wait_seconds), INCREASE(acquired));
    set_ratio(L, "hold_mean", INCREASE(hold_seconds), INCREASE(acquired));
    csl_set_integer(L, "timeouts", (int64_t)INCREASE(timeouts));
    csl_set_integer(L, "rejected", (int64_t)INCREASE(rejected));
    csl_set_integer(L, "violations", (int64_t)INCREASE(violations));
}

static const cistern_kind_info *earlier_kind(const csl_lists *before, const cistern_kind_info *now) {
    static const cistern_kind_info nothing;
    for (const cistern_kind_info *then = before->kinds; then != before->kinds + before->kind_count; then++)
        if (then->since == now->since && strcmp(then->name, now->name) == 0)
            return then;
    return &nothing;
}

static void push_kind(lua_State *L, const cistern_kind_info *then, const cistern_kind_info *now,
                      double interval) {
    lua_createtable(L, 0, 10);
    csl_set_boolean(L, "mixed", now->is_mixed);
    csl_set_integer(L, "busy", now->busy);
    csl_set_integer(L, "waiting", now->waiting);
    set_ratio(L, "arrival_rate", INCREASE(arrivals), interval);
    set_ratio(L, "throughput", INCREASE(released), interval);
    set_ratio(L, "concurrency", INCREASE(busy_seconds), interval);
    set_ratio(L, "hold_mean", INCREASE(hold_seconds), INCREASE(released));
    csl_set_number(L, "wait_p99", cistern_histogram_quantile_between(&then->wait, &now->wait, 0.99));
    csl_set_integer(L, "timeouts", (int64_t)INCREASE(timeouts));
    csl_set_integer(L, "rejected", (int64_t)INCREASE(rejected));
}

static const cistern_key_info *earlier_key(const csl_lists *before, const cistern_key_info *now) {
    static const cistern_key_info nothing;
    for (const cistern_key_info *then = before->keys; then != before->keys + before->key_count; then++)
        if (then->since == now->since && then->key_length == now->key_length &&
            memcmp(then->key, now->key, now->key_length) == 0)
            return then;
    return &nothing;
}

static void push_key(lua_State *L, const cistern_key_info *then, const cistern_key_info *now,
                     double interval) {
    lua_createtable(L, 0, 6);
    lua_pushlstring(L, now->key, now->key_length);
    lua_setfield(L, -2, "key");
    csl_set_integer(L, "busy", now->busy);
    csl_set_integer(L, "waiting", now->waiting);
    set_ratio(L, "throughput", INCREASE(released), interval);
    set_ratio(L, "hold_mean", INCREASE(hold_seconds), INCREASE(released));
    csl_set_integer(L, "refused", (int64_t)INCREASE(refused));
}

void csl_set_lists(lua_State *L, const csl_lists *before, const csl_lists *after, double interval) {
    lua_createtable(L, 0, (int)after->client_count);
    for (size_t i = 0, next = 0; i < after->client_count; i++) {
        if (!after->clients[i].name[0]) /* no rule can name the unnamed, whose work is among the kinds */
            continue;
        push_client(L, earlier_client(before, &after->clients[i], &next), &after->clients[i], interval);
        lua_setfield(L, -2, after->clients[i].name);
    }
    lua_setfield(L, -2, "clients");

    lua_createtable(L, 0, (int)after->kind_count);
    for (size_t i = 0; i < after->kind_count; i++) {
        push_kind(L, earlier_kind(before, &after->kinds[i]), &after->kinds[i], interval);
        lua_setfield(L, -2, after->kinds[i].name);
    }
    lua_setfield(L, -2, "kinds");

    lua_createtable(L, (int)after->key_count, 0);
    for (size_t i = 0; i < after->key_count; i++) {
        push_key(L, earlier_key(before, &after->keys[i]), &after->keys[i], interval);
        lua_rawseti(L, -2, (int)i + 1);
    }
    lua_setfield(L, -2, "keys");
}
