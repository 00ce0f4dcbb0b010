/* Client names, and the rule and figures of each.
 *
 * Names come from requests, so memory must not follow their number. The first MOST_TRACKED names keep an
 * entry and figures of their own, as do names that have a rule. Any other has an entry only while it holds
 * or waits for a connection, and is counted under one shared name. Its rule applies all the same.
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

static const char others_name[] = "(other)";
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

static void bind_rule(cs_clients *clients, cs_client *client) {
    client->group = &clients->book.groups[cs_rules_match(&clients->book.rules, client->name)];
    const cs_rule *rule = client->group->lane.rule;
    cs_lane_init(&client->own_lane, rule);
    client->lane = cs_rule_is_per_client(rule) ? &client->own_lane : &client->group->lane;
}

/* Leaves every lane empty. */
static void bind_all(cs_pool *pool) {
    cs_clients *clients = &pool->clients;
    const cs_rules *rules = &clients->book.rules;
    cs_queue_reset_lanes(&pool->queue);
    for (size_t i = 0; i <= rules->count; i++) {
        cs_lane *lane = &clients->book.groups[i].lane;
        cs_lane_init(lane, i < rules->count ? rules->items[i] : &no_rule);
        cs_lane_update(&pool->queue, lane);
    }
    clients->reserved = pool->queue.unmet;
    bind_rule(clients, &clients->unnamed);
    CS_EACH(link, &clients->all)
        bind_rule(clients, CS_CONTAINER(link, cs_client, link));
}

void cs_clients_init(cs_pool *pool) {
    cs_clients *clients = &pool->clients;
    cs_rulebook book = clients->book;
    memset(clients, 0, sizeof *clients);
    clients->book = book;
    cs_list_init(&clients->all);
    clients->unnamed.name = "";
    clients->unnamed.figures = &clients->unnamed.own_figures;
    cs_text_copy(clients->others.name, sizeof clients->others.name, others_name);
    if (book.groups)
        bind_all(pool);
}

void cs_clients_free(cs_clients *clients) {
    CS_EACH(link, &clients->all)
        free(CS_CONTAINER(link, cs_client, link));
}

void cs_clients_install(cs_pool *pool, const cs_rulebook *book) {
    cs_rulebook_free(&pool->clients.book);
    pool->clients.book = *book;
    bind_all(pool);
    CS_EACH(link, &pool->slots[CS_SLOT_BUSY]) {
        cs_slot *slot = CS_SLOT_OF(link);
        if (!slot->internal) {
            slot->client->lane->busy++;
            cs_lane_update(&pool->queue, slot->client->lane);
        }
    }
    CS_EACH(link, &pool->queue.arrivals) {
        cs_waiter *waiter = CS_WAITER_OF(link);
        cs_lane_join(pool, waiter);
        if (waiter->owner->lane->rule->deny)
            cs_refuse(pool, waiter, cs_error_denied(pool, waiter->owner));
    }
}

static bool deserves_figures(const cs_clients *clients, const cs_client *client) {
    const cs_rule *rule = client->lane->rule;
    if (strlen(client->name) >= CISTERN_NAME_SIZE || strcmp(client->name, others_name) == 0)
        return false;
    if (strcmp(rule->name, client->name) == 0)
        return clients->tracked < MOST_TRACKED + CS_MOST_RULES;
    return clients->tracked < MOST_TRACKED && !rule->deny;
}

cs_client *cs_client_find(cs_pool *pool, const char *name, cistern_error **error) {
    cs_clients *clients = &pool->clients;
    if (!name || !*name)
        return &clients->unnamed;
    size_t length = strnlen(name, LONGEST_NAME + 1);
    if (length > LONGEST_NAME) {
        cs_fail(error, CISTERN_INVALID, "a client's name must be at most %d bytes long", LONGEST_NAME);
        return NULL;
    }
    uint64_t hash = cs_text_hash(name, length);
    cs_client **bucket = &clients->buckets[hash % CS_CLIENT_BUCKETS];
    for (cs_client *client = *bucket; client; client = client->next) {
        if (client->hash == hash && strcmp(client->name, name) == 0) {
            client->references++;
            return client;
        }
    }
    cs_client *client = malloc(sizeof *client + length + 1);
    if (!client) {
        cs_fail_memory(error);
        return NULL;
    }
    *client = (cs_client){.next = *bucket, .hash = hash, .references = 1, .figures = &clients->others};
    client->name = memcpy(client + 1, name, length + 1);
    *bucket = client;
    cs_list_push_back(&clients->all, &client->link);
    bind_rule(clients, client);
    if (deserves_figures(clients, client)) {
        clients->tracked++;
        client->figures = &client->own_figures;
        cs_text_copy(client->figures->name, sizeof client->figures->name, name);
    }
    return client;
}

void cs_client_drop(cs_pool *pool, cs_client *client) {
    if (client->figures == &client->own_figures || --client->references > 0)
        return;
    cs_client **place = &pool->clients.buckets[client->hash % CS_CLIENT_BUCKETS];
    while (*place != client)
        place = &(*place)->next;
    *place = client->next;
    cs_list_remove(&client->link);
    free(client);
}

size_t cs_pool_clients(const cs_pool *pool, cistern_client_info *out, size_t capacity) {
    size_t count = 0;
    CS_EACH(link, &pool->clients.all) {
        const cs_client *client = CS_CONTAINER(link, cs_client, link);
        if (client->figures == &client->own_figures)
            cs_sized_store(out, capacity, count++, &client->own_figures, sizeof *out);
    }
    const cistern_client_info *others = &pool->clients.others;
    if (others->acquired || others->rejected || others->timeouts || others->waiting)
        cs_sized_store(out, capacity, count++, others, sizeof *out);
    return count;
}
