#include "listen/channels.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"

enum {
    MAX_CHANNELS = 1024
};

static cs_channel *find(cs_channels *channels, const char *name) {
    CS_EACH(link, &channels->list)
        if (strcmp(cs_channel_at(link)->name, name) == 0)
            return cs_channel_at(link);
    return NULL;
}

static bool is_claimed(const cs_channel *channel) {
    return channel && (channel->kept || channel->askers > 0);
}

static bool is_wanted(const cs_channel *channel) {
    return channel && (channel->kept || (channel->askers > 0 && !channel->refusal));
}

/* Frees the channels that nothing needs. Returns how many are kept or asked for. */
static size_t sweep(cs_channels *channels) {
    size_t claimed = 0;
    for (size_t left = channels->count; left > 0; left--) {
        cs_channel *channel = cs_channel_at(cs_list_pop_front(&channels->list));
        claimed += is_claimed(channel);
        if (is_claimed(channel) || channel->subscribed || channel == channels->changing) {
            cs_list_push_back(&channels->list, &channel->link);
        } else {
            channels->count--;
            free(channel);
        }
    }
    return claimed;
}

cs_channel *cs_channels_ask(cs_channels *channels, const char *name, cistern_error **error) {
    size_t length = strlen(name);
    if (length == 0 || length > CS_MAX_CHANNEL_NAME) {
        cs_fail(error, CISTERN_INVALID, "a channel's name must have 1 to %d bytes, not %zu",
                CS_MAX_CHANNEL_NAME, length);
        return NULL;
    }
    bool full = channels->count >= MAX_CHANNELS && sweep(channels) >= MAX_CHANNELS;
    cs_channel *channel = find(channels, name);
    if (full && !is_claimed(channel)) {
        cs_fail(error, CISTERN_INVALID, "a listener takes at most %d channels", MAX_CHANNELS);
        return NULL;
    }
    if (!channel) {
        if (!(channel = cs_allocate(sizeof *channel, error)))
            return NULL;
        memcpy(channel->name, name, length + 1);
        cs_list_push_back(&channels->list, &channel->link);
        channels->count++;
    }
    channel->askers++;
    return channel;
}

void cs_channel_answered(cs_channel *channel, bool succeeded) {
    channel->kept |= succeeded;
    if (--channel->askers == 0) {
        cistern_error_free(channel->refusal);
        channel->refusal = NULL;
    }
}

bool cs_channels_want(cs_channels *channels, const char *name) {
    return is_wanted(find(channels, name));
}

/* Leaving comes first, so that the session stays within the bound. */
cs_channel *cs_channels_next_change(cs_channels *channels) {
    sweep(channels);
    cs_channel *to_join = NULL;
    CS_EACH(link, &channels->list) {
        cs_channel *channel = cs_channel_at(link);
        if (channel->subscribed && !is_wanted(channel))
            return channel;
        if (!to_join && !channel->subscribed && is_wanted(channel))
            to_join = channel;
    }
    return to_join;
}

void cs_channels_free(cs_channels *channels) {
    CS_EACH(link, &channels->list) {
        cistern_error_free(cs_channel_at(link)->refusal);
        free(cs_channel_at(link));
    }
}
