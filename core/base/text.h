/* Small text routines that the core and the binding share. */
#ifndef CS_BASE_TEXT_H
#define CS_BASE_TEXT_H

#include <stddef.h>
#include <stdint.h>

/* Copies what fits in `size` bytes with a terminator, and never cuts a UTF-8 character. NULL is empty. */
void cs_text_copy(char *to, size_t size, const char *from);
/* The same for a statement that will be shown. One that mentions a password is cut at its first literal. */
void cs_text_copy_sql(char *to, size_t size, const char *sql);
/* Of the character that starts here, in a terminated text, or 0 if it is not UTF-8. */
size_t cs_text_character_length(const char *text);
/* As an SQL identifier. `to` has room for twice the name's length, and 3 more. */
void cs_text_quote_name(char *to, const char *name);
/* Not for secrets, nor for tables that an outsider can fill without bound. */
uint64_t cs_text_hash(const char *text, size_t length);
/* The candidate with the smallest edit distance from `name`, ignoring letter case. */
const char *cs_text_nearest(const char *name, const char *const *candidates, size_t count);
/* For large structs, eight bytes at a time. `size` is a multiple of that. It has 53 bits, to fit a double. */
uint64_t cs_block_hash(const void *block, size_t size);

#endif
