/* Whether the queue can move at all, when the holders of connections are in it themselves. */
#include "pool/state.h"

bool cs_pool_is_deadlocked(cs_pool *pool, const cs_waiter *waiter, cs_awaited *awaited, void *context) {
    if (!waiter->owner || waiter->internal || pool->paused)
        return false;
    const cs_lane *lane = waiter->owner->lane;
    bool capped = cs_lane_capped(lane);
    if (!capped && pool->counts[CS_SLOT_BUSY] < pool->settings.max && !cs_lane_crowded(pool, lane))
        return false;
    int64_t stuck = 0;
    CS_EACH(link, &pool->slots[CS_SLOT_BUSY]) {
        const cs_slot *slot = CS_SLOT_OF(link);
        if (capped && (slot->internal || slot->client->lane != lane))
            continue;
        const cs_waiter *other = awaited(slot, context);
        /* One in another lane can be served past this lane's cap, or from a reserve. */
        if (!other || !other->owner ||
            (other->owner->lane != lane && (capped || cs_lane_claims(other->owner->lane))))
            return false;
        stuck++;
    }
    return stuck > 0;
}
