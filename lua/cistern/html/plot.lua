-- Draws every plot, as HTML that needs no script and fits any width. It is also well-formed XML.

local dates = require "cistern.base.dates"
local html = require "cistern.html"

local escape = html.escape

local plot = {}

local WIDTH, HEIGHT = 1000, 200 -- of the box that the lines are drawn in, and which is stretched to the plot
local COLORS = { "blue", "orange", "green", "violet", "red", "olive" }
local MAX_SERIES = 16
local MINUTE, HOUR, DAY = 60, 3600, dates.DAY
local MAX_TICKS = 8
local LAST_TICK = 0.96 -- a label any further right would leave a narrow page
local TICK_STEPS =
  { 1, 5, 15, 30, 60, 300, 900, 1800, HOUR, 3 * HOUR, 6 * HOUR, 12 * HOUR, DAY, 2 * DAY, 7 * DAY }
local FIGURE = [[
<figure><h2>{title}</h2><p class="hint">{hint}</p><div class="legend">{legend}</div>
<svg xmlns="http://www.w3.org/2000/svg" class="plot" role="img" aria-label="{title}">{axes}
<svg viewBox="0 0 {width} {height}" preserveAspectRatio="none">{lines}</svg>
<g class="marks">{marks}</g></svg></figure>]]
local LEVEL = [[<line x2="100%" y1="{y}" y2="{y}"/><text class="y" x="-6" y="{y}" dy="4">{label}</text>]]
local TICK =
  [[<line x1="{x}" x2="{x}" y2="100%"/><text class="{class}" x="{x}" y="100%" dy="15">{label}</text>]]
local MARK = [[<svg class="mark" x="{x}"><path d="M0 -4l-4 -8h8z"/><title>{label}</title></svg>]]
local BAND = [[<rect class="band" x="{x}" width="{width}" height="100%"/>]]
local LINE = [[<path class="series n{index} {style}" style="--color:var(--{color})" d="{steps}"/>]]
local LEGEND_ENTRY = [[
<label style="--color:var(--{color})"><input type="checkbox" class="n{index}" checked=""/><i class="{style}"></i>{name}
<b></b></label>]]

---@class cistern.html.Series
---@field name string
---@field color string one of plot.css's
---@field style? "main"|"dashed"|"area"|"dots"
---@field points? number[][] pairs of x, from 0 to 1, and a value. The line breaks before one with `after_gap`

---@class cistern.html.Plot
---@field title string
---@field hint? string
---@field series cistern.html.Series[] the first is drawn on top
---@field ticks {x: number, label: string}[]
---@field format fun(value: number): string
---@field max_steps? integer between the levels of an even scale; 5
---@field log_from? number makes the scale logarithmic; smaller values lie on the axis
---@field bands? {from: number, to: number}[] stretches of x to shade
---@field marks? {x: number, label: string}[]

local function fill(template, values)
  return (template:gsub("{(%a+)}", values))
end

local function percent(share)
  return ("%.1f%%"):format(share * 100)
end

