/* Takes keys, literals and addresses out of the names and the free text that a recording holds. */
#ifndef CS_RECORD_SCRUB_H
#define CS_RECORD_SCRUB_H

#include "options/rules.h"
#include "pool/tallies.h"

enum {
    CS_KEY_WORDS = 4096,
    CS_SCRUBBED_SIZE = 200
};

/* Hashes of the words in the keys that have been hot lately, which are those that a policy or an operator can
 * quote. When one half is full, the other is emptied and takes over. It starts zeroed. */
typedef struct {
    uint32_t halves[2][CS_KEY_WORDS];
    size_t half, count;
} cs_key_words;

/* The rules that are named by an address, numbered as they were first written. A hash of an address could be
 * reversed by trying them all. It starts zeroed. */
typedef struct {
    uint64_t hashes[CS_MOST_RULES];
    size_t count;
} cs_aliases;

/* `words` is a cs_key_words. */
void cs_key_words_learn(void *words, const char *key, size_t length);
/* A reason or a message. */
void cs_scrub_text(const cs_key_words *words, const char *text, char out[CS_SCRUBBED_SIZE]);
/* The name of a pool, a file or an action. Returns whether it had anything to hide. */
bool cs_scrub_name(const char *name, char out[CISTERN_NAME_SIZE]);
void cs_scrub_rule(cs_aliases *aliases, const char *name, char out[CISTERN_NAME_SIZE]);
/* The name of a policy's rule for no known kind, which it may have made of a key or of text that is not SQL.
 */
void cs_scrub_stray_rule(const cs_key_words *words, char name[CISTERN_NAME_SIZE]);
/* A kind that a rule covers gets that rule's name. Returns whether the name stands for many clients. */
bool cs_scrub_kind(const cs_aliases *aliases, const cs_kind_name *name, char out[CISTERN_NAME_SIZE]);

#endif
