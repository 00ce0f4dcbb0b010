-- Whether there is reason to try a cap on one kind of work.
--
-- Only a cut can tell work that contends from work that is merely slow. Callers in a closed loop, who each wait for
-- their last answer, are only slowed by one. Others are refused, so for them a trial has a price, in calls, which
-- falls as the signs of contention grow.
local clamp = require("cistern.policy.sizing").clamp
local closed_loop = require "cistern.policy.closed_loop"

local abs, log, max, min, sqrt = math.abs, math.log, math.max, math.min, math.sqrt

local USUAL_CALLS, USUAL_SECONDS = 200, 60 -- what is usual is a mean over the longer of these
local FEW_CALLS, FEW_CONNECTIONS = 20, 4
local CROWD = 64 -- busy connections in all processes, which few servers are the better for
local BLOCKED = 1 / 3 -- the share of a kind's connections that must be known to wait for rows
local ALONE = 0.05 -- other kinds' connections over its own, below which they hardly matter
local SLOWER, BUSIER = log(1.5), 1.25 -- than is usual, in hold time and in arrivals
local UNSTEADY = log(1.3) -- in hold time, from one measurement to the next
local LONG_QUEUE = 8 -- seconds, after which a queue is an overload though nobody is refused
local SURE_GROWTH, UNSURE_GROWTH = 2.5, 1.12 -- in callers during a trial, which shows that their loop is not closed
-- Beside other processes, throughput also moves with their share, and a trial is wasted unless they join it.
local SHARED_MARGIN, SHARED_PRICE = 1.3, 3
local SHARED_RATE = 64 -- calls a second

-- The share of its connections that a first trial leaves a kind.
local GENTLE, FIRM, DEEP, DEEPEST = 0.78, 1 / 2, 1 / 4, 1 / 32

---@class cistern.Suspicion
---@field measured cistern.Meter
---@field stride number the share of its connections to leave the kind
---@field price number the calls that might be refused for that
---@field is_strong? boolean throughput has been seen to fall, so a cut should win its price back
---@field lasted number seconds for which callers have queued
---@field least_hold? number the kind's hold time without contention
---@field callers? number the most that there can be, if they are taken for a closed loop

---@class cistern.Evidence
---@field has_contended boolean whether the last search found a cap that paid
---@field tried_at number when a suspicion last had a trial
---@field wants_peers? boolean whether a count of the other processes could decide it
---@field private calls number this and the next two add up the time without a queue, and fade
---@field private seconds number
---@field private hold_seconds number
---@field private best { throughput: number, concurrency: number, time: number } lately, before callers queued
---@field private recent cistern.KindSample[]
---@field private previous? cistern.Meter
---@field private queued_since? number
---@field private busier boolean whether that queue came with more arrivals
local Evidence = {}
Evidence.__index = Evidence

function Evidence:note_throughput(calls, seconds, concurrency, time)
  local at_least = (calls - 2 * sqrt(calls)) / seconds
  if not self.queued_since and (at_least > self.best.throughput or time > self.best.time + USUAL_SECONDS) then
    self.best = { throughput = at_least, concurrency = concurrency, time = time }
  end
end

---Takes in a sample from a time with no cap. The first calls count as usual even with a queue, since a pool that
---starts under load has few connections for them.
---@param kind cistern.KindSample
---@param s cistern.Sample
function Evidence:add(kind, s)
  local calls = kind.throughput * s.interval
  if kind.waiting == 0 or self.calls < FEW_CALLS then
    local kept = 1 / (1 + min(calls / USUAL_CALLS, s.interval / USUAL_SECONDS))
    local held = kind.waiting == 0 and kind.hold_mean * calls or kind.concurrency * s.interval
    self.calls, self.seconds = self.calls * kept + calls, self.seconds * kept + s.interval
    self.hold_seconds = self.hold_seconds * kept + held
  end
  self:note_throughput(calls, s.interval, kind.concurrency, s.time)
  closed_loop.note(self.recent, kind)
end

function Evidence:usual_hold()
  return self.hold_seconds / self.calls
end

function Evidence:is_slower(now)
  return log(now:hold() / self:usual_hold()) > SLOWER + now:noise() + 1 / sqrt(self.calls)
end

-- The gentlest cut whose effect would stand out from the noise.
local function gentle_stride(now)
  return clamp(1 - 4 * now:noise(), FIRM, GENTLE)
end

-- Calls that were held up by a lock, or by a stall, would make any trial after them look like a gain.
local function are_alike(before, now)
  local tolerance = UNSTEADY + now:noise(before)
  return abs(log(now:hold() / before:hold())) < tolerance
    and abs(log(now:throughput() * now.seconds / now.calls)) < tolerance
end

local function sessions_behind_rows(s)
  local blocked = 0
  for _, blocker in ipairs(s.locks and s.locks.blockers or {}) do
    blocked = blocked + (blocker.lock ~= "relation" and blocker.blocked_ours or 0)
  end
  return blocked
end

-- The server does not say whose work a waiting session does, so only those that the other kinds cannot account for
-- are this one's. It counts the sessions of all processes, and its answer may be a measurement old.
local function waits_for_rows(before, now, s)
  local others_share = max(before.others_busy, now.others_busy) / now:concurrency()
  if not now.peers and others_share > ALONE then
    return false
  end
  local own = now:concurrency() + (now.peers or 0)
  return sessions_behind_rows(s) - own * others_share >= max(FEW_CONNECTIONS, own * BLOCKED)
end

