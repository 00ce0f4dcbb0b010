#include "base/heap.h"

#include <stddef.h>

/* Both are roots, and either may be NULL. */
static inline cs_heap_node *meld(const cs_heap *heap, cs_heap_node *a, cs_heap_node *b) {
    if (!a || !b)
        return a ? a : b;
    cs_heap_node *parent = heap->before(b, a) ? b : a, *child = parent == a ? b : a;
    child->prev = parent;
    child->next = parent->child;
    if (child->next)
        child->next->prev = child;
    parent->child = child;
    return parent;
}

static cs_heap_node *take_first(cs_heap_node **list) {
    cs_heap_node *node = *list;
    if (node) {
        *list = node->next;
        node->prev = node->next = NULL;
    }
    return node;
}

static cs_heap_node *meld_siblings(const cs_heap *heap, cs_heap_node *siblings) {
    cs_heap_node *pairs = NULL, *root = NULL;
    while (siblings) {
        cs_heap_node *first = take_first(&siblings);
        cs_heap_node *pair = meld(heap, first, take_first(&siblings));
        pair->next = pairs;
        pairs = pair;
    }
    while (pairs)
        root = meld(heap, root, take_first(&pairs));
    return root;
}

void cs_heap_insert(cs_heap *heap, cs_heap_node *node) {
    heap->root = meld(heap, heap->root, node);
}

void cs_heap_remove(cs_heap *heap, cs_heap_node *node) {
    if (node == heap->root) {
        heap->root = NULL;
    } else if (node->prev) {
        *(node->prev->child == node ? &node->prev->child : &node->prev->next) = node->next;
        if (node->next)
            node->next->prev = node->prev;
    } else {
        return;
    }
    heap->root = meld(heap, heap->root, meld_siblings(heap, node->child));
    *node = (cs_heap_node){0};
}
