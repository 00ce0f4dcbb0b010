/* When a policy runs. It has no clock, so the runner and the simulator keep the same schedule. */
#ifndef CSL_SANDBOX_SCHEDULE_H
#define CSL_SANDBOX_SCHEDULE_H

#include "sandbox/policy.h"

/* During a long automatic wait, the statistics are polled this often for a reason to run at once. */
#define CSL_POLL_INTERVAL 1.0

typedef struct {
    double fixed;     /* policy_interval, or 0 for "auto" */
    double pace;      /* the automatic interval: a power of two */
    double wake;      /* the Unix time by which the script asked to run, or INFINITY */
    bool wants_peers; /* they are to be counted before the next run */
    bool polls;       /* during the present wait */
} csl_schedule;

/* For a script that has just loaded. It keeps `fixed`. */
void csl_schedule_restart(csl_schedule *schedule);
/* `output` is NULL if the run failed. */
void csl_schedule_note_run(csl_schedule *schedule, const csl_observation *seen, const csl_output *output);
/* Begins a wait at that Unix time, and returns the seconds to the next run. */
double csl_schedule_wait(csl_schedule *schedule, double time);
/* The verdict of a poll. */
bool csl_schedule_is_urgent(const cistern_stats *at_last_run, const cistern_stats *now);

#endif
