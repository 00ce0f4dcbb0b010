local cistern = require "cistern"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"

local database = postgres.shared()
local fails, value = pools.fails, pools.value

-- A script is never cached, so looking changes nothing. cistern's own statements are left out.
local function cached(pool)
  local list = {}
  local sql =
    "select statement from pg_prepared_statements where statement ~ '^select(?!.*pg_catalog)' order by 1"
  for i, row in ipairs(assert(pool:script(sql))) do
    list[i] = row.statement
  end
  return list
end

local function thrice(source, sql)
  for _ = 1, 3 do
    assert(source:query(sql))
  end
end

describe("the statement cache", function()
  local open = pools.opener(database)

  it("keeps repeated statements, counts them, and is not churned by one-off SQL", function()
    local pool = open { max = 1, statement_cache = 2 }
    thrice(pool, "select 1")
    for i = 1, 300 do
      assert(pool:query("select -" .. i))
    end
    assert.same({ "select 1" }, cached(pool))
    pools.reach(pool, { cache_hits = 1, cache_misses = 302, cache_evictions = 0 })
  end)

  it("lets the least recently used go, by count, by bytes and by age", function()
    local pool = open { max = 1, statement_cache = 2 }
    for _, n in ipairs { 1, 2, 1, 3 } do
      thrice(pool, "select " .. n)
    end
    assert.same({ "select 1", "select 3" }, cached(pool))
    assert(pool:configure { statement_cache = 100, statement_cache_size = 100 })
    local long = "select 4" .. (" "):rep(80)
    thrice(pool, long)
    thrice(pool, long .. (" "):rep(80))
    assert.same({ "select 3", long }, cached(pool))
    assert(pool:configure { statement_idle = 0.05 })
    cistern.sleep(0.1)
    assert(pool:query "select 5")
    assert.same({}, cached(pool))
  end)

  it("is passed by inside a transaction, and by a view with cache = false", function()
    local pool = open { max = 1 }
    assert(pool:transaction(function(conn)
      thrice(conn, "select 1")
    end))
    local view = pool:with { cache = false }
    thrice(view:with { client = "inherits" }, "select 2")
    assert(view:prepare "select 3"())
    assert.same({}, cached(pool))
    thrice(view:with { cache = true }, "select 2")
    assert.same({ "select 2" }, cached(pool))
    fails("invalid", "cache must be true or false", pool:with { cache = 0 })
  end)

  local function hits(pool, sql, ...)
    local before = pool:stats().cache_hits
    for _ = 1, 8 do
      assert(pool:query(sql, ...))
    end
    return pool:stats().cache_hits - before
  end

  it("serves reads, writes and calls of functions, through every cleaning", function()
    database:sql [[create table counted (n int, at timestamptz);
      create function noisy(t text) returns text language sql as $$ select set_config('app.x', t, false) $$]]
    local pool = open { max = 1 }
    assert.is_true(hits(pool, "select * from counted where n = $1", 1) > 0)
    assert.is_true(hits(pool, "insert into counted (n) values ($1)", 1) > 0)
    assert.is_true(hits(pool, "select noisy($1)", "a") > 0)
    assert.is_true(hits(pool, "insert into counted (at) values ($1::timestamptz)", "2025-06-01 12:00+08") > 0)
    assert.equal(0, hits(pool, "insert into counted (at) values ($1)", "2025-06-01 12:00+08"))
    local before = pool:stats().cache_hits
    for tenant = 1, 8 do
      assert(pool:with({ settings = { ["app.tenant"] = tenant } }):query "select n from counted")
    end
    assert.is_true(pool:stats().cache_hits > before)
  end)

  it("keeps apart the tenants whose tables differ", function()
    database:sql [[create schema east; create table east.visits (at text);
      create schema west; create table west.visits (at int)]]
    local pool = open { max = 1 }
    for _ = 1, 4 do
      for schema, stored in pairs { east = "7", west = 7 } do
        local view = pool:with { settings = { search_path = schema } }
        assert.equal(stored, value(view, "insert into visits values ($1) returning at", 7))
      end
    end
  end)

  it(
    "finds a function's new overload: at once if this pool made it, and otherwise within a second",
    function()
      database:sql "create function kind(numeric) returns text language sql as $$ select 'numeric' $$"
      local pool = open { max = 1 }
      local function overload(type)
        assert.is_true(hits(pool, "select kind(1::int2)") > 0)
        return ("create function kind(%s) returns text language sql as $$ select '%s' $$"):format(type, type)
      end
      database:sql "create function kind(int8) returns text language sql as $$ select 'int8' $$; drop function kind(numeric)"
      assert(pool:query(overload "float8"))
      assert.equal("float8", value(pool, "select kind(1::int2)"))
      database:sql(overload "int2")
      cistern.sleep(1)
      assert.equal("int2", value(pool, "select kind(1::int2)"))
    end
  )

  it("stays right for a user who may not read the catalog", function()
    local hidden = database:create_database("hidden_" .. database.database)
    hidden:sql [[create table t as select 1 n; grant all on t to public; revoke select on pg_operator from public]]
    local pool = open { url = hidden.url, max = 1, init_sql = "set role pg_signal_backend" }
    for _ = 1, 4 do
      assert.equal(1, value(pool, "select n from t where n = $1", 1))
    end
  end)

  it("recovers when a column's new type no longer fits a parameter", function()
    database:sql "create table retyped (id int, n int); insert into retyped values (1, 1)"
    local pool = open { max = 1 }
    local find = pool:prepare "select true as found from retyped where id = $1"
    local change = pool:prepare "update retyped set n = $1"
    assert(find(1))
    database:sql "alter table retyped alter id type text"
    assert.same({ { found = true } }, (find(1)))

    assert(change(2))
    database:sql "alter table retyped alter n type bigint"
    assert(change(5000000000))
    assert.equal(5000000000, value(pool, "select n from retyped"))
  end)

  it("does not run again a statement whose function raised the same error", function()
    database:sql [[create sequence calls;
      create function fickle() returns int language plpgsql as $$
      begin if nextval('calls') = 4 then execute 'execute missing'; end if; return 1; end $$]]
    local pool = open { max = 1 }
    thrice(pool, "select fickle()")
    fails("26000", "missing", pool:query "select fickle()")
    assert.equal(4, value(pool, "select last_value from calls"))
  end)

  it("survives a caller's DISCARD ALL, and one that it cannot see", function()
    local conn = assert(open():acquire())
    for _, sql in ipairs { "discard all", "do $$ begin execute 'deallocate all'; end $$" } do
      thrice(conn, "select 1")
      assert(conn:query(sql))
      thrice(conn, "select 1")
    end
    conn:release()
  end)
end)

describe("a reusable statement", function()
  local open = pools.opener(database)

  it("runs on any connection, and keeps no parameter", function()
    local pool = open { max = 1 }
    local pair = assert(pool:prepare "select $1::int a, $2::int b")
    assert.same({ { a = 1, b = 2 } }, (pair(1, 2)))
    assert.same({ pair.sql }, cached(pool))
    assert.same({ { a = 3 } }, (pair:query(3, nil)))
    fails("invalid", "wrong number of parameters", pair(4))
    assert.same({ { b = 5 } }, (pool:transaction(function(conn)
      return pair:on(conn):query(nil, 5)
    end)))
  end)

  it("is prepared on each new connection before that is lent", function()
    local pool = open { min = 0 }
    assert(pool:prepare("select $1::int", { warm = true }))
    assert(pool:prepare("select from no_such_table", { warm = true }))
    assert.same({ "select $1::int" }, cached(pool))
    assert.equal(1, value(pool, "select $1::int", 1))
    assert.equal(1, pool:stats().cache_hits)
  end)
end)
