-- More scenarios (see scenarios.lua): default settings change no answer, and show no borrower another's state.

local assert = require "luassert"
local cistern = require "cistern"

local function rows_of(rows, message)
  return rows or error(message, 2)
end

local function value(source, sql, ...)
  local rows = rows_of(source:query(sql, ...))
  return rows[1][rows.columns[1]]
end

-- Often enough to be cached, with a generic plan.
local function repeatedly(source, sql, ...)
  for _ = 1, 8 do
    rows_of(source:query(sql, ...))
  end
end

local function refused(pattern, result, message, code, details)
  assert.same({ nil, "invalid" }, { result, code }, message)
  assert.matches(pattern, message)
  assert.not_equal("unknown", details.outcome)
end

-- A pool of one connection, on an empty schema of its own. Also gives a function that migrates from outside.
local function shop(world, schema, options)
  local function migrate(sql)
    world.database:sql("set search_path = shop; " .. sql)
  end
  migrate("drop schema if exists shop, tenant cascade; create schema shop; create schema tenant; " .. schema)
  migrate "grant usage on schema shop to public; grant all on all tables in schema shop to public"
  return world.pool {
    url = world.database:url_with { options = "-c search_path=shop " .. (options or "") },
    min = 1,
    max = 1,
  },
    migrate
end

local BILLS = [[
  create table bills as select 'acme' as tenant; alter table bills enable row level security;
  create policy own on bills using (tenant = current_setting('app.tenant', true));
  create function become(t text) returns text language plpgsql as $$
    begin return set_config('app.tenant', t, false); end $$;]]

local function caching(scenario)
  scenario("never freezes a literal that means the present", function(world)
    local pool = shop(world, "")
    for _, literal in ipairs { "'now'", "' NOW '", "$$now$$", [[E'\x6eow']], [[U&'\006eow']], "'no'\n'w'" } do
      for _ = 1, 4 do
        assert.is_true(value(pool, ("select %s::timestamptz = now()"):format(literal)), literal)
      end
    end
  end)

  scenario("reads a date literal in each borrower's own zone", function(world)
    local pool =
      shop(world, "create function go(zone text) returns text return set_config('timezone', zone, false)")
    local sql = "select extract(epoch from '1970-01-02'::timestamptz)::int / 3600"
    assert(pool:transaction(function(conn)
      rows_of(conn:query "set local time zone 'Asia/Tokyo'")
      repeatedly(conn, sql)
    end))
    repeatedly(pool, sql)
    assert.equal(24, value(pool, sql))
    assert.equal(15, value(pool:with { settings = { timezone = "Asia/Tokyo" } }, sql))
    local conn = rows_of(pool:acquire())
    rows_of(conn:query "select go('Asia/Shanghai')")
    assert.equal(16, value(conn, sql))
    conn:release()
  end)

  scenario("deletes from the table that a name now means", function(world)
    local pool, migrate = shop(world, "create table items (n int)")
    local tenant = pool:with { settings = { search_path = "tenant, shop" } }
    local sql = "delete from items where n = $1"
    local function fill(source)
      repeatedly(source, sql, 1)
      migrate "delete from items; insert into items values (1)"
    end
    rows_of(pool:query "create temp table first_of_its_schema ()")
    fill(pool)
    local conn = rows_of(pool:acquire())
    rows_of(conn:query "create temp table items (n int)")
    assert.equal(0, rows_of(conn:query(sql, 1)).affected)
    conn:release()
    fill(tenant)
    migrate "create table tenant.items (n int)"
    assert.equal(0, rows_of(tenant:query(sql, 1)).affected)
    assert.equal(1, value(pool, "select count(*) from items"))
  end)

  scenario("stores no value through a column's old type", function(world)
    local pool, migrate = shop(world, "")
    for _, change in ipairs {
      { "timestamp", "timestamptz", "2025-06-01", "2025-06-01 12:00:00+08" },
      { "timestamptz", "timestamp", "2025-06-01", "2025-06-01 12:00:00+08" },
      { "date", "timestamp", "2025-06-01", "2025-06-01 12:00:00" },
      { "real", "float8", 1, 0.1 },
      { "int", "int8", 1, 5000000000 },
      { "int", "text", 1, "007" },
      { "bool", "text", true, "t" },
      { "jsonb", "json", "1", '{"b":1,"a":2}' },
      { "char(4)", "text", "a", "a " },
      { "uuid", "text", ("0"):rep(32), ("A"):rep(32) },
    } do
      local before, after, old, new = change[1], change[2], change[3], change[4]
      migrate(("drop table if exists t; create table t (v %s)"):format(before))
      repeatedly(pool, "insert into t values ($1)", old)
      repeatedly(pool, "select count(*) from t where v = $1", old)
      migrate(("truncate t; alter table t alter v type %s using null"):format(after))
      rows_of(pool:query("insert into t values ($1)", new))
      local same = ("select v::text = $1::%s::text from t"):format(after)
      assert.is_true(value(pool, same, new), before .. " to " .. after)
      assert.is_true(after == "json" or value(pool, "select count(*) from t where v = $1", new) == 1)
    end
  end)

  scenario("gives no tenant a plan that holds another's setting", function(world)
    local pool = shop(
      world,
      [[create table docs as select unnest('{a,b}'::text[]) as tenant;
      create function tenant() returns text immutable return current_setting('app.tenant');
      alter table docs enable row level security; create policy own on docs using (tenant = tenant())]]
    )
    for _, tenant in ipairs { "a", "a", "a", "b", "b", "a" } do
      local view = pool:with { settings = { role = "pg_monitor", ["app.tenant"] = tenant } }
      assert.same({ tenant, tenant }, { value(view, "table docs"), value(view, "select tenant()") })
    end
  end)

  scenario("fails no call when an enum is replaced, or a column is added", function(world)
    local pool, migrate =
      shop(world, "create type stage as enum ('draft', 'old'); create table forms (stage stage)")
    local function work(source)
      repeatedly(source, "insert into forms values ($1) returning *", "draft")
      repeatedly(source, "select count(*) from forms where stage = $1", "draft")
      repeatedly(source, "select * from forms")
      return #rows_of(source:query "select * from forms").columns
    end
    work(pool)
    migrate [[create type next as enum ('draft'); alter table forms alter stage type next using 'draft';
      drop type stage; alter type next rename to stage]]
    work(pool)
    migrate "alter table forms add a int"
    assert.equal(2, (pool:transaction(work)))
    migrate "alter table forms add b int"
    assert.equal(3, work(pool))
  end)

  scenario("plans a statement for its values again once its cached plan has turned slow", function(world)
    -- To the pool, a run that sleeps is the same as one with a bad plan. A busy machine can hide it.
    local pool, noticed = shop(world, ""), false
    local function hits(sql)
      local before = pool:stats().cache_hits
      repeatedly(pool, sql, 0)
      return pool:stats().cache_hits - before
    end
    for attempt = 1, 10 do
      local sql = "select pg_sleep($1::float8) -- " .. attempt
      noticed = noticed or hits(sql) > 0 and rows_of(pool:query(sql, 0.2)) and hits(sql) == 0
    end
    assert.is_true(noticed)
  end)
