/* One thread submits tasks that only count themselves, in batches, and waits for each batch to finish.
 * EmptyTasks.java does the same on the JDK's pool.   Usage: empty_tasks SECONDS THREADS */
#include <semaphore.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "cistern.h"

enum {
    BATCH = 100000
};

static atomic_long ran;
static sem_t batch_done;

static cistern_error *count(__attribute__((unused)) void *argument) {
    if (++ran % BATCH == 0)
        sem_post(&batch_done);
    return NULL;
}

int main(int argc, char **argv) {
    if (argc != 3)
        return 2;
    double seconds = strtod(argv[1], NULL);
    cistern_workers_settings settings = {.size = sizeof settings};
    cistern_workers_preset(CISTERN_PRESET_FIXED, &settings);
    settings.min = settings.max = (int)strtol(argv[2], NULL, 10);
    settings.queue = BATCH;
    cistern_workers *workers = cistern_workers_new("bench", &settings, NULL, NULL);
    if (!workers)
        return 1;
    sem_init(&batch_done, 0, 0);

    cistern_task task = CISTERN_INIT(cistern_task, .run = count);
    long submitted = 0;
    double began = cistern_now();
    do {
        for (int i = 0; i < BATCH; i++) {
            if (!cistern_workers_execute(workers, &task, NULL))
                return 1;
        }
        submitted += BATCH;
        sem_wait(&batch_done);
    } while (cistern_now() - began < seconds);
    printf("count=%ld seconds=%f wrong=%ld cpu=%f\n", submitted, cistern_now() - began, labs(submitted - ran),
           (double)clock() / CLOCKS_PER_SEC);
    cistern_workers_unref(workers);
    return 0;
}
