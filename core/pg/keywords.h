/* A short list of named texts, such as libpq's keywords. Where a function fails, it is for lack of memory. */
#ifndef CS_PG_KEYWORDS_H
#define CS_PG_KEYWORDS_H

#include <stdbool.h>
#include <stddef.h>

typedef struct {
    size_t count;
    struct {
        char *name, *value;
    } * items;
} cs_keywords;

/* NULL if there is none. An empty value is a value: to libpq it means the built-in default. */
const char *cs_keywords_get(const cs_keywords *list, const char *name);
bool cs_keywords_set(cs_keywords *list, const char *name, const char *value);
/* Keeps a value that is there already. A NULL value is skipped. */
bool cs_keywords_offer(cs_keywords *list, const char *name, const char *value);
bool cs_keywords_offer_all(cs_keywords *list, const cs_keywords *from);
void cs_keywords_remove(cs_keywords *list, const char *name);
bool cs_keywords_equal(const cs_keywords *a, const cs_keywords *b);
void cs_keywords_clear(cs_keywords *list);

/* Whether the libpq that is loaded has this keyword. */
bool cs_libpq_knows(const char *keyword);
/* The same, or cistern does what it says on any libpq. */
bool cs_is_keyword(const char *keyword);

#endif
