/* Reads the pools' own statistics, and the kinds', into the outcome, period by period. */
#include "base/text.h"
#include "simulator/world.h"

#include <stdlib.h>

enum {
    NOTES_PER_PERIOD = 16
};

static void add_durations(csl_durations *to, const csl_durations *from) {
    to->histogram.count += from->histogram.count;
    to->histogram.sum += from->histogram.sum;
    for (int i = 0; i < CISTERN_BUCKETS; i++)
        to->histogram.buckets[i] += from->histogram.buckets[i];
    if (from->longest > to->longest)
        to->longest = from->longest;
}

void csl_add_outcome(csl_kind_outcome *to, const csl_kind_outcome *from) {
    to->requests += from->requests;
    to->attempts += from->attempts;
    to->timeouts += from->timeouts;
    to->rejected += from->rejected;
    to->query_timeouts += from->query_timeouts;
    add_durations(&to->wait, &from->wait);
    add_durations(&to->latency, &from->latency);
}

cistern_stats csl_record_totals(csl_world *world) {
    cistern_stats totals = {0};
    for (size_t i = 0; i < world->scenario->processes; i++) {
        cistern_stats stats = {.size = sizeof stats};
        cs_pool_stats(world->processes[i].pool, &stats, world->now);
        totals.opened += stats.opened;
        totals.connect_errors += stats.connect_errors;
        totals.resizes += stats.resizes;
        totals.open_seconds += stats.open_seconds;
        totals.busy_seconds += stats.busy_seconds;
        totals.max_seconds += stats.max_seconds;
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
    size_t periods = world->scenario->period_count, names = world->scenario->name_count;
    world->outcome->periods = calloc(periods, sizeof(csl_period));
    world->outcome->kind_periods = calloc(periods * names, sizeof(csl_kind_period));
    world->kinds_at_period_start = calloc(names, sizeof(csl_kind_outcome));
    return world->outcome->periods && world->outcome->kind_periods && world->kinds_at_period_start;
}

static csl_kind_period between(const csl_kind_outcome *then, const csl_kind_outcome *now) {
    return (csl_kind_period){
        .arrivals = (double)(now->requests - then->requests),
        .refused = (double)(now->timeouts + now->rejected + now->query_timeouts - then->timeouts -
                            then->rejected - then->query_timeouts),
        .wait_p99 = cistern_histogram_quantile_between(&then->wait.histogram, &now->wait.histogram, 0.99),
    };
}

void csl_record_period(csl_world *world) {
    csl_outcome *outcome = world->outcome;
    csl_kind_outcome before = {0}, after = {0};
    for (size_t i = 0; i < world->scenario->name_count; i++) {
        csl_kind_outcome *kind = &world->kinds_at_period_start[i];
        outcome->kind_periods[i * world->scenario->period_count + world->period] =
            between(kind, &outcome->kinds[i]);
        csl_add_outcome(&before, kind);
        *kind = outcome->kinds[i];
        csl_add_outcome(&after, kind);
    }
    csl_kind_period all = between(&before, &after);

    cistern_stats now = csl_record_totals(world);
    const cistern_stats *then = &world->at_period_start;
    double length = cs_to_seconds(world->now - world->period_start);
    outcome->connection_seconds += now.open_seconds - then->open_seconds;
    outcome->periods[world->period++] = (csl_period){
        .arrivals = all.arrivals,
        .refused = all.refused,
        .open = (now.open_seconds - then->open_seconds) / length,
        .busy = (now.busy_seconds - then->busy_seconds) / length,
        .max = (now.max_seconds - then->max_seconds) / length,
        .wait_p50 = cistern_histogram_quantile_between(&before.wait.histogram, &after.wait.histogram, 0.5),
        .wait_p99 = all.wait_p99,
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
