/* A fake driver and clock for core/pool. It checks the pool's rules after every step. */
#ifndef SPEC_POOL_RIG_H
#define SPEC_POOL_RIG_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "pool/pool.h"

#define MS CS_MILLISECOND
#define SECOND CS_SECOND
#define FOREVER CS_NEVER
#define TEST(name) static void name(__attribute__((unused)) void **state)
#define RIG_TEST(name) cmocka_unit_test_teardown(name, rig_stop)

typedef enum {
    SERVER_UP,
    SERVER_REFUSES,
    SERVER_FROZEN
} rig_server;

typedef struct {
    cs_slot slot;
    cs_time ends; /* its connect, check, cleanup or close */
    bool dead, fails;
    int users;
} rig_slot;

typedef enum {
    CALLER_WAITING,
    CALLER_HOLDING,
    CALLER_DONE
} rig_caller_state;

typedef struct {
    cs_waiter waiter;
    cs_link link;
    rig_caller_state state;
    cs_time hold, ends, answered;
    bool dirty, kept, revoked;
    uint64_t slot_id;
    cistern_code code;
    char client[32], work[32], key[32], message[512];
    double retry_after;
} rig_caller;

typedef struct {
    cs_pool *pool;
    cs_time now;
    /* How the world behaves. */
    rig_server server;
    cs_time connect_time, check_time, cleanup_time, close_time;
    bool sees_death; /* a dead connection is noticed at checkout */
    /* What was seen. */
    int connects, checks, ticks;
    int64_t most_total, served, refused[CISTERN_NO_RESOURCES + 1];
    int events[32];
    char last_event[32][512]; /* as "name=value name=value " */
    cs_link callers, finished;
    uint32_t mask;
} rig_world;

extern rig_world rig;

/* Options are written "min=1 max=2 reports:max=1 *:deny=true". NULL if one is refused, with rig_error set. */
cistern_options *rig_options(const char *text);
extern char rig_error[512];

/* Makes the pool, and does not tick. */
void rig_make(const char *text, uint64_t seed);
/* Makes the pool and lets it warm up. */
void rig_start(const char *options);
int rig_stop(void **state);
bool rig_configure(const char *options);
bool rig_decide(const char *options);
bool rig_override(const char *options, cs_time duration);

/* Carries out the effects and checks the rules. Follows each direct call of the pool. */
void rig_settle(void);
void rig_run(cs_time duration);
/* A caller that is yet to ask. Unless `kept` is cleared, it can be read until rig_stop. */
rig_caller *rig_caller_new(const char *client, cs_time hold);
/* Gives it work and a key, either of which may be NULL. */
rig_caller *rig_doing(rig_caller *caller, const char *work, const char *key);
rig_caller *rig_ask(rig_caller *caller);
rig_caller *rig_call(const char *client, cs_time hold);
void rig_crowd(int count, const char *client, cs_time hold);
/* Releases the caller's connection, or takes it out of the queue. */
void rig_leave(rig_caller *caller);
void rig_kill_connections(void);
const cistern_stats *rig_stats(void);

#define assert_contains(text, part)                                                                          \
    do {                                                                                                     \
        if (!strstr(text, part))                                                                             \
            fail_msg("\"%s\" lacks \"%s\"", text, part);                                                     \
    } while (0)

#endif
