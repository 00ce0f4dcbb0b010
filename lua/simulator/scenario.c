#include "simulator/scenario.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"

enum {
    MOST_KINDS = 1024,
    MOST_INCIDENTS = 100000
};

/* A table on the stack, and what an error calls it. */
typedef struct {
    lua_State *L;
    int index;
    const char *owner;
} source;

static void *need(lua_State *L, void *memory) {
    if (!memory)
        luaL_error(L, "not enough memory");
    return memory;
}

static void expect(source from, bool holds, const char *field, const char *wanted) {
    if (holds)
        return;
    luaL_error(from.L, "%s: %s must be %s", from.owner, field, wanted);
    __builtin_unreachable();
}

/* nil reads as 0. */
static double pop_number(source from, const char *field, double low, double high) {
    lua_State *L = from.L;
    double value = lua_tonumber(L, -1);
    if (!(lua_isnil(L, -1) || lua_type(L, -1) == LUA_TNUMBER) || !(value >= low && value <= high))
        expect(from, false, field, lua_pushfstring(L, "a number from %f to %f", low, high));
    lua_pop(L, 1);
    return value;
}

static double number_field(source from, const char *field, double low, double high) {
    lua_getfield(from.L, from.index, field);
    return pop_number(from, field, low, high);
}

static cs_time time_field(source from, const char *field, double longest) {
    return cs_from_seconds(number_field(from, field, 0, longest));
}

static bool flag_field(source from, const char *field) {
    lua_getfield(from.L, from.index, field);
    bool value = lua_toboolean(from.L, -1);
    lua_pop(from.L, 1);
    return value;
}

/* NULL for nil. */
static char *text_field(source from, const char *field) {
    lua_State *L = from.L;
    lua_getfield(L, from.index, field);
    expect(from, lua_isnil(L, -1) || lua_isstring(L, -1), field, "a string");
    char *copy = lua_isnil(L, -1) ? NULL : need(L, strdup(lua_tostring(L, -1)));
    lua_pop(L, 1);
    return copy;
}

static void expect_name(source from, const char *text, const char *field) {
    expect(from, text && *text && strlen(text) <= CSL_LONGEST_NAME, field, "a name of 1 to 63 bytes");
}

static size_t push_list(source from, const char *field) {
    lua_getfield(from.L, from.index, field);
    expect(from, lua_istable(from.L, -1) && lua_rawlen(from.L, -1) > 0, field, "a list that is not empty");
    return lua_rawlen(from.L, -1);
}

/* Pushes a table of the list that is on top, and then its name. */
static source push_item(lua_State *L, size_t i, const char *what) {
    lua_rawgeti(L, -1, (int)i + 1);
    source item = {L, lua_gettop(L), NULL};
    item.owner = lua_pushfstring(L, "%s %d", what, (int)i + 1);
    expect(item, lua_istable(L, item.index), "it", "a table");
    return item;
}

static void read_spans(source from, csl_kind *kind) {
    lua_State *L = from.L;
    kind->span_count = push_list(from, "ends");
    expect(from, push_list(from, "counts") == kind->span_count, "counts", "as many as ends");
    kind->spans = need(L, calloc(kind->span_count, sizeof(csl_span)));
    double end = 0;
    for (size_t i = 0; i < kind->span_count; i++) {
        lua_rawgeti(L, -2, (int)i + 1);
        end = pop_number(from, "each of ends", fmax(end, 1e-3), 1e9);
        lua_rawgeti(L, -1, (int)i + 1);
        kind->spans[i] =
            (csl_span){cs_from_seconds(end), (uint64_t)pop_number(from, "each of counts", 0, 1e15)};
    }
    lua_pop(L, 2);
}

static void read_caller(source from, csl_kind *kind) {
    kind->client = text_field(from, "client");
    kind->numbers_clients = flag_field(from, "numbers_clients");
    if (kind->numbers_clients)
        expect_name(from, kind->client, "client");
    kind->work = text_field(from, "work");
    if (kind->work)
        expect_name(from, kind->work, "work");
    kind->acquire_timeout = time_field(from, "acquire_timeout", 1e9);
    kind->query_timeout = time_field(from, "query_timeout", INFINITY);
    kind->retries = (int)number_field(from, "retries", 0, 100);
    kind->backoff = number_field(from, "backoff", 0, 3600);
    kind->backoff_factor = fmax(number_field(from, "backoff_factor", 0, 100), 1);
}

static void read_hold(source from, csl_kind *kind, double unit) {
    double hold = number_field(from, "hold", 0, 1e9);
    hold = hold > 0 ? hold : unit;
    double network = number_field(from, "network", 0, hold);
    double locked_network = number_field(from, "locked_network", 0, network);
    kind->cost = (hold - network) / unit;
    kind->network = cs_from_seconds(network - locked_network);
    kind->locked_network = cs_from_seconds(locked_network);
    kind->variation = number_field(from, "variation", 0, 100);
}

