#include "base/text.h"

#include <ctype.h>
#include <string.h>
#include <sys/param.h>

void cs_text_copy(char *to, size_t size, const char *from) {
    size_t length = from ? strnlen(from, size) : 0;
    if (length > 0 && length == size) {
        length--;
        while (length > 0 && ((unsigned char)from[length] & 0xC0) == 0x80)
            length--;
    }
    if (length > 0)
        memcpy(to, from, length);
    to[length] = '\0';
}

size_t cs_text_character_length(const char *text) {
    static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
    const unsigned char *at = (const unsigned char *)text;
    if (*at < 0x80)
        return 1;
    size_t length = *at >= 0xF8 ? 0 : *at >= 0xF0 ? 4 : *at >= 0xE0 ? 3 : *at >= 0xC0 ? 2 : 0;
    uint32_t code = *at & (0x7FU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((at[i] & 0xC0) != 0x80)
            return 0;
        code = code << 6 | (at[i] & 0x3F);
    }
    return code >= least[length] && code <= 0x10FFFF && (code < 0xD800 || code > 0xDFFF) ? length : 0;
}

void cs_text_copy_sql(char *to, size_t size, const char *sql) {
    cs_text_copy(to, size, sql);
    if (!strcasestr(to, "password"))
        return;
    for (char *at = to; (at = strpbrk(at, "'$")); at++) {
        if (*at == '\'' || !isdigit((unsigned char)at[1])) {
            cs_text_copy(at, size - (size_t)(at - to), "...");
            return;
        }
    }
}

void cs_text_quote_name(char *to, const char *name) {
    for (*to++ = '"'; *name; *to++ = *name++) {
        if (*name == '"')
            *to++ = '"';
    }
    memcpy(to, "\"", 2);
}

static uint64_t mix(uint64_t hash, uint64_t word) {
    hash = (hash ^ word) * 0x9E3779B97F4A7C15U;
    return hash ^ (hash >> 32);
}

uint64_t cs_text_hash(const char *text, size_t length) {
    uint64_t hash = length, word;
    for (; length >= sizeof word; text += sizeof word, length -= sizeof word) {
        memcpy(&word, text, sizeof word);
        hash = mix(hash, word);
    }
    word = 0;
    memcpy(&word, text, length);
    return mix(mix(hash, word), 0);
}

enum {
    LONGEST_NAME = 64
};

/* Levenshtein's distance, with a swap of two neighbours counted as one edit. */
static size_t distance(const char *a, const char *b) {
    size_t rows = strnlen(a, LONGEST_NAME), columns = strnlen(b, LONGEST_NAME);
    unsigned char cost[LONGEST_NAME + 1][LONGEST_NAME + 1];
    for (size_t i = 0; i <= rows; i++) {
        for (size_t j = 0; j <= columns; j++) {
            size_t best = i + j;
            if (i > 0 && j > 0) {
                best = cost[i - 1][j - 1] + (size_t)(tolower((unsigned char)a[i - 1]) != b[j - 1]);
                best = MIN(best, MIN(cost[i - 1][j], cost[i][j - 1]) + 1U);
            }
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                best = MIN(best, cost[i - 2][j - 2] + 1U);
            cost[i][j] = (unsigned char)best;
        }
    }
    return cost[rows][columns];
}

const char *cs_text_nearest(const char *name, const char *const *candidates, size_t count) {
    const char *nearest = NULL;
    size_t least = SIZE_MAX;
    for (size_t i = 0; i < count; i++) {
        size_t edits = distance(name, candidates[i]);
        if (edits < least) {
            least = edits;
            nearest = candidates[i];
        }
    }
    return nearest;
}

uint64_t cs_block_hash(const void *block, size_t size) {
    uint64_t hash = 0, word;
    for (size_t at = 0; at + sizeof word <= size; at += sizeof word) {
        memcpy(&word, (const char *)block + at, sizeof word);
        hash = (hash ^ hash >> 32 ^ word) * 0x9e3779b97f4a7c15;
    }
    return hash >> 11;
}
