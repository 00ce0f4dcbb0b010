#include "loop/poller.h"

#include <errno.h>
#include <limits.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>

int cs_bell_new(void) {
    return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
}

void cs_bell_ring(int bell) {
    eventfd_write(bell, 1);
}

void cs_bell_silence(int bell) {
    eventfd_t count;
    eventfd_read(bell, &count);
}

int cs_alarm_new(void) {
    return timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
}

void cs_alarm_set(int alarm, cs_time time) {
    /* A time of zero would switch it off. */
    struct itimerspec when = {.it_value = cs_to_timespec(time > 0 ? time : 1)};
    timerfd_settime(alarm, TFD_TIMER_ABSTIME, &when, NULL);
}

int cs_poller_new(void) {
    return epoll_create1(EPOLL_CLOEXEC);
}

int cs_poller_watch(int poller, int fd, cs_poll_kind kind, uint64_t tag, bool known) {
    static const uint32_t events[] = {
        [CS_POLL_INPUT] = EPOLLIN | EPOLLET,
        [CS_POLL_BOTH] = EPOLLIN | EPOLLOUT | EPOLLET,
        [CS_POLL_HANGUP] = EPOLLRDHUP | EPOLLONESHOT,
    };
    struct epoll_event event = {.events = events[kind], .data.u64 = tag};
    if (epoll_ctl(poller, known ? EPOLL_CTL_MOD : EPOLL_CTL_ADD, fd, &event) == 0)
        return 0;
    if (errno != (known ? ENOENT : EEXIST))
        return errno;
    return epoll_ctl(poller, known ? EPOLL_CTL_ADD : EPOLL_CTL_MOD, fd, &event) == 0 ? 0 : errno;
}

void cs_poller_forget(int poller, int fd) {
    epoll_ctl(poller, EPOLL_CTL_DEL, fd, NULL);
}

int cs_poller_wait(int poller, uint64_t *tags, cs_time timeout) {
    struct epoll_event events[CS_POLL_BATCH];
    cs_time milliseconds = timeout <= 0 ? 0 : (timeout + CS_MILLISECOND - 1) / CS_MILLISECOND;
    int count = epoll_wait(poller, events, CS_POLL_BATCH, milliseconds > INT_MAX ? -1 : (int)milliseconds);
    for (int i = 0; i < count; i++)
        tags[i] = events[i].data.u64;
    return count < 0 ? 0 : count;
}
