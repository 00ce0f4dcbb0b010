/* A loop waits in one of two ways. Until its descriptor is asked for, it calls ppoll on the few sockets in
 * hand, which costs nothing when connections move between threads. After that it keeps them in a poller,
 * and leaves them there between statements so that a query needs no call to add or remove one. Such a socket
 * may meanwhile be another thread's to use or close, so the loop never touches it for a stray report. The
 * poller reports only changes, and so cannot spin on it; another loop that gets the socket takes it out.
 */
#include "loop/loop.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/process.h"
#include "loop/eager.h"
#include "loop/poller.h"

enum {
    FEW_SOCKETS = 15
};

typedef struct {
    cs_source *source;
    bool writing;
    bool missed; /* a report came while it had no source */
} watch;

struct cs_loop {
    atomic_int references; /* the thread's, and one for each wake-up under way and socket in the poller */
    int bell;

    pthread_mutex_t posted_lock; /* the last lock in every order */
    cs_link posted;              /* posted_lock */
    atomic_bool has_posted;      /* written under posted_lock */

    size_t sources, sockets;
    cs_link ready, postponed, watching, shareable;
    uint64_t marks;    /* see cs_loop_mark */
    cs_heap deadlines; /* the sources that have one */
    uint64_t turns;
    bool running, turning, nudged;
    cs_eagerness eagerness;

    int poller, alarm; /* -1 until they are needed */
    cs_time alarm_time;
    watch *watches; /* by descriptor */
    size_t watch_count;
};

static _Thread_local cs_loop *current;
static pthread_key_t thread_key;

static cs_source *source_of(const cs_heap_node *node) {
    return CS_CONTAINER(node, cs_source, by_deadline);
}

static bool expires_before(const cs_heap_node *a, const cs_heap_node *b) {
    const cs_source *first = source_of(a), *second = source_of(b);
    return first->deadline != second->deadline ? first->deadline < second->deadline
                                               : first->turn < second->turn;
}

static cs_time next_deadline(const cs_loop *loop) {
    return loop->deadlines.root ? source_of(loop->deadlines.root)->deadline : CS_NEVER;
}

static void set_deadline(cs_source *source, cs_time deadline) {
    cs_heap_remove(&source->loop->deadlines, &source->by_deadline);
    source->deadline = deadline;
    source->turn = source->loop->turns++;
    if (deadline < CS_NEVER)
        cs_heap_insert(&source->loop->deadlines, &source->by_deadline);
}

static void close_descriptors(cs_loop *loop) {
    close(loop->bell);
    if (loop->poller >= 0) {
        close(loop->poller);
        close(loop->alarm);
    }
}

static void unref(cs_loop *loop) {
    if (atomic_fetch_sub(&loop->references, 1) > 1)
        return;
    close_descriptors(loop);
    pthread_mutex_destroy(&loop->posted_lock);
    free(loop->watches);
    free(loop);
}

/* A call that its thread never freed can still be posted to, so then the loop has to stay. */
static void at_thread_exit(void *pointer) {
    cs_loop *loop = pointer;
    current = NULL;
    if (loop->sources == 0)
        unref(loop);
}

/* The parent goes on using the same poller and bell, so the child must not touch them again. */
static void in_child(void) {
    if (current)
        close_descriptors(current);
    current = NULL;
    pthread_setspecific(thread_key, NULL);
}

__attribute__((constructor)) static void set_up(void) {
    pthread_key_create(&thread_key, at_thread_exit);
    static cs_fork_handler handler = {.in_child = in_child};
    cs_on_fork(CS_FORK_LOOPS, &handler);
}

cs_loop *cs_loop_current(cistern_error **error) {
    if (current)
        return current;
    cs_loop *loop = cs_allocate(sizeof *loop, error);
    if (!loop)
        return NULL;
    loop->bell = cs_bell_new();
    if (loop->bell < 0) {
        cs_fail_system(error, "make this thread's wake-up descriptor", errno);
        free(loop);
        return NULL;
    }
    loop->references = 1;
    loop->poller = loop->alarm = -1;
    loop->alarm_time = CS_NEVER;
    pthread_mutex_init(&loop->posted_lock, NULL);
    cs_list_init(&loop->posted);
    cs_list_init(&loop->ready);
    cs_list_init(&loop->postponed);
    cs_list_init(&loop->watching);
    cs_list_init(&loop->shareable);
    loop->deadlines.before = expires_before;
    pthread_setspecific(thread_key, loop);
    return current = loop;
}

cs_link *cs_loop_shareable(cs_loop *loop) {
    return &loop->shareable;
}

static void make_ready(cs_source *source, unsigned cause) {
    if (!source->causes) {
        cs_list_remove(&source->ready); /* it may have been postponed */
        cs_list_push_back(&source->loop->ready, &source->ready);
    }
    source->causes |= cause;
}

bool cs_loop_mark(cs_loop *loop, const void *owner) {
    uint64_t bit = UINT64_C(1) << ((uintptr_t)owner * UINT64_C(0x9E3779B97F4A7C15) >> 58);
    bool was_marked = loop->marks & bit;
    loop->marks |= bit;
    return was_marked;
}

