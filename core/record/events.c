#include "record/events.h"

#include <math.h>
#include <string.h>

#include "base/text.h"
#include "options/options.h"

enum {
    MOST_UNWRITTEN = 1 << 20, /* bytes that wait for the disk */
    SKIPPED_EVERY = 60        /* seconds */
};

static const char *const types[CS_NOTE_TYPES] = {
    [CS_NOTE_SETTINGS] = "settings", [CS_NOTE_POLICY] = "policy", [CS_NOTE_DECISION] = "decision",
    [CS_NOTE_DRY_RUN] = "dry_run",   [CS_NOTE_RESIZE] = "resize", [CS_NOTE_ACTION] = "action",
    [CS_NOTE_DOWN] = "down",         [CS_NOTE_UP] = "up",         [CS_NOTE_POLICY_ERROR] = "policy_error",
    [CS_NOTE_LEAK] = "leak",
};

/* Bytes at once, and bytes a second after that. */
static const struct {
    double burst, rate;
} allowances[CS_TOPICS] = {
    [CS_TOPIC_SETUP] = {65536, 32},    [CS_TOPIC_DECISIONS] = {131072, 24}, [CS_TOPIC_ACTIONS] = {65536, 128},
    [CS_TOPIC_OUTAGES] = {65536, 128}, [CS_TOPIC_FAULTS] = {16384, 4},
};

/* ---- One note ---- */

typedef struct {
    cs_lines *out;
    cs_events *events;
    bool is_decision;
    const char *rule; /* the one whose object is open */
} options_writer;

static void write_option(void *context, const char *client, const char *name, const char *value) {
    options_writer *writer = context;
    if (client && client != writer->rule) {
        char scrubbed[CISTERN_NAME_SIZE];
        cs_scrub_rule(&writer->events->aliases, client, scrubbed);
        if (writer->is_decision && !cs_seconds_knows(writer->events->seconds, scrubbed))
            cs_scrub_stray_rule(&writer->events->words, scrubbed);
        cs_lines_put(writer->out, writer->rule ? "}" : "},\"clients\":{");
        cs_json_raw(writer->out, scrubbed, "{");
        writer->rule = client;
    }
    if (client ? name != NULL : cs_option_is_figure(name) && strcmp(name, "record_size") != 0)
        cs_json_text(writer->out, name, value);
}

static void write_options(cs_events *events, const cs_note *note) {
    options_writer writer = {&events->unwritten, events, note->topic == CS_TOPIC_DECISIONS, NULL};
    cs_json_raw(writer.out, "options", "{");
    cistern_options_each(note->options, write_option, &writer);
    cs_lines_put(writer.out, writer.rule ? "}}" : "}");
}

static void write_field(cs_events *events, const cistern_field *field) {
    char text[CS_SCRUBBED_SIZE];
    if (!field->text) {
        cs_json_number(&events->unwritten, field->name, field->number);
        return;
    }
    if (strcmp(field->name, "reason") == 0 || strcmp(field->name, "message") == 0)
        cs_scrub_text(&events->words, field->text, text);
    else
        cs_scrub_name(field->text, text);
    cs_json_text(&events->unwritten, field->name, text);
}

static void write_members(cs_events *events, const cs_note *note) {
    for (size_t i = 0; i < note->count; i++)
        write_field(events, &note->fields[i]);
    if (note->options)
        write_options(events, note);
    if (note->type == CS_NOTE_DECISION)
        cs_json_raw(&events->unwritten, "applied", note->is_applied ? "true" : "false");
    if (note->has_kind) {
        char name[CISTERN_NAME_SIZE];
        cs_scrub_kind(&events->aliases, &note->kind, name);
        cs_json_text(&events->unwritten, "kind", name);
    }
}

static void replace(cs_lines *lines, const char *text, size_t length) {
    cs_lines_cut(lines, 0);
    cs_lines_add(lines, text, length);
}

