/* What libpq does not tell about its socket. Linux-specific. */
#include "pg/socket.h"

#include <dlfcn.h>
#include <limits.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <pthread.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include "base/process.h"

/* A unix socket keeps no total, but each read moves its peek offset back, and libpq never peeks. */
static int64_t read_since_last_time(int fd) {
    int offset = -1, top = INT_MAX;
    socklen_t size = sizeof offset;
    getsockopt(fd, SOL_SOCKET, SO_PEEK_OFF, &offset, &size);
    setsockopt(fd, SOL_SOCKET, SO_PEEK_OFF, &top, sizeof top);
    return offset < 0 ? 0 : top - offset;
}

int64_t cs_socket_bytes_read(int fd, int64_t before) {
    struct tcp_info info;
    socklen_t size = sizeof info;
    int unread = 0;
    if (getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size) != 0)
        return before + read_since_last_time(fd);
    ioctl(fd, FIONREAD, &unread);
    int64_t total = (int64_t)info.tcpi_bytes_received - unread;
    return total > before ? total : before;
}

int64_t cs_socket_bytes_delivered(int fd) {
    struct tcp_info info;
    socklen_t size = sizeof info;
    return getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size) == 0 ? (int64_t)info.tcpi_bytes_acked : 0;
}

void cs_socket_cork(int fd, bool corked) {
    setsockopt(fd, IPPROTO_TCP, TCP_CORK, &(int){corked}, sizeof(int));
}

static int (*ssl_pending)(const void *ssl);

/* OpenSSL is looked up, not linked, so that this is the copy that libpq was bound to. The host may have
 * another libssl, as OpenResty does. That comes first in a search by name, but symbol versions keep libpq on
 * its own. Only a copy that is linked into the host itself has no versions, and takes libpq's calls. */
static void *find_symbol(const char *name) {
    void *first = dlsym(RTLD_DEFAULT, name);
    Dl_info place;
    if (first && dladdr(first, &place) && !strstr(place.dli_fname, "libssl"))
        return first;
    void *libpq = dlopen("libpq.so.5", RTLD_LAZY | RTLD_NOLOAD);
    if (!libpq)
        return first;
    void *own = dlsym(libpq, name);
    dlclose(libpq);
    return own;
}

static void find_openssl(void) {
    int (*initialise)(uint64_t options, const void *settings);
    *(void **)&ssl_pending = find_symbol("SSL_pending");
    *(void **)&initialise = find_symbol("OPENSSL_init_ssl");
    /* OpenSSL frees its tables at exit. Handlers run last in, first out, so it has to register first. */
    if (initialise)
        initialise(0, NULL);
    cs_hold_blockers_at_exit();
}

void cs_socket_set_up(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_openssl);
}

bool cs_socket_has_hidden_input(const void *ssl) {
    return ssl && ssl_pending && ssl_pending(ssl) > 0;
}
