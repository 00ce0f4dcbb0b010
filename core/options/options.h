/* Combining sets of options. */
#ifndef CS_OPTIONS_OPTIONS_H
#define CS_OPTIONS_OPTIONS_H

#include "options/replica_sizes.h"
#include "options/rules.h"
#include "options/settings.h"

/* A new set: `base`, changed by `changes`. Either may be NULL: with no base it is a copy, which unsets what
 * `changes` does. NULL without memory. */
cistern_options *cs_options_merge(const cistern_options *base, const cistern_options *changes);
/* A new set with every default filled in, or NULL if the options contradict each other. */
cistern_options *cs_options_complete(const cistern_options *given, cistern_error **error);
bool cs_options_has(const cistern_options *options, const char *name);
/* Whether they set or unset any that says where to connect, or as whom. */
bool cs_options_names_target(const cistern_options *options);
/* The connect_timeout of libpq's settings, in whole seconds, or 0. It stands in for the option's default. */
void cs_options_imply_timeout(cistern_options *options, cs_time timeout);
/* NULL if they say nothing about credentials, and all zeroes if they take the source away. A merge drops it.
 */
const cistern_credentials_source *cs_options_credentials(const cistern_options *options);
bool cs_options_withdraws(const cistern_options *decision);
bool cs_options_set_count(cistern_options *options, const char *name, int64_t count, cistern_error **error);
/* NULL if the options say nothing about clients. */
const cs_rules *cs_options_rules(const cistern_options *options);
const cs_replica_sizes *cs_options_replica_sizes(const cistern_options *options);
/* A copy without what is the primary's alone, which unsets whatever else `options` (or NULL) lacks. NULL
 * without memory. */
cistern_options *cs_options_for_replica(const cistern_options *options);
/* The first option that a policy or an override may not set, or NULL. */
const char *cs_options_undecidable(const cistern_options *options);
/* Whether the option holds a number or a choice that says nothing of the server. */
bool cs_option_is_figure(const char *name);
/* Whether they agree on all that a policy may set. */
bool cs_settings_same_decidables(const cs_settings *a, const cs_settings *b);
/* Copies into `settings` the numbers that `layer` sets. If that leaves `min` above `max`, the one that the
 * layer does not set gives way. */
void cs_options_overlay(cs_settings *settings, const cistern_options *layer);

#endif
