/* Listeners as Lua holds them. Like a lease, one ends when it is collected or its nginx request ends. */
#include <string.h>

#include "base/error.h"
#include "binding/calls/calls.h"

#define LISTENER "cistern.listener"

typedef struct {
    csl_resource resource;
    cistern_listener *listener;
    cistern_notification *taken; /* here while it is being pushed, so that a jump cannot leak it */
    const char *ended;           /* how */
} handle;

static void end_listener(handle *self, const char *reason) {
    cistern_listener *listener = self->listener;
    if (!listener)
        return;
    self->listener = NULL;
    self->ended = reason;
    csl_untie(&self->resource);
    cistern_listener_free(listener);
}

static void on_request_end(csl_resource *resource) {
    end_listener(CS_CONTAINER(resource, handle, resource), CSL_REQUEST_ENDED);
}

static int close_listener(lua_State *L) {
    handle *self = luaL_checkudata(L, 1, LISTENER);
    end_listener(self, "its owner closed it");
    cistern_notification_free(self->taken);
    self->taken = NULL;
    return 0;
}

static int closed(lua_State *L, const handle *self) {
    return csl_push_failure(L, cistern_error_new(CISTERN_CLOSED, "the listener is closed: %s", self->ended));
}

static int new_listener(lua_State *L) {
    cistern_pool *pool = csl_check_pool(L, 1);
    handle *self = csl_new_object(L, sizeof *self, LISTENER);
    self->resource.on_request_end = on_request_end;
    cs_list_init(&self->resource.link);
    cistern_error *error = NULL;
    if (!(self->listener = cistern_listener_new(pool, &error)))
        return csl_push_failure(L, error);
    if (csl_tie_to_request(L, &self->resource))
        return 1;
    end_listener(self, "there was not enough memory");
    return csl_push_failure(L, cs_error_memory());
}

/* (listener, timeout, channel...) */
static int call_listen(lua_State *L) {
    const handle *self = luaL_checkudata(L, 1, LISTENER);
    double timeout = luaL_checknumber(L, 2);
    size_t count = (size_t)lua_gettop(L) - 2;
    const char **channels = lua_newuserdata(L, count * sizeof *channels);
    for (size_t i = 0; i < count; i++) {
        size_t length;
        channels[i] = luaL_checklstring(L, (int)i + 3, &length);
        if (strlen(channels[i]) != length)
            return csl_push_failure(L,
                                    cistern_error_new(CISTERN_INVALID, "a channel's name has a zero byte"));
    }
    csl_call *call = csl_new_call(L);
    if (!self->listener)
        return closed(L, self);
    cistern_error *error = NULL;
    call->call = cistern_call_listen(self->listener, channels, count, timeout, &error);
    return call->call ? 1 : csl_push_failure(L, error);
}

static int call_wait(lua_State *L) {
    const handle *self = luaL_checkudata(L, 1, LISTENER);
    double timeout = luaL_checknumber(L, 2);
    csl_call *call = csl_new_call(L);
    if (!self->listener)
        return closed(L, self);
    cistern_error *error = NULL;
    call->call = cistern_call_notification(self->listener, timeout, &error);
    return call->call ? 1 : csl_push_failure(L, error);
}

static int unlisten(lua_State *L) {
    const handle *self = luaL_checkudata(L, 1, LISTENER);
    size_t length;
    const char *channel = luaL_optlstring(L, 2, NULL, &length);
    if (self->listener && (!channel || strlen(channel) == length))
        cistern_unlisten(self->listener, channel);
    return 0;
}

static int take(lua_State *L) {
    handle *self = luaL_checkudata(L, 1, LISTENER);
    cistern_error *error = NULL;
    if (!self->listener)
        return closed(L, self);
    if (!self->taken && !(self->taken = cistern_listener_wait(self->listener, 0, &error)))
        return csl_push_failure(L, error);
    const cistern_notification *taken = self->taken;
    lua_createtable(L, 0, 3);
    if (taken->gap) {
        csl_set_boolean(L, "gap", true);
        csl_set_string(L, "reason", taken->gap);
    } else {
        csl_set_string(L, "channel", taken->channel);
        csl_set_string(L, "payload", taken->payload);
        csl_set_integer(L, "pid", taken->pid);
    }
    cistern_notification_free(self->taken);
    self->taken = NULL;
    return 1;
}

void csl_open_listen(lua_State *L) {
    static const luaL_Reg methods[] = {
        {"call_listen", call_listen}, {"call_wait", call_wait},
        {"unlisten", unlisten},       {"take", take},
        {"close", close_listener},    {NULL, NULL},
    };
    csl_define_type(L, LISTENER, methods, close_listener);
    lua_pushcfunction(L, new_listener);
    lua_setfield(L, -2, "listener");
}
