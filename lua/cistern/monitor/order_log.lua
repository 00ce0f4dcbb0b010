-- The numbered list of operators' actions that every process of a server follows. The latest override and the
-- latest pause or resume of each pool are standing orders: a worker that starts later carries them out too.
local core = require "cistern.core"
local json = require "cistern.output.json"
local params = require "cistern.monitor.params"
local pools = require "cistern.pool"
local snapshot = require "cistern.monitor.snapshot"
local store = require "cistern.monitor.store"
local tables = require "cistern.base.tables"
local totals = require "cistern.monitor.totals"
local unicode = require "cistern.output.unicode"

---@class cistern.Order
---@field action "override"|"end_override"|"pause"|"resume"|"kill"|"reload_policy"|"set_params"|"reset_params"
---@field pool string
---@field scope "server"|"fleet" a fleet's order travels through the database, and is only listed here
---@field summary string
---@field time number
---@field at number the same on the monotonic clock
---@field asked_at? number when its request came, on that clock
---@field announcer? integer the worker that tells its hooks, if the one that took the request lacks the pool
---@field number? integer
---@field fleet_order? integer
---@field by? string
---@field reason? string
---@field min? integer
---@field max? integer
---@field duration? number
---@field id? integer
---@field worker? integer
---@field client? string
---@field values? string the parameters that it sets, as they are shown
---@field holder? string one or more, with commas between them

local order_log = {}

local KEPT = 32
local LOCK_TIMEOUT = 3

---These can go to a fleet, and the latest of each kind stays listed.
order_log.KINDS = {
  override = "size",
  end_override = "size",
  pause = "flow",
  resume = "flow",
  set_params = "params",
  reset_params = "params",
}

---What came of the listed orders in this process, by their number.
---@type table<string, { killed?: integer, spared?: integer, error?: string, is_late?: boolean }>
order_log.outcomes = {}

---Oldest first.
---@return cistern.Order[]
function order_log.list()
  return store.read "orders" or {}
end

local function standing(list)
  local latest, found = {}, {}
  for _, order in ipairs(list) do
    if order_log.KINDS[order.action] then
      latest[order_log.KINDS[order.action] .. order.pool] = order
    end
  end
  for _, order in pairs(latest) do
    found[order] = true
  end
  return found
end

