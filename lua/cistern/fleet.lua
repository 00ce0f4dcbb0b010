-- Orders for every member of a pool's budget. They are stored with it, and each member reads them as it renews.
local core = require "cistern.core"
local exceptions = require "cistern.base.exceptions"
local expect = require "cistern.base.expect"
local fail = require "cistern.base.fail"
local read_options = require("cistern.pool.options").read
local schema = require "cistern.base.schema"

local protect, throw, try = exceptions.protect, exceptions.throw, exceptions.try

local fleet = {}

local LONGEST_OVERRIDE = 366 * 86400

local OVERRIDE = [[
  update cistern.budgets_v1 set last_order = last_order + 1, override_order = last_order + 1,
    override_min = $2, override_max = $3, override_until = now() + $4::float8 * interval '1 s', override_reason = $5
  where name = $1 returning last_order]]
local PAUSE = [[
  update cistern.budgets_v1 set last_order = last_order + 1, pause_order = last_order + 1, paused = $2
  where name = $1 returning last_order]]
local PROGRESS = [[
  select count(*) as members, count(*) filter (where last_order >= $2) as applied
  from cistern.members_v1 where budget = $1 and expires > now()]]
local MEMBERS = [[
  select host, pid, pool, demand, greatest(min, 0) as min, max, claim, total,
    extract(epoch from now() - renewed)::float8 as renewed_ago
  from cistern.members_v1 where budget = $1 and expires > now() order by id]]

-- As housekeeping, so that a pause can be lifted through a pool that it has paused.
local function ask(pool, sql, ...)
  local name = core.configured(pool.handle):get "budget.name"
  if not name or name == "false" then
    return fail("invalid", "pool '%s' has no budget", pool.name)
  end
  local view = assert(pool.pool:with { acquire_timeout = 5, query_timeout = 5 })
  view.view.internal = true
  core.view(view.view)
  return view:query(sql, name, ...)
end

local function send_order(pool, sql, ...)
  local row = try(ask(pool, sql, ...))[1]
  return try(row, "no member has joined the budget yet", "unavailable").last_order
end

local function send_override(pool, sizes, duration, reason)
  local options = read_options(try(schema.read({ min = schema.any, max = schema.any }, sizes, "override")))
  local seconds = try(schema.duration("duration", duration or 0))
  local min, max = tonumber(options:get "min" or ""), tonumber(options:get "max" or "")
  if not (min or max) or seconds <= 0 or seconds > LONGEST_OVERRIDE then
    throw "an override needs min or max, and a duration of at most a year"
  elseif min and max and min > max then
    throw("min (%d) must not be more than max (%d)", min, max)
  end
  return send_order(pool, OVERRIDE, min, max, seconds, reason or "override")
end

---Overrides every member's sizes for a time, or ends that.
---@param pool cistern.Pool
---@param sizes? { min?: integer, max?: integer }
---@param duration? number|string
---@param reason? string
---@return integer? order
---@return string? message
---@return string? code
---@return table? details
function fleet.override(pool, sizes, duration, reason)
  if not sizes then
    return protect(send_order, pool, OVERRIDE, nil, nil, nil, reason or "the override was ended")
  end
  expect(sizes, "table", "the sizes")
  return protect(send_override, pool, sizes, duration, reason)
end

---Pauses or resumes every member.
---@param pool cistern.Pool
---@param paused boolean
---@return integer? order
---@return string? message
---@return string? code
---@return table? details
function fleet.pause(pool, paused)
  expect(paused, "boolean", "paused")
  return protect(send_order, pool, PAUSE, paused)
end

---How many members there are, and how many have carried out an order.
---@param pool cistern.Pool
---@param order integer
---@return { members: integer, applied: integer }?
---@return string? message
---@return string? code
---@return table? details
function fleet.progress(pool, order)
  local rows, message, code, details = ask(pool, PROGRESS, order)
  return rows and rows[1], message, code, details
end

---The members whose claims stand, the oldest first.
---@param pool cistern.Pool
---@return table[]?
---@return string? message
---@return string? code
---@return table? details
function fleet.members(pool)
  return ask(pool, MEMBERS)
end

return fleet
