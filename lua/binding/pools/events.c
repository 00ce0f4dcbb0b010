/* A pool's events as Lua tables. */
#include <math.h>
#include <string.h>

#include "base/process.h"
#include "binding/binding.h"

#define EVENTS "cistern.events"

typedef struct {
    cistern_events *events;
    uint32_t mask;
} subscription;

static subscription *check_subscription(lua_State *L) {
    subscription *self = luaL_checkudata(L, 1, EVENTS);
    luaL_argcheck(L, self->events, 1, "the subscription has ended");
    return self;
}

static int subscribe(lua_State *L) {
    cistern_pool *pool = csl_check_pool(L, 1);
    subscription *self = csl_new_object(L, sizeof *self, EVENTS);
    self->events = cistern_pool_subscribe(pool);
    return self->events ? 1 : luaL_error(L, "not enough memory");
}

/* (subscription, an event's name, whether it is wanted) */
static int select_events(lua_State *L) {
    subscription *self = check_subscription(L);
    for (int type = 0; cistern_event_name(type); type++) {
        if (strcmp(cistern_event_name(type), luaL_checkstring(L, 2)) == 0)
            self->mask = lua_toboolean(L, 3) ? self->mask | 1U << type : self->mask & ~(1U << type);
    }
    cistern_events_select(self->events, self->mask);
    return 0;
}

static int next_event(lua_State *L) {
    const cistern_event *event = cistern_events_next(check_subscription(L)->events);
    if (!event)
        return 0;
    lua_pushstring(L, cistern_event_name((int)event->type));
    lua_createtable(L, 0, (int)event->count + 3);
    csl_set_number(L, "time", event->time);
    for (const cistern_field *field = event->fields; field < event->fields + event->count; field++) {
        if (field->text)
            csl_set_string(L, field->name, field->text);
        else if (fabs(field->number) < 0x1p53 && field->number == trunc(field->number))
            csl_set_integer(L, field->name, (int64_t)field->number);
        else
            csl_set_number(L, field->name, field->number);
    }
    return 2;
}

static int news(lua_State *L) {
    lua_pushnumber(L, cs_news());
    return 1;
}

static int collect_events(lua_State *L) {
    subscription *self = lua_touserdata(L, 1);
    cistern_events_free(self->events);
    self->events = NULL;
    return 0;
}

static int emit_action(lua_State *L) {
    cistern_field fields[] = {
        {.name = "action"}, {.name = "summary"}, {.name = "scope"}, {.name = "by"}, {.name = "reason"}};
    size_t count = sizeof fields / sizeof *fields;
    for (size_t i = 0; i < count; i++)
        fields[i].text = luaL_checkstring(L, (int)i + 2);
    cistern_pool_emit(csl_check_pool(L, 1), CISTERN_EVENT_ACTION, fields, count);
    return 0;
}

void csl_open_events(lua_State *L) {
    static const luaL_Reg methods[] = {{"select", select_events}, {"next", next_event}, {NULL, NULL}};
    static const luaL_Reg functions[] = {
        {"subscribe", subscribe}, {"news", news}, {"emit_action", emit_action}, {NULL, NULL}};
    csl_define_type(L, EVENTS, methods, collect_events);
    luaL_setfuncs(L, functions, 0);
    lua_newtable(L);
    for (int type = 0; cistern_event_name(type); type++) {
        lua_pushstring(L, cistern_event_name(type));
        lua_rawseti(L, -2, type + 1);
    }
    lua_setfield(L, -2, "event_names");
}
