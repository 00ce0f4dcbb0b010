-- Why a pool would refuse a decision that is well formed, so that a load or a check can say so before the night.
local host = require "cistern.policy.host"
local sizing = require "cistern.policy.sizing"
local tables = require "cistern.base.tables"
local window = require "cistern.policy.window"

local refusals = {}

---@param settings table a decision, or the settings that decisions have left in force
---@param configured table the pool's, as in a sample
---@return string? reason
function refusals.of(settings, configured)
  if settings.budget and not configured.budget then
    return "it sets budget, and the pool has no budget"
  elseif settings.workers and not configured.workers then
    return "it sets workers, and the pool has no `workers` option"
  end
  local reserves = {}
  for name, rule in pairs(tables.merge(configured.clients or {}, settings.clients or {})) do
    reserves[name] = rule.reserve and rule
  end
  local max = settings.max and math.min(settings.max, tonumber(configured.limit) or math.huge)
  local problem = next(reserves) and host.check_decision { max = max, clients = reserves }
  return problem and (problem:gsub("^bad decision: ", "")) or nil
end

-- A window's settings with the largest `max` that it can have, if that is known.
local function settings_of(w, default, configured)
  local bounds = sizing.bounds[w.use or false]
  if w.use and not bounds or type(default) == "function" and not sizing.bounds[default] then
    return tables.pick(w, { "budget", "workers" }) -- a policy may bring rules of its own
  end
  local settings = tables.merge(type(default) == "table" and default or {}, w)
  if w.use or type(default) == "function" then
    settings.max = w.max or (bounds or sizing.bounds[default]).max
  else
    settings.max = settings.max or tonumber(configured.max)
  end
  settings.max = settings.max and math.max(settings.max, settings.min or 0)
  return settings
end

---The first window or default that the pool would refuse. Rules are judged only where the calendar is the whole
---script, since one around it may change them or the sizes.
---@param calendars table<cistern.Calendar, boolean>
---@param script cistern.Policy
---@param time number windows that have ended by then do not count
---@param configured table
---@return string? reason
function refusals.of_calendars(calendars, script, time, configured)
  local found = {}
  for calendar in pairs(calendars) do
    local function judge(w)
      if not (w.budget or w.workers or w.clients or configured.clients) then
        return nil
      end
      local is_whole = calendar.policy == script
      return refusals.of(
        is_whole and settings_of(w, calendar.default, configured)
          or { budget = w.budget, workers = w.workers },
        configured
      )
    end
    local reason = type(calendar.default) == "table" and judge(calendar.default)
    found[#found + 1] = reason and "policy.calendar: default: " .. reason or nil
    for _, w in ipairs(calendar) do
      reason = judge(w)
      if reason and window.occurrence(w, time) then
        found[#found + 1] = ('policy.calendar: window "%s": %s'):format(w.name, reason)
        break
      end
    end
  end
  table.sort(found)
  return found[1]
end

return refusals
