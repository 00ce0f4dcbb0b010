/* Whether a script's words may hold what is as private as statement text: a key, a kind that is a statement
 * or a place, a name from another session, or a parameter's value. A script keeps state, so all that it has
 * been shown counts until it is replaced. It errs toward yes.
 */
#include <ctype.h>
#include <string.h>

#include "base/text.h"
#include "sandbox/runner/state.h"

static bool script_has(const csl_thread *thread, const char *word) {
    const csl_script *script = csl_policy_script(thread->policy);
    return script && strstr(script->text, word);
}

void csl_note_shown(csl_thread *thread, const csl_observation *seen) {
    const csl_lists *lists = &seen->after->lists;
    thread->shown.keys |= lists->key_count > 0;
    for (size_t i = 0; i < lists->kind_count; i++)
        if (!lists->kinds[i].is_client)
            csl_phrases_add(&thread->shown.names, lists->kinds[i].name);
    int count = seen->locks && script_has(thread, "blockers") ? seen->locks->blocker_count : 0;
    for (int i = 0; i < count; i++) {
        const csl_blocker *blocker = &seen->locks->blockers[i];
        const char *without_schema = strrchr(blocker->relation, '.');
        csl_phrases_add(&thread->shown.names, without_schema ? without_schema + 1 : "");
        csl_phrases_add(&thread->shown.names, blocker->relation);
        csl_phrases_add(&thread->shown.names, blocker->statement);
        csl_phrases_add(&thread->shown.names, blocker->application);
        csl_phrases_add(&thread->shown.names, blocker->user);
    }
}

/* A key that the script spells is the name of a field, and not data. */
void csl_note_param(void *context, const char *text, bool is_key) {
    csl_thread *thread = context;
    if (!is_key || !script_has(thread, text))
        csl_phrases_add(&thread->shown.values, text);
}

static bool mentions(const char *text, const char *name) {
    size_t length = strnlen(name, CSL_TELLING_LENGTH);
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

static bool mentions_param(const csl_thread *thread, const char *text, const char *except) {
    return script_has(thread, "params") &&
           (!thread->shown.has_all_values || csl_phrases_occur(&thread->shown.values, text, except));
}

static bool mentions_work(const csl_thread *thread, const char *text) {
    /* A script that reads keys may spell one otherwise, and they are too many to remember. */
    return (thread->shown.keys && script_has(thread, "keys")) ||
           mentions_listed(text, &thread->before.lists) || mentions_listed(text, &thread->after.lists) ||
           mentions_blocker(text, thread->runner) || csl_phrases_occur(&thread->shown.names, text, NULL);
}

/* A word that the script spells is its own, even if a parameter chooses it. */
bool csl_text_is_private(const csl_thread *thread, const char *text) {
    return *text && (mentions_work(thread, text) ||
                     mentions_param(thread, text, csl_policy_script(thread->policy)->text));
}

bool csl_problem_is_private(const csl_thread *thread, const char *problem) {
    const csl_script *script = csl_policy_script(thread->policy);
    if (script && strncmp(problem, script->path, strlen(script->path)) == 0)
        problem += strlen(script->path);
    return *problem && (mentions_work(thread, problem) || mentions_param(thread, problem, NULL));
}

bool csl_rule_is_private(const csl_thread *thread, const char *name) {
    const csl_lists *lists = &thread->after.lists;
    for (size_t i = 0; i < lists->client_count; i++)
        if (strcmp(lists->clients[i].name, name) == 0)
            return false;
    /* It may be for a statement or a place that has not yet had a caller. */
    return strpbrk(name, " :") || mentions_listed(name, lists) ||
           csl_phrases_occur(&thread->shown.names, name, NULL) ||
           mentions_param(thread, name, csl_policy_script(thread->policy)->text);
}

/* ---- For a recording, which does hold kinds ---- */

static bool is_in_word(char c) {
    return isalnum((unsigned char)c) || (c & 0x80);
}

static bool script_spells(const csl_thread *thread, const char *word, size_t length) {
    const char *text = csl_policy_script(thread->policy)->text;
    for (const char *at = text; (at = memmem(at, strlen(at), word, length)); at++) {
        bool follows_format = at - text >= 2 && at[-2] == '%';
        if ((at == text || !is_in_word(at[-1]) || follows_format) && !is_in_word(at[length]))
            return true;
    }
    return false;
}

/* Of text that may hold a key, a name from another session or a parameter's value, however they were spelled,
 * only the script's own words are kept. */
static void keep_own_words(const csl_thread *thread, const char *text, char out[CISTERN_TEXT_SIZE]) {
    const csl_script *script = csl_policy_script(thread->policy);
    cs_text_copy(out, CISTERN_TEXT_SIZE, text);
    if (!script)
        return;
    size_t place = strncmp(out, script->path, strlen(script->path)) == 0 ? strlen(script->path) : 0;
    char *to = out + place + (place ? strspn(out + place, ":0123456789") : 0);
    if (!(thread->shown.keys && script_has(thread, "keys")) && !mentions_param(thread, to, script->text) &&
        !(script_has(thread, "blockers") && mentions_work(thread, to)))
        return;
    for (const char *from = to; *from;) {
        size_t length = 0;
        while (is_in_word(from[length]))
            length++;
        size_t taken = length ? length : 1;
        bool keeps = length == 0 || script_spells(thread, from, length);
        memmove(to, keeps ? from : "?", keeps ? taken : 1);
        to += keeps ? taken : 1;
        from += taken;
    }
    *to = '\0';
}

void csl_record_run(const csl_thread *thread, const char *text) {
    char window[CISTERN_TEXT_SIZE], stand_in[CISTERN_TEXT_SIZE];
    keep_own_words(thread, thread->window, window);
    keep_own_words(thread, text, stand_in);
    cistern_pool_record_run(thread->pool, window, strcmp(text, stand_in) != 0 ? text : NULL, stand_in);
}
