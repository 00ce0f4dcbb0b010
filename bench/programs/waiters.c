/* The cost of a long queue. One connection goes round a ring of callers, each of whom takes it, gives it back
 * and joins the queue again.
 *
 * Usage: waiters URL WAITERS RULES SECONDS. With rules, the callers are spread over that many named clients.
 */
#include <err.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include <cistern.h>

enum {
    TURNS_BETWEEN_CLOCK_READS = 256,
    NAME_SIZE = 32,
};

typedef struct {
    char client[NAME_SIZE];
    cistern_call *call;
} caller;

static cistern_error *error;
static caller *answered;

static void require(bool done) {
    if (!done)
        errx(1, "%s", error ? cistern_error_message(error) : "out of memory");
}

static cistern_pool *open_pool(const char *url, long rules, const caller *callers) {
    cistern_options *options = cistern_options_new();
    require(options);
    const char *const values[][2] = {
        {"url", url}, {"min", "1"}, {"max", "1"}, {"max_waiting", "100000"}, {"acquire_timeout", "60"}};
    for (size_t i = 0; i < sizeof values / sizeof *values; i++)
        require(cistern_options_set(options, values[i][0], values[i][1], &error));
    for (long i = 0; i < rules; i++)
        require(cistern_options_set_client(options, callers[i].client, "max", "1", &error));
    cistern_pool *pool = cistern_pool_new(options, &error);
    require(pool && cistern_pool_wait_ready(pool, 30, &error));
    cistern_options_free(options);
    return pool;
}

static void note_answer(void *context) {
    answered = context;
}

static void join_queue(cistern_pool *pool, caller *self) {
    cistern_view view = CISTERN_INIT(cistern_view, .client = self->client[0] ? self->client : NULL);
    self->call = cistern_call_acquire(pool, &view, &error);
    require(self->call);
    cistern_call_notify(self->call, note_answer, self);
}

/* The heap that a queued one-row query takes, with its text and its parameter. */
static double bytes_for_each_query(cistern_pool *pool, caller *callers, long count) {
    cistern_param id = {.data = "12345", .length = 5};
    cistern_request request =
        CISTERN_INIT(cistern_request, .sql = "select id, branch, balance, note from accounts where id = $1",
                     .params = &id, .count = 1);
    struct mallinfo2 before = mallinfo2();
    for (long i = 0; i < count; i++) {
        callers[i].call = cistern_call_pool(pool, NULL, &request, &error);
        require(callers[i].call);
    }
    struct mallinfo2 after = mallinfo2();
    for (long i = 0; i < count; i++)
        cistern_call_free(callers[i].call);
    return (double)(after.uordblks + after.hblkhd - before.uordblks - before.hblkhd) / (double)count;
}

int main(int count, char **arguments) {
    if (count != 5)
        errx(2, "usage: waiters URL WAITERS RULES SECONDS");
    long waiters = strtol(arguments[2], NULL, 10);
    long rules = strtol(arguments[3], NULL, 10);
    double seconds = strtod(arguments[4], NULL);
    if (waiters < 1 || rules > waiters)
        errx(2, "there must be a waiter, and one for each rule");
    caller *callers = calloc((size_t)waiters, sizeof *callers);
    require(callers);
    for (long i = 0; rules > 0 && i < waiters; i++)
        (void)snprintf(callers[i].client, NAME_SIZE, "client-%ld", i % rules);

    cistern_pool *pool = open_pool(arguments[1], rules, callers);
    cistern_conn *conn = cistern_acquire(pool, NULL, &error);
    require(conn);
    double bytes = bytes_for_each_query(pool, callers, waiters);
    for (long i = 0; i < waiters; i++)
        join_queue(pool, &callers[i]);

    long turns = 0;
    long out_of_turn = 0;
    double started = cistern_now();
    clock_t cpu = clock();
    for (; turns % TURNS_BETWEEN_CLOCK_READS != 0 || cistern_now() < started + seconds; turns++) {
        answered = NULL;
        cistern_release(conn);
        while (!answered)
            cistern_loop_run();
        caller *next = answered;
        out_of_turn += next != &callers[turns % waiters];
        error = cistern_call_take_error(next->call);
        conn = cistern_call_take_conn(next->call);
        require(conn);
        cistern_call_free(next->call);
        join_queue(pool, next);
    }
    printf("count=%ld seconds=%g wrong=%ld cpu=%g bytes=%g\n", turns, cistern_now() - started, out_of_turn,
           (double)(clock() - cpu) / CLOCKS_PER_SEC, bytes);
    free(callers);
    return 0;
}
