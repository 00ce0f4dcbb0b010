/* A pool's settings, parsed. One table in options.c gives each its name, kind, range and default. */
#ifndef CS_OPTIONS_SETTINGS_H
#define CS_OPTIONS_SETTINGS_H

#include "base/time.h"
#include "cistern.h"

typedef enum {
    CS_RESET_AUTO,
    CS_RESET_ALWAYS,
    CS_RESET_NEVER
} cs_reset;

/* A duration that is off is CS_NEVER, a count that is off is INT64_MAX, and unset text is NULL. */
typedef struct cs_settings {
    const char *name, *url, *host, *port, *database, *user, *password, *init_sql;
    int64_t min, max, limit, max_waiting, max_per_key, max_uses;
    cs_time acquire_timeout, query_timeout, connect_timeout;
    cs_time idle_timeout, max_lifetime;
    cs_time check_after; /* a connection idle this long is pinged before it is lent: 5 s */
    cs_time max_hold;    /* a lease unused this long is taken back */
    cs_time leak_after;  /* a lease unused this long is reported: 30 s */
    cs_time slow_query;  /* 1 s */
    int64_t statement_cache, statement_cache_size; /* statements, and bytes of SQL (1 MB), per connection */
    cs_time statement_idle;                        /* a cached statement unused this long goes: 10 min */
    int64_t pipeline, max_result_size;
    int64_t reset; /* a cs_reset */
    int64_t tls_optional, group_reads;
    double warn_at;        /* the share of `max` in use above which `reclaim_after` applies: 0.8 */
    cs_time reclaim_after; /* a shorter `max_hold` for those times: off */
    const char *budget_name;
    int64_t budget_total;
    const char *replicas; /* URLs, one on each line */
    cs_time max_replica_lag;
    const char *record; /* an absolute path */
    int64_t record_size;
    bool has_connect_timeout; /* as an option, which outranks libpq's settings */
} cs_settings;

/* The settings that a set of options names; the others are zero. */
const cs_settings *cs_options_values(const cistern_options *options);

#endif
