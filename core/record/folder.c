#include "record/folder.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/text.h"
#include "base/time.h"

#define NAME_PATTERN "[0-9]???????T??????Z-???????????????[0-9a-f]-[1-9]*.cistern"
/* Neither a link nor a pipe that has taken a file's place is followed or waited for. */
#define PLAIN (O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK)
enum {
    PROCESS_AT = 17, /* in a file's name */
    PART_AT = PROCESS_AT + CS_PROCESS_ID_SIZE,
    LARGEST_PART = 4 << 20,
    PARTS_EACH = 8, /* so that deleting one costs little of the recording */
    MOST_FILES = 20000,
    ALIVE_FOR = 10 /* seconds without a write */
};

void cs_folder_name_file(char name[CS_FILE_NAME_SIZE], int64_t time, const char *process, int64_t part) {
    /* gmtime_r takes a lock, which the child of a fork could inherit. Years here start in March. */
    int64_t days = time / 86400 + 719468, era = days / 146097, day = days % 146097;
    int64_t year = (day - day / 1460 + day / 36524 - day / 146096) / 365;
    day -= 365 * year + year / 4 - year / 100;
    int64_t month = (5 * day + 2) / 153;
    int date = (int)((era * 400 + year + (month >= 10)) * 10000 + ((month + 2) % 12 + 1) * 100 + day -
                     (153 * month + 2) / 5 + 1);
    int clock = (int)(time % 86400 / 3600 * 10000 + time % 3600 / 60 * 100 + time % 60);
    (void)snprintf(name, CS_FILE_NAME_SIZE, "%08dT%06dZ-%.16s-%d.cistern", date, clock, process, (int)part);
}

/* ---- Writing ---- */

/* Closes the file. Signals are blocked in this thread, so a limit on a file's size is only an error. */
static int write_whole(int fd, int64_t size, const cs_lines *lines) {
    int failure = 0;
    for (size_t done = 0; done < lines->length && !failure;) {
        ssize_t count = pwrite(fd, lines->text + done, lines->length - done, size + (int64_t)done);
        failure = count > 0 ? 0 : count < 0 ? errno : EIO;
        done += (size_t)count;
    }
    /* If this fails too, the torn line is the file's last, since the next goes to a new file. */
    if (failure && ftruncate(fd, size) != 0)
        failure = errno;
    return close(fd) != 0 && !failure ? errno : failure;
}

static int make_folders(char *path) {
    int failure = 0;
    for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        if (mkdir(path, 0755) != 0 && errno != EEXIST && !failure)
            failure = errno;
        *slash = '/';
    }
    return failure;
}

int cs_folder_create(const char *folder, const char *name, const cs_lines *lines) {
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%s/%s", folder, name);
    int flags = O_WRONLY | O_CREAT | O_EXCL | PLAIN, fd = open(path, flags, 0644);
    int failure = fd < 0 && errno == ENOENT ? make_folders(path) : 0;
    if (fd < 0 && (fd = open(path, flags, 0644)) < 0)
        return failure ? failure : errno;
    if ((failure = write_whole(fd, 0, lines)))
        unlink(path);
    return failure;
}

int cs_folder_append(const char *folder, const char *name, int64_t size, const cs_lines *lines) {
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%s/%s", folder, name);
    int fd = open(path, O_WRONLY | PLAIN);
    if (fd < 0)
        return errno;
    if (lseek(fd, 0, SEEK_END) == size)
        return write_whole(fd, size, lines);
    close(fd);
    return ESTALE;
}

/* ---- The bound ---- */

typedef struct {
    char name[CS_FILE_NAME_SIZE];
    int64_t size;
    cs_time changed;
    bool is_alive;
} file;

typedef struct {
    file *items;
    size_t count, capacity;
} listing;

