-- The HTML report of a rehearsal.

local figures = require "cistern.output.figures"
local page = require "cistern.html.page"
local plot = require "cistern.html.plot"
local summary = require "cistern.simulate.summary"
local tables = require "cistern.base.tables"

local report = {}

local MAX_MARKS, MAX_ROWS = 360, 2000
local PLOTTED_KINDS = 6 -- as many as there are colors
local COLUMNS = "Refused: timed out, turned away or cancelled. Conn-hours: open connections × hours. Waits: for a connection, "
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
  for i, run in ipairs(summary.runs(rehearsal)) do
    list[i] = {
      name = run.name,
      color = plot.color(i),
      style = i == 1 and "main" or nil,
      points = points_of(run, field, divisor),
    }
  end
  return list
end

-- A line for each of the first few kinds, and with `plain` a dashed one beside it.
local function each_kind(rehearsal, field, divisor, plain)
  local list, names = {}, summary.kinds(rehearsal)
  for i = 1, math.min(#names, PLOTTED_KINDS) do
    for _, run in ipairs { rehearsal.policy, plain } do
      local points, values = {}, run.kinds[names[i]].by_period[field]
      for k, value in ipairs(values) do
        points[k] = { (k - 0.5) / #values, value / divisor }
      end
      list[#list + 1] = {
        name = names[i] .. (run == plain and ", no policy" or ""),
        color = plot.color(i),
        style = run == plain and "dashed" or nil,
        points = points,
      }
    end
  end
  return list
end

-- The foot of a logarithmic scale: below one request in a period.
local function least_rate(period)
  return 10 ^ math.floor(math.log(0.5 / period, 10))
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
  local plan, run = rehearsal.plan, rehearsal.policy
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
      hint = "Requests a second that were not served, on a logarithmic scale.",
      series = each_run(rehearsal, "refused", period),
      log_from = least_rate(period),
    },
  }
end

local function kind_plots(rehearsal)
  local count, period = #summary.kinds(rehearsal), rehearsal.plan.trace.duration / #rehearsal.policy.periods
  local which = count > PLOTTED_KINDS
      and (" These are the first %d kinds of the table."):format(PLOTTED_KINDS)
    or ""
  return count < 2 and {}
    or {
      {
        title = "Traffic by kind",
        hint = "Requests a second." .. which,
        series = each_kind(rehearsal, "arrivals", period),
      },
      {
        title = "Waits by kind",
        hint = "The 99th percentile of the wait for a connection, on a logarithmic scale." .. which,
        series = each_kind(rehearsal, "wait_p99", 1, rehearsal.no_policy),
        format = figures.duration,
        log_from = 0.001,
      },
      {
        title = "Refusals by kind",
        hint = "Requests a second that were not served, on a logarithmic scale." .. which,
        series = each_kind(rehearsal, "refused", period, rehearsal.no_policy),
        log_from = least_rate(period),
      },
    }
end

local function kind_tables(rehearsal)
  local names, pools = summary.kinds(rehearsal), summary.runs(rehearsal)
  if #names == 0 then
    return ""
  end
  local rows, hints = summary.kind_rows(rehearsal, names)
  local shares = { { "Kind" } }
  for i, name in ipairs(names) do
    shares[i + 1] = { name }
    for k, run in ipairs(pools) do
      shares[1][k + 1], shares[i + 1][k + 1] = run.name, figures.percent(run.kinds[name].refused_share)
    end
  end
  local by_pool = page.heading("Kinds in each pool", "The share of each kind that was refused.")
    .. page.table(shares, "figures kinds")
  return page.heading("Kinds", table.concat(hints, " "))
    .. page.table(rows, "figures kinds")
    .. (#pools > 1 and #names > 1 and by_pool or "")
end

local function notes_table(rehearsal, kind, title, text_header)
  local notes = summary.notes(rehearsal.policy, kind)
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
  local plan, headline, reasons = rehearsal.plan, summary.lead(rehearsal)
  local parts = { page.paragraph(headline, "lead") }
  local caveats = tables.map(plan.caveats, function(text)
    return { text = text }
  end)
  for _, list in ipairs { reasons, caveats, summary.checks(rehearsal) } do
    for _, item in ipairs(list) do
      parts[#parts + 1] =
        page.paragraph(item.text, list == caveats and "caveat" or item.met and "met" or "missed")
    end
  end
  parts[#parts + 1] = page.facts(summary.setting(plan))
  parts[#parts + 1] = page.table(summary.rows(rehearsal), "figures")
  parts[#parts + 1] = page.paragraph(COLUMNS, "hint")
  parts[#parts + 1] = rehearsal.verdict
    and page.paragraph(summary.against_peak(rehearsal) --[[@as string]], "plain")
  parts[#parts + 1] = kind_tables(rehearsal)
  local ticks = plot.time_ticks(plan.trace.start, plan.trace.duration, plan.zone)
  for _, list in ipairs { plots_of(rehearsal), kind_plots(rehearsal) } do
    for _, figure in ipairs(list) do
      figure.ticks, figure.format = ticks, figure.format or figures.number
      parts[#parts + 1] = plot.html(figure)
    end
  end
  parts[#parts + 1] = notes_table(rehearsal, "error", "Errors", "Message")
  parts[#parts + 1] = notes_table(rehearsal, "decision", "Decisions", "Reason")
  parts[#parts + 1] = notes_table(rehearsal, "log", "Log", "Message")
  return page.document("Rehearsal of " .. rehearsal.plan.policy:match("[^/]*$"), parts)
end

return report
