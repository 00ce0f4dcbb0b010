/* These work on the tables of version 1, and need no privilege that its functions do not.
 *
 * A row lists its member's backends in one of two forms:
 *   1. {pid, ...}, with `server` set. survey_v1 ends these as soon as the claim has run out.
 *   2. {-2, -stamp, -pid, ...}, with `server` null, which survey_v1 passes by. The stamp tells one run of one
 *      server from any other. This is the form that is written.
 */
#include "budget/statements.h"

#define MICROSECONDS(time) "(extract(epoch from " time ") * 1000000)::bigint"
#define FORM_2 "array[-2, -(" MICROSECONDS("pg_postmaster_start_time()") " % 2147483647)::int]"
#define SILENT                                                                                               \
    "select id from cistern.members_v1 where budget = $1 and backends <> '{}' and renewed < now() - "        \
    "interval '3 s'"

/* Behind a pooler the backends that a member knows are not the server's, so it lists none. */
const char cs_budget_renew[] =
    "select granted, plans, (budget).*,\n"
    "  (extract(epoch from (budget).override_until - now()) * 1000)::bigint as override_ms\n"
    "from cistern.renew_v1($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13,\n"
    "  case when pg_backend_pid() = any ($14::int[])\n"
    "    then " FORM_2 " || array(select -pid from unnest($14::int[]) pid) else '{}' end, $15, $16)";

const char cs_budget_silent[] = SILENT " limit 1";

/* Silence proves nothing of a member that could not speak. So it is frozen only if it has neither renewed nor
 * started a statement for as long as a claim lasts, and the watcher has seen for 6 s, with no gap, that the
 * server answers, the ledger is free and a connection can be had. A member that writes form 1 opens none to
 * renew on, so for what it is still reading, room proves nothing. */
const char cs_budget_watch[] =
    "with silent as materialized (" SILENT "),\n"
    "turn as materialized (\n" /* so that watchers do not find rows locked by each other */
    "  select set_config('synchronous_commit', 'off', true) from cistern.budgets_v1\n"
    "  where name = $1 and exists (select from silent) for update),\n"
    "free as materialized (\n"
    "  select * from cistern.members_v1 where budget = $1 and id = any (array(select id from silent, turn))\n"
    "    and renewed < now() - interval '3 s' for update skip locked),\n"
    "sessions as materialized (select * from pg_stat_activity where datid is not null and usesysid is not "
    "null),\n"
    "owned as materialized (\n"
    "  select m.id, a.* from free m, lateral (select * from sessions a\n"
    "    where a.usename = m.role and a.pid <> pg_backend_pid() and coalesce(a.backend_start <= m.renewed, "
    "true)\n"
    "      and (m.server = pg_postmaster_start_time() and a.pid = any (m.backends)\n"
    "           or m.backends[1:2] = " FORM_2 " and -a.pid = any (m.backends[3:]))) a),\n"
    "suspects as materialized (\n"
    "  select m.id, m.server is null as connects, o.living, now() - greatest(m.renewed, o.started) as "
    "quiet,\n"
    "    (select count(*) from sessions) < current_setting('max_connections')::int\n"
    "      - current_setting('superuser_reserved_connections')::int\n"
    "      - coalesce(current_setting('reserved_connections', true)::int, 0)\n"
    "    and exists (select from pg_roles r where rolname = m.role and rolcanlogin and (rolconnlimit < 0\n"
    "      or rolconnlimit > (select count(*) from sessions where usesysid = r.oid)))\n"
    "    and exists (select from pg_database d where datname = current_database() and datallowconn\n"
    "      and (datconnlimit < 0 or datconnlimit > (select count(*) from sessions where datid = d.oid))) as "
    "room\n"
    "  from free m, lateral (\n"
    "    select count(*) as living, max(query_start) as started from owned where id = m.id) o),\n"
    "watch as materialized (\n"
    "  select latest, case when unbroken then $3::bigint else latest end as since,\n"
    "    case when unbroken and not exists (select from suspects where living > 0 and connects and not "
    "room)\n"
    "      then $4::bigint else latest end as roomy_since\n"
    "  from (select " MICROSECONDS(
        "clock_timestamp()") " as latest) clock, lateral (\n"
                             "    select latest - $2::bigint between 0 and 3000000\n"
                             "      and (select count(*) from free) = (select count(*) from silent) as "
                             "unbroken) run),\n"
                             "verdicts as materialized (\n"
                             "  select s.*, latest - since >= 6000000 and (quiet >= $6::interval\n"
                             "    or quiet >= $5::interval and (not connects or latest - roomy_since >= "
                             "6000000)) as frozen\n"
                             "  from suspects s, watch),\n"
                             "kept as (\n"
                             "  update cistern.members_v1 m set\n"
                             "    expires = case when living > 0 then greatest(expires, now() + interval '5 "
                             "s')\n"
                             "      else least(expires, renewed + $5::interval) end,\n"
                             "    backends = case when living > 0 then backends else '{}' end,\n"
                             "    claim = least(claim, case when frozen then living end),\n"
                             "    max = least(max, case when frozen then greatest(living, 1) end)\n"
                             "  from verdicts v where m.budget = $1 and m.id = v.id),\n"
                             "doomed as materialized (\n"
                             "  select pid from verdicts join owned a using (id)\n"
                             "  where frozen and (state <> 'active' and state_change < now() - interval '5 "
                             "s'\n"
                             "      or state = 'active' and wait_event_type = 'Client' and (connects or "
                             "quiet >= $6::interval))\n"
                             "    and (pg_has_role(usesysid, 'usage') or pg_has_role('pg_signal_backend', "
                             "'usage'))\n"
                             "    and (current_setting('is_superuser')::boolean\n"
                             "      or not exists (select from pg_roles where oid = a.usesysid and "
                             "rolsuper)))\n"
                             "select watch.*, (select count(*) from suspects where living > 0) as suspects "
                             "from watch";

const char cs_budget_ending[] =
    ", (select count(pg_terminate_backend(pid)) from doomed) ending where ending.count >= 0";

/* Connections that turn over quickly will be given up in a moment. A newcomer borrows only against those that
 * will not: transactions that were under way as it joined and, until the others have heard of it, idle
 * sessions. Behind a pooler it cannot tell which are members'. All loans together stay within half of the
 * total. */
const char cs_budget_borrow[] =
    "with own as materialized (select claim, backends from cistern.members_v1 where budget = $1 and id = $2 "
    "for update),\n"
    "obstacles as materialized (\n"
    "  select count(*) as obstacles from pg_stat_activity\n"
    "  where (pid in (select abs(unnest(backends)) from cistern.members_v1 where budget = $1 and id <> $2)\n"
    "      or (select backends = '{}' from own) and datname = current_database() and usename = "
    "session_user)\n"
    "    and (xact_start < least(now() - interval '250 ms', now() - $4::interval + interval '1 s')\n"
    "      or state = 'idle' and state_change < now() - interval '10 ms' and $4::interval < $5::interval)),\n"
    "loan as materialized (\n"
    "  select claim, obstacles,\n"
    "    greatest(least($3::int - claim, total + least(obstacles, total / 2) - claimed), 0) as more\n"
    "  from own, obstacles, cistern.budgets_v1 b where name = $1 for update of b),\n"
    "member as (\n"
    "  update cistern.members_v1 m set claim = m.claim + more from loan where budget = $1 and id = $2 and "
    "more > 0),\n"
    "budget as (update cistern.budgets_v1 set claimed = claimed + more from loan where name = $1 and more > "
    "0)\n"
    "select least($3::int, claim + more) as granted, obstacles from loan";
