/* The exam itself: one request on one connection, whichever thread it is given to.
 *
 *   LOGIN <candidate> <password>\n      gives a token
 *   PAPER <token>\n                     gives the candidate's paper
 *   ANSWERS <token> <text>\n            stores the answers, once
 *
 * The reply is "OK <length>\n" and that many bytes, or "ERROR <reason>\n".
 */
#ifndef EXAM_H
#define EXAM_H

#include <cistern.h>

/* Both close the socket. */
void exam_serve(cistern_pool *database, int socket);
void exam_turn_away(int socket, const char *reason);

#endif
