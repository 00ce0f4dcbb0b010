local cistern = require "cistern"
local eventually = require "spec.support.eventually"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"
local proxies = require "spec.support.proxy"

local database = postgres.shared()
local fails, reach, value = pools.fails, pools.reach, pools.value

local function acquire(pool, count)
  local held = {}
  for i = 1, count do
    held[i] = assert(pool:acquire())
  end
  return held
end

local function release(held)
  for _, conn in ipairs(held) do
    conn:release()
  end
end

describe("a pool's size", function()
  local open = pools.opener(database)

  it("starts at min, under the pool's name", function()
    assert(open({ name = "warm", min = 3 }):wait_ready(20))
    assert.equal(3, database:sessions "application_name = 'warm'")
  end)

  it("ends a wait for min that was reached, though it is missed again before the waiter runs", function()
    local proxy = proxies.start(database)
    proxy:freeze()
    local pool, outcome = open { url = proxy.url, min = 1, connect_timeout = 60 }, nil
    pools.together(function()
      outcome = { pool:wait_ready(60) }
    end, function()
      cistern.sleep(0.01)
      -- Nothing below yields.
      proxy:thaw()
      eventually(function()
        return pool:stats().idle == 1
      end)
      proxy:freeze()
      assert(pool:configure { min = 2 })
    end)
    proxy:thaw()
    assert.same({ true }, outcome)
  end)

  it("grows to max and no further, and every caller gets its own answer", function()
    local pool, most = open { name = "crowd", min = 1, max = 10, acquire_timeout = 60 }, 0
    pools.many(1000, function(i)
      local sql = [[select $1::int as mine, count(*) as open from pg_stat_activity
        where datname = current_database() and application_name = 'crowd']]
      local row = assert(pool:query(sql, i))[1]
      assert.equal(i, row.mine)
      most = math.max(most, row.open)
    end)
    assert.is_true(most > 1 and most <= 10, most)
  end)

  it("serves a short burst with the connections that it has", function()
    local proxy = proxies.start(database)
    local pool = open { url = proxy.url, min = 5, max = 50 }
    assert(pool:wait_ready(20))
    -- The connects outlast the burst however busy this machine is.
    proxy:set { connect_delay = 1.5 }
    pools.many(50, function()
      assert(pool:query "select pg_sleep(0.002)")
    end)
    reach(pool, { connecting = 0 })
    assert.is_true(pool:stats().opened <= 8, pool:stats().opened)
  end)

  it("serves waiters in the order they came", function()
    local pool, order, expected = open { min = 1, max = 1, acquire_timeout = 60 }, {}, {}
    pools.many(50, function(i)
      expected[i] = i
      local conn = assert(pool:acquire())
      order[#order + 1] = i
      assert(conn:query "select 1")
      conn:release()
    end)
    assert.same(expected, order)
  end)

  it("times a waiter out, and refuses one beyond max_waiting", function()
    local pool = open { max = 1, max_waiting = 1 }
    local held = assert(pool:acquire())
    pools.together(function()
      fails("timeout", "1", pool:with({ acquire_timeout = 0.5 }):query "select 1")
    end, function()
      reach(pool, { waiting = 1 })
      assert.is_true(fails("overloaded", "max_waiting", pool:query "select 1").retry_after > 0)
    end)
    held:release()
    reach(pool, { timeouts = 1, rejected = 1, waiting = 0 })
  end)

  it("lends the most recently used connection, so that spare ones age out", function()
    local pool = open { min = 1, max = 4, idle_timeout = 0.3 }
    release(acquire(pool, 4))
    local backend = value(pool, "select pg_backend_pid()")
    eventually(function()
      return value(pool, "select pg_backend_pid()") == backend and pool:stats().total == 1
    end)
    cistern.sleep(0.7)
    reach(pool, { opened = 4, closed = 3 })
    assert.equal(3, pool:stats().closed_by.idle)
  end)

  it("retires by use count and by lifetime, and refills", function()
    local pool, backends = open { min = 1, max = 1, max_uses = 2 }, {}
    for i = 1, 4 do
      backends[i] = value(pool, "select pg_backend_pid()")
    end
    assert.same({ backends[1], backends[1], backends[3], backends[3] }, backends)
    assert.are_not.equal(backends[1], backends[3])
    pool = open { min = 2, max_lifetime = 0.2 }
    eventually(function()
      return pool:stats().opened >= 4
    end)
    assert.is_true(pool:stats().closed_by.lifetime >= 2)
  end)

  it("replaces a connection that died while idle, unnoticed", function()
    local pool = open { name = "victim", min = 2 }
    for _ = 1, 5 do
      assert(pool:wait_ready(20))
      database:sql [[select pg_terminate_backend(pid, 20000) from pg_stat_activity
        where datname = current_database() and application_name = 'victim']]
      assert.equal(1, value(pool, "select 1"))
    end
    assert.equal(0, pool:stats().errors)
  end)

  it("pings a connection that sat idle before lending it", function()
    local proxy = proxies.start(database)
    local pool = open { url = proxy.url, min = 1, max = 2, check_after = 0.05, acquire_timeout = 20 }
    assert(pool:wait_ready(20))
    proxy:freeze "existing"
    cistern.sleep(0.1)
    assert.equal(1, value(pool, "select 1"))
    proxy:stop()
  end)

  it("grows for waiters and shrinks without interrupting anybody", function()
    local pool, held, failures = open { min = 5, max = 5, acquire_timeout = 60 }, 0, 0
    local shrunk = false
    pools.many(51, function(i)
      if i == 51 then
        reach(pool, { waiting = 45 })
        assert(pool:configure { max = 50 })
        reach(pool, { busy = 50 })
        assert(pool:configure { max = 5 })
        shrunk = true
        return
      end
      local conn = assert(pool:acquire())
      held = held + 1
      repeat
        cistern.sleep(0.05)
      until shrunk
      failures = failures + (conn:query "select 1" and 0 or 1)
      conn:release()
    end)
    assert.same({ 50, 0 }, { held, failures })
    reach(pool, { total = 5, max = 5 })
  end)

  it("moves min and max past each other in one call, or changes nothing", function()
    local pool = open { min = 1, max = 2 }
    assert(pool:configure { min = 4, max = 6 })
    reach(pool, { min = 4, max = 6, idle = 4 })
    assert(pool:configure { min = 1, max = 2 })
    fails("invalid", "min", pool:configure { min = 3, max_waiting = 7 })
    fails("invalid", "malformed", pool:configure { max = 9, url = "nonsense" })
    fails("invalid", "policy", pool:configure { max = 9, policy = "/no/such/policy.lua" })
    reach(pool, { min = 1, max = 2, max_waiting = 4096, total = 2 })
  end)
end)

describe("closing a pool", function()
  local open = pools.opener(database)

  it("lets accepted callers finish, and refuses later ones", function()
    local pool, answers = open { name = "closing", max = 1, acquire_timeout = 60 }, 0
    local function work()
      assert(pool:query "select pg_sleep(0.1)")
      answers = answers + 1
    end
    pools.together(work, work, function()
      reach(pool, { arrivals = 2 })
      assert(pool:close { timeout = 60 })
    end)
    assert.equal(2, answers)
    assert.equal(0, database:sessions "application_name = 'closing'")
    fails("closed", "closed", pool:query "select 1")
    fails("invalid", "no pool named", cistern.get "closing")
  end)

  it("stops callers at its deadline, on the server too", function()
    local pool = open { max = 2 }
    pool.stopped_by_test = true
    local conn = assert(pool:acquire())
    pools.together(function()
      assert.equal("unknown", fails("closed", "pool was closed", pool:query "select pg_sleep(600)").outcome)
    end, function()
      reach(pool, { busy = 2 })
      cistern.sleep(0.05)
      fails("timeout", "2 callers were stopped", pool:close { timeout = 0.1 })
    end)
    fails("closed", "pool was closed", conn:query "select 1")
    conn:release()
    eventually(function()
      return database:sessions() == 0
    end)
  end)
end)
