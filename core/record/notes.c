#include "record/notes.h"

#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "engine/connection.h"
#include "engine/events.h"
#include "engine/lease.h"
#include "options/options.h"

#define ANNOUNCED_FOR (5 * CS_SECOND)
enum {
    MOST_QUEUED = 128 /* of each topic */
};

static cs_notebook *notebook_of(cs_witness *witness) {
    return CS_CONTAINER(witness, cs_notebook, witness);
}

void cs_note_free(cs_note *note) {
    if (note)
        cistern_options_free(note->options);
    free(note);
}

/* In a full queue an earlier note of its type gives way, since the latest says what is in force. */
static cs_note *blank_note(cs_notebook *notebook, cs_note_type type, cs_topic topic) {
    cs_link *link = notebook->queued[topic] < MOST_QUEUED ? &notebook->queue : notebook->queue.prev;
    while (link != &notebook->queue && !(cs_note_at(link)->type == type && cs_note_at(link)->topic == topic))
        link = link->prev;
    if (link == &notebook->queue)
        return calloc(1, sizeof(cs_note));
    cs_list_remove(link);
    notebook->queued[topic]--;
    notebook->skipped++;
    cistern_options_free(cs_note_at(link)->options);
    return memset(cs_note_at(link), 0, sizeof(cs_note));
}

/* Takes `options` over. NULL without memory, and the functions that add to a note take that too. */
static cs_note *begin(cs_notebook *notebook, cs_note_type type, cs_topic topic, cistern_options *options) {
    cs_note *note = blank_note(notebook, type, topic);
    if (!note) {
        cistern_options_free(options);
        notebook->skipped++;
        return NULL;
    }
    note->type = type;
    note->topic = topic;
    note->time = cs_unix_time();
    note->options = options;
    cs_list_push_back(&notebook->queue, &note->link);
    notebook->queued[topic]++;
    return note;
}

static void add_number(cs_note *note, const char *name, double number) {
    if (note)
        note->fields[note->count++] = CS_NUMBER(name, number);
}

/* Text that is too long is cut at a space, since half of an address could not be told for one. */
static void add_text(cs_note *note, const char *name, const char *text) {
    if (!note || !text || !*text)
        return;
    char *copy = note->text + note->used;
    cs_text_copy(copy, (sizeof note->text - note->used) / 2, text);
    if (text[strlen(copy)])
        *(strrchr(copy, ' ') ? strrchr(copy, ' ') : copy) = '\0';
    note->used += strlen(copy) + 1;
    note->fields[note->count++] = (cistern_field){name, copy, 0};
}

/* Of a policy, which may have given other words to record. */
static void add_words(const cs_notebook *notebook, cs_note *note, const char *name, const char *text) {
    const cs_policy_label *label = &notebook->pool->policy;
    bool is_replaced = text && *label->text && strncmp(text, label->text, strlen(label->text)) == 0;
    add_text(note, name, is_replaced ? label->stand_in : text);
}

/* ---- What is in force ---- */

static void hash_option(void *context, const char *client, const char *name, const char *value) {
    uint64_t *hash = context;
    const char *parts[] = {client ? client : "", name ? name : "", value ? value : ""};
    for (size_t i = 0; i < CS_COUNT(parts); i++)
        *hash = *hash * 31 + cs_text_hash(parts[i], strlen(parts[i]));
}

/* Repeats would fill the queue, and be taken for a loss. */
static void note_settings(cs_witness *witness) {
    cs_notebook *notebook = notebook_of(witness);
    cistern_options *configured = cs_pool_configured(notebook->pool->logic);
    if (!configured) {
        notebook->skipped++;
        return;
    }
    uint64_t hash = 1;
    cistern_options_each(configured, hash_option, &hash);
    if (hash == notebook->settings)
        cistern_options_free(configured);
    else if (begin(notebook, CS_NOTE_SETTINGS, CS_TOPIC_SETUP, configured))
        notebook->settings = hash;
}

static void note_policy(cs_witness *witness) {
    cs_notebook *notebook = notebook_of(witness);
    cs_note *note = begin(notebook, CS_NOTE_POLICY, CS_TOPIC_SETUP, NULL);
    add_text(note, "file", notebook->pool->policy.file);
    add_text(note, "hash", notebook->pool->policy.hash);
}

