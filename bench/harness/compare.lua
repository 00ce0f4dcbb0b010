-- Runs the sides of a comparison in turn, round after round, so that a change in the machine's speed
-- reaches all of them. Reports the median of each figure.
local report = require "bench.harness.report"
local stats = require "bench.harness.stats"

---@class bench.Run what one run measured. Times are seconds
---@field count number operations done
---@field seconds number how long they took
---@field wrong number how many failed or gave a wrong answer; any but 0 fails the benchmark
---@field p50 number?
---@field p99 number?
---@field cpu number? processor time used by the process under test

---@class bench.Side
---@field name string
---@field run fun(seconds: number, setting: any): bench.Run
---@field skip (string|false)? why this side cannot run here
---@field settings any[]? each is tried briefly, and the fastest is used. A table needs a `label`

---@class bench.Comparison: { [integer]: bench.Side }
---@field title string
---@field unit string? what is counted, such as "requests"
---@field rounds integer? 5 by default
---@field seconds number? the length of a run; 2 by default
---@field warm_up boolean? false leaves out the unmeasured first run of a side that has no settings

---@class bench.Summary the medians of every field of the runs, and:
---@field name string
---@field rate number operations a second
---@field low number the slowest run's rate
---@field high number the fastest run's rate
---@field cpu number? for each operation
---@field setting any

local TRIAL_SECONDS = 1

local function label(setting)
  return type(setting) == "table" and setting.label or tostring(setting)
end

local function checked_run(side, seconds, setting)
  local run = side.run(seconds, setting)
  if run.wrong ~= 0 then
    error(("%s: %s answers failed or were wrong"):format(side.name, run.wrong or "unchecked"), 0)
  elseif run.count <= 0 then
    error(side.name .. ": nothing was done", 0)
  end
  run.rate = run.count / run.seconds
  run.cpu = run.cpu and run.cpu / run.count
  return run
end

-- Through the settings and back again, so that a drift in the machine's speed does not choose for us.
local function best_setting(side, seconds)
  local settings, rates, tried, best = side.settings, {}, {}, 1
  if #settings == 1 then
    checked_run(side, seconds, settings[1])
    return settings[1]
  end
  for index, setting in ipairs(settings) do
    rates[index] = checked_run(side, seconds, setting).rate
  end
  for index = #settings, 1, -1 do
    rates[index] = (rates[index] + checked_run(side, seconds, settings[index]).rate) / 2
  end
  for index, setting in ipairs(settings) do
    tried[index] = label(setting) .. ": " .. report.number(rates[index])
    best = rates[index] > rates[best] and index or best
  end
  print(("Tried for %s: %s"):format(side.name, table.concat(tried, "; ")))
  return settings[best]
end

local function summarize(entry)
  local runs = entry.runs
  local summary = { name = entry.side.name, setting = entry.setting, low = math.huge, high = 0 }
  for field, first in pairs(runs[1]) do
    if type(first) == "number" then
      local values = {}
      for _, run in ipairs(runs) do
        values[#values + 1] = run[field]
      end
      summary[field] = stats.median(values)
    end
  end
  for _, run in ipairs(runs) do
    summary.low, summary.high = math.min(summary.low, run.rate), math.max(summary.high, run.rate)
  end
  return summary
end

local function print_summaries(comparison, summaries)
  local rows = {}
  for _, side in ipairs(comparison) do
    local summary = summaries[side.name]
    if summary then
      rows[#rows + 1] = {
        side.name .. (summary.setting and " (" .. label(summary.setting) .. ")" or ""),
        report.number(summary.rate),
        report.number(summary.low) .. " to " .. report.number(summary.high),
        report.time(summary.p50),
        report.time(summary.p99),
        report.time(summary.cpu),
      }
    end
  end
  print()
  report.table({ "", (comparison.unit or "operations") .. "/s", "range", "p50", "p99", "CPU each" }, rows)
  print()
end

---BENCH_ROUNDS and BENCH_SECONDS in the environment override the comparison's own.
---@param comparison bench.Comparison
---@return table<string, bench.Summary> by name; a skipped side is absent
return function(comparison)
  local rounds = tonumber(os.getenv("BENCH_ROUNDS")) or comparison.rounds or 5
  local seconds = tonumber(os.getenv("BENCH_SECONDS")) or comparison.seconds or 2
  local trial = math.min(seconds, TRIAL_SECONDS)
  print(("\n### %s (median of %d)"):format(comparison.title, rounds))

  local entries = {}
  for _, side in ipairs(comparison) do
    if side.skip then
      print(("Skipped %s: %s"):format(side.name, side.skip))
    else
      entries[#entries + 1] =
        { side = side, runs = {}, setting = side.settings and best_setting(side, trial) }
      if not side.settings and comparison.warm_up ~= false then
        checked_run(side, trial)
      end
    end
  end

  for round = 1, rounds do
    for turn = 1, #entries do
      -- The order rotates, so that no side always runs first.
      local entry = entries[(turn + round - 2) % #entries + 1]
      entry.runs[round] = checked_run(entry.side, seconds, entry.setting)
    end
  end

  local summaries = {}
  for _, entry in ipairs(entries) do
    summaries[entry.side.name] = summarize(entry)
  end
  print_summaries(comparison, summaries)
  return summaries
end
