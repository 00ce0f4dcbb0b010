local cistern = require "cistern"
local pgbouncer = require "spec.support.pgbouncer"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"

local database = postgres.shared()
local fails, value = pools.fails, pools.value

-- A script is never cached, so looking changes nothing.
local function cached(pool)
  local list = {}
  for i, row in ipairs(assert(pool:script "select statement from pg_prepared_statements order by 1")) do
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

  it("stays bounded inside a long transaction", function()
    local pool = open { max = 1, statement_cache = 4 }
    assert(pool:transaction(function(conn)
      for n = 1, 50 do
        thrice(conn, "select " .. n)
      end
      assert.is_true(#cached(conn) <= 8)
    end))
    assert(pool:query "select 0")
    assert.equal(4, #cached(pool))
  end)

  it("recovers from a changed table unseen, and in a transaction fails once for the whole pool", function()
    local pool = open { min = 2, max = 2 }
    local function on_both(work)
      local first, second = assert(pool:acquire()), assert(pool:acquire())
      work(first, second)
      first:release()
      second:release()
    end
    local function warm(first, second)
      thrice(first, "select * from changing")
      thrice(second, "select * from changing")
    end
    database:sql "create table changing as select 1 a"
    on_both(warm)
    database:sql "alter table changing add b int default 2"
    assert.same({ { a = 1, b = 2 } }, (pool:query "select * from changing"))
    on_both(warm)
    database:sql "alter table changing drop a"
    local function read(conn)
      return conn:query "select * from changing"
    end
    on_both(function(first, second)
      fails("0A000", "", first:transaction(read))
      assert.same({ { { b = 2 } }, { { b = 2 } } }, { first:transaction(read), (second:transaction(read)) })
    end)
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
    fails("22003", "out of range", change(5000000000))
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

  it("works behind PgBouncer when off, and when on recovers or names the option", function()
    local bouncer = pgbouncer.start(database)
    for _, size in ipairs { 0, 128 } do
      local pool = open { url = bouncer.url, max = 8, statement_cache = size, acquire_timeout = 60 }
      pools.many(16, function(i)
        for _ = 1, 10 do
          assert.equal(i, value(pool, "select $1::int", i))
          local rows, message = pool:transaction(function(conn)
            return conn:query("select $1::int + 0", i)
          end)
          assert.is_truthy(rows or size > 0 and message:find "statement_cache = 0", message)
        end
      end)
      assert(pool:close())
    end
    bouncer:stop()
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
