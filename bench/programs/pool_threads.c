/* Many threads on one pool, through the public C API. PoolThreads.java does the same with HikariCP.
 *
 * Usage: pool_threads URL SQL ROWS. Each line of input is a run, "THREADS SIZE SECONDS", and is
 * answered with a line of figures. */
#include <err.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include <cistern.h>

enum {
    BALANCE_COLUMN = 2,
    CACHE_LINE = 64,
};

static const double WARM_UP_SECONDS = 0.2;

static _Atomic enum {
    WARMING_UP,
    MEASURING,
    STOPPED
} phase;

typedef struct {
    _Alignas(CACHE_LINE) pthread_t thread;
    unsigned seed;
    long count, wrong;
    double *latencies;
    size_t used, capacity;
} client;

static cistern_pool *pool;
static pthread_barrier_t all_started;
static const char *sql;
static long row_count;

static void require(bool done, cistern_error *const *error) {
    if (!done)
        errx(1, "%s", error ? cistern_error_message(*error) : "out of memory or threads");
}

static void record(client *self, double latency) {
    if (self->used == self->capacity) {
        self->capacity = self->capacity * 2 + 256;
        self->latencies = reallocarray(self->latencies, self->capacity, sizeof(double));
        require(self->latencies, NULL);
    }
    self->latencies[self->used++] = latency;
}

static bool look_up(long id) {
    char text[24];
    cistern_param param = {.data = text, .length = (size_t)snprintf(text, sizeof text, "%ld", id)};
    cistern_result *result = cistern_query(pool, NULL, sql, &param, 1, NULL);
    if (!result)
        return false;
    bool right = cistern_result_rows(result) == 1 &&
                 strtol(cistern_result_value(result, 0, BALANCE_COLUMN, NULL), NULL, 10) == id * 7 % 1000;
    cistern_result_free(result);
    return right;
}

static void *query(void *argument) {
    client *self = argument;
    pthread_barrier_wait(&all_started);
    while (phase != STOPPED) {
        double started = cistern_now();
        self->wrong += !look_up(1 + rand_r(&self->seed) % row_count);
        /* A query that outlasts the run is timed too, or a starved thread would go unseen. */
        if (phase != WARMING_UP)
            record(self, cistern_now() - started);
        self->count += phase == MEASURING;
    }
    return NULL;
}

static void open_pool(const char *url, const char *size) {
    cistern_error *error = NULL;
    cistern_options *options = cistern_options_new();
    require(options, NULL);
    const char *const values[][2] = {{"url", url}, {"min", size}, {"max", size}, {"acquire_timeout", "30"}};
    for (size_t i = 0; i < sizeof values / sizeof *values; i++)
        require(cistern_options_set(options, values[i][0], values[i][1], &error), &error);
    if (pool) {
        require(cistern_pool_configure(pool, options, &error), &error);
    } else {
        pool = cistern_pool_new(options, &error);
        require(pool, &error);
    }
    require(cistern_pool_wait_ready(pool, 30, &error), &error);
    cistern_options_free(options);
}

static void pause_for(double seconds) {
    time_t whole = (time_t)seconds;
    nanosleep(&(struct timespec){whole, (long)((seconds - (double)whole) * 1e9)}, NULL);
}

static int ascending(const void *left, const void *right) {
    double a = *(const double *)left;
    double b = *(const double *)right;
    return (a > b) - (a < b);
}

static void run(unsigned threads, double seconds) {
    client *clients = aligned_alloc(CACHE_LINE, threads * sizeof *clients);
    require(clients, NULL);
    phase = WARMING_UP;
    pthread_barrier_init(&all_started, NULL, threads + 1);
    for (unsigned i = 0; i < threads; i++) {
        clients[i] = (client){.seed = i};
        require(pthread_create(&clients[i].thread, NULL, query, &clients[i]) == 0, NULL);
    }
    pthread_barrier_wait(&all_started);
    pause_for(WARM_UP_SECONDS);
    double started = cistern_now();
    clock_t cpu = clock();
    phase = MEASURING;
    pause_for(seconds);
    phase = STOPPED;
    seconds = cistern_now() - started;
    cpu = clock() - cpu;

    client all = {0};
    for (unsigned i = 0; i < threads; i++) {
        pthread_join(clients[i].thread, NULL);
        all.count += clients[i].count;
        all.wrong += clients[i].wrong;
        for (size_t n = 0; n < clients[i].used; n++)
            record(&all, clients[i].latencies[n]);
        free(clients[i].latencies);
    }
    pthread_barrier_destroy(&all_started);
    if (all.used == 0)
        errx(1, "no query was answered");
    qsort(all.latencies, all.used, sizeof(double), ascending);
    printf("count=%ld seconds=%g wrong=%ld cpu=%g p50=%g p99=%g slowest=%g\n", all.count, seconds, all.wrong,
           (double)cpu / CLOCKS_PER_SEC, all.latencies[all.used / 2], all.latencies[all.used * 99 / 100],
           all.latencies[all.used - 1]);
    (void)fflush(stdout);
    free(all.latencies);
    free(clients);
}

int main(int count, char **arguments) {
    if (count != 4)
        errx(2, "usage: pool_threads URL SQL ROWS");
    sql = arguments[2];
    row_count = strtol(arguments[3], NULL, 10);
    char threads[16], size[16], seconds[16];
    while (scanf("%15s %15s %15s", threads, size, seconds) == 3) {
        open_pool(arguments[1], size);
        run((unsigned)strtoul(threads, NULL, 10), strtod(seconds, NULL));
    }
    return 0;
}
