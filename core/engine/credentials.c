#include "engine/credentials.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/sized.h"
#include "base/text.h"
#include "engine/connection.h"
#include "engine/dispatch.h"
#include "engine/events.h"
#include "engine/outbox.h"
#include "engine/sessions.h"
#include "engine/signal.h"
#include "options/options.h"

#define FIRST_PAUSE (50 * CS_MILLISECOND)
#define LONGEST_PAUSE (2 * CS_SECOND)
#define PROBE_INTERVAL (2 * CS_SECOND)
#define DOUBT_INTERVAL (10 * CS_SECOND)
/* A host that leaves a fetch waiting for this long was away, as a script is between its calls. */
#define AWAY (500 * CS_MILLISECOND)

enum {
    /* The server and the store of secrets never change at the same instant. */
    QUIET_REFUSALS = 4,
    MOST_STUCK_FETCHES = 16
};

static void follow_locked(cistern_pool *pool, cs_time now) {
    cs_wake_manager_locked(pool, cs_follow_credentials_locked(pool, now));
}

/* ---- The source ---- */

bool cs_source_from_options(const cistern_options *options, cs_login_source **source, cistern_error **error) {
    const cistern_credentials_source *given = cs_options_credentials(options);
    *source = NULL;
    if (!given || (!given->fetch && !given->due))
        return true;
    if (!(*source = cs_allocate(sizeof **source, error)))
        return false;
    (*source)->references = 1;
    (*source)->given = *given;
    if (given->due)
        cistern_signal_ref(given->due);
    return true;
}

void cs_login_source_unref(cs_login_source *source) {
    if (!source || atomic_fetch_sub(&source->references, 1) > 1)
        return;
    if (source->taken && source->given.release)
        source->given.release(source->given.context);
    cistern_signal_unref(source->given.due);
    free(source);
}

void cs_free_credentials(cistern_pool *pool) {
    cs_login_source_unref(pool->credentials.source);
    cs_login_unref(pool->credentials.login);
    cs_login_unref(pool->credentials.previous);
}

void cs_swap_source_locked(cistern_pool *pool, cs_login_source **source) {
    cs_credentials *self = &pool->credentials;
    cs_login_source *earlier = self->source;
    self->source = *source;
    *source = earlier;
    if (self->source)
        self->source->taken = true;
    if (self->login) {
        cs_login_unref(self->previous);
        self->previous = self->login;
    }
    self->login = NULL;
    self->user_may_change |= earlier || self->source;
    cs_forget_fetches(pool);
    *pool->counters->credentials_error = '\0';
    if (earlier)
        cs_pool_try_again(pool->logic, cs_now());
    follow_locked(pool, cs_now());
}

void cs_forget_fetches(cistern_pool *pool) {
    cs_credentials *self = &pool->credentials;
    self->settled = self->begun;
    self->deadline = CS_NEVER;
    self->needed = false;
    self->failures = self->refusals = self->brief = 0;
    self->probe_due = self->try_at = 0;
    if (!self->login || self->login->refused)
        self->fetch_at = cs_now();
}

/* ---- Fetching ---- */

/* From three quarters up to 1, so that the processes of a fleet drift apart. */
static double spread(cs_time now) {
    return 1 - (double)(cs_text_hash((const char *)&now, sizeof now) % 1024) / 4096;
}

static cs_time pause_after(unsigned rounds, cs_time now) {
    cs_time pause = rounds == 0 ? 0 : cs_earlier(FIRST_PAUSE << (rounds < 8 ? rounds - 1 : 7), LONGEST_PAUSE);
    return (cs_time)((double)pause * spread(now));
}

/* Expired ones are still worth a try once no others can be had. */
static bool is_usable(const cs_credentials *self, cs_time now) {
    return !self->source || (self->login && !self->login->refused && now >= self->try_at &&
                             (now < self->expires || self->failures > 0));
}

/* A process with no threads, or a pool that is closing, fetches only for a connect. */
static cs_time next_fetch(const cistern_pool *pool, cs_time now) {
    const cs_credentials *self = &pool->credentials;
    if (!self->source || self->deadline < CS_NEVER || pool->close.ended)
        return CS_NEVER;
    if (!pool->started)
        return self->needed ? now : CS_NEVER;
    bool unwanted = pool->closing && (is_usable(self, now) ||
                                      (cs_pool_waiting(pool->logic) == 0 && cs_list_empty(&pool->addons)));
    return unwanted ? CS_NEVER : self->fetch_at;
}

