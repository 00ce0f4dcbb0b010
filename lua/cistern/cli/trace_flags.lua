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
    text(
      "--trace",
      "An access log, a table, or JSON from Prometheus or CloudWatch; - reads standard input.",
      "FILE"
    ),
    parser:option("--format", "The trace's format, if it is not recognized."):choices { "csv", "log", "uniq" },
    text("--column", "The column of counts, by header or number, if there are several.", "NAME"),
    text("--series", "Read only the series with this in their name. It can be repeated.", "NAME"):count "*",
    parser:flag("--sum", "Add up all the series or columns, whatever they are called."),
    duration(
      "--per",
      "The values are rates per this time, such as 1s, and not counts per row.",
      0.001,
      nil,
      "at least 1ms"
    ),
    parser
      :option("--values", "Or they are counts per row, or a counter's running total.")
      :choices { "counts", "counter" },
    duration("--step", "Count an access log by this time, such as 1s or 1m.", 1, 86400, "from 1s to a day"),
    parser:option("--decimal", "The decimal mark, if the file leaves it open."):choices { "point", "comma" },
    parser:option("--date-order", "How to read 01/02/2026."):choices { "dmy", "mdy", "ymd" },
    parser
      :option("--gaps", "What missing rows mean. Short gaps are interpolated.")
      :choices { "interpolate", "zero" }
  )
end

---The flags that were given, but for --trace.
---@param args table
---@return cistern.TraceOptions
function trace_flags.given(args)
  local options =
    tables.pick(args, { "format", "column", "sum", "decimal", "date_order", "gaps", "per", "values" })
  options.series = args.series and args.series[1] and args.series
  options.step = args.step and math.floor(args.step)
  return options
end

---@param args table
---@param zone cistern.Zone for times that state none
---@return cistern.TraceOptions
function trace_flags.options(args, zone)
  local options = trace_flags.given(args)
  if args.timezone or zone.name ~= "UTC" then -- else the reader asks for a zone where the clocks seem to change
    function options.to_utc(wall, last)
      return zone:to_unix(wall, last)
    end
  end
  return options
end

---Throws if the trace cannot be read.
---@param args table
---@param zone cistern.Zone
---@return cistern.Trace
function trace_flags.read(args, zone)
  return exceptions.try(trace.read(args.trace, trace_flags.options(args, zone)))
end

return trace_flags
