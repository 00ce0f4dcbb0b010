/* Keys. One has an entry while it has a caller. A few that callers have crowded are hot, and keep theirs for
 * a while: the pool shows those, and learns their work apart from that of the other keys. */
#include <stdlib.h>

#include "base/error.h"
#include "base/sized.h"
#include "pool/state.h"

#define STAYS_CROWDED (10 * CS_SECOND)
/* Keys that are all crowded must not take each other's places in turn. */
#define KEEPS_ITS_PLACE CS_SECOND
enum {
    CROWD = 3 /* callers at once */
};

#define HOT_KEY_OF(link) CS_CONTAINER(link, cs_key, hot_link)

void cs_keys_init(cs_keys *keys) {
    cs_list_init(&keys->hot);
    keys->hot_count = 0;
    cs_table_init(&keys->table);
}

void cs_key_drop(cs_pool *pool, cs_key *key) {
    if (--key->entry.references == 0)
        cs_table_remove(&pool->keys.table, &key->entry);
}

static int64_t callers_of(const cs_key *key) {
    return key->entry.references - cs_key_is_hot(key);
}

/* The connections that it holds already would make the other keys' work look stuck. */
static void set_apart(cs_pool *pool, cs_key *key) {
    CS_EACH(link, &pool->slots[CS_SLOT_BUSY]) {
        cs_slot *slot = CS_SLOT_OF(link);
        cs_work *whole = slot->account.work;
        if (slot->account.key != key || whole->of_key)
            continue;
        slot->account.work = cs_work_part(pool, whole, NULL, key);
        cs_work_return(whole, slot);
        cs_work_take(slot->account.work, slot);
    }
}

static void make_hot(cs_pool *pool, cs_key *key) {
    cs_keys *keys = &pool->keys;
    if (!cs_key_is_hot(key) && keys->hot_count == CISTERN_MAX_HOT_KEYS) {
        cs_key *coolest = HOT_KEY_OF(keys->hot.next);
        if (coolest->crowded_until + KEEPS_ITS_PLACE > key->crowded_until &&
            callers_of(key) <= 2 * callers_of(coolest))
            return;
        cs_list_remove(&coolest->hot_link);
        keys->hot_count--;
        cs_key_drop(pool, coolest);
    }
    if (!cs_key_is_hot(key)) {
        key->entry.references++;
        keys->hot_count++;
    }
    cs_list_remove(&key->hot_link);
    cs_list_push_back(&keys->hot, &key->hot_link);
}

static void note_crowd(cs_pool *pool, cs_key *key) {
    bool was_crowded = cs_key_is_crowded(key, pool->now);
    key->crowded_until = pool->now + STAYS_CROWDED;
    make_hot(pool, key);
    if (!was_crowded)
        set_apart(pool, key);
}

cs_key *cs_key_find(cs_pool *pool, const char *text, size_t length, cistern_error **error) {
    if (length > CISTERN_MAX_KEY) {
        cs_fail(error, CISTERN_INVALID, "a key must be at most %d bytes long, and this one has %zu",
                CISTERN_MAX_KEY, length);
        return NULL;
    }
    cs_name name = cs_name_of(text, length);
    cs_key *key = cs_table_find(&pool->keys.table, name);
    if (key) {
        if (callers_of(key) > cs_least(CROWD - 1, pool->settings.max_per_key))
            note_crowd(pool, key);
    } else if ((key = cs_table_add(&pool->keys.table, name, sizeof *key))) {
        key->since = pool->now;
        cs_list_init(&key->line.waiters);
        cs_list_init(&key->hot_link);
    } else {
        cs_fail_memory(error);
    }
    return key;
}

void cs_pool_each_hot_key(const cs_pool *pool, void (*visit)(void *context, const char *key, size_t length),
                          void *context) {
    CS_EACH(link, &pool->keys.hot)
        visit(context, HOT_KEY_OF(link)->entry.name.text, HOT_KEY_OF(link)->entry.name.length);
}

static int hotter_first(const void *a, const void *b) {
    const cs_key *first = *(const cs_key *const *)a, *second = *(const cs_key *const *)b;
    int64_t more = callers_of(first) - callers_of(second);
    if (more == 0)
        more = first->crowded_until - second->crowded_until;
    return (more < 0) - (more > 0);
}

size_t cs_pool_keys(cs_pool *pool, cistern_key_info *out, size_t capacity, cs_time now) {
    cs_advance(pool, now);
    const cs_key *hot[CISTERN_MAX_HOT_KEYS];
    size_t count = 0;
    CS_EACH(link, &pool->keys.hot)
        if (cs_key_is_crowded(HOT_KEY_OF(link), pool->now))
            hot[count++] = HOT_KEY_OF(link);
    qsort((void *)hot, count, sizeof(const cs_key *), hotter_first);
    for (size_t i = 0; i < count && i < capacity; i++) {
        const cs_key *key = hot[i];
        cistern_key_info info = {.key_length = key->entry.name.length,
                                 .since = cs_to_seconds(key->since),
                                 .busy = key->busy,
                                 .waiting = callers_of(key) - key->busy,
                                 .acquired = key->acquired,
                                 .released = key->released,
                                 .refused = key->refused,
                                 .hold_seconds = key->hold_seconds,
                                 .is_full = key->busy >= pool->settings.max_per_key};
        memcpy(info.key, key->entry.name.text, info.key_length);
        cs_sized_store(out, capacity, i, &info, sizeof info);
    }
    return count;
}
