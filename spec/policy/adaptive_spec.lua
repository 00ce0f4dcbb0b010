-- The nights are seeded and run in virtual time, so these results do not depend on the machine.
local night = require "spec.support.night"
local policy = require "cistern.policy"
local tables = require "cistern.base.tables"
local testing = require "cistern.policy.testing"
local workloads = require "spec.support.workloads"

local SLOW_CONNECTS = {
  pool = { min = 2, max = 48, acquire_timeout = 1 },
  database = { connect_time = 0.12 },
}

local function assert_harmless(...)
  local given = {}
  for _, part in ipairs { ... } do
    given = tables.merge(given, part)
  end
  local adaptive, plain = workloads.compare(given)
  local refused, p99 = workloads.harm(adaptive, plain)
  assert(refused <= 0.001, ("it refused %d against %d"):format(adaptive.refused, plain.refused))
  assert(p99 > 0 and p99 <= 1.3, ("its p99 was %.2f times as long"):format(p99))
  return adaptive, plain
end

-- Each rate lasts `high` seconds at the end of every `every`.
local function bursts(base, peak, high, every, duration)
  local rates = {}
  for start = 0, duration - every, every do
    rates[start], rates[start + every - high] = base, peak
  end
  return rates
end

describe("policy.adaptive, against a plain pool with the same bounds", function()
  it("refuses nobody in a step from 15 to 300 a second", function()
    local rate = { [0] = 15, [30] = 300 }
    local adaptive =
      assert_harmless(SLOW_CONNECTS, { kinds = { { name = "page", hold = 0.08, rate = rate } } })
    assert.equal(0, adaptive.refused)
  end)

  it("makes no experiment on calm mixed load", function()
    local adaptive, plain = assert_harmless(SLOW_CONNECTS, {
      duration = 120,
      kinds = {
        { name = "browse", hold = 0.005, rate = 120 },
        { name = "order", hold = 0.04, rate = 20 },
        { name = "report", hold = 1.4, rate = 1, variation = 1 },
      },
    })
    assert.same({ 0, plain.wait_p99 }, { adaptive.refused, adaptive.wait_p99 })
  end)

  it("grows past another client's unused reserve", function()
    local pool = { min = 2, max = 32, acquire_timeout = 1, clients = { checkout = { reserve = 6 } } }
    local browse = { name = "browse", hold = 0.1, rate = { [0] = 10, [10] = 150 } }
    assert.equal(0, assert_harmless(SLOW_CONNECTS, { pool = pool, kinds = { browse } }).refused)
  end)

  local BROWSE = { name = "browse", hold = 0.01, rate = 120 }
  local HOT =
    { name = "order", hold = 0.05, network = 0.05, locked_network = 0.05, keys = 2, locks_row = true }
  HOT.rate = { [0] = 10, [10] = 80 }

  it("serves all browsing beside hot rows that are offered twice what they can take", function()
    local adaptive = assert_harmless(SLOW_CONNECTS, { kinds = { BROWSE, HOT } })
    assert.same({ 0, true }, { adaptive.kinds.browse.refused, adaptive.kinds.order.refused > 1000 })
    assert.is_true(adaptive.kinds.browse.latency_p99 < 0.1)
  end)

  it("keeps the benefit of a client's cap", function()
    local pool = { min = 2, max = 24, acquire_timeout = 1, clients = { orders = { max = 4 } } }
    local kinds = { BROWSE, tables.merge(HOT, { client = "orders" }) }
    local adaptive, plain = assert_harmless(SLOW_CONNECTS, { pool = pool, kinds = kinds })
    assert.equal(plain.kinds.browse.latency_p99, adaptive.kinds.browse.latency_p99)
  end)

  for name, trouble in pairs {
    ["work that is only slow"] = {
      kinds = { { name = "page", hold = 0.2, rate = { [0] = 50, [10] = 500 } } },
    },
    ["a table lock"] = {
      kinds = { { name = "page", hold = 0.02, rate = 500 } },
      locks = { { at = 20, duration = 10, kinds = { "page" } } },
    },
    ["callers who wait for their keys"] = {
      kinds = {
        tables.merge(HOT, { contention = 0.3, passes_key = true, keys = 4, rate = { [0] = 5, [10] = 400 } }),
      },
    },
  } do
    it("tries no cap on " .. name, function()
      local adaptive, plain = assert_harmless(SLOW_CONNECTS, trouble)
      assert.same({ plain.refused, true }, { adaptive.refused, plain.refused > 1000 })
    end)
  end

  it("keeps the connections that bursts come back for, and that a step after a lull needs", function()
    for _, rate in ipairs {
      bursts(15, 500, 2, 60, 600),
      { [0] = 100, [60] = 200, [120] = 400, [150] = 15, [500] = 500 },
    } do
      local page = { name = "page", hold = 0.08, rate = rate }
      local adaptive, plain = assert_harmless(SLOW_CONNECTS, { duration = 600, kinds = { page } })
      assert.equal(plain.opened, adaptive.opened)
    end
  end)

  it("does no harm on nights that nobody chose", function()
    for _, seed in ipairs { 3, 5, 8, 13 } do
      assert_harmless(workloads.draw(seed))
    end
  end)

  it(
    "adds little, and once, to a queue that stands because calls come at just the pool's capacity",
    function()
      for rate, trials in pairs { [{ [0] = 400, [10] = 1600, [11] = 804 }] = 1, [{ [0] = 796 }] = 0 } do
        local pool = { min = 40, max = 40, acquire_timeout = 30 }
        local adaptive =
          assert_harmless { pool = pool, kinds = { { name = "page", hold = 0.05, rate = rate } } }
        for _, note in ipairs(adaptive.notes) do
          trials = trials - (note.text:find "trying" and 1 or 0)
        end
        assert.equal(0, trials)
      end
    end
  )

  for name, seed in pairs {
    ["makes no trial until it can pay for all the callers whom that would queue"] = 9325,
    ["makes no trial as a rush is ending"] = 454,
    ["makes no trial in a fleet whose calls are too few for its processes to cut together"] = 1196,
    ["keeps the connections of a pool that has run out of them"] = 9051,
  } do
    it(name, function()
      local adaptive, plain = assert_harmless(workloads.draw(seed))
      assert.same({ plain.refused, true }, { adaptive.refused, plain.refused > 0 })
    end)
  end

  it("retires the connections of a peak that has passed", function()
    local page = { name = "page", hold = 0.1, rate = {} }
    for second = 0, 599 do
      page.rate[second] = math.max(10, 400 - 5 * math.abs(second - 100))
    end
    local adaptive, plain = assert_harmless { duration = 600, pool = { min = 2, max = 64 }, kinds = { page } }
    assert.is_true(adaptive.connection_seconds < plain.connection_seconds / 2)
  end)
end)

