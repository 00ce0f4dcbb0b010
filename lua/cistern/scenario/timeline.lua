-- Where things fall in a scenario's night: its start and its length, the kinds' own traces, and its moments.

local dates = require "cistern.base.dates"
local document = require "cistern.scenario.document"
local exceptions = require "cistern.base.exceptions"
local figures = require "cistern.output.figures"
local traffic = require "cistern.simulate.traffic"

local fail = document.fail

local timeline = {}

---@class cistern.scenario.Timeline
---@field zone cistern.Zone of the scenario's dates
---@field duration number
---@field starts number[] the Unix times at which the night has started, the latest move first
---@field dated boolean
---@field step? number of its trace
---@field peak_offset? number once the traffic is known
---@field traces table<string, cistern.simulate.Spans> the kinds' own, by name
---@field notes string[]

local function unix_time(moment, zone)
  return moment.zoned and moment.time or zone:to_unix(moment.time)
end

---Seconds from the start to `owner.at`. A date is looked for in the night as it is run, and then as it was before
---each move. Throws if it is outside.
---@param self cistern.scenario.Timeline
---@param owner table
---@return number
function timeline.offset(self, owner)
  local moment = owner.at ---@type cistern.scenario.Moment
  if moment.is_peak then
    return self.peak_offset or fail(owner, "at", 'traffic cannot be placed by "peak", which depends on it')
  end
  for _, start in ipairs(self.starts) do
    local offset = moment.offset or unix_time(moment, self.zone) - start
    if offset >= 0 and offset <= self.duration - 0.001 then
      return offset
    end
  end
  local start = dates.format(self.zone:to_wall(self.starts[1]), "%Y-%m-%d %H:%M:%S")
  local message = "this time is outside the night, which lasts %s from %s %s"
  return fail(owner, "at", message, figures.duration(self.duration), start, self.zone.name)
end

local function read_traces(kinds, read_trace, zone)
  local list = {}
  for _, name in ipairs(kinds and document.keys(kinds) or {}) do
    local kind = kinds[name]
    if kind.trace then
      local trace, problem = exceptions.protect(read_trace, kind.trace, zone)
      list[#list + 1] = { name = name, kind = kind, trace = trace or fail(kind, "trace", "%s", problem) }
    end
  end
  return list
end

local function earliest(own)
  local first
  for _, item in ipairs(own) do
    local trace = item.trace
    local is_before = not first
      or trace.dated and not first.dated
      or trace.dated == first.dated and trace.start < first.start
    first = is_before and not item.kind.trace.at and trace or first
  end
  return first
end

local function offset_of(self, item, origin)
  if item.kind.trace.at then
    return timeline.offset(self, item.kind.trace)
  elseif item.trace.dated == origin.dated then
    return item.trace.start - origin.start
  end
  local note = "%s starts with the night, since only one of them has dates; `at` moves it"
  self.notes[#self.notes + 1] = note:format(item.kind.trace.file)
  return 0
end

local function place_trace(self, item)
  local trace, file = item.trace, item.kind.trace.file
  if item.offset >= self.duration or item.offset + trace.duration <= 0 then
    fail(
      item.kind,
      "trace",
      "no time of %s is in the night; place it with trace = { file = ..., at = 0 }",
      file
    )
  elseif item.offset < 0 or item.offset + trace.duration > self.duration + 0.001 then
    self.notes[#self.notes + 1] = ("the part of %s that is outside the night was left out"):format(file)
  end
  for _, note in ipairs(trace.notes) do
    self.notes[#self.notes + 1] = ("%s: %s"):format(file, note)
  end
  self.traces[item.name] = traffic.between(trace.spans, -item.offset, self.duration - item.offset)
end

---Throws for a mistake, with its line.
---@param values table the scenario's
---@param base? cistern.Trace from the flags
---@param zone cistern.Zone
---@param read_trace fun(options: table, zone: cistern.Zone): cistern.Trace
---@return cistern.scenario.Timeline
function timeline.of(values, base, zone, read_trace)
  local own = read_traces(values.kinds, read_trace, zone)
  local start = values.start and unix_time(values.start, zone)
  local origin = base or earliest(own) or { start = start or 0, dated = false }
  local self = {
    zone = zone,
    duration = values.duration or base and base.duration or math.huge,
    starts = { start or origin.start, origin.start },
    dated = origin.dated or start ~= nil,
    step = origin.step or own[1] and own[1].trace.step,
    traces = {},
    notes = {},
  }
  local last = 0
  for _, item in ipairs(own) do
    item.offset = offset_of(self, item, origin)
    last = math.max(last, item.offset + item.trace.duration)
  end
  if self.duration == math.huge then
    self.duration = last > 0 and last
      or fail(values, nil, "the scenario needs a `duration`, or --trace or --recording")
  end
  for _, item in ipairs(own) do
    place_trace(self, item)
  end
  return self
end

return timeline
