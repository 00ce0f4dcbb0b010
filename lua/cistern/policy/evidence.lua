-- Whether there is reason to try a cap on one kind of work.
--
-- Only a cut can tell work that contends from work that is merely slow. Callers in a closed loop, who each wait for
-- their last answer, are only slowed by one. Others are refused, so for them a trial has a price, in calls, which
-- falls as the signs of contention grow.
local host = require "cistern.policy.host"

local abs, log, max, min, sqrt = math.abs, math.log, math.max, math.min, math.sqrt

local USUAL_CALLS, USUAL_SECONDS = 200, 60 -- what is usual is a mean over the longer of these
local FEW_CALLS, FEW_CONNECTIONS = 20, 4
local RECENT, PACE = 10, 0.25 -- samples, and the seconds between them that are asked for under load
local SLOWER, BUSIER = log(1.5), 1.25 -- than is usual, in hold time and in arrivals
local UNSTEADY = log(1.3)
local LONG_QUEUE = 8 -- seconds

---@class cistern.Trial
---@field stride number the share of its connections to leave the kind
---@field price number the calls that might be refused for it
---@field least_hold? number
---@field thrifty? boolean

---@class cistern.Evidence
---@field has_contended boolean whether the last search found a cap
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
  local at_least = (calls - 1.5 * sqrt(calls)) / seconds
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
  table.insert(self.recent, 1, kind)
  self.recent[RECENT + 1] = nil
  if kind.busy >= FEW_CONNECTIONS and kind.throughput * PACE >= 4 then
    host.wake_in(PACE - (s.time + PACE / 4) % PACE + PACE / 4)
  end
end

function Evidence:usual_hold()
  return self.hold_seconds / self.calls
end

function Evidence:is_slower(now)
  return log(now:hold() / self:usual_hold()) > SLOWER + 1 / sqrt(now.calls) + 1 / sqrt(self.calls)
end

-- The standard deviation of a field's logarithm.
local function spread(samples, field)
  local sum, squares = 0, 0
  for _, kind in ipairs(samples) do
    local value = log(max(kind[field], 1e-9))
    sum, squares = sum + value, squares + value ^ 2
  end
  return sqrt(max(squares / #samples - (sum / #samples) ^ 2, 0))
end

-- Where calls come whether or not others have been answered, the number of callers wanders by the root of the number
-- of calls, and concurrency follows hold time. In a closed loop it is throughput that gives way.
function Evidence:weigh_closed_loop(now, s)
  local fewest, most, shortest_queue, refused = math.huge, 0, math.huge, 0
  for _, kind in ipairs(self.recent) do
    fewest, most = min(fewest, kind.busy + kind.waiting), max(most, kind.busy + kind.waiting)
    shortest_queue, refused = min(shortest_queue, kind.waiting), refused + kind.timeouts + kind.rejected
  end
  local calls, range = now:throughput() * s.interval * RECENT, most - fewest
  local has_time = most / now:throughput() * 8 < (s.configured.acquire_timeout or math.huge)
  if #self.recent < RECENT or refused > 0 or not has_time or calls < most * 2 or range > sqrt(calls) / 2 then
    return nil
  end
  local swing = spread(self.recent, "hold_mean")
  local has_queue = shortest_queue >= max(range, FEW_CONNECTIONS)
  local is_blocked = range <= most / 10 and (self:is_slower(now) or s.locks and s.locks.waiting > 0)
  local gives_way = swing > 0.1 + 3 * sqrt(RECENT / calls)
    and spread(self.recent, "concurrency") < swing * 0.7
  if has_queue or now:concurrency() >= FEW_CONNECTIONS and (is_blocked or gives_way) then
    return { stride = 0.25, price = 0, thrifty = true }
  end
end

function Evidence:weigh_overload(now, s)
  local noise, seconds = 1 / sqrt(now.calls), now:hold() + max(PACE, FEW_CALLS / now:throughput())
  local has_fallen = now.calls / now.seconds * (1 + 1.5 * noise) < self.best.throughput
    and now:concurrency() > self.best.concurrency * 1.3
  local one_does_more = now.peers
    and now:hold() / (now:concurrency() + now.peers) > self:usual_hold() * (1.1 + 2 * noise)
  -- A database that has gone slow by itself shows the same hold times, but no more arrivals.
  local contends = (has_fallen or self:is_slower(now)) and (self.busier or self.has_contended)
  if contends and (has_fallen or one_does_more or self.has_contended) then
    return { stride = 0.5, price = 0, least_hold = self:usual_hold() }
  end
  -- A cut loses the throughput of the connections that were not only waiting for each other. It also moves callers
  -- from the database to the queue, which refuses as many if the rush ends meanwhile.
  local lost = now:throughput() * seconds * (contends and self:usual_hold() / now:hold() or 1)
  local moved = now:concurrency() * min(1, seconds / (s.time - self.queued_since))
  local stride = min(max(1 - 4 * noise, 0.5), 0.75)
  return {
    stride = stride,
    price = (1 - stride) * (lost + moved),
    least_hold = contends and self:usual_hold() or nil,
  }
end

-- Calls that were held up by a lock, or by a stall, would make any trial after them look like a gain.
local function is_steady(before, now)
  local tolerance = UNSTEADY + sqrt(1 / before.calls + 1 / now.calls)
  return abs(log(now:hold() / before:hold())) < tolerance
    and abs(log(now:throughput() * now.seconds / now.calls)) < tolerance
end

---Takes in a measurement from a time with no cap, and says what trial it calls for, if any.
---@param now cistern.Meter
---@param s cistern.Sample
---@return cistern.Trial?
function Evidence:weigh(now, s)
  local before = self.previous
  self:note_throughput(now.calls, now.seconds, now:concurrency(), s.time)
  self.previous, self.queued_since = now, now.queued and (self.queued_since or s.time - now.seconds) or nil
  self.busier = now.queued and (self.busier or now:arrival_rate() > self.calls / self.seconds * BUSIER)
  if not (before and is_steady(before, now)) then
    return nil
  end
  local is_overloaded = before.queued
    and now.queued
    and (now.refused > 0 or s.time - self.queued_since > LONG_QUEUE)
  return self:weigh_closed_loop(now, s) or is_overloaded and self:weigh_overload(now, s) or nil
end

---@return cistern.Evidence
return function()
  return setmetatable({
    has_contended = false,
    calls = 0,
    seconds = 0,
    hold_seconds = 0,
    best = { throughput = 0, concurrency = 0, time = -math.huge },
    recent = {},
    busier = false,
  }, Evidence)
end
