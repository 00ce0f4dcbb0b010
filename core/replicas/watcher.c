#include "replicas/watcher.h"

#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "base/thread.h"
#include "engine/dispatch.h"
#include "engine/events.h"
#include "engine/lease.h"
#include "engine/lifecycle.h"
#include "engine/outbox.h"
#include "engine/signal.h"
#include "replicas/questions.h"
#include "replicas/relay.h"

#define INTERVAL (200 * CS_MILLISECOND)
#define IDLE_INTERVAL (500 * CS_MILLISECOND)
#define IDLE_AFTER (10 * CS_SECOND)
#define CLOSING_INTERVAL (5 * CS_MILLISECOND)

enum {
    QUICK_ROUNDS = 3, /* for a new replica, whose first answer may be ahead of the primary's */
    SILENCES_BORNE = 1
};

typedef struct {
    cs_replica *replica;
    cs_question question;
    cs_standing standing;
    unsigned rounds, silences;
    cs_loan loans[2];
    cistern_events *events;
} watch;

typedef struct {
    cistern_pool *pool;
    cs_replicas *set;
    size_t count;
    watch watches[CISTERN_MAX_REPLICAS];
    cs_question question;
    cs_trail trail;
    cs_time interval, heard_at;
} watcher;

/* ---- Which to watch ---- */

/* The probe's session counts against the replica's `limit`. */
static void begin_watch(watch *watch) {
    cistern_pool *own = watch->replica->route.pool;
    if (!cistern_pool_start(own, NULL) || !cistern_pool_start(watch->replica->probe, NULL) ||
        !(watch->events = cistern_pool_subscribe(own)))
        return;
    cs_lock(own);
    cs_pool_add_outside(own->logic, 1, cs_now());
    cs_unlock_and_dispatch(own);
}

static void end_watch(watch *watch) {
    cistern_call_free(watch->question.call);
    cistern_events_free(watch->events);
    for (size_t i = 0; i < CS_COUNT(watch->loans); i++)
        cs_login_unref(watch->loans[i].given);
    cs_replica_unref(watch->replica);
}

static watch take_watch_locked(watcher *self, cs_replica *replica) {
    for (watch *known = self->watches; known < self->watches + self->count; known++) {
        if (known->replica == replica) {
            watch taken = *known;
            *known = (watch){0};
            return taken;
        }
    }
    replica->references++;
    return (watch){.replica = replica};
}

static void follow_news(watcher *self) {
    watch watches[CISTERN_MAX_REPLICAS];
    cs_lock(self->pool);
    self->set->has_news = false;
    size_t count = self->set->routes.count;
    for (size_t i = 0; i < count; i++)
        watches[i] = take_watch_locked(self, cs_replica_at(&self->set->routes, i));
    cs_unlock(self->pool);
    for (size_t i = 0; i < self->count; i++)
        end_watch(&self->watches[i]);
    for (self->count = 0; self->count < count; self->count++) {
        watch *watch = &self->watches[self->count];
        *watch = watches[self->count];
        if (!watch->events)
            begin_watch(watch);
        cs_relay_decisions(self->pool, watch->replica, self->count);
    }
}

static void relay(watcher *self) {
    for (watch *watch = self->watches; watch < self->watches + self->count; watch++) {
        cs_relay_login(self->pool, watch->replica->route.pool, &watch->loans[0]);
        cs_relay_login(self->pool, watch->replica->probe, &watch->loans[1]);
        cs_relay_budget(self->pool, watch->replica);
        if (watch->events)
            cs_relay_events(self->pool, watch->replica, watch->events);
    }
}

/* ---- Its callers, as a replica goes and returns ---- */

/* Those that wait, or with `all` those that it is serving too, are sent elsewhere. */
static void turn_away(cistern_pool *replica, bool all) {
    cs_lock(replica);
    cs_time now = cs_now();
    cs_pool_turn_away(replica->logic, now);
    cs_connection *picked = NULL;
    CS_EACH(link, cs_pool_slots(replica->logic, CS_SLOT_BUSY)) {
        cs_connection_at(link)->next_picked = picked;
        picked = cs_connection_at(link);
    }
    for (; all && picked; picked = picked->next_picked)
        cs_revoke_locked(
            picked, (cs_revocation){"its replica stopped answering", CISTERN_CONNECTION_LOST, true}, now);
    cs_unlock_and_dispatch(replica);
}

static void hear(watch *watch) {
    cistern_pool *own = watch->replica->route.pool;
    bool had_failed = *watch->standing.failure;
    cistern_code code = cs_hear_replica(&watch->question, &watch->standing);
    watch->rounds++;
    watch->silences = code == CISTERN_QUERY_TIMEOUT || code == CISTERN_TIMEOUT ? watch->silences + 1 : 0;
    if (code == CISTERN_OK && had_failed) {
        cs_lock(own);
        cs_pool_try_again(own->logic, cs_now());
        cs_unlock_and_dispatch(own);
    }
}

