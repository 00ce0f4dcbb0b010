-- An operator's actions: checked, sent to every worker or to every member of a budget, and logged.
local agent = require "cistern.monitor.agent"
local arguments = require "cistern.arguments"
local core = require "cistern.core"
local fail = require "cistern.fail"
local logger = require "cistern.monitor.logger"
local loops = require "cistern.loops"
local orders = require "cistern.monitor.orders"
local pools = require "cistern.pool"
local store = require "cistern.monitor.store"
local text = require "cistern.monitor.text"
local totals = require "cistern.monitor.totals"

local actions = {}

local LONGEST_OVERRIDE = 7 * 86400
local LONGEST_TEXT = 255
local PROGRESS_INTERVAL, PROGRESS_LIFE = 1, 3600

local ngx = rawget(_G, "ngx")

---The fields of each action.
actions.FIELDS = {
  override = { "pool", "reason", "scope", "min", "max", "duration" },
  end_override = { "pool", "reason", "scope" },
  pause = { "pool", "reason", "scope" },
  resume = { "pool", "reason", "scope" },
  kill = { "pool", "reason", "id", "worker", "client" },
  reload_policy = { "pool", "reason" },
}

local LOWEST = { min = 0, max = 1, id = 1, worker = 0 }

local function read_field(name, value)
  if type(value) ~= "string" and type(value) ~= "number" then
    return nil, ("%s must be text or a number"):format(name)
  elseif name == "duration" then
    local seconds, message = core.duration("duration", value)
    if seconds and not (seconds >= 0.001 and seconds <= LONGEST_OVERRIDE) then
      return nil, "duration must be from 1 ms to 7 days"
    end
    return seconds, message
  elseif LOWEST[name] then
    local number = tonumber(value)
    if not (number and number >= LOWEST[name] and number < 1e14 and number % 1 == 0) then
      return nil, ("%s must be a whole number from %d, not '%s'"):format(name, LOWEST[name], value)
    end
    return math.floor(number)
  elseif #tostring(value) > LONGEST_TEXT or tostring(value):find "%z" then
    return nil, ("%s must be at most %d bytes long, with no zero byte"):format(name, LONGEST_TEXT)
  end
  return text.valid(tostring(value))
end

