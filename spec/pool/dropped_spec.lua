-- A coroutine that is dropped inside a transaction, in a plain script.
local pgbouncer = require "spec.support.pgbouncer"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"

local database = postgres.shared()
local fails = pools.fails
local TOUCH = "update notes set n = n + 1"

database:sql "create table notes as select 0 as n"

local function yield_inside(source)
  local dropped = coroutine.create(function()
    source:transaction(function(conn)
      assert(conn:query(TOUCH))
      coroutine.yield()
    end)
  end)
  assert(coroutine.resume(dropped))
  return dropped
end

describe("a transaction whose coroutine has yielded", function()
  local open = pools.opener(database)

  local function check_named(pool)
    local dropped = yield_inside(pool)
    fails("query_timeout", "waits on itself.*dropped_spec%.lua:%d+", pool:query(TOUCH))
    assert(coroutine.resume(dropped))
  end

  it("is named to the statement that needs its lock", function()
    check_named(open { max = 2, query_timeout = false })
  end)

  it("is named behind PgBouncer in session mode too", function()
    local bouncer = pgbouncer.start(database, { pool_mode = "session" })
    finally(function()
      bouncer:stop()
    end)
    check_named(open { url = bouncer.url, query_timeout = false })
  end)

  it("is named to a caller that needs its connection", function()
    local pool = open { min = 1, max = 1, acquire_timeout = 3600, max_hold = false }
    local dropped = yield_inside(pool)
    fails("timeout", "waits on itself.*dropped_spec%.lua:%d+", pool:query "select 1")
    assert(coroutine.resume(dropped))
  end)

  it("is waited for if max_hold will take it back in time", function()
    local pool = open { min = 1, max = 1, acquire_timeout = 60, max_hold = 0.8 }
    local dropped = yield_inside(pool)
    assert(pool:query "select 1")
    assert(coroutine.resume(dropped))
  end)

  it("does not commit by half with the transaction around it", function()
    local before = database:number "select n from notes"
    local details = fails("cancelled", "never returned", open():transaction(yield_inside))
    assert.same({ "rolled_back", before }, { details.outcome, database:number "select n from notes" })
  end)

  it("takes no other transaction or batch of its lease for a savepoint", function()
    local conn = assert(open():acquire())
    local dropped = yield_inside(conn)
    fails("invalid", "has yielded", conn:batch(TOUCH, { {} }))
    assert(coroutine.resume(dropped))
    assert(conn:batch(TOUCH, { {} }))
    conn:release()
  end)

  if rawget(coroutine, "close") then
    it("takes no later work of its lease with it when it is closed", function()
      local conn = assert(open():acquire())
      assert(rawget(coroutine, "close")(yield_inside(conn)))
      fails("cancelled", "never returned", conn:query(TOUCH))
      conn:release()
    end)
  end
end)
