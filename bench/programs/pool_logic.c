/* Times the pool's logic alone, with no lock, clock or socket: pool_logic NAMES WAITERS SECONDS. */
#include <stdio.h>
#include <stdlib.h>

#include "pool/pool.h"

enum {
    BATCH = 100000,
    NAME_SIZE = 24
};

static cs_time now;

/* Returns the last waiter that was answered, or NULL. */
static cs_waiter *carry_out(cs_pool *pool) {
    cs_waiter *answered = NULL;
    for (cs_effect effect; cs_pool_next_effect(pool, &effect);) {
        if (effect.kind == CS_EFFECT_CONNECT)
            cs_pool_connected(pool, effect.slot, NULL, now);
        else
            answered = effect.waiter;
    }
    return answered;
}

static cs_pool *make_pool(char (*names)[NAME_SIZE], long count) {
    cistern_options *options = cistern_options_new();
    cistern_options_set(options, "max", "1", NULL);
    cistern_options_set(options, "max_lifetime", "false", NULL);
    for (long i = 0; i < count; i++) {
        (void)snprintf(names[i], NAME_SIZE, "client %d", (int)i);
        cistern_options_set_client(options, names[i], "max", "5", NULL);
    }
    cs_pool *pool = cs_pool_new(options, sizeof(cs_slot), NULL, 1, now, NULL);
    cistern_options_free(options);
    return pool;
}

int main(int count, char **arguments) {
    static char names[1000][NAME_SIZE];
    static cs_waiter waiters[4001];
    if (count != 4)
        return 2;
    long name_count = strtol(arguments[1], NULL, 10), queued = strtol(arguments[2], NULL, 10);
    if (name_count < 0 || name_count > (long)CS_COUNT(names) || queued < 0 ||
        queued >= (long)CS_COUNT(waiters))
        return 2;
    cs_pool *pool = make_pool(names, name_count);
    cs_pool_tick(pool, now);
    carry_out(pool);
    for (long i = 0; i <= queued; i++) {
        waiters[i] = (cs_waiter){.client = name_count ? names[i % name_count] : NULL, .deadline = CS_NEVER};
        cs_pool_acquire(pool, &waiters[i], now);
    }

    cs_waiter *holder = waiters;
    long pairs = 0, name = 0;
    cs_time started = cs_now(), ends = started + cs_from_seconds(strtod(arguments[3], NULL));
    do {
        for (int i = 0; i < BATCH; i++) {
            cs_waiter *caller = holder;
            cs_pool_release(pool, caller->slot, true, now += CS_MICROSECOND);
            holder = carry_out(pool);
            name = name + 1 < name_count ? name + 1 : 0;
            caller->client = name_count ? names[name] : NULL;
            if (cs_pool_acquire(pool, caller, now += CS_MICROSECOND))
                holder = caller;
            if (!holder || !holder->slot)
                return 1;
        }
        pairs += BATCH;
    } while (cs_now() < ends);
    printf("count=%ld seconds=%f wrong=0\n", pairs, cs_to_seconds(cs_now() - started));
    cs_pool_free(pool);
    return 0;
}
