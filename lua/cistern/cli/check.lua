-- `cistern check`: loads a policy in the sandbox, tries it in typical situations, and lists its next windows.

local dates = require "cistern.base.dates"
local exceptions = require "cistern.base.exceptions"
local exit_status = require "cistern.cli.exit_status"
local flags = require "cistern.cli.flags"
local tables = require "cistern.base.tables"
local terminal = require "cistern.output.terminal"
local testing = require "cistern.policy.testing"

local throw = exceptions.throw

local command = {}

local LARGEST = 100000
local TRIAL = 60 -- seconds of each situation

local FULL = { utilization = 1, waiting = 200, server = 1000, wait_p50 = 0.5, wait_p99 = 2, oldest_wait = 2 }
local NO_ANSWERS = tables.merge(FULL, { hold_mean = 0, timeouts = 50 })
local DOWN = { down = true, connect_errors = 2, errors = 50, utilization = 0, total = 0, idle = 0 }

local READ, WRITE = "select * from items where id = ?", "update stock set n = n - ? where id = ?"

-- Each of these gives the kinds, keys and lock waits of a full pool of that size.
local function reading(max)
  return { kinds = { [READ] = { busy = max, waiting = 200, wait_p99 = 2 } }, locks = {} }
end

local function behind_a_hot_row(max)
  local writes = { busy = max, waiting = 200, hold_mean = 0.01 * max, wait_p99 = 2, rejected = 50 }
  local blocker =
    { blocked = max, ours = true, lock = "transactionid", relation = "stock", state = "active", age = 0.01 }
  return {
    hold_mean = writes.hold_mean,
    rejected = writes.rejected,
    kinds = { [WRITE] = writes, [READ] = { throughput = 10 } },
    keys = { { key = "item 42", busy = math.min(max, 2), waiting = 100, refused = 25 } },
    locks = { blockers = { blocker } },
  }
end

-- Of another role's session, the server may tell no more than this.
local function behind_a_table_lock(max)
  local reads = { busy = max, waiting = 200, hold_mean = 0, timeouts = 50 }
  return { kinds = { [READ] = reads }, locks = { longest = 30, blockers = { { blocked = max } } } }
end

-- Only the first has no `server`, like a pool that has not yet connected.
local IDLE = { name = "idle", figures = {} }
local SATURATED = { name = "saturated", figures = FULL, work = reading }
local JAMMED = { name = "jammed", figures = FULL, work = behind_a_hot_row }
local STALLED = { name = "stalled", harmful = true, figures = NO_ANSWERS, work = behind_a_table_lock }
local FAILING = { name = "failing", harmful = true, figures = tables.merge(NO_ANSWERS, DOWN) }

---@param parser table
function command.define(parser)
  local flag = flags.of(parser)
  parser:argument("file", "The policy script.")
  flag.whole("--processes", "Add the sizes up across this many processes.", 1, LARGEST)
  flag.whole("--max-connections", "Fail if the sizes add up to more than this.", 1, LARGEST)
  flag.whole("--min", "The pool's configured min.", 0, LARGEST)
  flag.whole("--max", "The pool's configured max.", 1, LARGEST)
  flag.whole("--limit", "The pool's limit.", 1, LARGEST)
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

local function open(args, time)
  return testing.pool(args.file, {
    min = args.min,
    max = args.max,
    limit = args.limit,
    params = flags.params(args.param),
    time = time,
  })
end

local function workers_in(figures, pool, most)
  pool.configured.workers = { min = 0, max = most }
  local decided = pool.settings.workers or {}
  local max, busy = decided.max or most, figures.utilization or 0
  return {
    min = decided.min or 0,
    max = max,
    limit = math.max(most, max),
    threads = max,
    active = max * busy,
    idle = max * (1 - busy),
    queued = figures.waiting or 0,
    oldest_wait = figures.oldest_wait or 0,
    utilization = busy,
    throughput = max * busy * 10,
    run_mean = 0.1,
    wait_p99 = figures.wait_p99 or 0,
    rejected = 0,
    failed = 0,
  }
end

-- Runs a fresh copy of the policy in one situation, for at most `seconds` from `time`.
local function run_trial(args, situation, time, seconds)
  local result = { name = situation.name, asked = 0, largest = 0 }
  result.ok, result.problem = pcall(function()
    local pool = assert(open(args, time))
    result.pool, pool.interval = pool, math.min(1, seconds / 8)
    for _ = 1, math.min(TRIAL, math.floor(seconds / pool.interval) - 1) do
      local figures = tables.merge(situation.figures, situation.work and situation.work(pool.max) or {})
      figures.arrival_rate = figures.waiting and pool.limit / 0.01 * 2
      figures.workers = args.workers and workers_in(figures, pool, args.workers)
      local decision = pool:step(figures) or {}
      result.first = result.first or pool.max
      result.asked, result.largest =
        math.max(result.asked, decision.max or 0), math.max(result.largest, pool.max)
    end
  end)
  result.grew = result.ok
    and situation.harmful
    and result.pool.max > math.max(result.first, result.pool.configured.max)
  return result
