/* A loopback TCP proxy in front of PostgreSQL that delays, freezes and cuts. proxy.lua is the module to use.
 *
 * usage: proxy PORT SERVER_PORT
 * It prints a control port. Each datagram to that is a command and a number. The answer, sent once the
 * command has taken effect, holds the counters.
 */
#include <arpa/inet.h>
#include <errno.h>
#include <math.h>
#include <netinet/tcp.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/timerfd.h>
#include <time.h>
#include <unistd.h>

enum {
    READ_SIZE = 64 * 1024,
    MAX_QUEUED = 4 * 1024 * 1024,
    MAX_EVENTS = 256,
    CANCEL_REQUEST_CODE = 80877102,
};

/* Bytes on their way. An empty chunk is the end of the stream. */
typedef struct chunk {
    struct chunk *next;
    double due;
    size_t size, sent;
    char bytes[];
} chunk;

/* One socket, with what was read from it. epoll is edge-triggered, so readiness is remembered here. */
typedef struct {
    int fd;
    bool readable, writable, hung_up;
    bool ended;     /* the end of the stream was read */
    bool delivered; /* and passed on */
    chunk *first, *last;
    size_t queued;
} side;

typedef struct route {
    struct route *next;
    side client, server;
    double connect_at; /* 0 until the first packet shows whether this is a cancel request */
    bool frozen, silent;
} route;

static struct {
    int epoll, server_port;
    route *routes;
    double one_way, connect_delay, connect_jitter, cancel_delay, silent_connects;
    bool freeze_new, muted;
    long accepted, cancels, open, peak, bytes_to_server, bytes_to_client;
    double wake_at;
} proxy;

static int must(int result, const char *what) {
    if (result < 0) {
        perror(what);
        exit(EXIT_FAILURE);
    }
    return result;
}

static void *allocate(size_t size) {
    void *memory = calloc(1, size);
    if (!memory)
        abort();
    return memory;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static bool is_due(double time) {
    if (time <= now())
        return true;
    proxy.wake_at = fmin(proxy.wake_at, time);
    return false;
}

static struct sockaddr_in loopback(int port) {
    return (struct sockaddr_in){
        .sin_family = AF_INET, .sin_port = htons((uint16_t)port), .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
}

static void watch(side *end, int fd, uint32_t events) {
    end->fd = fd;
    struct epoll_event event = {.events = events | EPOLLIN | EPOLLRDHUP | EPOLLET, .data.ptr = end};
    must(epoll_ctl(proxy.epoll, EPOLL_CTL_ADD, fd, &event), "epoll_ctl");
}

static void watch_stream(side *end, int fd) {
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    watch(end, fd, EPOLLOUT);
}

static int bind_port(int type, int port) {
    int fd = must(socket(AF_INET, type | SOCK_NONBLOCK, 0), "socket");
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){type == SOCK_STREAM}, sizeof(int));
    struct sockaddr_in address = loopback(port);
    must(bind(fd, (struct sockaddr *)&address, sizeof address), "bind");
    return fd;
}

static void receive(side *from) {
    static char buffer[READ_SIZE];
    while (from->readable && !from->ended && from->queued < MAX_QUEUED) {
        ssize_t count = recv(from->fd, buffer, sizeof buffer, 0);
        if (count < 0 && errno == EAGAIN) {
            from->readable = false;
            return;
        }
        size_t size = count > 0 ? (size_t)count : 0;
        chunk *added = allocate(sizeof *added + size);
        added->due = now() + proxy.one_way;
        added->size = size;
        memcpy(added->bytes, buffer, size);
        *(from->first ? &from->last->next : &from->first) = added;
        from->last = added;
        from->queued += size;
        from->ended = size == 0;
        from->readable = size == sizeof buffer || from->hung_up;
    }
}

static void drop_first(side *from) {
    chunk *first = from->first;
    from->first = first->next;
    from->queued -= first->size;
    free(first);
}

