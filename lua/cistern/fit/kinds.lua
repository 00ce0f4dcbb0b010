-- A second pass through a recording: each kind's stretches and stalls, and what its calls take at ease.

local contention = require "cistern.fit.contention"
local packed = require "cistern.recording.packed"
local stalls = require "cistern.fit.stalls"
local stretches = require "cistern.fit.stretches"
local tables = require "cistern.base.tables"

local kinds = { MOST = 60, OTHERS = "(other)" }

local CHUNK = 300 -- seconds that are kept whole, and so the longest stretch
local LONGEST_NAME = 63
local UNKNOWN = { hold = 0.001, error = 0, variation = 0, outside = 0, was_calm = true, calm_rate = 0 }

---@class cistern.fit.Kind: cistern.fit.Ease
---@field name string
---@field stretches cistern.fit.Stretch[] in order, from the recording's start to its end
---@field stalls cistern.fit.Stall[]
---@field query_timeouts number
---@field is_measured boolean false if no call of it ever ended
---@field lock_time? number see contention.lock_time

local function can_stand_alone(name)
  return name ~= kinds.OTHERS and #name >= 1 and #name <= LONGEST_NAME and not name:find("\0", 1, true)
end

local function busiest_names(arrivals)
  local names, has_others = {}, false
  for _, name in ipairs(tables.keys(arrivals)) do
    names[#names + 1] = arrivals[name] > 0 and can_stand_alone(name) and name or nil
    has_others = has_others or (arrivals[name] > 0 and not can_stand_alone(name))
  end
  table.sort(names, function(a, b)
    return arrivals[a] > arrivals[b] or (arrivals[a] == arrivals[b] and a < b)
  end)
  has_others = has_others or #names > kinds.MOST
  for i = #names, kinds.MOST + 1, -1 do
    names[i] = nil
  end
  names[#names + 1] = has_others and kinds.OTHERS or nil
  return names
end

local function absorb(sum, more)
  local least = sum.released > 0 and sum.least_hold or math.huge
  for field, value in pairs(more) do
    sum[field] = sum[field] + value
  end
  sum.least_hold, sum.hot = math.min(least, more.released > 0 and more.least_hold or math.huge), 0
end

---@param source cistern.recording.Source
---@param survey cistern.fit.Survey
---@return cistern.fit.Kind[] kinds the busiest first
function kinds.of(source, survey)
  local list, by_name, offset = {}, {}, 0
  for i, name in ipairs(busiest_names(survey.arrivals_by_kind)) do
    list[i] = { name = name, stretches = {}, query_timeouts = 0 }
    by_name[name] = { kind = list[i], finder = stalls.finder(), seconds = {} }
  end

  local function end_chunk(length)
    for _, followed in pairs(by_name) do
      stretches.cut(followed.seconds, length, offset, followed.kind.stretches)
      followed.seconds = {}
    end
    offset = offset + length
  end

  local function on_second(second)
    local at, others = second.time - survey.start, nil
    if at < 0 or at >= survey.duration then
      return -- the pools are still recording
    end
    while at >= offset + CHUNK do
      end_chunk(CHUNK)
    end
    for name, figures in pairs(second.kinds) do
      if not by_name[name] or name == kinds.OTHERS then
        others = others or packed.new_kind()
        absorb(others, figures)
      end
    end
    second.kinds[kinds.OTHERS] = others
    for name, followed in pairs(by_name) do
      local figures = second.kinds[name] --[[@as cistern.fit.Second?]]
      if figures then
        figures.stalled = followed.finder:add(at, figures)
        followed.kind.query_timeouts = followed.kind.query_timeouts + figures.query_timeouts
      end
      followed.seconds[at - offset + 1] = figures
    end
  end

  source:read { second = on_second }
  end_chunk(survey.duration - offset)
  for i, kind in ipairs(list) do
    local at_ease = contention.at_ease(kind.stretches, #survey.weights)
    list[i] = tables.merge(kind, at_ease or UNKNOWN)
    list[i].stalls, list[i].is_measured = by_name[kind.name].finder.found, at_ease ~= nil
  end
  return list
end

return kinds