static void fail_locked(cistern_pool *pool, const char *cause, cs_time now) {
    cs_credentials *self = &pool->credentials;
    char *message = pool->counters->credentials_error;
    const char *secrets[] = {cs_login_get(self->login, "password"), cs_login_get(self->previous, "password"),
                             cs_target_get(pool->targets.current, "password")};
    size_t used = (size_t)snprintf(message, CISTERN_TEXT_SIZE, "cannot fetch the credentials: ");
    cs_login_hide_secrets(message + used, CISTERN_TEXT_SIZE - used, cause, secrets, CS_COUNT(secrets));
    self->deadline = CS_NEVER;
    self->needed = false;
    self->fetch_at = now + pause_after(++self->failures, now);
    pool->counters->credentials_errors++;
    CS_EMIT(pool, CISTERN_EVENT_CREDENTIALS_ERROR, {"message", message, 0},
            CS_NUMBER("failures", self->failures));
    cs_text_copy(self->obstacle, sizeof self->obstacle, message);
    if (is_usable(self, now))
        cs_report_setback_locked(pool, message);
    else
        cs_pool_cannot_connect(pool->logic, message, now);
}

static uint64_t begin_locked(cistern_pool *pool, cs_time now) {
    cs_credentials *self = &pool->credentials;
    self->deadline = cs_after(now, pool->settings->connect_timeout);
    pool->counters->credentials_fetches++;
    return ++self->begun;
}

typedef struct {
    cs_chore chore;
    cs_login_source *source;
    uint64_t id;
} fetch;

static void *call_source(void *argument) {
    const fetch *self = argument;
    cs_forbid_pool(self->chore.pool);
    self->source->given.fetch(self->source->given.context, self->chore.pool, self->id);
    cs_forbid_pool(NULL);
    return NULL;
}

/* With no helpers a chore runs inside its caller's loop, where the source could not wait for another pool. */
static void run_fetch(cs_chore *chore) {
    fetch *self = CS_CONTAINER(chore, fetch, chore);
    pthread_t thread;
    if (chore->pool->started)
        call_source(self);
    else if (cistern_start_thread(&thread, "cistern-fetch", 0, call_source, self, NULL))
        pthread_join(thread, NULL);
    else
        cistern_pool_end_fetch(chore->pool, self->id, NULL, "no thread could be started");
    cs_login_source_unref(self->source);
    free(self);
}

static void start_fetch_locked(cistern_pool *pool, cs_time now) {
    cs_login_source *source = pool->credentials.source;
    bool crowded = source->references > MOST_STUCK_FETCHES;
    fetch *self = crowded ? NULL : calloc(1, sizeof *self);
    if (!self) {
        fail_locked(pool, crowded ? "too many earlier fetches have not returned" : "out of memory", now);
        return;
    }
    source->references++;
    self->source = source;
    self->id = begin_locked(pool, now);
    cs_add_chore_locked(pool, &self->chore, run_fetch);
}

/* ---- A change of user ---- */

static uint64_t user_of(const cs_target *target, const cs_login *login) {
    const char *name = cs_login_get(login, "user");
    name = name ? name : cs_target_get(target, "user");
    return cs_text_hash(name, strlen(name)) | 1;
}

static bool has_other_user(const cs_slot *slot, const void *user) {
    return slot->state != CS_SLOT_CONNECTING &&
           ((const cs_connection *)slot)->user != *(const uint64_t *)user;
}

static void retire_others_locked(cistern_pool *pool, uint64_t user, cs_time now) {
    cs_credentials *self = &pool->credentials;
    self->user = user;
    cs_pool_replace(pool->logic, has_other_user, &user, (self->user_expires - now) / 2, now);
}

static bool is_unproven(const cistern_pool *pool) {
    const cs_credentials *self = &pool->credentials;
    return self->user_may_change && self->user && self->user != user_of(pool->targets.current, self->login);
}

/* As with a new URL, the old user's connections stay until the new one has been let in. */
static cs_time probe_user_locked(cistern_pool *pool, cs_time now) {
    cs_credentials *self = &pool->credentials;
    if (!is_unproven(pool) || !pool->started || pool->closing ||
        (cs_pool_total(pool->logic) == 0 && cs_list_empty(&pool->addons)))
        return CS_NEVER;
    if (now >= self->probe_due) {
        self->probe_due = now + PROBE_INTERVAL;
        cs_pool_probe(pool->logic, now);
    }
    return self->probe_due;
}