static void deliver(side *from, side *to, long *counter) {
    while (from->first && to->writable && is_due(from->first->due)) {
        chunk *first = from->first;
        if (first->size == 0) {
            shutdown(to->fd, SHUT_WR);
            from->delivered = true;
            drop_first(from);
            return;
        }
        ssize_t count = send(to->fd, first->bytes + first->sent, first->size - first->sent, MSG_NOSIGNAL);
        if (count < 0 && errno == EAGAIN) {
            to->writable = false;
            return;
        }
        if (count > 0) {
            first->sent += (size_t)count;
            *counter += count;
        }
        if (count < 0 || first->sent == first->size)
            drop_first(from);
    }
}

static void forward(side *from, side *to, long *counter) {
    do {
        receive(from);
        deliver(from, to, counter);
    } while (from->readable && !from->ended && from->queued < MAX_QUEUED);
}

static bool is_cancel_request(const chunk *packet) {
    uint32_t header[2];
    if (packet->size < sizeof header)
        return false;
    memcpy(header, packet->bytes, sizeof header);
    return ntohl(header[1]) == CANCEL_REQUEST_CODE;
}

/* A refused connect shows as the end of the server's stream. */
static void connect_when_due(route *link) {
    receive(&link->client);
    if (!link->client.first)
        return;
    if (link->connect_at == 0) {
        bool cancel = is_cancel_request(link->client.first);
        proxy.cancels += cancel;
        double delay = cancel ? proxy.cancel_delay : proxy.connect_delay + proxy.connect_jitter * drand48();
        link->connect_at = now() + delay;
    }
    if (!is_due(link->connect_at))
        return;
    int fd = must(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0), "socket");
    struct sockaddr_in address = loopback(proxy.server_port);
    (void)connect(fd, (struct sockaddr *)&address, sizeof address);
    watch_stream(&link->server, fd);
}

/* Returns false when the route is finished. */
static bool advance(route *link) {
    if (link->frozen)
        return true;
    if (link->silent) {
        receive(&link->client);
        return !link->client.ended;
    }
    if (link->server.fd < 0) {
        connect_when_due(link);
        return true;
    }
    forward(&link->client, &link->server, &proxy.bytes_to_server);
    if (!proxy.muted)
        forward(&link->server, &link->client, &proxy.bytes_to_client);
    return !link->server.delivered;
}

static void close_side(side *end, bool reset) {
    while (end->first)
        drop_first(end);
    if (end->fd < 0)
        return;
    struct linger linger = {.l_onoff = reset};
    setsockopt(end->fd, SOL_SOCKET, SO_LINGER, &linger, sizeof linger);
    close(end->fd);
}

static void remove_route(route **place, bool reset) {
    route *link = *place;
    *place = link->next;
    close_side(&link->client, reset);
    close_side(&link->server, reset);
    free(link);
    proxy.open--;
}

static void accept_clients(side *listener) {
    listener->readable = false;
    for (int fd; (fd = accept4(listener->fd, NULL, NULL, SOCK_NONBLOCK)) >= 0;) {
        route *link = allocate(sizeof *link);
        link->server.fd = -1;
        link->frozen = proxy.freeze_new;
        link->silent = proxy.silent_connects > 0;
        proxy.silent_connects -= link->silent;
        link->next = proxy.routes;
        proxy.routes = link;
        watch_stream(&link->client, fd);
        proxy.accepted++;
        if (++proxy.open > proxy.peak)
            proxy.peak = proxy.open;
    }
}

static void set_frozen(bool existing, bool later) {
    for (route *link = proxy.routes; link; link = link->next)
        link->frozen = existing;
    proxy.freeze_new = later;
}

