#include "pool/table.h"

#include <stdlib.h>
#include <string.h>

#include "base/text.h"

cs_name cs_name_of(const char *text, size_t length) {
    return (cs_name){text, length, cs_text_hash(text, length)};
}

void cs_table_init(cs_table *table) {
    memset(table, 0, sizeof *table);
    cs_list_init(&table->all);
}

void cs_table_free(cs_table *table) {
    CS_EACH(link, &table->all)
        free(CS_ENTRY_OF(link, cs_entry));
}

static cs_entry **bucket_of(cs_table *table, cs_name name) {
    return &table->buckets[name.hash % CS_TABLE_BUCKETS];
}

void *cs_table_find(cs_table *table, cs_name name) {
    for (cs_entry *entry = *bucket_of(table, name); entry; entry = entry->next) {
        if (entry->name.hash == name.hash && entry->name.length == name.length &&
            memcmp(entry->name.text, name.text, name.length) == 0) {
            entry->references++;
            return entry;
        }
    }
    return NULL;
}

void *cs_table_add(cs_table *table, cs_name name, size_t size) {
    cs_entry *entry = calloc(1, size + name.length + 1), **bucket = bucket_of(table, name);
    if (!entry)
        return NULL;
    name.text = memcpy((char *)entry + size, name.text, name.length);
    *entry = (cs_entry){.next = *bucket, .name = name, .references = 1};
    *bucket = entry;
    cs_list_push_back(&table->all, &entry->link);
    table->count++;
    return entry;
}

void cs_table_remove(cs_table *table, cs_entry *entry) {
    cs_entry **place = bucket_of(table, entry->name);
    while (*place != entry)
        place = &(*place)->next;
    *place = entry->next;
    cs_list_remove(&entry->link);
    table->count--;
    free(entry);
}

void *cs_table_first_unused(cs_table *table) {
    CS_EACH(link, &table->all)
        if (CS_ENTRY_OF(link, cs_entry)->references == 0)
            return CS_ENTRY_OF(link, cs_entry);
    return NULL;
}

bool cs_table_make_room(cs_table *table, size_t most) {
    CS_EACH(link, &table->all) {
        if (table->count < most)
            break;
        if (CS_ENTRY_OF(link, cs_entry)->references == 0)
            cs_table_remove(table, CS_ENTRY_OF(link, cs_entry));
    }
    return table->count < most;
}
