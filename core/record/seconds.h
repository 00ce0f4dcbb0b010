/* A second as a packed line, and the lines that name its kinds. Only the recorder's thread uses this. */
#ifndef CS_RECORD_SECONDS_H
#define CS_RECORD_SECONDS_H

#include "record/lines.h"
#include "record/scrub.h"

enum {
    CS_MOST_IDS = 128
};

typedef struct {
    int64_t time, length; /* in whole seconds of the wall clock */
    int64_t min, max, open, busy, waiting, fleet_share, leaked, waiting_at_cap, waiting_for_key;
    bool paused, down, overridden;
    uint64_t opened, connect_errors;
    double open_seconds, connect_seconds;
    size_t count;
    cs_kind_tally kinds[CISTERN_MAX_KINDS];
} cs_second;

typedef struct {
    char name[CISTERN_NAME_SIZE]; /* scrubbed; empty if the id is free */
    bool is_client;
    cs_habits habits;
    bool is_written; /* in this file, as it is now */
    uint64_t used_in;
} cs_kind_id;

/* It starts zeroed. */
typedef struct {
    cs_kind_id ids[CS_MOST_IDS];
    uint64_t lines;
    double named; /* the lines that have named kinds, less what time has paid back */
    size_t count;
    struct {
        size_t id;
        cs_tally tally;
    } groups[CISTERN_MAX_KINDS]; /* of the latest second */
} cs_seconds;

/* Gives the second's kinds their ids. Those that are too many, or new too often, are added to the others. */
void cs_seconds_sort(cs_seconds *seconds, const cs_second *second, const cs_aliases *aliases);
bool cs_seconds_knows(const cs_seconds *seconds, const char *name);
/* For the second that was sorted last. */
void cs_seconds_write(cs_seconds *seconds, const cs_second *second, bool is_new_file, cs_lines *out);

#endif
