-- The numbered list of operators' actions that every process of a server follows. The latest override and the
-- latest pause or resume of each pool are standing orders: a worker that starts later carries them out too.
local core = require "cistern.core"
local pools = require "cistern.pool"
local snapshot = require "cistern.monitor.snapshot"
local store = require "cistern.monitor.store"
local text = require "cistern.monitor.text"

---@class cistern.Order
---@field action "override"|"end_override"|"pause"|"resume"|"kill"|"reload_policy"
---@field pool string
---@field scope "server"|"fleet" a fleet's order travels through the database, and is only listed here
---@field summary string
---@field time number
---@field at number the same on the monotonic clock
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

local orders = {}

local KEPT = 32
local LOCK_TIMEOUT = 3

---The orders of one kind replace each other.
orders.KINDS = { override = "size", end_override = "size", pause = "flow", resume = "flow" }

---What came of the listed orders in this process, by their number.
---@type table<string, { killed?: integer, error?: string }>
orders.outcomes = {}

---Oldest first.
---@return cistern.Order[]
function orders.list()
  return store.read "orders" or {}
end

local function standing(list)
  local latest, found = {}, {}
  for _, order in ipairs(list) do
    if orders.KINDS[order.action] then
      latest[orders.KINDS[order.action] .. order.pool] = order
    end
  end
  for _, order in pairs(latest) do
    found[order] = true
  end
  return found
end

---Gives the order its number, and lists it.
---@param order cistern.Order
---@return boolean listed
function orders.add(order)
  local function append()
    local list, kept = orders.list(), {}
    order.number = list[1] and list[#list].number + 1 or 1
    list[#list + 1] = order
    local stands = standing(list)
    for index, listed in ipairs(list) do
      kept[#kept + 1] = (index > #list - KEPT or stands[listed]) and listed or nil
    end
    return store.set("orders", kept)
  end
  return store.await(LOCK_TIMEOUT, function()
    return store.exclusively("orders", append)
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

function CARRY_OUT.kill(pool, order, pid)
  if (order.worker or pid) ~= pid then
    return 0
  end
  local killed = pool:kill { id = order.id, client = order.client }
  for _, connection in ipairs(order.client and pool:connections() or {}) do
    -- A name that is not UTF-8 is known to the operator as it was shown.
    local client = connection.client
    local is_shown_so = client and client ~= order.client and text.valid(client) == order.client
    if is_shown_so and (order.id or connection.id) == connection.id then
      killed = killed + pool:kill { id = connection.id, client = client }
    end
  end
  return killed
end

local function carry_out(pool, order, pid)
  local result, message = (CARRY_OUT[order.action] or pool[order.action])(pool, order, pid)
  return text.tidy { killed = order.action == "kill" and result or nil, error = message }
end

---Carries out the orders that this process has not seen.
---@param pid integer
function orders.follow(pid)
  local list, outcomes = orders.list(), {}
  local stands = standing(list)
  for name, pool in pairs(pools.open) do
    local watch = snapshot.watch(pool)
    for _, order in ipairs(list) do
      if order.pool == text.valid(name) and order.scope == "server" then
        local key = ("%d"):format(order.number)
        local is_due = watch.order and order.number > watch.order or not watch.order and stands[order]
        outcomes[key] = is_due and carry_out(pool, order, pid) or orders.outcomes[key]
      end
    end
    watch.order = list[1] and list[#list].number or 0
  end
  orders.outcomes = outcomes
end

return orders
