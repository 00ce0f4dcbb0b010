/* A set of phrases that can be looked for in a text, whatever their case. It is a Bloom filter, so it has a
 * fixed size and forgets nothing; with tens of thousands of phrases it begins to find some that are not
 * there.
 */
#ifndef CSL_RUNNER_PHRASES_H
#define CSL_RUNNER_PHRASES_H

#include <stdbool.h>
#include <stdint.h>

enum {
    CSL_TELLING_LENGTH = 16 /* a script may cut a name short, and so may the room for its words */
};

typedef struct {
    bool has_any;
    uint8_t bits[1 << 15];
} csl_phrases;

/* Passes over a number of under four digits, which any figure could match. */
void csl_phrases_add(csl_phrases *set, const char *phrase);
/* A short phrase or a number counts only as a whole word. None counts that `except` has too, unless NULL. */
bool csl_phrases_occur(const csl_phrases *set, const char *text, const char *except);

#endif
