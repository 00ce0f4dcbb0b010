/* Puts readings of a pool into the files of its recording, which docs/recording.md describes. It has no lock,
 * and only the recorder's thread uses it. */
#ifndef CS_RECORD_WRITER_H
#define CS_RECORD_WRITER_H

#include "record/events.h"
#include "record/folder.h"
#include "record/seconds.h"

typedef struct {
    cs_second second;
    cs_link notes;
    uint64_t skipped; /* notes */
    cs_key_words words;
    double time;
    int64_t most_bytes; /* of the folder */
    bool is_last;
} cs_reading;

/* It starts zeroed but for the first three. */
typedef struct {
    const char *folder, *pool;
    double started;
    char process[CS_PROCESS_ID_SIZE];
    char file[CS_FILE_NAME_SIZE]; /* empty if the next write starts one */
    int64_t parts, size;
    int64_t ends;                             /* the time up to which the file goes */
    int64_t part_size, swept_size, swept_for; /* from the last sweep: the file's size then, and the bound */
    cs_events events;
    cs_seconds seconds;
    cs_lines out;
} cs_writer;

/* Takes the reading's notes over. Returns 0 or an errno; then the second is lost, and the events wait. */
int cs_writer_write(cs_writer *writer, cs_reading *reading);
void cs_writer_release(cs_writer *writer);

#endif
