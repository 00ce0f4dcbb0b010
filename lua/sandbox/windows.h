/* The windows of a script's calendars, on their way from the sandbox's Lua state to another. */
#ifndef CSL_SANDBOX_WINDOWS_H
#define CSL_SANDBOX_WINDOWS_H

#include "cistern.h"
#include "common/compat.h"

enum {
    CSL_WINDOWS = 32,
    CSL_WINDOW_NAME = 0 /* among its texts */
};

/* One occurrence of a window. windows.c names the fields. */
typedef struct {
    char texts[2][CISTERN_NAME_SIZE];
    double times[6];
    int64_t sizes[2]; /* -1 if the window states none */
    bool is_private;  /* as a decision may be */
} csl_window;

typedef struct {
    size_t count;
    csl_window list[CSL_WINDOWS];
} csl_windows;

/* For lua_pcall: takes an empty list as a light userdata, and the table to read it from. */
int csl_read_windows(lua_State *L);
void csl_push_windows(lua_State *L, const csl_windows *windows);

#endif
