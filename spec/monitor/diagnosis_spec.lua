local access = require "cistern.monitor.access"
local diagnose = require "cistern.monitor.diagnosis"
local unicode = require "cistern.output.unicode"

-- A full pool whose callers wait, with statements as quick as ever.
local function crowded(changes)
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
    acquired = 1000,
    query = { buckets = buckets },
    recent = { timeout_rate = 0, rejection_rate = 0, wait_p99 = 0, query_p50 = 0.001 },
    clients = { { name = "web", busy = 4, acquired = 990 } },
    connections = {},
    kinds = {},
    keys = {},
  }
  for name, value in pairs(changes) do
    (pool.recent[name] and pool.recent or pool)[name] = value
  end
  return diagnose(pool)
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
      { busy = 3, idle = 1, kinds = jam, locks = hot_row },
      "warning",
      "kind",
      "the kind 'update stock' holds 3 of the 3 busy connections, with 9 of the 9 waiters. On the server, 4 of "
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
      { clients = { { name = "reports", busy = 3, acquired = 5 } } },
      "warning",
      "client",
      "'reports' holds 3 of the 4",
    },
    { { connections = { unused, unused } }, "warning", "client", "held and not used" },
    { { busy = 1, idle = 3, clients = {}, rejection_rate = 1 }, "critical", "client", "beside idle" },
    { { connections = { stuck, stuck } }, "warning", "database", "over a second" },
    { { query_p50 = 0.2 }, "warning", "database", "take 200 ms" },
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