describe("policy.adaptive", function()
  it("is better than a plain pool when a window that was warmed up for it opens", function()
    local sale =
      { at = "2026-11-10 23:45", duration = 930, pool = { min = 2, max = 48, acquire_timeout = 0.3 } }
    sale.kinds = { { name = "page", hold = 0.08, rate = { [0] = 5, [900] = 400 } } }
    local path = workloads.policy [[policy.calendar {
      default = policy.adaptive { min = 2, max = 16 },
      { from = "23:50", to = "02:00", warm_up = "4m", use = policy.adaptive { min = 8, max = 48 } },
    }]]
    local warmed, plain = night.run(SLOW_CONNECTS, sale, { policy = path }), night.run(SLOW_CONNECTS, sale)
    assert.same({ 0, true }, { warmed.refused, plain.refused > 0 })
    assert.is_true(warmed.wait_p99 < plain.wait_p99 / 10)
  end)

  it("retires after shrink_after, unless the configured idle_timeout is shorter", function()
    local pool = assert(testing.pool(policy.adaptive { shrink_after = "30s" }))
    assert.equal(30, pool:run(5, { arrival_rate = 100 }).settings.idle_timeout)
    pool.configured.idle_timeout = 20
    assert.equal(20, pool:step({ arrival_rate = 100 }).idle_timeout)
  end)

  it("follows the configured min and the limit when it has no bounds", function()
    local pool = assert(testing.pool(policy.adaptive(), { min = 3, limit = 50 }))
    assert.same({ 3, 50 }, { pool:step().min, pool.max })
    pool.configured.min, pool.limit = 5, 20
    assert.same({ 5, 20 }, { pool:step().min, pool.max })
  end)

  it("takes a sample that has only some of the fields", function()
    local decide = policy.adaptive { min = 2, max = 64 }
    for time = 1, 3 do
      assert.equal(
        64,
        decide({ time = time, max = 10, utilization = 1, waiting = 50, throughput = 1000 }).max
      )
    end
  end)
end)
