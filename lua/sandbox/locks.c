#include "sandbox/locks.h"

#include "common/fields.h"

static void push_blocker(lua_State *L, const csl_blocker *blocker) {
    lua_createtable(L, 0, 12);
    if (blocker->pid > 0)
        csl_set_integer(L, "pid", blocker->pid);
    csl_set_integer(L, "blocked", blocker->blocked);
    csl_set_integer(L, "blocked_ours", blocker->blocked_ours);
    csl_set_boolean(L, "ours", blocker->ours);
    if (blocker->age >= 0)
        csl_set_number(L, "age", blocker->age);
    if (blocker->idle_for >= 0)
        csl_set_number(L, "idle_for", blocker->idle_for);
    csl_set_number(L, "blocking_for", blocker->blocking_for);
    csl_set_text(L, "lock", blocker->lock);
    csl_set_text(L, "mode", blocker->mode);
    csl_set_text(L, "relation", blocker->relation);
    csl_set_text(L, "application", blocker->application);
    csl_set_text(L, "user", blocker->user);
    csl_set_text(L, "state", blocker->state);
    csl_set_text(L, "statement", blocker->statement);
}

void csl_push_locks(lua_State *L, const csl_locks *locks) {
    lua_createtable(L, 0, 4);
    csl_set_number(L, "time", locks->time);
    csl_set_integer(L, "waiting", locks->waiting);
    csl_set_number(L, "longest", locks->longest);
    lua_createtable(L, locks->blocker_count, 0);
    for (int i = 0; i < locks->blocker_count; i++) {
        push_blocker(L, &locks->blockers[i]);
        lua_rawseti(L, -2, i + 1);
    }
    lua_setfield(L, -2, "blockers");
}