uint64_t cs_login_worked_locked(cistern_pool *pool, const cs_target *target, const cs_login *login) {
    cs_credentials *self = &pool->credentials;
    uint64_t user = user_of(target, login);
    if (login && !login->refused)
        self->refusals = 0;
    bool knows_user = !self->source || self->login;
    if (!knows_user || user != user_of(pool->targets.current, self->login))
        return user;
    if (is_unproven(pool))
        retire_others_locked(pool, user, cs_now());
    self->user = user;
    self->user_expires = self->login ? self->expires : CS_NEVER;
    self->user_may_change |= self->source != NULL;
    return user;
}

bool cs_user_is_replaced_locked(const cistern_pool *pool, uint64_t user) {
    const cs_credentials *self = &pool->credentials;
    return self->user_may_change && self->user && user != self->user;
}

/* ---- Keeping up ---- */

cs_time cs_follow_credentials_locked(cistern_pool *pool, cs_time now) {
    cs_credentials *self = &pool->credentials;
    if (now >= self->deadline) {
        char cause[80];
        snprintf(cause, sizeof cause, "no answer within connect_timeout (%lld ms)",
                 (long long)(pool->settings->connect_timeout / CS_MILLISECOND));
        fail_locked(pool, cause, now);
    }
    if (now >= next_fetch(pool, now) && self->source->given.fetch)
        start_fetch_locked(pool, now);
    cs_time due = next_fetch(pool, now);
    if (now >= due && self->source->given.due) {
        cs_signal_raise(self->source->given.due);
        due = CS_NEVER;
    }
    bool usable = is_usable(self, now);
    if (!usable && !self->failures && !(self->login && (self->login->refused || now < self->try_at)))
        cs_text_copy(self->obstacle, sizeof self->obstacle, "the credentials have yet to be fetched");
    cs_pool_hold(pool->logic, !usable && (pool->started || self->needed) ? self->obstacle : NULL,
                 self->failures > 0, now);
    if (usable)
        due = cs_earlier(due, probe_user_locked(pool, now));
    if (now < self->try_at)
        due = cs_earlier(due, self->try_at);
    if (self->login && now < self->expires)
        due = cs_earlier(due, self->expires);
    return cs_earlier(due, self->deadline);
}

bool cs_take_login_locked(cistern_pool *pool, cs_login **login) {
    cs_credentials *self = &pool->credentials;
    cs_time now = cs_now();
    bool usable = is_usable(self, now);
    *login = usable ? cs_login_ref(self->login) : NULL;
    if (!usable) {
        self->needed = true;
        follow_locked(pool, now);
    }
    return usable;
}

bool cs_login_refused_locked(cistern_pool *pool, cs_login *login, const cistern_error *error) {
    cs_credentials *self = &pool->credentials;
    cs_time now = cs_now();
    if (login->refused) /* connects that fail together are one attempt */
        return false;
    login->refused = true;
    if (login == self->login) {
        /* A store that makes a user for each fetch may be ahead of the server, as it is of a standby. Then
         * the pause helps only between the fetch and the try. */
        bool pauses_after =
            pool->started && !login->has_worked && self->previous &&
            user_of(pool->targets.current, login) != user_of(pool->targets.current, self->previous);
        cs_time pause_ends = now + pause_after(self->refusals, now);
        self->fetch_at = pauses_after ? now : pause_ends;
        self->try_at = pauses_after ? pause_ends : 0;
        cs_text_copy(self->obstacle, sizeof self->obstacle, cistern_error_message(error));
    }
    self->refusals++;
    follow_locked(pool, now);
    return self->refusals > (pool->started ? QUIET_REFUSALS : 1);
}

void cs_doubt_login_locked(cistern_pool *pool, const cs_login *login) {
    cs_credentials *self = &pool->credentials;
    cs_time now = cs_now();
    if (login != self->login || now < self->doubt_due)
        return;
    self->doubt_due = now + DOUBT_INTERVAL;
    cs_renew_login_locked(pool, now);
    follow_locked(pool, now);
}

void cs_renew_login_locked(cistern_pool *pool, cs_time now) {
    pool->credentials.fetch_at = cs_earlier(pool->credentials.fetch_at, now);
}

cs_time cs_login_awaited_until_locked(const cistern_pool *pool, cs_time now) {
    const cs_credentials *self = &pool->credentials;
    if (!self->source || self->failures > 0 || now < self->fetch_at)
        return 0;
    return self->deadline < CS_NEVER ? self->deadline : self->fetch_at + AWAY;
}

/* ---- The host's side ---- */

