/* Client names, and the rule and figures of each.
 *
 * Names come from requests, so memory must not follow their number. The first MOST_TRACKED names keep an
 * entry and figures of their own, as do names that have a rule. Any other has an entry only while it holds
 * or waits for a connection, and is counted under one shared name. Its rule applies all the same. A name
 * that is too long to list is counted under its start.
 */
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/sized.h"
#include "base/text.h"
#include "pool/state.h"

enum {
    MOST_TRACKED = 512,
    LONGEST_NAME = 1024
};

static const cs_rule no_rule = {
    .max = INT64_MAX, .max_waiting = INT64_MAX, .acquire_timeout = -1, .shared = true};

bool cs_rulebook_make(cs_rulebook *book, cs_rules *rules) {
    *book = (cs_rulebook){*rules, calloc(rules->count + 1, sizeof(cs_group))};
    *rules = (cs_rules){0};
    if (!book->groups)
        cs_rules_clear(&book->rules);
    return book->groups != NULL;
}

void cs_rulebook_free(cs_rulebook *book) {
    cs_rules_clear(&book->rules);
    free(book->groups);
    book->groups = NULL;
}

cs_group *cs_rulebook_find(const cs_rulebook *book, const char *name) {
    size_t index = cs_rules_find(&book->rules, name);
    return index < book->rules.count && strcmp(name, "*") != 0 ? &book->groups[index] : NULL;
}

static void bind_rule(cs_clients *clients, cs_client *client) {
    const char *name = client->entry.name.text;
    cs_group *group = &clients->book.groups[cs_rules_match(&clients->book.rules, name)];
    const cs_rule *rule = group->lane.rule;
    cs_lane_init(&client->own_lane, group, rule);
    client->lane = cs_rule_is_per_client(rule) ? &client->own_lane : &group->lane;
    client->has_own_rule = *name && strcmp(rule->name, name) == 0;
}

/* Leaves every lane empty. */
static void bind_all(cs_pool *pool) {
    cs_clients *clients = &pool->clients;
    const cs_rules *rules = &clients->book.rules;
    pool->queue.unmet = 0;
    clients->has_ranks = false;
    for (size_t i = 0; i <= rules->count; i++) {
        cs_group *group = &clients->book.groups[i];
        cs_lane_init(&group->lane, group, i < rules->count ? rules->items[i] : &no_rule);
        cs_lane_update(&pool->queue, &group->lane);
        clients->has_ranks |= group->lane.rule->reserve > 0 || group->lane.rule->priority != 0;
    }
    clients->reserved = pool->queue.unmet;
    bind_rule(clients, &clients->unnamed);
    CS_EACH(link, &clients->table.all)
        bind_rule(clients, CS_ENTRY_OF(link, cs_client));
    CS_EACH(link, &pool->works.table.all) {
        cs_work *work = CS_ENTRY_OF(link, cs_work);
        work->group = cs_rulebook_find(&clients->book, work->entry.name.text);
        work->restraint.until = 0;
    }
}

void cs_clients_init(cs_pool *pool) {
    cs_clients *clients = &pool->clients;
    clients->tracked = 0;
    clients->unnamed = (cs_client){.entry.name.text = "", .figures = &clients->unnamed.own_figures};
    clients->others = (cistern_client_info){.name = CS_OTHERS};
    cs_table_init(&clients->table);
    if (clients->book.groups)
        bind_all(pool);
}

void cs_clients_install(cs_pool *pool, const cs_rulebook *book) {
    cs_queue_leave_lanes(pool);
    cs_rulebook_free(&pool->clients.book);
    pool->clients.book = *book;
    bind_all(pool);
    CS_EACH(link, &pool->slots[CS_SLOT_BUSY]) {
        cs_slot *slot = CS_SLOT_OF(link);
        if (!slot->internal) {
            cs_account_bind(&slot->account);
            slot->account.lane->busy++;
            cs_lane_update(&pool->queue, slot->account.lane);
        }
    }
    cs_queue_rejoin_lanes(pool);
    CS_EACH(link, &pool->queue.arrivals) {
        cs_waiter *waiter = CS_WAITER_OF(link);
        if (waiter->account.lane->rule->deny)
            cs_refuse(pool, waiter, cs_error_denied(pool, &waiter->account));
    }
}

