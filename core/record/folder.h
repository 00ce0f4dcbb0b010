/* A recording's folder: its files' names, whole writes to them, and the bound on their size.
 *
 * A file is open only while it is written to. So a fork inherits none, and a folder that has been removed,
 * replaced or mounted over is noticed at the next write. Any of these functions may hang with the disk.
 */
#ifndef CS_RECORD_FOLDER_H
#define CS_RECORD_FOLDER_H

#include "record/lines.h"

#define CS_RECORDING_START "{\"format\":\"cistern-recording\""

enum {
    CS_PROCESS_ID_SIZE = 17,
    CS_FILE_NAME_SIZE = 64
};

void cs_folder_name_file(char name[CS_FILE_NAME_SIZE], int64_t time, const char *process, int64_t part);
/* These two return 0 or an errno, and then leave nothing of `lines` behind. The first makes the folder too.
 */
int cs_folder_create(const char *folder, const char *name, const cs_lines *lines);
/* `size` is what the file should have so far. */
int cs_folder_append(const char *folder, const char *name, int64_t size, const cs_lines *lines);
/* Deletes the oldest files until all that are being written have room to grow. Returns the size to which they
 * may. `own` is the file that this process has begun, or is about to. */
int64_t cs_folder_sweep(const char *folder, const char *own, int64_t most);

#endif
