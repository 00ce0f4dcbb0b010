/* The hooks by which the engine tells a recorder what is done to a pool. They only take notes. */
#ifndef CS_ENGINE_WITNESS_H
#define CS_ENGINE_WITNESS_H

#include "cistern.h"

typedef struct cs_witness cs_witness;

typedef struct {
    const char *name, *reason;      /* the reason may be NULL */
    const cistern_options *options; /* an override's, for `duration`; or NULL */
    double duration;
    size_t count; /* of connections killed */
    bool is_part; /* one of the calls by which a console kills a list of holders */
} cs_action;

typedef struct {
    uint32_t events; /* a bit for each type that `event_locked` is given */
    void (*event_locked)(cs_witness *witness, cistern_event_type type, const cistern_field *fields,
                         size_t count);
    void (*action_locked)(cs_witness *witness, const cs_action *action);
    void (*decision_locked)(cs_witness *witness, const char *reason); /* which may repeat the last */
    void (*dry_run_locked)(cs_witness *witness, const cistern_options *decision, const char *reason);
    void (*settings_locked)(cs_witness *witness); /* they may have changed */
    void (*policy_locked)(cs_witness *witness);   /* its file or hash has changed */
    void (*run_end_locked)(cs_witness *witness);  /* its run has decided all that it will */
    void (*keys_locked)(cs_witness *witness);     /* the hot ones have been listed */
} cs_witness_hooks;

struct cs_witness {
    const cs_witness_hooks *hooks;
};

#define CS_WITNESS(pool, hook, ...)                                                                          \
    ((pool)->witness ? (pool)->witness->hooks->hook((pool)->witness, __VA_ARGS__) : (void)0)

#endif
