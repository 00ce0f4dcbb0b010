/* The one place that knows both the engine and what is built on it. */
#include "budget/member.h"
#include "engine/lifecycle.h"

cistern_pool *cistern_pool_new(const cistern_options *options, cistern_error **error) {
    return cs_engine_new(options, cs_follow_budget_locked, error);
}