/* ---- Verdicts ---- */

/* True if its callers must go elsewhere. */
static bool publish_locked(watcher *self, watch *watch, cs_time now) {
    cistern_pool *pool = self->pool;
    cs_replica *replica = watch->replica;
    cs_route_entry *route = &replica->route;
    const cs_standing *standing = &watch->standing;
    cs_replica_verdict verdict =
        cs_judge_replica(&watch->standing, &self->trail, pool->settings->max_replica_lag, now);
    cs_lock(route->pool);
    if (verdict.answers && cs_pool_is_down(route->pool->logic)) {
        verdict = (cs_replica_verdict){.state = "down", .lag = verdict.lag};
        cs_text_copy(verdict.reason, sizeof verdict.reason, route->pool->counters->last_error);
    }
    cs_unlock(route->pool);
    route->answers = verdict.answers && standing->report.asked_at > route->failed_at;
    route->fresh_at = standing->fresh_at                            ? standing->fresh_at
                      : pool->settings->max_replica_lag == CS_NEVER ? 0
                                                                    : -CS_NEVER;
    route->complete_at = standing->complete_at ? standing->complete_at : 1;
    replica->lag = verdict.lag;
    memcpy(replica->reason, verdict.reason, sizeof replica->reason);
    if (strcmp(replica->state, verdict.state) != 0)
        CS_EMIT(pool, CISTERN_EVENT_REPLICA, CS_TEXT("replica", replica->name),
                CS_TEXT("state", verdict.state), CS_TEXT("previous", replica->state),
                CS_TEXT("reason", *verdict.reason ? verdict.reason : NULL));
    replica->state = verdict.state;
    return strcmp(verdict.state, "down") == 0;
}

static bool is_new(const watcher *self, const watch *watch) {
    return !watch->standing.fresh_at && !*watch->standing.failure && !*self->trail.silence &&
           watch->rounds < QUICK_ROUNDS;
}

static bool has_new(const watcher *self) {
    bool found = false;
    for (size_t i = 0; i < self->count; i++)
        found |= is_new(self, &self->watches[i]);
    return found;
}

static void publish(watcher *self, uint32_t origin) {
    cistern_pool *pool = self->pool;
    cs_routes *routes = &self->set->routes;
    bool is_down[CISTERN_MAX_REPLICAS];
    cs_lock(pool);
    cs_time now = cs_now();
    routes->origin = origin ? origin : routes->origin;
    for (size_t i = 0; i < self->count; i++)
        is_down[i] = publish_locked(self, &self->watches[i], now);
    routes->are_known |= !self->set->has_news && !has_new(self);
    self->interval = cs_earlier(now - routes->used_at < IDLE_AFTER ? INTERVAL : IDLE_INTERVAL,
                                pool->settings->max_replica_lag / 4);
    cs_unlock_and_dispatch(pool);
    for (size_t i = 0; i < self->count; i++)
        if (is_down[i])
            turn_away(self->watches[i].replica->route.pool, self->watches[i].silences > SILENCES_BORNE);
}

/* ---- Rounds ---- */

/* A replica is asked just after the primary has answered, and so is most often seen to have caught up. But a
 * silent primary must not stop that. Returns when the next question is due. */
static cs_time ask(watcher *self, cs_time now) {
    cs_time due = CS_NEVER;
    bool is_hurried = false;
    for (watch *watch = self->watches; watch < self->watches + self->count; watch++) {
        cs_question *question = &watch->question;
        bool has_heard_since = question->asked_at < self->heard_at;
        if (!question->call && (has_heard_since || now >= question->asked_at + self->interval * 3 / 2))
            cs_ask_replica(question, watch->replica->probe);
        is_hurried |= !question->call && is_new(self, watch);
        due = question->call ? due : cs_earlier(due, question->asked_at + self->interval * 3 / 2);
    }
    if (!self->question.call && (is_hurried || now >= self->question.asked_at + self->interval))
        cs_ask_primary(&self->question, self->pool, &self->trail, self->interval);
    return cs_earlier(due, (self->question.call ? now : self->question.asked_at) + self->interval);
}

static bool has_answer(const watcher *self) {
    bool found = cs_is_answered(&self->question);
    for (size_t i = 0; i < self->count; i++)
        found |= cs_is_answered(&self->watches[i].question);
    return found;
}

