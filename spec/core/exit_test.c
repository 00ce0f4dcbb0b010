/* A thread that ends while the process exits, when libraries such as OpenSSL free what they keep for it. */
#include <semaphore.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

#include "api_kit.h"
#include "base/process.h"
#include "base/thread.h"

static pthread_key_t key;
static sem_t may_end;
static atomic_bool destroyed;

static void destroy(void *value) {
    (void)value;
    destroyed = true;
}

static void *use_library(void *argument) {
    pthread_setspecific(key, &key);
    sem_wait(&may_end);
    return argument;
}

static void tear_library_down(void) {
    sem_post(&may_end);
    usleep(100 * 1000);
    _exit(destroyed);
}

static void no_thread_runs_its_destructors_once_exit_has_begun(void **state) {
    (void)state;
    pid_t child = fork();
    if (child == 0) {
        pthread_key_create(&key, destroy);
        sem_init(&may_end, 0, 0);
        if (atexit(tear_library_down) != 0 || !cs_thread_start("ending", use_library, NULL, NULL))
            _exit(2);
        cs_hold_blockers_at_exit();
        exit(3);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(no_thread_runs_its_destructors_once_exit_has_begun)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
