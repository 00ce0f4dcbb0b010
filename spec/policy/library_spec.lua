local night = require "spec.support.night"
local policy = require "cistern.policy"
local testing = require "cistern.policy.testing"
local workloads = require "spec.support.workloads"

local function pool_of(chosen, options)
  return assert(testing.pool(chosen, options))
end

local function always(decision)
  return function()
    return decision
  end
end

local function once(decision)
  return function()
    local given = decision
    decision = nil
    return given
  end
end

local function sizes(pool, steps, figures)
  local list = {}
  for i = 1, steps do
    pool:step(figures)
    list[i] = pool.max
  end
  return list
end

describe("policy.utilization", function()
  it("grows by half while use stays high, up to its max", function()
    local pool = pool_of(policy.utilization { max = 40 })
    assert.same({ 15, 23, 35, 40, 40 }, sizes(pool, 5, { utilization = 0.9 }))
    assert.equal("utilization 90%", pool.reason)
  end)

  it("ignores a moment of high use, and holds in between", function()
    local pool = pool_of(policy.utilization(), { interval = 0.25 })
    pool:step { utilization = 1 }
    assert.equal(10, pool:run("1m", { utilization = 0.6 }).max)
  end)

  it("grows when callers wait beside idle connections that they may not have", function()
    local pool = pool_of(policy.utilization())
    assert.equal(10, pool:run(5, { concurrency = 5, total = 5, waiting = 30 }).max) -- as under a client's max
    pool:step { concurrency = 5, total = 10, idle = 5, waiting = 30 }
    assert.same({ 15, "utilization 50%, but callers wait" }, { pool.max, pool.reason })
  end)

  it("shrinks slowly, and no further than its min", function()
    local pool = pool_of(policy.utilization { min = 3 }, { max = 50 })
    assert.equal(40, pool:run(15).max)
    assert.same({ 3, 3 }, { pool:run("5m").min, pool.max })
  end)
end)

describe("policy.littles_law", function()
  it("takes arrival rate times hold time, with headroom, and gives it back later", function()
    local pool = pool_of(policy.littles_law { headroom = 1.25 })
    assert.equal(25, pool:run(5, { arrival_rate = 400, hold_mean = 0.05 }).max)
    assert.equal(25, pool:run(3, { arrival_rate = 80, hold_mean = 0.05 }).max)
    assert.equal(5, pool:run(12, { arrival_rate = 80, hold_mean = 0.05 }).max)
    assert.equal(64, pool:run(2, { arrival_rate = 8000, hold_mean = 0.05 }).max)
  end)
end)

describe("a policy that follows demand", function()
  for _, name in ipairs { "littles_law", "utilization" } do
    it(name .. " grows past another client's unused reserve", function()
      local outcome = night.run {
        policy = workloads.policy(("policy.%s { max = 64 }"):format(name)),
        pool = { max = 16, acquire_timeout = 0.5, clients = { checkout = { reserve = 12 } } },
        kinds = { { name = "browse", hold = 0.02, rate = 400 } },
      }
      assert.is_true(outcome.refused < outcome.requests * 0.005, outcome.refused)
      assert.is_true(outcome.periods[50].wait_p50 < 0.001 and outcome.periods[50].max < 40)
    end)
  end
end)

describe("the combinators", function()
  it("first takes the first decision", function()
    local pool = pool_of(policy.first { always(nil), once { max = 3 }, always { max = 4 } })
    assert.same({ 3, 4 }, sizes(pool, 2))
  end)

  it("largest takes the largest of each size, with the reason of the largest max", function()
    local largest = policy.largest(
      always { min = 5, max = 6, pipeline = 2, reason = "a" },
      always(nil),
      always { min = 1, max = 9, pipeline = 3, reason = "b" }
    )
    assert.same({ min = 5, max = 9, pipeline = 2, reason = "b" }, pool_of(largest):step())
    assert.is_nil(pool_of(policy.largest { always(nil) }):step())
  end)

  it("bounds clamps a decision, and a pool that is outside them", function()
    local bounds = { min = 4, max = 8 }
    assert.same({ min = 4, max = 8 }, pool_of(policy.bounds(always { min = 1, max = 50 }, bounds)):step())
    local pool = pool_of(policy.bounds(always(nil), bounds))
    assert.same({ min = 4, max = 8, reason = "bounds" }, pool:step())
    assert.is_nil(pool:step())
  end)

  it("cooldown spaces changes out, each way", function()
    local function restless(s)
      return { max = s.max == 10 and 20 or 10 }
    end
    assert.same({ 20, 20, 20, 10, 10, 10, 20 }, sizes(pool_of(policy.cooldown(restless, "3s")), 7))
    assert.same({ 20, 20, 10, 20 }, sizes(pool_of(policy.cooldown(restless, { shrink = 2 })), 4))
  end)

  it("step_limit gets there in steps, even if it is asked only once", function()
    local pool = pool_of(policy.step_limit(once { min = 15, max = 20 }, 4))
    assert.same({ 14, 18, 20, 20 }, sizes(pool, 4))
    assert.equal(15, pool.min)
    assert.same({ 9, 8 }, sizes(pool_of(policy.step_limit(always { max = 2 }, { shrink = 1 })), 2))
  end)

  it("refuse a mistake when they are made", function()
    for cause, make in pairs {
      ["policy.first: item 1 must be a policy, not nil"] = { policy.first, {} },
      ["policy.largest: item 2 must be a policy, not 7"] = { policy.largest, { print, 7 } },
      ["policy.bounds: the first argument must be a policy"] = { policy.bounds, {}, {} },
      ["policy.cooldown"] = { policy.cooldown, print },
      ["must be a whole number of at least 1, not 0"] = { policy.step_limit, print, 0 },
      ["low (0.9) must be below high (0.8)"] = { policy.utilization, { low = 0.9 } },
      ["high must be a number from 0 to 1, not 80"] = { policy.utilization, { high = 80 } },
    } do
      assert.matches(cause, select(2, pcall(make[1], make[2], make[3])), 1, true)
    end
  end)
end)
