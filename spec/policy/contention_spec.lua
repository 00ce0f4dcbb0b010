-- policy.adaptive under contention. Arrivals that do not wait run in the simulator, and closed loops on test pools.
local night = require "spec.support.night"
local policy = require "cistern.policy"
local tables = require "cistern.base.tables"
local testing = require "cistern.policy.testing"
local workloads = require "spec.support.workloads"

local function reasons(outcome, pattern)
  local found = {}
  for _, note in ipairs(outcome.notes) do
    found[#found + 1] = note.text:find(pattern) and note or nil
  end
  return found
end

describe("policy.adaptive, when more calls come than a hot row can take", function()
  local ORDER = { name = "order", hold = 0.004, keys = 1, locks_row = true, contention = 0.03 }
  local function sale(rate, ...)
    local kinds = { tables.merge(ORDER, { rate = rate }), { name = "browse", hold = 0.01, rate = 200 }, ... }
    return { pool = { min = 2, max = 48, acquire_timeout = 1 }, kinds = kinds }
  end

  it("caps that kind alone, says why, and gets nearly as much done as the best cap", function()
    local given = sale { [0] = 20, [5] = 500 }
    local adaptive, plain = workloads.compare(given)
    local best = night.run(given, { pool = tables.merge(given.pool, { clients = { order = { max = 1 } } }) })
    local function orders_in_second_half(outcome)
      local served = 0
      for second = 31, 60 do
        served = served + 500 - outcome.periods[second].refused
      end
      return served
    end
    assert.is_true(orders_in_second_half(adaptive) > orders_in_second_half(best) * 0.85)
    assert.is_true(orders_in_second_half(plain) < orders_in_second_half(best) * 0.6)
    assert.same({ 0, {} }, { adaptive.kinds.browse.refused, reasons(adaptive, "^browse") })
    assert.is_truthy(
      reasons(adaptive, "^order: capped at %d, where it finishes 2%d%d calls a second against %d+ ")[1]
    )
    assert.near(48, adaptive.periods[40].max, 1e-6)
  end)

  it("caps a client that only orders, and not one that also browses", function()
    local given = sale { [0] = 20, [5] = 500 }
    given.duration, given.kinds[1].client = 20, "shop"
    assert.is_truthy(reasons(workloads.compare(given), "^shop: capped")[1])
    given.kinds[2].client, given.kinds[2].rate = "shop", 20
    assert.same({}, reasons(workloads.compare(given), "^shop"))
  end)

  it("lifts the cap when the rush ends", function()
    local changes = reasons(workloads.compare(sale { [0] = 20, [5] = 500, [30] = 20 }), "^order")
    assert.matches("no cap", changes[#changes].text)
    assert.near(33, changes[#changes].at, 2)
  end)

  it("lifts it when as many calls come, and are as quick under it, but no longer contend", function()
    local spread = { name = "spread", work = "order", hold = 0.004, rate = { [30] = 3000 } }
    local adaptive = workloads.compare(sale({ [0] = 20, [5] = 500, [30] = 0 }, spread))
    assert.is_true(adaptive.periods[28].refused > 0)
    for second = 38, 60 do
      assert.equal(0, adaptive.periods[second].refused)
    end
  end)

  it("lifts it while a table lock stops the work", function()
    local given = sale { [0] = 20, [5] = 500 }
    given.locks = { { at = 25, duration = 10, kinds = { "order" } } }
    assert.near(27, reasons(workloads.compare(given), "order: no cap, as nothing finishes")[1].at, 1)
  end)

  it("takes two low measurements in a row for a fall in throughput, and not one", function()
    local function is_tried(throughputs)
      local pool = assert(testing.pool(policy.adaptive(), { interval = 1, max = 40 }))
      pool:run(5, { kinds = { work = { concurrency = 10, hold_mean = 0.01 } }, peers = 0 })
      for second = 1, 12 do
        local hold = 40 / throughputs[second % #throughputs + 1]
        local work =
          { concurrency = 40, hold_mean = hold, arrival_rate = 2000, waiting = 1000, timeouts = 1000 }
        if next(pool:step({ kinds = { work = work }, peers = 0 }).clients or {}) then
          return true
        end
      end
      return false
    end
    assert.same({ false, true }, { is_tried { 980, 980, 820 }, is_tried { 980, 820, 820 } })
  end)

  it("tries no cap when the whole database has gone slow, with no more calls than before", function()
    local quick = { name = "quick", work = "page", hold = 0.01, rate = { [0] = 400, [20] = 0 } }
    local slow = { name = "slow", work = "page", hold = 0.3, rate = { [20] = 400 } }
    local adaptive, plain = workloads.compare { pool = sale(0).pool, kinds = { quick, slow } }
    assert.same({ plain.refused, true }, { adaptive.refused, plain.refused > 5000 })
  end)
end)

describe("policy.adaptive, in a closed loop", function()
  -- Throughput, for a number of busy connections in all processes.
  local CURVES = {
    hot_row = function(busy)
      return 2800 * math.min(busy, 2) / 2 / (1 + 0.025 * busy)
    end,
    knee = function(busy)
      return 4200 * math.min(busy / 21, (21 / busy) ^ 0.7)
    end,
    waiting = function(busy)
      return busy * 100
    end,
  }

  local function fleet(processes, options)
    local pools = {}
    for i = 1, processes do
      pools[i] = assert(testing.pool(policy.adaptive(options), { interval = 0.25, max = 64 }))
      pools[i].configured.acquire_timeout = 60
    end
    return pools
  end

  local function cap_of(pool)
    return ((pool.settings.clients or {}).work or {}).max
  end

  -- Gives the mean throughput, as a share of the best, and the fewest connections that a process had.
  local function run(pools, curve, seconds, callers, locks)
    local done, best, fewest = 0, 0, callers
    for size = 1, math.min(callers, 64) do
      best = math.max(best, curve(size * #pools))
    end
    for _ = 1, seconds * 4 do
      local busy, total = {}, 0
      for i, pool in ipairs(pools) do
        busy[i] = math.min(cap_of(pool) or pool.max, callers)
        total, fewest = total + busy[i], math.min(fewest, busy[i])
      end
      for i, pool in ipairs(pools) do
        local work = { concurrency = busy[i], hold_mean = total / curve(total), waiting = callers - busy[i] }
        pool:step { kinds = { work = work }, peers = total - busy[i], locks = locks }
      end
      done = done + curve(total)
    end
    return done / (seconds * 4) / best, fewest
  end

  it("is within 85% of the best size 15 s after each change of work", function()
    local pools = fleet(1)
    for name in ("hot_row waiting knee hot_row knee waiting"):gmatch "%S+" do
      run(pools, CURVES[name], 15, 256)
      local share = run(pools, CURVES[name], 32, 256)
      assert(share >= 0.85, ("%s: %.2f"):format(name, share))
    end
  end)

  it(
    "seeks the best for all of 8 processes, though each could gain by growing, and none has a queue",
    function()
      local pools = fleet(8)
      for _, name in ipairs { "hot_row", "waiting", "hot_row" } do
        local locks = name == "hot_row" and { blockers = { { lock = "tuple", blocked = 100 } } } or nil
        run(pools, CURVES[name], 15, 32, locks)
        local share = run(pools, CURVES[name], 32, 32, locks)
        assert(share >= 0.85, ("%s: %.2f"):format(name, share))
      end
    end
  )

  it("leaves callers alone who all have a connection and show no sign of contention", function()
    local elsewhere =
      { blockers = { { lock = "tuple", blocked = 100, blocked_ours = 0 }, { blocked = 100 } } }
    assert.same({ 1, 32 }, { run(fleet(1), CURVES.waiting, 120, 32, elsewhere) })
  end)

  it("takes sessions that wait for rows as evidence only against a kind that must be among them", function()
    local function capped(processes, hot, healthy, counts_peers)
      local pool, names = fleet(1)[1], {}
      for _ = 1, 40 do
        pool:step {
          kinds = { hot = { busy = hot, hold_mean = 0.1 }, healthy = { busy = healthy, hold_mean = 0.1 } },
          locks = { blockers = { { lock = "tuple", blocked = processes * hot - 1 } } },
          peers = counts_peers and (processes - 1) * (hot + healthy) or nil,
        }
        names = tables.merge(names, pool.settings.clients or {})
      end
      return tables.keys(names)
    end
    for _, processes in ipairs { 1, 8 } do
      assert.same({}, capped(processes, 6, 24, true))
      assert.same({}, capped(processes, 6, 24, false))
      assert.same({ "hot" }, capped(processes, 32, 8, true))
      assert.same({ "hot" }, capped(processes, 32, 0, false))
    end
  end)

  it("tries a queue that shows no such sign only gently, and less and less often", function()
    local share, fewest = run(fleet(1), CURVES.waiting, 300, 256)
    assert.is_true(share > 0.999 and share < 1 and fewest >= 48, share)
  end)

  describe("with 1,000 callers, of whom a varying number are outside the pool", function()
    local function cap_after_12_seconds(acquire_timeout, curve, beside)
      local pool = assert(testing.pool(policy.adaptive(), { interval = 0.25, max = 200, limit = 200 }))
      pool.configured.acquire_timeout = acquire_timeout
      for step = 1, 48 do
        local busy = cap_of(pool) or 200
        local work =
          { concurrency = busy, hold_mean = busy / curve(busy), waiting = 1000 - busy - step * 37 % 50 }
        local other = beside == "other work" and { concurrency = 20, hold_mean = 0.1 } or nil
        pool:step { kinds = { work = work, other = other }, peers = beside == "other processes" and 20 or 0 }
        assert(not (beside and cap_of(pool)), "it tried a cap")
      end
      return cap_of(pool)
    end

    local function short_of_cpu(busy)
      return math.min(busy * 160, 1200 / busy ^ 0.1)
    end

    it("finds a cap", function()
      assert.is_true(short_of_cpu(assert(cap_after_12_seconds(60, short_of_cpu))) > short_of_cpu(7) * 0.9)
    end)

    it("goes on past a first cut that loses a little", function()
      local cap = cap_after_12_seconds(60, function(busy)
        return busy == 200 and 800 or short_of_cpu(busy)
      end)
      assert.is_true(assert(cap) < 20)
    end)

    for _, beside in ipairs { "other processes", "other work" } do
      it("tries none beside " .. beside, function()
        assert.is_nil(cap_after_12_seconds(60, short_of_cpu, beside))
      end)
    end

    it("tries none if that could bring their waits near the timeout", function()
      assert.is_nil(cap_after_12_seconds(3, short_of_cpu))
    end)
  end)

  it("never checks a cap with recheck = 0", function()
    local pools = fleet(1, { recheck = 0 })
    run(pools, CURVES.knee, 20, 256)
    local cap = assert(cap_of(pools[1]))
    for _ = 1, 40 do
      run(pools, CURVES.knee, 1, 256)
      assert.equal(cap, cap_of(pools[1]))
    end
  end)

  for reason, figures in pairs {
    ["the trial had no effect"] = { concurrency = 64, waiting = 192 },
    ["its queue grows"] = { concurrency = 50, waiting = 900 },
  } do
    it("ends a trial when " .. reason, function()
      local pools = fleet(1)
      while not cap_of(pools[1]) do
        assert(run(pools, CURVES.waiting, 0.25, 256) and #pools[1].decisions < 100)
      end
      pools[1]:run(30, { kinds = { work = figures }, delayed = 1000 })
      assert.same({ "work: no cap, as " .. reason }, { pools[1].reason, cap_of(pools[1]) })
    end)
  end

  it("does not judge a trial by a sample of a moment", function()
    local pools = fleet(1)
    while not cap_of(pools[1]) do
      assert(run(pools, CURVES.waiting, 0.25, 256) and #pools[1].decisions < 100)
    end
    local cap = cap_of(pools[1])
    pools[1].interval = 0.1
    pools[1]:step {
      kinds = { work = { concurrency = cap, hold_mean = 0.015, waiting = 256 - cap } },
      peers = 0,
    }
    assert.equal(cap, cap_of(pools[1]))
  end)

  it("lifts its caps while an operator is in control", function()
    local pools = fleet(1)
    run(pools, CURVES.hot_row, 20, 256)
    assert.is_number(cap_of(pools[1]))
    assert.same({}, pools[1]:step({ overridden = true }).clients)
    assert.equal("work: no cap, as an operator is in control", pools[1].reason)
  end)
end)
