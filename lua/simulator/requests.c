/* A request's life: it arrives, waits in its process's pool, and goes through the database. */
#include "base/error.h"
#include "metrics/histogram.h"
#include "simulator/world.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define TIMER_GRAIN CS_MILLISECOND

typedef struct csl_request {
    cs_waiter waiter;
    cs_link link; /* among those that wait, or the spare ones */
    csl_process *process;
    csl_kind_outcome *outcome;
    csl_transaction transaction;
    struct csl_request *made_before;
    char client[CSL_LONGEST_NAME + 24], key[CSL_LONGEST_NAME + 24];
} request;

static request *request_of(const cs_link *link) {
    return CS_CONTAINER(link, request, link);
}

static void add_duration(csl_durations *durations, cs_time duration) {
    cs_histogram_add(&durations->histogram, duration);
    if (duration > durations->longest)
        durations->longest = duration;
}

static void end_request(csl_world *world, request *caller, csl_durations *durations) {
    add_duration(durations, world->now - caller->waiter.arrived);
    cs_list_push_front(&world->spare, &caller->link);
}

static void take_refusal(csl_world *world, request *caller) {
    cistern_code code = cistern_error_code(caller->waiter.error);
    if (code == CISTERN_TIMEOUT || code == CISTERN_UNAVAILABLE)
        caller->outcome->timeouts++;
    else
        caller->outcome->rejected++;
    cistern_error_free(caller->waiter.error);
    end_request(world, caller, &caller->outcome->failure);
}

static void take_answer(csl_world *world, request *caller) {
    if (!caller->waiter.slot) {
        take_refusal(world, caller);
        return;
    }
    add_duration(&caller->outcome->wait, world->now - caller->waiter.arrived);
    cs_time own = caller->transaction.kind->query_timeout;
    caller->transaction.deadline = cs_after(world->now, own ? own : caller->process->settings->query_timeout);
    csl_database_begin(&world->database, &caller->transaction, world->now);
}

void csl_requests_answer(csl_world *world, cs_waiter *waiter) {
    request *caller = CS_CONTAINER(waiter, request, waiter);
    cs_list_remove(&caller->link);
    world->waiting--;
    take_answer(world, caller);
}

/* Rounded up, so that a flood of timeouts is handled in batches. */
static cs_time timer_for(const request *caller) {
    return (caller->waiter.deadline / TIMER_GRAIN + 1) * TIMER_GRAIN;
}

static void enqueue(csl_process *process, cs_link *list, request *caller) {
    cs_link *before = list->prev;
    while (before != list && request_of(before)->waiter.deadline > caller->waiter.deadline)
        before = before->prev; /* the policy has shortened acquire_timeout */
    cs_list_push_front(before, &caller->link);
    process->world->waiting++;
    if (caller->waiter.deadline < process->due)
        csl_process_wake_by(process, timer_for(caller));
}

static request *first_to_time_out(const csl_process *process) {
    request *first = NULL;
    for (size_t i = 0; i < process->world->scenario->kind_count; i++) {
        request *head = cs_list_empty(&process->waiting[i]) ? NULL : request_of(process->waiting[i].next);
        if (head && (!first || head->waiter.deadline < first->waiter.deadline))
            first = head;
    }
    return first;
}

cs_time csl_requests_next_timeout(const csl_process *process) {
    const request *first = first_to_time_out(process);
    return first ? timer_for(first) : CS_NEVER;
}

void csl_requests_time_out(csl_process *process) {
    csl_world *world = process->world;
    for (request *first; (first = first_to_time_out(process)) && timer_for(first) <= world->now;) {
        cs_pool_withdraw(process->pool, &first->waiter, true, world->now);
        csl_requests_answer(world, &first->waiter);
        csl_process_run_effects(process);
    }
}

static request *new_request(csl_world *world) {
    cs_link *spare = cs_list_pop_front(&world->spare);
    if (spare)
        return request_of(spare);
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
    waiter->deadline = CS_NEVER;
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
    caller->transaction.size = stream->size;
    caller->transaction.key = stream->key;
}

void csl_requests_arrive(csl_world *world) {
    const csl_stream *stream = world->traffic.next;
    csl_process *process = &world->processes[stream->process];
    request *caller = new_request(world);
    if (!caller) {
        world->out_of_memory = true;
        world->due = world->now;
        return;
    }
    caller->process = process;
    caller->outcome = &world->outcome->kinds[stream->index];
    caller->outcome->requests++;
    describe(caller, stream);
    csl_traffic_advance(&world->traffic);
    if (cs_pool_acquire(process->pool, &caller->waiter, world->now))
        take_answer(world, caller);
    else
        enqueue(process, &process->waiting[stream->index], caller);
    csl_process_run_effects(process);
}

/* Returns the request that the database's next event ends, or NULL. It stays valid until the next arrival. */
static inline request *step_database(csl_world *world) {
    csl_transaction *transaction = csl_database_step(&world->database, world->now);
    if (!transaction)
        return NULL;
    request *caller = CS_CONTAINER(transaction, request, transaction);
    csl_kind_outcome *outcome = caller->outcome;
    if (transaction->lock_wait > 0)
        outcome->lock_seconds += cs_to_seconds(transaction->lock_wait);
    if (transaction->cancelled) {
        outcome->query_timeouts++;
        end_request(world, caller, &outcome->failure);
    } else {
        end_request(world, caller, &outcome->latency);
    }
    return caller;
}

void csl_requests_proceed(csl_world *world) {
    const request *caller = step_database(world);
    if (caller)
        csl_process_release(caller->process, caller->waiter.slot, caller->transaction.cancelled);
}

void csl_requests_drain(csl_world *world) {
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
