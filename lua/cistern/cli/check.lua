-- `cistern check`: its flags, and its report.

local check = require "cistern.check"
local dates = require "cistern.base.dates"
local exceptions = require "cistern.base.exceptions"
local exit_status = require "cistern.cli.exit_status"
local flags = require "cistern.cli.flags"
local tables = require "cistern.base.tables"
local terminal = require "cistern.output.terminal"
local testing = require "cistern.policy.testing"

local throw = exceptions.throw

local command = {}

local LARGEST, LARGEST_BUDGET = 100000, 1000000
local MOST_RANGES = 20

---@param parser table
function command.define(parser)
  local flag = flags.of(parser)
  parser:argument("file", "The policy script.")
  flag.whole("--processes", "Add the sizes up across this many processes.", 1, LARGEST)
  flag.whole("--max-connections", "Fail if the sizes add up to more than this.", 1, LARGEST)
  flag.whole("--min", "The pool's configured min.", 0, LARGEST)
  flag.whole("--max", "The pool's configured max.", 1, LARGEST)
  flag.whole("--limit", "The pool's limit.", 1, LARGEST)
  flag.whole("--budget", "The total of the budget that the processes share.", 1, LARGEST_BUDGET)
  flag.whole("--workers", "Give the script a worker pool with this max.", 1, LARGEST)
  flag.pairs("--param", "One of the script's policy_params.")
  parser:option("--at", 'Check as of this time, such as "2026-11-10 12:00", instead of now.'):argname("TIME")
  parser:option("--timezone", "The time zone of --at.", "UTC"):argname("ZONE")
end

local function say(format, ...)
  io.stdout:write((format:format(...):gsub(" +$", "")), "\n")
end

local function print_table(rows)
  for _, line in ipairs(terminal.columns(rows, "<")) do
    say("  %s", line)
  end
end

local function print_trials(results, processes)
  local rows = { { "situation", "min", "max" } }
  if processes then
    rows[1][4], rows[1][5] = "min x " .. processes, "max x " .. processes
  end
  table.insert(rows[1], "reason")
  for _, result in ipairs(results) do
    local pool = result.pool
    local row = result.ok and { result.name, pool.min, pool.max } or { result.name, "-", "-" }
    if processes then
      local budget = pool.settings.budget and pool.settings.budget.total or math.huge
      row[4] = result.ok and math.min(pool.min * processes, budget) or "-"
      row[5] = result.ok and math.min(pool.max * processes, budget) or "-"
    end
    table.insert(row, not result.ok and "FAILED" or pool.reason or "no decision")
    rows[#rows + 1] = row
  end
  say("\nAfter up to %d s in each situation:", check.SECONDS)
  print_table(rows)
end

local function print_windows(windows, count)
  local rows = { { "window", "time zone", "from", "to", "from (UTC)", "to (UTC)", "warm-up from (UTC)" } }
  for _, w in ipairs(windows) do
    rows[#rows + 1] = {
      w.name,
      w.timezone,
      dates.format(w.from + w.from_offset),
      dates.format(w.to + w.to_offset),
      dates.format(w.from),
      dates.format(w.to),
      w.warm_from < w.from and dates.format(w.warm_from) or "",
    }
  end
  if windows[1] then
    say("\nNext windows%s:", count > #windows and (", of %d to come"):format(count) or "")
    print_table(rows)
  end
end

local function print_unreached(lines)
  local ranges, from = {}, nil
  for i, line in ipairs(lines) do
    from = from or line
    if lines[i + 1] ~= line + 1 then
      ranges[#ranges + 1], from = from == line and tostring(line) or ("%d-%d"):format(from, line), nil
    end
  end
  if not lines[1] then
    return say "\nThe samples reached every line."
  end
  local listed = table.concat(ranges, ", ", 1, math.min(#ranges, MOST_RANGES))
  local more = #ranges > MOST_RANGES and (" and more, %d in all"):format(#lines) or ""
  say("\nNever reached, in whole or in part: line%s %s%s.", lines[2] and "s" or "", listed, more)
end

local function check_usage(args)
  local file, problem = io.open(args.file, "rb")
  io.close(file or throw("cannot read %s", problem))
  if args.min and args.max and args.min > args.max then
    throw "--min must not be more than --max"
  elseif args.limit and math.max(args.min or 0, args.max or 0) > args.limit then
    throw "--min and --max must not be more than --limit"
  end
end

---@param args table
---@return integer? status
---@return string? message
function command.run(args)
  check_usage(args)
  local now = exceptions.try(testing.time(args.at or dates.format(os.time()), args.at and args.timezone))
  local setup = tables.pick(args, { "min", "max", "limit", "budget", "workers" })
  setup.params = flags.params(args.param)
  local report, refusal = check.run(args.file, setup, now, args.processes)
  if not report then
    return exit_status.CHECK_FAILED, refusal
  end
  say("%s loads (hash %s).", args.file, report.hash)
  print_trials(report.results, args.processes)
  print_windows(report.windows, report.tour.count)
  print_unreached(report.unreached)

  local failures, total = tables.map(report.failures, terminal.printable), report.peak.connections
  if total > 0 and args.processes then
    local where = terminal.printable(report.peak.where)
    say("\nAcross %d processes, the pools reach %d connections (%s).", args.processes, total, where)
  end
  if args.max_connections and total > args.max_connections then
    failures[#failures + 1] = ("%d connections are more than --max-connections %d"):format(
      total,
      args.max_connections
    )
  end
  for i, note in ipairs(report.notes) do
    say("%sNote: %s", i == 1 and "\n" or "", note)
  end
  if failures[1] then
    io.stdout:flush() -- in a log of both, the verdict comes last
    return exit_status.CHECK_FAILED, "the policy failed\n  " .. table.concat(failures, "\n  ")
  end
  return exit_status.DONE
end

return command
