/* What a user keeps beside a pool, such as a policy's thread: started in each process, and stopped once. The
 * pool's `control` is held for each of these. */
#ifndef CS_ENGINE_ATTACHMENTS_H
#define CS_ENGINE_ATTACHMENTS_H

#include "engine/state.h"

/* With no `kind`, a free place. */
cs_attached *cs_find_attachment(cistern_pool *pool, const char *kind);
bool cs_attach(cistern_pool *pool, const cistern_attachment *attachment, cistern_error **error);
void cs_start_attachments(cistern_pool *pool);
void cs_stop_attachments(cistern_pool *pool);
/* Takes over the text, which may be NULL, and tells the attachments if it differs. */
void cs_set_fleet_params(cistern_pool *pool, char *params);
/* Whether every attachment can use those. The caller holds `control`. */
bool cs_accepts_fleet_params(cistern_pool *pool);

#endif
