-- Turns a scene into the figures of a sample that a real pool could give. What the scene leaves out is made to
-- agree with it, and what it asks for gives way where it cannot be: so a script that guards a division, or looks
-- for the kind that is waiting, is not failed by a sample that would never come.
local shape = require("cistern.policy.shape").of
local tables = require "cistern.base.tables"

local ceil, max, min = math.ceil, math.max, math.min

local figures = {}

figures.STATEMENT = "select * from items where id = ?"

local USUAL_HOLD, USUAL_RATE, LEAST = 0.01, 10, 0.001
local MOST_KINDS = 32 -- names, after which a client need not be a kind
local CLIENT, KIND = tables.keys(shape.client.fields), tables.keys(shape.kind.fields)
local VERBS =
  { select = true, insert = true, update = true, delete = true, merge = true, with = true, call = true }
local ADDED_UP = { "arrival_rate", "throughput", "concurrency", "busy", "waiting", "timeouts", "rejected" }

-- For the pool, a kind or a key. Nothing has a hold time or a wait unless some call ended.
local function settle(given, room)
  local w, hold = tables.copy(given), given.hold_mean or given.hold_p50
  local held = given.concurrency or given.busy
  w.throughput = given.throughput
    or given.arrival_rate
    or held and held / max(hold or USUAL_HOLD, LEAST)
    or USUAL_RATE
  w.throughput = hold == 0 and 0 or w.throughput
  w.hold_mean = w.throughput > 0 and (hold or USUAL_HOLD) or 0
  w.arrival_rate = given.arrival_rate or w.throughput
  w.concurrency = min(held or w.throughput * w.hold_mean, room)
  w.busy = min(given.busy or ceil(w.concurrency), room)
  w.concurrency = (w.throughput > 0 or w.busy > 0) and max(w.concurrency, LEAST) or w.concurrency
  w.waiting = given.waiting or (given.oldest_wait or 0) > 0 and 1 or 0
  w.wait_p99 = w.throughput > 0 and max(given.wait_p99 or 0, given.wait_p50 or 0, given.wait_mean or 0) or 0
  w.wait_mean = min(given.wait_mean or w.wait_p99 / 2, w.wait_p99)
  for name in ("timeouts rejected violations refused"):gmatch "%S+" do
    w[name] = given[name] or 0
  end
  if w.timeouts + w.rejected > 0 and w.arrival_rate == 0 then
    w.arrival_rate = w.timeouts + w.rejected
  end
  w.mixed = given.mixed or false
  return w
end

local function is_client(name)
  return not (VERBS[name:lower():match "^(%a+) " or ""] or name:find "%.lua:%d+$")
end

-- What the pool does beyond its named work is a statement's, so that the kinds add up to it. Where nothing ends in
-- the pool, nothing does in any of them.
local function add_work(s, named, given, room)
  local sum, is_empty = {}, not (next(named) or next(given))
  local stall = (given.throughput == 0 or given.hold_mean == 0) and { hold_mean = 0 } or {}
  for _, name in ipairs(tables.keys(named)) do
    local w = settle(tables.merge(named[name], stall), max(room - (sum.busy or 0), 0))
    s.kinds[name] = tables.pick(w, KIND)
    s.clients[name] = is_client(name) and tables.pick(w, CLIENT) or nil
    for _, field in ipairs(ADDED_UP) do
      sum[field] = (sum[field] or 0) + w[field]
    end
    sum.held, sum.wait_p99 = (sum.held or 0) + w.hold_mean * w.throughput, max(sum.wait_p99 or 0, w.wait_p99)
  end
  local whole, rest = settle(is_empty and { throughput = 0 } or given, room), {}
  for _, field in ipairs(ADDED_UP) do
    rest[field] = max(whole[field] - (sum[field] or 0), 0)
  end
  rest.hold_mean, rest.wait_p99 = whole.hold_mean > 0 and whole.hold_mean or nil, whole.wait_p99
  rest = settle(rest, max(room - (sum.busy or 0), 0))
  for _, field in ipairs(ADDED_UP) do
    s[field] = (sum[field] or 0) + rest[field]
    s.kinds[figures.STATEMENT] = rest[field] > 0 and tables.pick(rest, KIND) or s.kinds[figures.STATEMENT]
  end
  s.concurrency = min(s.concurrency, room)
  local mean = s.throughput > 0 and ((sum.held or 0) + rest.hold_mean * rest.throughput) / s.throughput or 0
  s.hold_mean = mean > 0 and given.hold_mean and rest.hold_mean > 0 and given.hold_mean or mean
  s.hold_p50 = mean > 0 and max(given.hold_p50 or s.hold_mean, LEAST / 10) or 0
  s.wait_p99 = max(sum.wait_p99 or 0, whole.wait_p99)
  s.wait_p50 = min(given.wait_p50 or s.wait_p99 / 2, s.wait_p99)
end

local function key_of(given, index, room)
  local key = tables.pick(settle(tables.merge({ busy = 1 }, given), room), tables.keys(shape.key.fields))
  key.key = given.key or ("item " .. index)
  return key
end

-- The server tells all of a session's activity or none, and nothing of a prepared transaction.
local function blocker_of(given)
  local b = tables.copy(given)
  b.blocked = max(given.blocked or 1, given.blocked_ours or 0, 1)
  b.relation = given.relation or (given.lock or "relation") == "relation" and "items" or nil
  if given.pid == 0 or given.state == "prepared" then
    b = tables.pick(b, { "blocked", "blocked_ours", "blocking_for", "lock", "mode", "relation" })
    return tables.merge(b, { pid = false, state = "prepared" })
  end
  b.user, b.application = given.user or "app", given.application or given.ours and "default" or nil
  if given.state or given.age or given.idle_for or given.statement then
    b.state, b.statement = given.state or "idle in transaction", given.statement or "lock table items"
    b.idle_for = b.state ~= "active" and (given.idle_for or 0) or nil
    b.age = b.state ~= "idle" and (given.age or max(b.idle_for or 0, given.blocking_for or 1)) or nil
  end
  return b
