#include "record/scrub.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <string.h>

#include "base/text.h"
#include "record/lines.h"

#define ADDRESS "(address)"
#define DIGITS "0123456789"
enum {
    STEM = 6,        /* a word this long is known by its start, so that a key is found even if it was cut */
    MOST_WORDS = 32, /* of one key */
    LONGEST = 2048
};

typedef struct {
    char text[LONGEST];
    size_t length;
} draft;

static void add(draft *out, const char *text, size_t length) {
    length = length < LONGEST - 1 - out->length ? length : LONGEST - 1 - out->length;
    memcpy(out->text + out->length, text, length);
    out->length += length;
    out->text[out->length] = '\0';
}

static bool is_digit(char c) {
    return c >= '0' && c <= '9';
}

static bool is_letter(char c) {
    return ((c | 0x20) >= 'a' && (c | 0x20) <= 'z') || (c & 0x80);
}

static size_t word_length(const char *text, size_t most) {
    size_t length = 0;
    while (length < most && (is_letter(text[length]) || is_digit(text[length])))
        length++;
    return length;
}

/* ---- Keys ---- */

/* Letter case is ignored. It is never 0. */
static uint32_t stem_hash(const char *word, size_t length) {
    char stem[STEM];
    length = length < STEM ? length : STEM;
    for (size_t i = 0; i < length; i++)
        stem[i] = (char)(word[i] | 0x20);
    return (uint32_t)cs_text_hash(stem, length) | 1U << 31;
}

/* Where the hash is, or would go. */
static size_t place_of(const uint32_t *half, uint32_t hash) {
    size_t place = hash % CS_KEY_WORDS;
    while (half[place] && half[place] != hash)
        place = (place + 1) % CS_KEY_WORDS;
    return place;
}

static void learn(cs_key_words *words, uint32_t hash) {
    if (words->count == CS_KEY_WORDS / 2) {
        words->half = !words->half;
        words->count = 0;
        memset(words->halves[words->half], 0, sizeof words->halves[0]);
    }
    uint32_t *half = words->halves[words->half], *place = &half[place_of(half, hash)];
    words->count += !*place;
    *place = hash;
}

void cs_key_words_learn(void *words, const char *key, size_t length) {
    for (size_t at = 0, left = MOST_WORDS; at < length && left > 0; at++) {
        size_t word = word_length(key + at, length - at);
        if (word > 0) {
            learn(words, stem_hash(key + at, word));
            left--;
        }
        at += word;
    }
}

/* A short word of a key counts only as a whole, and a longer one anywhere in another. */
static bool is_from_key(const cs_key_words *words, const char *word, size_t length) {
    for (size_t at = 0; at == 0 || at + STEM <= length; at++) {
        uint32_t hash = stem_hash(word + at, length - at);
        for (size_t half = 0; half < 2; half++)
            if (words->halves[half][place_of(words->halves[half], hash)])
                return true;
    }
    return false;
}

static void hide_keys(const cs_key_words *words, const char *text, draft *out) {
    while (*text) {
        size_t length = word_length(text, SIZE_MAX);
        if (length > 0 && is_from_key(words, text, length))
            add(out, "?", 1);
        else
            add(out, text, length ? length : 1);
        text += length ? length : 1;
    }
}

/* ---- Addresses ---- */

/* Four numbers, parted by dots or, as in the name of a host, by dashes or underscores. */
static bool starts_ipv4(const char *at) {
    char separator = at[strspn(at, DIGITS)];
    for (int part = 0; part < 4; part++) {
        size_t digits = strspn(at, DIGITS);
        if (digits == 0 || digits > 3 || (part < 3 && at[digits] != separator))
            return false;
        at += digits + 1;
        if (!separator || !strchr(".-_", separator))
            return false;
    }
    return true;
}

/* In SQL, `::` is a cast. */
static bool starts_ipv6(const char *at, const char *end) {
    char text[INET6_ADDRSTRLEN];
    size_t length = strspn(at, DIGITS "abcdefABCDEF:");
    if (length >= sizeof text || at + length > end)
        length = 0;
    for (struct in6_addr address; length > 2; length--) {
        cs_text_copy(text, length + 1, at);
        if (strpbrk(text, DIGITS) && word_length(at + length, 1) == 0 &&
            inet_pton(AF_INET6, text, &address) == 1)
            return true;
    }
    return false;
}

