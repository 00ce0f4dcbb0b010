#include "sandbox/script.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/text.h"

enum {
    LARGEST_FILE = 1 << 20
};

static char *read_open(int fd, size_t *length, const char **cause) {
    struct stat status;
    if (fstat(fd, &status) != 0)
        return NULL;
    if (!S_ISREG(status.st_mode) || status.st_size > LARGEST_FILE) {
        *cause = S_ISREG(status.st_mode) ? "it is larger than 1 MB" : "it is not a file";
        return NULL;
    }
    size_t size = (size_t)status.st_size;
    char *text = malloc(size + 1);
    ssize_t got = 1;
    for (*length = 0; text && *length < size && got > 0; *length += (size_t)got) {
        got = TEMP_FAILURE_RETRY(read(fd, text + *length, size - *length));
        if (got < 0) {
            free(text);
            return NULL;
        }
    }
    if (text)
        text[*length] = '\0';
    return text;
}

char *csl_read_file(const char *path, size_t *length, cistern_error **error) {
    const char *cause = NULL;
    char buffer[128];
    /* Without O_NONBLOCK, opening a FIFO would wait for a writer. */
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    char *text = fd < 0 ? NULL : read_open(fd, length, &cause);
    if (!text)
        cs_fail(error, CISTERN_INVALID, "cannot read %s: %s", path,
                cause ? cause : strerror_r(errno, buffer, sizeof buffer));
    if (fd >= 0)
        close(fd);
    return text;
}

static void drop_preamble(csl_script *script) {
    size_t skip = strncmp(script->text, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;
    if (script->text[skip] == '#')
        skip += strcspn(script->text + skip, "\r\n");
    script->length -= skip;
    memmove(script->text, script->text + skip, script->length + 1);
}

csl_script *csl_script_new(const char *path, char *text, size_t length, cistern_error **error) {
    size_t path_size = strlen(path) + 1;
    csl_script *script = cs_allocate(sizeof *script + path_size, error);
    if (!script) {
        free(text);
        return NULL;
    }
    atomic_init(&script->references, 1);
    script->text = text;
    script->length = length;
    memcpy(script->path, path, path_size);
    (void)snprintf(script->hash, sizeof script->hash, "%016" PRIx64, cs_text_hash(text, length));
    drop_preamble(script);
    return script;
}

csl_script *csl_script_read(const char *path, cistern_error **error) {
    size_t length;
    char *text = csl_read_file(path, &length, error);
    return text ? csl_script_new(path, text, length, error) : NULL;
}

csl_script *csl_script_ref(csl_script *script) {
    if (script)
        atomic_fetch_add(&script->references, 1);
    return script;
}

void csl_script_unref(csl_script *script) {
    if (!script || atomic_fetch_sub(&script->references, 1) > 1)
        return;
    free(script->text);
    free(script);
}
