-- What this process knows of its own pools, in the form in which it is shared and added up.
local core = require "cistern.core"
local json = require "cistern.output.json"
local kind_metrics = require "cistern.monitor.kind_metrics"
local loops = require "cistern.loops"
local metrics = require "cistern.monitor.metrics"
local params = require "cistern.monitor.params"
local pools = require "cistern.pool"
local servers = require "cistern.monitor.servers"
local symptoms = require "cistern.monitor.symptoms"
local tables = require "cistern.base.tables"
local totals = require "cistern.monitor.totals"
local unicode = require "cistern.output.unicode"
local work = require "cistern.monitor.work"
local worker_pools = require "cistern.workers"

---@class cistern.Snapshot
---@field counters { pools: table<string, table>, worker_pools: table<string, table> } they outlive the process
---@field gauges { pools: table<string, table>, worker_pools: table<string, table> }
---@field id? string
---@field pid? integer
---@field slot? integer nginx's number for the worker
---@field state? "running"|"draining"|"stalled"|"gone"
---@field at? number when it was taken, on the monotonic clock
---@field is_silent? boolean it did not answer this look in time
---@field crashed? boolean it is gone, and never said so
---@field current? boolean whether the gauges still hold
---@field outcomes? table<string, table> what came of recent orders, by their number

local ngx = rawget(_G, "ngx")

local snapshot = {}

local KEPT_EVENTS, KEPT_CONNECTIONS, KEPT_STATEMENTS = 32, 128, 20
local SHORTEST_INTERVAL = 0.5
-- A change shows in its own interval's rates, and in the next as the end of a lull.
local INTERVALS_TO_SETTLE = 3
local SLOW_STATEMENT, SLOW_WAIT = 0.25, 0.05

local fields = metrics.fields
local GAUGES, COUNTERS = fields(metrics.POOL, "gauge"), fields(metrics.POOL, "counter")
local HISTOGRAMS = fields(metrics.POOL, "histogram")
local CLIENT_GAUGES, CLIENT_COUNTERS = fields(metrics.CLIENT, "gauge"), fields(metrics.CLIENT, "counter")
local WORKER_GAUGES, WORKER_COUNTERS = fields(metrics.WORKERS, "gauge"), fields(metrics.WORKERS, "counter")

local function pick(from, names)
  local picked = {}
  for _, name in ipairs(names) do
    local value = from[name]
    picked[name] = type(value) == "number" and totals.round(value) or value
  end
  return json.tidy(picked)
end

---@class cistern.PoolMemory what is remembered of one pool between snapshots
---@field name string the pool's, as valid text
---@field events cistern.core.Events
---@field journal { decisions: table[], recent_leaks: table[] } oldest first
---@field decided_at? number the time of the policy's latest decision in it
---@field marks table[] see symptoms.lua
---@field before? table the statistics at the start of this interval
---@field before_at? number
---@field recent? table
---@field work? table see work.lua
---@field by_kind? table see kind_metrics.lua
---@field params? string the server's policy parameters, as the pool has them
---@field order? integer the last one that was carried out
---@field gauges? table as last read
---@field counters? table
---@field seen { stats?: number, policy?: number, other?: integer|string } what tells whether it has changed
---@field still_for integer the intervals that have ended since it last did

---@type table<cistern.Pool, cistern.PoolMemory>
local memories = setmetatable({}, { __mode = "k" })

---A queue of its own, in place of hooks, leaves the pool's calls with nothing to deliver.
---@param pool cistern.Pool
---@return cistern.PoolMemory
function snapshot.memory_of(pool)
  if not memories[pool] then
    local events = core.subscribe(pool.handle)
    events:select("leak", true)
    events:select("resize", true)
    memories[pool] = {
      name = unicode.valid(pool.name),
      events = events,
      journal = { decisions = {}, recent_leaks = {} },
      marks = {},
      seen = {},
      still_for = 0,
    }
  end
  return memories[pool]
end

local own_journal, has_news = {}, false