/* As the pool is told of a statement's tables: a read and a write of one table are different bits. */
static uint64_t table_bit(const char *name, bool written) {
    return UINT64_C(2) << (cs_text_hash(name, strlen(name)) + written) % 63;
}

static void read_keys(source from, csl_kind *kind) {
    kind->keys = (uint32_t)number_field(from, "keys", 0, 1e9);
    kind->passes_key = flag_field(from, "passes_key");
    kind->locks_row = flag_field(from, "locks_row");
    expect(from, kind->keys > 0 || !(kind->passes_key || kind->locks_row), "keys", "at least 1");
    kind->contention = number_field(from, "contention", 0, 100);
    kind->table = text_field(from, "table");
    kind->table = kind->table ? kind->table : need(from.L, strdup(kind->name));
    expect_name(from, kind->table, "table");
    kind->tables = table_bit(kind->table, kind->locks_row);
}

/* Its place among the names, or their count if it is not one. */
static size_t find_name(const csl_scenario *scenario, const char *name) {
    size_t i = 0;
    while (i < scenario->name_count && !(name && scenario->names[i] && strcmp(scenario->names[i], name) == 0))
        i++;
    return i;
}

static void read_kinds(source from, csl_scenario *scenario) {
    lua_State *L = from.L;
    size_t count = push_list(from, "kinds");
    expect(from, count <= MOST_KINDS, "kinds", "at most 1024");
    scenario->names = need(L, calloc(count, sizeof(char *)));
    scenario->kinds = need(L, calloc(count, sizeof(csl_kind)));
    scenario->kind_count = count;
    for (size_t i = 0; i < count; i++, lua_pop(L, 2)) {
        source item = push_item(L, i, "kind");
        csl_kind *kind = &scenario->kinds[i];
        kind->name = text_field(item, "name");
        expect_name(item, kind->name, "name");
        kind->number = find_name(scenario, kind->name);
        if (kind->number == scenario->name_count)
            scenario->names[scenario->name_count++] = kind->name;
        item.owner = kind->name;
        read_spans(item, kind);
        read_caller(item, kind);
        read_hold(item, kind, scenario->holds[0]);
        read_keys(item, kind);
        scenario->models_locks |= kind->locks_row;
        while (strcmp(scenario->kinds[kind->table_number].table, kind->table) != 0)
            kind->table_number++;
        if (kind->spans[kind->span_count - 1].end > scenario->duration)
            scenario->duration = kind->spans[kind->span_count - 1].end;
    }
    lua_pop(L, 1);
}

/* Pushes a list that may be left out, and returns its length. */
static size_t push_optional_list(source from, const char *field) {
    lua_getfield(from.L, from.index, field);
    expect(from, lua_isnil(from.L, -1) || lua_istable(from.L, -1), field, "a list");
    return lua_rawlen(from.L, -1);
}

static void read_incident(source from, const csl_scenario *scenario, csl_incident *incident) {
    lua_State *L = from.L;
    incident->from = time_field(from, "at", 1e9);
    incident->to = incident->from + cs_from_seconds(number_field(from, "duration", 1e-3, 1e9));
    if (incident->is_lock)
        incident->table = text_field(from, "table");
    else
        incident->factor = number_field(from, "factor", 1e-3, 1e6);
    incident->kind_count = push_optional_list(from, "kinds");
    expect(from, lua_isnil(L, -1) || incident->kind_count > 0, "kinds", "a list that is not empty");
    incident->kinds = need(L, calloc(incident->kind_count + 1, sizeof(size_t)));
    for (size_t i = 0; i < incident->kind_count; i++, lua_pop(L, 1)) {
        lua_rawgeti(L, -1, (int)i + 1);
        incident->kinds[i] = find_name(scenario, lua_tostring(L, -1));
        expect(from, incident->kinds[i] < scenario->name_count, "each of kinds", "a kind's name");
    }
    lua_pop(L, 1);
}

static void read_incidents(source from, csl_scenario *scenario, bool are_locks) {
    lua_State *L = from.L;
    const char *field = are_locks ? "locks" : "slowdowns";
    size_t count = push_optional_list(from, field);
    expect(from, count <= MOST_INCIDENTS, field, "at most 100000");
    scenario->incidents = need(
        L, reallocarray(scenario->incidents, scenario->incident_count + count + 1, sizeof(csl_incident)));
    for (size_t i = 0; i < count; i++, lua_pop(L, 2)) {
        csl_incident *incident = &scenario->incidents[scenario->incident_count++];
        *incident = (csl_incident){.is_lock = are_locks};
        read_incident(push_item(L, i, are_locks ? "lock" : "slowdown"), scenario, incident);
        scenario->models_locks |= are_locks;
    }
    lua_pop(L, 1);
}

/* Kinds that one lock stops must all use its table. */
static void add_locked_tables(csl_scenario *scenario) {
    uint64_t tables[MOST_KINDS] = {0};
    for (size_t i = 0; i < scenario->incident_count; i++) {
        const csl_incident *lock = &scenario->incidents[i];
        for (size_t k = 0; lock->is_lock && k < lock->kind_count; k++)
            tables[lock->kinds[k]] |= table_bit(lock->table ? lock->table : "", false);
    }
    for (size_t i = 0; i < scenario->kind_count; i++)
        scenario->kinds[i].tables |= tables[scenario->kinds[i].number];
}

