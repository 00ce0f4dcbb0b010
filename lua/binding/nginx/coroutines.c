/* No API gives this, so it reads ngx_http_lua_co_ctx_t, as of lua-nginx-module 0.10.20 to 0.10.32, and
 * ngx_stream_lua_co_ctx_t, as of stream-lua-nginx-module 0.0.14 to 0.0.20. The start of each is fixed. The
 * flags lie after fields that vary with the build, and are looked for.
 *
 * A csl_coroutine is the address of such a record plus its subsystem, for which alignment leaves room.
 */
#include "binding/nginx/coroutines.h"

#include <dlfcn.h>

typedef void (*cleanup)(void *record); /* ends its wait */

typedef struct {
    void *data; /* what it waits for */
    lua_State *state;
    char *parent; /* the record of the one that resumed or spawned it */
    void *zombies;
    union {
        struct {
            void **last_zombie;
            cleanup cleanup;
            void *subrequest_statuses;
        } http;
        struct {
            cleanup cleanup;
        } stream;
    };
} record;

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
static size_t flags_at[CSL_SUBSYSTEMS + 1]; /* 0 until it is known */

static csl_subsystem subsystem_of(const csl_coroutine *coroutine) {
    return (csl_subsystem)((uintptr_t)coroutine % CSL_SUBSYSTEMS);
}

static record *record_of(const csl_coroutine *coroutine) {
    return (record *)((char *)coroutine - subsystem_of(coroutine));
}

static csl_coroutine *coroutine_at(char *address, csl_subsystem subsystem) {
    return address ? (csl_coroutine *)(address + subsystem) : NULL;
}

static csl_coroutine *parent_of(const csl_coroutine *coroutine) {
    return coroutine_at(record_of(coroutine)->parent, subsystem_of(coroutine));
}

static cleanup *cleanup_of(const csl_coroutine *coroutine) {
    record *own = record_of(coroutine);
    return subsystem_of(coroutine) == CSL_HTTP ? &own->http.cleanup : &own->stream.cleanup;
}

static flags *flags_of(const csl_coroutine *coroutine) {
    return (flags *)((char *)record_of(coroutine) + flags_at[subsystem_of(coroutine)]);
}

static csl_coroutine *handler_of(const csl_coroutine *coroutine) {
    for (int left = DEEPEST; left > 0 && parent_of(coroutine); left--)
        coroutine = parent_of(coroutine);
    return (csl_coroutine *)coroutine;
}

/* NULL once nginx has dropped them. */
static const list *coroutines_of(const csl_coroutine *handler) {
    return ((const list *const *)record_of(handler))[-1];
}

static size_t find_flags(const record *made, size_t size) {
    for (size_t at = sizeof *made; at + sizeof(flags) <= size; at += sizeof(int)) {
        const flags *found = (const flags *)((const char *)made + at);
        if (found->reference == LUA_NOREF)
            return found->status == SUSPENDED && !found->stamp ? at : 0;
    }
    return 0;
}

/* A new record has no zombie and no clean-up, and in http points to where the first zombie will go. */
static bool starts_as_known(const record *made, csl_subsystem subsystem) {
    return subsystem == CSL_HTTP ? made->http.last_zombie == &made->zombies
                                 : !made->zombies && !made->stream.cleanup;
}

bool csl_learn_coroutines(lua_State *L, lua_State *fresh) {
    csl_subsystem subsystem = csl_subsystem_of(L);
    *(void **)&context_of = dlsym(RTLD_DEFAULT, "lua_getexdata2");
    const record *made = context_of ? context_of(fresh) : NULL;
    if (!made || made->state != fresh || !starts_as_known(made, subsystem) || !context_of(L))
        return false;
    const list *all = coroutines_of(handler_of(coroutine_at(context_of(L), subsystem)));
    if (all && all->last->items + (all->last->count - 1) * all->item_size == (const char *)made)
        flags_at[subsystem] = find_flags(made, all->item_size);
    return flags_at[subsystem] != 0;
}

static csl_coroutine *find_coroutine(lua_State *L, csl_subsystem subsystem) {
    record *found = context_of(L);
    return found && found->state == L ? coroutine_at((char *)found, subsystem) : NULL;
}

csl_coroutine *csl_coroutine_of(lua_State *L) {
    csl_subsystem subsystem = csl_subsystem_of(L);
    return flags_at[subsystem] ? find_coroutine(L, subsystem) : NULL;
}

