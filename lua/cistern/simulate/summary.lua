-- Puts a rehearsal into words and figures, for the terminal and for the report.

local core = require "cistern.core"
local dates = require "cistern.base.dates"
local figures = require "cistern.output.figures"
local model = require "cistern.simulate.model"
local objectives = require "cistern.simulate.objectives"
local runs = require "cistern.simulate.runs"
local tables = require "cistern.base.tables"
local terminal = require "cistern.output.terminal"
local verdict = require "cistern.simulate.verdict"

local summary = {}

local count, duration, number, percent = figures.count, figures.duration, figures.number, figures.percent
local MOST_KINDS = 20 -- in the terminal
local RESULTS = { better = "better", worse = "worse", same = "the same", trade = "a trade" }

---The wall clock at `offset` seconds into the trace.
---@param plan cistern.simulate.Plan
---@param offset number
---@param format? string as for os.date
---@return string
function summary.clock(plan, offset, format)
  return dates.format(plan.zone:to_wall(plan.trace.start + offset), format or "%Y-%m-%d %H:%M:%S")
end

local function describe_database(plan)
  local text = model.describe(plan.model)
  for _, part in ipairs { { plan.locks, "stall", "stalls" }, { plan.slowdowns, "slowdown", "slowdowns" } } do
    text = text .. (next(part[1] or {}) and ", " .. figures.counted(#part[1], part[2], part[3]) or "")
  end
  return text
end

-- A recording has every option.
local function is_default(name, text)
  local options = core.options()
  local option = core.pool_options()[name]
  local default = option and option.default and options:set(name, option.default) and options:get(name)
  return default and options:set(name, text) and options:get(name) == default
end

local function describe_pools(plan)
  local parts = {
    figures.counted(plan.processes, "process", "processes"),
    plan.budget and ("budget %d"):format(plan.budget),
  }
  for _, name in ipairs(tables.keys(plan.options)) do
    local text = plan.options[name]
    parts[#parts + 1] = not (runs.TARGET[name] or is_default(name, text)) and name .. " " .. text or nil
  end
  parts[#parts + 1] = next(plan.clients or {})
    and "rules for " .. table.concat(tables.keys(plan.clients), " and ")
  parts[#parts + 1] = ("seed %d"):format(plan.seed)
  return table.concat(parts, ", ")
    .. (plan.processes > 1 and ". A size in a pool's name is for each process; the figures add them up" or "")
end

---What was simulated, as pairs of a label and a text.
---@param plan cistern.simulate.Plan
---@return string[][]
function summary.setting(plan)
  local trace = plan.trace
  local traffic = ("%s requests in %s from %s %s, peak %s a second%s%s"):format(
    count(trace.requests),
    duration(trace.duration),
    summary.clock(plan, 0, "%Y-%m-%d %H:%M"),
    plan.zone.name,
    number(trace.peak),
    plan.origin and ", from " .. plan.origin or "",
    plan.scale ~= 1 and (", times %s"):format(number(plan.scale)) or ""
  )
  return {
    { "Policy", plan.policy },
    { "Traffic", traffic },
    { "Database", describe_database(plan) },
    { "Pools", describe_pools(plan) },
  }
end

---Every pool once: the policy's, the one with no policy, and the others.
---@param rehearsal cistern.simulate.Rehearsal
---@return cistern.simulate.Run[]
function summary.runs(rehearsal)
  local plain = rehearsal.no_policy
  local list = { rehearsal.policy, plain and tables.merge(plain, { name = "no policy" }) }
  for _, run in ipairs(rehearsal.comparisons) do
    list[#list + 1] = run ~= plain and run or nil
  end
  return list
end

---The comparison, with its header.
---@param rehearsal cistern.simulate.Rehearsal
---@return string[][]
function summary.rows(rehearsal)
  local rows =
    { { "Pool", "Refused", "Share", "Conn-hours", "Wait p50", "Wait p99", "Longest", "Peak", "Opened" } }
  for i, run in ipairs(summary.runs(rehearsal)) do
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

---The names of the kinds: those that the policy changed, then those with the most refusals, then the busiest.
---None if the work was not told apart.
---@param rehearsal cistern.simulate.Rehearsal
---@return string[]
function summary.kinds(rehearsal)
  local names, ranks = rehearsal.plan.kinds and runs.names(rehearsal.plan) or {}, {}
  for i, name in ipairs(names) do
    local kind, changed =
      rehearsal.policy.kinds[name], rehearsal.verdict and rehearsal.verdict.kinds[name] ~= "same"
    ranks[name] = { changed and 1 or 0, kind.refused, kind.requests, -i }
  end
  table.sort(names, function(a, b)
    local at = 1
    while at < #ranks[a] and ranks[a][at] == ranks[b][at] do
      at = at + 1
    end
    return ranks[a][at] > ranks[b][at]
  end)
  return names
end

local function has_retries(rehearsal)
  local plain = rehearsal.no_policy or rehearsal.policy
  return math.max(rehearsal.policy.attempts, plain.attempts) > plain.requests
end

---The figures of these kinds, with a header.
---@param rehearsal cistern.simulate.Rehearsal
---@param names string[]
---@return string[][] rows
---@return string[] hints how to read them
function summary.kind_rows(rehearsal, names)
  local plain, retries = rehearsal.no_policy, has_retries(rehearsal)
  local columns = {
    { "Refused", "refused", count },
    { "Share", "refused_share", percent },
    { "Wait p99", "wait_p99", duration },
    { "Time p99", "latency_p99", duration },
    retries and { "Attempts", "attempts", count } or nil,
  }
  local rows = { { "Kind", "Requests" } }
  for i, name in ipairs(names) do
    rows[i + 1] = { name, count(rehearsal.policy.kinds[name].requests) }
  end
  for i, row in ipairs(rows) do
    local name = names[i - 1]
    for _, column in ipairs(columns) do
      local title, field, format = column[1], column[2], column[3]
      row[#row + 1] = not name and title
        or format(rehearsal.policy.kinds[name][field])
          .. (plain and " / " .. format(plain.kinds[name][field]) or "")
    end
    row[#row + 1] = plain and (name and RESULTS[rehearsal.verdict.kinds[name]] or "Verdict")
  end
  local hints = { plain and "Each pair is with the policy / with none." }
  hints[#hints + 1] = "Time: from arrival to answer, of the requests that were served."
  hints[#hints + 1] = retries and "A caller that retries counts once, as refused if its last attempt failed."
    or nil
  return rows, hints
end

local function refusals_of(run)
  return run.refused == 0 and "nothing"
    or ("%s requests (%s)"):format(count(run.refused), percent(run.refused_share))
end

---What a reader must see first: whether the policy beats no policy, and why.
---@param rehearsal cistern.simulate.Rehearsal
---@return string headline
---@return {met: boolean, text: string}[] reasons
function summary.lead(rehearsal)
  if rehearsal.verdict then
    return verdict.words(rehearsal.verdict, rehearsal.no_policy)
  end
  local run = rehearsal.policy
  return ("The policy refused %s, on %s connection-hours."):format(
    refusals_of(run),
    number(run.connection_hours)
  ),
    {}
end

---How the policy did against the fixed size for the peak, if that was run.
---@param rehearsal cistern.simulate.Rehearsal
---@return string?
function summary.against_peak(rehearsal)
  local run, fixed = rehearsal.policy, rehearsal.comparisons[2]
  if not fixed then
    return nil
  end
  local role = fixed.carries_peak and "the smallest fixed size that carries the peak"
    or (rehearsal.plan.kinds and "the fixed size that refuses least" or "the fastest fixed size")
      .. ", since none carries the peak"
  if fixed.refused > 0 then
    role = ("%s (it refused %s)"):format(role, count(fixed.refused))
  end
  local share = percent(run.connection_seconds / math.max(fixed.connection_seconds, 1e-9))
  return ("The policy refused %s, on %s of the connection-hours of %s, %s."):format(
    refusals_of(run),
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
  local checks, run = {}, rehearsal.policy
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
    checks[#checks + 1] = { met = objective.met, text = objectives.describe(objective) }
  end
  return checks
end

local function kind_lines(rehearsal)
  local names, more = summary.kinds(rehearsal), 0
  while #names > MOST_KINDS do
    names[#names], more = nil, more + 1
  end
  local rows, hints = summary.kind_rows(rehearsal, names)
  local lines = terminal.columns(rows, "<>")
  lines[#lines + 1] = more > 0 and ("--report and --json have %d more."):format(more) or nil
  for _, hint in ipairs(hints) do
    lines[#lines + 1] = hint
  end
  return #names > 0 and lines or {}
end

---@param rehearsal cistern.simulate.Rehearsal
---@return string
function summary.text(rehearsal)
  local headline, reasons = summary.lead(rehearsal)
  local lead, ending = { headline }, { summary.against_peak(rehearsal) }
  for _, reason in ipairs(reasons) do
    lead[#lead + 1] = "  " .. reason.text
  end
  for _, caveat in ipairs(rehearsal.plan.caveats) do
    lead[#lead + 1] = "Note: " .. caveat
  end
  for _, check in ipairs(summary.checks(rehearsal)) do
    ending[#ending + 1] = check.text
  end
  local setting = tables.map(summary.setting(rehearsal.plan), function(pair)
    return ("%-9s %s"):format(pair[1], pair[2])
  end)
  local blocks = {}
  for _, lines in ipairs {
    lead,
    setting,
    terminal.columns(summary.rows(rehearsal), "<>"),
    kind_lines(rehearsal),
    ending,
  } do
    blocks[#blocks + 1] = lines[1] and table.concat(tables.map(lines, terminal.printable), "\n") .. "\n"
  end
  return table.concat(blocks, "\n")
end

return summary
