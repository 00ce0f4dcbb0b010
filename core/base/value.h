/* Reading one named value from text, as a row of a table describes it. */
#ifndef CS_BASE_VALUE_H
#define CS_BASE_VALUE_H

#include "base/time.h"
#include "cistern.h"

typedef enum {
    CS_VALUE_TEXT,     /* const char * */
    CS_VALUE_COUNT,    /* int64_t */
    CS_VALUE_BYTES,    /* int64_t */
    CS_VALUE_DURATION, /* cs_time */
    CS_VALUE_FRACTION, /* double */
    CS_VALUE_CHOICE    /* int64_t: an index into `choices` */
} cs_value_kind;

/* A flag. The other bits are for the table's owner. */
#define CS_MAY_BE_OFF 1

enum {
    CS_VALUE_SIZE = 32
};

typedef struct {
    const char *name;
    size_t offset;
    cs_value_kind kind;
    unsigned flags;
    const char *fallback; /* the default, or NULL */
    int64_t least, most;  /* for text, `most` is a length */
    const char *const *choices;
} cs_value_spec;

/* Stores the value in `record` at the row's offset. Text is stored as the pointer that was given. */
bool cs_value_parse(const cs_value_spec *spec, const char *text, void *record, cistern_error **error);
/* Writes a parsed value that is not text in its plain form: seconds, bytes, or "false" for off. */
void cs_value_format(const cs_value_spec *spec, const void *record, char text[CS_VALUE_SIZE]);
/* Whether two records hold the same value, which is not text. */
bool cs_value_equal(const cs_value_spec *spec, const void *a, const void *b);
/* The row with that name, or NULL. */
const cs_value_spec *cs_value_find(const cs_value_spec *table, size_t count, const char *name);
/* "250ms", "1.5", "10m", "1h30m"; `name` is for the message. Negative durations are refused. */
bool cs_parse_duration(const char *name, const char *text, cs_time *duration, cistern_error **error);
/* `text` itself, or a stand-in if it could be a misplaced connection string. */
const char *cs_value_shown(const char *text);

#endif
