-- What the demo prints while a day runs, and its closing table.
local report = require "bench.harness.report"

local display = {}

local BAR_WIDTH = 14
local EIGHTHS = { [0] = "", "▏", "▎", "▍", "▌", "▋", "▊", "▉" }

local function bar(share)
  local eighths = math.max(1, math.floor(math.min(share, 1) * BAR_WIDTH * 8))
  local text = ("█"):rep(math.floor(eighths / 8)) .. EIGHTHS[eighths % 8]
  return text .. (" "):rep(BAR_WIDTH - utf8.len(text))
end

local function milliseconds(seconds)
  return seconds and ("%.0f ms"):format(seconds * 1000) or "-"
end

---A watcher that prints a line for each hour, and one for each decision.
function display.hour_by_hour(peak_rate, limit)
  return {
    started = function(url)
      print(("The shop is at %s/items"):format(url))
      print(("Watch this day live in the console: %s/cistern/"):format(url))
      print "Connections, max and waits are the highest in each hour.\n"
      print "hour   requests a second    connections open   max  wait p99  reply p99  failed"
    end,
    hour = function(hour)
      print(
        ("%02d:00  %4.0f %s  %2d %s  %3d  %8s  %9s  %6d"):format(
          hour.number,
          hour.rate,
          bar(hour.rate / peak_rate),
          hour.open,
          bar(hour.open / limit),
          hour.max,
          milliseconds(hour.wait_p99),
          milliseconds(hour.p99),
          hour.failed
        )
      )
      for _, decision in ipairs(hour.decisions) do
        local clock = os.date("!%H:%M", math.floor(decision.at))
        print(
          ("  %s  policy: min %d, max %d (%s)"):format(clock, decision.min, decision.max, decision.reason)
        )
      end
    end,
  }
end

---A watcher that prints one line: a mark for each hour.
function display.in_brief(name)
  return {
    started = function()
      io.write(("%-24s"):format(name)):flush()
    end,
    hour = function(hour)
      io.write(hour.failed > 0 and "x" or ".", hour.number == 23 and "\n" or ""):flush()
    end,
  }
end

function display.side_by_side(pools)
  local rows = {}
  for index, pool in ipairs(pools) do
    local result = pool.result
    rows[index] = {
      pool.name,
      report.number(result.served),
      report.number(result.failed),
      milliseconds(result.p99),
      ("%.0f"):format(result.connection_seconds),
      ("%d"):format(result.peak),
      ("%d"):format(result.connects),
    }
  end
  report.table({ "pool", "served", "failed", "p99", "connection-seconds", "peak", "connects" }, rows)
end

return display
