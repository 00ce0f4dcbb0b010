-- Holds one kind of work to a cap for as long as that gets more of it done.
--
-- evidence.lua says when a trial is justified, and search.lua what trials show. Measurements end, and searches start,
-- on whole seconds of the wall clock, so that processes which share a database cut together.
local host = require "cistern.policy.host"
local new_evidence = require "cistern.policy.evidence"
local new_meter = require "cistern.policy.meter"
local new_search = require "cistern.policy.search"

local abs, floor, log, max, min = math.abs, math.floor, math.log, math.max, math.min

local CALLS, SECONDS = 20, 0.4 -- the least in a measurement
local PACE = 0.25 -- between samples of a busy kind, which would otherwise come more slowly as its hold time grew
local CHANGED = log(1.5) -- in hold time, for the work to count as different
local UNUSED, UNUSED_SECONDS = 0.75, 2 -- a cap is lifted once the kind has held less than this share of it
local FIRST_PAUSE, LONGEST_PAUSE = 0.5, 1024 -- after a search that found nothing
local PROVEN = 1.2 -- throughput over that with no cap, at which a search has won its price back
local AWAIT_PEERS = 8 -- seconds
local CUT_EVERY = 4 -- checks of a cap, of which the others try a larger one

---@class cistern.Contention
---@field cap? integer in force now, which may be a trial
---@field reason? string for the latest change of `cap`
---@field private name string
---@field private recheck number
---@field private allowance { calls: number } what trials may cost, shared with the other kinds
---@field private evidence cistern.Evidence
---@field private meter cistern.Meter
---@field private settled_at? number when the calls that began under another cap should have ended
---@field private suspicion? cistern.Suspicion that awaits its trial
---@field private tried? cistern.Suspicion the last that had one
---@field private search? cistern.Search the one that is running, or that found `cap`
---@field private searched number when it last took a step
---@field private peers integer at the last count
---@field private pause number
---@field private resume number the time before which the same work is not tried again
---@field private unused number seconds
---@field private stalled number seconds
local Contention = {}
Contention.__index = Contention

-- The number of the wall clock's period of this length, now or `later`. Runs come a little early as often as late.
local function period(s, length, later)
  return floor((s.time + (later or 0) + min(s.interval, PACE) / 2) / length)
end

local function ends_period(s, length)
  return period(s, length) ~= period(s, length, -s.interval)
end

local function has_changed(before, now)
  return abs(log(now:hold() / before:hold())) > CHANGED + now:noise(before)
end

function Contention:set_cap(cap, settled_at, format, ...)
  if cap ~= self.cap then
    self.cap, self.settled_at, self.reason = cap, settled_at, ("%s: " .. format):format(self.name, ...)
  end
  self.meter, self.unused, self.stalled = new_meter(), 0, 0
end

function Contention:lift(why)
  self:set_cap(nil, nil, "no cap, as %s", why)
  self.search = nil
end

-- A search that found nothing may have cost more than its price.
function Contention:give_up(search, last, s)
  local tried = assert(self.tried)
  local shortfall = (tried.measured:throughput() - last:throughput()) * (last.seconds + 2 * last:hold())
  self.allowance.calls = self.allowance.calls - (tried.callers and 0 or max(shortfall - tried.price, 0))
  self.pause = min(self.pause * (search.was_alone and not search.callers and 2 or 16), LONGEST_PAUSE)
  self.resume, self.evidence.has_contended = (period(s, self.pause) + 1) * self.pause, false
  self:lift "fewer connections get no more done"
end

