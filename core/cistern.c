/* The one place that knows both the engine and what is built on it. */
#include "budget/member.h"
#include "engine/lifecycle.h"
#include "record/recorder.h"
#include "replicas/replicas.h"
#include "replicas/watcher.h"

static cs_time follow_settings_locked(cistern_pool *pool) {
    cs_time due = cs_earlier(cs_follow_budget_locked(pool), cs_follow_record_locked(pool));
    return cs_earlier(due, cs_follow_replicas_locked(pool));
}

cistern_pool *cistern_pool_new(const cistern_options *options, cistern_error **error) {
    static const cs_engine_hooks hooks = {.follow_settings_locked = follow_settings_locked,
                                          .check = cs_replicas_check,
                                          .follow = cs_replicas_follow,
                                          .follow_decision_locked = cs_replicas_follow_decision_locked,
                                          .free = cs_replicas_free};
    return cs_engine_new(options, &hooks, NULL, error);
}
