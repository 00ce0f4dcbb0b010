# The worker pool's tests, examples and benchmarks.

TEST_LIBS_workers_faults_test := -Wl,--wrap=pthread_create,--wrap=malloc,--wrap=calloc
