/* The channels that a listener's owner wants, and those that its session has. The listener supplies the lock.
 */
#ifndef CS_LISTEN_CHANNELS_H
#define CS_LISTEN_CHANNELS_H

#include "base/list.h"
#include "cistern.h"

enum {
    CS_MAX_CHANNEL_NAME = 63 /* the server would cut a longer one */
};

typedef struct {
    cs_link link;
    bool kept;              /* a call asked for it and succeeded */
    size_t askers;          /* calls that wait for it */
    bool subscribed;        /* on the present session */
    cistern_error *refusal; /* the server's answer to the askers */
    char name[CS_MAX_CHANNEL_NAME + 1];
} cs_channel;

typedef struct {
    cs_link list;
    size_t count;
    const cs_channel *changing; /* read without the lock, while the server joins or leaves it */
} cs_channels;

static inline cs_channel *cs_channel_at(cs_link *link) {
    return CS_CONTAINER(link, cs_channel, link);
}

/* Adds an asker to the channel of that name, which it makes if need be. */
cs_channel *cs_channels_ask(cs_channels *channels, const char *name, cistern_error **error);
/* Takes one away. The channel is kept if it `succeeded`. */
void cs_channel_answered(cs_channel *channel, bool succeeded);
bool cs_channels_want(cs_channels *channels, const char *name);
/* A channel whose subscription must change, or NULL. */
cs_channel *cs_channels_next_change(cs_channels *channels);
void cs_channels_free(cs_channels *channels);

#endif
