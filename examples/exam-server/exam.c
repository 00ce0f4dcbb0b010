#include "exam.h"

#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
    MAX_REQUEST = 16384,
    MAX_WORDS = 2
};

/* How long a slow client may keep a thread, for its request and again for the reply. */
#define CLIENT_SECONDS 5.0

static const struct {
    const char *verb;
    size_t words;
    const char *sql, *if_no_row;
} requests[] = {
    {"LOGIN", 2,
     "update candidates set token = gen_random_uuid() "
     "where id = $1 and password_hash = sha256(convert_to($2, 'UTF8')) returning token",
     "wrong candidate or password"},
    {"PAPER", 1, "select body from papers join candidates on paper = papers.id where token = $1",
     "not logged in"},
    {"ANSWERS", 2,
     "insert into answers select id, $2 from candidates where token = $1 "
     "on conflict do nothing returning 'received'",
     "not logged in, or already handed in"},
};

static bool becomes_ready(int socket, short event, double deadline) {
    double left = deadline - cistern_now();
    return left > 0 && poll(&(struct pollfd){.fd = socket, .events = event}, 1, (int)(left * 1000) + 1) > 0;
}

static bool read_line(int socket, char *line, size_t size) {
    double deadline = cistern_now() + CLIENT_SECONDS;
    for (size_t used = 0; used < size && becomes_ready(socket, POLLIN, deadline);) {
        ssize_t count = recv(socket, line + used, size - used, 0);
        if (count <= 0)
            break;
        char *end = memchr(line + used, '\n', (size_t)count);
        if (end) {
            end -= end > line && end[-1] == '\r';
            *end = '\0';
            return line + strlen(line) == end;
        }
        used += (size_t)count;
    }
    return false;
}

static void send_all(int socket, const char *data, size_t length, int flags) {
    double deadline = cistern_now() + CLIENT_SECONDS;
    do {
        ssize_t count = send(socket, data, length, flags | MSG_NOSIGNAL | MSG_DONTWAIT);
        if (count < 0)
            return;
        data += count;
        length -= (size_t)count;
    } while (length > 0 && becomes_ready(socket, POLLOUT, deadline));
}

void exam_turn_away(int socket, const char *reason) {
    char line[128];
    snprintf(line, sizeof line, "ERROR %.100s\n", reason);
    send_all(socket, line, strlen(line), 0);
    close(socket);
}

static void answer(int socket, const cistern_result *result) {
    size_t length;
    const char *body = cistern_result_value(result, 0, 0, &length);
    char head[32];
    snprintf(head, sizeof head, "OK %zu\n", length);
    send_all(socket, head, strlen(head), MSG_MORE);
    send_all(socket, body, length, 0);
    close(socket);
}

/* The last word takes the rest of the line. */
static bool split(char *rest, cistern_param *words, size_t count) {
    for (size_t i = 0; i < count; i++) {
        const char *word = i + 1 < count ? strsep(&rest, " ") : rest;
        if (!word)
            return false;
        words[i] = (cistern_param){.data = word, .length = strlen(word)};
    }
    return true;
}

static const char *explain(const cistern_error *error) {
    /* Class 22 is bad data, such as a token that is no UUID. */
    if (strncmp(cistern_error_name(error), "22", 2) == 0)
        return "malformed request";
    fprintf(stderr, "exam-server: %s\n", cistern_error_message(error));
    return "the database is not available; try again";
}

void exam_serve(cistern_pool *database, int socket) {
    char line[MAX_REQUEST], *rest = line;
    if (!read_line(socket, line, sizeof line)) {
        exam_turn_away(socket, "expected one line of text, of at most 16 KB, within 5 s");
        return;
    }
    const char *verb = strsep(&rest, " ");
    size_t kind = 0, kinds = sizeof requests / sizeof *requests;
    while (kind < kinds && strcmp(requests[kind].verb, verb) != 0)
        kind++;
    cistern_param words[MAX_WORDS];
    if (kind == kinds || !split(rest, words, requests[kind].words)) {
        exam_turn_away(socket, "expected LOGIN candidate password, PAPER token, or ANSWERS token text");
        return;
    }

    cistern_error *error = NULL;
    cistern_result *result =
        cistern_query(database, NULL, requests[kind].sql, words, requests[kind].words, &error);
    if (!result)
        exam_turn_away(socket, explain(error));
    else if (cistern_result_rows(result) == 0)
        exam_turn_away(socket, requests[kind].if_no_row);
    else
        answer(socket, result);
    cistern_result_free(result);
    cistern_error_free(error);
}
