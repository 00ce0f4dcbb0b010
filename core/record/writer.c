#include "record/writer.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#include "base/text.h"

enum {
    VERSION = 1,
    SWEEPS_A_PART = 4 /* since other processes come and go */
};

static int choose_process_id(cs_writer *writer) {
    uint64_t noise;
    if (getrandom(&noise, sizeof noise, 0) != sizeof noise)
        return errno;
    (void)snprintf(writer->process, sizeof writer->process, "%016" PRIx64, noise);
    return 0;
}

/* A host is often named after its address, which could be found from a hash by trying them all. */
static uint32_t hash_host(void) {
    char host[HOST_NAME_MAX + 1] = "", scrubbed[CISTERN_NAME_SIZE];
    gethostname(host, sizeof host - 1);
    uint32_t hash = (uint32_t)cs_text_hash(host, strlen(host));
    return cs_scrub_name(host, scrubbed) ? hash & 0xFFFF : hash;
}

static void add_header(cs_writer *writer, double time) {
    cs_lines *out = &writer->out;
    char host[16], pool[CISTERN_NAME_SIZE];
    (void)snprintf(host, sizeof host, "%08" PRIx32, hash_host());
    cs_scrub_name(writer->pool, pool);
    cs_lines_put(out, CS_RECORDING_START);
    cs_json_number(out, "version", VERSION);
    cs_json_text(out, "pool", pool);
    cs_json_text(out, "process", writer->process);
    cs_json_number(out, "part", (double)writer->parts + 1);
    cs_json_text(out, "host", host);
    cs_json_number(out, "pid", getpid());
    cs_json_text(out, "release", CISTERN_VERSION);
    cs_json_number(out, "time", time);
    cs_json_end(out);
    cs_events_repeat(&writer->events, out, time);
}

/* False without memory. */
static bool compose(cs_writer *writer, const cs_reading *reading, bool is_new_file) {
    cs_lines *out = &writer->out;
    double time = (double)reading->second.time;
    cs_lines_cut(out, 0);
    if (is_new_file)
        add_header(writer, (int64_t)writer->started == reading->second.time ? writer->started : time);
    cs_lines_add(out, writer->events.unwritten.text, writer->events.unwritten.length);
    cs_seconds_write(&writer->seconds, &reading->second, is_new_file, out);
    if (reading->is_last) {
        cs_json_begin(out, "end", reading->time);
        cs_json_end(out);
    }
    return !out->failed;
}

static void sweep(cs_writer *writer, const cs_reading *reading) {
    writer->part_size = cs_folder_sweep(writer->folder, writer->file, reading->most_bytes);
    writer->swept_size = writer->size;
    writer->swept_for = reading->most_bytes;
}

static bool append(cs_writer *writer, const cs_reading *reading) {
    if (!*writer->file || reading->second.time < writer->ends || !compose(writer, reading, false))
        return false;
    if (writer->swept_for != reading->most_bytes ||
        writer->size - writer->swept_size > writer->part_size / SWEEPS_A_PART)
        sweep(writer, reading);
    return writer->size + (int64_t)writer->out.length <= writer->part_size &&
           cs_folder_append(writer->folder, writer->file, writer->size, &writer->out) == 0;
}

static int start_file(cs_writer *writer, const cs_reading *reading) {
    int failure = *writer->process ? 0 : choose_process_id(writer);
    if (failure || !compose(writer, reading, true))
        return failure ? failure : ENOMEM;
    cs_folder_name_file(writer->file, reading->second.time, writer->process, writer->parts + 1);
    writer->size = 0;
    sweep(writer, reading);
    failure = cs_folder_create(writer->folder, writer->file, &writer->out);
    writer->parts += !failure;
    return failure;
}

int cs_writer_write(cs_writer *writer, cs_reading *reading) {
    const cs_second *second = &reading->second;
    writer->events.seconds = &writer->seconds;
    writer->events.words = reading->words;
    writer->events.skipped += reading->skipped;
    cs_events_add(&writer->events, &reading->notes, second->length, reading->time, reading->is_last);
    cs_seconds_sort(&writer->seconds, second, &writer->events.aliases);
    int failure = append(writer, reading) ? 0 : start_file(writer, reading);
    if (failure) {
        *writer->file = '\0';
        return failure;
    }
    writer->size += (int64_t)writer->out.length;
    writer->ends = second->time + second->length;
    cs_events_commit(&writer->events);
    return 0;
}

void cs_writer_release(cs_writer *writer) {
    cs_events_release(&writer->events);
    cs_lines_release(&writer->out);
}