static void read_process_weights(source from, csl_scenario *scenario) {
    lua_State *L = from.L;
    size_t count = push_optional_list(from, "process_weights");
    if (!lua_isnil(L, -1)) {
        expect(from, count == scenario->processes, "process_weights", "as many as processes");
        double *bounds = scenario->process_bounds = need(L, calloc(count, sizeof(double))), sum = 0;
        for (size_t i = 0; i < count; i++) {
            lua_rawgeti(L, -1, (int)i + 1);
            bounds[i] = sum += pop_number(from, "each of process_weights", 0, 1e15);
        }
        expect(from, sum > 0, "process_weights", "more than 0 together");
        for (size_t i = 0; i < count; i++)
            bounds[i] /= sum;
    }
    lua_pop(L, 1);
}

static void read_holds(source from, csl_scenario *scenario) {
    scenario->hold_count = push_list(from, "holds");
    scenario->holds = need(from.L, calloc(scenario->hold_count, sizeof(double)));
    for (size_t i = 0; i < scenario->hold_count; i++) {
        lua_rawgeti(from.L, -1, (int)i + 1);
        scenario->holds[i] = pop_number(from, "each of holds", 1e-9, 1e30);
    }
    lua_pop(from.L, 1);
}

/* Pops a table of text by name: the pool's options, or else the rule for `client`. */
static bool pop_options(source from, cistern_options *options, const char *client, cistern_error **error) {
    lua_State *L = from.L;
    const char *field = client ? "each of clients" : "options";
    expect(from, lua_istable(L, -1), field, "a table");
    for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
        expect(from, lua_type(L, -2) == LUA_TSTRING && lua_isstring(L, -1), field, "text by name");
        const char *name = lua_tostring(L, -2), *value = lua_tostring(L, -1);
        if (client ? !cistern_options_set_client(options, client, name, value, error)
                   : !cistern_options_set(options, name, value, error))
            return false;
    }
    lua_pop(L, 1);
    return true;
}

static bool read_options(source from, csl_scenario *scenario, cistern_error **error) {
    lua_State *L = from.L;
    scenario->options = need(L, cistern_options_new());
    lua_getfield(L, from.index, "options");
    if (!pop_options(from, scenario->options, NULL, error))
        return false;
    lua_getfield(L, from.index, "clients");
    if (lua_isnil(L, -1))
        return true;
    expect(from, lua_istable(L, -1), "clients", "a table");
    for (lua_pushnil(L); lua_next(L, -2);) {
        expect(from, lua_type(L, -2) == LUA_TSTRING, "clients", "rules by name");
        const char *client = lua_tostring(L, -2);
        if (!cistern_options_set_client(scenario->options, client, NULL, NULL, error) ||
            !pop_options(from, scenario->options, client, error))
            return false;
    }
    return true;
}

bool csl_read_scenario(lua_State *L, csl_scenario *scenario, cistern_error **error) {
    source from = {L, 1, "the scenario"};
    scenario->start = number_field(from, "start", -1e12, 1e12);
    scenario->seed = (uint64_t)number_field(from, "seed", 0, 1e15);
    scenario->connect_time = time_field(from, "connect_time", 1e9);
    scenario->max_connections = (int64_t)number_field(from, "max_connections", 0, 1e9);
    scenario->processes = (size_t)number_field(from, "processes", 1, 1e6);
    scenario->policy_interval = number_field(from, "policy_interval", 0, 1e9);
    scenario->period_count = (size_t)number_field(from, "periods", 1, 1e5);
    scenario->workers = (int)number_field(from, "workers", 0, 1e6);
    scenario->params = text_field(from, "params");
    read_holds(from, scenario);
    read_kinds(from, scenario);
    read_incidents(from, scenario, true);
    read_incidents(from, scenario, false);
    add_locked_tables(scenario);
    read_process_weights(from, scenario);
    if (!read_options(from, scenario, error))
        return false;
    lua_getfield(L, 1, "policy");
    return !lua_isstring(L, -1) || (scenario->script = csl_script_read(lua_tostring(L, -1), error));
}

void csl_scenario_free(csl_scenario *scenario) {
    for (size_t i = 0; i < scenario->kind_count; i++) {
        csl_kind *kind = &scenario->kinds[i];
        free(kind->name);
        free(kind->spans);
        free(kind->client);
        free(kind->work);
        free(kind->table);
    }
    for (size_t i = 0; i < scenario->incident_count; i++) {
        free(scenario->incidents[i].table);
        free(scenario->incidents[i].kinds);
    }
    free(scenario->incidents);
    free(scenario->process_bounds);
    free(scenario->names);
    free(scenario->kinds);
    free(scenario->holds);
    free(scenario->params);
    cistern_options_free(scenario->options);
    csl_script_unref(scenario->script);
}
