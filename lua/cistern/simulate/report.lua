-- The HTML report of a rehearsal.

local figures = require "cistern.output.figures"
local page = require "cistern.html.page"
local plot = require "cistern.html.plot"
local summary = require "cistern.simulate.summary"

local report = {}

local MAX_MARKS, MAX_ROWS = 360, 2000
local COLUMNS = "Refused: timed out or turned away. Conn-hours: open connections × hours. Waits: for a connection, "
  .. "of the requests that got one. Peak: the most connections open at once. Opened: connects."

local function points_of(run, field, divisor)
  local points = {}
  for i, period in ipairs(run.periods) do
    points[i] = { (i - 0.5) / #run.periods, period[field] / (divisor or 1) }
  end
  return points
end

local function each_run(rehearsal, field, divisor)
  local list = {}
  for i, run in ipairs(rehearsal.runs) do
    list[i] = {
      name = run.name,
      color = plot.color(i),
      style = i == 1 and "main" or nil,
      points = points_of(run, field, divisor),
    }
  end
  return list
end

-- Decisions that would overlap share a mark.
local function marks_of(plan, decisions)
  local marks, last_place = {}, nil
  for _, note in ipairs(decisions) do
    local x = note.at / plan.trace.duration
    if math.floor(x * MAX_MARKS) ~= last_place then
      last_place = math.floor(x * MAX_MARKS)
      marks[#marks + 1] = {
        x = x,
        label = ("%s: min %d, max %d. %s"):format(
          summary.clock(plan, note.at),
          note.min,
          note.max,
          note.text
        ),
      }
    end
  end
  return marks
end

local function plots_of(rehearsal)
  local plan, run = rehearsal.plan, rehearsal.runs[1]
  local period = plan.trace.duration / #run.periods
  local sizes = each_run(rehearsal, "open")
  sizes[#sizes + 1] =
    { name = "policy: max", color = plot.color(1), style = "dashed", points = points_of(run, "max") }
  sizes[#sizes + 1] =
    { name = "policy: in use", color = "faint", style = "area", points = points_of(run, "busy") }
  return {
    {
      title = "Traffic",
      hint = ("Requests a second. Each point of these plots covers %s; times are %s."):format(
        figures.duration(period),
        plan.zone.name
      ),
      series = {
        { name = "requests", color = "faint", style = "area", points = points_of(run, "arrivals", period) },
      },
    },
    {
      title = "Size",
      hint = ("Open connections%s. The ticks above the plot mark the policy's decisions; point at one to read it."):format(
        plan.processes > 1 and (", over all %d processes"):format(plan.processes) or ""
      ),
      series = sizes,
      marks = marks_of(plan, summary.notes(run, "decision")),
    },
    {
      title = "Waits",
      hint = "The 99th percentile of the wait for a connection, on a logarithmic scale.",
      series = each_run(rehearsal, "wait_p99"),
      format = figures.duration,
      log_from = 0.001,
    },
    {
      title = "Refusals",
      -- A pool that is far too small would flatten the policy's line on an even scale.
      hint = "Requests a second that timed out or were turned away, on a logarithmic scale.",
      series = each_run(rehearsal, "refused", period),
      log_from = 10 ^ math.floor(math.log(0.5 / period, 10)), -- below one request in a period
    },
  }
end

local function notes_table(rehearsal, kind, title, text_header)
  local notes = summary.notes(rehearsal.runs[1], kind)
  if #notes == 0 then
    return kind == "decision" and page.heading(title, "The policy never changed the size.") or ""
  end
  local rows, every = { { "Time", "Min", "Max", text_header } }, math.ceil(#notes / MAX_ROWS)
  for i = 1, #notes, every do
    local note = notes[i]
    rows[#rows + 1] =
      { summary.clock(rehearsal.plan, note.at), figures.count(note.min), figures.count(note.max), note.text }
  end
  local hint = kind == "error" and "After each, the pool kept its last good settings."
    or ("%s%s. Where there are many, this is a sample."):format(
      figures.count(#rows - 1),
      rehearsal.plan.processes > 1 and " from the first process, with its own sizes" or " are shown"
    )
  return page.heading(title, hint) .. page.table(rows, "events")
end

---@param rehearsal cistern.simulate.Rehearsal
---@return string html
function report.html(rehearsal)
  local parts = { page.paragraph(summary.verdict(rehearsal), "lead") }
  for _, caveat in ipairs(rehearsal.plan.caveats) do
    parts[#parts + 1] = page.paragraph(caveat, "missed")
  end
  for _, check in ipairs(summary.checks(rehearsal)) do
    parts[#parts + 1] = page.paragraph(check.text, check.met and "met" or "missed")
  end
  parts[#parts + 1] = page.facts(summary.setting(rehearsal.plan))
  parts[#parts + 1] = page.table(summary.rows(rehearsal), "figures")
  parts[#parts + 1] = page.paragraph(COLUMNS, "hint")
  local plan = rehearsal.plan
  local ticks = plot.time_ticks(plan.trace.start, plan.trace.duration, plan.zone)
  for _, figure in ipairs(plots_of(rehearsal)) do
    figure.ticks, figure.format = ticks, figure.format or figures.number
    parts[#parts + 1] = plot.html(figure)
  end
  parts[#parts + 1] = notes_table(rehearsal, "error", "Errors", "Message")
  parts[#parts + 1] = notes_table(rehearsal, "decision", "Decisions", "Reason")
  parts[#parts + 1] = notes_table(rehearsal, "log", "Log", "Message")
  return page.document("Rehearsal of " .. rehearsal.plan.policy:match("[^/]*$"), parts)
end

return report
