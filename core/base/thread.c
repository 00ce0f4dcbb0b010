#include "base/thread.h"

#include <signal.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/process.h"

typedef struct {
    const char *name;
    void *(*run)(void *);
    void *argument;
} start;

/* The thread names itself, because it may have ended by the time its maker could. */
static void *run_named(void *pointer) {
    start copy = *(start *)pointer;
    free(pointer);
    pthread_setname_np(pthread_self(), copy.name);
    void *result = copy.run(copy.argument);
    cs_fork_block_to_end();
    return result;
}

bool cistern_start_thread(pthread_t *thread, const char *name, size_t stack_size, void *(*run)(void *),
                          void *argument, cistern_error **error) {
    start *pointer = malloc(sizeof *pointer);
    if (!pointer)
        return cs_fail_memory(error);
    *pointer = (start){name, run, argument};
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    int status = stack_size ? pthread_attr_setstacksize(&attributes, stack_size) : 0;

    /* The mask is inherited, so setting it here leaves no moment in which the thread could take a signal. */
    sigset_t blocked, before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGILL);
    sigdelset(&blocked, SIGFPE);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    if (status == 0)
        status = pthread_create(thread, &attributes, run_named, pointer);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    if (status == 0)
        return true;
    free(pointer);
    return cs_fail_system(error, "start a thread", status);
}
