/* An intrusive pairing heap, so that keeping things in order never allocates. */
#ifndef CS_BASE_HEAP_H
#define CS_BASE_HEAP_H

#include <stdbool.h>

typedef struct cs_heap_node {
    struct cs_heap_node *child, *next;
    struct cs_heap_node *prev; /* the previous sibling, or a first child's parent; NULL for the root */
} cs_heap_node;

typedef struct {
    cs_heap_node *root;
    bool (*before)(const cs_heap_node *a, const cs_heap_node *b);
} cs_heap;

void cs_heap_insert(cs_heap *heap, cs_heap_node *node);
/* Does nothing to a zeroed node, or one that was removed. Never compares `node`, so its key may be stale. */
void cs_heap_remove(cs_heap *heap, cs_heap_node *node);

#endif
