local access = require "cistern.monitor.access"
local diagnose = require "cistern.monitor.diagnosis"
local symptoms = require "cistern.monitor.symptoms"
local unicode = require "cistern.output.unicode"

local function client(name, busy, waiting, acquired)
  return {
    name = name,
    busy = busy,
    waiting = waiting,
    acquired = acquired,
    hold_seconds = (acquired - busy) / 1000,
  }
end

-- A full pool whose callers wait, with statements as quick as ever.
local function crowded(changes, silent)
  local buckets = {}
  for index = 1, 40 do
    buckets[index] = index == 40 and 1000 or 0
  end
  local pool = {
    warmed = true,
    busy = 4,
    idle = 0,
    connecting = 0,
    total = 4,
    max = 4,
    limit = 8,
    waiting = 9,
    oldest_wait = 0.5,
    waiting_at_cap = 0,
    waiting_for_key = 0,
    reserved = 0,
    room = 0,
    override_left = 0,
    processes = 1,
    lately = { statements = 100, failed = 0 },
    acquired = 1000,
    query = { buckets = buckets },
    recent = { timeout_rate = 0, rejection_rate = 0, wait_p99 = 0, query_p50 = 0.001 },
    clients = { client("web", 4, 9, 990) },
    connections = {},
    kinds = {},
    keys = {},
  }
  for name, value in pairs(changes) do
    (pool.recent[name] and pool.recent or pool)[name] = value
  end
  pool.asked_max = pool.asked_max or pool.max
  pool.waiting_for = pool.waiting_for or symptoms.waiting_for(pool)
  local rates = { timeout_rate = 0, rejection_rate = pool.recent.rejection_rate, busy = pool.busy }
  pool.refused_for = symptoms.refused_for(pool, { rates = rates, by_rules = pool.by_rules })
  return diagnose(pool, silent or {})
end

