-- An operator's actions: checked, sent to every worker or to every member of a budget, and logged.
local agent = require "cistern.monitor.agent"
local core = require "cistern.core"
local exceptions = require "cistern.base.exceptions"
local fail = require "cistern.base.fail"
local fleet = require "cistern.fleet"
local logger = require "cistern.monitor.logger"
local loops = require "cistern.loops"
local order_log = require "cistern.monitor.order_log"
local params = require "cistern.monitor.params"
local pools = require "cistern.pool"
local progress = require "cistern.monitor.progress"
local schema = require "cistern.base.schema"
local store = require "cistern.monitor.store"
local tables = require "cistern.base.tables"
local unicode = require "cistern.output.unicode"

local throw, try = exceptions.throw, exceptions.try

local actions = {}

local LONGEST_OVERRIDE = 7 * 86400
local LONGEST_TEXT = 255
local MOST_NAMED = 8
local HOLDER = ("%x"):rep(13)

local ngx = rawget(_G, "ngx")

-- A form sends its empty fields too, and they count as absent.
local function field(read)
  return function(name, value)
    if type(value) ~= "string" and type(value) ~= "number" then
      return nil, name .. " must be text or a number"
    elseif value ~= "" then
      return read(name, value)
    end
  end
end

local function whole(lowest)
  return field(schema.from_text(schema.whole(lowest, 1e14 - 1, ("a whole number from %d"):format(lowest))))
end

local words = field(function(name, value)
  if #tostring(value) > LONGEST_TEXT or tostring(value):find "%z" then
    return nil, ("%s must be at most %d bytes long, with no zero byte"):format(name, LONGEST_TEXT)
  end
  return unicode.valid(tostring(value))
end)

local duration = field(schema.duration_within(0.001, LONGEST_OVERRIDE, "from 1 ms to 7 days"))

-- An empty one is refused, since a kill that lost its holder would hit more than was meant.
local holders = schema.where(
  "the holder of a connection in the status, or several with commas between them",
  function(value)
    return type(value) == "string" and (value .. ","):gsub(HOLDER .. ",", "") == ""
  end,
  string.lower
)

local STANDING = { pool = words, reason = words, scope = words }

---The fields of each action.
actions.FIELDS = {
  override = tables.merge(STANDING, { min = whole(0), max = whole(1), duration = duration }),
  end_override = STANDING,
  pause = STANDING,
  resume = STANDING,
  kill = { pool = words, reason = words, holder = holders, id = whole(1), worker = whole(0), client = words },
  set_params = tables.merge(
    STANDING,
    { params = schema.of_type("table", "a JSON object"), name = schema.any, value = schema.any }
  ),
  reset_params = tables.merge(STANDING, { name = schema.any }),
  reload_policy = { pool = words, reason = words },
}

