/* One value, from the server's text to what its to_json would write.
 *
 * A plan is a text, which values/json_plans.lua makes:
 *
 *   s n b j t h    a string, a number, a boolean, JSON, a date or a timestamp, an hstore
 *   [ D PLAN       an array whose delimiter is D
 *   v PLAN         int2vector or oidvector
 *   ( FIELD... )   a composite. A field is a colon, its name, a zero byte and its plan
 *   ! REASON       no text can be given. It ends with a zero byte
 */
#ifndef CSL_VALUES_JSON_TEXT_H
#define CSL_VALUES_JSON_TEXT_H

#include "common/pace.h"

enum {
    CSL_JSON_ESCAPE_SIZE = 6 /* the most that one byte can become */
};

typedef struct csl_json_frame csl_json_frame;

/* It starts zeroed, but for its pace. */
typedef struct {
    char *text;
    size_t length, capacity;
    csl_pace pace;
    const char *problem;    /* after a failure; NULL if memory ran out */
    csl_json_frame *frames; /* the value in hand, and those that it is inside */
    int depth;
} csl_json_writer;

void csl_clear_json_writer(csl_json_writer *self);
bool csl_grow_json(csl_json_writer *self, size_t size);

/* Makes room for `size` more bytes. */
static inline bool csl_reserve_json(csl_json_writer *self, size_t size) {
    return self->capacity - self->length >= size || csl_grow_json(self, size);
}

/* Writes a string with its quotes, and returns its end. */
char *csl_quote_json(char *out, const char *text, size_t length);
/* The text is terminated. */
csl_progress csl_write_json(csl_json_writer *self, const char *plan, const char *text, size_t length);

#endif
