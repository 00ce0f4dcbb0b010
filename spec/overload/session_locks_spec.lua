-- A leader holds an advisory lock and runs no statement. The sentinel lease shows when max_hold has passed.
local cistern = require "cistern"
local eventually = require "spec.support.eventually"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"

local database = postgres.shared()
local fails, value = pools.fails, pools.value

database:sql "create function lead() returns boolean language sql as 'select pg_try_advisory_lock(7)'"

describe("max_hold", function()
  local open = pools.opener(database)
  local pool, leaks

  local function start(options)
    pool, leaks = open(options), {}
    pool:on("leak", function(event)
      leaks[#leaks + 1] = event
    end)
  end

  -- Twice, so that whatever was due before the first has been dealt with by the second.
  local function outlast()
    for _ = 1, 2 do
      local sentinel = assert(pool:acquire())
      assert(sentinel:query "select pg_sleep(0)")
      repeat
        assert(cistern.sleep(0.02))
      until sentinel:state() == "gone"
      sentinel:release()
    end
  end

  local function is_free()
    return database:value "select pg_try_advisory_lock(7)" == "t"
  end

  for _, sql in ipairs { "select pg_try_advisory_lock(7)", "select lead()" } do
    it("leaves a lease that has run " .. sql, function()
      start { max_hold = 0.5 }
      local leader = assert(pool:acquire())
      assert.is_true(value(leader, sql))
      outlast()
      assert.same({ "idle", false }, { leader:state(), is_free() })
      assert.is_true(value(leader, "select pg_advisory_unlock(7)"))
      outlast()
      fails("cancelled", "max_hold", leader:query "select 1")
      leader:release()
    end)
  end

  it("on a view outranks the pool's and the client's, and false is never", function()
    start { max_hold = 0.5, leak_after = 0.4, clients = { patient = { max_hold = 0.5 } } }
    local patient = assert(pool:with { client = "patient", max_hold = false }:acquire())
    local longer = assert(pool:with { max_hold = "1h" }:acquire())
    assert(patient:query "begin")
    assert(longer:query "begin")
    outlast()
    assert(patient:query "commit")
    assert(longer:query "commit")
    for _, leak in ipairs(leaks) do
      assert.not_equal("patient", leak.client)
    end
    assert.is_true(#leaks >= 3)
    patient:release()
    longer:release()
    fails("invalid", "max_hold", pool:with { max_hold = "soon" })
  end)

  for place, options in pairs {
    view = { {}, { max_hold = 0.5 } },
    ["view, in a pool that never cleans,"] = { { reset = "never" }, { max_hold = 0.5 } },
    ["client rule"] = { { clients = { job = { max_hold = 0.5 } } }, { client = "job" } },
  } do
    it("of a " .. place .. " takes a leader back, and says that its lock is gone", function()
      start(options[1])
      local leader = assert(pool:with(options[2]):acquire())
      assert.is_true(value(leader, "select lead()"))
      pools.reach(pool, { leaks = 1, busy = 0 })
      eventually(is_free)
      assert(cistern.sleep(0)) -- delivers the event
      assert.matches("its advisory lock was released", leaks[1].reason)
      fails("cancelled", "its advisory lock was released", leader:query "select 1")
      leader:release()
    end)
  end
end)
