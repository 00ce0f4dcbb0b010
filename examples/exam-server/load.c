/* Sits an exam with many candidates on loopback: all log in, then all ask for their paper at the same moment,
 * ROUNDS times over, then all hand in. Prints the time from a round's start to each paper's last byte.
 *
 * One thread drives every socket, so that the client takes little of the processor that the server needs. */
#include <arpa/inet.h>
#include <errno.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <time.h>
#include <unistd.h>

enum {
    MAX_CLIENTS = 1000,
    MAX_ROUNDS = 1000,
    PAPER_SIZE = 160 * 1024,
    SILENCE_MS = 30000
};

typedef enum {
    LOGIN,
    PAPER,
    ANSWERS
} step;

typedef struct {
    int id, socket;
    char token[40];
    char reply[128]; /* its first bytes */
    size_t received;
    double seconds;
} candidate;

static candidate candidates[MAX_CLIENTS];
static double times[MAX_CLIENTS * MAX_ROUNDS];
static int wrong;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static void give_up(const char *action) {
    fprintf(stderr, "exam-load: cannot %s: %s\n", action, strerror(errno));
    exit(1);
}

static void connect_to(candidate *self, long port, int poller) {
    struct sockaddr_in address = {
        .sin_family = AF_INET, .sin_port = htons((uint16_t)port), .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    self->received = 0;
    memset(self->reply, 0, sizeof self->reply);
    self->socket = socket(AF_INET, SOCK_STREAM, 0);
    if (self->socket < 0 || connect(self->socket, (struct sockaddr *)&address, sizeof address) != 0 ||
        epoll_ctl(poller, EPOLL_CTL_ADD, self->socket, &(struct epoll_event){EPOLLIN, {.ptr = self}}) != 0)
        give_up("connect");
}

static void ask(const candidate *self, step what) {
    char line[128];
    if (what == LOGIN)
        snprintf(line, sizeof line, "LOGIN %d secret-%d\n", self->id, self->id);
    else if (what == PAPER)
        snprintf(line, sizeof line, "PAPER %s\n", self->token);
    else
        snprintf(line, sizeof line, "ANSWERS %s the answers of candidate %d\n", self->token, self->id);
    if (send(self->socket, line, strlen(line), MSG_NOSIGNAL) < 0)
        give_up("send");
}

/* True at the end of the reply. */
static bool receive(candidate *self) {
    static char bytes[2 * PAPER_SIZE];
    ssize_t count = recv(self->socket, bytes, sizeof bytes, 0);
    if (count <= 0)
        return true;
    if (self->received < sizeof self->reply - 1) {
        size_t room = sizeof self->reply - 1 - self->received;
        memcpy(self->reply + self->received, bytes, (size_t)count < room ? (size_t)count : room);
    }
    self->received += (size_t)count;
    return false;
}

static bool is_right(candidate *self, step what) {
    if (strncmp(self->reply, "OK ", 3) != 0)
        return false;
    char *body, title[32];
    size_t length = strtoul(self->reply + 3, &body, 10);
    if (*body++ != '\n' || self->received != (size_t)(body - self->reply) + length)
        return false;
    if (what == LOGIN)
        snprintf(self->token, sizeof self->token, "%.36s", body);
    snprintf(title, sizeof title, "Paper %d,", 1 + self->id % 4);
    return what != PAPER || (length == PAPER_SIZE && strncmp(body, title, strlen(title)) == 0);
}

static void all_at_once(step what, long port, long count) {
    int poller = epoll_create1(0);
    double began = now();
    for (int i = 0; i < count; i++) {
        candidates[i].id = i + 1;
        connect_to(&candidates[i], port, poller);
        ask(&candidates[i], what);
    }
    for (long left = count; left > 0;) {
        struct epoll_event events[64];
        errno = ETIMEDOUT;
        int ready = epoll_wait(poller, events, 64, SILENCE_MS);
        if (ready <= 0)
            give_up("get a reply");
        for (int i = 0; i < ready; i++) {
            candidate *self = events[i].data.ptr;
            if (!receive(self))
                continue;
            self->seconds = now() - began;
            /* A reset leaves no TIME_WAIT, which would use up the ports over many rounds. */
            setsockopt(self->socket, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
            close(self->socket);
            left--;
            if (!is_right(self, what) && wrong++ == 0)
                fprintf(stderr, "exam-load: candidate %d got: %s\n", self->id, self->reply);
        }
    }
    close(poller);
}

static int by_value(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static long number_up_to(const char *text, long most) {
    char *end;
    long number = strtol(text, &end, 10);
    return *end || number < 1 || number > most ? 0 : number;
}

int main(int argc, char **argv) {
    long port = argc == 4 ? number_up_to(argv[1], 65535) : 0;
    long clients = port ? number_up_to(argv[2], MAX_CLIENTS) : 0;
    long rounds = clients ? number_up_to(argv[3], MAX_ROUNDS) : 0;
    if (!rounds) {
        fprintf(stderr, "usage: exam-load PORT CLIENTS ROUNDS (at most %d clients and %d rounds)\n",
                MAX_CLIENTS, MAX_ROUNDS);
        return 2;
    }
    all_at_once(LOGIN, port, clients);
    size_t count = 0;
    double sum = 0, began = now();
    for (int round = 0; round < rounds; round++) {
        all_at_once(PAPER, port, clients);
        for (int i = 0; i < clients; i++)
            sum += times[count++] = candidates[i].seconds;
    }
    double seconds = now() - began;
    all_at_once(ANSWERS, port, clients);

    qsort(times, count, sizeof *times, by_value);
    printf("count=%zu seconds=%f wrong=%d mean=%f p50=%f p99=%f\n", count, seconds, wrong,
           sum / (double)count, times[count / 2], times[count * 99 / 100]);
    return wrong ? 1 : 0;
}
