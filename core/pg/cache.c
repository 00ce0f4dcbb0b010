#include "pg/cache.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void cs_cache_init(cs_cache *cache, uint64_t salt) {
    *cache = (cs_cache){.salt = salt};
    cs_list_init(&cache->used);
    cs_list_init(&cache->evicted);
}

void cs_cache_clear(cs_cache *cache) {
    cs_cache_trim(cache, 0, 0, 0);
    for (char name[CS_STATEMENT_NAME_SIZE]; cs_cache_pop_evicted(cache, name);)
        continue;
    free(cache->buckets);
    cache->buckets = NULL;
    cache->bucket_count = 0;
}

static cs_prepared **bucket(const cs_cache *cache, uint64_t hash) {
    return &cache->buckets[hash & (cache->bucket_count - 1)];
}

cs_prepared *cs_cache_find(const cs_cache *cache, uint64_t hash, const char *key, size_t key_length) {
    cs_prepared *at = cache->count ? *bucket(cache, hash) : NULL;
    while (at && (at->hash != hash || at->key_length != key_length || memcmp(at->key, key, key_length) != 0))
        at = at->chain;
    return at;
}

cs_prepared *cs_cache_find_number(const cs_cache *cache, uint64_t hash, uint64_t number) {
    cs_prepared *at = cache->count ? *bucket(cache, hash) : NULL;
    while (at && at->number != number)
        at = at->chain;
    return at;
}

void cs_cache_touch(cs_cache *cache, cs_prepared *statement, cs_time now) {
    statement->used_at = now;
    cs_list_remove(&statement->order);
    cs_list_push_front(&cache->used, &statement->order);
}

static void chain(cs_cache *cache, cs_prepared *statement) {
    cs_prepared **head = bucket(cache, statement->hash);
    statement->chain = *head;
    *head = statement;
}

static bool grow(cs_cache *cache) {
    size_t count = cache->bucket_count ? 2 * cache->bucket_count : 16;
    cs_prepared **buckets = calloc(count, sizeof(cs_prepared *));
    if (!buckets)
        return false;
    free(cache->buckets);
    cache->buckets = buckets;
    cache->bucket_count = count;
    CS_EACH(link, &cache->used) {
        chain(cache, CS_CONTAINER(link, cs_prepared, order));
    }
    return true;
}

uint64_t cs_cache_name(cs_cache *cache, char name[CS_STATEMENT_NAME_SIZE]) {
    snprintf(name, CS_STATEMENT_NAME_SIZE, "cistern_%" PRIx64 "_%" PRIx64, cache->salt, ++cache->next_number);
    return cache->next_number;
}

cs_prepared *cs_cache_add(cs_cache *cache, uint64_t hash, const char *key, size_t key_length, cs_time now) {
    if (cache->count == cache->bucket_count && !grow(cache))
        return NULL;
    cs_prepared *statement = malloc(sizeof *statement + key_length);
    if (!statement)
        return NULL;
    *statement = (cs_prepared){.hash = hash, .used_at = now, .key_length = key_length};
    memcpy(statement->key, key, key_length);
    statement->number = cs_cache_name(cache, statement->name);
    chain(cache, statement);
    cs_list_push_front(&cache->used, &statement->order);
    cache->count++;
    cache->bytes += key_length;
    return statement;
}

static void unchain(cs_cache *cache, cs_prepared *statement) {
    cs_prepared **at = bucket(cache, statement->hash);
    while (*at != statement)
        at = &(*at)->chain;
    *at = statement->chain;
    cs_list_remove(&statement->order);
    cache->count--;
    cache->bytes -= statement->key_length;
    free(statement->types);
}

void cs_cache_drop(cs_cache *cache, cs_prepared *statement) {
    unchain(cache, statement);
    free(statement);
}

void cs_cache_evict(cs_cache *cache, cs_prepared *statement) {
    unchain(cache, statement);
    cs_list_push_back(&cache->evicted, &statement->order);
}

unsigned cs_cache_trim(cs_cache *cache, int64_t count, int64_t bytes, cs_time oldest) {
    unsigned evicted = 0;
    for (; cache->count > 0; evicted++) {
        cs_prepared *last = CS_CONTAINER(cache->used.prev, cs_prepared, order);
        if ((int64_t)cache->count <= count && (int64_t)cache->bytes <= bytes && last->used_at >= oldest)
            break;
        cs_cache_evict(cache, last);
    }
    return evicted;
}

bool cs_cache_pop_evicted(cs_cache *cache, char name[CS_STATEMENT_NAME_SIZE]) {
    cs_link *link = cs_list_pop_front(&cache->evicted);
    if (!link)
        return false;
    cs_prepared *statement = CS_CONTAINER(link, cs_prepared, order);
    memcpy(name, statement->name, sizeof statement->name);
    free(statement);
    return true;
}
