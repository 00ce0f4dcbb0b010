/* A very large statement is sent by a helper, which can block.
 *
 * Without blocking, libpq moves all that is unsent to the front of its buffer after each write, which takes
 * time in the square of the size.
 */
#ifndef CS_ENGINE_UPLOAD_H
#define CS_ENGINE_UPLOAD_H

#include "engine/caller.h"

enum {
    CS_BULKY = 4 << 20 /* bytes of a job */
};

/* The session is the helper's until cs_upload_end, and the call is woken when that need not wait. False if
 * none could take it. */
bool cs_upload_start(cs_statement *statement);
bool cs_upload_is_over(const cs_connection *connection);
/* Whether the server has taken more of it since this was last asked. */
bool cs_upload_has_moved(cs_connection *connection);
/* One that is not over is cut off, which breaks the session. Its job is added to `ended` if it has. */
void cs_upload_end(cs_connection *connection, cs_link *ended);

#endif
