-- Which kinds suffer in a second, and how. docs/review.md gives these thresholds.

local symptoms = {}

local LONGEST_WAIT, MEAN_WAIT = 0.25, 0.1
local SLOW_HOLD, SLOWDOWN = 0.25, 10
local FEW_ERRORS, ERROR_SHARE = 5, 0.05
local QUICK_HOLD = 0.15 -- for such work, one second is enough to show a stall
local FREQUENT = 5 -- calls a second, at which a single connection that stops is news

symptoms.NOTICEABLE_WAIT = MEAN_WAIT

---@class cistern.review.Symptom
---@field queued boolean callers waited long, or are not being served
---@field failing boolean
---@field held boolean its calls are stuck, or take far longer than usual

---@class cistern.review.Symptoms
---@field private usual cistern.review.Usual
---@field private before table<string, cistern.recording.Kind> the last second's
---@field private unreturned table<string, integer> for how many seconds a kind has kept most of what it holds
local Symptoms = {}
Symptoms.__index = Symptoms

---@param usual cistern.review.Usual
---@return cistern.review.Symptoms
function symptoms.new(usual)
  return setmetatable({ usual = usual, before = {}, unreturned = {} }, Symptoms)
end

---@param kind cistern.recording.Kind
---@return number connections that were held through the second and not given back, or only by a timeout
function symptoms.kept(kind)
  local by_timeout = kind.query_timeouts > 0 and math.min(kind.query_timeouts / kind.released, 1) or 0
  local kept = kind.busy_seconds - kind.hold_seconds * (1 - by_timeout)
  return kind.busy > 0 and kept >= 0.6 * math.min(kind.busy, kind.busy_seconds + 1) and kept or 0
end

---Whether a kind keeps its connections for far longer than it does in calm.
---@param name string
---@param kind cistern.recording.Kind its part of the latest second
---@return boolean
function Symptoms:is_stalled(name, kind)
  local norm = symptoms.kept(kind) > 0 and self.usual:of(name)
  return norm and (norm.hold <= QUICK_HOLD or (self.unreturned[name] or 0) >= 1 + 4 * norm.hold) or false
end

---@private
function Symptoms:is_held(name, kind, second)
  local is_kept = (self.unreturned[name] or 0) >= 2 and kind.busy > second.leaked
  local is_long = kind.released >= 3 and kind.hold_seconds >= SLOW_HOLD * kind.released
  local norm = (is_kept or is_long) and self.usual:of(name)
  if not norm then
    return false
  end
  local rate = norm.rate * second.processes
  local has_stopped = kind.released - kind.errors <= rate / 10 and (kind.busy >= 2 or rate >= FREQUENT)
  return is_kept and has_stopped and self:is_stalled(name, kind)
    or is_long and kind.hold_seconds >= SLOWDOWN * norm.hold * kind.released
end

local function is_queued(kind, waited)
  local served = kind.arrivals - kind.timeouts - kind.rejected + waited - kind.waiting
  return kind.longest_wait >= LONGEST_WAIT
    or kind.wait_seconds >= MEAN_WAIT * math.max(served, 1) and kind.longest_wait >= MEAN_WAIT
    or kind.wait_seconds < math.min(waited, kind.waiting) / 100
end

local function is_failing(kind)
  local share = kind.errors >= FEW_ERRORS and ERROR_SHARE or 0.5
  return kind.query_timeouts > 0 or kind.errors > 0 and kind.errors >= share * kind.released
end

---Must be given every second, in order.
---@param second cistern.recording.Second
---@return table<string, cistern.review.Symptom> by kind, for those that suffer
function Symptoms:of(second)
  local found, before, unreturned = {}, self.before, {}
  for name, kind in pairs(second.kinds) do
    unreturned[name] = symptoms.kept(kind) > 0 and (self.unreturned[name] or 0) + 1 or nil
  end
  self.before, self.unreturned = second.kinds, unreturned
  for name, kind in pairs(second.kinds) do
    local queued = is_queued(kind, before[name] and before[name].waiting or 0)
    local failing, held = is_failing(kind), self:is_held(name, kind, second)
    if queued or failing or held or kind.timeouts + kind.rejected > 0 then
      found[name] = { queued = queued, failing = failing, held = held }
    end
  end
  return found
end

---Roughly how many callers suffered in one process, which is what weighs one cause against another.
---@param symptom cistern.review.Symptom
---@param kind cistern.recording.Kind
---@return number unserved those that were refused or kept waiting
---@return number held
---@return number failed
function symptoms.victims(symptom, kind)
  local unserved = kind.timeouts + kind.rejected
  if symptom.queued and kind.longest_wait >= MEAN_WAIT then
    unserved = unserved + kind.wait_seconds / kind.longest_wait + kind.waiting
  elseif symptom.queued and kind.wait_seconds < kind.waiting / 100 then
    unserved = unserved + kind.waiting
  end
  local is_held = symptom.held
    and (symptoms.kept(kind) > 0 or kind.released > 0 and kind.hold_seconds >= SLOW_HOLD * kind.released)
  return unserved, is_held and math.max(kind.busy, kind.released) or 0, symptom.failing and kind.errors or 0
end

return symptoms
