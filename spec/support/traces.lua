-- Reads made-up traces, for the specs of each format.
local assert = require "luassert"
local trace = require "cistern.trace"
local zones = require "cistern.base.zone"

local traces = { START = 1794355200 } -- 2026-11-11 00:00:00 UTC

--- A line for each value, a minute or `step` apart. `format` is os.date's, with @ for the value and # for Unix time.
function traces.lines(format, values, start, step)
  local lines = {}
  for i, value in ipairs(values) do
    local time = (start or traces.START) + (i - 1) * (step or 60)
    local line = os.date("!" .. format, time) --[[@as string]]
    lines[i] = value and line:gsub("[@#]", { ["@"] = tostring(value), ["#"] = ("%d"):format(time) }) .. "\n"
      or ""
  end
  return table.concat(lines)
end

--- The requests of each span, and the trace.
function traces.counts(text, options)
  local read, message = trace.parse(text, options)
  local counts = {}
  for i, span in ipairs(read and read.spans or error(message, 2)) do
    counts[i] = math.floor(span.rate * span.duration * 1000 + 0.5) / 1000
  end
  return counts, read
end

--- Asserts the requests of each span and, if it is given, a part of some note. Returns the trace.
function traces.expect(counts, text, options, note)
  local found, read = traces.counts(text, options)
  assert.same(counts, found)
  if note then
    assert.matches(note, table.concat(read.notes, "\n"), 1, true)
  end
  return read
end

function traces.refused(part, text, options)
  local read, message = trace.parse(text, options)
  assert.is_nil(read)
  assert.matches(part, message, 1, true)
end

--- The options that --timezone gives.
function traces.in_zone(name)
  local zone = assert(zones.find(name))
  return {
    to_utc = function(wall, last)
      return zone:to_unix(wall, last)
    end,
  }
end

return traces
