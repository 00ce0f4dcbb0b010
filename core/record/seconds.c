#include "record/seconds.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"

#define NAMES_A_SECOND 0.1
enum {
    OTHERS_ID = 0,
    MOST_IN_A_LINE = 48,
    MOST_NAMED = 256, /* at once. Half of these are kept for kinds with more than a few calls */
    FEW_CALLS = 2
};

typedef struct {
    cs_kind_id kind;
    cs_tally tally;
    double weight;
} candidate;

/* ---- Which kinds have a group ---- */

/* Those with the same scrubbed name add up. Returns how many there are. */
static size_t gather(const cs_second *second, const cs_aliases *aliases, candidate *found) {
    size_t count = 0;
    for (const cs_kind_tally *kind = second->kinds; kind < second->kinds + second->count; kind++) {
        cs_kind_id id = {.habits = kind->habits};
        bool is_many = cs_scrub_kind(aliases, &kind->name, id.name);
        id.is_client = kind->name.is_client && !is_many;
        id.habits.is_named |= is_many;
        size_t index = 0;
        while (index < count && strcmp(found[index].kind.name, id.name) != 0)
            index++;
        if (index == count)
            found[count++] = (candidate){.kind = id};
        cs_tally_add(&found[index].tally, &kind->tally);
    }
    return count;
}

static double calls_of(const cs_tally *tally) {
    return (double)(tally->arrivals + tally->timeouts) + (double)tally->waiting;
}

static int heavier_first(const void *a, const void *b) {
    double first = ((const candidate *)a)->weight, second = ((const candidate *)b)->weight;
    return (first < second) - (first > second);
}

/* By its share of the calls, and of the connections' time. */
static void rank(candidate *found, size_t count) {
    double calls = 1, busy = 1e-3;
    for (size_t i = 0; i < count; i++) {
        calls += calls_of(&found[i].tally);
        busy += found[i].tally.busy_seconds;
    }
    for (size_t i = 0; i < count; i++)
        found[i].weight = calls_of(&found[i].tally) / calls + found[i].tally.busy_seconds / busy;
    qsort(found, count, sizeof *found, heavier_first);
}

static bool is_alike(const cs_kind_id *a, const cs_kind_id *b) {
    return a->is_client == b->is_client && a->habits.is_named == b->habits.is_named &&
           a->habits.acquire_timeout == b->habits.acquire_timeout &&
           a->habits.query_timeout == b->habits.query_timeout;
}

/* The id with that name, or else the one that was used longest ago. */
static size_t find_id(const cs_seconds *seconds, const char *name) {
    size_t oldest = OTHERS_ID + 1;
    for (size_t id = 0; id < CS_MOST_IDS; id++) {
        if (strcmp(seconds->ids[id].name, name) == 0)
            return id;
        if (id != OTHERS_ID && seconds->ids[id].used_in < seconds->ids[oldest].used_in)
            oldest = id;
    }
    return oldest;
}

bool cs_seconds_knows(const cs_seconds *seconds, const char *name) {
    return strcmp(seconds->ids[find_id(seconds, name)].name, name) == 0;
}

static size_t choose_id(cs_seconds *seconds, const candidate *from) {
    size_t id = find_id(seconds, from->kind.name);
    cs_kind_id *kind = &seconds->ids[id];
    bool is_known = strcmp(kind->name, from->kind.name) == 0;
    bool is_urgent = !is_known && (calls_of(&from->tally) > FEW_CALLS || from->tally.busy_seconds > 0.5);
    bool may_name = seconds->named < (is_urgent ? MOST_NAMED : MOST_NAMED / 2);
    if (id == OTHERS_ID || (!is_known && !may_name))
        return OTHERS_ID;
    if (may_name && !(is_known && is_alike(kind, &from->kind))) {
        *kind = from->kind;
        seconds->named++;
    }
    kind->used_in = seconds->lines;
    return id;
}

void cs_seconds_sort(cs_seconds *seconds, const cs_second *second, const cs_aliases *aliases) {
    candidate found[CISTERN_MAX_KINDS];
    size_t count = gather(second, aliases, found);
    rank(found, count);
    cs_text_copy(seconds->ids[OTHERS_ID].name, CISTERN_NAME_SIZE, CS_OTHERS);
    seconds->lines++;
    seconds->named = fmax(seconds->named - NAMES_A_SECOND * (double)second->length, 0);
    seconds->count = 0;
    cs_tally others = {0};
    bool has_others = false;
    for (size_t i = 0; i < count; i++) {
        size_t id = seconds->count < MOST_IN_A_LINE ? choose_id(seconds, &found[i]) : OTHERS_ID;
        if (id == OTHERS_ID) {
            cs_tally_add(&others, &found[i].tally);
            has_others = true;
        } else {
            seconds->groups[seconds->count].id = id;
            seconds->groups[seconds->count++].tally = found[i].tally;
        }
    }
    if (has_others) {
        seconds->groups[seconds->count].id = OTHERS_ID;
        seconds->groups[seconds->count++].tally = others;
    }
}