/* Of a connection string. */
static bool starts_keyword(const char *at) {
    static const char *const keywords[] = {
        "host=", "hostaddr=", "user=", "dbname=", "password=", "pgpassword="};
    for (size_t i = 0; i < CS_COUNT(keywords); i++)
        if (strncasecmp(at, keywords[i], strlen(keywords[i])) == 0)
            return true;
    return false;
}

static bool has_address(const char *start, const char *end, bool is_prose) {
    size_t dots = 0;
    for (const char *at = start; at < end; at++) {
        bool follows_word = at > start && word_length(at - 1, 1), precedes_word = word_length(at + 1, 1);
        dots = *at == '/' ? 0 : dots + (*at == '.' && follows_word && precedes_word);
        if ((*at == '@' && at > start && at[-1] != '<' && precedes_word) || strncmp(at, "://", 3) == 0 ||
            (follows_word && strncmp(at, "%40", 3) == 0) || (is_prose && dots >= 2) ||
            (is_prose && !follows_word && (at == start || at[-1] != '_') && starts_keyword(at)) ||
            (is_digit(*at) && (at == start || !is_digit(at[-1])) && starts_ipv4(at)) ||
            (!follows_word && starts_ipv6(at, end)))
            return true;
    }
    return false;
}

/* All that stands between two spaces goes, since nothing says where the name in an address starts. In prose,
 * so does what could be a host's name. */
static bool hide_addresses(const char *text, bool is_prose, draft *out) {
    bool found = false;
    while (*text) {
        size_t length = strcspn(text, " \t\r\n");
        bool hides = has_address(text, text + length, is_prose);
        length += length == 0;
        add(out, hides ? ADDRESS : text, hides ? strlen(ADDRESS) : length);
        found |= hides;
        text += length;
    }
    return found;
}

/* ---- Literals ---- */

static bool opens_literal(const char *text, const char *at, const char *quotes) {
    if (*at == '$')
        return !is_digit(at[1]) && at[1 + word_length(at + 1, SIZE_MAX)] == '$';
    /* An apostrophe follows a word, but so does the quote of E'...'. */
    bool follows_word = at - text >= 2 && word_length(at - 2, 2) == 2;
    return strchr(quotes, *at) && !(*at == '\'' && follows_word && word_length(at + 1, 3) < 3);
}

/* A literal may hold quotes itself, so all goes from the first to the last, or to the end if they do not
 * pair. */
static bool hide_literals(const char *text, const char *quotes, draft *out) {
    const char *first = text;
    while (*first && !opens_literal(text, first, quotes))
        first++;
    add(out, text, (size_t)(first - text));
    if (!*first)
        return false;
    const char *last = first;
    size_t count = 0;
    for (const char *at = first; *at; at++) {
        count += *at == *first;
        last = *at == *first || opens_literal(text, at, quotes) ? at : last;
    }
    add(out, "?", 1);
    if (count % 2 == 0 && *last == *first)
        add(out, last + 1, strlen(last + 1));
    return true;
}

/* ---- Text and names ---- */

void cs_scrub_text(const cs_key_words *words, const char *text, char out[CS_SCRUBBED_SIZE]) {
    draft unquoted = {0}, unaddressed = {0}, unkeyed = {0};
    hide_literals(text, "'\"", &unquoted);
    hide_addresses(unquoted.text, true, &unaddressed);
    hide_keys(words, unaddressed.text, &unkeyed);
    cs_text_copy(out, CS_SCRUBBED_SIZE, unkeyed.text);
}

static bool is_in_sql_name(char c) {
    return is_letter(c) || is_digit(c) || c == '_' || c == '.' || c == '$';
}

/* Where these words end, if they come next. */
static const char *after(const char *at, const char *words) {
    at += *at == ' ';
    size_t length = strlen(words);
    return strncasecmp(at, words, length) == 0 && !is_in_sql_name(at[length]) ? at + length : NULL;
}

