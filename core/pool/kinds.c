/* The figures of each kind. The kind that was called longest ago gives way to a new one. */
#include "base/sized.h"
#include "base/text.h"
#include "pool/state.h"

#define STAYS_MIXED (10 * CS_SECOND)

void cs_kinds_init(cs_kinds *kinds) {
    kinds->others = (cs_kind){.figures.name = CS_OTHERS};
    kinds->tallies = false;
    cs_table_init(&kinds->table);
}

static bool make_room(cs_pool *pool) {
    cs_table *table = &pool->kinds.table;
    if (table->count < CISTERN_MAX_KINDS - 1)
        return true;
    cs_kind *unused = cs_table_first_unused(table);
    if (unused) {
        cs_tally_evict(pool, unused);
        cs_table_remove(table, &unused->entry);
    }
    return unused != NULL;
}

cs_kind *cs_kind_find(cs_pool *pool, cs_name name, bool is_client) {
    cs_table *table = &pool->kinds.table;
    cs_kind *kind = cs_table_find(table, name);
    if (kind) {
        cs_table_touch(table, &kind->entry);
    } else if (make_room(pool) && (kind = cs_table_add(table, name, sizeof *kind))) {
        kind->is_client = is_client;
        kind->figures.since = cs_to_seconds(pool->now);
        cs_text_copy(kind->figures.name, sizeof kind->figures.name, name.length ? name.text : CS_UNNAMED);
    } else {
        kind = &pool->kinds.others;
        kind->entry.references++;
    }
    return kind;
}

void cs_kind_arrive(cs_kind *kind, uint64_t work, cs_time now) {
    if (kind->is_client && kind->figures.arrivals > 0 && work != kind->last_work)
        kind->mixed_until = now + STAYS_MIXED;
    kind->last_work = work;
    kind->figures.arrivals++;
}

static double busy_seconds(const cs_kind *kind, cs_time now) {
    return kind->figures.busy_seconds + (double)(kind->figures.busy * (now - kind->counted_at)) * 1e-9;
}

void cs_kind_add_busy(cs_kind *kind, int change, cs_time now) {
    kind->tally.busy_seconds += (double)(kind->figures.busy * (now - kind->counted_at)) * 1e-9;
    kind->figures.busy_seconds = busy_seconds(kind, now);
    kind->figures.busy += change;
    kind->counted_at = now;
}

static void store(const cs_pool *pool, const cs_kind *kind, cistern_kind_info *out, size_t capacity,
                  size_t index) {
    if (index >= capacity)
        return;
    cistern_kind_info info = kind->figures;
    info.is_client = kind->is_client;
    info.is_mixed = pool->now < kind->mixed_until;
    info.busy_seconds = busy_seconds(kind, pool->now);
    cs_sized_store(out, capacity, index, &info, sizeof info);
}

size_t cs_pool_kinds(cs_pool *pool, cistern_kind_info *out, size_t capacity, cs_time now) {
    cs_advance(pool, now);
    size_t count = 0;
    const cs_link *all = &pool->kinds.table.all;
    for (const cs_link *link = all->prev; link != all; link = link->prev)
        store(pool, CS_ENTRY_OF(link, cs_kind), out, capacity, count++);
    if (pool->kinds.others.figures.arrivals > 0)
        store(pool, &pool->kinds.others, out, capacity, count++);
    return count;
}
