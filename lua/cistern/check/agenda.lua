-- When a script's windows come, and when each has its turn. A check tries each at such a time, and the script's default
-- at a time with no window, so that it finds the same whenever it is run.
local dates = require "cistern.base.dates"
local tables = require "cistern.base.tables"

local YEAR = 366 * dates.DAY
local ENOUGH = 62 -- seconds, for the runs of a minute
local MOST_LOOKS = 8 -- each of which takes in two occurrences of every window
local OCCURRENCE_COST = 30

---@class cistern.check.Occurrence
---@field window integer tells the windows apart, and orders those of a calendar
---@field calendar integer
---@field name string
---@field rarity number
---@field nature "use"|"varies"|"fixed" it has a policy; another function has a say in it; or none has
---@field warm_from number
---@field from number
---@field to number
---@field cool_until number

---@class cistern.check.Agenda
---@field private scout cistern.check.Trial
---@field private now number
---@field private at_now cistern.check.Occurrence[]
---@field coming cistern.check.Occurrence[] the next two of each window
---@field firsts cistern.check.Occurrence[] the next of each, in the script's order
---@field windows table[] the soonest, as pool:windows() lists them
local Agenda = {}
Agenda.__index = Agenda

-- Two of each window, from the one that is open or cooling down at `time`.
local function list(scout, time)
  local occurrences, first = {}, 1 ---@type cistern.check.Occurrence[], integer?
  scout.pool.time = time
  while first do
    local lines = scout:ask("occurrences", first)
    first = nil
    for _, words in ipairs(lines) do
      local n = tables.map(words, tonumber)
      if words[1] == "more" then
        first = n[2]
      else
        occurrences[#occurrences + 1] = {
          window = n[1],
          calendar = n[2],
          warm_from = n[3],
          from = n[4],
          to = n[5],
          cool_until = n[6],
          rarity = n[7],
          nature = words[8],
          name = words[9],
        }
      end
    end
  end
  scout.subject.spent = scout.subject.spent + #occurrences * OCCURRENCE_COST
  return occurrences
end

-- As a calendar chooses among its open windows.
local function wins_over(a, b)
  return a.calendar == b.calendar and (a.rarity > b.rarity or a.rarity == b.rarity and a.window < b.window)
end

local function starts_sooner(a, b)
  return a.from < b.from
end

-- The times that are not the turn of `own`, or with none, that are not free of windows; and until when they are all known.
local function taken_from(own, occurrences)
  local spans, seen, known_until = {}, {}, math.huge
  for _, o in ipairs(occurrences) do
    if not own or wins_over(o, own) then
      local span = own and o or { from = o.warm_from, to = o.cool_until }
      known_until = seen[o.window] and math.min(known_until, span.to) or known_until
      spans[#spans + 1], seen[o.window] = span, true
    end
  end
  table.sort(spans, starts_sooner)
  return spans, known_until
end

local function next_of(own, occurrences, time)
  for _, o in ipairs(occurrences) do
    if o.window == own.window and o.to > time then
      return o
    end
  end
end

---@private
function Agenda:at(time)
  return time == self.now and self.at_now or list(self.scout, time)
end

---The first minute that no other window takes from this one, or that has no window at all; or else the longest time.
---@param own? cistern.check.Occurrence
---@return cistern.check.Fact? clock
function Agenda:turn(own)
  local time, best = self.now, nil
  for look = 1, MOST_LOOKS do
    local occurrences = self:at(time)
    local whole = not own and { from = time, to = time + YEAR } or next_of(own, occurrences, time)
    if not whole then
      break
    elseif whole.from > time or look == 1 and whole.from < time then -- one that is open now is tried from its start
      time, occurrences = whole.from, self:at(whole.from)
    end
    local spans, known_until = taken_from(own, occurrences)
    local ends = math.min(whole.to, known_until)
    spans[#spans + 1] = { from = ends, to = ends }
    for _, span in ipairs(spans) do
      local lasts = math.min(span.from, ends) - time
      best = lasts > (best and best.lasts or 0) and { part = "clock", value = time, lasts = lasts } or best
      if lasts >= math.min(ENOUGH, whole.to - whole.from) then
        return best
      end
      time = math.max(time, span.from < ends and span.to or ends)
    end
  end
  return best
end

---When the script's default holds; now, if it has no windows or they leave it no time.
---@return cistern.check.Fact clock
function Agenda:usual()
  return self.at_now[1] and self:turn() or { part = "clock", value = self.now, lasts = math.huge }
end

function Agenda:close()
  self.scout:close()
end

---@param subject cistern.check.Subject
---@param now number
---@return cistern.check.Agenda
return function(subject, now)
  local scout = subject:open(now)
  scout:run_unseen() -- a script may make its calendar as it first runs
  local self = { scout = scout, now = now, at_now = list(scout, now), coming = {}, firsts = {} }
  self.windows = scout.script and scout.script:windows(now) or {}
  local seen = {}
  for _, o in ipairs(self.at_now) do
    if o.to > now then
      self.coming[#self.coming + 1] = o
      self.firsts[#self.firsts + 1], seen[o.window] = not seen[o.window] and o or nil, true
    end
  end
  return setmetatable(self, Agenda)
end
