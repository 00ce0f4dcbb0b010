-- The parts of a self-contained HTML page: its frame, tables and plots. It has no script and fetches nothing.

local page = {}

local STYLE = [[
:root { color-scheme: light dark; --ink: #1c2430; --soft: #5b6675; --rule: #dfe3e9; --paper: #fff; --tint: #f4f6f9;
  --good: #17734a; --bad: #b3261e; --s1: #1463d6; --s2: #d1730a; --s3: #14866d; --s4: #a848b5; --s5: #c23b55;
  --s6: #77801a; --s0: #7d8898 }
@media (prefers-color-scheme: dark) { :root { --ink: #e4e8ee; --soft: #9aa5b4; --rule: #303844; --paper: #14181f;
  --tint: #1c222b; --good: #5fd39b; --bad: #ff8a80; --s1: #62a4ff; --s2: #f2a444; --s3: #45c4a6; --s4: #d48be0;
  --s5: #f27d92; --s6: #b9c24d } }
* { box-sizing: border-box }
body { margin: 0 auto; max-width: 68rem; padding: 1.5rem 1rem 3rem; background: var(--paper); color: var(--ink);
  font: 15px/1.5 system-ui, sans-serif; overflow-wrap: anywhere }
h1 { font-size: 1.5rem; margin: 0 0 .5rem } h2 { font-size: 1.05rem; margin: 2rem 0 0 }
p { margin: .4rem 0 } .lead { font-size: 1.1rem } .hint, dt, th { color: var(--soft) } .hint { font-size: .87rem }
.met, .missed { padding: .4rem .7rem; border-left: 4px solid var(--good); background: var(--tint) }
.missed { border-color: var(--bad) }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .1rem 1rem; margin: 1rem 0 } dd { margin: 0 }
.table { overflow: auto; max-height: 26rem; margin: .6rem 0 }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap }
th, td { padding: .3rem .6rem; text-align: right; border-bottom: 1px solid var(--rule) }
th { position: sticky; top: 0; z-index: 1; background: var(--paper); font-weight: 500 }
tr > :first-child { text-align: left; padding-left: 0 }
.figures tr > :first-child { position: sticky; left: 0; background: var(--paper) }
.figures tbody tr:first-child { font-weight: 600 }
.events tr > :last-child { text-align: left; width: 100% }
figure { margin: 2.8rem 0 }
.legend { display: flex; flex-wrap: wrap; gap: 0 1rem; font-size: .87rem; margin: .3rem 0 }
.legend label { cursor: pointer } .legend input { accent-color: var(--c); vertical-align: -2px; margin-left: 0 }
.plot { position: relative; height: 12rem; margin: 1rem .8rem 1.9rem 3.6rem; font-size: .75rem; color: var(--soft) }
.plot svg { width: 100%; height: 100%; overflow: visible; display: block }
.plot span { position: absolute; white-space: nowrap }
.y { right: calc(100% + .4rem); transform: translateY(-50%) } .x { top: calc(100% + .3rem); transform: translateX(-50%) }
path { fill: none; stroke: var(--c); stroke-width: 1.4; stroke-linejoin: round; vector-effect: non-scaling-stroke }
.grid { --c: var(--rule); stroke-width: 1 } .main { stroke-width: 2 } .dashed { stroke-dasharray: 4 3; stroke-width: 1 }
.area { fill: var(--c); fill-opacity: .2; stroke-width: 1 } .dots { stroke-width: 8; stroke-linecap: round }
.mark { --c: var(--ink); opacity: .55 } .mark:hover { opacity: 1; stroke-width: 4 }
@media (max-width: 40rem) { .x.minor { display: none } .plot { height: 9rem } dl { display: block } dd { margin-bottom: .4rem } }
]]

local ENTITIES = { ["&"] = "&amp;", ["<"] = "&lt;", [">"] = "&gt;", ['"'] = "&quot;", ["'"] = "&#39;" }
local WIDTH, HEIGHT = 1000, 200
local COLOURS = 6

---@param text string
---@return string
function page.escape(text)
  return (text:gsub("[&<>\"']", ENTITIES):gsub("%c", " "))
end

local escape = page.escape

---@param text string
---@param class string
---@return string
function page.paragraph(text, class)
  return ('<p class="%s">%s</p>'):format(class, escape(text))
end

---@param title string
---@param hint string
---@return string
function page.heading(title, hint)
  return ("<h2>%s</h2>\n%s"):format(escape(title), page.paragraph(hint, "hint"))
end

---@param facts string[][] pairs of a label and a text
---@return string
function page.facts(facts)
  local parts = {}
  for i, pair in ipairs(facts) do
    parts[i] = ("<dt>%s</dt><dd>%s</dd>"):format(escape(pair[1]), escape(pair[2]))
  end
  return "<dl>" .. table.concat(parts, "\n") .. "</dl>"
end

---@param rows string[][] the first is the header
---@param class "figures"|"events"|"plain"
---@return string
function page.table(rows, class)
  local lines = {}
  for r, row in ipairs(rows) do
    local cells = {}
    for c, cell in ipairs(row) do
      cells[c] = (r == 1 and "<th>%s</th>" or "<td>%s</td>"):format(escape(cell))
    end
    lines[r] = "<tr>" .. table.concat(cells) .. "</tr>"
  end
  local frame =
    '<div class="table" tabindex="0"><table class="%s"><thead>%s</thead><tbody>\n%s\n</tbody></table></div>'
  return frame:format(class, lines[1], table.concat(lines, "\n", 2))
end

---@class cistern.simulate.Series
---@field name string
---@field colour integer from 1; 0 is grey
---@field style? "main"|"dashed"|"area"|"dots"
---@field hidden? boolean until its box is ticked
---@field points number[][] pairs of x, from 0 to 1, and a value

---@class cistern.simulate.Plot
---@field title string
---@field hint string
---@field series cistern.simulate.Series[] the first is drawn on top
---@field ticks {x: number, label: string}[]
---@field format fun(value: number): string
---@field log_from? number makes the scale logarithmic; smaller values lie on the axis
---@field marks? {x: number, label: string}[]

-- Returns the values to label, and a function from a value to its height, from 0 to 1.
local function scale_of(plot)
  local highest = 0
  for _, series in ipairs(plot.series) do
    for _, point in ipairs(series.points) do
      highest = math.max(highest, point[2])
    end
  end
  local levels, low = { plot.log_from or 0 }, plot.log_from
  if low then
    repeat
      levels[#levels + 1] = levels[#levels] * 10
    until levels[#levels] >= highest
    return levels,
      function(value)
        return math.log(math.max(value, low) / low) / math.log(levels[#levels] / low)
      end
  end
  highest = highest > 0 and highest or 1
  local step = 10 ^ math.floor(math.log(highest / 5, 10))
  for _, factor in ipairs { 2, 2.5, 2 } do
    step = highest / step > 5 and step * factor or step
  end
  repeat
    levels[#levels + 1] = #levels * step
  until levels[#levels] >= highest * (1 - 1e-9)
  return levels, function(value)
    return value / levels[#levels]
  end
end

local function colour_of(series)
  return ("--c:var(--s%d)"):format(series.colour == 0 and 0 or (series.colour - 1) % COLOURS + 1)
end

local function path_of(series, index, height_of)
  local steps = {}
  for i, point in ipairs(series.points) do
    steps[i] = ("%.1f %.1f"):format(point[1] * WIDTH, (1 - height_of(point[2])) * HEIGHT)
  end
  local line = "M" .. table.concat(steps, series.style == "dots" and "h0M" or "L")
  if series.style == "area" then
    line = ("%sV%dH%.1fZ"):format(line, HEIGHT, series.points[1][1] * WIDTH)
  elseif series.style == "dots" then
    line = line .. "h0"
  end
  return ('<path class="n%d %s" style="%s" d="%s"/>'):format(
    index,
    series.style or "line",
    colour_of(series),
    line
  )
end

---@param plot cistern.simulate.Plot
---@return string
function page.plot(plot)
  local levels, height_of = scale_of(plot)
  local grid, labels, legend, shapes = {}, {}, {}, {}
  for i, level in ipairs(levels) do
    local depth = 1 - height_of(level)
    local text = (plot.log_from and i == 1 and "≤" or "") .. plot.format(level)
    grid[#grid + 1] = ("M0 %.1fH%d"):format(depth * HEIGHT, WIDTH)
    labels[#labels + 1] = ('<span class="y" style="top:%.1f%%">%s</span>'):format(depth * 100, escape(text))
  end
  local every = math.ceil(#plot.ticks / 4) -- a narrow screen has room for four labels
  for i, tick in ipairs(plot.ticks) do
    local class = (i - 1) % every == 0 and "x" or "x minor"
    grid[#grid + 1] = ("M%.1f 0V%d"):format(tick.x * WIDTH, HEIGHT)
    labels[#labels + 1] = ('<span class="%s" style="left:%.1f%%">%s</span>'):format(
      class,
      tick.x * 100,
      escape(tick.label)
    )
  end
  for i, series in ipairs(plot.series) do
    local box = '<label style="%s"><input type="checkbox" class="n%d"%s> %s</label>'
    legend[i] = box:format(colour_of(series), i, series.hidden and "" or " checked", escape(series.name))
    shapes[#plot.series + 1 - i] = path_of(series, i, height_of)
  end
  for _, mark in ipairs(plot.marks or {}) do
    shapes[#shapes + 1] = ('<path class="mark" d="M%.1f -12v9"><title>%s</title></path>'):format(
      mark.x * WIDTH,
      escape(mark.label)
    )
  end
  return table.concat({
    "<figure>" .. page.heading(plot.title, plot.hint),
    #legend > 1 and '<div class="legend">' .. table.concat(legend) .. "</div>" or "",
    ('<div class="plot"><svg viewBox="0 0 %d %d" preserveAspectRatio="none" role="img" aria-label="%s">'):format(
      WIDTH,
      HEIGHT,
      escape(plot.title)
    ),
    ('<path class="grid" d="%s"/>'):format(table.concat(grid)),
    table.concat(shapes, "\n"),
    "</svg>" .. table.concat(labels) .. "</div></figure>",
  }, "\n")
end

---@param title string
---@param parts string[] HTML
---@return string
function page.document(title, parts)
  local toggles = {}
  for i = 1, 16 do
    toggles[i] = ("figure:has(input.n%d:not(:checked)) path.n%d"):format(i, i)
  end
  return table.concat({
    '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">',
    '<meta name="viewport" content="width=device-width, initial-scale=1">',
    ("<title>%s</title>"):format(escape(title)),
    "<style>\n" .. STYLE .. table.concat(toggles, ",\n") .. " { display: none }\n</style></head><body>",
    ("<h1>%s</h1>"):format(escape(title)),
    table.concat(parts, "\n"),
    "</body></html>\n",
  }, "\n")
end

return page