/* A reason tends to have figures that change with every run, so it is not compared. */
static void note_decision(cs_witness *witness, const char *reason) {
    cs_notebook *notebook = notebook_of(witness);
    const cistern_pool *pool = notebook->pool;
    const cistern_options *decided = cs_pool_decided(pool->logic);
    bool is_applied = !cs_pool_is_outranked(pool->logic);
    uint64_t hash = 0;
    if (decided || *pool->policy.window)
        hash_option(&hash, pool->policy.window, is_applied ? "applied" : "", pool->policy.hash);
    if (decided)
        cistern_options_each(decided, hash_option, &hash);
    cistern_options *copy = hash != notebook->decision ? cs_options_merge(decided, NULL) : NULL;
    cs_note *note = copy ? begin(notebook, CS_NOTE_DECISION, CS_TOPIC_DECISIONS, copy) : NULL;
    if (!note)
        return;
    notebook->decision = hash;
    note->is_applied = is_applied;
    memcpy(notebook->window, pool->policy.window, sizeof notebook->window);
    add_words(notebook, note, "reason", reason);
    add_text(note, "window", pool->policy.window);
}

/* A window can open or close with no change of any setting. */
static void note_run_end(cs_witness *witness) {
    const cs_notebook *notebook = notebook_of(witness);
    if (strcmp(notebook->window, notebook->pool->policy.window) != 0)
        note_decision(witness, NULL);
}

static void note_dry_run(cs_witness *witness, const cistern_options *decision, const char *reason) {
    cs_notebook *notebook = notebook_of(witness);
    cistern_options *copy = cs_options_merge(decision, NULL);
    cs_note *note = copy ? begin(notebook, CS_NOTE_DRY_RUN, CS_TOPIC_DECISIONS, copy) : NULL;
    notebook->skipped += !copy;
    add_words(notebook, note, "reason", reason);
    add_text(note, "window", notebook->pool->policy.window);
}

static void note_keys(cs_witness *witness) {
    cs_notebook *notebook = notebook_of(witness);
    cs_pool_each_hot_key(notebook->pool->logic, cs_key_words_learn, &notebook->words);
}

/* ---- Actions ---- */

static bool add_to_kill(cs_notebook *notebook, const cs_action *action) {
    cs_note *last = cs_list_empty(&notebook->queue) ? NULL : cs_note_at(notebook->queue.prev);
    if (!action->is_part || !last || !last->is_part)
        return false;
    last->fields[last->count - 1].number += (double)action->count;
    return true;
}

static void note_action(cs_witness *witness, const cs_action *action) {
    cs_notebook *notebook = notebook_of(witness);
    bool was_announced =
        cs_now() < notebook->announced.until && strcmp(notebook->announced.action, action->name) == 0;
    if (was_announced)
        notebook->announced.until = 0;
    else if (add_to_kill(notebook, action))
        return;
    cs_note *note = begin(notebook, CS_NOTE_ACTION, CS_TOPIC_ACTIONS,
                          action->options ? cs_options_merge(action->options, NULL) : NULL);
    add_text(note, "action", action->name);
    /* An override that was given no reason has its own name for one. */
    bool has_reason = action->reason && strcmp(action->reason, "override") != 0;
    add_text(note, "reason", was_announced ? notebook->announced.reason : has_reason ? action->reason : NULL);
    if (action->options)
        add_number(note, "duration", action->duration);
    if (note && strcmp(action->name, "kill") == 0) {
        add_number(note, "count", (double)action->count);
        note->is_part = action->is_part;
    }
}

/* ---- Events ---- */

typedef struct {
    const cistern_field *fields;
    size_t count;
} event;

static cistern_field field_of(event from, const char *name) {
    for (size_t i = 0; i < from.count; i++)
        if (from.fields[i].name && strcmp(from.fields[i].name, name) == 0)
            return from.fields[i];
    return (cistern_field){0};
}

static const char *text_of(event from, const char *name) {
    const char *text = field_of(from, name).text;
    return text ? text : "";
}

/* A console's action is noted when it takes effect, which is without its reason. */
static void note_announcement(cs_notebook *notebook, event from) {
    cs_text_copy(notebook->announced.action, CISTERN_NAME_SIZE, text_of(from, "action"));
    cs_text_copy(notebook->announced.reason, CS_NOTE_TEXT, text_of(from, "reason"));
    notebook->announced.until = cs_now() + ANNOUNCED_FOR;
}

static void note_resize(cs_notebook *notebook, event from) {
    double min = field_of(from, "min").number, old_min = field_of(from, "old_min").number;
    double max = field_of(from, "max").number, old_max = field_of(from, "old_max").number;
    if (min == old_min && max == old_max)
        return;
    const char *source = text_of(from, "source");
    bool is_manual = strcmp(source, "override") == 0 || strcmp(source, "configure") == 0;
    cs_note *note = begin(notebook, CS_NOTE_RESIZE, is_manual ? CS_TOPIC_SETUP : CS_TOPIC_DECISIONS, NULL);
    add_number(note, "from_min", old_min);
    add_number(note, "from_max", old_max);
    add_number(note, "min", min);
    add_number(note, "max", max);
    add_text(note, "source", source);
    add_words(notebook, note, "reason", text_of(from, "reason"));
}