void cs_source_postpone(cs_source *source) {
    if (cs_list_empty(&source->ready))
        cs_list_push_back(&source->loop->postponed, &source->ready);
    cistern_loop_wake();
}

static int open_poller(cs_loop *loop) {
    int poller = cs_poller_new();
    if (poller < 0)
        return errno;
    int alarm = cs_alarm_new();
    int failure = alarm < 0 ? errno : cs_poller_watch(poller, alarm, CS_POLL_INPUT, (uint64_t)alarm, false);
    if (!failure)
        failure = cs_poller_watch(poller, loop->bell, CS_POLL_INPUT, (uint64_t)loop->bell, false);
    if (failure) {
        close(poller);
        if (alarm >= 0)
            close(alarm);
        return failure;
    }
    loop->poller = poller;
    loop->alarm = alarm;
    /* Each of these watches again when it runs, and so enters the poller. */
    CS_EACH(link, &loop->watching) {
        make_ready(CS_CONTAINER(link, cs_source, watching), CS_SOURCE_SOCKET);
    }
    return 0;
}

static watch *find_watch(cs_loop *loop, size_t fd) {
    return fd < loop->watch_count ? &loop->watches[fd] : NULL;
}

static void unwatch(cs_source *source) {
    if (source->fd < 0)
        return;
    watch *entry = find_watch(source->loop, (size_t)source->fd);
    if (entry && entry->source == source)
        entry->source = NULL;
    cs_list_remove(&source->watching);
    source->loop->sockets--;
    source->fd = -1;
}

void cs_source_add(cs_loop *loop, cs_source *source, void (*run)(cs_source *, unsigned)) {
    loop->sources++;
    *source = (cs_source){.loop = loop, .run = run, .fd = -1};
    cs_list_init(&source->ready);
    cs_list_init(&source->posted);
    cs_list_init(&source->watching);
}

void cs_source_remove(cs_source *source) {
    cs_loop *loop = source->loop;
    unwatch(source);
    set_deadline(source, CS_NEVER);
    cs_list_remove(&source->ready);
    if (atomic_load(&loop->has_posted)) {
        pthread_mutex_lock(&loop->posted_lock);
        cs_list_remove(&source->posted);
        pthread_mutex_unlock(&loop->posted_lock);
    }
    loop->sources--;
    source->loop = NULL;
}

void cs_source_expire_at(cs_source *source, cs_time deadline) {
    source->causes &= ~(unsigned)CS_SOURCE_EXPIRED;
    if (!source->causes)
        cs_list_remove(&source->ready);
    set_deadline(source, deadline);
}

static bool reserve_watch(cs_loop *loop, size_t fd) {
    if (fd < loop->watch_count)
        return true;
    size_t count = 2 * (fd + 1);
    watch *watches = reallocarray(loop->watches, count, sizeof *watches);
    if (!watches)
        return false;
    memset(watches + loop->watch_count, 0, (count - loop->watch_count) * sizeof *watches);
    loop->watches = watches;
    loop->watch_count = count;
    return true;
}

void cs_polled_clear(cs_polled *polled) {
    if (polled->loop)
        unref(polled->loop);
    polled->loop = NULL;
}

int cs_source_watch(cs_source *source, int fd, cs_polled *polled, bool writing, bool again) {
    cs_loop *loop = source->loop;
    if (polled->loop && polled->loop != loop) {
        cs_poller_forget(polled->loop->poller, fd);
        cs_polled_clear(polled);
    }
    if (source->fd != fd) {
        unwatch(source);
        int failure = loop->poller < 0 && loop->sockets == FEW_SOCKETS ? open_poller(loop) : 0;
        if (failure)
            return failure;
        source->fd = fd;
        loop->sockets++;
        cs_list_push_back(&loop->watching, &source->watching);
    }
    source->writing = writing;
    if (loop->poller < 0)
        return 0;

    if (!reserve_watch(loop, (size_t)fd))
        return ENOMEM;
    watch *entry = &loop->watches[fd];
    bool known = polled->loop == loop;
    entry->source = source;
    if (known && !again && !writing && !entry->writing && !entry->missed)
        return 0;
    int failure =
        cs_poller_watch(loop->poller, fd, writing ? CS_POLL_BOTH : CS_POLL_INPUT, (uint64_t)fd, known);
    entry->writing = writing;
    entry->missed = failure != 0;
    if (!known && !failure) {
        atomic_fetch_add(&loop->references, 1);
        polled->loop = loop;
    }
    return failure;
}

cs_loop *cs_source_post(cs_source *source) {
    cs_loop *loop = source->loop;
    if (loop == current) {
        make_ready(source, CS_SOURCE_POSTED);
        return NULL;
    }
    pthread_mutex_lock(&loop->posted_lock);
    if (cs_list_empty(&source->posted))
        cs_list_push_back(&loop->posted, &source->posted);
    bool first = !atomic_exchange(&loop->has_posted, true);
    if (first)
        atomic_fetch_add(&loop->references, 1);
    pthread_mutex_unlock(&loop->posted_lock);
    return first ? loop : NULL;
}

