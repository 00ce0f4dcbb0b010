/* Everything Linux-specific about waiting: epoll, eventfd and timerfd. */
#ifndef CS_LOOP_POLLER_H
#define CS_LOOP_POLLER_H

#include "base/time.h"
#include "cistern.h"

/* A bell is a descriptor that is readable from when it is rung until it is silenced. -1 sets errno. */
int cs_bell_new(void);
void cs_bell_ring(int bell);
void cs_bell_silence(int bell);

/* An alarm is a descriptor that becomes readable at a time. */
int cs_alarm_new(void);
void cs_alarm_set(int alarm, cs_time time);

typedef enum {
    CS_POLL_INPUT,  /* each time that input arrives, and once now if some is unread */
    CS_POLL_BOTH,   /* the same, and when there is room to write */
    CS_POLL_HANGUP, /* once, when the peer closes */
} cs_poll_kind;

enum {
    CS_POLL_BATCH = 128
};

/* A poller is a descriptor that is readable while it has something to report. */
int cs_poller_new(void);
/* Adds `fd` or watches it anew; `known` is a guess at which. Returns 0 or an errno value. */
int cs_poller_watch(int poller, int fd, cs_poll_kind kind, uint64_t tag, bool known);
void cs_poller_forget(int poller, int fd);
/* Fills up to CS_POLL_BATCH tags. `timeout` may be CS_NEVER. */
int cs_poller_wait(int poller, uint64_t *tags, cs_time timeout);

#endif
