-- Fair sharing and keys, on real locks.
local cistern = require "cistern"
local pgmoon = require "cistern.pgmoon"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"

local database = postgres.shared()
database:sql "create table stock (id int primary key, n int); insert into stock select i, 0 from generate_series(1, 9) i"

local fails, reach = pools.fails, pools.reach

local function names(pool)
  local found = {}
  for _, kind in ipairs(pool:kinds()) do
    found[#found + 1] = kind.name
  end
  table.sort(found)
  return found
end

describe("a kind that is stuck on a lock", function()
  local open = pools.opener(database)

  -- Browsing goes on while 12 orders wait for a row, in a pool of 4. It has paused once before, so that a stall
  -- of the machine is not taken for its end.
  local function browse_through_a_lock(browse, order)
    local pool = open { min = 4, max = 4, acquire_timeout = 30 }
    local holder = assert(open():acquire())
    reach(pool, { idle = 4 })
    assert(holder:query "begin")
    assert(holder:query "update stock set n = 0")
    local stage, waiting = "calm", nil
    pools.many(13, function(index)
      if index > 1 then
        while stage == "calm" do
          cistern.sleep(0.002)
        end
        return assert(order(pool, index))
      end
      for n = 1, 60 do
        assert(browse(pool, n))
        cistern.sleep(n == 40 and 0.25 or n > 40 and 0.002 or 0)
        stage = n > 40 and "sale" or stage
      end
      waiting = pool:stats().waiting
      assert(holder:query "commit")
      holder:release()
    end)
    assert.is_true(waiting >= 9)
    assert.equal(12, database:number "select n from stock where id = 1")
  end

  local function read(source, n)
    return source:query(("select n from stock where id = %d"):format(n))
  end

  local function write(source)
    return source:query "update stock set n = n + 1 where id = 1"
  end

  it("leaves room for another statement", function()
    browse_through_a_lock(read, write)
  end)

  it("does so when each caller has another name", function()
    browse_through_a_lock(function(pool, n)
      return read(pool:with { client = "reader " .. n }, n)
    end, function(pool, n)
      return write(pool:with { client = "buyer " .. n })
    end)
  end)

  it("does so among transactions that all start in one function", function()
    local function transact(pool, body)
      local ok, message = pool:transaction(body)
      return ok, message
    end
    browse_through_a_lock(function(pool, n)
      return transact(pool, function(conn)
        return read(conn, n)
      end)
    end, function(pool)
      return transact(pool, write)
    end)
  end)

  it("does so through a function that is called in the tail, and given statements", function()
    local function transact(pool, statements)
      local conn = assert(pool:acquire())
      return conn:query(statements[1][1]), conn:release()
    end
    local function either(pool, n)
      return transact(pool, { { n and "select " .. n or "update stock set n = n + 1 where id = 1" } })
    end
    browse_through_a_lock(either, function(pool)
      return either(pool)
    end)
  end)

  it("does so through the adapter, for a statement and for a transaction", function()
    local function session(pool, body, ...)
      local pg = pgmoon.new { pool = pool }
      assert(pg:connect())
      return body(pg, ...), pg:keepalive()
    end
    local function browse(pool, n)
      return session(pool, read, n)
    end
    browse_through_a_lock(browse, function(pool)
      return session(pool, write)
    end)
    -- Called in the tail, it has only its argument to be known by.
    local function transact(pool, body)
      local pg = pgmoon.new { pool = pool }
      return pg:connect() and pg:query "BEGIN" and body(pg, 1) and pg:query "COMMIT", pg:keepalive()
    end
    local function either(pool, n)
      return transact(pool, n and read or write)
    end
    browse_through_a_lock(either, function(pool)
      return either(pool)
    end)
  end)
end)

describe("a kind", function()
  local open = pools.opener(database)

  local function name_of(sql, ...)
    local pool = open { min = 0, max = 1 }
    pool:query(sql, ...)
    return pool:kinds()[1].name
  end

  it("is a statement without its literals and comments", function()
    for sql, name in pairs {
      ["select  1 + -2.5e3,\n 'it''s' /* secret */ , $x$ y $x$ -- z"] = "select ? + ? , ?",
      ["select 1 in (1, 2, -3) and true or 4 is not null;"] = "select ? in (?) and ? or ? is not null",
      ["values (1, 'a', now()), (2, NULL, now()),(3, E'\\'', now())"] = "values (?, now())",
      ['select n-1 as "a 1" from stock'] = 'select n-? as "a 1" from stock',
      ["alter role nobody password 'secret'"] = "alter role nobody password ?",
      ["select 'unclosed secret"] = "select ?",
      [""] = "(unnamed)",
    } do
      assert.equal(name, name_of(sql))
    end
    assert.equal("select $1::int in (?)", name_of("select $1::int in ($2, $3)", 1, 2, 3))
  end)

  it("has a short name of its own however long the statement is", function()
    local start = "select " .. ("1 as é, "):rep(20)
    local first, second = name_of(start .. "2 as x"), name_of(start .. "2 as y")
    assert.matches("^select %? as é, .* #%x+$", first)
    assert.is_true(#first <= 63 and first ~= second)
    assert.equal(first, name_of(start .. "3 as x"))
  end)

  it("is a client's name, or the place that took a lease", function()
    local pool = open()
    assert(pool:with({ client = "reports" }):query "select 1")
    local line = debug.getinfo(1, "l").currentline + 1
    assert(pool:acquire()):release()
    assert.same({ "kinds_spec.lua:" .. line, "reports" }, names(pool))
  end)

  it("can be named by a rule, which has its own acquire_timeout", function()
    local pool = open { clients = { ["select ?::int / ?"] = { max = 0, acquire_timeout = "10ms" } } }
    fails("timeout", 'in the rule "select %?::int / %?"', pool:query "select 4::int / 2")
    assert(pool:query "select 4")
    assert.equal(1, pool:kinds()[2].timeouts)
  end)
end)

describe("callers with one key", function()
  local open = pools.opener(database)

  it("wait in the pool, in order, while other keys pass", function()
    local pool, order = open { max = 8, max_per_key = 1, acquire_timeout = 30 }, {}
    local holder = assert(pool:with({ key = 7 }):acquire())
    pools.many(6, function(index)
      if index < 6 then
        assert(pool:with({ key = "7" }):query(index % 2 == 0 and "select 1" or "select 1, now()"))
        order[#order + 1] = index
        return
      end
      reach(pool, { waiting = 5 })
      assert(pool:with({ key = "7\0" }):query "select 1")
      assert(pool:with({ key = 7 }):with({ key = false }):query "select 1")
      local hottest = pool:keys()[1]
      assert.same({ "7", 1, 5 }, { hottest.key, hottest.busy, hottest.waiting })
      holder:release()
    end)
    assert.same({ 1, 2, 3, 4, 5 }, order)
  end)

  it("hold two connections by default, with or without pipeline", function()
    for _, pipeline in ipairs { 1, 8 } do
      local pool, most = open { min = 4, max = 4, pipeline = pipeline }, 0
      reach(pool, { idle = 4 })
      pools.many(12, function()
        assert(pool:with({ key = "sku" }):query "select 1")
        most = math.max(most, pool:kinds()[1].busy)
      end)
      assert.same({ 2, 0 }, { most, pool:stats().shared })
    end
  end)

  it("are told when they wait for themselves", function()
    local view = open({ max_per_key = 1, acquire_timeout = 60 }):with { key = "sku" }
    local _, message = view:transaction(function()
      return view:query "select 1"
    end)
    assert.matches("kinds_spec.lua", message)
  end)

  it("are refused a key that is too long, or no text", function()
    local pool = open()
    assert(pool:with({ key = ("k"):rep(1024) }):query "select 1")
    local long = pool:with { key = ("k"):rep(1025) }
    assert.equal("not_sent", fails("invalid", "at most 1024 bytes", long:query "select 1").outcome)
    fails("invalid", "at most 1024 bytes", long:acquire())
    fails("invalid", "key must be a string", pool:with { key = {} })
    assert.equal(1, pool:stats().queries)
  end)
end)
