/* Notes of what is done to a pool, taken under its lock and kept until the recorder's thread collects them.
 */
#ifndef CS_RECORD_NOTES_H
#define CS_RECORD_NOTES_H

#include "engine/state.h"
#include "engine/witness.h"
#include "record/scrub.h"

enum {
    CS_NOTE_FIELDS = 6,
    CS_NOTE_TEXT = 1536
};

typedef enum {
    CS_NOTE_SETTINGS,
    CS_NOTE_POLICY,
    CS_NOTE_DECISION,
    CS_NOTE_DRY_RUN,
    CS_NOTE_RESIZE,
    CS_NOTE_ACTION,
    CS_NOTE_DOWN,
    CS_NOTE_UP,
    CS_NOTE_POLICY_ERROR,
    CS_NOTE_LEAK,
    CS_NOTE_TYPES
} cs_note_type;

/* Each has bounds of its own, so that a flood of one crowds out no other. */
typedef enum {
    CS_TOPIC_SETUP,
    CS_TOPIC_DECISIONS,
    CS_TOPIC_ACTIONS,
    CS_TOPIC_OUTAGES,
    CS_TOPIC_FAULTS,
    CS_TOPICS
} cs_topic;

/* Its text is as it was given, and not yet scrubbed. */
typedef struct {
    cs_link link;
    cs_note_type type;
    cs_topic topic;
    double time;
    cistern_options *options; /* or NULL */
    bool is_applied;          /* a decision's */
    bool is_part;             /* see cs_action */
    bool has_kind;
    cs_kind_name kind;
    size_t count, used;
    cistern_field fields[CS_NOTE_FIELDS];
    char text[CS_NOTE_TEXT];
} cs_note;

/* The pool's lock guards all of it. */
typedef struct {
    cs_witness witness;
    cistern_pool *pool;
    cs_link queue;
    size_t queued[CS_TOPICS];
    uint64_t skipped;
    uint64_t settings, decision;    /* hashes of the last, */
    char window[CISTERN_TEXT_SIZE]; /* and the window that was open for that decision */
    /* What a console has announced, and is about to do. */
    struct {
        char action[CISTERN_NAME_SIZE], reason[CS_NOTE_TEXT];
        cs_time until;
    } announced;
    cs_key_words words;
} cs_notebook;

/* `notebook` is zeroed. It starts with the pool's settings, policy and decision. */
void cs_notebook_open_locked(cs_notebook *notebook, cistern_pool *pool);
/* Moves the notes to the end of `notes`, and returns how many were left out since the last time. */
uint64_t cs_notebook_collect_locked(cs_notebook *notebook, cs_link *notes);
void cs_note_free(cs_note *note);

static inline cs_note *cs_note_at(cs_link *link) {
    return CS_CONTAINER(link, cs_note, link);
}

#endif
