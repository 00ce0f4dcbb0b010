-- Draws throughput against pool size as SVG: a panel for each size of result, and a line for each network.
local report = require "bench.harness.report"

local WIDTH, HEIGHT = 440, 320 -- of a panel
local LEFT, RIGHT, TOP, BOTTOM = 60, 420, 36, 250
local NO_POOL_X, FIRST_SIZE_X = LEFT + 24, LEFT + 76
local COLOURS = { "#0072b2", "#d55e00" }

local function text(x, y, anchor, words)
  return ('<text x="%.1f" y="%.1f" text-anchor="%s">%s</text>'):format(x, y, anchor, words)
end

local function dot(x, y, colour)
  return ('<circle cx="%.1f" cy="%.1f" r="3" fill="%s"/>'):format(x, y, colour)
end

local function ring(x, y, colour)
  return ('<circle cx="%.1f" cy="%.1f" r="7" fill="none" stroke="%s" stroke-width="2"/>'):format(x, y, colour)
end

-- A round step that divides the range into at most six.
local function grid_step(curves)
  local highest = 1
  for _, curve in ipairs(curves) do
    highest = math.max(highest, curve.adaptive.rate, table.unpack(curve.rates))
  end
  local magnitude = 10 ^ math.floor(math.log(highest / 6, 10))
  for _, factor in ipairs { 1, 2, 5, 10 } do
    if highest <= 6 * factor * magnitude then
      return factor * magnitude, math.ceil(highest / (factor * magnitude))
    end
  end
end

local function draw_panel(add, panel, sizes)
  local step, steps = grid_step(panel)
  local function x_of(size)
    return FIRST_SIZE_X + (RIGHT - FIRST_SIZE_X) * math.log(size) / math.log(sizes[#sizes])
  end
  local function y_of(rate)
    return BOTTOM - (BOTTOM - TOP) * rate / (step * steps)
  end

  add(text(LEFT, 20, "start", ("Requests a second, %s rows each"):format(report.number(panel.rows))))
  for line = 0, steps do
    add(('<path d="M%d %.1fH%d" stroke="#ddd"/>'):format(LEFT, y_of(line * step), RIGHT))
    add(text(LEFT - 6, y_of(line * step) + 4, "end", report.number(line * step)))
  end
  add(text(NO_POOL_X, BOTTOM + 16, "middle", "no pool"))
  for _, size in ipairs(sizes) do
    add(text(x_of(size), BOTTOM + 16, "middle", size))
  end
  add(text((FIRST_SIZE_X + RIGHT) / 2, BOTTOM + 34, "middle", "connections"))

  for index, curve in ipairs(panel) do
    local colour, points = COLOURS[index], {}
    for at, size in ipairs(sizes) do
      points[at] = ("%.1f,%.1f"):format(x_of(size), y_of(curve.rates[at]))
      add(dot(x_of(size), y_of(curve.rates[at]), colour))
    end
    add(
      ('<polyline points="%s" fill="none" stroke="%s" stroke-width="2"/>'):format(
        table.concat(points, " "),
        colour
      )
    )
    add(dot(NO_POOL_X, y_of(curve.no_pool), colour))
    add(ring(x_of(curve.adaptive.size), y_of(curve.adaptive.rate), colour))
  end
end

---@param panels table[] each has `rows`, and a list of curves: network, rates, no_pool, adaptive
---@param sizes integer[] the pool size of each of a curve's rates
---@return string
return function(panels, sizes)
  local parts = {}
  local function add(part)
    parts[#parts + 1] = part
  end
  local svg =
    '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %d %d" font-family="sans-serif" font-size="12">'
  add(svg:format(WIDTH * #panels, HEIGHT))
  add '<title>Throughput against pool size, with 1,000 users</title><rect width="100%" height="100%" fill="white"/>'
  for index, panel in ipairs(panels) do
    add(('<g transform="translate(%d)">'):format((index - 1) * WIDTH))
    draw_panel(add, panel, sizes)
    add "</g>"
  end
  local x, y = LEFT, HEIGHT - 14
  for index, curve in ipairs(panels[1]) do
    add(dot(x, y, COLOURS[index]) .. text(x + 12, y + 4, "start", curve.network))
    x = x + 150
  end
  add(ring(x, y, "#444") .. text(x + 14, y + 4, "start", "where policy.adaptive settles"))
  add "</svg>\n"
  return table.concat(parts, "\n")
end
