#include "replicas/relay.h"

#include <string.h>

#include "engine/credentials.h"
#include "engine/dispatch.h"
#include "engine/outbox.h"
#include "options/options.h"

#define BIT(type) (1U << CISTERN_EVENT_##type)
#define ABOUT_CALLERS                                                                                        \
    (BIT(ACQUIRE) | BIT(RELEASE) | BIT(TIMEOUT) | BIT(REJECTED) | BIT(LEAK) | BIT(SLOW_QUERY) |              \
     BIT(NOTICE) | BIT(VIOLATION))

enum {
    MOST_FIELDS = 16,
    LEAST_SHARE = 2 /* one of them is the watcher's */
};

/* Reserves that do not fit its sizes must not keep the other rules from it, so the primary's are a last
 * resort. */
void cs_relay_decisions(cistern_pool *pool, const cs_replica *replica, size_t index) {
    cs_lock(pool);
    cistern_options *decided = cs_options_merge(cs_pool_decided(pool->logic), NULL);
    cs_unlock(pool);
    bool is_taken = !decided;
    for (int tries = 0; tries < 2 && !is_taken; tries++) {
        cistern_options *own = cs_options_for_replica(decided);
        if (!own)
            break;
        cistern_options_withdraw_others(own);
        bool is_ready = tries > 0 ||
                        (cistern_options_unset(own, "min", NULL) && cistern_options_unset(own, "max", NULL) &&
                         cs_replica_set_sizes(own, decided, replica->name, index, NULL));
        is_taken = is_ready && cistern_pool_decide(replica->route.pool, own, "the primary's policy", NULL);
        cistern_options_free(own);
    }
    cistern_options_free(decided);
}

void cs_relay_budget(cistern_pool *pool, const cs_replica *replica) {
    cistern_pool *own = replica->route.pool;
    cs_lock(pool);
    bool is_budgeted = cs_pool_is_budgeted(pool->logic);
    cs_fleet fleet = {.members = cs_pool_fleet(pool->logic)->members, .total = pool->settings->budget_total};
    cs_unlock(pool);
    fleet.share = fleet.members > 0 && fleet.total / fleet.members > LEAST_SHARE ? fleet.total / fleet.members
                                                                                 : LEAST_SHARE;
    cs_lock(own);
    const cs_fleet *old = cs_pool_fleet(own->logic);
    if (is_budgeted != cs_pool_is_budgeted(own->logic) ||
        (is_budgeted && (old->members != fleet.members || old->total != fleet.total)))
        cs_pool_set_fleet(own->logic, is_budgeted ? &fleet : NULL, "the primary's budget", cs_now());
    cs_unlock_and_dispatch(own);
}

void cs_relay_login(cistern_pool *pool, cistern_pool *borrower, cs_loan *loan) {
    uint64_t begun = cistern_pool_begin_fetch(borrower);
    loan->fetch = begun ? begun : loan->fetch;
    cs_lock(borrower);
    bool was_refused = begun && borrower->credentials.login && borrower->credentials.login->refused;
    cs_unlock(borrower);

    cs_login *login = NULL;
    cs_lock(pool);
    if (was_refused && loan->given)
        cs_doubt_login_locked(pool, loan->given);
    if (loan->fetch)
        cs_take_login_locked(pool, &login);
    bool is_outdated =
        !loan->fetch && loan->given && pool->credentials.login && loan->given != pool->credentials.login;
    cs_unlock_and_dispatch(pool);

    /* It is told when the primary has others, so it need not know when these expire. */
    if (login) {
        cistern_credentials given = CISTERN_INIT(cistern_credentials, .user = cs_login_get(login, "user"),
                                                 .password = cs_login_get(login, "password"));
        cistern_pool_end_fetch(borrower, loan->fetch, &given, NULL);
        cs_login_unref(loan->given);
        *loan = (cs_loan){.given = login};
    } else if (is_outdated) {
        cs_lock(borrower);
        cs_renew_login_locked(borrower, cs_now());
        cs_wake_manager_locked(borrower, 0);
        cs_unlock_and_dispatch(borrower);
    }
}

void cs_relay_events(cistern_pool *pool, const cs_replica *replica, cistern_events *events) {
    cs_lock(pool);
    uint32_t wanted = pool->event_mask & ABOUT_CALLERS;
    cs_unlock(pool);
    cistern_events_select(events, wanted);
    for (const cistern_event *event; (event = cistern_events_next(events));) {
        cistern_field fields[MOST_FIELDS] = {{"replica", replica->name, 0}};
        size_t count = event->count < MOST_FIELDS ? event->count : MOST_FIELDS - 1;
        memcpy(fields + 1, event->fields, count * sizeof *fields);
        cistern_pool_emit(pool, event->type, fields, count + 1);
    }
}
