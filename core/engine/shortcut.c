/* A thread's way back to its last connection, past the pool's lock.
 *
 * While a pool is calm, a blocking caller's lease comes with a shortcut. For a moment its thread may then put
 * the lease down and pick it up again under a lock of its own, while the logic sees one long lease. Whoever
 * needs the truth closes the shortcuts first, which counts their turns and releases what lies unused. So a
 * shortcut is never open while a caller waits, and no reading can show one.
 */
#include <stdlib.h>
#include <string.h>

#include "base/process.h"
#include "engine/engine.h"

struct cs_shortcut {
    cs_link link; /* in the pool's list while it is open, under the pool's lock */

    pthread_mutex_t lock; /* the rest. `lease` and `until` are written under the pool's lock too */
    cistern_conn *lease;  /* NULL while it is closed */
    cs_time until;        /* when the connection is due for a look */
    cs_turns turns;
    bool orphaned; /* its thread has ended, so whoever closes it frees it */
};

static _Thread_local cs_shortcut *mine;
static pthread_key_t thread_key;

static void destroy(cs_shortcut *shortcut) {
    pthread_mutex_destroy(&shortcut->lock);
    free(shortcut);
}

static void at_thread_exit(void *pointer) {
    cs_shortcut *shortcut = pointer;
    mine = NULL;
    pthread_mutex_lock(&shortcut->lock);
    shortcut->orphaned = true;
    bool closed = !shortcut->lease;
    pthread_mutex_unlock(&shortcut->lock);
    if (closed)
        destroy(shortcut);
}

/* The lease is the parent's. */
static void in_child(void) {
    mine = NULL;
    pthread_setspecific(thread_key, NULL);
}

__attribute__((constructor)) static void set_up(void) {
    pthread_key_create(&thread_key, at_thread_exit);
    static cs_fork_handler handler = {.in_child = in_child};
    cs_on_fork(CS_FORK_LOOPS, &handler);
}

static cs_shortcut *own_shortcut(void) {
    if (!mine && (mine = calloc(1, sizeof *mine))) {
        pthread_mutex_init(&mine->lock, NULL);
        pthread_setspecific(thread_key, mine);
    }
    return mine;
}

void cs_open_shortcut_locked(cistern_conn *lease, cs_time now) {
    cistern_pool *pool = lease->pool;
    cs_connection *connection = lease->connection;
    if (!connection || lease->notices || lease->overrides || lease->kept ||
        cs_wants(pool, CISTERN_EVENT_ACQUIRE) || cs_wants(pool, CISTERN_EVENT_RELEASE) ||
        !cs_pool_may_stay(pool->logic, &connection->slot, now) || !cs_is_spotless_locked(connection))
        return;
    cs_shortcut *shortcut = own_shortcut();
    if (!shortcut)
        return;
    connection->used = false;
    pthread_mutex_lock(&shortcut->lock);
    /* A thread has one, which may be open in another pool. */
    if (!shortcut->lease) {
        shortcut->lease = lease;
        shortcut->until = connection->heard_at + CS_FRESH;
        shortcut->turns = (cs_turns){.taken = connection->slot.since};
        lease->shortcut = shortcut;
        cs_list_push_back(&pool->shortcuts, &shortcut->link);
    }
    pthread_mutex_unlock(&shortcut->lock);
}

/* It has left the pool's list. */
static void settle_locked(cs_shortcut *shortcut) {
    cistern_conn *lease = shortcut->lease;
    lease->shortcut = NULL;
    pthread_mutex_lock(&shortcut->lock);
    shortcut->lease = NULL;
    cs_turns turns = shortcut->turns;
    bool orphaned = shortcut->orphaned;
    pthread_mutex_unlock(&shortcut->lock);
    if (orphaned)
        destroy(shortcut);
    if (turns.count == 0 && !turns.put_down)
        return;

    cs_time now = cs_now();
    cs_pool_catch_up(lease->pool->logic, &lease->connection->slot, &turns, now);
    if (turns.put_down) {
        cs_end_lease_locked(lease, now);
        free(lease);
    } else {
        lease->used_at = turns.taken;
        lease->reported = false;
        *lease->statement = '\0';
    }
}

void cs_close_shortcut_locked(cistern_conn *lease) {
    cs_list_remove(&lease->shortcut->link);
    settle_locked(lease->shortcut);
}

static cs_shortcut *shortcut_of(cs_link *link) {
    return CS_CONTAINER(link, cs_shortcut, link);
}

void cs_close_shortcuts_locked(cistern_pool *pool) {
    while (!cs_list_empty(&pool->shortcuts))
        settle_locked(shortcut_of(cs_list_pop_front(&pool->shortcuts)));
}

/* The pool that a shortcut is open in keeps it so while that pool's lock is held. */
static cistern_conn *own_lease_locked(const cistern_pool *pool) {
    if (!mine)
        return NULL;
    pthread_mutex_lock(&mine->lock);
    cistern_conn *lease = mine->lease && mine->lease->pool == pool ? mine->lease : NULL;
    pthread_mutex_unlock(&mine->lock);
    return lease;
}

void cs_clear_way_locked(cistern_pool *pool, cs_time now) {
    /* Or each thread that came by would hold on to a connection, and the spare ones would not age out. */
    while (!cs_list_empty(&pool->shortcuts) && shortcut_of(pool->shortcuts.next)->until <= now)
        settle_locked(shortcut_of(cs_list_pop_front(&pool->shortcuts)));
    cistern_conn *own = own_lease_locked(pool);
    if (own)
        cs_close_shortcut_locked(own);
    if (!cs_pool_can_lend(pool->logic, now))
        cs_close_shortcuts_locked(pool);
}

static bool same_text(const char *a, const char *b) {
    return a && b ? strcmp(a, b) == 0 : a == b;
}

cistern_conn *cs_pick_up(const cistern_pool *pool, const cistern_view *view) {
    cs_shortcut *shortcut = mine;
    if (!shortcut || view->internal || view->setting_count > 0)
        return NULL;
    cs_time now = cs_now();
    pthread_mutex_lock(&shortcut->lock);
    cistern_conn *lease = shortcut->lease;
    cs_turns *turns = &shortcut->turns;
    if (lease && lease->pool == pool && turns->put_down && now < shortcut->until &&
        same_text(lease->client, view->client) && same_text(lease->where, view->where))
        *turns = (cs_turns){turns->count + 1, turns->held + turns->put_down - turns->taken, now, 0};
    else
        lease = NULL;
    pthread_mutex_unlock(&shortcut->lock);
    return lease;
}

bool cs_put_down(const cistern_conn *lease) {
    cs_shortcut *shortcut = mine;
    if (!shortcut)
        return false;
    cs_time now = cs_now();
    pthread_mutex_lock(&shortcut->lock);
    bool open = shortcut->lease == lease && now < shortcut->until;
    if (open)
        shortcut->turns.put_down = now;
    pthread_mutex_unlock(&shortcut->lock);
    return open;
}