-- Puts the search's next trial in force, or its result.
function Contention:follow(search, s, last)
  -- Rows have queues of uneven length, so it takes more than a mean hold time for the calls under way to end.
  local tried, settled_at = assert(self.tried), s.time + 2 * last:hold()
  self.search, self.searched = search, s.time
  if search.trial and search.trial < search.most then
    local format = "trying a cap of %d, as each call takes %.1f ms with %d at once"
    self:set_cap(search.trial, settled_at, format, search.trial, search.measured:hold() * 1000, search.size)
  elseif search.trial then
    self:set_cap(nil, settled_at, "trying no cap, in place of %d", search.size)
  elseif search.size < search.most then
    local format = "capped at %d, where it finishes %.0f calls a second against %.0f with no cap"
    local capped, uncapped = search.measured:throughput(), tried.measured:throughput()
    self:set_cap(search.size, settled_at, format, search.size, capped, uncapped)
  else
    self:give_up(search, last, s)
  end
end

-- Processes come to a suspicion at different times, and the more so the longer that took.
local function is_time_to_try(suspicion, s)
  local length = suspicion.callers and 1 or 2
  while length < 16 and length < max(suspicion.measured.seconds, suspicion.lasted / 4) do
    length = length * 2
  end
  return ends_period(s, length)
end

function Contention:try(suspicion, s)
  local spare = self.allowance.calls
  if suspicion.price <= max(spare, 0) or suspicion.is_strong and spare >= 0 then
    local size = floor(suspicion.measured:concurrency() + 0.5)
    local search = new_search(suspicion, size, size)
    if search.trial then
      self.suspicion, self.tried, self.allowance.calls = nil, suspicion, spare - suspicion.price
      self.evidence.tried_at = s.time
      self:follow(search, s, suspicion.measured)
    end
  end
end

-- Work can stop contending with no change in its hold time under the cap, so only a trial can tell.
function Contention:review(last, measured, s)
  local tried = assert(self.tried)
  local ratio = measured:throughput() / tried.measured:throughput()
  if ratio > PROVEN + measured:noise(tried.measured) then
    self.allowance.calls, tried.price = self.allowance.calls + tried.price, 0
    self.pause, self.evidence.has_contended = FIRST_PAUSE, true
  elseif ratio < 1 and measured.refused > 0 and self.evidence.has_contended then
    return self:lift "it gets no more done than it did without"
  elseif ratio < 1 and measured.refused > 0 then
    return self:give_up(last, measured, s)
  end
  local every = self.recheck / (measured.refused > 0 and 2 or 1)
  local is_due = every > 0 and period(s, every) * every > self.searched + 1
  local is_unfinished = last.has_won and last.stride < 1 and last:is_shared() and ends_period(s, 4)
  -- Beside other processes, hold time moves with every trial of theirs.
  local is_new_work = self.peers == 0 and has_changed(last.measured, measured)
  if is_due or is_unfinished or is_new_work then
    measured.peers = measured.peers or self.peers
    local cuts = is_due and not is_new_work and last.size > 1 and period(s, every) % CUT_EVERY == 1
    local start = {
      is_check = not is_new_work,
      is_new_work = is_new_work,
      least_hold = not is_new_work and tried.least_hold or nil,
      measured = measured,
      stride = is_unfinished and 0.5 or cuts and 0.7 or 2,
      callers = measured.refused == 0 and last.callers or nil,
      uncapped_peers = tried.measured.peers,
    }
    self:follow(new_search(start, last.size, last.most), s, measured)
  end
end

function Contention:is_complete(measured, s)
  local search = self.search
  local is_over = ends_period(s, 1) and measured.seconds > SECONDS
  if not (search and search.trial) then
    return is_over
  end
  local lacks_peers = search:is_shared() and not measured.peers and measured.seconds < 3
  -- A run can come early, and a moment's calls say little however many they are.
  return not lacks_peers and (is_over or measured.seconds > PACE / 2 and search:is_clear(measured))
end

function Contention:measure(kind, s)
  local measured, search = self.meter, self.search
  measured:add(kind, s)
  if not search then
    self.evidence:add(kind, s)
  end
  if not (measured:has(CALLS) and self:is_complete(measured, s)) then
    return
  end
  self.meter = new_meter()
  if not search then
    local is_paused = s.time + 1 < self.resume and not has_changed(self.tried.measured, measured)
    local suspicion = self.evidence:weigh(measured, s)
    self.suspicion = not is_paused and suspicion or nil
  elseif measured:has_older_calls() then
    return
  elseif search.trial then
    search:judge(measured)
    self:follow(search, s, measured)
  else
    self:review(search, measured, s)
  end
