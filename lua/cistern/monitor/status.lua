-- The status document, which the console and `cistern top` show, and the readiness report.
local access = require "cistern.monitor.access"
local agent = require "cistern.monitor.agent"
local core = require "cistern.core"
local diagnose = require "cistern.monitor.diagnosis"
local exceptions = require "cistern.base.exceptions"
local history = require "cistern.monitor.history"
local journal = require "cistern.monitor.journal"
local kind_metrics = require "cistern.monitor.kind_metrics"
local loops = require "cistern.loops"
local metrics = require "cistern.monitor.metrics"
local progress = require "cistern.monitor.progress"
local servers = require "cistern.monitor.servers"
local store = require "cistern.monitor.store"
local tables = require "cistern.base.tables"
local totals = require "cistern.monitor.totals"
local work = require "cistern.monitor.work"

local status = { HIDDEN = "(needs the token)" }

local VERSION = 1
local HIDDEN = status.HIDDEN
local HISTOGRAMS = metrics.fields(metrics.POOL, "histogram")
local MOST = { clients = 100, connections = 256, statements = 100 }
local LISTS_STAND_FOR = 1.5

---@class cistern.MonitorView
---@field worker? integer the pid of the one worker to show
---@field since? number adds each pool's history after this Unix time
---@field runs? boolean gives that as runs of seconds that were alike
---@field reveal? boolean includes statement text, keys and addresses, even though a token is set
---@field trusted? boolean the reader has shown the token, or is the program itself; it is derived, not given

---The snapshots that a view covers. Throws if its worker has none.
---@param snapshots cistern.Snapshot[]
---@param worker? integer
---@return cistern.Snapshot[]
function status.choose(snapshots, worker)
  for _, snapshot in ipairs(snapshots) do
    if worker and snapshot.pid == worker and snapshot.current then
      return { snapshot }
    end
  end
  return not worker and snapshots or exceptions.throw("no worker %s is answering", worker)
end

---A pool's clients by name. Those named by address become one, unless addresses may be shown.
---@param pool table from totals.of
---@param reveal boolean
---@return table<string, table>
function status.clients(pool, reveal)
  local clients = {}
  for name, figures in pairs(pool.clients) do
    name = reveal and name or access.without_addresses(name)
    clients[name] = totals.add(clients[name] or { name = name, busy = 0, waiting = 0 }, figures)
  end
  return clients
end

