#include "sandbox/schedule.h"

#include <math.h>

#define FASTEST_PACE 0.25
#define SLOWEST_PACE 4.0
/* Below this use of its connections, a pool is sampled less and less often. */
#define QUIET_UTILIZATION 0.02

void csl_schedule_restart(csl_schedule *schedule) {
    *schedule = (csl_schedule){.fixed = schedule->fixed, .pace = FASTEST_PACE, .wake = INFINITY};
}

static double next_pace(double pace, const csl_observation *seen) {
    cistern_sample sample = {.size = sizeof sample};
    cistern_sample_between(&seen->before->pool, &seen->after->pool, &sample);
    bool pressed = seen->after->pool.waiting > 0 || sample.timeouts + sample.rejected > 0;
    double wanted = sample.hold_mean;
    if (!pressed && sample.utilization < QUIET_UTILIZATION)
        wanted = fmax(wanted, pace * 2);
    else if (sample.throughput == 0 && !pressed)
        wanted = pace;
    for (pace = FASTEST_PACE; pace < wanted && pace < SLOWEST_PACE;)
        pace *= 2;
    return pace;
}

void csl_schedule_note_run(csl_schedule *schedule, const csl_observation *seen, const csl_output *output) {
    /* A script that fails may be spending its whole budget each time. */
    schedule->pace = output ? next_pace(schedule->pace, seen) : fmin(schedule->pace * 2, SLOWEST_PACE);
    schedule->wake = output ? output->wake : INFINITY;
    schedule->wants_peers = output && output->wants_peers;
}

/* Runs fall on multiples of the interval on the wall clock, so that all processes sample the same spans. A
 * run that is up to `early` of an interval before a multiple stands for that one. */
static double next_multiple(double time, double interval, double early) {
    return (floor(time / interval + early) + 1) * interval;
}

double csl_schedule_wait(csl_schedule *schedule, double time) {
    schedule->polls = false;
    if (schedule->fixed > 0)
        return next_multiple(time, schedule->fixed, 0.5) - time;
    double wait = fmin(next_multiple(time, schedule->pace, 0.25), schedule->wake) - time;
    schedule->polls = wait > CSL_POLL_INTERVAL;
    return fmax(wait, FASTEST_PACE / 4);
}

bool csl_schedule_is_urgent(const cistern_stats *at_last_run, const cistern_stats *now) {
    /* A pool that already had a queue is being sampled at the pace that its work allows. */
    if (at_last_run->waiting > 0)
        return false;
    double busy = now->busy_seconds - at_last_run->busy_seconds;
    uint64_t served = now->released - at_last_run->released;
    bool is_quick = served > 0 && busy / (double)served < CSL_POLL_INTERVAL;
    return now->waiting > 0 || now->timeouts > at_last_run->timeouts ||
           now->rejected > at_last_run->rejected ||
           (is_quick && busy > 0.5 * (now->max_seconds - at_last_run->max_seconds));
}
