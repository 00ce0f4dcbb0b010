-- The timeouts and caps that a policy may decide, on real pools and on their stand-in.
local cistern = require "cistern"
local eventually = require "spec.support.eventually"
local files = require "spec.support.files"
local policy = require "cistern.policy"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local testing = require "cistern.policy.testing"

local fails = pools.fails

-- It decides what its parameters say, and its `max_waiting` tells which of them it has seen.
local OBEDIENT = [[return function(s)
  local decision = s.params.decision or {}
  decision.max_waiting = s.params.turn
  local c = s.configured
  decision.reason = ("%s %s %s"):format(tostring(c.query_timeout), tostring(c.idle_timeout), tostring(c.max_per_key))
  return decision
end]]

-- A window that is open or not as its parameters say.
local CALENDAR = [[
  local calendar = require("cistern.policy").calendar { { name = "sale", from = "01:00", to = "02:00",
    query_timeout = false, idle_timeout = false, max_per_key = false, clients = { web = { acquire_timeout = 9 } } } }
  return function(s)
    s.time = s.params.decision and 5400 or 0
    local decision = calendar(s) or {}
    decision.max_waiting = s.params.turn
    return decision
  end]]

describe("a decision's timeouts and caps", function()
  local open = pools.opener(postgres.shared())
  local pool, path, turn

  local function start(source, options)
    path, turn = process.file("policy.lua", source), 100
    options.policy, options.policy_interval = path, "10ms"
    pool = open(options)
  end

  local function decide(decision)
    turn = turn + 1
    assert(pool:configure { policy_params = { turn = turn, decision = decision } })
    pools.reach(pool, { max_waiting = turn })
    pools.await_run(pool)
  end

  local function times_out()
    local _, message, code = pool:query "select pg_sleep(0.06)"
    assert(code == nil or code == "query_timeout", message)
    return code ~= nil
  end

  it("set query_timeout, or lift it, beside an override, until the policy is replaced or removed", function()
    start(OBEDIENT, { idle_timeout = false, max_per_key = 3 })
    decide { query_timeout = "10ms" }
    assert.is_true(times_out())
    local decision = pool:decisions()[#pool:decisions()]
    assert.equal("60 false 3", decision.reason)
    assert.matches("query_timeout = 0.01", decision.settings)
    assert(pool:override { max = 3, duration = 60 })
    assert.is_true(times_out())
    assert(pool:with({ query_timeout = 20 }):query "select pg_sleep(0.03)")

    files.write(path, OBEDIENT .. " -- another")
    decide {}
    assert(pool:reload_policy())
    decide {}
    assert.is_false(times_out())

    assert(pool:configure { query_timeout = "10ms" })
    decide { query_timeout = false }
    assert.is_false(times_out())
    assert(pool:configure { policy = false })
    assert.is_true(times_out())
  end)

  it("set idle_timeout for connections that are idle already", function()
    start(OBEDIENT, { min = 0 })
    assert(pool:query "select 1")
    decide { idle_timeout = 0.01 }
    pools.reach(pool, { total = 0 })
    assert.is_true(pool:stats().closed_by.idle > 0)
  end)

  it("raise max_per_key for callers that wait, and give a rule its acquire_timeout", function()
    start(OBEDIENT, { max_per_key = 1, acquire_timeout = 60 })
    local keyed = pool:with { key = "sku 1", client = "web" }
    local first = assert(keyed:acquire())
    decide { clients = { web = { acquire_timeout = "10ms" } } }
    fails("timeout", "max_per_key of 1", keyed:acquire())
    decide { clients = {} }
    pools.together(function()
      assert(keyed:acquire()):release()
    end, function()
      pools.reach(pool, { waiting = 1 })
      decide { max_per_key = 2 }
    end)
    first:release()
  end)

  it("are a calendar window's while it is open", function()
    start(CALENDAR, { query_timeout = "10ms", max_per_key = 1, idle_timeout = "5m" })
    decide(true)
    assert.is_false(times_out())
    local keyed = pool:with { key = "sku 1" }
    local first = assert(keyed:acquire())
    assert(keyed:acquire()):release()
    decide(nil)
    fails("timeout", "max_per_key", keyed:with({ acquire_timeout = 0.01 }):acquire())
    first:release()
    assert.is_true(times_out())
    local settings = ""
    for _, decision in ipairs(pool:decisions()) do
      settings = settings .. decision.settings .. "\n"
    end
    assert.matches("idle_timeout = false.*\n.*idle_timeout = 300", settings)
  end)

  it("are refused whole if one is bad", function()
    start(OBEDIENT, {})
    assert(pool:configure { policy_params = { decision = { max = 3, max_per_key = 0 } } })
    eventually(function()
      assert.matches("bad decision: max_per_key", pool:stats().policy_error)
    end, { sleep = cistern.sleep })
    assert.equal(10, pool:stats().max)
    for cause, settings in pairs {
      query_timeout = { query_timeout = 0 },
      acquire_timeout = { acquire_timeout = false },
    } do
      assert.error_matches(function()
        policy.calendar { default = settings }
      end, cause)
    end
  end)
end)

describe("a stand-in for a pool", function()
  local function sample(figures)
    local seen
    assert(testing.pool(function(s)
      seen = s
    end)):step(figures)
    return seen
  end

  it("has no kinds, keys or lock waits unless it is given some", function()
    local s = sample()
    assert.same({ {}, {} }, { s.kinds, s.keys, s.locks })
  end)

  it("fills in those that it is given, and takes its own load from the kinds", function()
    local s = sample {
      kinds = { browse = { arrival_rate = 100 }, order = { busy = 4, hold_mean = 0.5, waiting = 30 } },
      keys = { { key = "sku 1", busy = 2, waiting = 25 } },
      locks = { blockers = { { blocked = 3, age = 12 } } },
    }
    assert.same({ 1, 100, 8 }, { s.kinds.browse.busy, s.kinds.browse.throughput, s.kinds.order.throughput })
    assert.same({ 5, 30, 108 }, { s.busy, s.waiting, s.throughput })
    assert.same(
      { key = "sku 1", busy = 2, waiting = 25, throughput = 200, hold_mean = 0.01, refused = 0 },
      s.keys[1]
    )
    assert.same({ 3, 12, "relation" }, { s.locks.waiting, s.locks.longest, s.locks.blockers[1].lock })
  end)

  it("keeps a setting that a decision turns off", function()
    local pool =
      assert(testing.pool(process.file("off.lua", "return function() return { max_per_key = false } end")))
    assert.equal(2, pool.settings.max_per_key)
    pool:step()
    assert.is_false(pool.settings.max_per_key)
  end)
end)
