/* The shortest use of a pool with a Lua policy from C.   Usage: embed DATABASE_URL POLICY_FILE */
#include <cistern-lua.h>
#include <stdio.h>
#include <unistd.h>

static int fail(const cistern_error *error) {
    fprintf(stderr, "embed: %s\n",
            error ? cistern_error_message(error) : "usage: embed DATABASE_URL POLICY_FILE");
    return 1;
}

int main(int argc, char **argv) {
    cistern_error *error = NULL;
    cistern_options *options = cistern_options_new();
    if (argc != 3 || !options || !cistern_options_set(options, "url", argv[1], &error))
        return fail(error);
    cistern_pool *pool = cistern_pool_new(options, &error);
    cistern_options_free(options);
    cistern_policy_settings policy = CISTERN_INIT(cistern_policy_settings, .path = argv[2], .interval = 0.1);
    if (!pool || !cistern_pool_set_policy(pool, &policy, &error))
        return fail(error);

    cistern_param six = {.data = "6", .length = 1};
    cistern_result *result = cistern_query(pool, NULL, "select $1::int * 7", &six, 1, &error);
    if (!result)
        return fail(error);
    printf("6 x 7 = %s\n", cistern_result_value(result, 0, 0, NULL));
    cistern_result_free(result);

    /* The policy runs in the background. A server would just go on; this waits to show its first decision. */
    cistern_stats stats = {.size = sizeof stats};
    for (int tries = 0; tries < 1000 && stats.resizes == 0; tries++) {
        usleep(10000);
        cistern_pool_stats(pool, &stats);
    }
    printf("the policy set max to %d\n", (int)stats.max);
    cistern_pool_unref(pool);
    return 0;
}
