/* One session's prepared statements, least recently used last. It only keeps the books: what leaves it waits
 * in `evicted` until the session can deallocate it outside a transaction. */
#ifndef CS_PG_CACHE_H
#define CS_PG_CACHE_H

#include "base/list.h"
#include "base/time.h"

enum {
    CS_STATEMENT_NAME_SIZE = 48
};

/* What the catalog said of a statement's names. */
typedef struct {
    uint64_t key;
    cs_time expires;
    bool known;
    bool runs_code; /* they may lead to code other than the server's own stateless functions */
    bool unstable; /* one could be taken over by a new object earlier in search_path, or is folded into a plan
                    */
} cs_verdict;

typedef struct cs_prepared {
    cs_link order; /* in `used` or `evicted` */
    struct cs_prepared *chain;
    uint64_t hash, number;
    cs_time used_at;
    unsigned traits;
    cs_verdict verdict; /* the entry goes when this expires */
    uint32_t *types;    /* of its parameters, once the server has described it; 0 where a cast fixes one */
    int type_count;
    unsigned runs;
    uint64_t settings; /* the hash of the view's that it was prepared under */
    char name[CS_STATEMENT_NAME_SIZE];
    size_t key_length;
    char key[];
} cs_prepared;

typedef struct {
    cs_link used, evicted;
    cs_prepared **buckets;
    size_t bucket_count, count, bytes;
    uint64_t salt, next_number;
} cs_cache;

/* The salt keeps names apart where a proxy lets sessions see each other's statements. */
void cs_cache_init(cs_cache *cache, uint64_t salt);
/* Forgets everything, as when the server has dropped it all. */
void cs_cache_clear(cs_cache *cache);

cs_prepared *cs_cache_find(const cs_cache *cache, uint64_t hash, const char *key, size_t key_length);
cs_prepared *cs_cache_find_number(const cs_cache *cache, uint64_t hash, uint64_t number);
void cs_cache_touch(cs_cache *cache, cs_prepared *statement, cs_time now);
/* Makes a name that the session has not used, and returns its number. */
uint64_t cs_cache_name(cs_cache *cache, char name[CS_STATEMENT_NAME_SIZE]);
/* NULL without memory. */
cs_prepared *cs_cache_add(cs_cache *cache, uint64_t hash, const char *key, size_t key_length, cs_time now);
/* Frees a statement that the server does not have. */
void cs_cache_drop(cs_cache *cache, cs_prepared *statement);
void cs_cache_evict(cs_cache *cache, cs_prepared *statement);
/* Evicts until at most `count` statements and `bytes` are left, none last used before `oldest`. Returns how
 * many went. */
unsigned cs_cache_trim(cs_cache *cache, int64_t count, int64_t bytes, cs_time oldest);
/* Frees the statement that was evicted first, and gives its name. False if there is none. */
bool cs_cache_pop_evicted(cs_cache *cache, char name[CS_STATEMENT_NAME_SIZE]);

#endif