static bool deserves_figures(const cs_clients *clients, const cs_client *client) {
    if (strcmp(client->entry.name.text, CS_OTHERS) == 0)
        return false;
    if (client->has_own_rule)
        return clients->tracked < MOST_TRACKED + CS_MOST_RULES;
    return clients->tracked < MOST_TRACKED && !client->lane->rule->deny;
}

static cs_client *add(cs_clients *clients, cs_name name) {
    cs_client *client = cs_table_add(&clients->table, name, sizeof *client);
    if (!client)
        return NULL;
    client->figures = &clients->others;
    bind_rule(clients, client);
    return client;
}

static void track(cs_clients *clients, cs_client *client) {
    clients->tracked++;
    client->figures = &client->own_figures;
    cs_text_copy(client->figures->name, sizeof client->figures->name, client->entry.name.text);
}

/* An entry with figures of its own is never removed, so others can point to them. */
static void count_under_start(cs_pool *pool, cs_client *client) {
    cs_clients *clients = &pool->clients;
    char text[CISTERN_NAME_SIZE];
    cs_text_copy(text, sizeof text, client->entry.name.text);
    cs_name name = cs_name_of(text, strlen(text));
    if (name.length == 0 || strcmp(text, CS_OTHERS) == 0)
        return;
    cs_client *start = cs_table_find(&clients->table, name);
    if (!start && !(start = add(clients, name)))
        return;
    bool is_counted = start->figures == &start->own_figures;
    if (!is_counted && start->entry.references == 1 && deserves_figures(clients, client))
        track(clients, start);
    client->figures = start->figures;
    cs_client_drop(pool, start);
}

cs_client *cs_client_find(cs_pool *pool, const char *name, cistern_error **error) {
    cs_clients *clients = &pool->clients;
    if (!name || !*name) {
        clients->unnamed.entry.references++;
        return &clients->unnamed;
    }
    size_t length = strnlen(name, LONGEST_NAME + 1);
    if (length > LONGEST_NAME) {
        cs_fail(error, CISTERN_INVALID, "a client's name must be at most %d bytes long", LONGEST_NAME);
        return NULL;
    }
    cs_name whole = cs_name_of(name, length);
    cs_client *client = cs_table_find(&clients->table, whole);
    if (client)
        return client;
    client = add(clients, whole);
    if (!client) {
        cs_fail_memory(error);
        return NULL;
    }
    if (length >= CISTERN_NAME_SIZE)
        count_under_start(pool, client);
    else if (deserves_figures(clients, client))
        track(clients, client);
    return client;
}

void cs_client_drop(cs_pool *pool, cs_client *client) {
    if (--client->entry.references == 0 && client->figures != &client->own_figures)
        cs_table_remove(&pool->clients.table, &client->entry);
}

size_t cs_pool_clients(const cs_pool *pool, cistern_client_info *out, size_t capacity) {
    size_t count = 0;
    CS_EACH(link, &pool->clients.table.all) {
        const cs_client *client = CS_ENTRY_OF(link, cs_client);
        if (client->figures == &client->own_figures)
            cs_sized_store(out, capacity, count++, &client->own_figures, sizeof *out);
    }
    const cistern_client_info *rest[] = {&pool->clients.unnamed.own_figures, &pool->clients.others};
    for (size_t i = 0; i < CS_COUNT(rest); i++)
        if (rest[i]->acquired || rest[i]->rejected || rest[i]->timeouts || rest[i]->waiting)
            cs_sized_store(out, capacity, count++, rest[i], sizeof *out);
    return count;
}
