-- `cistern simulate`: turns the flags into a plan, rehearses it and writes the results.

local cli = require "cistern.cli"
local model = require "cistern.simulate.model"
local output = require "cistern.simulate.output"
local report = require "cistern.simulate.report"
local simulate = require "cistern.simulate"
local summary = require "cistern.simulate.summary"
local times = require "cistern.trace.times"
local trace = require "cistern.trace"
local zones = require "cistern.base.zone"

local command = {}

local DAY = 86400
local MAX_FIXED = 8
local CURVE_FLAGS = { service_time = true, capacity = true, contention = true }

local function sizes(text)
  local list = {}
  for item in (text .. ","):gmatch("(.-),") do
    local size, message = cli.number("each of --fixed", 1, 10000, true)(item)
    if not size or #list == MAX_FIXED then
      return nil, message or ("--fixed takes at most %d sizes"):format(MAX_FIXED)
    end
    list[#list + 1] = size
  end
  return list
end

local function refusals(text)
  local percent = text:match("^(.*)%%$")
  local value, message = cli.number("--max-refused", 0, percent and 100 or 1e12, not percent)(percent or text)
  return value and (percent and { refused_share = value / 100 } or { refused = value }), message
end

local function moment(flag)
  return function(text)
    local wall, kind = times.parse(text, "ymd")
    if not text:find("^%d%d%d%d%-") or not kind then
      return nil, ("%s takes a date such as 2026-11-11 or '2026-11-11 20:00', not '%s'"):format(flag, text)
    end
    return { time = wall, zoned = kind == "utc", day_only = not text:find(":") }
  end
end

---@param parser table
function command.define(parser)
  local function number(flag, help, low, high, whole)
    return parser:option(flag, help):argname(whole and "N" or "X"):convert(cli.number(flag, low, high, whole))
  end
  local function duration(flag, help)
    return parser:option(flag, help):argname("TIME"):convert(cli.duration(flag))
  end
  local function text(flag, name, help)
    return parser:option(flag, help):argname(name)
  end

  parser:usage("Usage: cistern simulate FILE --trace CSV [OPTIONS]")
  parser:argument("file", "The policy script."):argname("FILE")
  parser:group(
    "Traffic",
    text("--trace", "CSV", "A column of times and a column of counts; - reads standard input."):count(1),
    text("--column", "NAME", "The column of counts, by header or number, if there are several."),
    duration("--per", "The values are rates per this time, such as 1s, and not counts per row."),
    parser:option("--decimal", "The decimal mark, if the file leaves it open."):choices { "point", "comma" },
    parser:option("--date-order", "How to read 01/02/2026."):choices { "dmy", "mdy", "ymd" },
    parser
      :option("--gaps", "What missing rows mean. Short gaps are interpolated.")
      :choices { "interpolate", "zero" },
    text("--timezone", "ZONE", "For times that state no zone, and for the output (UTC)."),
    number("--scale", "Multiply the traffic.", 1e-9, 1e9),
    number("--peak", "Scale the traffic so that its peak is this many requests a second.", 1e-9, 1e9),
    text("--date", "DATE", "Move the trace to this day, or to start at this day and time."):convert(
      moment("--date")
    ),
    text("--peak-at", "DATE", "Move the trace so that its peak falls on this day, or day and time."):convert(
      moment("--peak-at")
    )
  )
  parser:group(
    "Pools",
    number("--min", "The configured min, before the policy decides (2).", 0, 10000, true),
    number("--max", "The configured max, before the policy decides (10).", 1, 10000, true),
    number("--limit", "The ceiling that no policy passes (64).", 1, 10000, true),
    text("--set", "NAME=VALUE", "Any other pool option, such as acquire_timeout=2s.")
      :count("*")
      :convert(cli.pair("--set")),
    text("--param", "NAME=VALUE", "One of the script's policy_params.")
      :count("*")
      :convert(cli.pair("--param")),
    text("--client", "NAME", "The client that makes the requests, for client rules."),
    number("--workers", "Give the script an idle worker pool with this max.", 1, 10000, true),
    number("--processes", "Processes, each with its own pool and policy (1).", 1, 256, true),
    number("--budget", "Connections that the processes share.", 1, 1e6, true)
  )
  parser:group(
    "Database",
    text("--model", "FILE", "A model saved by `cistern tune`."),
    duration("--service-time", "How long a request holds a connection on an idle database (10ms)."),
    number("--capacity", "How many requests run at once at full speed (48).", 0.01, 1e6),
    number("--contention", "How much each request past the capacity slows all (0.01).", 0, 100),
    number("--variation", "Standard deviation of a request's work, over its mean (0.5).", 0, 10),
    duration("--connect-time", "How long a connect takes (20ms)."),
    number("--max-connections", "How many sessions the server has room for (any number).", 1, 1e6, true)
  )
  parser:group(
    "Objectives: a miss gives exit status 1",
    duration("--max-wait-p99", "The 99th percentile of the wait for a connection."),
    text("--max-refused", "N|X%", "Requests that timed out or were turned away."):convert(refusals),
    number("--max-connection-hours", "Open connections, times the hours that they were open.", 0, 1e12),
    number("--max-peak-connections", "Connections open at once, over all processes.", 0, 1e6, true)
  )
  parser:group(
    "Output",
    text("--fixed", "N,N...", "Fixed sizes to compare with, beside the one for the peak."):convert(sizes),
    parser:flag("--no-compare", "Run only the policy."),
    number("--seed", "The same seed gives the same output (1).", 0, 2 ^ 32, true),
    parser:flag("--json", "Print the results as JSON."),
    text("--report", "FILE.html", "Write a self-contained page with plots.")
  )
end

local function read_trace(args, zone)
  local traffic, message = trace.read(args.trace, {
    column = args.column,
    decimal = args.decimal,
    date_order = args.date_order,
    gaps = args.gaps,
    per = args.per,
    to_utc = function(wall)
      return zone:to_unix(wall)
    end,
  })
  if not traffic then
    return nil, message
  elseif args.peak and traffic.peak == 0 then
    return nil, "--peak cannot scale a trace that has no requests"
  end
  trace.scale(traffic, args.peak and args.peak / traffic.peak or args.scale or 1)

  local target = args.date or args.peak_at
  if target then
    local offset = args.peak_at and trace.peak_offset(traffic) or 0
    local wall = target.time + (target.day_only and zone:to_wall(traffic.start + offset) % DAY or 0)
    traffic.start = (target.zoned and wall or zone:to_unix(wall)) - offset
  elseif not traffic.dated then
    table.insert(traffic.notes, "the trace has no dates, so it runs on 1970-01-01; --date moves it")
  end
  return traffic
end

local function read_model(args)
  local base, message = model.DEFAULT, nil ---@type cistern.Model?, string?
  if args.model then
    base, message = model.read(args.model)
  end
  if not base then
    return nil, message
  elseif args.service_time and not (args.service_time >= 1e-6 and args.service_time <= 3600) then
    return nil, "--service-time must be from a microsecond to an hour"
  elseif args.connect_time and args.connect_time > 3600 then
    return nil, "--connect-time must be at most an hour"
  end
  local result = { curve = base.curve, max_connections = args.max_connections or base.max_connections }
  for name in pairs(model.DEFAULT) do
    if base.curve and CURVE_FLAGS[name] and args[name] then
      return nil, ("--%s cannot change the measured curve of --model"):format((name:gsub("_", "-")))
    end
    result[name] = args[name] or base[name]
  end
  return result
end

local function read_options(args)
  local options = {}
  for _, option in ipairs(args.set) do
    options[option.name] = option.value
  end
  for _, name in ipairs { "min", "max", "limit" } do
    options[name] = args[name] and ("%d"):format(args[name]) or options[name]
  end
  local interval = options.policy_interval or "auto"
  options.policy_interval = nil
  if interval == "auto" then
    return options
  end
  local seconds, message = cli.duration("policy_interval")(interval)
  if not seconds or seconds < 0.01 then
    return nil, message or "policy_interval must be auto, or at least 10ms"
  end
  return options, seconds
end

local function read_plan(args)
  if args.scale and args.peak then
    return nil, "give either --scale or --peak"
  elseif args.date and args.peak_at then
    return nil, "give either --date or --peak-at"
  elseif args.per and args.per < 0.001 then
    return nil, "--per must be at least 1ms"
  end
  local options, interval = read_options(args)
  if not options then
    return nil, interval
  end
  local zone, message = zones.find(args.timezone or "UTC")
  local database, traffic
  if zone then
    database, message = read_model(args)
  end
  if database then
    traffic, message = read_trace(args, zone)
  end
  local objectives = args.max_refused or {}
  objectives.wait_p99 = args.max_wait_p99
  objectives.connection_hours = args.max_connection_hours
  objectives.peak_connections = args.max_peak_connections
  return traffic and {
    policy = args.file,
    trace = traffic,
    zone = zone,
    model = database,
    options = options,
    policy_interval = interval,
    params = cli.params(args.param),
    client = args.client,
    workers = args.workers,
    processes = args.processes or 1,
    budget = args.budget,
    seed = args.seed or 1,
    compare = not args.no_compare,
    fixed = args.fixed,
    objectives = objectives,
    progress = function(fraction)
      output.progress(fraction, ("%.0f%%"):format(math.min(fraction, 1) * 100))
    end,
  },
    message
end

---@param args table
---@return integer? status
---@return string? message
function command.run(args)
  local plan, message = read_plan(args)
  if plan and args.report then
    message = select(2, output.check_writable(args.report, { args.file, args.trace, args.model }))
  end
  if message or not plan then
    return nil, tostring(message)
  end
  for _, note in ipairs(plan.trace.notes) do
    io.stderr:write("cistern simulate: note: ", note, "\n")
  end

  local rehearsal, failure = simulate.rehearse(plan)
  output.progress()
  if not rehearsal then
    return nil, failure
  end
  io.stdout:write(args.json and summary.json(rehearsal) or summary.text(rehearsal))
  message = args.report and select(2, output.save(args.report, report.html(rehearsal)))
  if message then
    return nil, message
  end
  return rehearsal.passed and cli.DONE or cli.CHECK_FAILED
end

return command
