-- One stretch of time in which callers suffered: its figures, and the causes that its seconds were given to.

local evidence = require "cistern.review.evidence"
local symptoms = require "cistern.review.symptoms"
local tables = require "cistern.base.tables"
local tally = require "cistern.review.tally"
local timeline = require "cistern.review.timeline"

local episode = {}

local STEPS = 120
local MOST_CASES, MOST_NAMES, MOST_CAUSES = 64, 200, 4
local MINOR = 0.15 -- of the victims
local FEWEST_FAILURES = 5
local ALWAYS_TOLD = { down = true, pause = true, frozen = true, deny = true, leak = true }

---@class cistern.review.Cause: cistern.review.Words
---@field cause string
---@field subject? string
---@field share number of the victims
---@field from integer
---@field to integer

---@class cistern.review.Episode
---@field from integer
---@field to integer the second after its last
---@field victims number
---@field ongoing? boolean at the recording's end
---@field total cistern.review.Sums
---@field kinds cistern.review.Sums[] those that suffered
---@field causes cistern.review.Cause[] the main one first
---@field processes integer that were running
---@field only? string[] the processes that suffered, if most did not
---@field timeline? cistern.review.Timeline
---@field events cistern.review.Entry[]
---@field events_left_out integer

---@class cistern.review.OpenEpisode
---@field from integer
---@field to integer
---@field timeline cistern.review.Timeline
---@field [string] any
local Episode = {}
Episode.__index = Episode

---@param time integer
---@param lead_in cistern.review.Point[]
---@return cistern.review.OpenEpisode
function episode.open(time, lead_in)
  -- stylua: ignore
  local self = setmetatable({
    from = time, to = time, victims = 0, processes = 0, seconds = 0, leaked = 0, timeline = timeline.new(STEPS),
    tally = tally.new(), lull = {}, cases = {}, case_count = 0, hurt = {}, by_process = {}, calls = {}, returns = {},
  }, Episode)
  for _, point in ipairs(lead_in) do
    self.timeline:add(point)
  end
  return self
end

