/* Public structs that start with their size: a caller may have been built against a shorter one. */
#ifndef CS_BASE_SIZED_H
#define CS_BASE_SIZED_H

#include <string.h>

/* Copies what both have, and keeps the size of `to`. */
static inline void cs_sized_copy(void *to, size_t to_size, const void *from, size_t from_size) {
    memcpy(to, from, to_size < from_size ? to_size : from_size);
    memcpy(to, &to_size, sizeof to_size);
}

/* The caller's struct itself if it is whole, or else its copy in the zeroed `spare`. NULL is all zeroes. */
static inline const void *cs_sized_read(const void *given, void *spare, size_t size) {
    size_t given_size = given ? *(const size_t *)given : 0;
    if (given_size >= size)
        return given;
    if (given)
        cs_sized_copy(spare, size, given, given_size);
    return spare;
}

/* Stores entry `index` of an array whose first entry gives the size of each, or 0 if they are whole. */
static inline void cs_sized_store(void *array, size_t capacity, size_t index, const void *entry,
                                  size_t size) {
    if (index < capacity) {
        size_t stride = *(size_t *)array ? *(size_t *)array : size;
        cs_sized_copy((char *)array + index * stride, stride, entry, size);
    }
}

#endif
