-- Throughput against pool size as an SVG image, for the manual: a plot for each size of result.
local plot = require "cistern.html.plot"
local report = require "bench.harness.report"

local IMAGE = [[
<svg xmlns="http://www.w3.org/2000/svg" width="760" height="%d"><foreignObject width="100%%" height="100%%">
<style>%s
:root { background: var(--card); color: var(--ink); font: 12px system-ui, sans-serif; }</style>
<div xmlns="http://www.w3.org/1999/xhtml">%s</div></foreignObject></svg>
]]
local PLOT_HEIGHT, FIRST_SIZE_X = 305, 0.15

local function plot_of(panel, sizes)
  local function x_of(size)
    return FIRST_SIZE_X + (1 - FIRST_SIZE_X) * math.log(size) / math.log(sizes[#sizes])
  end
  local ticks, series = { { x = 0, label = "no pool" } }, {}
  for at, size in ipairs(sizes) do
    ticks[at + 1] = { x = x_of(size), label = tostring(size) }
  end
  for index, curve in ipairs(panel) do
    local points = { { 0, curve.no_pool } }
    for at, size in ipairs(sizes) do
      points[at + 1] = { x_of(size), curve.rates[at] }
    end
    local color, chosen = plot.color(index), { { x_of(curve.adaptive.size), curve.adaptive.rate } }
    series[#series + 1] = { name = curve.network, color = color, style = "main", points = points }
    series[#series + 1] = { name = "policy.adaptive", color = color, style = "dots", points = chosen }
  end
  return plot.html {
    title = ("Requests a second by pool size, %s rows each"):format(report.number(panel.rows)),
    series = series,
    ticks = ticks,
    format = report.number,
  }
end

---@param panels table[] each has `rows`, and a list of curves: network, rates, no_pool, adaptive
---@param sizes integer[] the pool size of each of a curve's rates
---@return string
return function(panels, sizes)
  local plots = {}
  for index, panel in ipairs(panels) do
    plots[index] = plot_of(panel, sizes)
  end
  local style = plot.style() .. "input { display: none; } h2 { margin-top: 36px; font-size: 14px; }"
  return IMAGE:format(PLOT_HEIGHT * #panels, style, table.concat(plots, "\n"))
end
