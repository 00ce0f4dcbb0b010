/* The one place that knows both the engine and what is built on it. */
#include "budget/member.h"
#include "engine/lifecycle.h"
#include "record/recorder.h"

static cs_time follow_settings_locked(cistern_pool *pool) {
    return cs_earlier(cs_follow_budget_locked(pool), cs_follow_record_locked(pool));
}

cistern_pool *cistern_pool_new(const cistern_options *options, cistern_error **error) {
    return cs_engine_new(options, follow_settings_locked, error);
}