-- Any worker can take the request, and after a reload, or where pools are made on demand, it may lack the pool.
local function find_pool(name, snapshots)
  local owners = {}
  for _, snapshot in ipairs(snapshots) do
    for open, gauges in pairs(snapshot.state ~= "gone" and snapshot.gauges.pools or {}) do
      owners[open] = owners[open]
        or {
          pid = snapshot.pid,
          stats = gauges,
          has_budget = gauges.fleet ~= nil,
          is_replica = gauges.replica,
        }
    end
  end
  for _, pool in ipairs(pools.of_all_servers()) do
    local budget = core.configured(pool.handle):get "budget.name"
    owners[unicode.valid(pool.name)] =
      { stats = pool:stats(), has_budget = budget and budget ~= "false", is_replica = pool.primary }
  end
  local names, primaries = tables.keys(owners), {}
  for _, open in ipairs(names) do
    primaries[#primaries + 1] = not owners[open].is_replica and open or nil
  end
  local chosen = name or #primaries == 1 and primaries[1]
  if not owners[chosen] then
    local problem = name and ("no pool is named '%s'"):format(name) or "name a pool"
    throw("%s: the open ones are %s", problem, names[1] and table.concat(names, ", ") or "none")
  end
  return chosen, owners[chosen]
end

-- Each throws if something is wrong with an order.
local CHECKS = {}

function CHECKS.override(order, stats)
  local highest = math.max(order.min or 0, order.max or 0)
  if not (order.min or order.max) or not order.duration then
    throw "an override needs min or max, and a duration such as 10m"
  elseif order.min and order.max and order.min > order.max then
    throw("min (%d) must not be more than max (%d)", order.min, order.max)
  elseif highest > stats.limit then
    throw("%d is above the pool's limit of %d; sizes are for each worker", highest, stats.limit)
  end
end

function CHECKS.kill(order, _, snapshots)
  local workers, is_absent = 0, order.worker ~= nil
  for _, snapshot in ipairs(snapshots) do
    if snapshot.state ~= "gone" then
      workers, is_absent = workers + 1, is_absent and snapshot.pid ~= order.worker
    end
  end
  local has_several = workers > 1 or loops.in_nginx and ngx.worker.count() > 1
  if is_absent and loops.in_nginx and not store.is_shared() then
    throw(
      "there is no worker %d in reach: without lua_shared_dict %s, each is alone",
      order.worker,
      store.DICTIONARY
    )
  elseif order.holder then
    -- If its worker has gone, it has ended, and the answer says so.
    return
  elseif not (order.id or order.client) then
    throw "kill needs an id or a client, or a holder"
  elseif order.id and not order.worker and has_several then
    throw "each worker numbers its own connections, so an id needs its worker too"
  elseif is_absent then
    throw("there is no worker %d", order.worker)
  end
end

function CHECKS.reload_policy(order, stats)
  return stats.policy or throw("pool '%s' has no policy", order.pool)
end

CHECKS.set_params = CHECKS.reload_policy

-- The summary goes into logs and events, so it names them and shows no value.
local function name_params(change)
  if change.resets_all then
    return "all"
  end
  local names = tables.keys(change.set)
  for _, name in ipairs(change.reset) do
    names[#names + 1] = name
  end
  local more = #names > MOST_NAMED and (" and %d more"):format(#names - MOST_NAMED) or ""
  return table.concat(names, ", ", 1, math.min(#names, MOST_NAMED)) .. more
end

local function summarize(order, change)
  local parts = { (order.action:gsub("_", " ")) }
  for _, name in ipairs { "min", "max", "id", "worker" } do
    parts[#parts + 1] = order[name] and ("%s %d"):format(name, order[name])
  end
  parts[#parts + 1] = change and name_params(change)
  parts[#parts + 1] = order.client and ("client '%s'"):format(order.client)
  parts[#parts + 1] = order.holder
    and (
      order_log.count_holders(order) == 1 and "as listed"
      or ("%d as listed"):format(order_log.count_holders(order))
    )
  parts[#parts + 1] = order.duration and ("for %g s"):format(order.duration)
  return table.concat(parts, " ")
end

local function read_order(action, fields, snapshots)
  local order = try(schema.read(actions.FIELDS[action], fields, action))
  local name, owner = find_pool(order.pool, snapshots)
  order.action, order.pool, order.announcer = action, name, owner.pid
  local widest = order_log.KINDS[action] and owner.has_budget and "fleet" or "server"
  order.scope = order.scope or widest
  if order.scope ~= "server" and order.scope ~= widest then
    throw("scope must be server, or fleet for a pool with a budget, not '%s'", order.scope)
  elseif CHECKS[action] then
    CHECKS[action](order, owner.stats, snapshots)
  end
  local change = order_log.KINDS[action] == "params"
      and params.read_change(action, order, order_log.own_pool(name))
    or nil
  order.params, order.name, order.value = nil, nil, nil
  order.values = change and next(change.set) and params.show(change.set, "") or nil
  order.summary = summarize(order, change)
  return { order = order, change = change }
end

local function send_params(pool, change)
  if change.resets_all then
    return fleet.reset_params(pool)
  end
  local values = tables.copy(change.set)
  for _, name in ipairs(change.reset) do
    values[name] = core.null
  end
  return fleet.set_params(pool, values)
end

local function send_to_fleet(pool, order, change)
  if not pool then
    return nil, "the worker that took the request does not have the pool open"
  elseif change then
    return send_params(pool, change)
  elseif order_log.KINDS[order.action] == "flow" then
    return fleet.pause(pool, order.action == "pause")
  end
  local sizes = order.duration and { min = order.min, max = order.max }
  return fleet.override(pool, sizes, order.duration, order.reason)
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
    local nearest = core.nearest(action, tables.keys(actions.FIELDS))
    return fail("invalid", "unknown action '%s': did you mean '%s'?", action, nearest)
  end
  local asked_at = core.now()
  -- A pool that is first seen after an order takes it only if it stands.
  local request, problem = exceptions.protect(read_order, action, fields, agent.gather())
  if not request then
    return fail("invalid", "%s", problem)
  end
  local order, change = request.order, request.change
  local pool = order_log.own_pool(order.pool)
  order.by, order.asked_at = by and unicode.valid(by), asked_at
  if order.scope == "fleet" then
    local code
    order.fleet_order, problem, code = send_to_fleet(pool, order, change)
    if change and code == "invalid" then
      return fail("invalid", "%s", problem)
    elseif problem then
      local advice = "scope=server reaches this server alone"
      return fail("unavailable", "the order could not be sent to the fleet (%s): %s", advice, problem)
    end
  end
  order.time, order.at = store.time(), core.now()
  if not order_log.add(order, order.scope == "server" and change or nil) then
    return fail("unavailable", "the order could not be stored: is lua_shared_dict %s full?", store.DICTIONARY)
  end
  if pool then
    order_log.announce(pool, order)
  end
  logger.action(order)
  if pool and order.scope == "fleet" then
    progress.await(pool, order)
  end
  local report = progress.report(order, agent.gather())
  if report.error then
    return nil, report.error, "invalid", report
  end
  return report
end

return actions
