/* These work on the tables of version 1, and need no privilege that its functions do not.
 *
 * A row lists its member's backends in one of two forms:
 *   1. {pid, ...}, with `server` set. survey_v1 ends these as soon as the claim has run out.
 *   2. {-2, -stamp, -pid, ...}, with `server` null, which survey_v1 passes by. The stamp tells one run of one
 *      server from any other. This is the form that is written.
 * To a silent member's list, the others add EVIDENCE plus the milliseconds for which they have seen that it
 * could have renewed. Its next renewal wipes that out. A `min` of -1 marks a member that drains.
 */
#include "budget/sql.h"

// clang-format off
#define FORM_2 \
    "array[-2, -((extract(epoch from pg_postmaster_start_time()) * 1000000)::bigint % 2147483647)::int]"
#define SILENCE "interval '3 s'"
#define SILENT \
    "select id from cistern.members_v1 where budget = $1 and backends <> '{}' and renewed < now() - " SILENCE
#define EVIDENCE "1000000000" /* more than any process id */
#define ENOUGH "6000"
/* Each look keeps a claim for this long, so `expires` also tells when the last one was. */
#define REPRIEVE "interval '7 s'"

/* Behind a pooler the backends that a member knows are not the server's, so it lists none. */
const char cs_budget_renew[] =
    "select granted, plans, (budget).*,\n"
    "  (extract(epoch from (budget).override_until - now()) * 1000)::bigint as override_ms\n"
    "from cistern.renew_v1($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13,\n"
    "  case when pg_backend_pid() = any ($14::int[])\n"
    "    then " FORM_2 " || array(select -pid from unnest($14::int[]) pid) else '{}' end, $15, $16)";

const char cs_budget_silent[] = SILENT " limit 1";

/* Silence proves nothing of a member that could not speak. So it is frozen only if it has neither renewed nor
 * started a statement for as long as a claim lasts ($2), and the others have seen for 6 s that the server answers,
 * its row is free, and its role may connect and renew. A long gap between looks may have been an outage, and
 * counts for little. A member that writes form 1 opens no connection to renew on, so for what it is still
 * reading, room proves nothing. After $3, no excuse holds. */
const char cs_budget_check_silent[] =
    "with silent as materialized (" SILENT "),\n"
    "turn as materialized (\n" /* so that two who check do not find rows locked by each other */
    "  select set_config('synchronous_commit', 'off', true) from cistern.budgets_v1\n"
    "  where name = $1 and exists (select from silent) for update),\n"
    "free as materialized (\n"
    "  select * from cistern.members_v1 where budget = $1 and id = any (array(select id from silent, turn))\n"
    "    and renewed < now() - " SILENCE " for update skip locked),\n"
    "sessions as materialized (\n"
    "  select * from pg_stat_activity where datid is not null and usesysid is not null),\n"
    "owned as materialized (\n"
    "  select m.id, a.* from free m, lateral (select * from sessions a\n"
    "    where a.usename = m.role and a.pid <> pg_backend_pid()\n"
    "      and coalesce(a.backend_start <= m.renewed, true)\n"
    "      and (m.server = pg_postmaster_start_time() and a.pid = any (m.backends)\n"
    "           or m.backends[1:2] = " FORM_2 " and -a.pid = any (m.backends[3:]))) a),\n"
    "examined as materialized (\n"
    "  select m.id, m.server is null as connects, o.living, now() - greatest(m.renewed, o.started) as quiet,\n"
    "    (select max(b) from unnest(m.backends) b where b >= " EVIDENCE ") as mark,\n"
    "    greatest(extract(epoch from now() - (m.expires - " REPRIEVE ")) * 1000, 0) as gap,\n"
    "    (select count(*) from sessions) < current_setting('max_connections')::int\n"
    "      - current_setting('superuser_reserved_connections')::int\n"
    "      - coalesce(current_setting('reserved_connections', true)::int, 0)\n"
    "    and exists (select from pg_database d where datname = current_database() and datallowconn\n"
    "      and (datconnlimit < 0 or datconnlimit > (select count(*) from sessions where datid = d.oid)))\n"
    "    and exists (select from pg_roles r where rolname = m.role and rolcanlogin\n"
    "      and (rolconnlimit < 0 or rolconnlimit > (select count(*) from sessions where usesysid = r.oid))\n"
    "      and has_database_privilege(r.oid, current_database(), 'connect')\n"
    "      and exists (select from pg_roles g where pg_has_role(r.oid, g.oid, 'member')\n" /* it may set role */
    "        and has_schema_privilege(g.oid, 'cistern', 'usage')\n"
    "        and has_function_privilege(g.oid, to_regproc('cistern.renew_v1'), 'execute')\n"
    "        and has_table_privilege(g.oid, 'cistern.members_v1', 'insert')\n"
    "        and (select bool_and(has_table_privilege(g.oid, 'cistern.' || t, p))\n"
    "          from unnest('{members_v1,budgets_v1}'::text[]) t, unnest('{select,update}'::text[]) p)))\n"
    "    as able\n"
    "  from free m, lateral (\n"
    "    select count(*) as living, max(query_start) as started from owned where id = m.id) o),\n"
    "verdicts as materialized (\n"
    "  select *, seen = " ENOUGH " and quiet >= least($2::interval, $3::interval) as frozen\n"
    "  from examined, lateral (\n"
    "    select case when mark is null or connects and not able and quiet < $3::interval then 0\n"
    "      else least(mark - " EVIDENCE " + case when gap <= 5000 then gap else 500 end, " ENOUGH ")::int\n"
    "      end as seen) evidence),\n"
    "kept as (\n"
    "  update cistern.members_v1 m set\n"
    "    expires = case when living > 0 then now() + " REPRIEVE "\n"
    "      else least(expires, renewed + $2::interval) end,\n"
    "    backends = case when living > 0 then array_remove(backends, mark) || (" EVIDENCE " + seen)\n"
    "      else '{}' end,\n"
    "    claim = least(claim, case when frozen then living end),\n"
    "    max = least(max, case when frozen then greatest(living, 1) end)\n"
    "  from verdicts v where m.budget = $1 and m.id = v.id),\n"
    "doomed as materialized (\n"
    "  select pid from verdicts join owned a using (id)\n"
    "  where frozen and (state <> 'active' and state_change < now() - interval '5 s'\n"
    "      or state = 'active' and wait_event_type = 'Client' and (connects or quiet >= $3::interval))\n"
    "    and (pg_has_role(usesysid, 'usage') or pg_has_role('pg_signal_backend', 'usage'))\n"
    "    and (current_setting('is_superuser')::boolean\n"
    "      or not exists (select from pg_roles where oid = a.usesysid and rolsuper)))\n"
    "select silent from (select count(*) as silent from examined where living > 0) found";