void cs_loop_wake(cs_loop *loop) {
    cs_bell_ring(loop->bell);
    unref(loop);
}

void cistern_loop_wake(void) {
    cs_loop *loop = cs_loop_current(NULL);
    if (loop && !loop->turning && !loop->nudged && loop->poller >= 0) {
        loop->nudged = true;
        cs_bell_ring(loop->bell);
    }
}

static void run_ready(cs_loop *loop) {
    if (loop->running)
        return;
    loop->running = true;
    for (cs_link *link; (link = cs_list_pop_front(&loop->ready));) {
        cs_source *source = CS_CONTAINER(link, cs_source, ready);
        unsigned causes = source->causes;
        source->causes = 0;
        source->run(source, causes);
    }
    loop->running = false;
    /* The alarm is only ever brought forward: ringing once for nothing is cheaper than moving it each time.
     */
    cs_time next = next_deadline(loop);
    if (loop->poller >= 0 && next < loop->alarm_time) {
        loop->alarm_time = next;
        cs_alarm_set(loop->alarm, next);
    }
}

void cs_loop_run_ready(void) {
    if (current)
        run_ready(current);
}

static void wait_in_poller(cs_loop *loop, bool block) {
    uint64_t tags[CS_POLL_BATCH];
    int count = cs_poller_wait(loop->poller, tags, block ? CS_NEVER : 0);
    for (int i = 0; i < count; i++) {
        int fd = (int)tags[i];
        watch *entry = find_watch(loop, (size_t)fd);
        if (fd == loop->bell) {
            loop->nudged = false;
        } else if (fd == loop->alarm) {
            loop->alarm_time = CS_NEVER;
        } else if (entry && entry->source) {
            make_ready(entry->source, CS_SOURCE_SOCKET);
            /* So that a connection which this frees is at work again before the next reply is read. */
            run_ready(loop);
        } else if (entry) {
            entry->missed = true;
        }
    }
}

static void wait_in_ppoll(cs_loop *loop, bool block) {
    struct pollfd fds[FEW_SOCKETS + 1] = {{.fd = loop->bell, .events = POLLIN}};
    nfds_t count = 1;
    CS_EACH(link, &loop->watching) {
        cs_source *source = CS_CONTAINER(link, cs_source, watching);
        fds[count++] =
            (struct pollfd){.fd = source->fd, .events = source->writing ? POLLIN | POLLOUT : POLLIN};
    }
    cs_time next = block ? next_deadline(loop) : 0;
    cs_time left = next - cs_now();
    struct timespec timeout = cs_to_timespec(left > 0 ? left : 0);
    const struct timespec *limit = next < CS_NEVER ? &timeout : NULL;
    bool awaits_one_reply = count == 2 && left > 0;
    if ((awaits_one_reply ? cs_poll_eagerly(&loop->eagerness, fds, count, limit)
                          : ppoll(fds, count, limit, NULL)) <= 0)
        return;
    if (fds[0].revents)
        cs_bell_silence(loop->bell);
    count = 1;
    CS_EACH(link, &loop->watching) {
        if (fds[count++].revents)
            make_ready(CS_CONTAINER(link, cs_source, watching), CS_SOURCE_SOCKET);
    }
}

static void take_posted(cs_loop *loop) {
    if (!atomic_load(&loop->has_posted))
        return;
    pthread_mutex_lock(&loop->posted_lock);
    for (cs_link *link; (link = cs_list_pop_front(&loop->posted));)
        make_ready(CS_CONTAINER(link, cs_source, posted), CS_SOURCE_POSTED);
    atomic_store(&loop->has_posted, false);
    pthread_mutex_unlock(&loop->posted_lock);
}

void cs_loop_turn(cs_loop *loop, bool block) {
    loop->turning = !block;
    loop->marks = 0;
    CS_EACH(link, &loop->postponed)
        make_ready(CS_CONTAINER(link, cs_source, ready), CS_SOURCE_POSTED);
    block = block && cs_list_empty(&loop->ready);
    if (loop->poller >= 0)
        wait_in_poller(loop, block);
    else
        wait_in_ppoll(loop, block);
    take_posted(loop);
    /* Replies and answers go first, so that a late turn does not time out what has arrived. */
    run_ready(loop);
    for (cs_time now = cs_now(); next_deadline(loop) <= now;) {
        cs_source *source = source_of(loop->deadlines.root);
        set_deadline(source, CS_NEVER);
        make_ready(source, CS_SOURCE_EXPIRED);
    }
    run_ready(loop);
    loop->turning = false;
}

int cistern_loop_fd(cistern_error **error) {
    cs_loop *loop = cs_loop_current(error);
    if (!loop)
        return -1;
    int failure = loop->poller < 0 ? open_poller(loop) : 0;
    if (failure)
        cs_fail_system(error, "make this thread's event descriptor", failure);
    run_ready(loop);
    return loop->poller;
}

void cistern_loop_run(void) {
    if (current)
        cs_loop_turn(current, false);
}

void cistern_loop_wait(void) {
    cs_loop_turn(cs_loop_current(NULL), true);
}