---Gives the order its number, and lists it.
---@param order cistern.Order
---@param change? cistern.ParamChange for this server's parameters, which are stored apart from the list
---@return boolean listed
function order_log.add(order, change)
  local function append()
    local list, kept = order_log.list(), {}
    order.number = list[1] and list[#list].number + 1 or 1
    list[#list + 1] = order
    local stands = standing(list)
    for index, listed in ipairs(list) do
      kept[#kept + 1] = (index > #list - KEPT or stands[listed]) and listed or nil
      if kept[#kept] ~= listed then
        store.set(("progress:%d"):format(listed.number), nil)
      end
    end
    return store.set("orders", kept)
  end
  return store.await(LOCK_TIMEOUT, function()
    return store.exclusively("orders", function()
      return change and params.store(order.pool, change, append) or not change and append()
    end)
  end)
end

local CARRY_OUT = {}

function CARRY_OUT.override(pool, order)
  local left = order.at + order.duration - core.now()
  if left < 0.001 then
    return pool:override()
  end
  return pool:override { min = order.min, max = order.max, duration = left, reason = order.reason }
end

function CARRY_OUT.end_override(pool)
  return pool:override()
end

function CARRY_OUT.set_params(pool)
  return params.follow(pool, snapshot.memory_of(pool))
end

CARRY_OUT.reset_params = CARRY_OUT.set_params

function CARRY_OUT.reload_policy(pool)
  -- The workers from before a reload may have none.
  if pool:stats().policy then
    return pool:reload_policy()
  end
end

---@param order cistern.Order
---@return table<string, any> holders the set of those that it names
function order_log.holders(order)
  local holders = {}
  for holder in (order.holder or ""):gmatch "%x+" do
    holders[holder] = true
  end
  return holders
end

---@param order cistern.Order
---@return integer
function order_log.count_holders(order)
  return #tables.keys(order_log.holders(order))
end

---@param name string as an order has it
---@return cistern.Pool? pool if this process has it open
function order_log.own_pool(name)
  for _, pool in ipairs(pools.of_all_servers()) do
    if unicode.valid(pool.name) == name then
      return pool
    end
  end
end

-- An order can arrive late, so it passes over whatever was opened or lent after it was asked for. A holder that
-- is here, but in another pool or with another worker, id or client than the order names, is spared.
local function kill(pool, order, pid)
  local holders, killed, spared, delay =
    order_log.holders(order), 0, 0, core.now() - (order.asked_at or order.at)
  local is_here = order.pool == unicode.valid(pool.name) and (order.worker or pid) == pid
  for _, connection in ipairs(pool:connections()) do
    local holder = connection.holder
    local is_meant = holders[holder]
      or not order.holder
        and (connection.state == "busy" and connection.held_for or connection.age) >= delay
    -- A name that is not UTF-8 is known to the operator as it was shown.
    local client = unicode.valid(connection.client or "") == order.client and connection.client
      or order.client
    if is_meant and is_here and (order.id or connection.id) == connection.id then
      local count = pool:kill { id = connection.id, holder = holder, client = client }
      killed = killed + count
      -- Unless its client is another, it has ended since it was listed.
      holders[holder] = holders[holder] and count == 0 and client and client ~= connection.client
    end
    spared = spared + (holders[holder] and 1 or 0)
  end
  return { killed = killed, spared = order.holder and spared }
end

---Tells the pool's hooks of an order.
---@param pool cistern.Pool
---@param order cistern.Order
function order_log.announce(pool, order)
  core.emit_action(pool.handle, order.action, order.summary, order.scope, order.by or "", order.reason or "")
end

local function carry_out(pool, order, pid)
  if order.announcer == pid then
    order_log.announce(pool, order)
  end
  if order.action == "kill" then
    return kill(pool, order, pid)
  end
  local _, message = (CARRY_OUT[order.action] or pool[order.action])(pool, order)
  return json.tidy { error = message }
end

-- For a pool that is first seen. An order that only ends another would undo what its own program has set.
local function catch_up(pool, order, pid)
  local is_in_force = order.action == "pause" or order.duration and order.at + order.duration > core.now()
  return totals.add({ is_late = true }, is_in_force and carry_out(pool, order, pid) or nil)
end

---What a process did about an order, in a form that adds up. One that started later has no part in it.
---@param order cistern.Order
---@param process cistern.Snapshot
---@return { processes: integer, failed?: integer, killed?: integer, spared?: integer, error?: string }?
function order_log.part_of(order, process)
  local outcome = process.outcomes[("%d"):format(order.number)]
  if not process.id then -- the departed, whose parts have been added up
    return outcome
  elseif outcome then
    local is_counted = not outcome.is_late or outcome.error
    return is_counted and totals.add({ processes = 1, failed = outcome.error and 1 }, outcome) or nil
  end
  local has_left = process.state == "gone" and not process.crashed
  local is_behind = not has_left and process.at < order.at and process.gauges.pools[order.pool]
  return order.scope == "server" and is_behind and { processes = 1, failed = 1 } or nil
end

---Carries out the orders that this process has not seen.
---@param pid integer
function order_log.follow(pid)
  local list, outcomes = order_log.list(), {}
  local stands = standing(list)
  for _, order in ipairs(list) do
    -- What was done stays so, though its pool is closed.
    local key = ("%d"):format(order.number)
    outcomes[key] = order_log.outcomes[key]
  end
  local latest = list[1] and list[#list].number or 0
  for _, pool in ipairs(pools.of_all_servers()) do
    local memory = snapshot.memory_of(pool)
    for index = 1, memory.order == latest and 0 or #list do
      local order = list[index]
      local key, is_new = ("%d"):format(order.number), memory.order and order.number > memory.order
      if order.pool == memory.name and order.scope == "server" then
        outcomes[key] = is_new and totals.add(outcomes[key] or {}, carry_out(pool, order, pid))
          or outcomes[key]
        if not memory.order and stands[order] then
          local late = catch_up(pool, order, pid)
          outcomes[key] = outcomes[key] or late
        end
      elseif is_new and order.holder then
        local outcome = kill(pool, order, pid)
        outcomes[key] = outcome.spared > 0 and totals.add(outcomes[key] or {}, outcome) or outcomes[key]
      end
    end
    -- For a pool that is first seen, and for an order that is no longer listed.
    params.follow(pool, memory)
    memory.order = latest
  end
  order_log.outcomes = outcomes
end

return order_log