const char cs_budget_terminate_frozen[] =
    ", (select count(pg_terminate_backend(pid)) from doomed) ending where ending.count >= 0";

/* Connections that turn over will be given up in a moment. A newcomer borrows only against those that will not:
 * transactions that were under way as it joined ($4 ago) and have lasted a second. It goes by the role where it
 * cannot tell which sessions are members': behind a pooler, and beside a member of form 1 that is too busy to
 * list its own. All loans together stay within half of the total. */
const char cs_budget_borrow[] =
    "with own as materialized (\n"
    "  select claim, backends from cistern.members_v1 where budget = $1 and id = $2 for update),\n"
    "others as materialized (select * from cistern.members_v1 where budget = $1 and id <> $2),\n"
    "obstacles as materialized (\n"
    "  select count(*) as obstacles from pg_stat_activity, own\n"
    "  where xact_start < least(now() - interval '1 s', now() - $4::interval + interval '1 s')\n"
    "    and (pid in (select abs(unnest(backends)) from others)\n"
    "      or datname = current_database() and usename = session_user and -pid <> all (backends)\n"
    "        and (backends = '{}' or exists (\n"
    "          select from others where server is not null and renewed < now() - interval '1.5 s')))),\n"
    "loan as materialized (\n"
    "  select claim, obstacles,\n"
    "    greatest(least($3::int - claim, total + least(obstacles, total / 2) - claimed), 0) as more\n"
    "  from own, obstacles, cistern.budgets_v1 b where name = $1 for update of b),\n"
    "member as (\n"
    "  update cistern.members_v1 m set claim = m.claim + more from loan\n"
    "  where budget = $1 and id = $2 and more > 0),\n"
    "budget as (\n"
    "  update cistern.budgets_v1 set claimed = claimed + more from loan where name = $1 and more > 0)\n"
    "select least($3::int, claim + more) as granted, obstacles from loan";

/* Whether some other member drains, and the total ($3) would reach this one if none did. */
const char cs_budget_crowded[] =
    "select bool_or(min < 0) and count(*) filter (where min >= 0 and demand > 0 and id < $2) < $3 as crowded\n"
    "from cistern.members_v1 where budget = $1 and id <> $2 and expires > now()";

/* The tables are made by the first order that needs them: see lua/cistern/fleet.lua. A member that knows nothing
 * of parameters still reports an order's number in its row, so those that take them say so here. */
const char cs_budget_read_params[] =
    "select last_order, nullif(params, '{}')::text as params from cistern.params_v1 where budget = $1";
const char cs_budget_confirm_params[] =
    "with taken as (\n"
    "  insert into cistern.params_taken_v1 values ($1, $2::bigint, $3::bigint)\n"
    "  on conflict (budget, member) do update set last_order = excluded.last_order),\n"
    "departed as (\n"
    "  delete from cistern.params_taken_v1 where budget = $1 and member = any (array(\n"
    "    select member from cistern.params_taken_v1 where budget = $1 and member <> $2::bigint\n"
    "      and (member in (select id from cistern.members_v1 where budget = $1)) is false\n"
    "    for update skip locked)))\n"
    "select set_config('synchronous_commit', 'off', true)";
// clang-format on