end

-- Another window may win where the two overlap, so this is the first moment that `window` has to itself.
local function trial_start(window, windows)
  local time = window.from
  for _, other in ipairs(windows) do
    if other ~= window and other.from <= time and time < other.to then
      time = other.to
    end
  end
  return time < window.to and time or window.from
end

-- The connections that an idle pool has open in the last moment before a window.
local function warmed_for(args, window)
  local lead = math.min(1, (window.from - window.warm_from) / 8)
  local result = run_trial(args, IDLE, window.from - lead, lead)
  return result.ok and result.pool.min or nil
end

local function run_trials(args, now, windows)
  local results, seen = {}, {}
  for _, situation in ipairs { IDLE, SATURATED, JAMMED, STALLED, FAILING } do
    results[#results + 1] = run_trial(args, situation, now, math.huge)
  end
  for _, window in ipairs(windows) do
    -- Windows may share a name.
    local key = ("%s %s %s"):format(window.name, tostring(window.min), tostring(window.max))
    local start = trial_start(window, windows)
    for _, situation in ipairs(seen[key] and {} or { IDLE, SATURATED }) do
      local result = run_trial(args, situation, start, window.to - start)
      result.name = ("%s, %s"):format(window.name, situation.name)
      if situation == SATURATED and window.warm_from < window.from then
        result.window, result.warmed = window.name, warmed_for(args, window)
      end
      results[#results + 1] = result
    end
    seen[key] = true
  end
  return results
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
      row[4], row[5] = result.ok and pool.min * processes or "-", result.ok and pool.max * processes or "-"
    end
    table.insert(row, not result.ok and "FAILED" or pool.reason or "no decision")
    rows[#rows + 1] = row
  end
  say("\nAfter up to %d s in each situation:", TRIAL)
  print_table(rows)
end

local function print_windows(windows)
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
    say("\nNext windows:")
    print_table(rows)
  end
end

-- Returns what fails the check, and what is only worth knowing.
local function findings(args, results)
  local failures, notes, largest = {}, {}, { largest = 0 }
  local function add(list, format, ...)
    local text = format:format(...)
    list[#list + 1], list[text] = not list[text] and text or nil, true
  end
  for _, result in ipairs(results) do
    if not result.ok then
      add(failures, "%s: %s", result.name, result.problem)
    else
      largest = largest.largest >= result.largest and largest or result
      if result.grew then
        add(notes, "it grows while the database is %s, which cannot help", result.name)
      end
      -- A pool triples in about one connect time.
      if result.warmed and result.warmed * 3 < result.largest then
        local format = 'the warm-up of "%s" opens %d of the %d connections that it may use; a rush waits for the '
          .. "rest, unless the window has a higher min"
        add(notes, format, result.window, result.warmed, result.largest)
      end
      if result.asked > result.pool.limit then
        add(notes, "it asks for more than the limit of %d, and is clamped; see --limit", result.pool.limit)
      end
      for _, line in ipairs(result.pool.log) do
        add(#notes < 10 and notes or {}, "it logs: %s", line)
      end
    end
  end
  local total = largest.largest * (args.processes or 1)
  if total > 0 and args.processes then
    say("\nAcross %d processes, the pools reach %d connections (%s).", args.processes, total, largest.name)
  end
  if args.max_connections and total > args.max_connections then
    add(failures, "%d connections are more than --max-connections %d", total, args.max_connections)
  end
  return failures, notes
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
  local pool, refusal = open(args, now)
  if not pool then
    return exit_status.CHECK_FAILED, refusal
  end
  say("%s loads (hash %s).", args.file, pool.hash)

  local windows = pool:windows()
  local results = run_trials(args, now, windows)
  print_trials(results, args.processes)
  print_windows(windows)
  local failures, notes = findings(args, results)
  for i, note in ipairs(notes) do
    say("%sNote: %s", i == 1 and "\n" or "", note)
  end
  if failures[1] then
    return exit_status.CHECK_FAILED, "the policy failed\n  " .. table.concat(failures, "\n  ")
  end
  return exit_status.DONE
end

return command