/* The message names the host and the user, so none of its own words are kept. */
static const char *cause_of(const char *message) {
    static const char *const causes[][2] = {
        {"too many", "the server has too many connections"},
        {"connection slots", "the server has too many connections"},
        {"starting up", "the server is starting"},
        {"recovery", "the server is starting"},
        {"not yet accepting", "the server is starting"},
        {"shutting down", "the server is shutting down"},
        {"authentication", "the login was refused"},
        {"password", "the login was refused"},
        {"pg_hba", "the login was refused"},
        {"not permitted", "the login was refused"},
        {"does not exist", "the database or the role does not exist"},
        {"not currently accepting", "the database takes no connections"},
        {"init_sql", "init_sql failed"},
        {"translate host", "the host's name was not found"},
        {"refused", "the connection was refused"},
        {"No such file", "the connection was refused"},
        {"timed out", "connecting timed out"},
        {"timeout", "connecting timed out"},
        {"unreachable", "the network is unreachable"},
        {"No route", "the network is unreachable"},
        {"read-only", "the server has the wrong role"},
        {"standby", "the server has the wrong role"},
        {"closed the connection", "the server hung up"},
        {"SSL", "TLS failed"},
        {"certificate", "TLS failed"},
    };
    for (size_t i = 0; i < CS_COUNT(causes); i++)
        if (strstr(message, causes[i][0]))
            return causes[i][1];
    return "connecting failed";
}

static void note_down(cs_notebook *notebook, const char *message) {
    add_text(begin(notebook, CS_NOTE_DOWN, CS_TOPIC_OUTAGES, NULL), "cause", cause_of(message));
}

static void note_leak(cs_notebook *notebook, event from) {
    cs_note *note = begin(notebook, CS_NOTE_LEAK, CS_TOPIC_FAULTS, NULL);
    const cs_connection *connection =
        cs_find_connection_locked(notebook->pool, (uint64_t)field_of(from, "id").number);
    add_text(note, "action", text_of(from, "action"));
    /* A lease that was given up earlier has no connection, and that one may have a new holder. */
    if (note && connection && connection->lease && connection->lease->reported)
        note->has_kind = cs_pool_name_kind(notebook->pool->logic, &connection->slot, &note->kind);
}

static void note_event(cs_witness *witness, cistern_event_type type, const cistern_field *fields,
                       size_t count) {
    cs_notebook *notebook = notebook_of(witness);
    event from = {fields, count};
    if (type == CISTERN_EVENT_RESIZE)
        note_resize(notebook, from);
    else if (type == CISTERN_EVENT_ACTION)
        note_announcement(notebook, from);
    else if (type == CISTERN_EVENT_LEAK)
        note_leak(notebook, from);
    else if (type == CISTERN_EVENT_DOWN)
        note_down(notebook, text_of(from, "message"));
    else if (type == CISTERN_EVENT_UP)
        add_number(begin(notebook, CS_NOTE_UP, CS_TOPIC_OUTAGES, NULL), "down_for",
                   field_of(from, "down_for").number);
    else
        add_words(notebook, begin(notebook, CS_NOTE_POLICY_ERROR, CS_TOPIC_FAULTS, NULL), "message",
                  text_of(from, "message"));
}

/* ---- The notebook ---- */

static const cs_witness_hooks hooks = {
    .events = 1U << CISTERN_EVENT_RESIZE | 1U << CISTERN_EVENT_ACTION | 1U << CISTERN_EVENT_LEAK |
              1U << CISTERN_EVENT_DOWN | 1U << CISTERN_EVENT_UP | 1U << CISTERN_EVENT_POLICY_ERROR,
    .event_locked = note_event,
    .action_locked = note_action,
    .decision_locked = note_decision,
    .dry_run_locked = note_dry_run,
    .settings_locked = note_settings,
    .policy_locked = note_policy,
    .run_end_locked = note_run_end,
    .keys_locked = note_keys,
};

void cs_notebook_open_locked(cs_notebook *notebook, cistern_pool *pool) {
    notebook->witness.hooks = &hooks;
    notebook->pool = pool;
    cs_list_init(&notebook->queue);
    cs_set_witness_locked(pool, &notebook->witness);
    note_settings(&notebook->witness);
    if (*pool->policy.file)
        note_policy(&notebook->witness);
    note_decision(&notebook->witness, NULL);
    cistern_stats stats;
    cs_pool_stats(pool->logic, &stats, cs_now());
    if (stats.down)
        note_down(notebook, stats.last_error);
}

uint64_t cs_notebook_collect_locked(cs_notebook *notebook, cs_link *notes) {
    uint64_t skipped = notebook->skipped;
    note_keys(&notebook->witness);
    cs_list_append(notes, &notebook->queue);
    memset(notebook->queued, 0, sizeof notebook->queued);
    notebook->skipped = 0;
    return skipped;
}
