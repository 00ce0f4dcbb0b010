-- A first pass through a recording: how long it is, who took part, and how the pools were set.

local exceptions = require "cistern.base.exceptions"
local json = require "cistern.output.json"
local tables = require "cistern.base.tables"

local throw = exceptions.throw

local survey = {}

local LONGEST = 2 * 86400

---@class cistern.fit.Settings
---@field options table<string, string>
---@field clients? table<string, table<string, string>>
---@field arrivals number that met them

---@class cistern.fit.Survey
---@field start integer Unix time
---@field duration integer
---@field ended number when the last process ended in good order, or 0
---@field recorded integer the seconds in which some process recorded
---@field arrivals number
---@field arrivals_by_kind table<string, number>
---@field declared table<string, cistern.recording.Event> each kind's latest declaration
---@field settings cistern.fit.Settings[] the most used first
---@field weights number[] for each of the processes that ran at once, its share of the arrivals
---@field connect_time? number
---@field down integer seconds in which some process could not reach the database
---@field steered integer seconds in which one was paused or overridden
---@field failed number statements, other than by a timeout

local function largest_first(list, field)
  table.sort(list, function(a, b)
    return a[field] > b[field] or (a[field] == b[field] and a.name < b.name)
  end)
  return list
end

-- A reload replaces the processes, so those that saw most of the traffic stand for all.
local function weights_of(processes, arrivals_by_count)
  local count, weights = nil, {}
  for _, candidate in ipairs(tables.keys(arrivals_by_count)) do
    count = count and arrivals_by_count[count] >= arrivals_by_count[candidate] and count or candidate
  end
  for i, process in ipairs(largest_first(tables.values(processes), "present_for")) do
    weights[i] = i <= count and math.max(process.arrivals / math.max(process.present_for, 1), 1e-9) or nil
  end
  return weights
end

---Throws if the period is empty or too long.
---@param source cistern.recording.Source
---@return cistern.fit.Survey
function survey.of(source)
  local found = {
    recorded = 0,
    ended = 0,
    arrivals = 0,
    arrivals_by_kind = {},
    declared = {},
    down = 0,
    steered = 0,
    failed = 0,
  }
  local processes, arrivals_by_count, settings, settings_of = {}, {}, {}, {}
  local opened, connect_seconds = 0, 0

  local function on_event(event)
    if event.type == "kind" then
      found.declared[event.name] = event
    elseif event.type == "end" then
      found.ended = math.max(found.ended, event.time)
    elseif event.type == "settings" then
      local name = json.document { event.options, event.clients or {} }
      settings[name] = settings[name]
        or { name = name, options = event.options, clients = event.clients, arrivals = 0 }
      settings_of[event.process] = settings[name]
    end
  end

  local function count_processes(second, arrivals)
    local count = 0
    for name, own in pairs(second.arrivals_by_process) do
      local process = processes[name] or { name = name, arrivals = 0, present_for = 0 }
      process.arrivals, process.present_for = process.arrivals + own, process.present_for + arrivals
      processes[name], count = process, count + 1
      if settings_of[name] then
        settings_of[name].arrivals = settings_of[name].arrivals + own
      end
    end
    arrivals_by_count[count] = (arrivals_by_count[count] or 0) + arrivals
  end

  local function on_second(second)
    found.start = found.start or second.time
    found.duration, found.recorded = second.time + 1 - found.start, found.recorded + 1
    if found.duration > LONGEST then
      throw("the recording is longer than %d hours; choose a part of it with --from and --to", LONGEST / 3600)
    end
    local arrivals = 0
    for name, kind in pairs(second.kinds) do
      arrivals, found.failed = arrivals + kind.arrivals, found.failed + kind.errors - kind.query_timeouts
      found.arrivals_by_kind[name] = (found.arrivals_by_kind[name] or 0) + kind.arrivals
    end
    count_processes(second, arrivals)
    found.arrivals = found.arrivals + arrivals
    found.down = found.down + math.min(second.down, 1)
    found.steered = found.steered + math.min(second.paused + second.overridden, 1)
    opened, connect_seconds = opened + second.opened, connect_seconds + second.connect_seconds
  end

  source:read { event = on_event, second = on_second }
  if found.arrivals == 0 then
    throw("the recording has no requests%s", found.start and "" or " in that period")
  end
  found.settings = largest_first(tables.values(settings), "arrivals")
  found.weights = weights_of(processes, arrivals_by_count)
  found.connect_time = opened > 0 and connect_seconds / opened or nil
  return found
end

return survey
