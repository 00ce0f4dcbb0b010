/* Starts the threads that scripts run on. A default stack follows `ulimit -s` and the C library, and may be
 * too small for a script's recursion to reach the depth at which it is stopped. */
#include <signal.h>

#include "base/error.h"
#include "binding/policy/sandbox.h"

bool csl_policy_start_thread(pthread_t *thread, void *(*run)(void *), void *argument, cistern_error **error) {
    sigset_t blocked, before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGILL);
    sigdelset(&blocked, SIGFPE);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);

    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    int status = pthread_attr_setstacksize(&attributes, CSL_STACK_SIZE);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    if (status == 0)
        status = pthread_create(thread, &attributes, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return status == 0 || cs_fail_system(error, "start a thread", status);
}
