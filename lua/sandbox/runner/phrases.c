#include "sandbox/runner/phrases.h"

#include <string.h>

enum {
    PROBES = 6,
    SHORTEST_DISTINCT = 4
};

static bool is_digit(char c) {
    return c >= '0' && c <= '9';
}

static char lower(char c) {
    return (char)(c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c);
}

static bool is_letter(char c) {
    return (lower(c) >= 'a' && lower(c) <= 'z') || (unsigned char)c >= 0x80;
}

static bool is_in_word(char c) {
    return is_letter(c) || is_digit(c);
}

static size_t count(bool (*is_counted)(char), const char *text, size_t length) {
    size_t found = 0;
    for (size_t i = 0; i < length; i++)
        found += is_counted(text[i]);
    return found;
}

/* FNV-1a, with a start of its own for each probe, and mixed so that the low bits depend on all the others. */
static size_t bit_of(const csl_phrases *set, const char *text, size_t length, unsigned probe) {
    uint64_t hash = 0xcbf29ce484222325 * (2 * probe + 1);
    for (size_t i = 0; i < length; i++)
        hash = (hash ^ (unsigned char)lower(text[i])) * 0x100000001b3;
    hash = (hash ^ hash >> 32) * 0x9e3779b97f4a7c15;
    return (hash >> 32) % (8 * sizeof set->bits);
}

static void add_piece(csl_phrases *set, const char *piece, size_t length) {
    if (length > CSL_TELLING_LENGTH)
        length = CSL_TELLING_LENGTH;
    if (count(is_letter, piece, length) == 0 && count(is_digit, piece, length) < SHORTEST_DISTINCT)
        return;
    set->has_any = true;
    for (unsigned probe = 0; probe < PROBES; probe++) {
        size_t bit = bit_of(set, piece, length, probe);
        set->bits[bit / 8] |= (uint8_t)(1U << bit % 8);
    }
}

/* In pieces, between the characters that a message may escape or replace. */
void csl_phrases_add(csl_phrases *set, const char *phrase) {
    for (const char *end = phrase;; end++) {
        if ((unsigned char)*end >= ' ' && *end != '"' && *end != '\\' && *end != 0x7f)
            continue;
        add_piece(set, phrase, (size_t)(end - phrase));
        if (!*end)
            return;
        phrase = end + 1;
    }
}

static bool has(const csl_phrases *set, const char *piece, size_t length) {
    for (unsigned probe = 0; probe < PROBES; probe++) {
        size_t bit = bit_of(set, piece, length, probe);
        if (!(set->bits[bit / 8] & 1U << bit % 8))
            return false;
    }
    return true;
}

static bool stands_out(const char *text, const char *at, size_t length) {
    return length == CSL_TELLING_LENGTH ||
           (length >= SHORTEST_DISTINCT && count(is_letter, at, length) > 0) ||
           ((at == text || !is_in_word(at[-1])) && !is_in_word(at[length]));
}

bool csl_phrases_occur(const csl_phrases *set, const char *text, const char *except) {
    for (const char *at = text; set->has_any && *at; at++)
        for (size_t length = 1; length <= CSL_TELLING_LENGTH && at[length - 1]; length++)
            if (has(set, at, length) && stands_out(text, at, length) &&
                !(except && memmem(except, strlen(except), at, length)))
                return true;
    return false;
}
