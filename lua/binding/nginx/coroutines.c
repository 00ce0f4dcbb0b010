/* No API gives this, so it reads ngx_http_lua_co_ctx_t, as of lua-nginx-module 0.10.20 to 0.10.32. The start
 * of that is fixed. The flags lie after fields that vary with the build, and are looked for. */
#include "binding/nginx/coroutines.h"

#include <dlfcn.h>

struct csl_coroutine {
    void *data; /* what it waits for */
    lua_State *state;
    csl_coroutine *parent; /* that resumed or spawned it */
    void *zombies, **last_zombie;
    void (*cleanup)(void *coroutine); /* ends its wait */
    void *subrequest_statuses;
};

typedef struct {
    int reference;
    unsigned is_awaited : 1, status : 3, is_flushing : 1, is_light_thread : 1;
    unsigned others : 10;
    unsigned stamp : 16; /* unused by nginx, and zeroed for each handler */
} flags;

/* ngx_list_t. A handler's record follows a pointer to the list of its other coroutines. */
typedef struct list_part {
    char *items;
    uintptr_t count;
    struct list_part *next;
} list_part;

typedef struct {
    list_part *last, first;
    size_t item_size;
} list;

enum {
    RUNNING,
    SUSPENDED,
    NORMAL, /* it has resumed another */
    DEAD,
    ZOMBIE
};

enum {
    DEEPEST = 256 /* a light thread can resume the coroutine that spawned it, so parents can form a circle */
};

static void *(*context_of)(lua_State *L);
static size_t flags_at;

static csl_coroutine *handler_of(const csl_coroutine *coroutine) {
    for (int left = DEEPEST; left > 0 && coroutine->parent; left--)
        coroutine = coroutine->parent;
    return (csl_coroutine *)coroutine;
}

/* NULL once nginx has dropped them. */
static const list *coroutines_of(const csl_coroutine *handler) {
    return ((const list *const *)handler)[-1];
}

static size_t find_flags(const csl_coroutine *made, size_t size) {
    for (size_t at = sizeof *made; at + sizeof(flags) <= size; at += sizeof(int)) {
        const flags *found = (const flags *)((const char *)made + at);
        if (found->reference == LUA_NOREF)
            return found->status == SUSPENDED && !found->stamp ? at : 0;
    }
    return 0;
}

bool csl_learn_coroutines(lua_State *L, lua_State *fresh) {
    *(void **)&context_of = dlsym(RTLD_DEFAULT, "lua_getexdata2");
    const csl_coroutine *made = context_of ? context_of(fresh) : NULL;
    if (!made || made->state != fresh || made->last_zombie != &made->zombies || !context_of(L))
        return false;
    const list *all = coroutines_of(handler_of(context_of(L)));
    if (all && all->last->items + (all->last->count - 1) * all->item_size == (const char *)made)
        flags_at = find_flags(made, all->item_size);
    return flags_at != 0;
}

csl_coroutine *csl_coroutine_of(lua_State *L) {
    csl_coroutine *coroutine = flags_at ? context_of(L) : NULL;
    return coroutine && coroutine->state == L ? coroutine : NULL;
}

bool csl_is_foreign_coroutine(lua_State *L) {
    return flags_at && !csl_coroutine_of(L);
}

static flags *flags_of(const csl_coroutine *coroutine) {
    return (flags *)((char *)coroutine + flags_at);
}

static bool is_dead(const csl_coroutine *coroutine) {
    return flags_of(coroutine)->status >= DEAD;
}

static bool is_thread(const csl_coroutine *coroutine) {
    return !coroutine->parent || flags_of(coroutine)->is_light_thread;
}

static csl_coroutine *thread_of(const csl_coroutine *coroutine) {
    while (!is_thread(coroutine))
        coroutine = coroutine->parent;
    return (csl_coroutine *)coroutine;
}