bool csl_is_foreign_coroutine(lua_State *L) {
    csl_subsystem subsystem = csl_subsystem_of(L);
    return flags_at[subsystem] && !find_coroutine(L, subsystem);
}

static bool is_dead(const csl_coroutine *coroutine) {
    return flags_of(coroutine)->status >= DEAD;
}

static bool is_thread(const csl_coroutine *coroutine) {
    return !parent_of(coroutine) || flags_of(coroutine)->is_light_thread;
}

static csl_coroutine *thread_of(const csl_coroutine *coroutine) {
    while (!is_thread(coroutine))
        coroutine = parent_of(coroutine);
    return (csl_coroutine *)coroutine;
}

bool csl_is_in_handler(lua_State *L) {
    const csl_coroutine *running = csl_coroutine_of(L);
    return running && !flags_of(thread_of(running))->is_light_thread;
}

int csl_push_resumers(lua_State *L) {
    int count = 0;
    for (const csl_coroutine *at = csl_coroutine_of(L); at && !is_thread(at); count++) {
        at = parent_of(at);
        lua_State *resumer = record_of(at)->state;
        if (!lua_checkstack(L, 1) || !lua_checkstack(resumer, 1))
            break;
        lua_pushthread(resumer);
        lua_xmove(resumer, L, 1);
    }
    return count;
}

/* A handler that has returned lasts until its light threads have. */
static bool is_over(const csl_coroutine *handler) {
    const list *all = is_dead(handler) ? coroutines_of(handler) : NULL;
    for (const list_part *part = all ? &all->first : NULL; part; part = part->next) {
        for (size_t i = 0; i < part->count; i++) {
            const flags *other =
                flags_of(coroutine_at(part->items + i * all->item_size, subsystem_of(handler)));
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
    for (const csl_coroutine *at = owner->coroutine; !is_dead(at); at = parent_of(at)) {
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
        if (!parent_of(child) || !flags_of(child)->is_awaited || *cleanup_of(thread_of(parent_of(child))))
            return false;
        child = thread_of(parent_of(child));
    }
    return child == thread;
}

csl_relation csl_relation_of(const csl_coroutine *other, const csl_coroutine *waiter,
                             bool in_its_subrequest) {
    const csl_coroutine *thread = thread_of(other), *own = thread_of(waiter), *receiver = thread;
    if (thread == own)
        return CSL_SAME_THREAD;
    /* What a thread returns goes to its parent. */
    for (int left = DEEPEST; left > 0 && is_dead(receiver) && parent_of(receiver); left--)
        receiver = thread_of(parent_of(receiver));
    if (is_dead(receiver))
        return is_over(handler_of(receiver)) ? CSL_ENDED_HANDLER : CSL_APART;
    if (receiver == own)
        return CSL_ENDED_THREAD;
    bool captures = in_its_subrequest && !*cleanup_of(receiver) &&
                    record_of(receiver == thread ? other : receiver)->http.subrequest_statuses;
    return captures || awaits(receiver, own) ? CSL_AWAITS_IT : CSL_APART;
}

static void on_thread_dropped(void *thread) {
    csl_guard *guard = ((record *)thread)->data;
    csl_end_wait(guard);
    guard->dropped(guard);
}

/* A thread that has resumed a coroutine waits for nothing itself, so its own clean-up is free. */
void csl_guard_wait(csl_guard *guard, lua_State *L) {
    guard->waiter = csl_coroutine_of(L);
    if (!guard->waiter || is_thread(guard->waiter))
        return;
    csl_coroutine *thread = guard->thread = thread_of(guard->waiter);
    guard->data = record_of(thread)->data;
    guard->cleanup = *cleanup_of(thread);
    record_of(thread)->data = guard;
    *cleanup_of(thread) = on_thread_dropped;
}

void csl_end_wait(csl_guard *guard) {
    csl_coroutine *waiter = guard->waiter, *thread = guard->thread;
    if (waiter && *cleanup_of(waiter) && record_of(waiter)->data == guard->semaphore) {
        (*cleanup_of(waiter))(record_of(waiter));
        *cleanup_of(waiter) = NULL;
    }
    if (thread && record_of(thread)->data == guard) {
        record_of(thread)->data = guard->data;
        *cleanup_of(thread) = guard->cleanup;
    }
    guard->waiter = guard->thread = NULL;
}
