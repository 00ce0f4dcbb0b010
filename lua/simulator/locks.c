/* Tells policies of the modelled database's lock waits, as the live runner's query would. */
#include "base/text.h"
#include "simulator/world.h"

#include <math.h>

#define FRESH_FOR CS_SECOND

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
    blocker->pid = (int)(world->scenario->incident_count + 1) + (int)(row - world->database.rows.all);
    blocker->ours = true;
    blocker->age = cs_to_seconds(world->now - row->locked_at);
    blocker->blocking_for = fmin(blocker->age, cs_to_seconds(world->now - first_waiter->blocked_at));
    cs_text_copy(blocker->lock, sizeof blocker->lock, "transactionid");
    cs_text_copy(blocker->mode, sizeof blocker->mode, "ExclusiveLock");
    cs_text_copy(blocker->relation, sizeof blocker->relation, first_waiter->kind->table);
}

static int64_t *blocked_by(const csl_world *world, const csl_transaction *waiter) {
    return &world->blocked_by[waiter->table_lock - world->scenario->incidents];
}

static void add_table_holder(csl_world *world, const csl_transaction *first_waiter) {
    const csl_incident *lock = first_waiter->table_lock;
    csl_blocker *blocker = add_blocker(&world->locks, *blocked_by(world, first_waiter));
    *blocked_by(world, first_waiter) = 0;
    if (!blocker)
        return;
    blocker->pid = (int)(lock - world->scenario->incidents) + 1;
    blocker->age = cs_to_seconds(world->now - world->origin - lock->from);
    blocker->blocking_for = cs_to_seconds(world->now - first_waiter->blocked_at);
    cs_text_copy(blocker->lock, sizeof blocker->lock, "relation");
    cs_text_copy(blocker->mode, sizeof blocker->mode, "AccessExclusiveLock");
    cs_text_copy(blocker->relation, sizeof blocker->relation, lock->table ? lock->table : "");
}

static void read_locks(csl_world *world) {
    csl_locks *locks = &world->locks;
    *locks = (csl_locks){.time = world->scenario->start + cs_to_seconds(world->now - world->origin)};
    CS_EACH(link, &world->database.blocked) {
        const csl_transaction *waiter = CS_CONTAINER(link, csl_transaction, blocked_link);
        if (locks->waiting++ == 0)
            locks->longest = cs_to_seconds(world->now - waiter->blocked_at);
        if (waiter->step == CSL_STEP_TABLE_LOCK)
            ++*blocked_by(world, waiter);
        else if (waiter->row->waiters.next == &waiter->row_link)
            add_row_holder(world, waiter);
    }
    CS_EACH(link, &world->database.blocked) {
        const csl_transaction *waiter = CS_CONTAINER(link, csl_transaction, blocked_link);
        if (waiter->step == CSL_STEP_TABLE_LOCK && *blocked_by(world, waiter) > 0)
            add_table_holder(world, waiter);
    }
}

/* The question needs a server that answers, and a connection: one that is free, one that comes back while it
 * waits, or room for one more. */
static bool can_ask(const csl_process *process, const cistern_stats *stats) {
    const csl_world *world = process->world;
    const csl_incident *stall = world->database.incidents.all.lock;
    if (stall && !stall->table && world->now < world->origin + stall->to)
        return false;
    int64_t room = world->scenario->max_connections;
    return stats->idle > 0 || world->now - process->released_at < FRESH_FOR ||
           (stats->total < stats->limit && (stats->fleet_total == 0 || stats->total < stats->fleet_share) &&
            (room == 0 || world->sessions < room));
}

const csl_locks *csl_process_locks(csl_process *process, const cistern_stats *stats) {
    csl_world *world = process->world;
    if (!world->scenario->models_locks || !can_ask(process, stats))
        return NULL;
    if (world->now >= world->locks_stale_at) {
        world->locks_stale_at = world->now + FRESH_FOR;
        read_locks(world);
    }
    return &world->locks;
}
