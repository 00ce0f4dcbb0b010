-- Limits that a policy's run must keep, for all its requests or for one kind.

local exceptions = require "cistern.base.exceptions"
local figures = require "cistern.output.figures"
local runs = require "cistern.simulate.runs"
local tables = require "cistern.base.tables"

local objectives = {}

---@class cistern.simulate.Limit
---@field name string of a run's figure
---@field limit number the most that is allowed
---@field kind? string

---@class cistern.simulate.Objective: cistern.simulate.Limit
---@field value number
---@field met boolean

local FIGURES = {
  wait_p99 = { label = "p99 wait", format = figures.duration, is_p99 = true },
  latency_p99 = { label = "p99 time", format = figures.duration, is_p99 = true },
  refused = { label = "refused requests", format = figures.count },
  refused_share = { label = "refused requests", format = figures.percent },
  connection_hours = { label = "connection-hours", format = figures.number },
  peak_connections = { label = "connections at the peak", format = figures.count },
}

---Throws for a limit on a kind that the plan does not have.
---@param plan cistern.simulate.Plan
function objectives.check(plan)
  local names = runs.names(plan)
  for _, limit in ipairs(plan.objectives) do
    local problem = limit.kind and runs.unknown_kind(limit.kind, names)
    if problem then
      exceptions.throw("in an objective, %s", problem)
    end
  end
end

---@param limits cistern.simulate.Limit[]
---@param run cistern.simulate.Run
---@return cistern.simulate.Objective[]
function objectives.judge(limits, run)
  return tables.map(limits, function(limit)
    local tally = limit.kind and run.kinds[limit.kind] or run
    -- A refused request never got its answer, so more than 1% of them miss any p99.
    local met = tally[limit.name] <= limit.limit
      and not (FIGURES[limit.name].is_p99 and tally.refused_share > 0.01)
    return tables.merge(limit, { value = tally[limit.name], met = met })
  end)
end

---@param objective cistern.simulate.Objective
---@return string
function objectives.describe(objective)
  local figure = FIGURES[objective.name]
  return ("%s: %s%s %s, at most %s allowed%s"):format(
    objective.met and "Met" or "Missed",
    figure.label,
    objective.kind and " of " .. objective.kind or "",
    figure.format(objective.value),
    figure.format(objective.limit),
    not objective.met
        and objective.value <= objective.limit
        and ", but more than 1% of the requests were refused"
      or ""
  )
end

return objectives