uint64_t cistern_pool_begin_fetch(cistern_pool *pool) {
    cs_credentials *self = &pool->credentials;
    cs_lock(pool);
    cs_time now = cs_now();
    if (now >= self->deadline) /* a process with no threads has no other clock */
        follow_locked(pool, now);
    if (now < next_fetch(pool, now) || !self->source->given.due) {
        cs_unlock_and_dispatch(pool);
        cs_loop_run_ready();
        return 0;
    }
    if (now > self->fetch_at + AWAY && !is_usable(self, now))
        cs_pool_try_again(pool->logic, now); /* the failures from before then say nothing of now */
    uint64_t id = begin_locked(pool, now);
    follow_locked(pool, now);
    cs_unlock_and_dispatch(pool);
    cs_loop_run_ready();
    return id;
}

/* The text never shows a value, which could be the secret. */
static const char *find_problem(const cistern_credentials *given) {
    if (given->user && (!*given->user || strlen(given->user) > CISTERN_MAX_USER))
        return "user must have from 1 to 1024 bytes";
    if (given->password && (!*given->password || strlen(given->password) > CISTERN_MAX_PASSWORD))
        return "password must have from 1 to 65534 bytes";
    return given->valid_for >= 0 ? NULL : "valid_for must not be negative";
}

/* That is what an empty file, or a store that has lost the secret, comes to. */
static const char *find_loss(const cs_login *last, const cistern_credentials *given) {
    if (last && last->refused && !last->has_worked)
        return NULL;
    if (!given->password && cs_login_get(last, "password"))
        return "password is missing, though the last fetch gave one";
    if (!given->user && cs_login_get(last, "user"))
        return "user is missing, though the last fetch gave one";
    return NULL;
}

/* Those that are always about to expire are fetched no faster than ones that fail. */
static void schedule(cs_credentials *self, double valid_for, cs_time now) {
    cs_time life = valid_for > 0 ? cs_from_seconds(valid_for) : CS_NEVER;
    cs_time wait = life < CS_NEVER ? (cs_time)((double)life * 0.75 * spread(now)) : CS_NEVER;
    self->brief = wait < FIRST_PAUSE ? self->brief + 1 : 0;
    if (self->brief > 0)
        wait = life = pause_after(self->brief, now);
    self->fetch_at = cs_after(now, wait);
    self->expires = cs_after(now, life);
}

static void accept_locked(cistern_pool *pool, cs_login *login, double valid_for, cs_time now) {
    cs_credentials *self = &pool->credentials;
    bool was_failing = self->failures > 0, was_usable = is_usable(self, now);
    cs_login_unref(self->previous);
    self->previous = self->login;
    self->login = cs_login_ref(login);
    self->needed = false;
    self->failures = 0;
    self->probe_due = 0;
    schedule(self, valid_for, now);
    if (strcmp(pool->counters->last_error, pool->counters->credentials_error) == 0)
        *pool->counters->last_error = '\0';
    *pool->counters->credentials_error = '\0';
    /* A user that expired unnoticed may have lost its rights by now, so there is no time for a trial. */
    if (is_unproven(pool) && now >= self->user_expires && !was_failing && self->refusals == 0)
        retire_others_locked(pool, user_of(pool->targets.current, login), now);
    if (!is_unproven(pool))
        self->user_expires = self->expires;
    if (was_failing && !was_usable && self->refusals <= QUIET_REFUSALS)
        cs_pool_try_again(pool->logic, now);
}

void cistern_pool_end_fetch(cistern_pool *pool, uint64_t id, const cistern_credentials *credentials,
                            const char *failure) {
    cs_credentials *self = &pool->credentials;
    const cistern_credentials *given = cs_sized_read(credentials, &(cistern_credentials){0}, sizeof *given);
    const char *problem = credentials ? find_problem(given) : failure ? failure : "no reason was given";
    cs_login *login = problem ? NULL : cs_login_new(given->user, given->password);
    cs_lock(pool);
    cs_time now = cs_now();
    bool is_awaited = id == self->begun && self->deadline < CS_NEVER;
    if (login)
        problem = find_loss(self->login, given);
    if (login && !problem && id > self->settled && id <= self->begun) {
        self->settled = id;
        self->deadline = is_awaited ? CS_NEVER : self->deadline;
        accept_locked(pool, login, given->valid_for, now);
    } else if (is_awaited && !pool->close.ended) {
        fail_locked(pool, problem ? problem : "out of memory", now);
    } else if (id == self->begun && id > self->settled) {
        /* It was reported at its deadline. The pause starts again, or a host that it blocked would get no
         * turn. */
        self->fetch_at = now + pause_after(self->failures, now);
    }
    if (pool->targets.candidate) /* its trial has waited for this */
        cs_wake_manager_locked(pool, now);
    follow_locked(pool, now);
    cs_unlock_and_dispatch(pool);
    cs_login_unref(login);
    cs_loop_run_ready();
}