static void sleep_until(watcher *self, cs_time due) {
    cs_time left = due - cs_now();
    cistern_call *sleep = cistern_call_signal(self->set->wake, cs_to_seconds(left > 0 ? left : 0), NULL);
    if (!sleep)
        nanosleep(&(struct timespec){.tv_nsec = INTERVAL}, NULL);
    while (sleep && !cistern_call_done(sleep) && !has_answer(self))
        cistern_loop_wait();
    cistern_call_free(sleep);
    cistern_signal_lower(self->set->wake);
}

static void take_answers(watcher *self) {
    uint32_t origin = 0;
    if (cs_is_answered(&self->question)) {
        origin = cs_hear_primary(&self->question, &self->trail);
        self->heard_at = cs_now();
    }
    for (watch *watch = self->watches; watch < self->watches + self->count; watch++)
        if (cs_is_answered(&watch->question))
            hear(watch);
    publish(self, origin);
}

/* False once the pool is closing, or has no replica. */
static bool goes_on(watcher *self) {
    cs_lock(self->pool);
    bool is_closing = self->pool->closing, has_news = self->set->has_news;
    cs_unlock(self->pool);
    if (has_news)
        follow_news(self);
    return !is_closing && self->count > 0;
}

/* ---- The end ---- */

/* True once it has ended. Adds the callers that it stopped to `interrupted`. */
static bool close_one(cistern_pool *pool, cs_time deadline, size_t *interrupted) {
    cs_begin_close(pool, deadline);
    cs_lock(pool);
    bool has_ended = pool->close.ended;
    *interrupted += pool->close.interrupted;
    cs_unlock(pool);
    return has_ended;
}

/* The primary's close has not ended before those of its replicas, and counts their callers. */
static void close_all(watcher *self) {
    cistern_pool *pool = self->pool;
    size_t counted = 0;
    for (bool have_ended = false; !have_ended;) {
        cs_lock(pool);
        cs_time deadline = pool->close.forced ? 0 : pool->close.deadline;
        cs_unlock(pool);
        size_t interrupted = 0;
        have_ended = true;
        for (watch *watch = self->watches; watch < self->watches + self->count; watch++) {
            have_ended &= close_one(watch->replica->route.pool, deadline, &interrupted);
            have_ended &= close_one(watch->replica->probe, 0, &(size_t){0});
        }
        cs_lock(pool);
        pool->close.interrupted += interrupted - counted;
        cs_unlock(pool);
        counted = interrupted;
        relay(self);
        if (!have_ended)
            sleep_until(self, cs_now() + CLOSING_INTERVAL);
    }
}

static void drop_question(cs_question *question) {
    cistern_call_free(question->call);
    question->call = NULL;
}

static void *run(void *argument) {
    watcher *self = argument;
    cistern_pool *pool = self->pool;
    while (goes_on(self)) {
        relay(self);
        take_answers(self);
        sleep_until(self, ask(self, cs_now()));
    }
    drop_question(&self->question);
    for (size_t i = 0; i < self->count; i++)
        drop_question(&self->watches[i].question);
    close_all(self);
    for (size_t i = 0; i < self->count; i++)
        end_watch(&self->watches[i]);
    cs_lock(pool);
    self->set->is_watched = false;
    cs_list_remove(&self->set->addon.link);
    cs_wake_manager_locked(pool, 0); /* replicas may have been configured again */
    cs_unlock_and_dispatch(pool);
    cistern_pool_unpin(pool);
    free(self);
    return NULL;
}

static cs_replicas *set_of(cs_addon *addon) {
    return CS_CONTAINER(addon, cs_replicas, addon);
}

static void wake_locked(cs_addon *addon) {
    cs_signal_raise(set_of(addon)->wake);
}

static void forget_verdicts(cs_addon *addon) {
    cs_replicas *set = set_of(addon);
    set->is_watched = set->routes.are_known = false;
    for (size_t i = 0; i < set->routes.count; i++) {
        cs_replica *replica = cs_replica_at(&set->routes, i);
        replica->route.answers = false;
        replica->state = "unknown";
    }
}

static const cs_addon_hooks hooks = {.close_locked = wake_locked, .in_child = forget_verdicts};

cs_time cs_follow_replicas_locked(cistern_pool *pool) {
    cs_replicas *set = cs_replicas_of(pool);
    if (!set || set->routes.count == 0 || set->is_watched || pool->closing)
        return CS_NEVER;
    watcher *self = calloc(1, sizeof *self);
    if (self) {
        self->pool = pool;
        self->set = set;
        self->interval = INTERVAL;
    }
    if (!self || !cs_thread_start("cistern-replica", run, self, NULL)) {
        free(self);
        return cs_now() + CS_SECOND;
    }
    cistern_pool_pin(pool);
    set->is_watched = set->has_news = true;
    set->addon.hooks = &hooks;
    cs_list_push_back(&pool->addons, &set->addon.link);
    return CS_NEVER;
}
