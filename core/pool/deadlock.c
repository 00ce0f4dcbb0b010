/* Whether the queue can move at all, when the holders of connections are in it themselves. */
#include "pool/state.h"

/* Whether each holder of the waiter's key waits in that key's line. */
static bool is_key_deadlocked(cs_pool *pool, const cs_key *key, cs_awaited *awaited, void *context) {
    CS_EACH(link, &pool->slots[CS_SLOT_BUSY]) {
        const cs_slot *slot = CS_SLOT_OF(link);
        if (slot->account.key != key)
            continue;
        const cs_waiter *other = awaited(slot, context);
        if (!other || other->line != &key->line)
            return false;
    }
    return key->admitted == 0;
}

bool cs_pool_is_deadlocked(cs_pool *pool, const cs_waiter *waiter, cs_awaited *awaited, void *context) {
    if (!waiter->queued || waiter->internal || pool->paused)
        return false;
    if (!waiter->line->work && is_key_deadlocked(pool, waiter->account.key, awaited, context))
        return true;
    const cs_lane *lane = waiter->account.lane;
    bool capped = cs_lane_capped(lane);
    if (!capped && pool->counts[CS_SLOT_BUSY] < pool->settings.max && !cs_lane_crowded(pool, lane))
        return false;
    int64_t stuck = 0;
    CS_EACH(link, &pool->slots[CS_SLOT_BUSY]) {
        const cs_slot *slot = CS_SLOT_OF(link);
        if (capped && slot->account.lane != lane)
            continue;
        const cs_waiter *other = awaited(slot, context);
        if (!other || !other->queued || other->internal)
            return false;
        /* One in another lane can be served past this lane's cap, or from a reserve. */
        if (other->account.lane != lane && (capped || cs_lane_claims(other->account.lane)))
            return false;
        stuck++;
    }
    return stuck > 0;
}
