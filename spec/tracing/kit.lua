-- What the specs of tracing share.
local kit = {}

--- Gives the pool a trace function. Returns a function that gives the spans since it was last called.
function kit.collect(pool)
  local spans = {}
  assert(pool:configure {
    trace = function(span)
      spans[#spans + 1] = span
    end,
  })
  return function()
    local taken = spans
    spans = {}
    return taken
  end
end

--- One line for each span: its call, SQL, rows and any code, indented by its transactions.
function kit.outline(spans)
  local lines = {}
  for i, span in ipairs(spans) do
    local line = ("%s [%s] %d%s"):format(span.call, span.sql, span.rows, span.code and " " .. span.code or "")
    while span.parent do
      line, span = "  " .. line, span.parent
    end
    lines[i] = line
  end
  return lines
end

local calls = 0

--- A sqlcommenter's text, which differs each time.
function kit.traceparent()
  calls = calls + 1
  return ("route='%%2Fitems',traceparent='00-%032x-%016x-01'"):format(calls, calls)
end

return kit
