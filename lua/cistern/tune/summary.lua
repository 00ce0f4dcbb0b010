-- Shows the result of `tune`: for the terminal, as JSON and as a page.

local figures = require "cistern.output.figures"
local json = require "cistern.output.json"
local page = require "cistern.html.page"
local plot = require "cistern.html.plot"
local tables = require "cistern.base.tables"
local terminal = require "cistern.output.terminal"

local summary = {}

local JSON_VERSION = 1
local BAR = 36

local function rows_of(result)
  local rows = { { "Size", "Requests/s", "Mean time" } }
  for i, point in ipairs(result.curve) do
    rows[i + 1] =
      { figures.count(point.connections), figures.number(point.throughput), figures.duration(point.latency) }
  end
  return rows
end

local function advice_of(plan, result)
  local advice = result.advice
  local each = plan.processes > 1 and (" in each of %d processes"):format(plan.processes) or ""
  return ("Recommended: min = %d, max = %d%s."):format(advice.min, advice.max, each),
    ("The smallest size within 5%% of the best throughput (%s a second, at %d) is %d."):format(
      figures.number(advice.best.throughput),
      advice.best.connections,
      advice.total
    )
end

---@param plan cistern.tune.Plan
---@param result cistern.tune.Result
---@return string
function summary.text(plan, result)
  local lines = terminal.columns(rows_of(result), "<>")
  for i, point in ipairs(result.curve) do
    local bar = ("#"):rep(math.ceil(BAR * point.throughput / result.advice.best.throughput))
    lines[i + 1] = lines[i + 1] .. "  " .. bar .. (point.connections == result.advice.total and " <" or "")
  end
  lines[#lines + 1] = ("\n%s\n%s"):format(advice_of(plan, result))
  for _, note in ipairs(result.notes) do
    lines[#lines + 1] = terminal.printable(note)
  end
  return table.concat(lines, "\n") .. "\n"
end

---@param plan cistern.tune.Plan
---@param result cistern.tune.Result
---@return string
function summary.json(plan, result)
  local curve = tables.map(result.curve, function(point)
    return tables.pick(point, { "connections", "throughput", "latency", "errors" })
  end)
  return json.document {
    version = JSON_VERSION,
    curve = curve,
    min = result.advice.min,
    max = result.advice.max,
    total = result.advice.total,
    processes = plan.processes,
    still_rising = result.advice.still_rising,
    notes = result.notes,
  }
end

local function plot_of(result, field, title, hint, format)
  local widest = math.log(math.max(result.curve[#result.curve].connections, 2))
  local points, ticks, chosen = {}, {}, {}
  for i, point in ipairs(result.curve) do
    points[i] = { math.log(point.connections) / widest, point[field] }
    chosen[1] = point.connections == result.advice.total and points[i] or chosen[1]
  end
  for power = 0, math.floor(widest / math.log(2) + 1e-9) do
    ticks[#ticks + 1] = { x = power * math.log(2) / widest, label = figures.count(2 ^ power) }
  end
  return plot.html {
    title = title,
    hint = hint,
    ticks = ticks,
    format = format,
    series = {
      { name = "recommended", color = "orange", style = "dots", points = chosen },
      { name = "measured", color = "blue", style = "dots", points = points },
      { name = "curve", color = "blue", style = "main", points = points },
    },
  }
end

---@param plan cistern.tune.Plan
---@param result cistern.tune.Result
---@return string html
function summary.html(plan, result)
  local recommendation, reason = advice_of(plan, result)
  local parts = { page.paragraph(recommendation .. " " .. reason, "lead") }
  for _, note in ipairs(result.notes) do
    parts[#parts + 1] = page.paragraph(note, "hint")
  end
  parts[#parts + 1] =
    plot_of(result, "throughput", "Throughput", "Requests a second, by pool size.", figures.number)
  parts[#parts + 1] =
    plot_of(result, "latency", "Time", "The mean time of a request, by pool size.", figures.duration)
  parts[#parts + 1] = page.table(rows_of(result), "plain")
  return page.document("Throughput against pool size", parts)
end

return summary