local function add_lists(pool, lists_by_worker, draining)
  local statements, parts = {}, {}
  pool.connections, pool.windows = {}, {}
  for pid, by_pool in pairs(lists_by_worker) do
    local lists = by_pool[pool.name] or {}
    for _, entry in ipairs(lists.connections or {}) do
      entry.worker, entry.draining = pid, draining[pid]
      table.insert(pool.connections, entry)
    end
    for _, statement in ipairs(lists.statements or {}) do
      statements[statement.sql] = totals.add(statements[statement.sql] or {}, statement)
    end
    if lists.locks and not (pool.locks and pool.locks.time >= lists.locks.time) then
      pool.locks = lists.locks
    end
    parts[#parts + 1] = lists
    -- A worker from before a reload has what was configured then.
    pool.windows = draining[pid] and pool.windows[1] and pool.windows or lists.windows or pool.windows
    pool.params = draining[pid] and pool.params or lists.params or pool.params
  end
  pool.params, pool.kinds, pool.keys =
    pool.params or {}, work.add_up(parts, "kinds"), work.add_up(parts, "keys")
  for _, kind in ipairs(pool.kinds) do
    kind.label = kind_metrics.label(kind)
  end
  pool.statements = totals.top(tables.values(statements), MOST.statements, "seconds")
  for _, entry in ipairs(totals.top(pool.connections, MOST.connections, "held_for", "worker", "id")) do
    local record = entry.running and statements[entry.statement]
    entry.statement_mean = record and record.calls > 0 and totals.round(record.seconds / record.calls) or nil
  end
end

-- What each list's rows lack of the pool's figures: connections that are being checked or cleaned, or that cistern
-- itself uses, and for the keys all the work that has no hot one.
local function unlisted(pool)
  local rests = {}
  for _, list in ipairs { "kinds", "clients", "keys" } do
    local busy, waiting = pool.busy, pool.waiting
    for _, row in ipairs(pool[list]) do
      busy, waiting = busy - row.busy, waiting - row.waiting
    end
    rests[list] = { busy = math.max(busy, 0), waiting = math.max(waiting, 0) }
  end
  return rests
end

-- Those from before a reload may well have another script.
local function count_scripts(name, snapshots)
  local hashes = {}
  for _, snapshot in ipairs(snapshots) do
    local pool = snapshot.state == "running" and snapshot.gauges.pools[name]
    if pool then
      hashes[pool.policy and pool.policy.hash or ""] = true
    end
  end
  return #tables.keys(hashes)
end

local function silent_workers(name, snapshots)
  local list = {}
  for _, snapshot in ipairs(snapshots) do
    if (snapshot.state == "stalled" or snapshot.is_silent) and snapshot.gauges.pools[name] then
      list[#list + 1] = { pid = snapshot.pid, state = snapshot.state, silent_for = core.now() - snapshot.at }
    end
  end
  return list
end

local function conceal(fields)
  fields.sql, fields.statement = nil, nil
  for key, value in pairs(fields) do
    if type(value) == "table" then
      conceal(value)
    elseif type(value) == "string" then
      fields[key] = access.without_addresses(value)
    end
  end
end

-- Keys, kinds that are statements or places, and whatever the server says of another session are as private as
-- statement text.
local function conceal_work(pool)
  for _, kind in ipairs(pool.kinds) do
    kind.name = (kind.is_client or kind.name == totals.OTHERS) and kind.name or nil
  end
  for _, key in ipairs(pool.keys) do
    key.key = nil
  end
  for _, connection in ipairs(pool.connections) do
    connection.where = nil
  end
  for _, blocker in ipairs(pool.locks and pool.locks.blockers or {}) do
    blocker.relation, blocker.application, blocker.user = nil, nil, nil
  end
  for _, decision in ipairs(pool.decisions) do
    if decision.is_private then
      decision.reason, decision.settings = HIDDEN, nil
    end
  end
  for _, window in ipairs(pool.windows) do
    window.name = window.is_private and HIDDEN or window.name
  end
  if pool.policy and pool.policy.error_is_private then
    pool.policy.error = HIDDEN
  end
  if pool.policy and pool.policy.window_is_private then
    pool.policy.window = HIDDEN
  end
end

-- A parameter may be a secret of any kind, so a server that has no token shows none either.
local function conceal_params(pool)
  for _, param in ipairs(pool.params) do
    param.value, param.configured = nil, nil
  end
  for _, action in ipairs(pool.actions) do
    action.values = nil
  end
end

local function list_workers(snapshots)
  local list = {}
  for _, snapshot in ipairs(snapshots) do
    if snapshot.state ~= "gone" then
      local worker = { pid = snapshot.pid, state = snapshot.state, pools = {} }
      worker.silent_for = totals.round(math.max(0, core.now() - snapshot.at))
      for index, name in ipairs(tables.keys(snapshot.gauges.pools)) do
        local pool = snapshot.gauges.pools[name]
        local shown = tables.pick(pool, { "min", "max", "total", "busy", "waiting" })
        shown.name, shown.throughput = name, pool.recent.rates.throughput
        worker.pools[index] = shown
      end
      list[#list + 1] = worker
    end
  end
  return list
end

---@param view cistern.MonitorView
---@return table document
function status.document(view)
  local all = agent.gather(true)
  local snapshots = status.choose(all, view.worker)
  local now, lists, draining = store.time(), {}, {}
  for _, snapshot in ipairs(snapshots) do
    if snapshot.current then
      local listed = store.read("lists:" .. snapshot.id) or {}
      lists[snapshot.pid] = listed.pools
      snapshot.gauges = listed.at and snapshot.at - listed.at < LISTS_STAND_FOR and listed.gauges
        or snapshot.gauges
      draining[snapshot.pid] = snapshot.state == "draining" or nil
    end
  end
  local journals = journal.read(snapshots)
  local past = view.since and not view.worker and history.read(view.since, view.runs)

  local pools, worker_pools = totals.of(snapshots, "pools"), totals.of(snapshots, "worker_pools")
  servers.add_lists(pools)
  for name, pool in pairs(pools) do
    pool.name, pool.warmed, pool.cold, pool.by_kind = name, not pool.cold, nil, nil
    local by_rules = pool.recent.by_rules
    pool.refused_client = by_rules and by_rules.client
    pool.recent = totals.point(pool, math.floor(now))
    pool.clients = tables.values(status.clients(pool, view.reveal))
    totals.top(pool.clients, #pool.clients, "busy", "waiting", "hold_seconds", "name")
    pool.clients = totals.fold(pool.clients, MOST.clients)
    add_lists(pool, lists, draining)
    local own = journals[name] or { decisions = {}, recent_leaks = {} }
    pool.decisions, pool.recent_leaks = own.decisions, own.recent_leaks
    pool.unlisted, pool.actions = unlisted(pool), progress.list(name, all)
    if pool.policy then
      pool.policy.workers_differ = count_scripts(name, snapshots) > 1
    end
    if not view.trusted then
      conceal_params(pool)
    end
    if not view.reveal then
      conceal_work(pool)
      conceal(pool)
      pool.name = name
    end
    pool.diagnosis = diagnose(pool, silent_workers(name, snapshots))
    for _, kind in ipairs(HISTOGRAMS) do
      local times = pool[kind]
      times.p50, times.p99 = totals.quantile(times.buckets, 0.5), totals.quantile(times.buckets, 0.99)
      times.buckets = nil
    end
    pool.history = view.since and (past and (past[name] or {}) or { totals.add({}, pool.recent) })
  end
  for name, workers in pairs(worker_pools) do
    workers.name = name
  end

  local warm, count = agent.warmed()
  return {
    version = VERSION,
    time = now,
    ready = warm == count,
    partial = loops.in_nginx and not store.is_shared(),
    revealed = view.reveal,
    workers = list_workers(all),
    pools = tables.values(pools),
    worker_pools = tables.values(worker_pools),
  }
end

---@return { ready: boolean, workers: integer, warmed: integer, database: "up"|"down", down: string[] }
function status.readiness()
  local down = {}
  local pools = totals.of(agent.last_published(), "pools")
  for _, name in ipairs(tables.keys(pools)) do
    down[#down + 1] = pools[name].down and not pools[name].replica and name or nil
  end
  local warm, count = agent.warmed()
  return {
    ready = warm == count,
    workers = count,
    warmed = warm,
    database = down[1] and "down" or "up",
    down = down,
  }
end

return status
