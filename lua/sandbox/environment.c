/* What a script can reach: the functions that prelude.lua keeps, and the policy library.
 *
 * The library is built into the binary, so a policy loads the same wherever cistern is installed and
 * whichever user it runs as.
 */
#include <math.h>
#include <string.h>

#include "base/list.h"
#include "base/text.h"
#include "base/value.h"
#include "sandbox/sandbox.h"

/* clang-format off */
#define MODULES(X)                                                                                           \
    X(base, dates) X(base, fail) X(base, schema) X(base, tables) X(base, zone)                               \
    X(policy, adaptive) X(policy, calendar) X(policy, caps) X(policy, closed_loop)                           \
    X(policy, combine) X(policy, contention) X(policy, demand) X(policy, evidence)                           \
    X(policy, init) X(policy, meter) X(policy, options) X(policy, search)                                    \
    X(policy, sizing) X(policy, window) X(policy, agenda) X(policy, refusals)                                \
    X(policy, probe) X(policy, shape)
/* clang-format on */

#define EMBED(name, path)                                                                                    \
    __asm__(".pushsection .rodata\n.globl csl_text_" #name "\n.hidden csl_text_" #name "\ncsl_text_" #name   \
            ":\n.incbin \"" path "\"\n.byte 0\n.popsection");                                                \
    extern const char csl_text_##name[];
#define EMBED_MODULE(folder, name) EMBED(name, "lua/cistern/" #folder "/" #name ".lua")
#define LIST_MODULE(folder, name) {"cistern." #folder "." #name, csl_text_##name},

EMBED(prelude, "lua/sandbox/prelude.lua")
MODULES(EMBED_MODULE)

static const struct { const char *name, *text; } modules[] = {MODULES(LIST_MODULE)};

static int compile(lua_State *L, const char *name, const char *text) {
    if (luaL_loadbuffer(L, text, strlen(text), lua_pushfstring(L, "=%s", name)) != 0)
        return lua_error(L);
    return 1;
}

static int find_module(lua_State *L) {
    const char *name = luaL_checkstring(L, 1);
    for (size_t i = 0; i < CS_COUNT(modules); i++) {
        if (strcmp(name, modules[i].name) == 0)
            return compile(L, name, modules[i].text);
    }
    return 0;
}

static int now(lua_State *L) {
    lua_pushnumber(L, csl_sandbox_of(L)->time);
    return 1;
}

static int wake_in(lua_State *L) {
    csl_sandbox *box = csl_sandbox_of(L);
    double seconds = luaL_checknumber(L, 1);
    if (seconds > 0)
        box->output.wake = fmin(box->output.wake, box->time + seconds);
    return 0;
}

static int count_peers(lua_State *L) {
    csl_sandbox_of(L)->output.wants_peers = true;
    return 0;
}

static int follow_window(lua_State *L) {
    csl_output *output = &csl_sandbox_of(L)->output;
    const char *name = luaL_checkstring(L, 1);
    if (!output->window[0])
        csl_copy_line(output->window, sizeof output->window, name);
    return 0;
}

static int log_line(lua_State *L) {
    csl_output *output = &csl_sandbox_of(L)->output;
    const char *line = luaL_checkstring(L, 1);
    if (output->log_count < CSL_LOG_LINES)
        csl_copy_line(output->log[output->log_count++], CISTERN_TEXT_SIZE, line);
    return 0;
}

static int duration(lua_State *L) {
    const char *name = luaL_checkstring(L, 1), *text = luaL_checkstring(L, 2);
    cs_time length;
    cistern_error *error = NULL;
    if (cs_parse_duration(name, text, &length, &error)) {
        lua_pushnumber(L, cs_to_seconds(length));
        return 1;
    }
    char message[CISTERN_TEXT_SIZE];
    cs_text_copy(message, sizeof message, cistern_error_message(error));
    cistern_error_free(error);
    lua_pushnil(L);
    lua_pushstring(L, message);
    return 2;
}

/* Opening LuaJIT's `jit` library would start the compiler, in whose code no hook fires. */
static const luaL_Reg libraries[] = {
    {"_G", luaopen_base},   {"string", luaopen_string}, {"table", luaopen_table},
    {"math", luaopen_math}, {"os", luaopen_os},
};

static const luaL_Reg host[] = {
    {"find_module", find_module},     {"now", now},      {"count_peers", count_peers}, {"wake_in", wake_in},
    {"follow_window", follow_window}, {"log", log_line}, {"duration", duration},       {NULL, NULL},
};

int csl_environment_open(lua_State *L) {
    const uint64_t *seed = lua_touserdata(L, 1);
    for (size_t i = 0; i < CS_COUNT(libraries); i++) {
        lua_pushcfunction(L, libraries[i].func);
        lua_call(L, 0, 1);
        lua_setglobal(L, libraries[i].name);
    }
    compile(L, "prelude", csl_text_prelude);
    lua_newtable(L);
    luaL_setfuncs(L, host, 0);
    csl_open_library_functions(L);
    lua_pushinteger(L, (lua_Integer)(*seed >> 32 ^ (*seed & UINT32_MAX)));
    lua_getglobal(L, "_G");
    lua_call(L, 3, 1);
    lua_setfield(L, LUA_REGISTRYINDEX, "questions");
    return 0;
}
