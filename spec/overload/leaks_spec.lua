local cistern = require "cistern"
local eventually = require "spec.support.eventually"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local database = postgres.shared()
local fails, reach = pools.fails, pools.reach

describe("a leak", function()
  local open = pools.opener(database)

  it("has the caller's place when the library took the connection for a transaction", function()
    local pool = open { leak_after = 60 }
    local where = pool:transaction(function()
      for _, connection in ipairs(pool:connections()) do
        if connection.where then
          return connection.where
        end
      end
    end)
    assert.matches("leaks_spec.lua:", where)
  end)

  it("is reported with its place, and taken back while its holder is stuck", function()
    database:sql "create table leaked (n int)"
    local pool, events = open { max = 1, leak_after = 0.2, clients = { cron = { max_hold = 0.6 } } }, {}
    pool:on("leak", function(event)
      events[#events + 1] = event
    end)
    local conn, line = assert(pool:with({ client = "cron" }):acquire()), debug.getinfo(1, "l").currentline
    assert(conn:script "begin; insert into leaked values (1)")
    eventually(function() -- which never calls cistern
      return database:sessions "state = 'idle in transaction'" == 0
    end)
    fails("cancelled", "max_hold", conn:query "commit")
    assert.equal(0, pools.value(pool, "select count(*) from leaked"))
    assert.equal("cron", events[#events].client)
    assert.matches("leaks_spec.lua:" .. line, events[#events].where)
    conn:release()
  end)

  it("is not a long statement", function()
    local conn = assert(open({ max_hold = 0.3 }):acquire())
    assert(conn:query "select pg_sleep(0.6)")
    conn:release()
  end)

  it("is reclaimed above the warning level, the longest unused first", function()
    local pool, leases = open { min = 4, max = 4, warn_at = 0.5 }, {}
    for index = 1, 4 do
      leases[index] = assert(pool:acquire())
    end
    assert(leases[1]:query "select 1")
    assert(leases[3]:query "select 1")
    process.sleep(0.02)
    assert(pool:configure { reclaim_after = 0.01 })
    reach(pool, { idle = 2 })
    local states = {}
    for index, lease in ipairs(leases) do
      states[index] = lease:state()
    end
    assert.same({ "idle", "gone", "idle", "gone" }, states)
    fails("cancelled", "reclaim_after", leases[2]:query "select 1")
    for _, lease in ipairs(leases) do
      lease:release()
    end
  end)

  it("by 10 of 300 clients fails none of the others", function()
    local pool = open { max = 20, acquire_timeout = 30, clients = { ["*"] = { max = 1, max_hold = 0.3 } } }
    local leaked, served, ends = {}, 0, cistern.now() + 1
    pools.many(300, function(index)
      local client = assert(pool:with { client = "client " .. index })
      for round = 1, math.huge do
        if index <= 10 then
          local lease = assert(client:acquire())
          leaked[#leaked + 1] = lease
        else
          assert.equal(index, pools.value(client, "select $1::int", index))
          served = served + 1
          cistern.sleep(0.058)
        end
        if round >= 3 and cistern.now() > ends then
          return
        end
      end
    end)
    reach(pool, { busy = 0, timeouts = 0, rejected = 0, leaks = #leaked })
    assert.is_true(#leaked >= 30 and served >= 870)
  end)
end)

describe("control", function()
  local open = pools.opener(database)

  it("lists connections, and stops one on the server too", function()
    local pool = open { min = 1 }
    pools.together(function()
      fails("cancelled", "killed", pool:with({ client = "reports" }):query "select pg_sleep(60)")
    end, function()
      local listed = eventually(function()
        local first = pool:connections()[1]
        return database:sessions("wait_event = 'PgSleep' and pid = " .. first.backend_pid) == 1 and first
      end, { sleep = cistern.sleep })
      assert.same(
        { "busy", "reports", "select pg_sleep(60)" },
        { listed.state, listed.client, listed.statement }
      )
      assert.equal(0, pool:kill { client = "nobody" })
      assert.equal(1, pool:kill { client = "reports" })
      eventually(function()
        return database:sessions("pid = " .. listed.backend_pid) == 0
      end, { sleep = cistern.sleep })
    end)
  end)

  it("kills by id and by idle time", function()
    local pool = open { min = 3 }
    assert(pool:wait_ready())
    assert.equal(0, pool:kill { idle_for = "1h" })
    assert.equal(1, pool:kill { id = pool:connections()[1].id })
    reach(pool, { idle = 3, closed = 1 })
    process.sleep(0.02)
    assert.equal(3, pool:kill { idle_for = 0.01 })
    reach(pool, { idle = 3, closed = 4 })
  end)

  it("holds callers through a switch-over", function()
    local server = postgres.start()
    local pool = open { url = server.url, acquire_timeout = 60 }
    assert(pool:wait_ready())
    pool:pause()
    pools.many(4, function(index)
      if index < 4 then
        return assert(pool:query "select 1")
      end
      reach(pool, { waiting = 3 })
      server:stop()
      reach(pool, { down = true })
      server:start()
      reach(pool, { waiting = 3, down = false })
      pool:resume()
    end)
  end)
end)
