/* The hooks by which the engine reaches what is built on it, such as a listener or a budget's member.
 *
 * An addon has a thread of its own. It is in the pool's `addons` while that runs, and a closing pool waits
 * for it to leave. Unlike an attachment, it works under the pool's lock, and there may be many of a kind.
 */
#ifndef CS_ENGINE_ADDON_H
#define CS_ENGINE_ADDON_H

#include "base/list.h"

typedef struct cs_addon cs_addon;

typedef struct {
    bool needs_connection;                 /* a closing pool keeps one for it: see cs_update_linger_locked */
    void (*close_locked)(cs_addon *addon); /* the pool has begun to close */
    void (*in_child)(cs_addon *addon);     /* or NULL: a fork has left it with no thread */
} cs_addon_hooks;

struct cs_addon {
    const cs_addon_hooks *hooks;
    cs_link link;
};

static inline cs_addon *cs_addon_at(cs_link *link) {
    return CS_CONTAINER(link, cs_addon, link);
}

#endif
