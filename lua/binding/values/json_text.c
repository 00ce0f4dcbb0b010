/* A scalar is written at once. Anything long or nested gets a frame, which takes steps of bounded work. */
#include "binding/values/json_text.h"

#include <stdlib.h>
#include <string.h>

enum {
    FIRST_CAPACITY = 16 * 1024,
    SLACK = 16,     /* for the punctuation of one step */
    MOST_DEPTH = 32 /* each level doubles the quotes inside it, so no reply has as many */
};

#define NOT_ISO "the session's DateStyle is not ISO: give the view settings = { datestyle = \"ISO\" }"
#define CHANGED "the value does not fit its type, which may just have been changed"

struct csl_json_frame {
    const char *plan, *at, *end;
    const char *member_plan; /* of the element or field that is in hand, or was last */
    bool opened, in_member, in_quotes, had_quotes;
    char *member; /* without its quotes and escapes. It is kept for later values */
    size_t member_length, member_capacity;
};

typedef csl_json_frame frame;
typedef csl_json_writer writer;

void csl_clear_json_writer(writer *self) {
    for (int i = 0; self->frames && i < MOST_DEPTH; i++)
        free(self->frames[i].member);
    free(self->frames);
    free(self->text);
}

bool csl_grow_json(writer *self, size_t size) {
    size_t capacity = self->capacity ? 2 * self->capacity : FIRST_CAPACITY;
    capacity = capacity < self->length + size ? self->length + size : capacity;
    char *text = realloc(self->text, capacity);
    if (!text)
        return false;
    self->text = text;
    self->capacity = capacity;
    return true;
}

static bool fail(writer *self, const char *problem) {
    self->problem = problem;
    return false;
}

/* Room has been made. */
static void put(writer *self, const char *text, size_t length) {
    memcpy(self->text + self->length, text, length);
    self->length += length;
}

#define PUT(self, literal) put(self, literal, sizeof(literal) - 1)

/* ---- Scalars ---- */

/* What follows the backslash. */
static const char escapes[256] = "uuuuuuuubtnufruuuuuuuuuuuuuuuuuu"
                                 "\0\0\"\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0"
                                 "\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\\";

static inline char *escape_byte(char *out, char byte) {
    char letter = escapes[(unsigned char)byte];
    if (!letter) {
        *out = byte;
        return out + 1;
    }
    *out++ = '\\';
    *out++ = letter;
    if (letter != 'u')
        return out;
    const char digits[] = {'0', '0', (char)('0' + (byte >> 4)), "0123456789abcdef"[byte & 15]};
    return mempcpy(out, digits, sizeof digits);
}

/* Copies eight bytes. False if one is a control character, a quote or a backslash. */
static inline bool copy_plain_word(char *out, const char *at) {
    const uint64_t ones = UINT64_MAX / 255;
    uint64_t word;
    memcpy(&word, at, sizeof word);
    memcpy(out, &word, sizeof word);
    uint64_t borrows = (word - ones * ' ') | ((word ^ ones * '"') - ones) | ((word ^ ones * '\\') - ones);
    return !(borrows & ~word & ones * 0x80);
}

static char *escape(char *out, const char *at, const char *end) {
    bool was_plain = false;
    while (end - at >= 8) {
        was_plain = copy_plain_word(out, at);
        if (was_plain) {
            at += 8;
            out += 8;
        } else {
            for (const char *stop = at + 8; at < stop; at++)
                out = escape_byte(out, *at);
        }
    }
    /* The last word overlaps the one before it. */
    if (was_plain && copy_plain_word(out + (end - at) - 8, end - 8))
        return out + (end - at);
    for (; at < end; at++)
        out = escape_byte(out, *at);
    return out;
}

char *csl_quote_json(char *out, const char *text, size_t length) {
    *out = '"';
    out = escape(out + 1, text, text + length);
    *out = '"';
    return out + 1;
}

static bool is_digit(char byte) {
    return byte >= '0' && byte <= '9';
}

/* 2024-02-29 12:00:00.5+05 BC becomes 2024-02-29T12:00:00.5+05:00 BC. No other DateStyle starts with the
 * year. Their texts cannot be turned into this: the order of day and month is not told, nor a zone's offset.
 */
