-- What the demo prints while a run goes on, and its closing table.
local report = require "bench.harness.report"
local traffic = require "examples.shop.demo.traffic"

local display = {}

local HEADER = [[
                                            ------------ served ------------   slowest
    time  answers/s  connections   waiting  browsing ordinary   flash reports     page]]
local LINE = "%8s  %9.0f  %2d %s %5d  %8s %8s %7s %7s %8s"
local DAY = 86400
local BAR_WIDTH, CONNECTIONS_A_CELL = 12, 2

local function milliseconds(seconds)
  return seconds and report.number(math.ceil(seconds * 1000)) .. " ms" or "-"
end

local function bar(connections)
  local cells = math.min(BAR_WIDTH, math.ceil(connections / CONNECTIONS_A_CELL))
  return ("█"):rep(cells) .. (" "):rep(BAR_WIDTH - cells)
end

---@param title string
function display.start(title)
  print(("\n%s\n%s"):format(title, HEADER))
end

---A line for the period, and one for each decision of the policy.
---@param period demo.Period
function display.period(period)
  for _, decision in ipairs(period.decisions) do
    print(("          policy: min %d, max %d (%s)"):format(decision.min, decision.max, decision.reason))
  end
  local answers, shares = 0, {}
  for index, kind in ipairs(traffic.KINDS) do
    local answered = period.answered[kind.name]
    answers = answers + (answered or 0)
    shares[index] = answered and ("%d%%"):format(math.floor(100 * period.served[kind.name] / answered)) or "-"
  end
  shares[#shares + 1] = milliseconds(period.slowest > 0 and period.slowest or nil)
  local clock = os.date("!%H:%M:%S", math.floor(period.starts) % DAY)
  print(
    LINE:format(
      clock,
      answers / period.seconds,
      period.open,
      bar(period.open),
      period.waiting,
      table.unpack(shares)
    )
  )
end

---Each kind's served share and p99 in each run.
---@param runs { name: string, result: demo.Result }[]
function display.side_by_side(runs)
  local header, rows = { "served, and p99" }, {}
  for column, kind in ipairs(traffic.KINDS) do
    header[column + 1] = kind.name
  end
  for index, run in ipairs(runs) do
    rows[index] = { run.name }
    for column, kind in ipairs(traffic.KINDS) do
      local tally = run.result.groups[kind.name]
      rows[index][column + 1] = tally
          and ("%s %8s"):format(report.percent(tally.served, tally.sent), milliseconds(tally.p99))
        or "-"
    end
  end
  report.table(header, rows)
end

return display