local function note(list, entry)
  list[#list + 1], has_news = json.tidy(entry), true
  if #list > KEPT_EVENTS then
    table.remove(list, 1)
  end
end

local function update_journal(pool, memory)
  local journal, decisions = memory.journal, pool:decisions()
  local seen = #decisions
  while seen > 0 and decisions[seen].time ~= memory.decided_at do
    seen = seen - 1
  end
  for index = seen + 1, #decisions do
    decisions[index].source, memory.decided_at = "policy", decisions[index].time
    note(journal.decisions, decisions[index])
  end
  for name, event in memory.events.next, memory.events do
    if name == "leak" then
      note(journal.recent_leaks, event)
    elseif event.source ~= "policy" or event.reason == "the policy was removed" then
      -- The policy's own list has the rest, with the decisions that changed nothing.
      note(journal.decisions, event)
    end
  end
  has_news, own_journal[memory.name] = has_news or own_journal[memory.name] ~= journal, journal
end

---Has `write` store this process's journal, if the snapshots have added to it since that last succeeded.
---@param write fun(journal: cistern.Journal): boolean
function snapshot.save_journal(write)
  has_news = has_news and not write(own_journal)
end

local function between(before, after, interval)
  local recent = { rates = {}, wait = {}, query = {} }
  for rate, counter in pairs(metrics.RATES) do
    recent.rates[rate] = totals.round(math.max(0, after[counter] - before[counter]) / interval)
  end
  for _, name in ipairs { "wait", "query" } do
    for index, count in ipairs(after[name].count ~= before[name].count and after[name].buckets or {}) do
      recent[name][index] = math.max(0, count - (before[name].buckets[index] or 0))
    end
  end
  local by_rules = symptoms.refused_by_rules(before, after, interval)
  recent.by_rules = by_rules and json.tidy(by_rules)
  return recent
end

local function ends_interval(memory, new_interval, now)
  return not memory.before or new_interval and now - memory.before_at >= SHORTEST_INTERVAL
end

local function read_pool(pool, memory, new_interval)
  local stats, now = pool:stats(), core.now()
  update_journal(pool, memory)
  if ends_interval(memory, new_interval, now) then
    local follows_lull = memory.before and symptoms.is_lull(memory.before, memory.recent)
    memory.recent = between(memory.before or stats, stats, memory.before and now - memory.before_at or 1)
    memory.recent.follows_lull = follows_lull or nil
    memory.work = work.end_interval(pool, memory, stats, now)
    symptoms.mark(memory.marks, stats, now)
    memory.before, memory.before_at, memory.still_for = stats, now, memory.still_for + 1
  end

  local gauges, counters = pick(stats, GAUGES), pick(stats, COUNTERS)
  gauges.recent, gauges.cold, gauges.processes = memory.recent, not stats.warmed, 1
  gauges.waiting_for, gauges.refused_for =
    symptoms.waiting_for(stats), symptoms.refused_for(stats, memory.recent)
  gauges.lately = symptoms.lately(memory.marks, stats)
  gauges.replica, counters.resent = servers.gauges(pool), pool.server and pool.server.resent
  gauges.fleet = not pool.server
      and stats.fleet
      and { members = stats.fleet.members, budget = stats.fleet.total, share = stats.fleet.share }
    or nil
  gauges.policy = stats.policy
    and json.tidy {
      path = stats.policy,
      hash = stats.policy_hash,
      error = stats.policy_error,
      error_is_private = stats.policy_error_is_private,
      edit_failed = stats.policy_edit_failed,
      window = stats.policy_window,
      window_is_private = stats.policy_window_is_private,
      loaded_at = stats.policy_loaded_at,
      dry_run = stats.dry_run,
    }
  for _, name in ipairs(HISTOGRAMS) do
    counters[name] = { count = stats[name].count, sum = totals.round(stats[name].sum) }
    counters[name].buckets = stats[name].buckets
  end
  gauges.by_kind, counters.by_kind = kind_metrics.read(pool, memory, stats)
  gauges.clients, counters.clients = {}, {}
  for name, client in pairs(stats.clients) do
    name = unicode.valid(name)
    counters.clients[name] = totals.add(counters.clients[name] or {}, pick(client, CLIENT_COUNTERS))
    if client.busy + client.waiting > 0 then
      gauges.clients[name] = totals.add(gauges.clients[name] or {}, pick(client, CLIENT_GAUGES))
    end
  end
  return gauges, counters
end

-- The intervals of a pool at rest end all the same, and its last statements grow old.
local function end_still_interval(memory, now)
  local gauges = memory.gauges
  memory.before_at = now
  if gauges.lately.statements == 0 then
    memory.marks[1].at = now
    return
  end
  symptoms.mark(memory.marks, memory.before, now)
  local lately = symptoms.lately(memory.marks, memory.before)
  if lately.statements ~= gauges.lately.statements or lately.failed ~= gauges.lately.failed then
    memory.gauges = tables.merge(gauges, { lately = lately })
  end
end

-- The marks are taken before the figures, so a change that comes between them is read again.
local function refresh(pool, memory, new_interval, now)
  local seen, policy, stats, open_seconds =
    memory.seen, core.policy_mark(pool.handle), core.stats_mark(pool.handle)
  local other = pool.hooks and pool.hooks.errors or servers.mark(pool)
  if stats ~= seen.stats or policy ~= seen.policy or other ~= seen.other then
    seen.stats, seen.policy, seen.other, memory.still_for = stats, policy, other, 0
  end
  if memory.still_for < INTERVALS_TO_SETTLE then
    memory.gauges, memory.counters = read_pool(pool, memory, new_interval)
    return
  end
  memory.counters.open_seconds = totals.round(open_seconds)
  if ends_interval(memory, new_interval, now) then
    end_still_interval(memory, now)
  end
end

local last_counted = { pools = {}, worker_pools = {} }

-- What an exiting worker closes stays in its snapshot, or the server's counters would fall at a reload.
local function counted(kind, open)
  if not loops.in_nginx then
    return open
  end
  local by_name = ngx.worker.exiting() and last_counted[kind] or {}
  for _, one in pairs(open) do
    by_name[one.name] = one
  end
  last_counted[kind] = by_name
  return by_name
end

---A pool that has not changed is not read again: it has the same two tables as before, in which only
---`open_seconds` moves.
---@param new_interval? boolean ends the interval that the recent rates cover
---@return cistern.Snapshot
function snapshot.take(new_interval)
  local gauges, counters = { pools = {}, worker_pools = {} }, { pools = {}, worker_pools = {} }
  local now = core.now()
  for _, pool in pairs(counted("pools", pools.of_all_servers())) do
    local memory = snapshot.memory_of(pool)
    refresh(pool, memory, new_interval, now)
    gauges.pools[memory.name], counters.pools[memory.name] = memory.gauges, memory.counters
  end
  for _, workers in pairs(counted("worker_pools", worker_pools.list())) do
    local name, stats = unicode.valid(workers.name), workers:stats()
    gauges.worker_pools[name] = pick(stats, WORKER_GAUGES)
    counters.worker_pools[name] = pick(stats, WORKER_COUNTERS)
  end
  for name in pairs(own_journal) do
    own_journal[name] = gauges.pools[name] and own_journal[name]
  end
  return { gauges = gauges, counters = counters }
end

local function notable_statements(pool)
  local all, chosen, list = pool:statements(), {}, {}
  for _, field in ipairs { "seconds", "slowest", "calls", "errors" } do
    totals.top(all, #all, field)
    for index = 1, math.min(#all, KEPT_STATEMENTS) do
      local is_notable = field ~= "errors" or all[index].errors > 0
      list[#list + 1] = is_notable and not chosen[all[index]] and all[index] or nil
      chosen[all[index]] = true
    end
  end
  return list
end

-- A pool with no policy gets a thread to watch the server's locks only once somebody sees it in trouble.
local function may_wait_for_locks(pool, connections)
  for _, connection in ipairs(connections) do
    if connection.running and connection.held_for >= SLOW_STATEMENT then
      return true
    end
  end
  return core.stats(pool.handle).oldest_wait >= SLOW_WAIT
end

---The lists of each pool, which are larger than its figures and are needed only while somebody looks.
---@return table<string, table<string, table[]>>
function snapshot.lists()
  local lists = {}
  for _, pool in ipairs(pools.of_all_servers()) do
    local memory, connections = snapshot.memory_of(pool), pool:connections()
    lists[memory.name] = json.tidy {
      locks = core.server_locks(pool.handle, may_wait_for_locks(pool, connections)),
      kinds = work.list(pool, memory, "kinds"),
      keys = work.list(pool, memory, "keys"),
      connections = totals.top(connections, KEPT_CONNECTIONS, "held_for", "id"),
      statements = notable_statements(pool),
      windows = pool:windows(),
      params = params.list(pool),
    }
  end
  return lists
end

return snapshot
