-- Puts a rehearsal into words and figures, for the terminal, for JSON and for the report.

local dates = require "cistern.base.dates"
local figures = require "cistern.output.figures"
local json = require "cistern.output.json"
local model = require "cistern.simulate.model"
local tables = require "cistern.base.tables"
local terminal = require "cistern.output.terminal"

local summary = {}

local count, duration, number, percent = figures.count, figures.duration, figures.number, figures.percent
local JSON_VERSION = 1
local TALLY_FIELDS =
  [[requests attempts served refused served_share refused_share timeouts rejected query_timeouts
  wait_mean wait_p50 wait_p99 wait_max ]]
local RUN_FIELDS = TALLY_FIELDS
  .. [[name kind min max carries_peak connection_seconds connection_hours peak_connections opened connect_errors
  resizes policy_errors]]
local KIND_FIELDS = TALLY_FIELDS .. "latency_p50 latency_p99 busy_seconds lock_seconds"

local OBJECTIVES = {
  wait_p99 = { "p99 wait", duration },
  refused = { "refused requests", count },
  refused_share = { "refused requests", percent },
  connection_hours = { "connection-hours", number },
  peak_connections = { "connections at the peak", count },
}

---The wall clock at `offset` seconds into the trace.
---@param plan cistern.simulate.Plan
---@param offset number
---@param format? string as for os.date
---@return string
function summary.clock(plan, offset, format)
  return dates.format(plan.zone:to_wall(plan.trace.start + offset), format or "%Y-%m-%d %H:%M:%S")
end

---What was simulated, as pairs of a label and a text.
---@param plan cistern.simulate.Plan
---@return string[][]
function summary.setting(plan)
  local trace = plan.trace
  local options = tables.map(tables.keys(plan.options), function(name)
    return (", %s %s"):format(name, plan.options[name])
  end)
  return {
    { "Policy", plan.policy },
    {
      "Traffic",
      ("%s requests in %s from %s %s, peak %s a second%s"):format(
        count(trace.requests),
        duration(trace.duration),
        summary.clock(plan, 0, "%Y-%m-%d %H:%M"),
        plan.zone.name,
        number(trace.peak),
        plan.origin and ", from " .. plan.origin or ""
      ),
    },
    { "Database", model.describe(plan.model) },
    {
      "Pools",
      ("%d %s%s%s, seed %d%s"):format(
        plan.processes,
        plan.processes == 1 and "process" or "processes",
        plan.budget and (", budget %d"):format(plan.budget) or "",
        table.concat(options),
        plan.seed,
        plan.processes > 1 and ". A size in a pool's name is for each process; the figures add them up" or ""
      ),
    },
  }
end

---The comparison, with its header.
---@param rehearsal cistern.simulate.Rehearsal
---@return string[][]
function summary.rows(rehearsal)
  local rows =
    { { "Pool", "Refused", "Share", "Conn-hours", "Wait p50", "Wait p99", "Longest", "Peak", "Opened" } }
  for i, run in ipairs(rehearsal.runs) do
    rows[i + 1] = {
      run.name,
      count(run.refused),
      percent(run.refused_share),
      number(run.connection_hours),
      duration(run.wait_p50),
      duration(run.wait_p99),
      duration(run.wait_max),
      count(run.peak_connections),
      count(run.opened),
    }
  end
  return rows
end

---How the policy did against the fixed size for the peak.
---@param rehearsal cistern.simulate.Rehearsal
---@return string
function summary.verdict(rehearsal)
  local run, fixed = rehearsal.runs[1], rehearsal.peak_run
  local refusals = run.refused == 0 and "nothing"
    or ("%s requests (%s)"):format(count(run.refused), percent(run.refused_share))
  if not fixed then
    return ("The policy refused %s, on %s connection-hours."):format(refusals, number(run.connection_hours))
  end
  local role = fixed.carries_peak and "the smallest fixed size that carries the peak"
    or "the fastest fixed size, since none carries the peak"
  if fixed.refused > 0 then
    role = ("%s (it refused %s)"):format(role, count(fixed.refused))
  end
  local share = percent(run.connection_seconds / math.max(fixed.connection_seconds, 1e-9))
  return ("The policy refused %s, on %s of the connection-hours of %s, %s."):format(
    refusals,
    share,
    fixed.name,
    role
  )
