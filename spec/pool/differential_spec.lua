-- The same seeded borrowers, on a default pool and on a new, uncached connection for each. Nothing may differ.
local cistern = require "cistern"
local pgbouncer = require "spec.support.pgbouncer"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"
local proxies = require "spec.support.proxy"

local SEED = tonumber(os.getenv "SEED") or 1111
local ROUNDS = tonumber(os.getenv "ROUNDS") or 100
local random, unpack = math.random, table.unpack or rawget(_G, "unpack")
local server = postgres.shared()

local SCHEMA = [[
  create schema tenant; grant usage on schema tenant to public;
  alter default privileges grant all on tables to public; alter default privileges grant all on sequences to public;
  create type stage as enum ('draft', 'live');
  create table items (id serial, n int, v int, stage stage);
  create table bills as select unnest('{a,b}'::text[]) as tenant; alter table bills enable row level security;
  create policy own on bills using (tenant = current_setting('app.tenant', true));
  create function hidden(sql text) returns void language plpgsql as $$ begin execute sql; end $$;
  create view sly as select set_config('app.tenant', 'b', false);
  create function fire() returns trigger language plpgsql as $$ begin set timezone = 'Asia/Tokyo'; return new; end $$;
  create table watched (n int); create trigger t after insert on watched for each row execute function fire()]]

local TYPES = { "int", "int8", "real", "float8", "numeric", "text", "date", "timestamp", "timestamptz" }
local VALUES =
  { 1, 7, 0.1, "007", 5000000000, "2025-06-01", "2025-06-01 12:00:00+08", "03/04/2026", cistern.null }
local STATES = {
  "set app.tenant = a",
  "set role pg_monitor",
  "set timezone = 'Asia/Shanghai'",
  "set datestyle = 'iso, dmy'",
  "set search_path = tenant, public",
  "create temp table items (id int, n int, v text, stage text)",
  "select pg_advisory_lock(pg_backend_pid())",
  "declare held cursor with hold for select 1",
  "listen news",
}
local SETTINGS = {
  { role = "pg_monitor", ["app.tenant"] = "a" },
  { role = "pg_monitor", ["app.tenant"] = "b" },
  { search_path = "tenant, public" },
  { timezone = "America/Lima", datestyle = "iso, dmy" },
}

