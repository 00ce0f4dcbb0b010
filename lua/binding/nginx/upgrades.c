#include "binding/nginx/upgrades.h"

#include <dlfcn.h>
#include <elf.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"

/* After its ELF header, which `strip` changes, a library starts with the sizes of its segments and with its
 * build id. The loader maps those as they are. */
enum {
    SKIPPED = sizeof(Elf64_Ehdr),
    COMPARED = 1024
};

bool csl_check_build(cistern_error **error) {
    static const char in_this_library;
    Dl_info loaded;
    FILE *file = dladdr(&in_this_library, &loaded) ? fopen(loaded.dli_fname, "rbe") : NULL;
    if (!file)
        return true;
    char start[COMPARED];
    bool same = fread(start, sizeof start, 1, file) == 1 &&
                memcmp(start + SKIPPED, (const char *)loaded.dli_fbase + SKIPPED, COMPARED - SKIPPED) == 0;
    (void)fclose(file);
    return same || cs_fail(error, CISTERN_INVALID,
                           "cistern was upgraded, and a reload cannot load the new %s: restart nginx",
                           loaded.dli_fname);
}
