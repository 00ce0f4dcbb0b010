/* What a program tells a pool for the sake of its recording. A recording that starts later still learns the
 * policy. */
#include "engine/witness.h"

#include <string.h>

#include "base/text.h"
#include "engine/state.h"

void cistern_pool_record_action(cistern_pool *pool, const char *action, const char *reason) {
    cs_lock(pool);
    if (action && *action)
        CS_WITNESS(pool, action_locked, &(cs_action){.name = action, .reason = reason});
    cs_unlock(pool);
}

void cistern_pool_record_dry_run(cistern_pool *pool, const cistern_options *decision, const char *reason) {
    cs_lock(pool);
    if (decision)
        CS_WITNESS(pool, dry_run_locked, decision, reason);
    cs_unlock(pool);
}

void cistern_pool_record_policy(cistern_pool *pool, const char *file, const char *hash) {
    cs_policy_label label = {0};
    const char *slash = file ? strrchr(file, '/') : NULL;
    cs_text_copy(label.file, sizeof label.file, slash ? slash + 1 : file);
    cs_text_copy(label.hash, sizeof label.hash, file ? hash : NULL);
    cs_lock(pool);
    if (strcmp(label.file, pool->policy.file) != 0 || strcmp(label.hash, pool->policy.hash) != 0) {
        /* A run of the old policy may be about to give its reason. */
        memcpy(label.text, pool->policy.text, sizeof label.text);
        memcpy(label.stand_in, pool->policy.stand_in, sizeof label.stand_in);
        pool->policy = label;
        if (pool->witness)
            pool->witness->hooks->policy_locked(pool->witness);
    }
    cs_unlock(pool);
}

void cistern_pool_record_run(cistern_pool *pool, const char *window, const char *text, const char *stand_in) {
    cs_policy_label *label = &pool->policy;
    cs_lock(pool);
    label->has_run = *label->file; /* a run can outlast its policy's removal */
    cs_text_copy(label->window, sizeof label->window, label->has_run ? window : NULL);
    cs_text_copy(label->text, sizeof label->text, text);
    cs_text_copy(label->stand_in, sizeof label->stand_in, stand_in);
    cs_unlock(pool);
}

void cistern_pool_record_run_end(cistern_pool *pool) {
    cs_lock(pool);
    if (pool->witness && pool->policy.has_run)
        pool->witness->hooks->run_end_locked(pool->witness);
    cs_unlock(pool);
}