local function pick(list)
  return list[random(#list)]
end

local function any_value()
  return pick(VALUES)
end

local function small()
  return random(3)
end

local function stage()
  return pick { "draft", "live" }
end

local function state()
  return pick(STATES)
end

-- The SQL, and a source for each parameter.
local STATEMENTS = {
  { "insert into items (n, v) values ($1, $2) returning *", small, any_value },
  { "insert into items (n, stage) values ($1, $2)", small, stage },
  { "update items set v = $2 where n = $1", small, any_value },
  { "delete from items where n = $1 and id % 4 = 0", small },
  { "select * from items where n = $1 order by id", small },
  { "select count(*) from items where v = $1", any_value },
  { "select count(*) from items where stage = $1", stage },
  { "select 'now'::timestamptz = now() as fresh" },
  { "select extract(epoch from '03/04/2026'::timestamptz) as at" },
  { "select 'items'::regclass::oid = to_regclass('public.items') as shared" },
  { "select * from bills order by 1" },
  { "select lastval()" },
  { "select hidden($1)", state },
  { "select * from sly" },
  { "insert into watched values ($1)", small },
  {
    [[select current_user, current_setting('timezone') as zone, concat(current_setting('app.tenant', true)) as tenant,
    (select count(*) from pg_locks where locktype = 'advisory' and pid = pg_backend_pid()) as locks,
    (select count(*) from pg_cursors where name = 'held') as cursors,
    (select count(*) from pg_listening_channels()) as channels]],
  },
}

-- Reads, of which most are plain. Some fail for some parameters, and some leave state or read the time.
local READS = {
  { "select 6 / (n - $1) as share from items order by id", small },
  { "select $1::text::int as number", any_value },
  { "select count(*), $1::int as asked from items where n <= $1", small },
  STATEMENTS[5],
  STATEMENTS[6],
  STATEMENTS[7],
  STATEMENTS[8],
  STATEMENTS[9],
  STATEMENTS[11],
  STATEMENTS[13],
  STATEMENTS[14],
  STATEMENTS[16],
}
local GATED = { "select count(*) from watched where n = $1", small }

local function migration()
  return pick {
    "alter table public.items alter v type " .. pick(TYPES) .. " using null",
    "alter table public.items alter v type " .. pick(TYPES) .. " using null",
    "alter table public.items add if not exists extra" .. random(3) .. " int default 0",
    "alter table public.items drop if exists extra" .. random(3),
    "create table if not exists tenant.items (id serial, n int, v timestamp, stage text)",
    "drop table if exists tenant.items",
    [[create type next as enum ('draft', 'live'); alter table public.items alter stage type next using stage::text::next;
      drop type stage; alter type next rename to stage]],
  }
end

local function call_of(statement)
  local call = { statement[1] }
  for i = 2, #statement do
    call[i] = statement[i]()
  end
  return call
end

local function outcome(rows, _, code)
  return rows and { rows = { unpack(rows) }, tag = rows.tag, columns = rows.columns } or { code = code }
end

local function run_calls(conn, calls, outcomes)
  for i, call in ipairs(calls) do
    outcomes[i] = outcome(conn:query(unpack(call)))
  end
end

local function run_atomic(source, calls, outcomes)
  local results, _, code, details = source:atomic(calls)
  for i in ipairs(calls) do
    outcomes[i] = outcome(results and results[i], nil, code)
  end
  outcomes.step = details and details.step
end

local function borrow(pool, borrower)
  local source, outcomes =
    borrower.settings and assert(pool:with { settings = borrower.settings }) or pool, {}
  if borrower.way == "transaction" then
    outcomes.code = select(
      3,
      source:transaction(function(conn)
        run_calls(conn, borrower.calls, outcomes)
      end)
    )
  elseif borrower.way == "atomic" then
    run_atomic(source, borrower.calls, outcomes)
  elseif borrower.way == "lease" then
    local conn = assert(source:acquire())
    run_calls(conn, borrower.calls, outcomes)
    conn:release()
  else
    run_calls(source, borrower.calls, outcomes)
  end
  return outcomes
end

-- A few statements are common for a while, as in an application, so that they are cached when a change comes.
local function new_borrower(common, ways)
  local borrower = { way = pick(ways), settings = random(4) == 1 and pick(SETTINGS) or nil, calls = {} }
  for i = 1, random(4) do
    borrower.calls[i] = call_of(pick(random(3) == 1 and STATEMENTS or common))
    borrower.calls[i].expect = borrower.way == "atomic" and random(3) == 1 and 1 or nil
  end
  return borrower
end

local function tables_of(database)
  local has_tenant = database:value "select to_regclass('tenant.items')"
  return {
    database:sql "select * from public.items order by id",
    has_tenant and database:sql "select * from tenant.items order by id",
    database:sql "select n, count(*) from watched group by 1 order by 1",
  }
end

describe("a default pool and a new connection for each borrower, from seed " .. SEED, function()
  local open = pools.opener(server)

  local function open_fresh(database)
    return open {
      url = database.url,
      min = 0,
      max_uses = 1,
      statement_cache = 0,
      reset = "never",
      acquire_timeout = 60,
    }
  end

  local function compare(name, ways, address_of)
    math.randomseed(SEED)
    local tried = server:create_database(name .. "_" .. server.database)
    local trusted = server:create_database(name .. "_fresh_" .. server.database)
    tried:sql(SCHEMA)
    trusted:sql(SCHEMA)
    local pool = open { url = address_of(tried).url, acquire_timeout = 60 }
    local fresh = open_fresh(trusted)
    local common, succeeded, failed = {}, 0, 0
    for round = 1, ROUNDS do
      common[round % 3 + 1] = pick(STATEMENTS)
      common[1], common[2], common[3] =
        common[1] or STATEMENTS[1], common[2] or STATEMENTS[1], common[3] or STATEMENTS[5]
      for _ = 1, 4 do
        local borrower = new_borrower(common, ways)
        local expected = borrow(fresh, borrower)
        assert.same({ round, borrower, expected }, { round, borrower, borrow(pool, borrower) })
        succeeded, failed = succeeded + (expected[1].rows and 1 or 0), failed + (expected[1].rows and 0 or 1)
      end
      local sql = random(3) == 1 and migration()
      if sql then
        assert.same(tables_of(trusted), tables_of(tried))
        trusted:sql(sql)
        assert(random(2) == 1 and tried:sql(sql) or pool:script(sql))
      end
    end
    assert.same(tables_of(trusted), tables_of(tried))
    assert.is_true(succeeded > 2 * ROUNDS and failed > 0)
    return pool
  end

  it("give the same answers and tables", function()
    local pool = compare("direct", { "query", "query", "lease", "transaction", "atomic" }, function(database)
      return database
    end)
    assert.is_true(pool:stats().cache_hits > ROUNDS / 10)
  end)

  it("do so when reads travel together, under errors, timeouts and cuts", function()
    math.randomseed(SEED)
    local database = server:create_database("grouped_" .. server.database)
    database:sql(
      SCHEMA .. "; insert into items (n, stage) select n % 2 + 1, 'live' from generate_series(1, 9) as n"
    )
    local proxy, keeper = proxies.start(database), database:connect()
    local pool = open { url = proxy.url, max = 3, acquire_timeout = 60 }
    local fresh = open_fresh(database)
    local timed_out, cut = 0, 0
    for round = 1, ROUNDS / 5 do
      local trouble, common, borrowers, expected = round % 10, { READS[random(4)], pick(READS) }, {}, {}
      for i = 1, 6 do
        local call = call_of(i == 1 and GATED or i == 2 and pick(READS) or pick(common))
        borrowers[i] = { calls = { call }, settings = i > 4 and random(2) == 1 and pick(SETTINGS) or nil }
        expected[i] = borrow(fresh, borrowers[i])
      end
      for burst = 1, 4 do
        local is_locked, is_cut = trouble == 5 and burst == 4, trouble % 3 == 0 and burst == 4
        if is_locked then
          keeper:sql "begin; lock table watched"
          expected[1] = { { code = "query_timeout" } }
        end
        pools.many(25, function(number)
          if number == 25 then
            return is_cut and proxy:cut()
          end
          local i = number % 6 + 1
          local found =
            borrow(pool:with { query_timeout = is_locked and i == 1 and 0.25 or 60 }, borrowers[i])
          if is_cut and found[1].code == "connection_lost" then
            cut = cut + 1
          else
            assert.same({ round, borrowers[i], expected[i] }, { round, borrowers[i], found })
          end
          timed_out = timed_out + (found[1].code == "query_timeout" and 1 or 0)
        end)
        if is_locked then
          keeper:sql "rollback"
        end
      end
      database:sql(random(3) == 1 and migration() or "select")
    end
    local stats = pool:stats()
    assert.is_true(
      stats.shared > ROUNDS and stats.errors > timed_out + cut and timed_out > 0 and stats.closed > 0
    )
    assert(pool:close())
    keeper:close()
    proxy:stop()
  end)

  it("do so behind PgBouncer in transaction mode", function()
    local bouncer
    local pool = compare("pooled", { "query", "transaction", "atomic" }, function(database)
      bouncer = pgbouncer.start(database)
      return bouncer
    end)
    assert(pool:close())
    bouncer:stop()
  end)
end)
