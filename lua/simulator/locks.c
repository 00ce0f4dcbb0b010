/* Tells policies of the modelled database's lock waits, as the live runner's query would. */
#include "base/text.h"
#include "simulator/world.h"

#include <math.h>

#define FRESH_FOR CS_SECOND

static bool models_locks(const csl_scenario *scenario) {
    bool any = scenario->lock_count > 0;
    for (size_t i = 0; i < scenario->kind_count && !any; i++)
        any = scenario->kinds[i].locks_row;
    return any;
}

/* Returns its place among the blockers, filled with zeros, or NULL if enough others block as many. */
static csl_blocker *add_blocker(csl_locks *locks, int64_t blocked) {
    int at = locks->blocker_count;
    locks->blocker_count += at < CSL_BLOCKERS;
    for (; at > 0 && locks->blockers[at - 1].blocked < blocked; at--) {
        if (at < CSL_BLOCKERS)
            locks->blockers[at] = locks->blockers[at - 1];
    }
    if (at == CSL_BLOCKERS)
        return NULL;
    csl_blocker *blocker = &locks->blockers[at];
    *blocker = (csl_blocker){.blocked = blocked, .blocked_ours = blocked, .idle_for = -1, .state = "active"};
    return blocker;
}

static void add_row_holder(csl_world *world, const csl_transaction *first_waiter) {
    const csl_row *row = first_waiter->row;
    csl_blocker *blocker = add_blocker(&world->locks, (int64_t)row->waiting);
    if (!blocker)
        return;
    blocker->pid = (int)(world->scenario->lock_count + 1) + (int)(row - world->database.rows.all);
    blocker->ours = true;
    blocker->age = cs_to_seconds(world->now - row->locked_at);
    blocker->blocking_for = fmin(blocker->age, cs_to_seconds(world->now - first_waiter->blocked_at));
    cs_text_copy(blocker->lock, sizeof blocker->lock, "transactionid");
    cs_text_copy(blocker->mode, sizeof blocker->mode, "ExclusiveLock");
    cs_text_copy(blocker->relation, sizeof blocker->relation, first_waiter->kind->table);
}

static void add_table_holder(csl_world *world, const csl_table_lock *lock) {
    int64_t blocked = 0;
    cs_time first = world->now;
    CS_EACH(link, &world->database.blocked) {
        const csl_transaction *waiter = CS_CONTAINER(link, csl_transaction, blocked_link);
        if (waiter->step == CSL_STEP_TABLE_LOCK && waiter->table_lock == lock && blocked++ == 0)
            first = waiter->blocked_at;
    }
    csl_blocker *blocker = blocked > 0 ? add_blocker(&world->locks, blocked) : NULL;
    if (!blocker)
        return;
    blocker->pid = (int)(lock - world->scenario->locks) + 1;
    blocker->age = cs_to_seconds(world->now - world->origin - lock->from);
    blocker->blocking_for = cs_to_seconds(world->now - first);
    cs_text_copy(blocker->lock, sizeof blocker->lock, "relation");
    cs_text_copy(blocker->mode, sizeof blocker->mode, "AccessExclusiveLock");
    cs_text_copy(blocker->relation, sizeof blocker->relation, lock->table ? lock->table : "");
}

const csl_locks *csl_world_locks(csl_world *world) {
    const csl_scenario *scenario = world->scenario;
    csl_locks *locks = &world->locks;
    if (!models_locks(scenario))
        return NULL;
    if (world->now < world->locks_stale_at)
        return locks;
    world->locks_stale_at = world->now + FRESH_FOR;
    *locks = (csl_locks){.time = scenario->start + cs_to_seconds(world->now - world->origin)};
    CS_EACH(link, &world->database.blocked) {
        const csl_transaction *waiter = CS_CONTAINER(link, csl_transaction, blocked_link);
        if (locks->waiting++ == 0)
            locks->longest = cs_to_seconds(world->now - waiter->blocked_at);
        if (waiter->step == CSL_STEP_ROW_LOCK && waiter->row->waiters.next == &waiter->row_link)
            add_row_holder(world, waiter);
    }
    for (size_t i = 0; i < scenario->lock_count; i++)
        add_table_holder(world, &scenario->locks[i]);
    return locks;
}