-- Numbers are added up for a mean, names are listed with their weights, and a text is the worst second's.
local function add_facts(case, facts, weight)
  for name, value in pairs(facts) do
    if type(value) == "number" then
      case.facts[name], case.weights[name] =
        (case.facts[name] or 0) + value * weight, (case.weights[name] or 0) + weight
    elseif type(value) == "table" then
      local set = case.facts[name] or {}
      for member in pairs(value) do
        if not set[member] and #set < MOST_NAMES then
          set[#set + 1], set[member] = member, 0
        end
        set[member] = set[member] and set[member] + weight
      end
      case.facts[name] = set
    elseif weight >= (case.weights[name] or 0) then
      case.facts[name], case.weights[name] = value, weight
    end
  end
end

---@private
function Episode:add_blame(blame, time)
  local finding = blame.finding
  local key = finding.cause .. " " .. (finding.cause ~= "slow" and finding.subject or "")
  if not self.cases[key] and self.case_count < MOST_CASES then
    self.case_count = self.case_count + 1
    self.cases[key] = {
      cause = finding.cause,
      subject = finding.subject,
      from = time,
      victims = 0,
      seconds = 0,
      facts = {},
      weights = {},
    }
  end
  local case = self.cases[key]
  if case then
    case.victims = case.victims + blame.victims
    if not (blame.is_aftermath and case.to) and (case.subject == finding.subject) then
      case.seconds, case.to = case.seconds + (case.to == time + 1 and 0 or 1), time + 1
      add_facts(case, finding.facts, blame.victims)
    end
  end
  self.victims = self.victims + blame.victims
  self.by_process[blame.process] = (self.by_process[blame.process] or 0) + blame.victims
end

-- Only when a long hold ends does the recording show whether a statement ran in it.
---@private
function Episode:watch_returns(second)
  self.leaked = math.max(self.leaked, second.leaked)
  for name, kind in pairs(second.kinds) do
    if kind.hold_seconds >= 1.1 * kind.busy_seconds + 0.5 then
      local sums = self.returns[name] or { held = 0, served = 0 }
      sums.held, sums.served = sums.held + kind.hold_seconds, sums.served + kind.service_seconds
      self.returns[name] = sums
    end
  end
end

---Must be given every second until the episode is closed, calm ones too.
---@param second cistern.recording.Second
---@param point cistern.review.Point
---@param found table<string, cistern.review.Symptom>
---@param blames cistern.review.Blame[]
function Episode:add(second, point, found, blames)
  self.timeline:add(point)
  self:watch_returns(second)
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
  self.processes = math.max(self.processes, second.processes)
  for name, symptom in pairs(found) do
    self.hurt[name], self.held = true, self.held or symptom.held
    self.queued = (self.queued or 0) + (symptom.queued and self.queued_at ~= second.time and 1 or 0)
    self.queued_at = symptom.queued and second.time or self.queued_at
  end
  for _, blame in ipairs(blames) do
    self:add_blame(blame, second.time)
  end
end

---@private
function Episode:settle(case)
  local facts, held, served = case.facts, 0, 0
  for name, value in pairs(facts) do
    facts[name] = type(value) == "number" and value / case.weights[name] or value
  end
  for _, name in ipairs(facts.kinds or {}) do
    local sums = self.returns[name]
    held, served = held + (sums and sums.held or 0), served + (sums and sums.served or 0)
  end
  facts.seconds, facts.returned = case.seconds, held > 0
  if case.cause == "stall" or case.cause == "kind" and not facts.hold then
    if self.leaked >= math.max(facts.held / 3, 1) then
      case.cause, case.subject, facts.leaked = "leak", nil, self.leaked
    elseif served < held / 2 then
      case.cause, facts.outside = "idle", 1 - served / held
    end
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
function Episode:causes(scope)
  local cases, by_key = {}, {}
  for _, case in ipairs(tables.values(self.cases)) do
    self:settle(case)
    local key = case.cause .. " " .. (case.subject or "")
    local twin = by_key[key]
    if twin then
      twin.victims, twin.facts = twin.victims + case.victims, tables.merge(case.facts, twin.facts)
      twin.from, twin.to = math.min(twin.from, case.from), math.max(twin.to, case.to)
    else
      cases[#cases + 1], by_key[key], case.order = case, case, #cases
    end
  end
  table.sort(cases, function(a, b)
    return a.victims > b.victims or a.victims == b.victims and a.order < b.order
  end)
  local causes = {}
  for rank, case in ipairs(cases) do
    local share = case.victims / self.victims
    local is_major = share >= MINOR and (case.seconds > 1 or share >= 2 * MINOR)
      or case.seconds >= 5 and case.cause ~= "unknown"
    if rank == 1 or (is_major and rank <= MOST_CAUSES or ALWAYS_TOLD[case.cause]) then
      local cause = tables.pick(case, { "cause", "subject", "from", "to" })
      cause.share = share
      causes[#causes + 1] = tables.merge(cause, evidence.words(case, scope))
    end
  end
  return causes
end

---@return cistern.review.Episode? episode nil if it came to too little
function Episode:close()
  local scope, total, kinds = self:scope(), self.tally:result()
  local causes, hurt = self:causes(scope), {}
  local cause = causes[1].cause
  local has_waited = total.longest_wait >= symptoms.NOTICEABLE_WAIT or (self.queued or 0) >= 3
  local was_held = self.held and cause ~= "leak" and cause ~= "idle" or cause == "frozen" and self.seconds > 2
  local has_failed = total.failed >= FEWEST_FAILURES or total.failed > 0 and cause ~= "errors"
  if not (total.refused > 0 or has_waited or was_held or has_failed) then
    return nil
  end
  for _, sums in ipairs(kinds) do
    hurt[#hurt + 1] = (self.hurt[sums.name] or cause == "frozen") and sums or nil
  end
  local closed = tables.pick(self, { "from", "to", "victims", "processes", "timeline" })
  closed.total, closed.kinds, closed.causes, closed.only = total, hurt, causes, scope and scope.only
  return closed
end

return episode