-- Gives the first trial's stride, and the factor by which the callers may grow before it is ended.
function Evidence:closed_loop_trial(found, before, now, s)
  local is_steady, stride = are_alike(before, now), gentle_stride(now)
  if found.is_fixed and (waits_for_rows(before, now, s) or is_steady and self:is_slower(now)) then
    return DEEPEST, SURE_GROWTH
  elseif found.gives_way and now:concurrency() + (now.peers or 0) >= CROWD then
    return DEEP, SURE_GROWTH
  elseif not (found.is_queued and is_steady) then
    return nil
  elseif found.is_fixed then
    return stride, SURE_GROWTH
  end
  -- If these callers come regardless, what a cut adds to their queue stays. So a queue has one, which must add little
  -- before the next sample can end it. It cannot wait for peers to join it, or win back what other kinds take.
  local is_first = self.queued_since and self.tried_at < self.queued_since
  local is_slight = (1 - stride) * now:throughput() * s.interval < found.callers / 10
  local is_alone = now.peers == 0 and now.others_busy <= now:concurrency() * ALONE
  if is_first and is_slight and is_alone then
    return stride, UNSURE_GROWTH
  end
end

function Evidence:weigh_closed_loop(before, now, s)
  local found = closed_loop.describe(self.recent, s.interval)
  self.wants_peers = found ~= nil
    and (found.gives_way or found.is_queued or found.is_fixed and sessions_behind_rows(s) >= FEW_CONNECTIONS)
  if not found or now:concurrency() < FEW_CONNECTIONS then
    return nil
  end
  local stride, growth = self:closed_loop_trial(found, before, now, s)
  if not stride then
    return nil
  end
  -- If the work is only slow, a cut lengthens its waits in proportion, and they must stay well within their time.
  stride = max(stride, 2 * found.callers / now:throughput() / (s.configured.acquire_timeout or math.huge))
  if stride <= GENTLE then
    return { measured = now, stride = stride, price = 0, lasted = 0, callers = found.callers * growth }
  end
end

function Evidence:has_fallen(now, peers)
  local margin = (1 + 2 * now:noise()) * (peers == 0 and 1 or SHARED_MARGIN)
  local one_would_do_more = peers
    and now:hold() / (now:concurrency() + peers) > self:usual_hold() * 1.1 * margin
  return one_would_do_more
    or now.calls / now.seconds * margin < self.best.throughput
      and now:concurrency() > self.best.concurrency * 1.3
end

-- A rush that is ending has nothing left to win. Processes with few calls see a fall at different times, and cut alone.
local function can_win(now)
  return now:arrival_rate() > now:throughput() * BUSIER
    and (now.peers == 0 or now:throughput() >= SHARED_RATE)
end

function Evidence:weigh_overload(before, now, s)
  local has_fallen = self:has_fallen(now, now.peers)
  local is_slower = has_fallen or self:is_slower(now)
  if not is_slower and self.seconds > 2 then
    return nil -- it is as quick as it was with no queue
  elseif now.others_queued then
    return nil -- they would take whatever it left, and keep it
  end
  -- A database that has gone slow by itself shows the same hold times, but no more arrivals.
  local contends = is_slower and (self.busier or self.has_contended)
  -- One low measurement comes by chance sooner or later.
  local is_strong = contends
    and (has_fallen and self:has_fallen(before, now.peers) or self.has_contended)
    and can_win(now)
  local stride = is_strong and FIRM or gentle_stride(now)
  -- A cut may lose its share of the throughput, unless those connections are known to wait only for each other.
  -- The callers whom it moves from the database to the queue are refused if the rush ends meanwhile.
  local useful = is_strong and self:usual_hold() / now:hold() or 1
  local at_stake = now:throughput() * (2 * now:hold() + now.seconds) * useful + now:concurrency()
  return {
    measured = now,
    stride = stride,
    price = (1 - stride) * at_stake * (now.peers == 0 and 1 or SHARED_PRICE),
    is_strong = is_strong,
    lasted = s.time - self.queued_since,
    least_hold = contends and self:usual_hold() or nil,
  }
end

-- Callers who wait for their keys are held to a few connections already, and a cap would fall on the other keys.
local function waits_for_keys(kind, s)
  local waiting = 0
  for _, key in ipairs(s.keys) do
    waiting = waiting + key.waiting
  end
  return waiting * 2 > kind.waiting
end

---Takes in a measurement from a time with no cap, and says what trial it calls for, if any.
---@param now cistern.Meter
---@param s cistern.Sample
---@return cistern.Suspicion?
function Evidence:weigh(now, s)
  local before = self.previous
  self:note_throughput(now.calls, now.seconds, now:concurrency(), s.time)
  self.previous, self.queued_since = now, now.queued and (self.queued_since or s.time - now.seconds) or nil
  self.busier = now.queued and (self.busier or now:arrival_rate() > self.calls / self.seconds * BUSIER)
  self.wants_peers = false
  if not before or waits_for_keys(self.recent[1], s) then
    return nil
  end
  local is_overloaded = before.queued
    and now.queued
    and (now.refused > 0 or s.time - self.queued_since > LONG_QUEUE)
  return self:weigh_closed_loop(before, now, s)
    or is_overloaded and are_alike(before, now) and self:weigh_overload(before, now, s)
    or nil
end

---@return cistern.Evidence
return function()
  return setmetatable({
    has_contended = false,
    tried_at = -math.huge,
    calls = 0,
    seconds = 0,
    hold_seconds = 0,
    best = { throughput = 0, concurrency = 0, time = -math.huge },
    recent = {},
    busier = false,
  }, Evidence)
end
