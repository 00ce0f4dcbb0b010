-- Finds out whether a rehearsal tries a policy's calendar at all.

local core = require "cistern.core"
local dates = require "cistern.base.dates"
local exceptions = require "cistern.base.exceptions"

local try = exceptions.try

local windows = {}

local function overlaps(trace, from, to)
  return from < trace.start + trace.duration and to > trace.start
end

---A sentence if the policy has a calendar, none of whose windows falls in the trace.
---@param plan cistern.simulate.Plan
---@return string?
function windows.caveat(plan)
  local trace = plan.trace
  local script = try(core.load_policy(plan.policy, trace.start))
  local coming, ramps, nearest = try(script:windows(trace.start)), false, nil
  for _, window in ipairs(coming) do
    if overlaps(trace, window.from, window.to) then
      return nil
    end
    ramps = ramps or overlaps(trace, window.warm_from, window.cool_until)
    nearest = (not nearest or window.from < nearest.from) and window or nearest
  end
  for _, window in ipairs(not nearest and try(script:windows(0)) or {}) do -- all are past
    nearest = (not nearest or window.from > nearest.from) and window or nearest
  end
  return nearest
    and (
      "No window of the policy's calendar fell in the trace%s, so no window was rehearsed. "
      .. '--peak-at "%s" puts the peak at the start of "%s".'
    ):format(
      ramps and ", but for a warm-up or a cool-down" or "",
      dates.format(plan.zone:to_wall(nearest.from), "%Y-%m-%d %H:%M"),
      nearest.name
    )
end

return windows
