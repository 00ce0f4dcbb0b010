/* A request's life: it arrives, waits in its process's pool, and goes through the database. If that fails,
 * its caller may pause and try again. */
#include "base/error.h"
#include "metrics/histogram.h"
#include "simulator/world.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define TIMER_GRAIN CS_MILLISECOND
#define LONGEST_BACKOFF 3600.0

typedef struct csl_request {
    cs_waiter waiter;
    cs_heap_node node; /* among those that wait, or that pause */
    cs_time due;       /* the end of that */
    cs_link link;      /* among the spare ones */
    csl_process *process;
    csl_kind_outcome *outcome;
    csl_transaction transaction;
    double size;
    cs_time arrived;      /* for its first attempt */
    cs_time waiting_from; /* that, or when it last lost a connection */
    int retried;
    uint64_t random; /* its own, so that its retries are the same in every pool */
    struct csl_request *made_before;
    char client[CSL_LONGEST_NAME + 24], key[CSL_LONGEST_NAME + 24];
} request;

static request *request_of(const cs_heap_node *node) {
    return CS_CONTAINER(node, request, node);
}

static bool is_due_before(const cs_heap_node *a, const cs_heap_node *b) {
    return request_of(a)->due < request_of(b)->due;
}

void csl_requests_init(csl_world *world) {
    cs_list_init(&world->spare);
    world->retries.before = is_due_before;
    world->next_retry = CS_NEVER;
    for (size_t i = 0; world->processes && i < world->scenario->processes; i++)
        world->processes[i].waiting.before = is_due_before;
}

static void add_duration(csl_durations *durations, cs_time duration) {
    cs_histogram_add(&durations->histogram, duration);
    if (duration > durations->longest)
        durations->longest = duration;
}

static void end_request(csl_world *world, request *caller, csl_durations *durations) {
    add_duration(durations, world->now - caller->arrived);
    cs_list_push_front(&world->spare, &caller->link);
}

static void plan_next_retry(csl_world *world) {
    world->next_retry = world->retries.root ? request_of(world->retries.root)->due : CS_NEVER;
}

static void stop_for_memory(csl_world *world) {
    world->out_of_memory = true;
    world->due = world->now;
}

/* `count` is where the failure is counted, if it was the last attempt. */
static void fail_attempt(csl_world *world, request *caller, uint64_t *count) {
    const csl_kind *kind = caller->transaction.kind;
    if (caller->retried >= kind->retries || world->is_draining) {
        ++*count;
        end_request(world, caller, &caller->outcome->failure);
        return;
    }
    double mean = fmin(kind->backoff * pow(kind->backoff_factor, caller->retried++), LONGEST_BACKOFF);
    double jitter = 0.5 + (double)(csl_draw(&caller->random) >> 32) * 0x1p-32;
    caller->due = world->now + cs_from_seconds(mean * jitter);
    cs_heap_insert(&world->retries, &caller->node);
    plan_next_retry(world);
    if (++world->pausing > CSL_MOST_PAUSING)
        stop_for_memory(world);
}

static void take_refusal(csl_world *world, request *caller) {
    cistern_code code = cistern_error_code(caller->waiter.error);
    bool timed_out = code == CISTERN_TIMEOUT || code == CISTERN_UNAVAILABLE;
    cistern_error_free(caller->waiter.error);
    fail_attempt(world, caller, timed_out ? &caller->outcome->timeouts : &caller->outcome->rejected);
}

static void take_answer(csl_world *world, request *caller) {
    if (!caller->waiter.slot) {
        take_refusal(world, caller);
        return;
    }
    add_duration(&caller->outcome->wait, world->now - caller->waiting_from);
    CS_CONTAINER(caller->waiter.slot, csl_connection, slot)->holder = &caller->transaction;
    caller->transaction.size = caller->size;
    cs_time own = caller->transaction.kind->query_timeout;
    caller->transaction.deadline = cs_after(world->now, own ? own : caller->process->settings->query_timeout);
    csl_database_begin(&world->database, &caller->transaction, world->now);
}

void csl_requests_answer(csl_world *world, cs_waiter *waiter) {
    request *caller = CS_CONTAINER(waiter, request, waiter);
    cs_heap_remove(&caller->process->waiting, &caller->node);
    world->waiting--;
    take_answer(world, caller);
}

/* Rounded up, so that a flood of timeouts is handled in batches. */
static cs_time timer_for(const request *caller) {
    return (caller->waiter.deadline / TIMER_GRAIN + 1) * TIMER_GRAIN;
}

static void enqueue(csl_process *process, request *caller) {
    caller->due = caller->waiter.deadline;
    cs_heap_insert(&process->waiting, &caller->node);
    process->world->waiting++;
    if (caller->due < process->due)
        csl_process_wake_by(process, timer_for(caller));
}

