-- Watches one kind of work for contention, and holds it to a cap for as long as that pays.
--
-- Work that contends cannot be told from work that is only slow without cutting it, and a cut of slow work refuses
-- callers. So this file decides when a trial is justified, and search.lua what the trials show. Measurements end,
-- and searches start, on whole seconds of the wall clock, so that processes which share a database cut together.
local host = require "cistern.policy.host"
local meter = require "cistern.policy.meter"
local new_evidence = require "cistern.policy.evidence"
local new_search = require "cistern.policy.search"
local tables = require "cistern.base.tables"

local abs, floor, log, min, sqrt = math.abs, math.floor, math.log, math.min, math.sqrt

local CALLS = 20 -- the fewest in a measurement
local CHANGED = log(1.5) -- in hold time
local UNUSED, UNUSED_SECONDS = 0.75, 2 -- a cap is lifted once the kind holds less than this share of it
local FIRST_PAUSE, LONGEST_PAUSE = 2, 1024 -- after a search that found nothing
local CAPPED = "capped at %d, where it finishes %.0f calls a second against %.0f with no cap"
local CUT_EVERY = 4 -- checks of a cap, of which the others try a larger one

---@class cistern.Contention
---@field cap? integer in force now, which may be a trial
---@field reason? string for the latest change of `cap`
---@field private name string
---@field private recheck number
---@field private meter cistern.Meter
---@field private settling number seconds until calls that began under another cap have ended
---@field private evidence cistern.Evidence
---@field private is_suspect? boolean
---@field private search? cistern.Search the one that is running, or that found `cap`
---@field private uncapped? cistern.Meter before the latest search from no cap
---@field private unused number seconds
---@field private pause number
---@field private resume number the time before which no search starts
---@field private checked number when the last search ended
local Contention = {}
Contention.__index = Contention

-- The number of the wall clock's period of this length, now or `later`. Runs come a little early as often as late.
local function period(s, length, later)
  return floor((s.time + (later or 0) + min(s.interval / 2, 0.125)) / length)
end

local function ends_period(s, length)
  return period(s, length) ~= period(s, length, -s.interval)
end

function Contention:set_cap(cap, hold, format, ...)
  if cap ~= self.cap then
    self.cap, self.settling, self.reason = cap, hold, ("%s: " .. format):format(self.name, ...)
  end
  self.meter, self.unused = meter(), 0
end

function Contention:lift(why)
  self:set_cap(nil, 0, "no cap, as %s", why)
  self.search = nil
end

-- Puts the search's next trial in force, or its result.
function Contention:follow_search(s, last_hold)
  local search, uncapped = assert(self.search), assert(self.uncapped)
  if search.trial then
    local best = search.size < search.most and ("%d"):format(search.size) or "none"
    return self:set_cap(search.trial, last_hold, "trying a cap of %d against %s", search.trial, best)
  end
  self.checked, self.evidence.has_contended = s.time, search.size < search.most
  if self.evidence.has_contended then
    self.pause = FIRST_PAUSE
    local rates = { search.measured:throughput(), uncapped:throughput() }
    return self:set_cap(search.size, last_hold, CAPPED, search.size, rates[1], rates[2])
  end
  self:lift "more connections get more done"
  self.resume, self.pause = (period(s, self.pause) + 2) * self.pause, min(self.pause * 8, LONGEST_PAUSE)
end

local function has_changed(before, now)
  return abs(log(now:hold() / before:hold())) > CHANGED + sqrt(1 / now.calls + 1 / before.calls)
end

function Contention:watch(measured, s, allowance)
  local trial = self.evidence:weigh(measured, s)
  local is_paused = s.time + 1 < self.resume and not has_changed(self.uncapped, measured)
  self.is_suspect = trial ~= nil and not is_paused
  if trial and not is_paused and trial.price <= allowance.calls and ends_period(s, 2) then
    local size = floor(measured:concurrency() + 0.5)
    local search = new_search(tables.merge(trial, { size = size, most = size, measured = measured }))
    if search.trial then
      self.search, self.uncapped, allowance.calls = search, measured, allowance.calls - trial.price
      self:follow_search(s, measured:hold())
    end
  end
end

-- Work can stop contending with no change in its hold time under the cap, so only a trial can tell.
function Contention:review(measured, s)
  local last = assert(self.search)
  local every = self.recheck / (measured.refused > 0 and 2 or 1)
  local is_due = every > 0 and period(s, every) * every > self.checked + 1
  if is_due or has_changed(last.measured, measured) then
    local cuts = is_due and period(s, every) % CUT_EVERY == 1 and last.size > 1
    self.search = new_search {
      size = last.size,
      most = last.most,
      thrifty = last.thrifty and measured.refused == 0,
      measured = measured,
      stride = cuts and 0.7 or 2,
    }
    self:follow_search(s, measured:hold())
  end
end

function Contention:measure(kind, s, allowance)
  local measured, search = self.meter, self.search
  measured:add(kind, s)
  if not search then
    self.evidence:add(kind, s)
  end
  if not measured:has(CALLS) then
    return
  end
  local is_clear = search and search.trial and search:is_clear(measured)
  if not (is_clear or ends_period(s, 1) and measured.seconds > 0.4) then
    return
  end
  self.meter = meter()
  if search and search.trial then
    search:judge(measured)
    self:follow_search(s, measured:hold())
  elseif search then
    self:review(measured, s)
  else
    self:watch(measured, s, allowance)
  end
end

---@param kind cistern.KindSample
---@param s cistern.Sample
---@param allowance { calls: number } what trials may cost; each takes its price out
function Contention:step(kind, s, allowance)
  self.unused = self.cap
      and kind.concurrency < self.cap * UNUSED
      and kind.waiting == 0
      and self.unused + s.interval
    or 0
  if self.unused >= UNUSED_SECONDS then
    self:lift "nobody waits"
  elseif self.settling > s.interval / 8 then
    self.settling = self.settling - s.interval
  else
    self.settling = 0
    self:measure(kind, s, allowance)
  end
  local search = self.search
  if search and search.trial or (search or self.is_suspect) and period(s, 1) ~= period(s, 1, s.interval) then
    host.count_peers()
  end
end

---@param name string
---@param recheck number
---@return cistern.Contention
return function(name, recheck)
  return setmetatable({
    name = name,
    recheck = recheck,
    meter = meter(),
    evidence = new_evidence(),
    settling = 0,
    unused = 0,
    pause = FIRST_PAUSE,
    resume = -math.huge,
    checked = 0,
  }, Contention)
end
