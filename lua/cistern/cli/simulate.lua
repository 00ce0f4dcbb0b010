-- `cistern simulate`: turns the flags into a plan, rehearses it and writes the results.

local exceptions = require "cistern.base.exceptions"
local exit_status = require "cistern.cli.exit_status"
local files = require "cistern.base.files"
local flags = require "cistern.cli.flags"
local progress = require "cistern.cli.progress"
local recording_flags = require "cistern.cli.recording_flags"
local report = require "cistern.simulate.report"
local results = require "cistern.simulate.results"
local schema = require "cistern.base.schema"
local simulate = require "cistern.simulate"
local simulate_setting = require "cistern.cli.simulate_setting"
local summary = require "cistern.simulate.summary"
local tables = require "cistern.base.tables"
local terminal = require "cistern.output.terminal"
local times = require "cistern.trace.times"
local trace_flags = require "cistern.cli.trace_flags"

local try = exceptions.try

local command = {}

local MAX_FIXED = 8

local function sizes(_, text)
  local list = {}
  for item in (text .. ","):gmatch("(.-),") do
    local size, message = schema.from_text(schema.whole(1, 10000))("each of --fixed", item)
    if not size or #list == MAX_FIXED then
      return nil, message or ("--fixed takes at most %d sizes"):format(MAX_FIXED)
    end
    list[#list + 1] = size
  end
  return list
end

local function refusals(flag, text)
  local percent = text:match("^(.*)%%$")
  local read = schema.from_text(percent and schema.number(0, 100) or schema.whole(0, 1e12))
  local value, message = read(flag, percent or text)
  return value and {
    name = percent and "refused_share" or "refused",
    limit = percent and value / 100 or value,
  },
    message
end

local function time_limit(name)
  return function(flag, text)
    local seconds, message = schema.duration(flag, text)
    return seconds and { name = name, limit = seconds }, message
  end
end

-- A statement's name can have `=` in it, and a limit cannot.
local function by_kind(read)
  return function(flag, text)
    local kind, value = text:match "^(.*)=(.-)$"
    local limit, message = read(flag, value or text)
    return limit and tables.merge(limit, { kind = kind }), message
  end
end

---@param parser table
function command.define(parser)
  local flag = flags.of(parser)
  local duration, number, text, whole = flag.duration, flag.number, flag.text, flag.whole
  local function objective(name, help, placeholder, read)
    return text(name, help .. " Repeat it for each kind.", "[KIND=]" .. placeholder, by_kind(read)):count "*"
  end
  parser:usage(
    "Usage: cistern simulate FILE [--trace FILE | --recording DIR] [--scenario FILE.lua] [OPTIONS]"
  )
  parser:argument("file", "The policy script."):argname("FILE")
  trace_flags.define(parser)
  recording_flags.define(parser)
  parser:group(
    "Traffic",
    text(
      "--recording",
      "Take the traffic, the database and the pools from a recording. Repeat it for more folders.",
      "DIR"
    ):count "*",
    text(
      "--scenario",
      "Kinds of work, stalls and rushes: alone, or to add to a trace or a recording.",
      "FILE.lua"
    ),
    text("--timezone", "For times that state no zone, and for the output (UTC).", "ZONE"),
    number("--scale", "Multiply the traffic.", 1e-9, 1e9),
    number("--peak", "Scale the traffic so that its peak is this many requests a second.", 1e-9, 1e9),
    text("--date", "Move the trace to this day, or to start at this day and time.", "DATE", times.given_date),
    text(
      "--peak-at",
      "Move the trace so that its peak falls on this day, or day and time.",
      "DATE",
      times.given_date
    )
  )
  parser:group(
    "Pools",
    whole("--min", "The configured min, before the policy decides (2).", 0, 10000),
    whole("--max", "The configured max, before the policy decides (10).", 1, 10000),
    whole("--limit", "The ceiling that no policy passes (64).", 1, 10000),
    flag.pairs("--set", "Any other pool option, such as acquire_timeout=2s."),
    flag.pairs("--param", "One of the script's policy_params."),
    text("--client", "The client that makes the requests, for client rules.", "NAME"),
    whole("--workers", "Give the script an idle worker pool with this max.", 1, 10000),
    whole("--processes", "Processes, each with its own pool and policy (1).", 1, 256),
    whole("--budget", "Connections that the processes share.", 1, 1e6)
  )
  parser:group(
    "Database",
    text("--model", "A model saved by `cistern tune`.", "FILE"),
    duration(
      "--service-time",
      "How long a request holds a connection on an idle database (10ms).",
      1e-6,
      3600,
      "from a microsecond to an hour"
    ),
    number("--capacity", "How many requests run at once at full speed (48).", 0.01, 1e6),
    number("--contention", "How much each request past the capacity slows all (0.01).", 0, 100),
    number("--variation", "Standard deviation of a request's work, over its mean (0.5).", 0, 10),
    duration("--connect-time", "How long a connect takes (20ms).", 0, 3600, "at most an hour"),
    whole("--max-connections", "How many sessions the server has room for (any number).", 1, 1e6)
  )
  parser:group(
    "Objectives: a miss gives exit status 1",
    objective(
      "--max-wait-p99",
      "The 99th percentile of the wait for a connection.",
      "TIME",
      time_limit "wait_p99"
    ),
    objective(
      "--max-time-p99",
      "The same of the time from arrival to answer.",
      "TIME",
      time_limit "latency_p99"
    ),
    objective("--max-refused", "Requests that were not served.", "N|X%", refusals),
    number("--max-connection-hours", "Open connections, times the hours that they were open.", 0, 1e12),
    whole("--max-peak-connections", "Connections open at once, over all processes.", 0, 1e6)
  )
  parser:group(
    "Output",
    text("--fixed", "Fixed sizes to compare with, beside the one for the peak.", "N,N...", sizes),
    parser:flag("--no-compare", "Run only the policy."),
    whole("--seed", "The same seed gives the same output (1).", 0, 2 ^ 32),
    parser:flag("--json", "Print the results as JSON."),
    text("--report", "Write a self-contained page with plots.", "FILE.html")
  )
end

local function read_limits(args)
  local limits = {}
  for _, list in ipairs { args.max_wait_p99, args.max_time_p99, args.max_refused } do
    local places = {} -- a later flag replaces an earlier one for the same figure of the same requests
    for _, limit in ipairs(list) do
      local key = limit.name .. (limit.kind and "=" .. limit.kind or "")
      places[key] = places[key] or #limits + 1
      limits[places[key]] = limit
    end
  end
  for _, name in ipairs { "connection_hours", "peak_connections" } do
    limits[#limits + 1] = args["max_" .. name] and { name = name, limit = args["max_" .. name] }
  end
  return limits
end

local function read_plan(args)
  local setting, caveats, inputs = simulate_setting.read(args)
  local plan = tables.merge(setting, {
    policy = args.file,
    params = flags.params(args.param),
    workers = args.workers,
    seed = args.seed or 1,
    compare = not args.no_compare,
    fixed = args.fixed,
    objectives = read_limits(args),
    progress = function(fraction)
      progress.show(fraction, ("%.0f%%"):format(math.min(fraction, 1) * 100))
    end,
  })
  plan.caveats, inputs[#inputs + 1] = caveats(plan), args.file
  return plan, inputs
end

---@param args table
---@return integer? status
---@return string? message
function command.run(args)
  local plan, inputs = read_plan(args)
  if args.report then
    try(files.check_writable(args.report, inputs))
  end
  for _, note in ipairs(plan.trace.notes) do
    io.stderr:write("cistern simulate: note: ", terminal.printable(note), "\n")
  end

  local rehearsal = progress.during(simulate.rehearse, plan)
  io.stdout:write(args.json and results.json(rehearsal) or summary.text(rehearsal))
  if args.report then
    try(files.write(args.report, report.html(rehearsal)))
  end
  return rehearsal.passed and exit_status.DONE or exit_status.CHECK_FAILED
end

return command
