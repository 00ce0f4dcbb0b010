-- Places local times in a zone, across a change of the clocks.
local dates = require "cistern.base.dates"

local clocks = {}

local HOUR, DAY = 3600, dates.DAY
local CHANGE_MONTHS = { [3] = true, [4] = true, [9] = true, [10] = true, [11] = true }

-- Nearly every zone changes in the small hours of a Sunday in spring or autumn.
local function is_usual_hour(wall)
  local day = math.floor(wall / DAY)
  return wall % DAY < 4 * HOUR
    and dates.weekday(day) == 0
    and CHANGE_MONTHS[select(2, dates.date(day))] == true
end

---Whether a hole in local times of an unknown zone looks like the hour that clocks skip.
---@param from number
---@param to number
---@return boolean
function clocks.may_have_skipped(from, to)
  return math.abs(to - from - HOUR) < 1 and from % HOUR < 60 and is_usual_hour(from)
end

---Whether a step back in local times of an unknown zone looks like the hour that clocks repeat.
---@param from number
---@param to number
---@return boolean
function clocks.may_have_repeated(from, to)
  return from - to > HOUR / 2 and math.floor(from / HOUR) == math.floor(to / HOUR) and is_usual_hour(to)
end

-- Calls `settle` for each night's points whose time happened twice. It gets them oldest first, as far as the
-- order of the rows tells, each placed in the first pass and with its time in the second as `late`.
local function place(list, to_utc, settle)
  local nights, rising = {}, 0
  for i = 2, #list do
    rising = rising + (list[i].time > list[i - 1].time and 1 or list[i].time < list[i - 1].time and -1 or 0)
  end
  local low, high = math.huge, -math.huge
  for i = 1, #list do
    local point = list[rising >= 0 and i or #list + 1 - i]
    local wall = point.time
    local early, late = to_utc(wall), to_utc(wall, true)
    point.wall, point.time, low, high = wall, early, math.min(low, wall), math.max(high, wall)
    if late ~= early then
      local day = math.floor(wall / DAY)
      nights[day], point.late = nights[day] or {}, late
      table.insert(nights[day], point)
    end
  end
  for _, night in pairs(nights) do
    local first, last = math.huge, -math.huge
    for _, point in ipairs(night) do
      first, last = math.min(first, point.wall), math.max(last, point.wall)
    end
    settle(night, low < first, high > last)
  end
end

---For rows that each have their own time. Of two with one local time, the later row is the second pass.
---@param list cistern.trace.Point[] in the file's order; changed in place
---@param to_utc fun(wall: number, last?: boolean): number
---@param note cistern.trace.Note
function clocks.place_rows(list, to_utc, note)
  place(list, to_utc, function(night, before, after)
    local rows, seen, turned, twice = {}, {}, false, false
    for i, point in ipairs(night) do
      rows[point.wall] = (rows[point.wall] or 0) + 1
      twice = twice or i > 1 and point.wall <= night[i - 1].wall
    end
    for i, point in ipairs(night) do
      turned = turned or i > 1 and point.wall < night[i - 1].wall
      if seen[point.wall] or rows[point.wall] == 1 and (turned or not twice and after and not before) then
        point.time = point.late
      end
      seen[point.wall] = true
    end
    if not twice then
      local text = "the clocks showed %s twice, and the file has it once; it was read as the %s time"
      note(text, dates.format(night[1].wall), after and not before and "second" or "first")
    end
  end)
end

---For counts of a log's lines, which repeat a time freely, and merge both passes if the lines were sorted.
---@param list cistern.trace.Point[] in the file's order; changed in place, and may grow
---@param to_utc fun(wall: number, last?: boolean): number
---@param note cistern.trace.Note
function clocks.place_counts(list, to_utc, note)
  place(list, to_utc, function(night, before, after)
    local turned, turns = false, 0
    for i, point in ipairs(night) do
      if i > 1 and night[i - 1].wall - point.wall > HOUR / 4 then
        turned, turns = not turned, turns + 1 -- the next log of several starts in the first pass again
      end
      point.second = turned
    end
    local merged = before and after and (turns == 0 or turns > #night / 8 + 1)
    for _, point in ipairs(night) do
      if merged then
        point.value = point.value / 2
        list[#list + 1] = { time = point.late, value = point.value, line = point.line }
      elseif point.second or turns == 0 and after then
        point.time = point.late
      end
    end
    if merged or turns == 0 then
      local reading = merged and "shared equally between both"
        or after and "read as the second"
        or "read as the first"
      note("the clocks showed the hour of %s twice; its counts were %s", dates.format(night[1].wall), reading)
    end
  end)
end

return clocks
