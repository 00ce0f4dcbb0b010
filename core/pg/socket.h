#ifndef CS_PG_SOCKET_H
#define CS_PG_SOCKET_H

#include <stdbool.h>
#include <stdint.h>

/* Call before any thread connects. */
void cs_socket_set_up(void);
/* A running total of the bytes read from a socket, given its last value (0 at first). */
int64_t cs_socket_bytes_read(int fd, int64_t before);
/* While corked, a TCP socket gathers what is sent into full packets. Other sockets are left as they are. */
void cs_socket_cork(int fd, bool corked);
/* Whether OpenSSL holds decrypted input that the socket no longer shows. `ssl` may be NULL. */
bool cs_socket_has_hidden_input(const void *ssl);
/* How many its peer has confirmed. A unix socket has no such count, and gives 0. */
int64_t cs_socket_bytes_delivered(int fd);

#endif
