-- One stretch of time in which callers suffered: who they were, in which processes, and how much.

local cases = require "cistern.review.cases"
local symptoms = require "cistern.review.symptoms"
local tables = require "cistern.base.tables"
local tally = require "cistern.review.tally"
local timeline = require "cistern.review.timeline"

local episode = {}

local STEPS = 120
local FEWEST_FAILURES, FEWEST_SECONDS = 5, 3
local DENIED = 0.01 -- what a caller counts for, if a rule was written to turn it away

---@class cistern.review.Episode
---@field from integer
---@field to integer the second after its last
---@field severity number
---@field ongoing? boolean at the recording's end
---@field total cistern.review.Sums of the kinds that suffered
---@field kinds cistern.review.Sums[]
---@field causes cistern.review.Cause[] the main one first
---@field processes integer that were running, on average
---@field only? string[] the processes that suffered, if most did not
---@field timeline? cistern.review.Timeline
---@field events cistern.review.Entry[]
---@field events_left_out integer

---@class cistern.review.Scope
---@field only string[] the processes that suffered
---@field of integer
---@field calls number their share of all calls

---@class cistern.review.OpenEpisode
---@field from integer
---@field to integer
---@field victims number
---@field cases cistern.review.Cases
---@field [string] any
local Episode = {}
Episode.__index = Episode

---@param time integer
---@param lead_in cistern.review.Point[]
---@param before? cistern.recording.Second the last one, whose queue the episode inherits
---@return cistern.review.OpenEpisode
function episode.open(time, lead_in, before)
  -- stylua: ignore
  local self = setmetatable({
    from = time, to = time, victims = 0, severity = 0, processes = 0, seconds = 0, timeline = timeline.new(STEPS),
    tally = tally.new(), cases = cases.new(), lull = {}, hurt = {}, by_process = {}, calls = {},
    process_seconds = 0,
  }, Episode)
  for _, point in ipairs(lead_in) do
    self.timeline:add(point)
  end
  if before then
    self.tally:add_waiting(before)
  end
  return self
end

---Must be given every second until the episode is closed, calm ones too.
---@param second cistern.recording.Second
---@param point cistern.review.Point
---@param blames cistern.review.Blame[]
function Episode:add(second, point, blames)
  self.timeline:add(point)
  self.cases:watch(second)
  self.lull[#self.lull + 1] = second
  if not blames[1] then
    return
  end
  for _, passed in ipairs(self.lull) do
    self.tally:add(passed)
    for id, calls in pairs(passed.arrivals_by_process) do
      self.calls[id] = (self.calls[id] or 0) + calls
    end
  end
  self.lull, self.to, self.seconds = {}, second.time + 1, self.seconds + 1
  self.process_seconds = self.process_seconds + second.processes
  self.processes = math.floor(self.process_seconds / self.seconds + 0.5) -- a reload doubles them for a moment
  for _, blame in ipairs(blames) do
    self.cases:add(blame, second.time)
    self.hurt[self.tally:name_of(blame.kind)], self.was_held = true, self.was_held or blame.is_held
    self.victims = self.victims + blame.victims
    self.severity = self.severity + blame.victims * (blame.finding.cause == "deny" and DENIED or 1)
    self.by_process[blame.process] = (self.by_process[blame.process] or 0) + blame.victims
  end
end

-- The fewest processes that have nearly all the victims, if those are half of them at most.
---@private
function Episode:scope()
  local all, only, victims, calls, all_calls = {}, {}, 0, 0, 0
  for process in pairs(self.by_process) do
    all[#all + 1] = process
  end
  table.sort(all, function(a, b)
    return self.by_process[a] > self.by_process[b] or self.by_process[a] == self.by_process[b] and a.id < b.id
  end)
  while victims < 0.98 * self.victims do
    local process = all[#only + 1]
    only[#only + 1], victims = process:label(), victims + self.by_process[process]
    calls = calls + self.calls[process.id]
  end
  for _, count in pairs(self.calls) do
    all_calls = all_calls + count
  end
  return #only <= self.processes / 2
      and { only = only, of = self.processes, calls = calls / math.max(all_calls, 1) }
    or nil
end

---@private
function Episode:is_worth_telling(total, cause)
  if cause == "errors" and total.refused == 0 then
    return total.failed >= FEWEST_FAILURES or self.was_held
  end
  local has_waited = total.longest_wait >= symptoms.NOTICEABLE_WAIT
  local is_harmless = (cause == "leak" or cause == "idle") and self.was_held -- nobody waits for a lease that lies unused
  return total.refused + total.failed > 0
    or has_waited
    or not is_harmless and (self.was_held or self.seconds >= FEWEST_SECONDS)
end

---@return cistern.review.Episode? episode nil if it came to too little
function Episode:close()
  local closed, scope = tables.pick(self, { "from", "to", "severity", "processes", "timeline" }), self:scope()
  closed.total, closed.kinds = self.tally:result(self.hurt)
  closed.causes, closed.only = self.cases:close(self.victims, scope), scope and scope.only
  return self:is_worth_telling(closed.total, closed.causes[1].cause) and closed or nil
end

return episode
