-- The models are seeded and run in virtual time, so these results do not depend on the machine.
local model = require "spec.policy.model"
local policy = require "cistern.policy"
local testing = require "cistern.policy.testing"

local unpack = rawget(table, "unpack") or rawget(_G, "unpack")
local W = model.workloads

local function adaptive()
  return policy.adaptive { min = 2, max = 64 }
end

local function run(scenario)
  scenario.policy = adaptive
  return model.run(scenario)
end

local function largest(rows, column)
  local most = 0
  for _, row in ipairs(rows) do
    most = math.max(most, row[column])
  end
  assert(most > 0, "no row has a " .. column)
  return most
end

local function rate(per_second)
  return function()
    return per_second
  end
end

-- The figures of a test pool that always has a queue.
local function crowded(workload)
  return function(pool)
    return { concurrency = pool.max, hold_mean = pool.max / workload(pool.max), waiting = 100, wait_p50 = 1 }
  end
end

-- Each workload lasts 25 s, of which the last 10 must reach `share` of the best fixed size. Noise can mislead
-- any one search, so the worst of five runs is excused.
local function assert_follows(names, share, scenario)
  for name in names:gmatch("%S+") do
    scenario[#scenario + 1] =
      { name = name, workload = W[name], seconds = 25, clients = scenario.clients, reached = {} }
  end
  for seed = 1, 5 do
    scenario.seed = seed
    for i, rows in ipairs(run(scenario)) do
      local best = model.best(scenario[i].workload, scenario.processes or 1, 64, scenario.clients or 256)
      scenario[i].reached[seed] = model.mean(rows, "served", 16, 25) / best
    end
  end
  for _, phase in ipairs(scenario) do
    table.sort(phase.reached)
    assert(phase.reached[2] >= share, ("%s: %s"):format(phase.name, table.concat(phase.reached, " ")))
  end
end

describe("policy.adaptive", function()
  local tour = "hot_row waiting reads sharp_knee reads scalable hot_row plateau reads gentle"

  it("finds the best size within 15 s of each change of work", function()
    assert_follows(tour, 0.85, {})
  end)

  it("does so with slow connects, and when it runs only once a second", function()
    assert_follows(tour, 0.8, { connect_time = 0.15 })
    assert_follows(tour, 0.8, { interval = 1 })
  end)

  it("does so on most workloads that nobody chose, on a machine whose speed jumps", function()
    local shares = {}
    for seed = 1, 10 do
      local scenario = { seed = seed, noise = 0.12, swing = 1.5 }
      for i = 1, 4 do
        scenario[i] = { workload = model.random_workload(seed * 10 + i), seconds = 20 }
      end
      for i, rows in ipairs(run(scenario)) do
        shares[#shares + 1] = model.share(rows, model.best(scenario[i].workload, 1, 64), 16, 20)
      end
    end
    table.sort(shares)
    assert(shares[7] >= 0.85, table.concat(shares, " "))
  end)

  it("finds contention among callers too few to queue", function()
    assert_follows("waiting hot_row", 0.85, { clients = 32 })
  end)

  it("seeks the total's best in 8 processes, though each could gain by growing", function()
    assert_follows("hot_row waiting reads hot_row", 0.75, { processes = 8 })
    assert_follows("reads sharp_knee waiting", 0.8, { processes = 8, skew = 0.1 })
    assert_follows("hot_row waiting", 0.75, { processes = 8, stagger = 3 })
  end)

  it(
    "brings 8 processes down from a cold start into contention, with slow connects and much noise",
    function()
      local sizes = {}
      for seed = 1, 20 do
        local phase = { workload = W.hot_row, seconds = 20 }
        local rows =
          run({ seed = seed, processes = 8, noise = 0.15, skew = 0.1, connect_time = 0.1, phase })[1]
        sizes[seed] = model.mean(rows, "size", 16, 20)
      end
      table.sort(sizes)
      assert(sizes[17] <= 24, table.concat(sizes, " "))
    end
  )

  it("prefers the smallest size on a plateau, and stays there but for one check a minute", function()
    local rows = run({ noise = 0.02, { workload = W.plateau, seconds = 330 } })[1]
    assert.is_true(model.mean(rows, "size", 31, 330) <= 18)
    assert.is_true(model.mean(rows, "served", 31, 330) >= 0.93 * 2200)
    assert.is_true(model.mean(rows, "resizes", 31, 330) * 300 <= 16)
  end)

  it("meets a rush within seconds, holds still, and gives the connections back", function()
    local _, rush, after = unpack(run {
      { workload = W.waiting, seconds = 30, rate = rate(100) },
      { workload = W.waiting, seconds = 90, rate = rate(3000) },
      { workload = W.waiting, seconds = 30, rate = rate(100) },
    })
    assert.is_true(rush[6].served > 0 and rush[6].queue < 50)
    assert.is_true(model.mean(rush, "resizes", 31, 90) * 60 <= 2)
    assert.is_true(after[25].size <= 4)
  end)

  it("holds or shrinks while the database is stalled or failing, and then carries on", function()
    for seed = 1, 5 do
      for _, trouble in ipairs { { workload = W.stalled }, { workload = W.waiting, failing = true } } do
        trouble.seconds, trouble.rate = 20, rate(3000)
        local steady = { workload = W.waiting, seconds = 20, rate = rate(500) }
        local before, during, after = unpack(run {
          seed = seed,
          steady,
          trouble,
          { workload = W.waiting, seconds = 20, rate = rate(3000) },
        })
        assert.is_true(largest(during, "size") <= before[20].size)
        assert.is_true(after[20].served > 0 and after[20].queue < 50)
      end
    end
  end)

  it("stays within the server's free connections", function()
    local rows = run({ max_connections = 30, { workload = W.waiting, seconds = 80 } })[1]
    assert.is_true(largest(rows, "size") <= 30 and rows[80].size >= 25)
  end)

  it("steps back when the server refuses connections", function()
    local pool = assert(testing.pool(adaptive(), { max = 40 }))
    pool:run(10, { concurrency = 25, waiting = 100, wait_p50 = 1, connect_errors = 1 })
    assert.same({ 25, "the server refuses more connections" }, { pool.max, pool.reason })
  end)

  it("keeps to a range that is narrowed in the middle of a search", function()
    for second = 1, 20 do
      for _, range in ipairs { { min = 2, limit = 3 }, { min = 40, limit = 64 } } do
        local pool = assert(testing.pool(policy.adaptive(), { interval = 0.25 }))
        pool:run(second, crowded(W.sharp_knee))
        pool.configured.min, pool.limit, pool.max = range.min, range.limit, math.min(pool.max, range.limit)
        for _ = 1, 40 do
          local max = assert(pool:step(crowded(W.sharp_knee))).max
          assert(max >= range.min and max <= range.limit, ("%d after %d s"):format(max, second))
        end
        pool.configured.min, pool.limit = 2, 64
        pool:run(150, crowded(W.sharp_knee))
        assert(W.sharp_knee(pool.max) >= 0.7 * W.sharp_knee(21), ("%d after %d s"):format(pool.max, second))
      end
    end
  end)

  it("is not misled by a lease that ended in a sample with no busy time", function()
    local pool = assert(testing.pool(adaptive()))
    pool:run(3):step { throughput = 1, concurrency = 0 }
    pool:run(60, crowded(W.sharp_knee))
    assert(W.sharp_knee(pool.max) >= 0.7 * W.sharp_knee(21), pool.reason)
  end)

  it("takes a sample that has only some of the fields", function()
    local decide, max = adaptive(), 10
    for time = 1, 30 do
      max = decide({ time = time, max = max, utilization = 1, waiting = 50, throughput = max * 100 }).max
    end
    assert.equal(64, max)
  end)
end)
