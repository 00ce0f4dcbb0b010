/* The POSIX calls that specs need, for both Lua runtimes. process.lua is the module to use. */
#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <pwd.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include <lauxlib.h>
#include <lua.h>

enum {
    MAX_ARGUMENTS = 256,
    CANNOT_RUN = 127,
    KILLED_BY_SIGNAL = 128,
};

static int check_signal(lua_State *L, int index) {
    static const char *const names[] = {"HUP", "INT", "QUIT", "KILL", "TERM", "STOP", "CONT", "USR1", NULL};
    static const int numbers[] = {SIGHUP, SIGINT, SIGQUIT, SIGKILL, SIGTERM, SIGSTOP, SIGCONT, SIGUSR1};
    return numbers[luaL_checkoption(L, index, NULL, names)];
}

static void require_in_child(int result, const char *what) {
    if (result < 0) {
        perror(what);
        _exit(CANNOT_RUN);
    }
}

static void redirect(int descriptor, const char *path, int flags) {
    require_in_child(dup2(open(path, flags, 0644), descriptor), path);
}

/* Must follow any change of user, which clears the setting. */
static void end_with_parent(pid_t parent, int signal_number) {
    require_in_child(prctl(PR_SET_PDEATHSIG, signal_number), "prctl");
    if (getppid() != parent)
        _exit(CANNOT_RUN);
}

static void reset_signals(void) {
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    for (int number = 1; number < SIGRTMIN; number++)
        (void)signal(number, SIG_DFL);
}

/* spawn(arguments, input, output, errors, signal at the parent's death, user) -> pid */
static int spawn(lua_State *L) {
    luaL_checktype(L, 1, LUA_TTABLE);
    const char *input = luaL_checkstring(L, 2);
    const char *output = luaL_checkstring(L, 3);
    const char *errors = luaL_checkstring(L, 4);
    int death_signal = check_signal(L, 5);
    const char *user_name = luaL_optstring(L, 6, NULL);
    const struct passwd *user = user_name ? getpwnam(user_name) : NULL;
    luaL_argcheck(L, user || !user_name, 6, "no such user");

    const char *arguments[MAX_ARGUMENTS + 1];
    luaL_checkstack(L, MAX_ARGUMENTS + 1, NULL);
    for (int i = 0;; i++) {
        lua_rawgeti(L, 1, i + 1);
        arguments[i] = lua_tostring(L, -1);
        if (!arguments[i])
            break;
        luaL_argcheck(L, i < MAX_ARGUMENTS, 1, "too many arguments");
    }
    if (!arguments[0])
        return luaL_argerror(L, 1, "no command");

    pid_t parent = getpid();
    pid_t child = fork();
    if (child < 0)
        return luaL_error(L, "fork: %s", strerror(errno));
    if (child > 0) {
        lua_pushinteger(L, child);
        return 1;
    }
    reset_signals();
    setsid();
    redirect(STDIN_FILENO, input, O_RDONLY);
    redirect(STDOUT_FILENO, output, O_WRONLY | O_CREAT | O_APPEND);
    redirect(STDERR_FILENO, errors, O_WRONLY | O_CREAT | O_APPEND);
    closefrom(STDERR_FILENO + 1);
    if (user) {
        require_in_child(setgroups(0, NULL), "setgroups");
        require_in_child(setgid(user->pw_gid), "setgid");
        require_in_child(setuid(user->pw_uid), "setuid");
    }
    end_with_parent(parent, death_signal);
    require_in_child(execvp(arguments[0], (char *const *)arguments), arguments[0]);
    return 0;
}

static int fork_process(lua_State *L) {
    pid_t parent = getpid();
    (void)fflush(NULL);
    pid_t child = fork();
    if (child < 0)
        return luaL_error(L, "fork: %s", strerror(errno));
    if (child == 0)
        end_with_parent(parent, SIGKILL);
    lua_pushinteger(L, child);
    return 1;
}

/* The exit status as a shell gives it, or nothing while the child runs. */
static int reap(lua_State *L) {
    int status = 0;
    pid_t ended = waitpid((pid_t)luaL_checkinteger(L, 1), &status, WNOHANG);
    if (ended < 0)
        return luaL_error(L, "waitpid: %s", strerror(errno));
    if (ended == 0)
        return 0;
    lua_pushinteger(L, WIFEXITED(status) ? WEXITSTATUS(status) : KILLED_BY_SIGNAL + WTERMSIG(status));
    return 1;
}

static int send_signal(lua_State *L) {
    lua_pushboolean(L, kill((pid_t)luaL_checkinteger(L, 1), check_signal(L, 2)) == 0);
    return 1;
}

static int own_pid(lua_State *L) {
    lua_pushinteger(L, getpid());
    return 1;
}

static int is_root(lua_State *L) {
    lua_pushboolean(L, geteuid() == 0);
    return 1;
}

static int now(lua_State *L) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    lua_pushnumber(L, (double)time.tv_sec + (double)time.tv_nsec / 1e9);
    return 1;
}

static int make_directory(lua_State *L) {
    char *path = strdup(luaL_checkstring(L, 1));
    if (!path || !mkdtemp(path)) {
        free(path);
        return luaL_error(L, "mkdtemp: %s", strerror(errno));
    }
    lua_pushstring(L, path);
    free(path);
    return 1;
}

__attribute__((visibility("default"))) int luaopen_system(lua_State *L) {
    static const luaL_Reg functions[] = {
        {"spawn", spawn}, {"fork", fork_process}, {"reap", reap}, {"kill", send_signal},
        {"pid", own_pid}, {"is_root", is_root},   {"now", now},   {"mkdtemp", make_directory},
        {NULL, NULL},
    };
    /* The interpreter turns Ctrl-C into an error, which any pcall would swallow. */
    (void)signal(SIGINT, SIG_DFL);
    /* A thousand clients need more descriptors than the usual soft limit, here and in the servers. */
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
        files.rlim_cur = files.rlim_max;
        setrlimit(RLIMIT_NOFILE, &files);
    }
    lua_newtable(L);
    luaL_setfuncs(L, functions, 0);
    return 1;
}