-- Each scale gives the values to label, and a function from a value to its height, from 0 to 1.
local function log_scale(lowest, highest)
  local levels = { lowest }
  repeat
    levels[#levels + 1] = levels[#levels] * 10
  until levels[#levels] >= highest
  return levels,
    function(value)
      return math.log(math.max(value, lowest) / lowest) / math.log(levels[#levels] / lowest)
    end
end

local function even_scale(max_steps, highest)
  local levels, step = { 0 }, 10 ^ math.floor(math.log(highest / max_steps, 10))
  for _, factor in ipairs { 2, 2.5, 2 } do
    step = highest / step > max_steps and step * factor or step
  end
  repeat
    levels[#levels + 1] = #levels * step
  until levels[#levels] >= highest * (1 - 1e-9)
  return levels, function(value)
    return value / levels[#levels]
  end
end

local function scale_of(figure)
  local highest = 0
  for _, series in ipairs(figure.series) do
    for _, point in ipairs(series.points or {}) do
      highest = math.max(highest, point[2])
    end
  end
  if figure.log_from then
    return log_scale(figure.log_from, highest)
  end
  return even_scale(figure.max_steps or 5, highest > 0 and highest or 1)
end

local function axes_of(figure, levels, height_of)
  local parts = {}
  for i, level in ipairs(levels) do
    local label = (figure.log_from and i == 1 and "≤" or "") .. figure.format(level)
    parts[i] = fill(LEVEL, { y = percent(1 - height_of(level)), label = escape(label) })
  end
  local every = math.ceil(#figure.ticks / 4) -- a narrow screen has room for four labels
  for i, tick in ipairs(figure.ticks) do
    local class = (i - 1) % every == 0 and "x" or "x minor"
    parts[#parts + 1] = fill(TICK, { x = percent(tick.x), class = class, label = escape(tick.label) })
  end
  for _, band in ipairs(figure.bands or {}) do
    parts[#parts + 1] =
      fill(BAND, { x = percent(band.from), width = percent(math.max(band.to - band.from, 0.001)) })
  end
  return table.concat(parts)
end

local function steps_of(series, height_of)
  local points, steps, left = series.points or {}, {}, 0
  for i, point in ipairs(points) do
    local is_first = i == 1 or point.after_gap or series.style == "dots"
    local is_last = i == #points or points[i + 1].after_gap
    left = is_first and point[1] * WIDTH or left
    steps[i] = ("%s%.1f %.1f%s"):format(
      is_first and "M" or "L",
      point[1] * WIDTH,
      (1 - height_of(point[2])) * HEIGHT,
      series.style == "dots" and "h0"
        or series.style == "area" and is_last and ("V%dH%.1fZ"):format(HEIGHT, left)
        or ""
    )
  end
  return table.concat(steps)
end

---@param figure cistern.html.Plot
---@return string
function plot.html(figure)
  local levels, height_of = scale_of(figure)
  local legend, lines, marks = {}, {}, {}
  for i, series in ipairs(figure.series) do
    local values = { index = i, name = escape(series.name), color = series.color, style = series.style or "" }
    values.steps = steps_of(series, height_of)
    legend[i] = fill(LEGEND_ENTRY, values)
    table.insert(lines, 1, fill(LINE, values))
  end
  for i, mark in ipairs(figure.marks or {}) do
    marks[i] = fill(MARK, { x = percent(mark.x), label = escape(mark.label) })
  end
  return fill(FIGURE, {
    title = escape(figure.title),
    hint = escape(figure.hint or ""),
    legend = #legend > 1 and table.concat(legend) or "",
    axes = axes_of(figure, levels, height_of),
    width = WIDTH,
    height = HEIGHT,
    lines = table.concat(lines, "\n"),
    marks = table.concat(marks, "\n"),
  })
end

---Ticks at round times of the clock.
---@param start number Unix time
---@param duration number
---@param zone cistern.Zone
---@return {x: number, label: string}[]
function plot.time_ticks(start, duration, zone)
  local step
  for _, candidate in ipairs(TICK_STEPS) do
    step = step or (duration / candidate <= MAX_TICKS and candidate or nil)
  end
  step = step or math.ceil(duration / MAX_TICKS / (7 * DAY)) * 7 * DAY
  local format = step >= DAY and "%b %d"
    or duration > DAY and "%a %H:%M"
    or step >= MINUTE and "%H:%M"
    or "%H:%M:%S"
  local ticks = {}
  for offset = -zone:to_wall(start) % math.min(step, DAY), duration * LAST_TICK, step do
    ticks[#ticks + 1] = { x = offset / duration, label = dates.format(zone:to_wall(start + offset), format) }
  end
  return ticks
end

---@param index integer of a series among its like
---@return string
function plot.color(index)
  return COLORS[(index - 1) % #COLORS + 1]
end

---The colors of every page, and the rules for plots. A series is hidden while its box is not ticked.
---@return string css
function plot.style()
  local unticked = {}
  for i = 1, MAX_SERIES do
    unticked[i] = ("figure:has(input.n%d:not(:checked)) path.n%d"):format(i, i)
  end
  return html.read "html/plot.css" .. table.concat(unticked, ",\n") .. " { display: none; }\n"
end

return plot