end

---@param run cistern.simulate.Run
---@param kind "decision"|"log"|"error"
---@return cistern.simulate.Note[]
function summary.notes(run, kind)
  local notes = {}
  for _, note in ipairs(run.notes) do
    notes[#notes + 1] = note.kind == kind and note or nil
  end
  return notes
end

---A sentence for each objective, and one if the policy failed.
---@param rehearsal cistern.simulate.Rehearsal
---@return {met: boolean, text: string}[]
function summary.checks(rehearsal)
  local checks, run = {}, rehearsal.runs[1]
  local first = summary.notes(run, "error")[1]
  if first then
    local how_often = run.policy_errors >= 100 and "100 times and was then left out"
      or run.policy_errors .. " time(s)"
    local text = ("The policy failed %s, first at %s: %s"):format(
      how_often,
      summary.clock(rehearsal.plan, first.at),
      first.text
    )
    checks[1] = { met = false, text = text }
  end
  for _, objective in ipairs(rehearsal.objectives) do
    local label, format = OBJECTIVES[objective.name][1], OBJECTIVES[objective.name][2]
    local text = ("%s: %s %s, at most %s allowed"):format(
      objective.met and "Met" or "Missed",
      label,
      format(objective.value),
      format(objective.limit)
    )
    if not objective.met and objective.value <= objective.limit then
      text = text .. ", but more than 1% of the requests were refused"
    end
    checks[#checks + 1] = { met = objective.met, text = text }
  end
  return checks
end

---@param rehearsal cistern.simulate.Rehearsal
---@return string
function summary.text(rehearsal)
  local lines = {}
  for i, pair in ipairs(summary.setting(rehearsal.plan)) do
    lines[i] = ("%-9s %s"):format(pair[1], terminal.printable(pair[2]))
  end
  local comparison = table.concat(terminal.columns(summary.rows(rehearsal), "<>"), "\n")
  lines[#lines + 1] = ("\n%s\n\n%s"):format(comparison, summary.verdict(rehearsal))
  for _, caveat in ipairs(rehearsal.plan.caveats) do
    lines[#lines + 1] = "Note: " .. terminal.printable(caveat)
  end
  for _, check in ipairs(summary.checks(rehearsal)) do
    lines[#lines + 1] = terminal.printable(check.text)
  end
  return table.concat(lines, "\n") .. "\n"
end

local function json_notes(rehearsal, kind, text_key)
  local list = {}
  for i, note in ipairs(summary.notes(rehearsal.runs[1], kind)) do
    local time = dates.iso(rehearsal.plan.trace.start + note.at)
    list[i] = { time = time, min = note.min, max = note.max, [text_key] = note.text }
  end
  return list
end

local function picked(from, fields)
  local values = {}
  for field in fields:gmatch "%S+" do
    values[field] = from[field]
  end
  return values
end

---Results alone: the same trace and seed give the same text, however the file was spelled or named.
---@param rehearsal cistern.simulate.Rehearsal
---@return string
function summary.json(rehearsal)
  local plan, runs = rehearsal.plan, {}
  for i, run in ipairs(rehearsal.runs) do
    runs[i] = picked(run, RUN_FIELDS)
    runs[i].kinds = {}
    for name, kind in pairs(run.kinds) do
      runs[i].kinds[name] = picked(kind, KIND_FIELDS)
    end
  end
  return json.document {
    version = JSON_VERSION,
    passed = rehearsal.passed,
    caveats = plan.caveats,
    scale = plan.scale,
    seed = plan.seed,
    processes = plan.processes,
    budget = plan.budget,
    model = plan.model,
    trace = {
      start = dates.iso(plan.trace.start),
      duration = plan.trace.duration,
      requests = runs[1].requests,
      peak_rate = plan.trace.peak,
    },
    policy = table.remove(runs, 1),
    comparisons = runs,
    objectives = rehearsal.objectives,
    decisions = json_notes(rehearsal, "decision", "reason"),
    logs = json_notes(rehearsal, "log", "message"),
    errors = json_notes(rehearsal, "error", "message"),
  }
end

return summary