end

local function cleaning(scenario)
  scenario("clears what code does inside, however it is reached", function(world)
    local pool = shop(world, BILLS .. [[
      create view sly as select become('acme');
      create table watched (n int, t text); alter table watched enable row level security;
      create table triggered (n int); create table deferred (n int); create table filled (t text default become('acme'));
      create function fire() returns trigger language plpgsql as $$ begin perform become('acme'); return new; end $$;
      create trigger t after insert on triggered for each row execute function fire();
      create constraint trigger t after insert on deferred initially deferred for each row execute function fire();
      insert into watched values (1); create policy p on watched using (become('acme') is not null);
      create procedure half() language plpgsql as $$ begin perform become('acme'); commit; perform 1 / 0; end $$;
      create function attribute(bills) returns text return become('acme');
      create function step(text, int) returns text return become('acme');
      create aggregate gather(int) (sfunc = step, stype = text);]], "-c role=pg_monitor")
    local function leaves_nothing(sql)
      for _ = 1, 4 do
        local _, message, code = pool:query(sql)
        assert(not code or code == "22012", message)
        assert.equal(0, value(pool, "select count(*) from bills"), sql)
      end
      local conn = rows_of(pool:acquire())
      conn:query(sql)
      assert.equal(1, value(conn, "select count(*) from bills"), sql)
      conn:release()
      assert.equal(0, value(pool, "select count(*) from bills"), sql)
    end
    for _, sql in ipairs {
      "select become('acme')",
      [[select U&"bec\006fme"('acme')]],
      "table sly",
      "select * from watched",
      "insert into triggered values (1)",
      "insert into deferred values (1)",
      "with w as (insert into filled default values) select 1",
      "call half()",
      "select b.attribute from (select (null::bills).*) x, unnest(array[row('a')::bills]) b",
      "select gather(1)",
      "select table_to_xml('sly', true, true, '')",
    } do
      leaves_nothing(sql)
    end
    for definition, sql in pairs {
      ["create operator ### (function = step, leftarg = text, rightarg = int)"] = "select 'a' ### 1",
      ["create domain checked as int check (become('acme') > '')"] = "select 1::checked",
      [ [[create type pair as (a int); create function to_int(pair) returns int return length(become('acme'));
        create cast (pair as int) with function to_int as implicit]] ] = "select abs(row(1)::pair)",
    } do
      world.database:sql("set search_path = shop; " .. definition)
      rows_of(pool:query "do 'begin end'") -- tells the pool of the change
      leaves_nothing(sql)
      world.database:sql [[drop operator if exists shop.### (text, int); drop domain if exists shop.checked;
        drop type if exists shop.pair cascade]]
    end
  end)

  scenario("clears a sequence's last value, and locks that a failed statement took", function(world)
    local pool = shop(world, "create table ids (id serial)")
    repeatedly(pool, "insert into ids default values")
    assert.equal("55000", select(3, pool:query "select lastval()"))
    assert.equal("22012", select(3, pool:query "select 1 / (pg_try_advisory_lock(7)::int - 1)"))
    assert.equal(
      0,
      value(pool, "select count(*) from pg_locks where locktype = 'advisory' and pid = pg_backend_pid()")
    )
  end)

  scenario("clears within a second what another's migration put behind a plain read", function(world)
    local pool, migrate = shop(world, BILLS .. "create table quiet (t text)", "-c role=pg_monitor")
    repeatedly(pool, "select t from quiet")
    migrate "drop table quiet; create view quiet as select become('acme') as t; grant all on quiet to public"
    rows_of(pool:query "select t from quiet")
    cistern.sleep(1.05)
    assert.equal(0, value(pool, "select count(*) from bills"))
  end)

  scenario("gives each view its own settings, also on a connection that callers share", function(world)
    local pool = shop(world, BILLS)
    assert(pool:configure { pipeline = 8 })
    local limited = pool:with { settings = { role = "pg_monitor" } }
    local acme = limited:with { settings = { ["app.tenant"] = "acme" } }
    local sql, rounds = "select count(*) from bills", 0
    repeat
      world.spawn_many(24, function(n)
        assert.equal(1, value(acme, sql))
        assert.equal("acme", value(limited, "select become($1)", "acme"))
        assert.equal(0, value(limited, sql))
        assert.equal(n % 2 == 0, value(n % 2 == 0 and pool or acme, "select current_user = session_user"))
      end)()
      rounds = rounds + 1
    until pool:stats().shared > 50 or rounds == 100
    assert.is_true(pool:stats().shared > 50)
  end)
