#include "replicas/verdict.h"

#include <stdio.h>
#include <string.h>

#include "base/text.h"

/* Joins the two that span the least time for their age, so any lag is known to within a few per cent. */
static void thin_out(cs_trail *trail, cs_time now) {
    cs_mark *chosen = trail->marks + 1, *end = trail->marks + trail->count;
    double least = 1;
    for (cs_mark *mark = trail->marks + 1; mark + 1 < end; mark++) {
        double share = (double)(mark[1].last_at - mark->first_at) / (double)(now - mark->first_at);
        if (share < least) {
            chosen = mark;
            least = share;
        }
    }
    chosen[1].first_at = chosen->first_at;
    memmove(chosen, chosen + 1, (size_t)(end - chosen - 1) * sizeof *chosen);
    trail->count--;
}

void cs_trail_set_timeline(cs_trail *trail, uint64_t timeline) {
    trail->count = timeline == trail->timeline ? trail->count : 0;
    trail->timeline = timeline;
}

void cs_trail_add(cs_trail *trail, const char *identity, uint64_t flushed, uint64_t written,
                  cs_time asked_at) {
    cs_mark *last = trail->count > 0 ? &trail->marks[trail->count - 1] : NULL;
    *trail->silence = '\0';
    trail->is_gone = false;
    if (!last || flushed < last->flushed || strcmp(identity, trail->identity) != 0) {
        cs_text_copy(trail->identity, sizeof trail->identity, identity);
        trail->count = 0;
        trail->era++;
    } else if (flushed == last->flushed && written == last->written) {
        last->last_at = asked_at;
        return;
    } else if (trail->count == CS_MOST_MARKS) {
        thin_out(trail, asked_at);
    }
    trail->marks[trail->count++] = (cs_mark){asked_at, asked_at, flushed, written};
}

void cs_standing_add(cs_standing *standing, const cs_report *report) {
    if (report->replayed >= report->received)
        standing->caught_up_at = report->asked_at;
    else if (report->replayed >= standing->report.received)
        standing->caught_up_at = standing->report.asked_at;
    if (report->replayed != standing->strayed_at)
        standing->strayed_at = 0;
    standing->report = *report;
    *standing->failure = '\0';
}

/* After a failover, one that stayed with the old primary may be further on than the new. Its log is another
 * by then, and the new primary's passing it changes nothing. */
static void compare(cs_standing *standing, const cs_trail *trail) {
    const cs_mark *last = &trail->marks[trail->count - 1];
    const cs_report *report = &standing->report;
    if (standing->era != trail->era) {
        standing->era = trail->era;
        standing->follows = false;
        standing->fresh_at = standing->complete_at = 0;
    }
    if (report->replayed > last->written && last->last_at >= report->answered_at)
        standing->strayed_at = report->replayed;
    if (standing->strayed_at)
        standing->follows = false;
    else if (report->replayed <= last->written)
        standing->follows = true;
}

static void raise_to(cs_time *time, cs_time later) {
    *time = later > *time ? later : *time;
}

/* Returns its lag: for how long the primary has been seen to have more. */
static cs_time measure(cs_standing *standing, const cs_trail *trail, cs_time now) {
    const cs_report *report = &standing->report;
    size_t reached = 0;
    for (; reached < trail->count && trail->marks[reached].flushed <= report->replayed; reached++) {
        raise_to(&standing->fresh_at, trail->marks[reached].last_at);
        if (trail->marks[reached].written <= report->replayed)
            raise_to(&standing->complete_at, trail->marks[reached].last_at);
    }
    if (reached < trail->count) {
        cs_time seen = report->asked_at - trail->marks[reached].first_at;
        return reached == 0 && report->idle_for > seen ? report->idle_for : seen > 0 ? seen : 0;
    }
    if (!*trail->silence)
        return 0;
    /* Without the primary's word, its own must do, unless it may be cut off from one that goes on. */
    if (report->is_streaming || trail->is_gone)
        raise_to(&standing->fresh_at, standing->caught_up_at);
    return standing->fresh_at >= report->asked_at ? 0 : now - standing->fresh_at;
}

static cs_replica_verdict unfit(const char *state, const char *reason, const char *detail) {
    cs_replica_verdict verdict = {.state = state, .lag = -1};
    size_t length = (size_t)snprintf(verdict.reason, sizeof verdict.reason, "%s", reason);
    cs_text_copy(verdict.reason + length, sizeof verdict.reason - length, detail);
    return verdict;
}

cs_replica_verdict cs_judge_replica(cs_standing *standing, const cs_trail *trail, cs_time max_lag,
                                    cs_time now) {
    const cs_report *report = &standing->report;
    if (*standing->failure)
        return unfit("down", "", standing->failure);
    if (report->answered_at && !report->is_standby)
        return unfit("down", "it is not a standby", "");
    if (!report->answered_at || trail->count == 0)
        return unfit("unknown", *trail->silence ? "the primary has yet to answer: " : "", trail->silence);
    if (strcmp(report->identity, trail->identity) != 0)
        return unfit("down", "it is a standby of another server, or its URL names another database", "");
    if (report->timeline != trail->timeline)
        return unfit("down", "it does not show the primary's timeline", "");
    compare(standing, trail);
    if (standing->strayed_at)
        return unfit("down", "it is ahead of the primary, so it follows another", "");
    if (!standing->follows)
        return unfit("unknown", "", "");

    cs_time lag = measure(standing, trail, now);
    cs_replica_verdict verdict = {.state = "serving", .lag = cs_to_seconds(lag), .answers = true};
    if (max_lag == CS_NEVER || (standing->fresh_at && now - standing->fresh_at <= max_lag))
        return verdict;
    bool is_new = !standing->fresh_at && now - trail->marks[0].first_at <= max_lag;
    verdict.state = is_new ? "unknown" : "lagging";
    cs_text_copy(verdict.reason, sizeof verdict.reason,
                 is_new ? "it has yet to catch up" : "it is not known to be within max_replica_lag");
    return verdict;
}
