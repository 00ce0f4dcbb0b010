-- The console as one page: page.html, with what it names in {{braces}} put in place.
-- The plots of plots.json are drawn here, empty, and plots.js gives them their data.

local cjson = require "cjson"
local html = require "cistern.html"
local plot = require "cistern.html.plot"

local TICKS = { { x = 0, label = "" }, { x = 0.5, label = "" }, { x = 1, label = "" } }
local MARK_TO_COPY = { { x = 0, label = "" } }

local parts = { ["plot style"] = plot.style(), plots = "" }

local function part(name)
  return parts[name] or html.read("monitor/console/" .. name)
end

for _, figure in ipairs(cjson.decode(part "plots.json")) do
  figure.ticks, figure.marks, figure.max_steps, figure.format = TICKS, MARK_TO_COPY, 2, tostring
  parts.plots = parts.plots .. plot.html(figure)
end

return (part("page.html"):gsub("{{(.-)}}", part))