local function find_pool(name)
  local by_name = {}
  for _, pool in pairs(pools.open) do
    by_name[text.valid(pool.name)] = pool
  end
  local names = totals.names(by_name)
  local pool = by_name[name or #names == 1 and names[1]]
  if not pool then
    local problem = name and ("no pool is named '%s'"):format(name) or "name a pool"
    return nil, ("%s: the open ones are %s"):format(problem, names[1] and table.concat(names, ", ") or "none")
  end
  return pool
end

local function has_worker(pid)
  for _, snapshot in ipairs(agent.glance()) do
    if snapshot.pid == pid and snapshot.state ~= "gone" then
      return true
    end
  end
  return false
end

-- Each returns what is wrong with an order, if anything is.
local CHECKS = {}

function CHECKS.override(order, stats)
  local highest = math.max(order.min or 0, order.max or 0)
  if not (order.min or order.max) or not order.duration then
    return "an override needs min or max, and a duration such as 10m"
  elseif order.min and order.max and order.min > order.max then
    return ("min (%d) must not be more than max (%d)"):format(order.min, order.max)
  elseif highest > stats.limit then
    return ("%d is above the pool's limit of %d; sizes are for each worker"):format(highest, stats.limit)
  end
end

function CHECKS.kill(order)
  if not (order.id or order.client) then
    return "kill needs an id or a client"
  elseif order.id and not order.worker and store.is_shared() and select(2, agent.warmed()) > 1 then
    return "each worker numbers its own connections, so an id needs its worker too"
  elseif order.worker and not has_worker(order.worker) then
    return ("there is no worker %d"):format(order.worker)
  end
end

function CHECKS.reload_policy(order, stats)
  return not stats.policy and ("pool '%s' has no policy"):format(order.pool) or nil
end

local function summarize(order)
  local parts = { (order.action:gsub("_", " ")) }
  for _, name in ipairs { "min", "max", "id", "worker" } do
    parts[#parts + 1] = order[name] and ("%s %d"):format(name, order[name])
  end
  parts[#parts + 1] = order.client and ("client '%s'"):format(order.client)
  parts[#parts + 1] = order.duration and ("for %g s"):format(order.duration)
  return table.concat(parts, " ")
end

local function read_order(action, fields)
  local known, problem = arguments.known(fields, actions.FIELDS[action], action)
  local order = { action = action }
  for name, value in pairs(known and fields or {}) do
    -- A form sends its empty fields too.
    if value ~= "" and not problem then
      order[name], problem = read_field(name, value)
    end
  end
  local pool
  if not problem then
    pool, problem = find_pool(order.pool)
  end
  if not pool then
    return nil, problem
  end
  local budget = core.configured(pool.handle):get "budget.name"
  local widest = budget and budget ~= "false" and orders.KINDS[action] and "fleet" or "server"
  order.pool, order.scope = text.valid(pool.name), order.scope or widest
  if order.scope ~= "server" and order.scope ~= widest then
    return nil, ("scope must be server, or fleet for a pool with a budget, not '%s'"):format(order.scope)
  end
  problem = CHECKS[action] and CHECKS[action](order, pool:stats())
  return not problem and order or nil, problem, pool
end

local function send_to_fleet(pool, order)
  local fleet = require "cistern.fleet"
  if orders.KINDS[order.action] == "flow" then
    return fleet.pause(pool, order.action == "pause")
  end
  local sizes = order.duration and { min = order.min, max = order.max }
  return fleet.override(pool, sizes, order.duration, order.reason)
end

local function count_members(_, pool, order)
  local progress = require("cistern.fleet").progress(pool, order.fleet_order)
  if progress then
    store.set(("progress:%d"):format(order.number), progress, PROGRESS_LIFE)
  end
end

---Asks the database how far a fleet's order has come. In nginx the answer is for the next look, so that a
---slow database cannot hold up the console.
---@param order cistern.Order
function actions.follow_up(order)
  local pool = find_pool(order.pool)
  if pool and store.claim(("counting:%d"):format(order.number), PROGRESS_INTERVAL) then
    if loops.in_nginx then
      ngx.timer.at(0, count_members, pool, order)
    elseif not pool:stats().down then
      count_members(false, pool, order)
    end
  end
end

---An order and what has come of it: `applied` of `members` have carried it out.
---@param order cistern.Order
---@param snapshots cistern.Snapshot[]
---@return table
function actions.report(order, snapshots)
  local key = ("%d"):format(order.number)
  local report = totals.add({}, order)
  report.at, report.fleet_order = nil, nil
  if order.scope == "fleet" then
    return totals.add(report, store.read("progress:" .. key))
  end
  local members = 0
  for _, snapshot in ipairs(snapshots) do
    local outcome = snapshot.state ~= "gone" and snapshot.outcomes[key]
    if outcome then
      totals.add(totals.add(report, outcome), { applied = outcome.error and 0 or 1 })
    end
    -- A worker that started later owes nothing to an order that did not stand.
    local is_behind = snapshot.state ~= "gone"
      and snapshot.at < order.at
      and snapshot.gauges.pools[order.pool]
    members = members + ((outcome or is_behind) and 1 or 0)
  end
  report.members, report.applied = members, report.applied or 0
  return report
end

---@param action string
---@param fields table
---@param by? string who asked
---@return table? report
---@return string? message
---@return string? code
---@return table? details
function actions.run(action, fields, by)
  if not actions.FIELDS[action] then
    local nearest = core.nearest(action, totals.names(actions.FIELDS))
    return fail("invalid", "unknown action '%s': did you mean '%s'?", action, nearest)
  end
  -- A pool that is first seen after an order takes it only if it stands.
  agent.gather()
  local order, problem, pool = read_order(action, fields)
  if not order or not pool then
    return fail("invalid", "%s", problem)
  end
  order.by, order.summary = by and text.valid(by), summarize(order)
  if order.scope == "fleet" then
    order.fleet_order, problem = send_to_fleet(pool, order)
    if problem then
      local advice = "scope=server reaches this server alone"
      return fail("unavailable", "the order could not be sent to the fleet (%s): %s", advice, problem)
    end
  end
  order.time, order.at = store.time(), core.now()
  if not orders.add(order) then
    return fail("unavailable", "the order could not be stored: is lua_shared_dict cistern full?")
  end
  core.emit_action(pool.handle, action, order.summary, order.scope, order.by or "", order.reason or "")
  logger.action(order)
  if order.scope == "fleet" then
    count_members(false, pool, order)
  end
  local report = actions.report(order, agent.gather())
  if report.error then
    return nil, report.error, "invalid", report
  end
  return report
end

return actions
