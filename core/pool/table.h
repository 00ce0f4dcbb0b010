/* Entries found by name: a hash table that also keeps them in order, and counts the references to each. */
#ifndef CS_POOL_TABLE_H
#define CS_POOL_TABLE_H

#include <stdint.h>

#include "base/list.h"

enum {
    CS_TABLE_BUCKETS = 1024
};

/* Two names are the same if their hashes are too, so a hash can tell apart entries of one text. */
typedef struct {
    const char *text;
    size_t length;
    uint64_t hash;
} cs_name;

/* The first member of whatever a table holds. */
typedef struct cs_entry {
    struct cs_entry *next; /* in its bucket */
    cs_link link;
    cs_name name; /* its own copy, with a terminator */
    int64_t references;
} cs_entry;

typedef struct {
    cs_link all; /* from the one that was added or touched longest ago */
    size_t count;
    cs_entry *buckets[CS_TABLE_BUCKETS];
} cs_table;

#define CS_ENTRY_OF(pointer, type) ((type *)(void *)CS_CONTAINER(pointer, cs_entry, link))

cs_name cs_name_of(const char *text, size_t length);
void cs_table_init(cs_table *table);
void cs_table_free(cs_table *table);
/* These two give a new reference, or NULL. A new entry is a zeroed block of `size` bytes. */
void *cs_table_find(cs_table *table, cs_name name);
void *cs_table_add(cs_table *table, cs_name name, size_t size);
/* Frees the entry. */
void cs_table_remove(cs_table *table, cs_entry *entry);
/* The one with no reference that was added or touched longest ago, or NULL. */
void *cs_table_first_unused(cs_table *table);
/* Whether there are fewer than `most`, once the first with no reference has been removed if need be. */
bool cs_table_make_room(cs_table *table, size_t most);

static inline void cs_table_touch(cs_table *table, cs_entry *entry) {
    cs_list_remove(&entry->link);
    cs_list_push_back(&table->all, &entry->link);
}

#endif
