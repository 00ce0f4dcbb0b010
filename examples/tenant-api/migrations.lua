-- The schema's history: a migration's version is its place in the list. The API works with each of them.
-- `sql` runs in one transaction. `run` has none, so it must be safe to run again after an interruption.

-- It does not ask for `bytes is null`: a new column has no statistics, so each batch would scan the table.
local BACKFILL = [[
  with batch as (
    select tenant_id, id from documents where (tenant_id, id) > ($1, $2) order by tenant_id, id limit 500
  ), filled as (
    update documents set bytes = octet_length(body::text) where (tenant_id, id) in (table batch)
  )
  select * from batch order by tenant_id desc, id desc limit 1]]

return {
  {
    name = "create tenants and documents",
    sql = [[
      create table tenants (
        id integer generated always as identity primary key,
        name text not null unique,
        last_id bigint not null default 0
      );
      -- A token is random and long, so a fast hash is enough.
      create table tokens (hash bytea primary key, tenant_id integer not null references tenants);
      -- json keeps the order of keys and the spelling of numbers. The cast refuses what no filter could read.
      create table documents (
        tenant_id integer references tenants,
        id bigint,
        version integer not null default 1,
        body json not null,
        primary key (tenant_id, id),
        constraint body_fits check (octet_length(body::text) <= 65536),
        constraint body_is_object check (jsonb_typeof(body::jsonb) = 'object')
      );

      -- With no tenant, the setting is NULL or '', and no row matches.
      alter table tenants enable row level security;
      alter table documents enable row level security;
      create policy own on tenants using (id = nullif(current_setting('app.tenant', true), '')::integer);
      create policy own on documents using (tenant_id = nullif(current_setting('app.tenant', true), '')::integer);
      grant select on tokens to tenant_api;
      grant select, update (last_id) on tenants to tenant_api;
      grant select, insert, update, delete on documents to tenant_api;

      create function add_tenant(name text) returns text language sql as $$
        with tenant as (insert into tenants (name) values ($1) returning id),
          secret as (select replace(gen_random_uuid()::text, '-', '') as token),
          saved as (insert into tokens select sha256(convert_to(token, 'UTF8')), id from secret, tenant)
        select token from secret
      $$;
      revoke execute on function add_tenant from public]],
  },
  {
    name = "add each document's size",
    sql = [[
      alter table documents add column bytes integer;
      create function measure() returns trigger language plpgsql as $$
        begin new.bytes = octet_length(new.body::text); return new; end
      $$;
      create trigger measure before insert or update of body on documents for each row execute function measure()]],
  },
  {
    name = "fill in the older sizes",
    run = function(conn)
      local last = { tenant_id = 0, id = 0 }
      while last do
        last = assert(conn:query(BACKFILL, last.tenant_id, last.id))[1]
      end
    end,
  },
  {
    name = "widen version to bigint",
    sql = "alter table documents alter column version type bigint",
  },
  {
    name = "index the sizes",
    run = function(conn)
      -- An interrupted build leaves an invalid index behind.
      assert(conn:query "drop index concurrently if exists documents_by_size")
      assert(conn:query "create index concurrently documents_by_size on documents (tenant_id, bytes)")
    end,
  },
}
