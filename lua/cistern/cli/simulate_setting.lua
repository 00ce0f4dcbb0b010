-- What `cistern simulate` rehearses on: a trace or a recording, then a scenario's changes, then those of the flags.

local dates = require "cistern.base.dates"
local exceptions = require "cistern.base.exceptions"
local model = require "cistern.simulate.model"
local pool_options = require "cistern.pool.options"
local recording_flags = require "cistern.cli.recording_flags"
local runs = require "cistern.simulate.runs"
local schema = require "cistern.base.schema"
local tables = require "cistern.base.tables"
local trace_flags = require "cistern.cli.trace_flags"
local traffic = require "cistern.simulate.traffic"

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
end

local function read_source(args, zone)
  local source = { options = {}, processes = 1 }
  if args.trace then
    source.trace = trace_flags.read(args, zone)
  elseif #args.recording > 0 then
    source.origin = "the recording in " .. table.concat(args.recording, ", ")
    local fitted = require("cistern.fit").setting(recording_flags.open(args.recording, args, zone))
    source = tables.merge(source, fitted)
    source.trace = tables.merge({ dated = true, notes = {} }, source.trace)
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
    local read = schema.duration_within(0.01, nil, "auto, or at least 10ms")
    setting.policy_interval = interval ~= "auto" and try(read("policy_interval", interval)) or nil
  end
end

---Throws for bad input.
---@param args table
---@param zone cistern.Zone
---@return table setting with `scale`, `origin` and a function for `caveats`; it lacks only a seed
function simulate_setting.read(args, zone)
  check_flags(args)
  local setting = read_source(args, zone)
  place_traffic(setting, args, zone)
  change_model(setting, args)
  change_kinds(setting, args)
  change_pools(setting, args)
  return setting
end

return simulate_setting
