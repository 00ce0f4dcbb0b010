/* What a policy sees. The runner and the simulator each fill in an observation, which becomes the sample. */
#ifndef CSL_SANDBOX_SAMPLE_H
#define CSL_SANDBOX_SAMPLE_H

#include "cistern.h"
#include "common/compat.h"
#include "sandbox/lists.h"
#include "sandbox/locks.h"

#define CSL_UNKNOWN (-1)

/* A pool's figures at one moment. */
typedef struct {
    cistern_stats pool;
    cistern_workers_stats workers;
    csl_lists lists;
} csl_reading;

typedef struct {
    const char *sample; /* a test's, as a table constructor. It stands for all of these but `time` */
    double time;        /* Unix time */
    const csl_reading *before, *after; /* at the previous run (or the start), and now */
    const cistern_options *configured;
    const cistern_workers_settings *workers; /* as configured; NULL if the pool has none */
    const char *params; /* a Lua table constructor, as cistern.policy.literal writes one, or NULL */
    const char *fleet_params, *server_params; /* JSON objects that are laid over those in turn, or NULL */
    int64_t room;           /* how many more connections the server would accept, or CSL_UNKNOWN */
    int64_t peers;          /* the busy connections of the other processes, or CSL_UNKNOWN */
    const csl_locks *locks; /* NULL if they are unknown */
    bool failed;            /* the previous run did, or its decision was refused */
} csl_observation;

/* Pushes the sample, without its `params`. */
void csl_push_sample(lua_State *L, const csl_observation *seen);
/* Pushes the settings that a policy may see, in the form that a decision has. */
void csl_push_settings(lua_State *L, const cistern_options *options);

#endif