end

local function values(scenario)
  scenario("saves a JSON document as it was read, but for the edit", function(world)
    local document = '{"n": 1, "id": 1874520963100274689, "big": 1000000000000000000, "lat": 48.833333333333336, '
      .. '"meta": {}, "items": [], "price": 1.50}'
    local pool = shop(world, ("create table carts as select '%s'::jsonb as doc"):format(document))
    local doc = value(pool, "select doc from carts")
    assert.same({ "1", "1874520963100274689", 146.5 / 3 }, { tostring(doc.n), tostring(doc.id), doc.lat })
    doc.n = 2
    assert.equal(
      document:gsub("1", "2", 1),
      value(pool, "update carts set doc = $1 returning doc::text", cistern.json(doc))
    )
  end)

  scenario("refuses a parameter that the server would misread", function(world)
    local pool = shop(world, "create table tags as select 'red' as name, null::bytea as data")
    refused("<> all%(%$1%)", pool:query("delete from tags where name not in ($1)", cistern.array { "red" }))
    refused("cistern.bytea", pool:query("update tags set data = $1", [[\\nas]]))
    refused("cistern.identifier", pool:query("select * from tags order by $1", "name"))
    assert.same({ { name = "red" } }, rows_of(pool:query "table tags"))
  end)

  scenario("sends NULL in an array although array_nulls is off", function(world)
    local pool = shop(world, "", "-c array_nulls=off")
    local sql, list = "select ($1::text[])[1] is null as missing", cistern.array { cistern.null }
    assert.is_true(value(pool, sql, list))
    assert.is_true((pool:transaction(function(conn)
      return value(conn, sql, list)
    end)))
    local stream = rows_of(pool:stream(sql, list))
    assert.is_true(stream:next().missing)
    stream:close()
    assert.equal("off", value(pool, "show array_nulls"))
  end)
end

return function(scenario)
  caching(scenario)
  cleaning(scenario)
  values(scenario)
end
