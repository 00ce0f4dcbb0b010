/* A view's `settings`, copied for one call or one lease. */
#ifndef CS_PG_OVERRIDES_H
#define CS_PG_OVERRIDES_H

#include "cistern.h"

typedef struct {
    int count;
    uint64_t hash;
    uint64_t scope;         /* a hash of those that can change what a statement's text means; 0 for none */
    bool shape_transaction; /* one of them is read only when a transaction starts */
    const char *texts[];    /* each name and then its value, with the user and the role last */
} cs_overrides;

/* Checks a view's settings, and tells how many bytes their copy needs: a multiple of a pointer's size, and 0
 * if there are none. */
bool cs_overrides_measure(const cistern_view *view, size_t *size, cistern_error **error);
/* NULL if there are none. */
cs_overrides *cs_overrides_init(const cistern_view *view, void *memory);
/* Either may be NULL. */
bool cs_overrides_equal(const cs_overrides *a, const cs_overrides *b);
/* The `hash` that their copy would have. */
uint64_t cs_overrides_hash(const cistern_view *view);

#endif
