/* Accepts connections on loopback, and gives each to a thread in one of three ways. All three share one pool
 * of database connections, so only the threading differs. SIGTERM or SIGINT finishes what was accepted. */
#include <arpa/inet.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "exam.h"

#define STOP_SECONDS 30.0

static cistern_pool *database;
static cistern_workers *workers; /* NULL for a thread per request */
static atomic_int in_flight;

static cistern_error *serve_as_task(void *socket) {
    exam_serve(database, (int)(intptr_t)socket);
    in_flight--;
    return NULL;
}

static void *serve_as_thread(void *socket) {
    return serve_as_task(socket);
}

static bool hand_over(int socket) {
    void *argument = (void *)(intptr_t)socket;
    if (workers)
        return cistern_workers_execute(
            workers, &CISTERN_INIT(cistern_task, .run = serve_as_task, .argument = argument), NULL);
    pthread_t thread;
    return pthread_create(&thread, NULL, serve_as_thread, argument) == 0 && pthread_detach(thread) == 0;
}

static void accept_until_signalled(int listener, int signals) {
    struct pollfd watched[] = {{.fd = listener, .events = POLLIN}, {.fd = signals, .events = POLLIN}};
    while (poll(watched, 2, -1) < 0 || !watched[1].revents) {
        int socket = accept(listener, NULL, NULL);
        if (socket < 0) {
            usleep(1000); /* out of descriptors, until a request ends */
            continue;
        }
        in_flight++;
        if (!hand_over(socket)) {
            in_flight--;
            exam_turn_away(socket, "the server is busy; try again");
        }
    }
}

static int listen_on(long port) {
    struct sockaddr_in address = {
        .sin_family = AF_INET, .sin_port = htons((uint16_t)port), .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    int listener = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    if (listener < 0)
        return -1;
    setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (bind(listener, (struct sockaddr *)&address, sizeof address) == 0 && listen(listener, 4096) == 0)
        return listener;
    close(listener);
    return -1;
}

static bool open_database(const char *url, cistern_error **error) {
    cistern_options *options = cistern_options_new();
    if (options && cistern_options_set(options, "url", url, error) &&
        cistern_options_set(options, "name", "exam", error) &&
        cistern_options_set(options, "min", "10", error) && cistern_options_set(options, "max", "10", error))
        database = cistern_pool_new(options, error);
    cistern_options_free(options);
    return database && cistern_pool_wait_ready(database, 10, error);
}

static bool open_workers(const char *mode, cistern_error **error) {
    if (strcmp(mode, "thread") == 0)
        return true;
    cistern_workers_settings settings = {.size = sizeof settings};
    cistern_workers_preset(strcmp(mode, "fixed") == 0 ? CISTERN_PRESET_FIXED : CISTERN_PRESET_CACHED,
                           &settings);
    workers = cistern_workers_new("exam", &settings, NULL, error);
    return workers != NULL;
}

static bool finish(void) {
    double deadline = cistern_now() + STOP_SECONDS;
    while (in_flight > 0 && cistern_now() < deadline)
        usleep(1000);
    if (in_flight > 0)
        return false;
    cistern_workers_unref(workers);
    cistern_pool_close(database, 5, NULL);
    cistern_pool_unref(database);
    return true;
}

int main(int argc, char **argv) {
    char *end = "";
    long port = argc == 4 ? strtol(argv[2], &end, 10) : 0;
    if (port < 1 || port > 65535 || *end ||
        (strcmp(argv[1], "thread") != 0 && strcmp(argv[1], "fixed") != 0 && strcmp(argv[1], "cached") != 0)) {
        fprintf(stderr, "usage: exam-server thread|fixed|cached PORT DATABASE_URL\n");
        return 2;
    }
    sigset_t stops;
    sigemptyset(&stops);
    sigaddset(&stops, SIGTERM);
    sigaddset(&stops, SIGINT);
    pthread_sigmask(SIG_BLOCK, &stops, NULL);

    cistern_error *error = NULL;
    if (!open_database(argv[3], &error) || !open_workers(argv[1], &error)) {
        fprintf(stderr, "exam-server: %s\n", error ? cistern_error_message(error) : "out of memory");
        cistern_error_free(error);
        return 1;
    }
    int signals = signalfd(-1, &stops, 0), listener = signals < 0 ? -1 : listen_on(port);
    if (listener < 0) {
        perror("exam-server: cannot listen");
        return 1;
    }
    printf("listening on 127.0.0.1:%ld\n", port);
    fflush(stdout);
    accept_until_signalled(listener, signals);
    close(listener);
    return finish() ? 0 : 1;
}
