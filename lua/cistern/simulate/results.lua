-- A rehearsal as JSON.

local dates = require "cistern.base.dates"
local json = require "cistern.output.json"
local summary = require "cistern.simulate.summary"
local tables = require "cistern.base.tables"

local results = {}

local VERSION = 1
local TALLY_FIELDS =
  [[requests attempts served refused served_share refused_share timeouts rejected query_timeouts
  wait_mean wait_p50 wait_p99 wait_max latency_p50 latency_p99 ]]
local RUN_FIELDS = TALLY_FIELDS
  .. [[name kind min max carries_peak connection_seconds connection_hours peak_connections opened connect_errors
  resizes policy_errors]]
local KIND_FIELDS = TALLY_FIELDS .. "busy_seconds lock_seconds"

local function picked(from, fields)
  local values = {}
  for field in fields:gmatch "%S+" do
    values[field] = from[field]
  end
  return values
end

local function figures_of(run)
  local values = tables.merge(picked(run, RUN_FIELDS), { kinds = {} })
  for name, kind in pairs(run.kinds) do
    values.kinds[name] = picked(kind, KIND_FIELDS)
  end
  return values
end

local function notes_of(rehearsal, kind, text_key)
  return tables.map(summary.notes(rehearsal.policy, kind), function(note)
    local time = dates.iso(rehearsal.plan.trace.start + note.at)
    return { time = time, min = note.min, max = note.max, [text_key] = note.text }
  end)
end

---Results alone: the same trace and seed give the same text, however the file was spelled or named.
---@param rehearsal cistern.simulate.Rehearsal
---@return string
function results.json(rehearsal)
  local plan = rehearsal.plan
  return json.document {
    version = VERSION,
    passed = rehearsal.passed,
    verdict = rehearsal.verdict,
    caveats = plan.caveats,
    scale = plan.scale,
    seed = plan.seed,
    processes = plan.processes,
    budget = plan.budget,
    model = plan.model,
    trace = {
      start = dates.iso(plan.trace.start),
      duration = plan.trace.duration,
      requests = rehearsal.policy.requests,
      peak_rate = plan.trace.peak,
    },
    policy = figures_of(rehearsal.policy),
    no_policy = rehearsal.no_policy and figures_of(rehearsal.no_policy),
    comparisons = tables.map(rehearsal.comparisons, figures_of),
    objectives = rehearsal.objectives,
    decisions = notes_of(rehearsal, "decision", "reason"),
    logs = notes_of(rehearsal, "log", "message"),
    errors = notes_of(rehearsal, "error", "message"),
  }
end

return results