cs_time csl_requests_next_timeout(const csl_process *process) {
    return process->waiting.root ? timer_for(request_of(process->waiting.root)) : CS_NEVER;
}

void csl_requests_time_out(csl_process *process) {
    csl_world *world = process->world;
    while (csl_requests_next_timeout(process) <= world->now) {
        request *first = request_of(process->waiting.root);
        cs_pool_withdraw(process->pool, &first->waiter, true, world->now);
        csl_requests_answer(world, &first->waiter);
        csl_process_run_effects(process);
    }
}

static request *new_request(csl_world *world) {
    cs_link *spare = cs_list_pop_front(&world->spare);
    if (spare)
        return CS_CONTAINER(spare, request, link);
    request *caller = calloc(1, sizeof *caller);
    if (caller) {
        caller->made_before = world->last_made;
        world->last_made = caller;
    }
    return caller;
}

static void describe(request *caller, const csl_stream *stream) {
    const csl_kind *kind = stream->kind;
    cs_waiter *waiter = &caller->waiter;
    waiter->client = kind->client;
    waiter->work = kind->work;
    waiter->key = NULL;
    waiter->key_length = 0;
    waiter->timeout = kind->acquire_timeout;
    waiter->tables = kind->tables;
    if (kind->numbers_clients) {
        snprintf(caller->client, sizeof caller->client, "%s %" PRIu64, kind->client,
                 caller->outcome->requests);
        waiter->client = caller->client;
    }
    if (kind->passes_key) {
        waiter->key = caller->key;
        waiter->key_length =
            (size_t)snprintf(caller->key, sizeof caller->key, "%s %" PRIu32, kind->table, stream->key + 1);
    }
    caller->transaction.kind = kind;
    caller->size = stream->size;
    caller->random = ~stream->random;
    caller->retried = 0;
    caller->transaction.key = stream->key;
}

static inline void attempt(csl_world *world, request *caller, csl_process *process) {
    caller->process = process;
    caller->outcome->attempts++;
    caller->waiter.deadline = CS_NEVER;
    if (cs_pool_acquire(process->pool, &caller->waiter, world->now))
        take_answer(world, caller);
    else
        enqueue(process, caller);
    csl_process_run_effects(process);
}

void csl_requests_arrive(csl_world *world) {
    const csl_stream *stream = world->traffic.next;
    csl_process *process = &world->processes[stream->process];
    request *caller = new_request(world);
    if (!caller) {
        stop_for_memory(world);
        return;
    }
    caller->arrived = caller->waiting_from = world->now;
    caller->outcome = &world->outcome->kinds[stream->kind->number];
    caller->outcome->requests++;
    describe(caller, stream);
    csl_traffic_advance(&world->traffic);
    attempt(world, caller, process);
}

void csl_requests_retry(csl_world *world) {
    request *caller = request_of(world->retries.root);
    cs_heap_remove(&world->retries, &caller->node);
    world->pausing--;
    plan_next_retry(world);
    size_t process = csl_pick_process(world->scenario, (uint32_t)csl_draw(&caller->random));
    attempt(world, caller, &world->processes[process]);
}

/* Returns the request that the database's next event ends, or NULL. It stays valid until the next arrival. */
static inline request *step_database(csl_world *world) {
    csl_transaction *transaction = csl_database_step(&world->database, world->now);
    if (!transaction)
        return NULL;
    request *caller = CS_CONTAINER(transaction, request, transaction);
    csl_kind_outcome *outcome = caller->outcome;
    outcome->busy_seconds += cs_to_seconds(world->now - transaction->began);
    if (transaction->lock_wait > 0)
        outcome->lock_seconds += cs_to_seconds(transaction->lock_wait);
    if (transaction->cancelled) {
        caller->waiting_from = world->now;
        fail_attempt(world, caller, transaction->revoked ? &outcome->rejected : &outcome->query_timeouts);
    } else {
        end_request(world, caller, &outcome->latency);
    }
    return caller;
}

void csl_requests_proceed(csl_world *world) {
    const request *caller = step_database(world);
    if (caller)
        csl_process_release(caller->process, caller->waiter.slot);
}

void csl_requests_drain(csl_world *world) {
    world->is_draining = true;
    for (cs_time next; (next = csl_database_next_event(&world->database)) < CS_NEVER; step_database(world))
        world->now = next > world->now ? next : world->now;
}

void csl_requests_free(csl_world *world) {
    while (world->last_made) {
        request *caller = world->last_made;
        world->last_made = caller->made_before;
        free(caller);
    }
}
