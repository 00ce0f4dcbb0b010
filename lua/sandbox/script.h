/* The text of a policy file. It never changes once it is read, so threads share it by reference. */
#ifndef CSL_SANDBOX_SCRIPT_H
#define CSL_SANDBOX_SCRIPT_H

#include <stdatomic.h>

#include "sandbox/include/cistern-lua.h"

typedef struct {
    atomic_int references;
    char *text; /* with no byte order mark and no `#!` line */
    size_t length;
    char hash[CISTERN_POLICY_HASH_SIZE];
    char path[];
} csl_script;

/* Takes over `text`, which has a terminator, even if it fails. */
csl_script *csl_script_new(const char *path, char *text, size_t length, cistern_error **error);
csl_script *csl_script_read(const char *path, cistern_error **error);
/* Both take NULL. */
csl_script *csl_script_ref(csl_script *script);
void csl_script_unref(csl_script *script);

/* A regular file of up to 1 MB, with a terminator added. */
char *csl_read_file(const char *path, size_t *length, cistern_error **error);

#endif
