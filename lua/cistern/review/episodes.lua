-- Parts a night into episodes, and keeps the worst.

local episode = require "cistern.review.episode"
local tables = require "cistern.base.tables"

local episodes = {}

local LULL = 10 -- calm seconds that end an episode
local LEAD_IN = 15 -- seconds that its plots show before it
local LASTING = 120 -- seconds
local MOST, MOST_OPEN = 100, 8

-- These touch only their own kind, and may go on all night. They must not swallow whatever else happens.
local CONFINED = { deny = true, cap = true, errors = true, hot_keys = true }

---@class cistern.review.Episodes
---@field kept cistern.review.Episode[]
---@field count integer
---@field seconds integer in which one was going on
---@field private journal cistern.review.Journal
---@field private current? cistern.review.OpenEpisode
---@field private lasting cistern.review.OpenEpisode[] those that take only more of their own causes
---@field private lead_in cistern.review.Point[]
---@field private before? cistern.recording.Second
local Episodes = {}
Episodes.__index = Episodes

---@param journal cistern.review.Journal
---@return cistern.review.Episodes
function episodes.new(journal)
  return setmetatable(
    { journal = journal, kept = {}, count = 0, seconds = 0, lasting = {}, lead_in = {} },
    Episodes
  )
end

---@param blames cistern.review.Blame[]
---@return boolean confined whether the kinds that do not suffer are left in calm
function episodes.are_confined(blames)
  for _, blame in ipairs(blames) do
    if not CONFINED[blame.finding.cause] then
      return false
    end
  end
  return true
end

---@param closed cistern.review.Episode
function Episodes:keep(closed)
  self.count = self.count + 1
  tables.keep_greatest(self.kept, closed, MOST, function(each)
    return each.severity
  end)
end

---@private
function Episodes:close(open)
  local closed, events, left_out = open:close(), self.journal:close_watch(open.watch)
  if not closed then
    return
  end
  closed.events, closed.events_left_out = events, left_out
  closed.ongoing = open.is_last and self.before and closed.to > self.before.time or nil
  self:keep(closed)
  local covered = closed.to -- from here on, an earlier one that is still open will count the time
  for _, other in ipairs(self.lasting) do
    covered = other ~= open and other.from <= closed.from and closed.from or covered
  end
  self.seconds = self.seconds + covered - closed.from
end

---@private
function Episodes:close_until(time)
  local current, lasting = self.current, self.lasting
  if current and time >= current.to + LULL then
    current.is_last, self.current = time == math.huge, nil
    self:close(current)
  end
  for i = #lasting, 1, -1 do
    if time >= lasting[i].to + LULL then
      lasting[i].is_last = time == math.huge
      self:close(table.remove(lasting, i))
    end
  end
end

---@param time integer
---@return integer time at which the present trouble began
function Episodes:since(time)
  return self.current and self.current.from or time
end

---@private
function Episodes:owner_of(blame, time)
  for _, open in ipairs(CONFINED[blame.finding.cause] and self.lasting or {}) do
    if open.cases:has(blame.finding) then
      return open
    end
  end
  if not self.current then
    self.current =
      episode.open(time, self.lead_in, self.before and self.before.time == time - 1 and self.before or nil)
    self.current.watch, self.current.confined = self.journal:open_watch(time), 0
  end
  self.current.confined = self.current.confined + (CONFINED[blame.finding.cause] and blame.victims or 0)
  return self.current
end

---Must be given every second, in order.
---@param second cistern.recording.Second
---@param point cistern.review.Point
---@param blames cistern.review.Blame[]
function Episodes:add(second, point, blames)
  local time, shares = second.time, {}
  self:close_until(time)
  while self.lead_in[1] and self.lead_in[1].time < time - LEAD_IN do
    table.remove(self.lead_in, 1)
  end
  for _, blame in ipairs(blames) do
    local owner = self:owner_of(blame, time)
    shares[owner] = shares[owner] or {}
    table.insert(shares[owner], blame)
  end
  for _, open in ipairs(self.lasting) do
    open:add(second, point, shares[open] or {})
  end
  local current = self.current
  if current then
    current:add(second, point, shares[current] or {})
    local is_lasting = current.to - current.from >= LASTING and current.confined >= 0.9 * current.victims
    if is_lasting and #self.lasting < MOST_OPEN then
      self.lasting[#self.lasting + 1], self.current = current, nil
    end
  end
  self.lead_in[#self.lead_in + 1], self.before = point, second
end

function Episodes:finish()
  self:close_until(math.huge)
end

return episodes
