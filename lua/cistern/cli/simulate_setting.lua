-- What `cistern simulate` rehearses on: a trace or a recording, then a scenario's changes, then those of the flags.

local argparse = require "argparse"
local dates = require "cistern.base.dates"
local exceptions = require "cistern.base.exceptions"
local fit = require "cistern.fit"
local model = require "cistern.simulate.model"
local pool_options = require "cistern.pool.options"
local recording_flags = require "cistern.cli.recording_flags"
local runs = require "cistern.simulate.runs"
local scenarios = require "cistern.scenario"
local tables = require "cistern.base.tables"
local trace_flags = require "cistern.cli.trace_flags"
local traffic = require "cistern.simulate.traffic"
local zones = require "cistern.base.zone"

local throw, try = exceptions.throw, exceptions.try

local simulate_setting = {}

local function check_flags(args)
  local has_recording = #args.recording > 0
  if args.scale and args.peak then
    throw "give either --scale or --peak"
  elseif args.date and args.peak_at then
    throw "give either --date or --peak-at"
  elseif args.trace and has_recording then
    throw "give either --trace or --recording"
  elseif not (args.trace or has_recording or args.scenario) then
    throw "give the traffic, with --trace, --recording or --scenario"
  end
  for _, name in ipairs { "pool", "from", "to" } do
    if args[name] and not has_recording then
      throw("--%s chooses a part of a recording, and needs --recording", name)
    end
  end
  local unused = not args.trace and tables.keys(trace_flags.given(args))[1]
  if unused then
    local message =
      "--%s says how to read --trace, and needs it; a kind's own trace takes { file = ..., %s = ... }"
    throw(message, unused:gsub("_", "-"), unused)
  end
end

-- A scenario's options for a trace are the flags for one, so the same parser reads both.
local function parse_trace_options(options)
  local parser, words = argparse():add_help(false), {}
  trace_flags.define(parser)
  for name, given in pairs(options) do
    for _, value in ipairs(type(given) == "table" and given or { given }) do
      local flag = name == "file" and "--trace" or "--" .. name:gsub("_", "-")
      words[#words + 1] = value == true and flag or value and ("%s=%s"):format(flag, tostring(value)) or nil
    end
  end
  return parser:pparse(words)
end

local function check_trace_option(name, value)
  local parsed, problem = parse_trace_options { [name] = value }
  return not parsed and (problem:gsub("%-%-", ""):gsub("\n", " ")) or nil
end

local function read_scenario(args)
  local function read_trace(options, zone)
    local parsed, flags = parse_trace_options(tables.merge(options, { at = false }))
    try(parsed, flags)
    return trace_flags.read(tables.merge(flags, { timezone = args.timezone }), zone)
  end
  local scenario = scenarios.read(args.scenario, { check = check_trace_option, read = read_trace })
  args.timezone = args.timezone or scenario.zone and scenario.zone.name
  return scenario
end

local function origin_of(args)
  local parts = { #args.recording > 0 and "the recording in " .. table.concat(args.recording, ", ") or nil }
  if args.scenario then
    parts[1] = parts[1] or args.trace and "the trace"
    parts[#parts + 1] = "the scenario " .. args.scenario
  end
  return parts[1] and table.concat(parts, " and ")
end

local function read_source(args, zone)
  local source = { options = {}, processes = 1, origin = origin_of(args) }
  if args.trace then
    source.trace = trace_flags.read(args, zone)
  elseif #args.recording > 0 then
    local fitted = fit.setting(recording_flags.open(args.recording, args, zone))
    source = tables.merge(source, fitted)
  end
  return source
end

local function place_traffic(setting, args, zone)
  if args.peak and setting.trace.peak == 0 then
    throw "--peak cannot scale a trace that has no requests"
  end
  setting.scale = args.peak and args.peak / setting.trace.peak or args.scale or 1
  traffic.scale(setting, setting.scale)

  local trace, target = setting.trace, args.date or args.peak_at
  if target then
    local offset = args.peak_at and trace.peak_offset or 0
    local wall = target.time + (target.day_only and zone:to_wall(trace.start + offset) % dates.DAY or 0)
    trace.start = (target.zoned and wall or zone:to_unix(wall)) - offset
  elseif not trace.dated then
    table.insert(trace.notes, "the trace has no dates, so it runs on 1970-01-01; --date moves it")
  end
end

local function change_model(setting, args)
  for _, name in ipairs(args.model and model.FORMULA or {}) do
    if args[name] then
      throw("--%s cannot change the measured curve of --model", (name:gsub("_", "-")))
    end
  end
  setting.model = model.changed(args.model and model.read(args.model) or setting.model or model.DEFAULT, args)
end

local function change_kinds(setting, args)
  local takes_service_time = not setting.kinds
  for _, kind in ipairs(setting.kinds or {}) do
    kind.variation, kind.client = args.variation or kind.variation, kind.client or args.client
    takes_service_time = takes_service_time or not kind.hold
  end
  if args.service_time and not takes_service_time then
    throw "--service-time would change nothing, since each kind has its own `hold`; change that in a scenario"
  end
end

local function change_pools(setting, args)
  local given = {}
  for _, option in ipairs(args.set) do
    if option.name ~= "policy_interval" and pool_options.OWN[option.name] then
      throw("--set cannot set %s", option.name)
    end
    given[option.name] = option.value
  end
  for _, name in ipairs { "min", "max", "limit" } do
    given[name] = args[name] and ("%d"):format(args[name]) or given[name]
  end
  runs.change_pools(setting, given, args.processes, args.budget)

  local interval = setting.options.policy_interval
  setting.options.policy_interval = nil
  if interval then
    local seconds, problem = runs.read_interval("policy_interval", interval)
    setting.policy_interval = try(not problem, problem) and seconds or nil
  end
  return given
end

---Throws for bad input.
---@param args table
---@return table setting with the `zone`, `scale` and `origin` of a plan; it lacks only a seed
---@return fun(plan: cistern.simulate.Plan): string[] caveats
---@return string[] inputs the files that were read
function simulate_setting.read(args)
  check_flags(args)
  local scenario = args.scenario and read_scenario(args)
  local zone = try(zones.find(args.timezone or "UTC"))
  local setting = tables.merge(read_source(args, zone), { zone = zone, client = args.client })
  if scenario then
    scenario:change_pools(setting)
    scenario:change_database(setting)
  end
  local given = change_pools(setting, args)
  change_model(setting, args)
  if scenario then
    scenario:change_traffic(setting, zone)
  end
  place_traffic(setting, args, zone)
  change_kinds(setting, args)
  if scenario then
    scenario:add_events(setting)
    scenario:check_pools(setting, given)
  end

  local function caveats(plan)
    local list = setting.caveats and setting.caveats(plan) or {}
    for _, caveat in ipairs(scenario and scenario.caveats or {}) do
      list[#list + 1] = caveat
    end
    return list
  end
  local inputs = scenario and tables.copy(scenario.inputs) or {}
  for _, path in pairs { args.trace, args.scenario, args.model } do
    inputs[#inputs + 1] = path
  end
  return setting, caveats, inputs
end

return simulate_setting
