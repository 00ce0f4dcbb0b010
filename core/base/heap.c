#include "base/heap.h"

#include <stddef.h>

/* Makes one a child of the other, and returns that other with its `prev` and `next` as they were. No branch
 * depends on the keys, since none could be predicted. */
static inline cs_heap_node *join(const cs_heap *heap, cs_heap_node *a, cs_heap_node *b) {
    cs_heap_node *pair[] = {a, b};
    bool b_first = heap->before(b, a);
    cs_heap_node *parent = pair[b_first], *child = pair[!b_first];
    cs_heap_node *behind[] = {child, parent->child};
    behind[parent->child != NULL]->prev = child;
    child->prev = parent;
    child->next = parent->child;
    parent->child = child;
    return parent;
}

/* Both are roots, and either may be NULL. */
static cs_heap_node *meld(const cs_heap *heap, cs_heap_node *a, cs_heap_node *b) {
    if (!a || !b)
        return a ? a : b;
    return join(heap, a, b);
}

static cs_heap_node *meld_siblings(const cs_heap *heap, cs_heap_node *siblings) {
    cs_heap_node *pairs = NULL;
    while (siblings) {
        cs_heap_node *first = siblings, *second = first->next;
        siblings = second ? second->next : NULL;
        cs_heap_node *pair = second ? join(heap, first, second) : first;
        pair->next = pairs;
        pairs = pair;
    }
    cs_heap_node *root = pairs;
    if (!root)
        return NULL;
    for (pairs = root->next; pairs;) {
        cs_heap_node *pair = pairs;
        pairs = pair->next;
        root = join(heap, root, pair);
    }
    root->prev = root->next = NULL;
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
