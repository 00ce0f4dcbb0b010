-- The simulator's model of mixed work, against figures that can be worked out by hand.
local night = require "spec.support.night"
local process = require "spec.support.process"
local tables = require "cistern.base.tables"

local ROOMY = { min = 32, max = 32 }
-- Keeps the database's figures apart from the queue's: everyone is served or refused at once.
local NO_QUEUE = { min = 8, max = 8, max_waiting = 0 }

local function near(expected, actual, share)
  assert.near(expected, actual, expected * (share or 0.03))
end

local function policy_of(body)
  return process.file("policy.lua", "return function(s)\n" .. body .. "\nend")
end

local function logs(outcome)
  local lines = {}
  for _, note in ipairs(outcome.notes) do
    lines[#lines + 1] = note.kind == "log" and note.text or nil
  end
  return lines
end

describe("simulated kinds", function()
  local BROWSE = { name = "browse", rate = { [0] = 10, [20] = 100, [40] = 0 }, hold = 0.004, variation = 0 }
  local REPORT = { name = "report", rate = { [30] = 1 }, hold = 2, variation = 0 }

  it("each have their own traffic and hold time", function()
    local outcome = night.run { pool = ROOMY, kinds = { BROWSE, REPORT } }
    local browse, report = outcome.kinds.browse, outcome.kinds.report
    assert.same({ 2200, 2200, 30, 30 }, { browse.requests, browse.served, report.requests, report.served })
    assert.same({ 2230, 2230, 0 }, { outcome.requests, outcome.served, outcome.refused })
    near(0.004, browse.latency_p99)
    near(2, report.latency_p99)
    near(10, outcome.periods[10].arrivals, 0.9)
    near(100, outcome.periods[30].arrivals, 0.3)
  end)

  it("add up the parts that have one name, percentiles included, and a lock stops them all", function()
    local kinds = {}
    for i = 1, 1000 do
      kinds[i] = { name = "order", rate = 0.1, hold = i <= 900 and 0.01 or 0.1, variation = 0 }
    end
    local order = night.run({ pool = ROOMY, kinds = kinds }).kinds.order
    assert.same({ 6000, 6000 }, { order.requests, order.served })
    near(0.01, order.latency_p50, 0.25)
    near(0.1, order.latency_p99)
    near(6000 * 0.019, order.busy_seconds)
    local locks = { { at = 0, duration = 60, kinds = { "order" } } }
    assert.is_true(night.run({ pool = NO_QUEUE, kinds = kinds, locks = locks, duration = 50 }).served <= 8)
  end)

  it("go to the processes by their weights", function()
    local outcome = night.run {
      duration = 11,
      processes = 3,
      process_weights = { 8, 0, 2 },
      kinds = { { name = "browse", rate = 1000, hold = 0.001 } },
      policy_interval = 10,
      policy = policy_of "print(s.arrival_rate)",
    }
    near(800, tonumber(logs(outcome)[1]))
  end)

  it("lose their connections to a rule that says to revoke", function()
    local function reports(action)
      return night.run({
        duration = 10,
        pool = { clients = { reports = { max = 1, on_violation = action } } },
        kinds = { { name = "report", client = "reports", rate = 1, hold = 40, variation = 0 } },
      }).kinds.report
    end
    near(40, reports("refuse").busy_seconds)
    assert.equal(0, reports("refuse").failure_p99)
    local revoked = reports "revoke"
    assert.same({ 1, 9 }, { revoked.served, revoked.rejected }) -- nobody follows the last
    assert.is_true(revoked.latency_p50 > 30 and revoked.failure_p99 < 10)
  end)

  it("give the same outcome for the same seed", function()
    local busy = {
      pool = { max = 8, query_timeout = 1 },
      processes = 3,
      kinds = {
        { name = "browse", rate = 100, hold = 0.01, network = 0.002 },
        { name = "order", rate = 60, hold = 0.05, keys = 2, locks_row = true, contention = 0.02 },
      },
      locks = { { at = 10, duration = 3, kinds = { "browse" } } },
    }
    assert.same(night.run(busy), night.run(busy))
    assert.not_same(night.run(busy), night.run(busy, { seed = 2 }))
  end)

  it("share the server's capacity, of which the network takes none", function()
    local function served(network)
      local kind = { name = "read", rate = 2000, hold = 0.01, network = network, variation = 0 }
      local database = { capacity = 1, contention = 0 }
      return night.run({ duration = 10, pool = NO_QUEUE, database = database, kinds = { kind } }).served
    end
    near(1000, served(0))
    near(2000, served(0.005))
    near(8000 * 0.92, served(0.01), 0.05) -- Erlang's loss formula: 8 connections, offered 20, carry 7.4
  end)

  it("are held to the pool's rules, by name, and to their own acquire_timeout", function()
    local kinds = {
      { name = "report", client = "reports", rate = 5, hold = 1, variation = 0, acquire_timeout = 0.2 },
      { name = "browse", rate = 50, hold = 0.01 },
    }
    local outcome = night.run { pool = { max = 8, clients = { reports = { max = 1 } } }, kinds = kinds }
    assert.is_true(outcome.kinds.report.served <= 60)
    near(0.2, outcome.kinds.report.failure_p99)
    assert.equal(0, outcome.kinds.browse.refused)
  end)

  it("show a policy every client, and can give each caller a name", function()
    local outcome = night.run {
      duration = 4,
      kinds = { { name = "browse", client = "user", numbers_clients = true, rate = { [0] = 100, [1] = 0 } } },
      policy_interval = 2,
      policy = policy_of [[
        local count = 0
        for _ in pairs(s.clients) do count = count + 1 end
        print(count, s.clients["user 100"] ~= nil)]],
    }
    assert.matches("^100%s+true$", logs(outcome)[1])
  end)

  it("are refused with the field that is wrong", function()
    local function refuses(message, kind, more)
      assert.error_matches(function()
        night.run({ kinds = { tables.merge({ name = "order", rate = 1, hold = 0.01 }, kind) } }, more or {})
      end, message)
    end
    refuses("order: network must be a number from 0.* to 0.01", { network = 0.02 })
    refuses("order: locked_network must be", { locked_network = 0.001 })
    refuses("order: hold must be a number", { hold = "10ms" })
    refuses("order: keys must be at least 1", { locks_row = true })
    refuses("order: client must be a name", { numbers_clients = true })
    refuses("kind 1: name must be a name of 1 to 63 bytes", { name = ("x"):rep(64) })
    refuses("slowdown 1: factor must be", {}, { slowdowns = { { duration = 1 } } })
    refuses("process_weights must be as many as processes", {}, { process_weights = { 1, 2 } })
    refuses(
      "lock 1: each of kinds must be a kind's name",
      {},
      { locks = { { duration = 1, kinds = { "x" } } } }
    )
    refuses("lock 1: duration must be", {}, { locks = { { kinds = { "order" } } } })
    refuses("maximum", {}, { pool = { clients = { order = { maximum = 1 } } } })
  end)
end)

describe("simulated rows", function()
  local ORDER = { name = "order", rate = 2000, hold = 0.02, variation = 0, keys = 1, locks_row = true }

  local function orders(...)
    local kinds = tables.map({ ... }, function(changes)
      return tables.merge(ORDER, changes)
    end)
    return night.run { duration = 10, pool = NO_QUEUE, kinds = kinds }
  end

  it("serve one writer at a time, while the others hold their connections", function()
    local outcome = orders {}
    near(500, outcome.served)
    near(8 * 0.02, outcome.kinds.order.latency_p99)
    near(7 * 10, outcome.kinds.order.lock_seconds)
    assert.equal(0, orders({ keys = 1e9 }).kinds.order.lock_seconds)
  end)

  it("are shared by the kinds of one table", function()
    near(500, orders({ table = "stock" }, { name = "refund", table = "stock" }).served)
    near(950, orders({}, { name = "refund" }).served, 0.06)
  end)

  it("stay locked across only the part of the network that is said to", function()
    near(2000, orders({ network = 0.015 }).served)
    near(1000, orders({ network = 0.015, locked_network = 0.005 }).served)
  end)

  it("lose throughput to their waiters", function()
    near(500 / 1.6, orders({ contention = 0.1 }).served) -- six wait as each takes the lock
  end)
end)

describe("a simulated table lock", function()
  local LOCKED = {
    duration = 20,
    pool = { min = 64, max = 64 },
    kinds = { { name = "order", rate = 5, hold = 0.01 }, { name = "browse", rate = 5, hold = 0.01 } },
    locks = { { at = 5, duration = 4, kinds = { "order" } }, { at = 8, duration = 3, kinds = { "order" } } },
  }

  it("stalls its kinds until it ends, and no others", function()
    local outcome = night.run(LOCKED)
    assert.equal(200, outcome.served)
    near(6, outcome.kinds.order.latency_p99, 0.1)
    assert.is_true(outcome.periods[11].busy > 15 and outcome.periods[13].busy < 1)
    assert.is_true(outcome.kinds.browse.latency_p99 < 0.05)
  end)

  it("is cut short by the query_timeout of the pool, a policy or the kind", function()
    local own = tables.merge(LOCKED.kinds[1], { query_timeout = 0.5 })
    for _, change in ipairs {
      { pool = { min = 64, max = 64, query_timeout = 0.5 } },
      { policy = policy_of "return { query_timeout = 0.5 }" },
      { kinds = { own } },
    } do
      local outcome = night.run(LOCKED, change)
      local order = outcome.kinds.order
      near(5.5 * 5, order.query_timeouts, 0.4)
      assert.equal(100, order.served + order.query_timeouts)
      near(0.5, order.failure_p99)
      assert.equal(64, outcome.opened)
    end
  end)
end)

describe("a simulated database", function()
  local KINDS = {
    { name = "order", rate = 20, hold = 0.01, variation = 0 },
    { name = "browse", rate = 20, hold = 0.01, network = 0.005, variation = 0 },
  }

  it("stalls for every kind under a lock that names none", function()
    local outcome = night.run { pool = NO_QUEUE, kinds = KINDS, locks = { { at = 10, duration = 30 } } }
    near(600, outcome.kinds.order.refused, 0.1)
    near(600, outcome.kinds.browse.refused, 0.1)
  end)

  it("slows the kinds that a slowdown names, by the product of those in force", function()
    local slowdowns = { { at = 0, duration = 30, factor = 3, kinds = { "browse" } } }
    for i = 0, 599 do
      slowdowns[#slowdowns + 1] = { at = i / 10, duration = 0.1, factor = 2 }
    end
    local kinds = night.run({ pool = ROOMY, kinds = KINDS, slowdowns = slowdowns }).kinds
    near(1200 * 0.02, kinds.order.busy_seconds)
    near(600 * 0.06 + 600 * 0.02, kinds.browse.busy_seconds, 0.05)
  end)

  it("slows what is under way, and lets it go on at full speed afterwards", function()
    for _, network in ipairs { 0, 10 } do
      local kind = { name = "scan", rate = { [0] = 1, [1] = 0 }, hold = 10, network = network, variation = 0 }
      local slowdowns = { { at = 2, duration = 20, factor = 1000 } }
      near(29.98, night.run({ kinds = { kind }, slowdowns = slowdowns }).kinds.scan.busy_seconds, 0.001)
    end
  end)
end)

describe("simulated callers that retry", function()
  local function orders(retries, backoff_factor)
    local order = { name = "order", rate = { [10] = 100, [11] = 0 }, hold = 0.001, variation = 0 }
    return night.run({
      pool = NO_QUEUE,
      kinds = { tables.merge(order, { retries = retries, backoff = 1, backoff_factor = backoff_factor }) },
      locks = { { at = 10, duration = 6 } },
    }).kinds.order
  end

  it("count once, by their last attempt", function()
    local order = orders(3)
    assert.same({ 100, 8, 92, 100 + 3 * 92 }, { order.requests, order.served, order.refused, order.attempts })
    near(3, order.failure_p50, 0.2)
  end)

  it("outlast a stall by backing off, which is part of their wait", function()
    local order = orders(3, 4)
    assert.same({ 100, 0 }, { order.served, order.refused })
    assert.is_true(order.wait_p50 > 5 and order.latency_p50 > 5)
  end)
end)

describe("a simulated query_timeout", function()
  it("frees the server of a running request", function()
    local outcome = night.run {
      pool = { max = 8, query_timeout = 0.1 },
      database = { capacity = 1, contention = 0 },
      kinds = { { name = "scan", rate = 1, hold = 1000 }, { name = "read", rate = 10, hold = 0.001 } },
    }
    assert.same({ 60, 600 }, { outcome.kinds.scan.query_timeouts, outcome.kinds.read.served })
  end)

  it("passes a row on, whether it ends the holder or a waiter", function()
    local row = { table = "stock", keys = 1, locks_row = true, variation = 0 }
    local outcome = night.run {
      pool = ROOMY,
      kinds = {
        tables.merge(row, { name = "stuck", rate = { [0] = 1, [1] = 0 }, hold = 1000, query_timeout = 10 }),
        tables.merge(row, { name = "hasty", rate = { [2] = 5, [8] = 0 }, hold = 0.001, query_timeout = 1 }),
        tables.merge(row, { name = "patient", rate = 1, hold = 0.001 }),
      },
    }
    assert.same({ 31, 60 }, { outcome.query_timeouts, outcome.kinds.patient.served })
  end)
end)

describe("a simulated policy", function()
  it("sees who blocks whom", function()
    local outcome = night.run {
      duration = 11,
      pool = ROOMY,
      kinds = {
        {
          name = "order",
          rate = { [0] = 6, [1] = 0 },
          hold = 100,
          variation = 0,
          keys = 1,
          locks_row = true,
        },
        { name = "browse", rate = { [6] = 3, [7] = 0 }, hold = 0.01 },
      },
      locks = { { at = 6, duration = 10, kinds = { "browse" }, table = "prices" } },
      policy_interval = 10,
      policy = policy_of [[
        print(("%d %.0f"):format(s.locks.waiting, math.ceil(s.locks.longest)))
        for _, b in ipairs(s.locks.blockers) do
          print(("%d %s %s %s %.0f"):format(b.blocked, b.ours, b.lock, b.relation, math.ceil(b.age)))
        end]],
    }
    assert.same({ "8 10", "5 true transactionid order 10", "3 false relation prices 4" }, logs(outcome))
  end)

  it("is told how long a blocker's present waiters have waited, which query_timeout bounds", function()
    local outcome = night.run {
      duration = 11,
      pool = { min = 32, max = 32, query_timeout = 2 },
      kinds = { { name = "browse", rate = 10, hold = 0.01 } },
      locks = { { at = 1, duration = 20, kinds = { "browse" } } },
      policy_interval = 10,
      policy = policy_of [[
        local blocker = s.locks.blockers[1]
        print(("%.0f %.0f"):format(blocker.age, math.ceil(blocker.blocking_for)))]],
    }
    assert.same({ "9 2" }, logs(outcome))
  end)

  it("has each change of a rule or a setting noted, and no repetition", function()
    local outcome = night.run {
      duration = 9,
      kinds = { { name = "browse", rate = 1 } },
      policy_interval = 1,
      policy = policy_of [[
        runs = (runs or 0) + 1
        return ({
          { clients = {} },
          { clients = { a = { max = 1 }, b = { max = 2 } } },
          { clients = { b = { max = 2 }, a = { max = 1 } } },
          { clients = { a = { max = 2 }, b = { max = 1 } } },
          { max = 10 },
          { clients = {} },
          { idle_timeout = 5 },
        })[math.min(runs, 7)] ]],
    }
    local times = tables.map(outcome.notes, function(note)
      return math.floor(note.at + 0.5)
    end)
    assert.same({ 2, 4, 6, 7 }, times)
  end)

  it(
    "is told nothing of locks while it has no connection to ask on, or the server does not answer",
    function()
      local function locks(limit, kinds)
        return logs(night.run {
          duration = 11,
          pool = { max = 4, limit = limit },
          kinds = { { name = "browse", rate = 10, hold = 0.01 } },
          locks = { { at = 1, duration = 20, kinds = kinds } },
          policy_interval = 10,
          policy = policy_of "print(s.locks ~= nil)",
        })[1]
      end
      assert.same({ "true", "false", "false" }, { locks(5, { "browse" }), locks(4, { "browse" }), locks(5) })
    end
  )

  it("is not told that nobody waits for a lock when the model has none", function()
    local kinds = { { name = "browse", rate = 1 } }
    local outcome = night.run { duration = 3, kinds = kinds, policy = policy_of "print(s.locks)" }
    assert.equal("nil", logs(outcome)[1])
  end)
end)
