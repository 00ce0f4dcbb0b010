/* Reads the pools' own statistics into the outcome, period by period. */
#include "base/text.h"
#include "simulator/world.h"

#include <stdlib.h>

enum {
    NOTES_PER_PERIOD = 16
};

static void add_histogram(cistern_histogram *to, const cistern_histogram *from) {
    to->count += from->count;
    to->sum += from->sum;
    for (int i = 0; i < CISTERN_BUCKETS; i++)
        to->buckets[i] += from->buckets[i];
}

cistern_stats csl_record_totals(csl_world *world) {
    cistern_stats totals = {0};
    for (size_t i = 0; i < world->scenario->processes; i++) {
        cistern_stats stats = {.size = sizeof stats};
        cs_pool_stats(world->processes[i].pool, &stats, world->now);
        totals.arrivals += stats.arrivals;
        totals.timeouts += stats.timeouts;
        totals.rejected += stats.rejected;
        totals.opened += stats.opened;
        totals.connect_errors += stats.connect_errors;
        totals.resizes += stats.resizes;
        totals.open_seconds += stats.open_seconds;
        totals.busy_seconds += stats.busy_seconds;
        totals.max_seconds += stats.max_seconds;
        add_histogram(&totals.wait, &stats.wait);
    }
    return totals;
}

static void begin_period(csl_world *world, const cistern_stats *totals) {
    size_t left = world->scenario->period_count - world->period;
    world->at_period_start = *totals;
    world->period_notes = 0;
    world->period_start = world->now;
    world->period_end = left ? world->now + (world->end - world->now) / (cs_time)left : CS_NEVER;
}

bool csl_record_start(csl_world *world) {
    cistern_stats totals = csl_record_totals(world);
    begin_period(world, &totals);
    world->outcome->periods = calloc(world->scenario->period_count, sizeof(csl_period));
    return world->outcome->periods != NULL;
}

void csl_record_period(csl_world *world) {
    cistern_stats now = csl_record_totals(world);
    const cistern_stats *then = &world->at_period_start;
    double length = cs_to_seconds(world->now - world->period_start);
    world->outcome->connection_seconds += now.open_seconds - then->open_seconds;
    world->outcome->periods[world->period++] = (csl_period){
        .arrivals = (double)(now.arrivals - then->arrivals),
        .refused = (double)(now.timeouts + now.rejected - then->timeouts - then->rejected),
        .open = (now.open_seconds - then->open_seconds) / length,
        .busy = (now.busy_seconds - then->busy_seconds) / length,
        .max = (now.max_seconds - then->max_seconds) / length,
        .wait_p50 = cistern_histogram_quantile_between(&then->wait, &now.wait, 0.5),
        .wait_p99 = cistern_histogram_quantile_between(&then->wait, &now.wait, 0.99),
    };
    begin_period(world, &now);
}

void csl_record_note(csl_process *process, csl_note_kind kind, const char *text) {
    csl_world *world = process->world;
    csl_outcome *outcome = world->outcome;
    /* Errors are few and always kept. Logs may take half of a period's room, so that decisions get in. */
    size_t room = kind == CSL_NOTE_LOG ? NOTES_PER_PERIOD / 2 : NOTES_PER_PERIOD;
    if (kind != CSL_NOTE_ERROR && (process != world->processes || world->period_notes >= room))
        return;
    if (outcome->note_count == world->note_capacity) {
        size_t capacity = world->note_capacity * 2 + 64;
        csl_note *notes = reallocarray(outcome->notes, capacity, sizeof *notes);
        if (!notes) {
            world->out_of_memory = true;
            return;
        }
        outcome->notes = notes;
        world->note_capacity = capacity;
    }
    const cs_settings *settings = process->settings;
    csl_note *note = &outcome->notes[outcome->note_count++];
    *note = (csl_note){.kind = kind,
                       .at = cs_to_seconds(world->now - world->origin),
                       .min = settings->min,
                       .max = settings->max};
    cs_text_copy(note->text, sizeof note->text, text);
    world->period_notes++;
}