static void obey(const char *command, double value) {
    if (strcmp(command, "round_trip") == 0)
        proxy.one_way = value / 2;
    else if (strcmp(command, "connect_delay") == 0)
        proxy.connect_delay = value;
    else if (strcmp(command, "connect_jitter") == 0)
        proxy.connect_jitter = value;
    else if (strcmp(command, "cancel_delay") == 0)
        proxy.cancel_delay = value;
    else if (strcmp(command, "silent") == 0)
        proxy.silent_connects = value;
    else if (strcmp(command, "freeze") == 0)
        set_frozen(true, value != 0);
    else if (strcmp(command, "thaw") == 0)
        set_frozen(false, false);
    else if (strcmp(command, "mute") == 0)
        proxy.muted = value != 0;
    else if (strcmp(command, "cut") == 0)
        while (proxy.routes)
            remove_route(&proxy.routes, true);
}

static void answer_commands(side *control) {
    control->readable = false;
    for (;;) {
        char text[256] = "";
        struct sockaddr_in sender;
        socklen_t length = sizeof sender;
        if (recvfrom(control->fd, text, sizeof text - 1, 0, (struct sockaddr *)&sender, &length) < 0)
            return;
        char *value = text;
        const char *command = strsep(&value, " ");
        obey(command, value ? strtod(value, NULL) : 0);
        int size =
            snprintf(text, sizeof text,
                     "accepted=%ld cancels=%ld open=%ld peak=%ld bytes_to_server=%ld bytes_to_client=%ld",
                     proxy.accepted, proxy.cancels, proxy.open, proxy.peak, proxy.bytes_to_server,
                     proxy.bytes_to_client);
        sendto(control->fd, text, (size_t)size, 0, (struct sockaddr *)&sender, length);
    }
}

static void wait_for_events(int timer) {
    static double armed_for;
    if (isfinite(proxy.wake_at) && proxy.wake_at != armed_for) {
        armed_for = proxy.wake_at;
        double later = armed_for + 1e-6; /* so that rounding cannot make it early */
        struct itimerspec when = {.it_value = {(time_t)later, (long)(fmod(later, 1) * 1e9)}};
        must(timerfd_settime(timer, TFD_TIMER_ABSTIME, &when, NULL), "timerfd_settime");
    }
    struct epoll_event events[MAX_EVENTS];
    int count = epoll_wait(proxy.epoll, events, MAX_EVENTS, -1);
    for (int i = 0; i < count; i++) {
        side *end = events[i].data.ptr;
        end->hung_up |= (events[i].events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR)) != 0;
        end->readable |= end->hung_up || (events[i].events & EPOLLIN);
        end->writable |= end->hung_up || (events[i].events & EPOLLOUT);
    }
}

int main(int argc, char **argv) {
    if (argc != 3) {
        (void)fputs("usage: proxy PORT SERVER_PORT\n", stderr);
        return EXIT_FAILURE;
    }
    static side listener, control, timer;
    proxy.epoll = must(epoll_create1(0), "epoll_create1");
    proxy.server_port = (int)strtol(argv[2], NULL, 10);
    watch(&timer, must(timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK), "timerfd_create"), 0);
    watch(&listener, bind_port(SOCK_STREAM, (int)strtol(argv[1], NULL, 10)), 0);
    must(listen(listener.fd, SOMAXCONN), "listen");
    watch(&control, bind_port(SOCK_DGRAM, 0), 0);
    struct sockaddr_in address = {0};
    must(getsockname(control.fd, (struct sockaddr *)&address, &(socklen_t){sizeof address}), "getsockname");
    (void)fprintf(stderr, "control port %d\n", ntohs(address.sin_port));

    for (;;) {
        if (listener.readable)
            accept_clients(&listener);
        if (control.readable)
            answer_commands(&control);
        proxy.wake_at = INFINITY;
        for (route **place = &proxy.routes; *place;) {
            if (advance(*place))
                place = &(*place)->next;
            else
                remove_route(place, false);
        }
        wait_for_events(timer.fd);
    }
}
