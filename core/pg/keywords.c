#include "pg/keywords.h"

#include <libpq-fe.h>
#include <stdlib.h>
#include <string.h>

static size_t find(const cs_keywords *list, const char *name) {
    size_t i = 0;
    while (i < list->count && strcmp(list->items[i].name, name) != 0)
        i++;
    return i;
}

const char *cs_keywords_get(const cs_keywords *list, const char *name) {
    size_t i = find(list, name);
    return i < list->count ? list->items[i].value : NULL;
}

static void free_item(const cs_keywords *list, size_t i) {
    explicit_bzero(list->items[i].value, strlen(list->items[i].value)); /* it may be a password */
    free(list->items[i].name);
    free(list->items[i].value);
}

void cs_keywords_remove(cs_keywords *list, const char *name) {
    size_t i = find(list, name);
    if (i == list->count)
        return;
    free_item(list, i);
    list->items[i] = list->items[--list->count];
}

bool cs_keywords_set(cs_keywords *list, const char *name, const char *value) {
    void *longer = reallocarray(list->items, list->count + 1, sizeof *list->items);
    if (!longer)
        return false;
    list->items = longer;
    char *name_copy = strdup(name), *value_copy = strdup(value);
    if (!name_copy || !value_copy) {
        free(name_copy);
        free(value_copy);
        return false;
    }
    cs_keywords_remove(list, name_copy);
    list->items[list->count].name = name_copy;
    list->items[list->count++].value = value_copy;
    return true;
}

bool cs_keywords_offer(cs_keywords *list, const char *name, const char *value) {
    return !value || cs_keywords_get(list, name) || cs_keywords_set(list, name, value);
}

bool cs_keywords_offer_all(cs_keywords *list, const cs_keywords *from) {
    for (size_t i = 0; i < from->count; i++) {
        if (!cs_keywords_offer(list, from->items[i].name, from->items[i].value))
            return false;
    }
    return true;
}

bool cs_keywords_equal(const cs_keywords *a, const cs_keywords *b) {
    for (size_t i = 0; i < a->count; i++) {
        const char *value = cs_keywords_get(b, a->items[i].name);
        if (!value || strcmp(value, a->items[i].value) != 0)
            return false;
    }
    return a->count == b->count;
}

void cs_keywords_clear(cs_keywords *list) {
    while (list->count > 0)
        free_item(list, --list->count);
    free(list->items);
    list->items = NULL;
}

bool cs_libpq_knows(const char *keyword) {
    PQconninfoOption *options = PQconninfoParse("", NULL), *option = options;
    while (option && option->keyword && strcmp(option->keyword, keyword) != 0)
        option++;
    bool found = !options || option->keyword; /* without memory, libpq will judge it */
    PQconninfoFree(options);
    return found;
}

bool cs_is_keyword(const char *keyword) {
    return strcmp(keyword, "load_balance_hosts") == 0 || cs_libpq_knows(keyword);
}