/* `at` follows SET. NULL if no value does. */
static const char *find_value(const char *at) {
    static const char *const forms[] = {"role", "session authorization", "time zone"};
    const char *scoped = after(at, "local") ? after(at, "local") : after(at, "session"), *end = NULL;
    for (size_t i = 0; i < CS_COUNT(forms); i++)
        if ((end = after(at, forms[i])) || (scoped && (end = after(scoped, forms[i]))))
            return *end ? end : NULL;
    for (; *at && *at != ';' && !end; at++)
        end = *at == '=' ? at + 1 : *at == ' ' || *at == '"' ? after(at + 1, "to") : NULL;
    return end;
}

/* SET takes a bare word for a value, also as a clause of ALTER or CREATE. */
static void hide_setting(draft *name) {
    const char *statement = name->text, *value = NULL;
    for (const char *at = name->text; *at && !value; at++) {
        statement = *at == ';' ? at + 1 : statement;
        bool may_set =
            at == statement || (*at == ' ' && (after(statement, "alter") || after(statement, "create")));
        if (may_set && after(at, "set"))
            value = find_value(after(at, "set"));
    }
    if (value) {
        name->length = (size_t)(value - name->text);
        add(name, " ?", 2);
    }
}

/* As in nginx's $binary_remote_addr. */
static bool is_packed_address(const char *name) {
    size_t length = strlen(name);
    return (length == sizeof(struct in_addr) || length == sizeof(struct in6_addr)) && !cs_is_printable(name);
}

bool cs_scrub_name(const char *name, char out[CISTERN_NAME_SIZE]) {
    if (is_packed_address(name)) {
        cs_text_copy(out, CISTERN_NAME_SIZE, ADDRESS);
        return true;
    }
    draft unquoted = {0}, unaddressed = {0};
    bool found = hide_literals(name, "'", &unquoted);
    hide_setting(&unquoted);
    found |= hide_addresses(unquoted.text, false, &unaddressed);
    cs_text_copy(out, CISTERN_NAME_SIZE, unaddressed.text);
    return found;
}

/* The index of its alias, or `count`. */
static size_t find_alias(const cs_aliases *aliases, const char *name) {
    uint64_t hash = cs_text_hash(name, strlen(name));
    size_t index = 0;
    while (index < aliases->count && aliases->hashes[index] != hash)
        index++;
    return index;
}

static void name_alias(size_t index, char out[CISTERN_NAME_SIZE]) {
    (void)snprintf(out, CISTERN_NAME_SIZE, "(address %zu)", index + 1);
}

void cs_scrub_rule(cs_aliases *aliases, const char *name, char out[CISTERN_NAME_SIZE]) {
    if (!cs_scrub_name(name, out) && strncmp(name, "::", 2) != 0)
        return;
    size_t index = find_alias(aliases, name);
    if (index == aliases->count && index < CS_COUNT(aliases->hashes))
        aliases->hashes[aliases->count++] = cs_text_hash(name, strlen(name));
    name_alias(index, out);
}

/* The words after a literal may be that literal's own. */
static void hide_doubtful(char *shape, size_t size) {
    char *first = shape + strcspn(shape, "?\""), *at = first;
    while (*at && !is_letter(*at))
        at++;
    if (*at)
        cs_text_copy(first, size - (size_t)(first - shape), "...");
}

void cs_scrub_stray_rule(const cs_key_words *words, char name[CISTERN_NAME_SIZE]) {
    draft unkeyed = {0};
    if (strncmp(name, "(address ", 9) == 0)
        return;
    hide_doubtful(name, CISTERN_NAME_SIZE);
    hide_keys(words, name, &unkeyed);
    cs_text_copy(name, CISTERN_NAME_SIZE, unkeyed.text);
}

bool cs_scrub_kind(const cs_aliases *aliases, const cs_kind_name *name, char out[CISTERN_NAME_SIZE]) {
    cs_kind_name copy = *name;
    if (!name->is_client && name->verdict == CS_VERDICT_INVALID)
        cs_text_copy(copy.text, sizeof copy.text, "(invalid)");
    else if (!name->is_client && name->verdict == CS_VERDICT_NONE)
        hide_doubtful(copy.text, sizeof copy.text);
    if (!cs_scrub_name(copy.text, out) && !*name->range)
        return false;
    size_t index = find_alias(aliases, *name->range ? name->range : name->text);
    if (index < aliases->count)
        name_alias(index, out);
    return name->is_client && index == aliases->count;
}
