/* Credentials that a pool fetches: when to fetch them, and holding connects back while it has none to try.
 *
 * Whoever logs in takes the login, and says how that went. Without a source the login is NULL, and the
 * target's own user and password apply. Every function that ends in _locked needs cs_unlock_and_dispatch.
 */
#ifndef CS_ENGINE_CREDENTIALS_H
#define CS_ENGINE_CREDENTIALS_H

#include "engine/state.h"

/* The source that the options give: NULL if they give none. */
bool cs_source_from_options(const cistern_options *options, cs_login_source **source, cistern_error **error);
/* The last one calls the user's `release`, so hold no lock. It may be NULL. */
void cs_login_source_unref(cs_login_source *source);
/* For a pool that is being freed. */
void cs_free_credentials(cistern_pool *pool);
/* Gives the pool `*source`, which may be NULL, and leaves the earlier one there. */
void cs_swap_source_locked(cistern_pool *pool, cs_login_source **source);
/* Starts or gives up a fetch if that is due. Returns when to call it again. */
cs_time cs_follow_credentials_locked(cistern_pool *pool, cs_time now);
/* For a forked child, which keeps the login and none of its parent's fetches. */
void cs_forget_fetches(cistern_pool *pool);

/* A reference to the login to connect with. False if no connect may be tried now: `credentials.obstacle` then
 * says why. */
bool cs_take_login_locked(cistern_pool *pool, cs_login **login);
/* The server refused it, with this error. True if that has gone on for too long to be a rotation. */
bool cs_login_refused_locked(cistern_pool *pool, cs_login *login, const cistern_error *error);
/* A server that the pool does not depend on refused it, so it may be stale. */
void cs_doubt_login_locked(cistern_pool *pool, const cs_login *login);
/* Has the manager's next turn fetch again, and keeps the login until then. */
void cs_renew_login_locked(cistern_pool *pool, cs_time now);
/* Until when a fetch that is due or under way is worth waiting for; 0 if there is none. */
cs_time cs_login_awaited_until_locked(const cistern_pool *pool, cs_time now);
/* A connect worked. Returns a number for its user. */
uint64_t cs_login_worked_locked(cistern_pool *pool, const cs_target *target, const cs_login *login);
/* Whether the pool has gone on from that user to another. */
bool cs_user_is_replaced_locked(const cistern_pool *pool, uint64_t user);

#endif
