/* Intrusive, circular, doubly linked lists. A link that is in no list points at itself. */
#ifndef CS_BASE_LIST_H
#define CS_BASE_LIST_H

#include <stdbool.h>
#include <stddef.h>

#define CS_CONTAINER(pointer, type, member) ((type *)(void *)((char *)(pointer)-offsetof(type, member)))
#define CS_COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* Visits each link; the body may remove the one it is given. */
#define CS_EACH(link, list)                                                                                  \
    for (cs_link *link = (list)->next, *link##_next = link->next; link != (list);                            \
         link = link##_next, link##_next = link->next)

typedef struct cs_link {
    struct cs_link *prev, *next;
} cs_link;

static inline void cs_list_init(cs_link *list) {
    list->prev = list->next = list;
}

static inline bool cs_list_empty(const cs_link *list) {
    return list->next == list;
}

static inline void cs_list_push_front(cs_link *list, cs_link *link) {
    link->prev = list;
    link->next = list->next;
    list->next->prev = link;
    list->next = link;
}

static inline void cs_list_push_back(cs_link *list, cs_link *link) {
    cs_list_push_front(list->prev, link);
}

static inline void cs_list_remove(cs_link *link) {
    link->prev->next = link->next;
    link->next->prev = link->prev;
    cs_list_init(link);
}

/* Moves all of `from` to the end of `to`. */
static inline void cs_list_append(cs_link *to, cs_link *from) {
    if (cs_list_empty(from))
        return;
    from->next->prev = to->prev;
    to->prev->next = from->next;
    from->prev->next = to;
    to->prev = from->prev;
    cs_list_init(from);
}

static inline cs_link *cs_list_pop_front(cs_link *list) {
    cs_link *link = list->next;
    if (link == list)
        return NULL;
    list->next = link->next;
    link->next->prev = list;
    cs_list_init(link);
    return link;
}

#endif