static void add_file(listing *files, const char *name, int64_t size, cs_time changed) {
    if (files->count == files->capacity) {
        file *larger = reallocarray(files->items, 2 * files->capacity + 64, sizeof *larger);
        if (!larger)
            return;
        files->items = larger;
        files->capacity = 2 * files->capacity + 64;
    }
    file *item = &files->items[files->count++];
    *item = (file){.size = size, .changed = changed};
    cs_text_copy(item->name, sizeof item->name, name);
}

static void list_files(DIR *folder, const char *own, listing *files) {
    add_file(files, own, 0, CS_NEVER);
    for (const struct dirent *entry; (entry = readdir(folder));) {
        struct stat status;
        const char *name = entry->d_name;
        if (strlen(name) < CS_FILE_NAME_SIZE && fnmatch(NAME_PATTERN, name, 0) == 0 &&
            strcmp(name, own) != 0 && fstatat(dirfd(folder), name, &status, AT_SYMLINK_NOFOLLOW) == 0 &&
            S_ISREG(status.st_mode))
            add_file(files, name, status.st_size, status.st_mtim.tv_sec * CS_SECOND + status.st_mtim.tv_nsec);
    }
}

static int by_process_and_part(const void *a, const void *b) {
    return strverscmp(((const file *)a)->name + PROCESS_AT, ((const file *)b)->name + PROCESS_AT);
}

static int older_first(const void *a, const void *b) {
    const file *first = a, *second = b;
    return first->changed == second->changed ? strverscmp(first->name, second->name)
                                             : (first->changed > second->changed) * 2 - 1;
}

/* A process writes to its last part every second. Returns how many do. */
static int64_t find_alive(listing *files) {
    cs_time since = cs_from_seconds(cs_unix_time() - ALIVE_FOR);
    int64_t count = 0;
    qsort(files->items, files->count, sizeof(file), by_process_and_part);
    for (file *item = files->items, *end = item + files->count; item < end; item++) {
        bool is_last = item + 1 == end ||
                       memcmp(item->name + PROCESS_AT, item[1].name + PROCESS_AT, PART_AT - PROCESS_AT) != 0;
        item->is_alive = is_last && item->changed >= since;
        count += item->is_alive;
    }
    return count;
}

/* One that is empty was left by a process that was killed as it began. */
static bool delete_if_ours(int folder, const char *name) {
    char start[sizeof CS_RECORDING_START - 1];
    int fd = openat(folder, name, O_RDONLY | PLAIN);
    if (fd < 0)
        return errno == ENOENT;
    ssize_t length = read(fd, start, sizeof start);
    close(fd);
    return length >= 0 && memcmp(start, CS_RECORDING_START, (size_t)length) == 0 &&
           (unlinkat(folder, name, 0) == 0 || errno == ENOENT);
}

static void delete_oldest(int folder, listing *files, int64_t most, int64_t part_size) {
    int64_t total = 0;
    size_t left = files->count;
    qsort(files->items, files->count, sizeof(file), older_first);
    for (size_t i = 0; i < files->count; i++)
        total += files->items[i].is_alive ? MAX(files->items[i].size, part_size) : files->items[i].size;
    for (size_t i = 0; i < files->count && (total > most || left > MOST_FILES); i++) {
        if (!files->items[i].is_alive && delete_if_ours(folder, files->items[i].name)) {
            total -= files->items[i].size;
            left--;
        }
    }
}

int64_t cs_folder_sweep(const char *folder, const char *own, int64_t most) {
    int64_t part_size = MIN(most / PARTS_EACH, LARGEST_PART);
    listing files = {0};
    DIR *stream = opendir(folder);
    if (!stream)
        return part_size;
    list_files(stream, own, &files);
    if (files.count > 0) {
        int64_t alive = find_alive(&files);
        part_size = MIN(part_size, most / 2 / MAX(alive, 1));
        delete_oldest(dirfd(stream), &files, most, part_size);
    }
    closedir(stream);
    free(files.items);
    return part_size;
}
