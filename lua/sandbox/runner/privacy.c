/* Whether a script's words may hold what is as private as statement text: a key, a kind that is a statement
 * or a place, or a name from another session. Only now, beside the sample, can that be told. It errs toward
 * yes.
 */
#include <string.h>

#include "sandbox/runner/state.h"

enum {
    TELLING_LENGTH = 16 /* a script may cut a name short, and so may the room for its words */
};

static bool mentions(const char *text, const char *name) {
    size_t length = strnlen(name, TELLING_LENGTH);
    return length > 0 && memmem(text, strlen(text), name, length);
}

static bool mentions_listed(const char *text, const csl_lists *lists) {
    bool found = false;
    for (size_t i = 0; i < lists->kind_count && !found; i++)
        found = !lists->kinds[i].is_client && mentions(text, lists->kinds[i].name);
    for (size_t i = 0; i < lists->key_count && !found; i++)
        found = mentions(text, lists->keys[i].key);
    return found;
}

static bool mentions_blocker(const char *text, csl_runner *runner) {
    csl_locks locks;
    int count = csl_lock_watch_read(runner, &locks) ? locks.blocker_count : 0;
    bool found = false;
    for (const csl_blocker *blocker = locks.blockers; blocker < locks.blockers + count && !found; blocker++)
        found = mentions(text, blocker->statement) || mentions(text, blocker->relation) ||
                mentions(text, blocker->application) || mentions(text, blocker->user);
    return found;
}

bool csl_text_is_private(const csl_thread *thread, const char *text) {
    /* A script that reads keys may spell one otherwise, or remember it after it has left the sample. */
    const csl_script *script = csl_policy_script(thread->policy);
    return *text && ((thread->has_shown_keys && script && strstr(script->text, "keys")) ||
                     mentions_listed(text, &thread->before.lists) ||
                     mentions_listed(text, &thread->after.lists) || mentions_blocker(text, thread->runner));
}

bool csl_rule_is_private(const csl_thread *thread, const char *name) {
    const csl_lists *lists = &thread->after.lists;
    for (size_t i = 0; i < lists->client_count; i++)
        if (strcmp(lists->clients[i].name, name) == 0)
            return false;
    /* It may be for a statement or a place that has not yet had a caller. */
    return strpbrk(name, " :") || mentions_listed(name, lists);
}