/* A handler that has returned lasts until its light threads have. */
static bool is_over(const csl_coroutine *handler) {
    const list *all = is_dead(handler) ? coroutines_of(handler) : NULL;
    for (const list_part *part = all ? &all->first : NULL; part; part = part->next) {
        for (size_t i = 0; i < part->count; i++) {
            const flags *other = flags_of((const csl_coroutine *)(part->items + i * all->item_size));
            if (other->is_light_thread && (other->status == RUNNING || other->status == NORMAL))
                return false;
        }
    }
    return is_dead(handler);
}

csl_owner csl_owner_of(lua_State *L) {
    static unsigned stamps;
    csl_coroutine *coroutine = csl_coroutine_of(L);
    if (!coroutine)
        return (csl_owner){0};
    csl_coroutine *handler = handler_of(coroutine);
    if (!flags_of(handler)->stamp)
        flags_of(handler)->stamp = 1 + stamps++ % UINT16_MAX;
    return (csl_owner){coroutine, handler, flags_of(handler)->stamp};
}

bool csl_owner_has_ended(const csl_owner *owner) {
    if (!owner->coroutine)
        return false;
    if (flags_of(owner->handler)->stamp != owner->stamp)
        return true;
    for (const csl_coroutine *at = owner->coroutine; !is_dead(at); at = at->parent) {
        /* One that has yielded can be resumed by any thread, for as long as its handler lasts. */
        if (flags_of(at)->status == SUSPENDED)
            return is_dead(thread_of(at)) && is_over(owner->handler);
        if (is_thread(at))
            return false;
    }
    return true;
}

bool csl_thread_has_ended(const csl_coroutine *coroutine) {
    return is_dead(thread_of(coroutine));
}

/* nginx leaves `is_awaited` set once another thread has ended the wait, so the parent must also be idle. */
static bool awaits(const csl_coroutine *thread, const csl_coroutine *child) {
    for (int left = DEEPEST; left > 0 && child != thread; left--) {
        if (!child->parent || !flags_of(child)->is_awaited || thread_of(child->parent)->cleanup)
            return false;
        child = thread_of(child->parent);
    }
    return child == thread;
}

csl_relation csl_relation_of(const csl_coroutine *other, const csl_coroutine *waiter,
                             bool in_its_subrequest) {
    const csl_coroutine *thread = thread_of(other), *own = thread_of(waiter), *receiver = thread;
    if (thread == own)
        return CSL_SAME_THREAD;
    /* What a thread returns goes to its parent. */
    for (int left = DEEPEST; left > 0 && is_dead(receiver) && receiver->parent; left--)
        receiver = thread_of(receiver->parent);
    if (is_dead(receiver))
        return is_over(handler_of(receiver)) ? CSL_ENDED_HANDLER : CSL_APART;
    if (receiver == own)
        return CSL_ENDED_THREAD;
    bool captures = in_its_subrequest && !receiver->cleanup &&
                    (receiver == thread ? other : receiver)->subrequest_statuses;
    return captures || awaits(receiver, own) ? CSL_AWAITS_IT : CSL_APART;
}

static void on_thread_dropped(void *thread) {
    csl_guard *guard = ((csl_coroutine *)thread)->data;
    csl_end_wait(guard);
    guard->dropped(guard);
}

/* A thread that has resumed a coroutine waits for nothing itself, so its own clean-up is free. */
void csl_guard_wait(csl_guard *guard, lua_State *L) {
    guard->waiter = csl_coroutine_of(L);
    if (!guard->waiter || is_thread(guard->waiter))
        return;
    csl_coroutine *thread = guard->thread = thread_of(guard->waiter);
    guard->data = thread->data;
    guard->cleanup = thread->cleanup;
    thread->data = guard;
    thread->cleanup = on_thread_dropped;
}

void csl_end_wait(csl_guard *guard) {
    csl_coroutine *waiter = guard->waiter, *thread = guard->thread;
    if (waiter && waiter->cleanup && waiter->data == guard->semaphore) {
        waiter->cleanup(waiter);
        waiter->cleanup = NULL;
    }
    if (thread && thread->data == guard) {
        thread->data = guard->data;
        thread->cleanup = guard->cleanup;
    }
    guard->waiter = guard->thread = NULL;
}