/* False without memory. */
static bool write_note(cs_events *events, const cs_note *note) {
    cs_lines *out = &events->unwritten;
    size_t start = out->length;
    cs_json_begin(out, types[note->type], note->time);
    size_t members = out->length;
    write_members(events, note);
    size_t length = out->length - members;
    cs_json_end(out);
    bool ok = !out->failed, is_repeat = false;
    if (ok && note->type <= CS_NOTE_DECISION) {
        cs_lines *latest = &events->latest[note->type];
        is_repeat = note->type != CS_NOTE_DECISION && length > 0 && latest->length == length &&
                    memcmp(latest->text, out->text + members, length) == 0;
        replace(latest, out->text + members, length);
    }
    if (!ok || is_repeat)
        cs_lines_cut(out, start);
    events->spent[note->topic] += (double)(out->length - start);
    return ok;
}

/* ---- The rate ---- */

static bool may_write(const cs_events *events, cs_topic topic) {
    return events->spent[topic] < allowances[topic].burst && events->unwritten.length < MOST_UNWRITTEN;
}

static void skip(cs_events *events, cs_note *note) {
    events->skipped += note != NULL;
    cs_note_free(note);
}

static void offer(cs_events *events, cs_note *note, bool insists) {
    skip(events, events->delayed[note->type]);
    events->delayed[note->type] = NULL;
    if ((insists || may_write(events, note->topic)) && write_note(events, note))
        cs_note_free(note);
    else if (note->type <= CS_NOTE_DECISION)
        events->delayed[note->type] = note;
    else
        skip(events, note);
}

static void offer_delayed(cs_events *events, bool insists) {
    for (cs_note_type type = 0; type <= CS_NOTE_DECISION; type++) {
        cs_note *note = events->delayed[type];
        events->delayed[type] = NULL;
        if (note)
            offer(events, note, insists);
    }
}

static void write_skipped(cs_events *events, double time) {
    cs_lines *out = &events->unwritten;
    size_t start = out->length;
    cs_json_begin(out, "skipped", time);
    cs_json_number(out, "count", (double)events->skipped);
    cs_json_end(out);
    if (out->failed) {
        cs_lines_cut(out, start);
    } else {
        events->skipped = 0;
        events->skipped_at = time;
    }
}

void cs_events_add(cs_events *events, cs_link *notes, int64_t seconds, double time, bool is_last) {
    for (cs_topic topic = 0; topic < CS_TOPICS; topic++)
        events->spent[topic] = fmax(events->spent[topic] - allowances[topic].rate * (double)seconds, 0);
    offer_delayed(events, false);
    for (cs_link *link; (link = cs_list_pop_front(notes));)
        offer(events, cs_note_at(link), false);
    if (is_last)
        offer_delayed(events, true);
    bool is_due =
        fabs(time - events->skipped_at) >= SKIPPED_EVERY && events->unwritten.length < MOST_UNWRITTEN;
    if (events->skipped > 0 && (is_last || is_due))
        write_skipped(events, time);
}

/* ---- Files ---- */

void cs_events_repeat(const cs_events *events, cs_lines *out, double time) {
    for (cs_note_type type = 0; type <= CS_NOTE_DECISION; type++) {
        if (events->written[type].length > 0) {
            cs_json_begin(out, types[type], time);
            cs_lines_add(out, events->written[type].text, events->written[type].length);
            cs_json_end(out);
        }
    }
}

void cs_events_commit(cs_events *events) {
    for (cs_note_type type = 0; events->unwritten.length > 0 && type <= CS_NOTE_DECISION; type++)
        replace(&events->written[type], events->latest[type].text, events->latest[type].length);
    cs_lines_cut(&events->unwritten, 0);
}

void cs_events_release(cs_events *events) {
    cs_lines_release(&events->unwritten);
    for (cs_note_type type = 0; type < CS_NOTE_TYPES; type++)
        cs_note_free(events->delayed[type]);
    for (cs_note_type type = 0; type <= CS_NOTE_DECISION; type++) {
        cs_lines_release(&events->latest[type]);
        cs_lines_release(&events->written[type]);
    }
}