describe("the diagnosis", function()
  local stuck, unused = { held_for = 5, idle_for = 0, running = true }, { held_for = 5, idle_for = 4 }
  local function work(name, busy, waiting)
    local figures =
      { name = name, key = name, busy = busy, waiting = waiting, throughput = 5, refusal_rate = 0 }
    figures.is_full = busy >= 2
    return figures
  end
  local function locks(longest, blocker)
    blocker.pid, blocker.blocked, blocker.blocked_ours = 77, 4, blocker.blocked_ours or 4
    blocker.lock, blocker.relation = blocker.lock or "relation", "stock"
    blocker.blocking_for = longest
    return { longest = longest, blockers = { blocker } }
  end
  local jam = { work("update stock", 3, 9), work("browse", 0, 0) }
  local migration = locks(5, { application = "psql", state = "idle in transaction", age = 12 })
  local hot_row = locks(0.1, { ours = true, age = 2, lock = "transactionid" })
  for _, case in ipairs {
    {
      { busy = 3, idle = 1, room = 1, kinds = jam, locks = hot_row },
      "warning",
      "kind",
      "the kind 'update stock' holds 3 of the 3 busy connections, with 9 of the 9 waiters. 1 idle connection is left "
        .. "for quicker work. On the server, 4 of "
        .. "this application's sessions wait for a row of stock.",
    },
    { { kinds = { work("alone", 4, 9) } }, "warning", "pool", "at its max" },
    {
      { kinds = { work("a", 2, 5), work("b", 2, 4) }, keys = { work("k", 1, 8) } },
      "warning",
      "pool",
      "its max",
    },
    {
      { kinds = jam, connections = { stuck, stuck } },
      "warning",
      "database",
      "second. The kind 'update stock'",
    },
    {
      { busy = 2, total = 2, kinds = jam, keys = { work("sku\27[2J", 2, 9) }, query_p50 = 0.2 },
      "warning",
      "key",
      "the key 'sku\\x1B[2J' is held to 2 connections by max_per_key",
    },
    {
      { idle = 1, keys = { work(nil, 2, 4), work(nil, 2, 4) } },
      "warning",
      "key",
      "the token) and 1 more are",
    },
    {
      { locks = migration, connections = { stuck, stuck } },
      "warning",
      "database",
      "backend 77 (psql, idle in transaction, begun 12 s ago) holds a lock on stock, and 4 sessions wait",
    },
    {
      { locks = locks(5, { ours = true, age = 9, idle_for = 8 }) },
      "warning",
      "client",
      "(this application's",
    },
    { { locks = locks(5, { age = 9, blocked_ours = 0 }) }, "warning", "pool", "its max, 4 connections." },
    {
      { oldest_wait = 0, locks = migration, connections = { stuck } },
      "warning",
      "database",
      "Statements wait",
    },
    { {}, "warning", "pool", "at its max, 4" },
    { { limit = 4, rejection_rate = 3 }, "critical", "pool", "refused: the pool is at its limit" },
    { { max = 6, total = 5, connecting = 1 }, "warning", "pool", "opens more" },
    {
      { clients = { client("reports", 3, 9, 5) } },
      "warning",
      "client",
      "'reports' holds 3 of the 4",
    },
    { { connections = { unused, unused } }, "warning", "client", "held and not used" },
    {
      { busy = 1, idle = 3, waiting = 0, rejection_rate = 1 },
      "warning",
      "recovered",
      "were refused a moment ago",
    },
    {
      { busy = 0, idle = 4, waiting = 0, oldest_wait = 0, wait_p99 = 2 },
      "warning",
      "recovered",
      "up to 2 s",
    },
    {
      { busy = 3, idle = 1, waiting = 0, rejection_rate = 9 },
      "critical",
      "pool",
      "refused: the pool is at its max",
    },
    { { busy = 3, idle = 1, reserved = 1 }, "warning", "reserve", "1 connection is reserved" },
    {
      { waiting_at_cap = 9, kinds = jam },
      "warning",
      "rule",
      "'update stock' is held to 3 connections by a client rule",
    },
    { { waiting_for_key = 9 }, "warning", "key", "max_per_key holds back 9 of the 9" },
    {
      { asked_max = 8, fleet = { share = 4 }, connections = { stuck, stuck } },
      "warning",
      "pool",
      "share of the budget, 4 connections of the 8 that it may ask for. 2 connections have been busy",
    },
    { { fleet = { share = 4 } }, "warning", "pool", "the pool is at its max, 4 connections" },
    { { override_left = 9 }, "warning", "pool", "the max of an override" },
    {
      { max = 8, idle = 4, processes = 2, waiting_for = { max = 9 } },
      "warning",
      "pool",
      "a worker is at its max",
    },
    { { clients = { client("web", 4, 0, 990) } }, "warning", "client", "'web' holds 4 of the 4" },
    {
      { clients = { client("etl", 4, 9, 4) }, acquired = 4, connections = { stuck, stuck } },
      "warning",
      "client",
      "'etl' holds 4 of the 4",
    },
    { { clients = { client("", 4, 0, 4) } }, "warning", "pool", "is at its max, 4" },
    {
      { waiting = 0, oldest_wait = 0, connections = { unused, unused, unused, unused } },
      "warning",
      "client",
      "No connection is free",
    },
    {
      { paused = true, rejection_rate = 1 },
      "critical",
      "operator",
      "paused, with 9 waiting, and callers are being refused",
    },
    { { paused = true, down = true }, "critical", "database", "and the pool is paused" },
    {
      { oldest_wait = 0, lately = { statements = 100, failed = 4, code = "23505" } },
      "warning",
      "statement",
      "4 of the latest 100 statements failed, the last with 23505, a violated constraint.",
    },
    {
      { oldest_wait = 0, lately = { statements = 1000, failed = 4, code = "23505" } },
      "ok",
      nil,
      "get connections",
    },
    {
      { oldest_wait = 0, policy = { hash = "ab", error = "line 3", edit_failed = true } },
      "warning",
      "policy",
      "the old script still runs: line 3",
    },
    {
      { oldest_wait = 0, record_error = "disk full" },
      "warning",
      "recording",
      "not being written: disk full",
    },
    { { connections = { stuck, stuck } }, "warning", "database", "over a second" },
    { { query_p50 = 0.2 }, "warning", "database", "take 200 ms" },
    {
      { query_p50 = 0.2, connections = { { held_for = 0.1, running = true, statement_mean = 0.002 } } },
      "warning",
      "database",
      "against the usual",
    },
    { { max = 6, last_error = "too many clients" }, "warning", "database", "too many clients" },
    { { down = true, last_error = "refused" }, "critical", "database", "refused" },
    { { oldest_wait = 0, policy = { error = "line 3" } }, "warning", "policy", "line 3" },
    { { oldest_wait = 0 }, "ok", nil, "without delay" },
  } do
    it("says: " .. case[4], function()
      local found = crowded(case[1])
      assert.same({ case[2], case[3] }, { found.level, found.cause })
      assert.matches(case[4], found.message, 1, true)
    end)
  end

  it("leads with the worst, and hides nothing else behind it", function()
    local found = crowded(
      { leaked = 1, policy = { error = "line 3" }, lately = { statements = 9, failed = 9, code = "42P01" } },
      { { pid = 7, state = "running", silent_for = 1.2 } }
    )
    local causes = { found.cause }
    for index, finding in ipairs(found.also) do
      causes[index + 1] = finding.cause
    end
    assert.same({ "statement", "pool", "policy", "client", "worker" }, causes)
  end)

  it("does not let a client that is turned away hide a queue", function()
    local found = crowded { rejection_rate = 2, by_rules = { rate = 2 }, refused_client = "bot" }
    assert.equal("Callers are being refused: a client rule refuses the client 'bot'.", found.message)
    assert.equal("Callers are waiting: the pool is at its max, 4 connections.", found.also[1].message)
  end)

  it("takes refusals for bursts only if no queue, outage or pause stood between them", function()
    local function is_lull(stats)
      return symptoms.is_lull(stats, { rates = { timeout_rate = 0, rejection_rate = 9 } })
    end
    assert.is_true(is_lull { waiting = 0 })
    assert.is_false(is_lull { waiting = 3 })
    assert.is_false(is_lull { waiting = 0, down = true })
    assert.is_false(is_lull { waiting = 0, paused = true })
  end)

  it("remembers the failures of a quiet pool for some seconds, and those of a busy one for one", function()
    local function failed_after(seconds, rate)
      local marks, stats = {}, { queries = 5, errors = 5 }
      symptoms.mark(marks, stats, 0)
      for second = 1, seconds do
        stats.queries = stats.queries + rate
        symptoms.mark(marks, stats, second)
      end
      return symptoms.lately(marks, stats).failed
    end
    assert.same({ 5, 0, 0 }, { failed_after(10, 0), failed_after(25, 0), failed_after(1, 50) })
  end)
end)

describe("text on its way out", function()
  it("keeps UTF-8, and spells out overlong forms, surrogates and cut characters", function()
    assert.equal("é中😀", unicode.valid "é中😀")
    assert.equal(
      "\\xC0\\x80 \\xED\\xA0\\x80 \\xE4\\xB8 é\\x80",
      unicode.valid "\192\128 \237\160\128 \228\184 é\128"
    )
  end)

  it("loses addresses, and keeps times and names", function()
    local given = "ip:10.0.0.1:80 [::ffff:1.2.3.4] 2001:db8:0:0:0:0:0:1 at 23:50:00 App::Feed v1.2"
    assert.equal(
      "ip:(address):80 [(address)] (address) at 23:50:00 App::Feed v1.2",
      access.without_addresses(given)
    )
  end)
end)
