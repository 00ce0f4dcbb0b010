-- The flags that name a trace and say how to read it.

local exceptions = require "cistern.base.exceptions"
local flags = require "cistern.cli.flags"
local tables = require "cistern.base.tables"
local trace = require "cistern.trace"

local trace_flags = {}

---@param parser table
function trace_flags.define(parser)
  local flag = flags.of(parser)
  local duration, text = flag.duration, flag.text
  parser:group(
    "A trace",
    text("--trace", "A column of times and a column of counts; - reads standard input.", "FILE"),
    text("--column", "The column of counts, by header or number, if there are several.", "NAME"),
    duration(
      "--per",
      "The values are rates per this time, such as 1s, and not counts per row.",
      0.001,
      nil,
      "at least 1ms"
    ),
    parser:option("--decimal", "The decimal mark, if the file leaves it open."):choices { "point", "comma" },
    parser:option("--date-order", "How to read 01/02/2026."):choices { "dmy", "mdy", "ymd" },
    parser
      :option("--gaps", "What missing rows mean. Short gaps are interpolated.")
      :choices { "interpolate", "zero" }
  )
end

---Throws if the trace cannot be read.
---@param args table
---@param zone cistern.Zone for times that state none
---@return cistern.Trace
function trace_flags.read(args, zone)
  local options = tables.pick(args, { "column", "decimal", "date_order", "gaps", "per" })
  function options.to_utc(wall)
    return zone:to_unix(wall)
  end
  return exceptions.try(trace.read(args.trace, options))
end

return trace_flags