static bool write_time(writer *self, const char *text, size_t length) {
    const char *end = text + length, *at = text;
    while (is_digit(*at))
        at++;
    bool infinite = at == text && end[-1] == 'y';
    if (!infinite && (at - text < 4 || *at != '-' || end - at < 6))
        return fail(self, NOT_ISO);
    PUT(self, "\"");
    char *out = self->text + self->length;
    if (infinite || at[6] != ' ' || !is_digit(at[7])) {
        put(self, text, length);
    } else {
        const char *era = end[-1] == 'C' ? end - 3 : end;
        put(self, text, (size_t)(era - text));
        out[at + 6 - text] = 'T';
        if (era[-3] == '+' || era[-3] == '-')
            PUT(self, ":00");
        put(self, era, (size_t)(end - era));
    }
    PUT(self, "\"");
    return true;
}

static bool open_frame(writer *self, const char *plan, const char *text, size_t length) {
    if (self->depth == MOST_DEPTH)
        return fail(self, "its type is nested too deeply");
    if (!self->frames && !(self->frames = calloc(MOST_DEPTH, sizeof(frame))))
        return false;
    frame *top = &self->frames[self->depth++];
    top->plan = plan;
    top->at = text;
    top->end = text + length;
    top->member_plan = NULL;
    top->opened = top->in_member = top->in_quotes = false;
    return true;
}

/* Writes a value, or opens a frame for it. */
static inline bool begin_value(writer *self, const char *plan, const char *text, size_t length) {
    char kind = *plan;
    if (kind == '!')
        return fail(self, plan + 1);
    if (length > CSL_STRIDE && (kind == 's' || kind == 'j'))
        return open_frame(self, plan, text, length);
    switch (kind) {
    case 'n':
    case 's':
    case 'j':
        if (!csl_reserve_json(self, CSL_JSON_ESCAPE_SIZE * length + SLACK))
            return false;
        /* NaN and the infinities are strings. */
        if (kind == 'j' || (kind == 'n' && length > 0 && is_digit(text[length - 1])))
            put(self, text, length);
        else
            self->length = (size_t)(csl_quote_json(self->text + self->length, text, length) - self->text);
        return true;
    case 'b':
        if (!csl_reserve_json(self, SLACK))
            return false;
        put(self, *text == 't' ? "true" : "false", *text == 't' ? 4 : 5);
        return true;
    case 't':
        return length == 0 ? fail(self, CHANGED)
                           : csl_reserve_json(self, length + SLACK) && write_time(self, text, length);
    default:
        return open_frame(self, plan, text, length);
    }
}

/* ---- Frames ---- */

static void step_long_scalar(writer *self, frame *top, const char *stop) {
    bool quoted = *top->plan == 's';
    if (quoted && !top->opened)
        PUT(self, "\"");
    if (quoted)
        self->length = (size_t)(escape(self->text + self->length, top->at, stop) - self->text);
    else
        put(self, top->at, (size_t)(stop - top->at));
    top->at = stop;
    if (quoted && stop == top->end)
        PUT(self, "\"");
    self->depth -= stop == top->end;
}

/* "a"=>"1", "b"=>NULL becomes {"a": "1", "b": null}. */
static void step_hstore(writer *self, frame *top, const char *stop) {
    if (!top->opened)
        PUT(self, "{");
    char *out = self->text + self->length;
    const char *at = top->at;
    for (; at < stop; at++) {
        if (*at == '"') {
            top->in_quotes = !top->in_quotes;
            *out++ = '"';
        } else if (top->in_quotes) {
            at += *at == '\\' && at + 1 < top->end;
            out = escape_byte(out, *at);
        } else {
            *out++ = (char)(*at == '=' ? ':' : *at == '>' ? ' ' : *at | 0x20);
        }
    }
    self->length = (size_t)(out - self->text);
    top->at = at;
    if (at == top->end) {
        PUT(self, "}");
        self->depth--;
    }
}

static const char *skip_plan(const char *plan) {
    switch (*plan) {
    case '[':
        return skip_plan(plan + 2);
    case 'v':
        return skip_plan(plan + 1);
    case '!':
        return plan + strlen(plan) + 1;
    case '(':
        for (plan++; *plan == ':';)
            plan = skip_plan(plan + strlen(plan) + 1);
        return plan + 1;
    default:
        return plan + 1;
    }
}

static bool open_member(frame *top, const char *plan) {
    size_t room = (size_t)(top->end - top->at) + 1;
    if (room > top->member_capacity) {
        free(top->member);
        top->member = malloc(room);
        top->member_capacity = top->member ? room : 0;
    }
    top->member_plan = plan;
    top->member_length = 0;
    top->in_member = true;
    top->had_quotes = *top->at == '"';
    return top->member != NULL;
}

