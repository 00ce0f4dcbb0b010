-- A budget as version 1 stores it. Every release must work on these tables, so this file never changes.
create schema cistern;
create table cistern.budgets_v1 (
  name text primary key, total int not null, claimed int not null default 0,
  members int not null default 0, planned timestamptz not null default '-infinity',
  tier int not null default 0, level int not null default 0, last_id bigint not null default -1,
  last_order bigint not null default 0, pause_order bigint not null default 0,
  paused boolean not null default false, override_order bigint not null default 0,
  override_min int, override_max int, override_until timestamptz, override_reason text);
create table cistern.members_v1 (
  budget text, id bigint, host text, pid int, pool text, role name,
  claim int not null, demand int, min int, max int, total int, total_rank int, last_order bigint,
  renewed timestamptz, expires timestamptz not null, server timestamptz, backends int[],
  primary key (budget, id)) with (fillfactor = 50);
create function cistern.renew_v1(
  _budget text, _id bigint, _host text, _pid int, _pool text, _target int, _held int, _demand int,
  _min int, _max int, _total int, _total_rank int, _last_order bigint, _backends int[],
  _lasts interval, _plan_after interval,
  out granted int, out plans boolean, out direct boolean, out budget cistern.budgets_v1)
language plpgsql set search_path = pg_catalog as $$
#variable_conflict use_column
declare
  had int; b cistern.budgets_v1;
begin
  select m.claim into had from cistern.members_v1 m where m.budget = _budget and m.id = _id for update;
  had := coalesce(had, 0);
  select * into b from cistern.budgets_v1 where name = _budget;
  if not found then
    insert into cistern.budgets_v1 (name, total) values (_budget, _total) on conflict do nothing;
    select * into strict b from cistern.budgets_v1 where name = _budget;
  end if;
  granted := least(_target, had + greatest(b.total - b.claimed, 0));
  if greatest(granted, _held) <> had then
    select * into strict b from cistern.budgets_v1 where name = _budget for update;
    granted := least(_target, had + greatest(b.total - b.claimed, 0));
    update cistern.budgets_v1 set claimed = claimed + greatest(granted, _held) - had where name = _budget;
  end if;
  if granted <= had then perform set_config('synchronous_commit', 'off', true); end if;
  direct := pg_backend_pid() = any (_backends);
  insert into cistern.members_v1 values (
    _budget, _id, _host, _pid, _pool, session_user, greatest(granted, _held), _demand, _min, _max,
    _total, _total_rank, _last_order, now(), now() + _lasts,
    case when direct then pg_postmaster_start_time() end, _backends)
  on conflict (budget, id) do update set
    (role, claim, demand, min, max, total, total_rank, last_order, renewed, expires, server, backends) =
    (excluded.role, excluded.claim, _demand, _min, _max, _total, _total_rank, _last_order, now(),
     excluded.expires, excluded.server, _backends);
  plans := false;
  if b.planned not between now() - _plan_after and now() + '1 s' then
    update cistern.budgets_v1 set planned = now() where name = _budget and planned = b.planned;
    plans := found;
  end if;
  renew_v1.budget := b;
end $$;
create function cistern.survey_v1(_budget text) returns setof cistern.members_v1
language plpgsql set search_path = pg_catalog as $$
declare
  m cistern.members_v1; a record; living int[];
begin
  perform set_config('synchronous_commit', 'off', true);
  perform from cistern.budgets_v1 where name = _budget for update;
  for m in select * from cistern.members_v1 where budget = _budget and expires <= now()
           for update skip locked loop
    living := '{}';
    for a in select * from pg_stat_activity
             where m.server = pg_postmaster_start_time() and pid = any (m.backends) and usename = m.role
               and pid <> pg_backend_pid() and coalesce(backend_start <= m.renewed, true) loop
      living := living || a.pid;
      if a.state <> 'active' and a.state_change < now() - interval '5 s'
         or a.wait_event_type = 'Client' and m.expires < now() - interval '1 min' then
        begin
          perform pg_terminate_backend(a.pid);
        exception when insufficient_privilege then null;
        end;
      end if;
    end loop;
    if living = '{}' then
      delete from cistern.members_v1 where budget = _budget and id = m.id;
    elsif cardinality(living) < cardinality(m.backends) then
      update cistern.members_v1 set backends = living,
        claim = greatest(claim - cardinality(m.backends), 0) + cardinality(living)
      where budget = _budget and id = m.id;
    end if;
  end loop;
  update cistern.budgets_v1
  set claimed = (select coalesce(sum(claim), 0) from cistern.members_v1 where budget = _budget)
  where name = _budget;
  return query select * from cistern.members_v1 where budget = _budget and expires > now() order by id;
end $$;

insert into cistern.budgets_v1 values
  ('ordered', 20, 0, 0, now() - interval '1 day', 5, 21, -1, 7, 6, true, 7, 1, 4, now() + interval '1 h', 'incident 42'),
  ('shared', 6, 4, 1, now(), 5, 7, -1, 0, 0, false, 0, null, null, null, null);
insert into cistern.members_v1 values
  ('shared', 1, 'elsewhere', 1, 'old', session_user, 4, 4, 2, 4, 6, 0, 0, now(), now() + interval '1 h', null, '{}');