/* ---- Writing ---- */

static uint64_t of_seconds(double seconds) {
    return seconds >= 1e-6 ? 1 + (uint64_t)lround(32 * log2(seconds * 1e6)) : 0;
}

static uint64_t of_offset(uint64_t code, uint64_t from) {
    return code >= from ? 2 * (code - from) : 2 * (from - code) - 1;
}

static uint64_t of_share(double part, double whole) {
    return part > 0 && whole > 0 ? (uint64_t)lround(63 * fmin(part / whole, 1)) : 0;
}

static uint64_t of_ratio(double ratio) {
    return (uint64_t)lround(16 * ratio);
}

static double variation_of(const cs_tally *tally) {
    if (!(tally->hold_seconds > 0))
        return 0;
    double square =
        (double)tally->released * tally->hold_squares / (tally->hold_seconds * tally->hold_seconds);
    return sqrt(fmax(square - 1, 0));
}

static void pack_pool(const cs_second *second, cs_lines *out) {
    const uint64_t numbers[] = {
        (uint64_t)second->time,
        (uint64_t)second->min,
        (uint64_t)second->max,
        of_seconds(second->open_seconds),
        (uint64_t)second->open,
        (uint64_t)second->busy,
        (uint64_t)second->waiting,
        (uint64_t)second->waiting_at_cap,
        (uint64_t)second->waiting_for_key,
        second->opened,
        of_seconds(second->connect_seconds),
        second->connect_errors,
        (uint64_t)(second->paused | second->down << 1 | second->overridden << 2),
        (uint64_t)second->fleet_share,
        (uint64_t)second->leaked,
        (uint64_t)second->length - 1,
    };
    cs_lines_pack(out, numbers, CS_COUNT(numbers));
}

static void pack_kind(size_t id, const cs_tally *tally, cs_lines *out) {
    double count = fmax((double)tally->released, 1), company = tally->company / count;
    double spread = sqrt(fmax(tally->company_squares / count - company * company, 0));
    double both_spreads = spread * variation_of(tally) * tally->hold_seconds;
    double correlation = (tally->company_holds - company * tally->hold_seconds) / fmax(both_spreads, 1e-12);
    uint64_t hot = of_share(tally->hot, (double)tally->arrivals);
    const uint64_t numbers[] = {
        id,
        tally->arrivals,
        tally->released,
        of_seconds(tally->hold_seconds),
        of_ratio(variation_of(tally)),
        of_seconds(cs_to_seconds(tally->least_hold)),
        of_offset(of_seconds(tally->busy_seconds), of_seconds(tally->hold_seconds)),
        of_ratio(company),
        of_ratio(spread),
        of_ratio(spread) ? of_share(fmin(fmax(1 + correlation, 0), 2), 2) : 0,
        of_share(tally->hold_seconds - tally->service_seconds, tally->hold_seconds),
        (uint64_t)tally->busy,
        (uint64_t)tally->waiting,
        of_seconds(tally->wait_seconds),
        of_seconds(cs_to_seconds(tally->longest_wait)),
        tally->timeouts,
        tally->rejected,
        tally->errors,
        tally->query_timeouts,
        of_share((double)tally->keyed, (double)tally->arrivals),
        hot,
        hot ? of_ratio(tally->hot_keys) : 0,
    };
    cs_lines_pack(out, numbers, CS_COUNT(numbers));
}

static void write_timeout(cs_lines *out, const char *name, cs_time timeout) {
    if (timeout >= CS_NEVER)
        cs_json_raw(out, name, "false");
    else if (timeout > 0)
        cs_json_number(out, name, cs_to_seconds(timeout));
}

static void write_kind(size_t id, const cs_kind_id *kind, double time, cs_lines *out) {
    cs_json_begin(out, "kind", time);
    cs_json_number(out, "id", (double)id);
    cs_json_text(out, "name", kind->name);
    if (kind->is_client)
        cs_json_raw(out, "client", "true");
    if (kind->habits.is_named)
        cs_json_raw(out, "named", "true");
    write_timeout(out, "acquire_timeout", kind->habits.acquire_timeout);
    write_timeout(out, "query_timeout", kind->habits.query_timeout);
    cs_json_end(out);
}

void cs_seconds_write(cs_seconds *seconds, const cs_second *second, bool is_new_file, cs_lines *out) {
    for (size_t id = 0; is_new_file && id < CS_MOST_IDS; id++)
        seconds->ids[id].is_written = false;
    for (size_t i = 0; i < seconds->count; i++) {
        cs_kind_id *kind = &seconds->ids[seconds->groups[i].id];
        if (!kind->is_written)
            write_kind(seconds->groups[i].id, kind, (double)second->time, out);
        kind->is_written = true;
    }
    pack_pool(second, out);
    for (size_t i = 0; i < seconds->count; i++) {
        cs_lines_put(out, " ");
        pack_kind(seconds->groups[i].id, &seconds->groups[i].tally, out);
    }
    cs_lines_put(out, "\n");
}