/* Takes up to a stride of an element or a field, and begins to write it once it is whole. */
static bool step_member(writer *self, frame *top, const char *stop, char delimiter, char closer) {
    const char *at = top->at;
    char *out = top->member + top->member_length;
    bool in_quotes = top->in_quotes;
    for (; at < stop && (in_quotes || (*at != delimiter && *at != closer)); at++) {
        if (*at == '"' && !(in_quotes && at[1] == '"')) {
            in_quotes = !in_quotes;
        } else {
            at += (*at == '\\' || *at == '"') && at + 1 < top->end;
            *out++ = *at;
        }
    }
    *out = '\0';
    top->at = at;
    top->in_quotes = in_quotes;
    top->member_length = (size_t)(out - top->member);
    if (at >= stop && at < top->end)
        return true;
    top->in_member = false;
    if (top->had_quotes || strcmp(top->member, *top->plan == '(' ? "" : "NULL") != 0)
        return begin_value(self, top->member_plan, top->member, top->member_length);
    PUT(self, "null");
    return true;
}

static bool step_array(writer *self, frame *top, const char *stop) {
    bool vector = *top->plan == 'v';
    char delimiter = (char)(vector ? ' ' : top->plan[1]);
    if (top->in_member)
        return step_member(self, top, stop, delimiter, '}');
    /* Bounds other than 1 come first, as in [0:1]={7,8}. */
    const char *equals = !top->opened && *top->at == '[' ? strchr(top->at, '=') : NULL;
    top->at = equals ? equals + 1 : top->at;
    if (vector && !top->opened)
        PUT(self, "[");
    if (top->at == top->end) {
        put(self, "]", vector);
        self->depth--;
        return true;
    }
    if (*top->at != '{' && *top->at != '}' && *top->at != delimiter)
        return open_member(top, top->plan + (vector ? 1 : 2));
    put(self, *top->at == '{' ? "[" : *top->at == '}' ? "]" : ",", 1);
    top->at++;
    return true;
}

static bool step_composite(writer *self, frame *top, const char *stop) {
    if (top->in_member)
        return step_member(self, top, stop, ',', ')');
    const char *field = top->opened ? skip_plan(top->member_plan) : top->plan + 1;
    if (*field == ')') {
        put(self, top->opened ? "}" : "{}", top->opened ? 1 : 2);
        self->depth--;
        return strcmp(top->at, top->opened ? ")" : "()") == 0 || fail(self, CHANGED);
    }
    if (*top->at != (top->opened ? ',' : '('))
        return fail(self, CHANGED);
    top->at++;
    size_t length = strlen(++field);
    if (!csl_reserve_json(self, CSL_JSON_ESCAPE_SIZE * length + SLACK))
        return false;
    put(self, top->opened ? "," : "{", 1);
    self->length = (size_t)(csl_quote_json(self->text + self->length, field, length) - self->text);
    PUT(self, ":");
    return open_member(top, field + length + 1);
}

static bool step(writer *self) {
    frame *top = &self->frames[self->depth - 1];
    const char *from = top->at, *stop = csl_stride_end(from, top->end);
    if (!csl_reserve_json(self, CSL_JSON_ESCAPE_SIZE * (size_t)(stop - from) + SLACK))
        return false;
    bool ok = true;
    if (*top->plan == '[' || *top->plan == 'v')
        ok = step_array(self, top, stop);
    else if (*top->plan == '(')
        ok = step_composite(self, top, stop);
    else if (*top->plan == 'h')
        step_hstore(self, top, stop);
    else
        step_long_scalar(self, top, stop);
    top->opened = true;
    csl_spend(&self->pace, (size_t)(top->at - from) + 1);
    return ok;
}

static csl_progress run_frames(writer *self) {
    while (self->depth > 0) {
        if (csl_must_pause(&self->pace))
            return CSL_PAUSED;
        if (!step(self))
            return CSL_FAILED;
    }
    return CSL_DONE;
}

csl_progress csl_write_json(writer *self, const char *plan, const char *text, size_t length) {
    if (self->depth == 0 && !begin_value(self, plan, text, length))
        return CSL_FAILED;
    return self->depth == 0 ? CSL_DONE : run_frames(self);
}