end

-- One process's cut shows nothing until the others have followed, which in a closed loop it can afford to wait for.
function Contention:awaits_peers(search, kind, s)
  local before = search.measured
  if not (search.callers and search.size == search.most and s.time < self.searched + AWAIT_PEERS) then
    return false
  end
  -- A pool whose connections are all busy has none to count on, until the cut frees one.
  before.peers = before.peers or s.peers
  local is_no_quicker = kind.throughput * s.interval >= 2 * CALLS and kind.hold_mean > before:hold() * 0.85
  local enough = is_no_quicker and 0.8 or math.sqrt(search.trial / search.size)
  return self.peers > (before.peers or 0) * enough
end

function Contention:is_settling(kind, s)
  return s.time - s.interval * 0.75 < self.settled_at
    or kind.busy > (self.cap or math.huge)
    or self.search and self:awaits_peers(self.search, kind, s)
end

function Contention:lift_if_pointless(search, kind, s)
  local hold = search.measured:hold()
  local is_unused = kind.waiting == 0 and kind.concurrency < (self.cap or search.size) * UNUSED
  self.unused = is_unused and self.unused + s.interval or 0
  self.stalled = kind.throughput == 0 and self.stalled + s.interval or 0
  if self.unused >= UNUSED_SECONDS then
    self:lift "nobody waits"
  elseif self.stalled >= max(UNUSED_SECONDS, 4 * hold) then
    self:lift "nothing finishes"
  elseif search.size == search.most and kind.busy + kind.waiting > (search.callers or math.huge) then
    self:lift "its queue grows"
    self.resume = s.time + LONGEST_PAUSE
  elseif search.trial and s.time > self.searched + 2 * AWAIT_PEERS + 8 * (hold + search.measured.seconds) then
    self:lift "the trial had no effect" -- as in a dry run, or under a window's rule that leaves no way to cap it
    self.resume = s.time + LONGEST_PAUSE
  end
end

-- The other processes are counted for the end of each measurement, and early in a trial, which may end at any sample.
function Contention:ask_for_next_sample(kind, s)
  local is_last = period(s, 1) ~= period(s, 1, s.interval)
  local is_trial = self.search and self.search.trial and s.time < self.searched + 2
  local may_be_tried = self.suspicion or self.evidence.wants_peers and s.time + 2 > self.resume
  if is_trial or is_last and (self.search or may_be_tried) then
    host.count_peers()
  end
  if kind.busy >= 4 and kind.throughput * PACE >= 4 then
    host.wake_in((period(s, PACE) + 1) * PACE - s.time)
  end
end

---@param kind cistern.KindSample
---@param s cistern.Sample
function Contention:step(kind, s)
  self.peers = s.peers or self.peers
  if self.search then
    self:lift_if_pointless(self.search, kind, s)
  end
  if not (self.settled_at and self:is_settling(kind, s)) then
    self.settled_at = nil
    self:measure(kind, s)
  end
  local suspicion = self.suspicion
  if suspicion and (suspicion.callers or kind.waiting > 0) and is_time_to_try(suspicion, s) then
    self:try(suspicion, s)
  end
  self:ask_for_next_sample(kind, s)
end

---@param name string
---@param recheck number
---@param allowance { calls: number }
---@return cistern.Contention
return function(name, recheck, allowance)
  return setmetatable({
    name = name,
    recheck = recheck,
    allowance = allowance,
    evidence = new_evidence(),
    meter = new_meter(),
    peers = 0,
    searched = 0,
    pause = FIRST_PAUSE,
    resume = -math.huge,
    unused = 0,
    stalled = 0,
  }, Contention)
end
