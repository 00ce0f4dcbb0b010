/* One session's prepared statements, least recently used last. It only keeps the books: what leaves it waits
 * in `evicted` until the session can deallocate it outside a transaction. */
#ifndef CS_PG_CACHE_H
#define CS_PG_CACHE_H

#include "base/list.h"
#include "base/time.h"

enum {
    CS_STATEMENT_NAME_SIZE = 48
};

typedef struct cs_statement {
    cs_link order; /* in `used` or `evicted` */
    struct cs_statement *chain;
    uint64_t hash, number;
    cs_time used_at;
    unsigned traits;
    bool prepared; /* the server has confirmed it */
    char name[CS_STATEMENT_NAME_SIZE];
    size_t key_length;
    char key[];
} cs_statement;

typedef struct {
    cs_link used, evicted;
    cs_statement **buckets;
    size_t bucket_count, count, bytes, evicted_count;
    uint64_t salt, next_number;
} cs_cache;

/* The salt keeps names apart where a proxy lets sessions see each other's statements. */
void cs_cache_init(cs_cache *cache, uint64_t salt);
/* Forgets everything, as when the server has dropped it all. */
void cs_cache_clear(cs_cache *cache);

cs_statement *cs_cache_find(const cs_cache *cache, uint64_t hash, const char *key, size_t key_length);
cs_statement *cs_cache_find_number(const cs_cache *cache, uint64_t hash, uint64_t number);
void cs_cache_touch(cs_cache *cache, cs_statement *statement, cs_time now);
/* NULL without memory. */
cs_statement *cs_cache_add(cs_cache *cache, uint64_t hash, const char *key, size_t key_length, cs_time now);
/* Frees a statement that the server does not have. */
void cs_cache_drop(cs_cache *cache, cs_statement *statement);
void cs_cache_evict(cs_cache *cache, cs_statement *statement);
/* Evicts until at most `count` statements and `bytes` are left, none last used before `oldest`. Returns how
 * many went. */
unsigned cs_cache_trim(cs_cache *cache, int64_t count, int64_t bytes, cs_time oldest);
/* The caller frees it. */
cs_statement *cs_cache_pop_evicted(cs_cache *cache);

#endif
