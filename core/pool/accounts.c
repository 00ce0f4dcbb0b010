/* What a caller is counted under.
 *
 * A name for each user or address says nothing of the work, and would make every caller a kind that holds
 * nothing. So once names are many, a client counts by its name only if a rule has that name, or it has
 * several callers at once. The rest count by their statement or place, as unnamed callers do.
 */
#include <string.h>

#include "pool/state.h"

#define STAYS_HEAVY (10 * CS_SECOND)
enum {
    FEW_NAMES = 32,
    HEAVY = 4 /* callers at once */
};

static bool counts_by_name(const cs_pool *pool, cs_client *client) {
    if (client == &pool->clients.unnamed)
        return false;
    if (client->entry.references >= HEAVY)
        client->heavy_until = pool->now + STAYS_HEAVY;
    return client->has_own_rule || pool->now < client->heavy_until ||
           (pool->clients.tracked <= FEW_NAMES && client->figures == &client->own_figures);
}

/* "*" gives way to a rule for the statement or place, and any rule to one that denies it. A client that is
 * shut out stays so. */
void cs_account_bind(cs_account *account) {
    cs_lane *lane = account->client->lane;
    const cs_rule *rule = lane->rule;
    cs_group *own = account->work->group;
    bool gives_way =
        own && !rule->deny && (own->lane.rule->deny || !*rule->name || strcmp(rule->name, "*") == 0);
    account->lane = gives_way ? &own->lane : lane;
}

bool cs_account_open(cs_pool *pool, cs_waiter *waiter, cistern_error **error) {
    cs_account *account = &waiter->account;
    *account = (cs_account){0};
    if (waiter->internal)
        return true;
    cs_client *client = account->client = cs_client_find(pool, waiter->client, error);
    if (!client)
        return false;
    cs_name work = waiter->work ? cs_name_of(waiter->work, strlen(waiter->work)) : (cs_name){"", 0, 0};
    bool by_name = counts_by_name(pool, client);
    account->kind = cs_kind_find(pool, by_name ? client->entry.name : work, by_name);
    work.hash ^= waiter->variant;
    cs_kind_arrive(account->kind, work.hash, pool->now);
    account->work = cs_work_find(pool, work);
    /* A name that is seen once may be one of many. */
    if (by_name && (client->has_called || client->has_own_rule))
        account->work = cs_work_part(pool, account->work, client, NULL);
    client->has_called = true;
    account->work->shares = waiter->share_key != NULL;
    account->work->tables |= waiter->tables;
    cs_account_bind(account);
    if (waiter->key)
        account->key = cs_key_find(pool, waiter->key, waiter->key_length, error);
    return !waiter->key || account->key;
}

void cs_account_close(cs_pool *pool, cs_account *account) {
    if (!account->client)
        return;
    account->kind->entry.references--;
    account->work->entry.references--;
    if (account->key)
        cs_key_drop(pool, account->key);
    cs_client_drop(pool, account->client);
    *account = (cs_account){0};
}