end

local function locks_of(given, blockers)
  local locks, blocked = { longest = given.longest, blockers = tables.map(blockers, blocker_of) }, 0
  if not locks.blockers[1] and (given.waiting or given.longest or 0) > 0 then
    locks.blockers[1] = blocker_of { blocked = given.waiting }
  end
  for _, blocker in ipairs(locks.blockers) do
    blocked = blocked + blocker.blocked
    locks.longest = locks.longest and max(locks.longest, blocker.blocking_for or blocker.age or 0)
  end
  locks.waiting, locks.longest = max(given.waiting or 0, blocked), blocked > 0 and locks.longest or nil
  return locks
end

---A worker pool's figures.
---@param given table
---@param pool cistern.TestPool
---@return table
function figures.workers(given, pool)
  local most, decided = pool.configured.workers.max, pool.settings.workers or {}
  local size = decided.max or most
  local used = min(given.utilization or (given.active or 0) / size, 1)
  local active = min(given.active or ceil(size * used), size)
  local threads = max(min(given.threads or active + (given.idle or size), size), active)
  local throughput = given.run_mean == 0 and 0
    or given.throughput
    or max(active, given.run_mean and 1 or 0) * 10
  local queued = given.queued or (given.oldest_wait or 0) > 0 and 1 or 0
  return {
    min = min(decided.min or 0, size),
    max = size,
    limit = max(most, size),
    threads = threads,
    active = active,
    idle = threads - active,
    queued = queued,
    oldest_wait = queued > 0 and max(given.oldest_wait or 1, LEAST) or 0,
    utilization = max(used, active / size, throughput > 0 and LEAST or 0),
    throughput = throughput,
    run_mean = throughput > 0 and (given.run_mean or 0.1) or 0,
    wait_p99 = given.wait_p99 or 0,
    rejected = given.rejected or 0,
    failed = given.failed or 0,
  }
end

---A member's view of the budget.
---@param given table
---@param pool cistern.TestPool
---@param processes? integer
---@return { members: integer, total: integer, share: integer }
function figures.fleet(given, pool, processes)
  local total = max(given.total or pool.settings.budget.total, 1)
  local members = max(given.members or processes or 1, 1)
  return {
    members = members,
    total = total,
    share = max(min(given.share or math.floor(total / members), total), 1),
  }
end

-- Each part of a scene, as tables of fields. Those of `work` are by name, and `key`, `blocker` and `replica` are lists.
local function group(scene)
  local parts = { pool = {}, work = {}, key = {}, blocker = {}, replica = {} }
  for _, fact in ipairs(scene) do
    parts[fact.part] = parts[fact.part] or {}
    local into = parts[fact.part]
    if fact.name then
      for index = 1, type(fact.name) == "number" and fact.name or 0 do
        into[index] = into[index] or {}
      end
      into[fact.name] = into[fact.name] or {}
      into = into[fact.name]
    end
    if fact.field then
      into[fact.field] = fact.value
    end
  end
  for index = 1, parts.crowd and parts.crowd.size or 0 do
    parts.work["client-" .. index] = {}
  end
  return parts
end

local PASSED =
  { "down", "paused", "overridden", "failed", "errors", "opened", "connect_errors", "server", "peers" }

---@param scene cistern.check.Scene
---@param pool cistern.TestPool
---@param processes? integer
---@return table
function figures.of(scene, pool, processes)
  local parts = group(scene)
  local given, s = parts.pool, { kinds = {}, clients = {}, keys = {} }
  s = tables.merge(s, tables.pick(given, PASSED))
  s.max = given.overridden and min(max(given.max or pool.limit, pool.max), pool.limit) or pool.max
  given.concurrency = given.concurrency or given.utilization and given.utilization * s.max
  for index, key in ipairs(parts.key) do
    s.keys[index] = key_of(key, index, s.max)
    given.busy, given.waiting =
      max(given.busy or 0, s.keys[index].busy), max(given.waiting or 0, s.keys[index].waiting)
  end
  add_work(s, parts.work, given, s.max)
  if parts.crowd and parts.crowd.size > MOST_KINDS then
    s.clients["client-0"] = tables.pick(settle({ throughput = 0 }, 0), CLIENT)
  end
  s.utilization = s.concurrency / s.max
  s.connecting = min(given.connecting or 0, s.max - s.busy)
  s.total =
    max(given.total or given.idle and given.idle + s.busy + s.connecting or pool.min, s.busy + s.connecting)
  s.total = min(s.total, s.max)
  s.idle = s.total - s.busy - s.connecting
  s.oldest_wait = s.waiting > 0 and max(given.oldest_wait or 0.5, LEAST) or 0
  s.delayed = s.throughput > 0 and max(given.delayed or 0, s.wait_p99 > 0 and 1 or 0) or 0
  s.connect_time = given.connect_time or next(s.kinds) and 0.02 or 0
  s.locks = (parts.locks or parts.blocker[1]) and locks_of(parts.locks or {}, parts.blocker) or nil
  s.replicas = tables.map(parts.replica, function(replica)
    return tables.merge(replica, { max = replica.max and max(replica.max, 1) })
  end)
  s.workers = pool.configured.workers and figures.workers(parts.workers or {}, pool)
  s.fleet = pool.configured.budget and figures.fleet(parts.fleet or {}, pool, processes)
  return s
end

return figures
