-- Turns a recording into what the simulator needs: the traffic by kind, a model of the database, and the pools.
-- docs/simulate.md has the method.

local caveats = require "cistern.fit.caveats"
local contention = require "cistern.fit.contention"
local kinds = require "cistern.fit.kinds"
local model = require "cistern.simulate.model"
local parts = require "cistern.fit.parts"
local server = require "cistern.fit.server"
local spans = require "cistern.trace.spans"
local survey = require "cistern.fit.survey"
local tables = require "cistern.base.tables"

local fit = {}

---@class cistern.fit.Setting
---@field trace cistern.Trace of all kinds together
---@field kinds cistern.simulate.Kind[]
---@field locks cistern.simulator.Lock[]
---@field slowdowns cistern.simulator.Slowdown[]
---@field model cistern.Model
---@field options table<string, string>
---@field clients? table<string, table<string, string>>
---@field processes integer
---@field process_weights number[]
---@field budget? integer
---@field caveats fun(plan: cistern.simulate.Plan): string[]

local function trace_of(night, list, notes)
  local trace, rates, from = spans.new(night.start, 1, true), {}, 0
  for _, kind in ipairs(list) do
    for _, stretch in ipairs(kind.stretches) do
      for i = 1, stretch.seconds do
        local rate = stretch.rates and stretch.rates[i] or stretch.arrivals / stretch.seconds
        rates[stretch.from + i] = (rates[stretch.from + i] or 0) + rate
      end
    end
  end
  for i, rate in ipairs(rates) do
    if rate ~= rates[i + 1] then
      spans.add(trace, i - from, rate)
      from = i
    end
  end
  trace.notes = notes
  return trace
end

local function mean_call(list, arrivals)
  local count, hold, variation = 0, 0, 0
  for _, kind in ipairs(list) do
    local weight = arrivals[kind.name] or 0
    count, hold, variation = count + weight, hold + weight * kind.hold, variation + weight * kind.variation
  end
  return hold / count, variation / count
end

-- The last second is over when the last process has ended.
local function end_early(setting, night)
  local unused = night.start + night.duration - night.ended
  if unused <= 0 or unused >= 1 then
    return
  end
  unused = math.min(unused, 0.99)
  local function shorten(list)
    local last = list[#list]
    last.rate, last.duration = last.rate * last.duration / (last.duration - unused), last.duration - unused
  end
  for _, part in ipairs(setting.kinds) do
    shorten(part.spans)
  end
  shorten(setting.trace.spans)
  setting.trace.duration = night.duration - unused
end

---Throws if the recording has nothing to replay, or too much.
---@param source cistern.recording.Source
---@return cistern.fit.Setting
function fit.setting(source)
  local night = survey.of(source)
  local list = kinds.of(source, night)
  local database = server.of(list)
  local settings = night.settings[1] or { options = {} }
  local hold, variation = mean_call(list, night.arrivals_by_kind)
  local budget = tonumber(settings.options["budget.total"])
  local setting = {
    trace = trace_of(night, list, source.notes),
    kinds = {},
    locks = {},
    slowdowns = {},
    model = {
      service_time = hold,
      capacity = database.capacity or model.UNBOUNDED,
      contention = 0,
      variation = variation,
      connect_time = night.connect_time or model.DEFAULT.connect_time,
    },
    options = tables.copy(settings.options),
    clients = settings.clients,
    processes = #night.weights,
    process_weights = night.weights,
    budget = budget and budget > 0 and math.floor(budget) or nil,
    caveats = function(plan)
      return caveats.of(night, list, database, plan)
    end,
  }
  setting.options["budget.total"] = nil
  local function slowness(stretch)
    return server.slowness(database, stretch)
  end
  for _, kind in ipairs(list) do
    kind.lock_time = contention.lock_time(kind, slowness)
    parts.add(setting, kind, night.declared[kind.name] or {}, slowness)
  end
  end_early(setting, night)
  return setting
end

return fit
