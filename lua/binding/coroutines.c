/* No API gives this, so it reads ngx_http_lua_co_ctx_t, as of lua-nginx-module 0.10.20 to 0.10.32. The start
 * of that is fixed. The flags lie after fields that vary with the build, and are looked for. */
#include "binding/coroutines.h"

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

enum {
    RUNNING,
    SUSPENDED,
    NORMAL, /* it has resumed another */
    DEAD,
    ZOMBIE
};

enum {
    FARTHEST_FLAGS = 512,
    DEEPEST = 256 /* a light thread can resume the coroutine that spawned it, so parents can form a circle */
};

static void *(*context_of)(lua_State *L);
static size_t flags_at;

bool csl_learn_coroutines(lua_State *fresh) {
    *(void **)&context_of = dlsym(RTLD_DEFAULT, "lua_getexdata2");
    const csl_coroutine *made = context_of ? context_of(fresh) : NULL;
    if (!made || made->state != fresh || made->last_zombie != &made->zombies)
        return false;
    for (size_t at = sizeof *made; at < FARTHEST_FLAGS && !flags_at; at += sizeof(int)) {
        const flags *found = (const flags *)((const char *)made + at);
        if (found->reference == LUA_NOREF)
            return (flags_at = found->status == SUSPENDED && !found->stamp ? at : 0) != 0;
    }
    return flags_at != 0;
}

bool csl_knows_coroutines(void) {
    return flags_at != 0;
}

csl_coroutine *csl_coroutine_of(lua_State *L) {
    csl_coroutine *coroutine = flags_at ? context_of(L) : NULL;
    return coroutine && coroutine->state == L ? coroutine : NULL;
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

static csl_coroutine *handler_of(const csl_coroutine *coroutine) {
    for (int left = DEEPEST; left > 0 && coroutine->parent; left--)
        coroutine = coroutine->parent;
    return (csl_coroutine *)coroutine;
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
            return is_dead(thread_of(at)) && is_dead(owner->handler);
        if (is_thread(at))
            return false;
    }
    return true;
}

csl_kinship csl_kinship_of(const csl_coroutine *other, const csl_coroutine *waiter) {
    const csl_coroutine *thread = thread_of(other), *own = thread_of(waiter);
    if (thread == own)
        return CSL_SAME_THREAD;
    bool same_handler = handler_of(thread) == handler_of(own);
    if (is_dead(thread))
        return !same_handler && is_dead(handler_of(thread)) ? CSL_ENDED_HANDLER : CSL_ENDED_THREAD;
    if (!same_handler)
        return other->subrequest_statuses && !other->cleanup ? CSL_AWAITS_IT : CSL_APART;
    for (int left = DEEPEST; left > 0 && own != thread && own->parent && flags_of(own)->is_awaited; left--)
        own = thread_of(own->parent);
    return own == thread ? CSL_AWAITS_IT : CSL_APART;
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
