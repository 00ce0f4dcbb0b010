/* Notes as lines of JSON, at a bounded rate. Only the recorder's thread uses this. */
#ifndef CS_RECORD_EVENTS_H
#define CS_RECORD_EVENTS_H

#include "record/lines.h"
#include "record/notes.h"
#include "record/seconds.h"

/* It starts zeroed but for `seconds`. */
typedef struct {
    const cs_seconds *seconds;
    cs_lines unwritten;
    cs_aliases aliases;
    cs_key_words words;
    double spent[CS_TOPICS]; /* bytes, less what time has paid back */
    cs_note
        *delayed[CS_NOTE_TYPES]; /* the latest of each type that says what is in force, if it had to wait */
    uint64_t skipped;
    double skipped_at;
    /* The members of the latest settings, policy and decision, and of those that are on the disk. */
    cs_lines latest[CS_NOTE_DECISION + 1], written[CS_NOTE_DECISION + 1];
} cs_events;

/* Adds to `unwritten`, and takes the notes over. `seconds` have passed since the last call. */
void cs_events_add(cs_events *events, cs_link *notes, int64_t seconds, double time, bool is_last);
/* What a new file must repeat. */
void cs_events_repeat(const cs_events *events, cs_lines *out, double time);
/* `unwritten` is on the disk. */
void cs_events_commit(cs_events *events);
void cs_events_release(cs_events *events);

#endif
