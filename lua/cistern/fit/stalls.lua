-- Finds the times at which a kind's calls got connections, and none of them finished.

local stalls = {}

local FEWEST_CALLS = 3
local HOLDS = 5 -- a stall lasts at least so many of the kind's usual holds
local TRICKLE = 0.05 -- of the arrivals may finish

---@class cistern.fit.Stall
---@field from number seconds into the recording
---@field to number

---Follows one kind.
---@class cistern.fit.StallFinder
---@field found cistern.fit.Stall[]
---@field private released number outside stalls
---@field private hold_seconds number
---@field private unfinished number the share of the last second's calls that were still out at its end
---@field private quiet? { from: number, seconds: integer, arrivals: number, busy: number, stall?: cistern.fit.Stall }
local Finder = {}
Finder.__index = Finder

---@return cistern.fit.StallFinder
function stalls.finder()
  return setmetatable({ found = {}, released = 0, hold_seconds = 0, unfinished = 0 }, Finder)
end

---Returns whether the holds that ended in this second tell of a stall, and not of the kind.
---@param at integer seconds into the recording
---@param kind cistern.recording.Kind
---@return boolean
function Finder:add(at, kind)
  local usual, quiet = self.hold_seconds / math.max(self.released, 1e-9), self.quiet
  local is_stuck = kind.busy > 0 and kind.released - kind.query_timeouts <= TRICKLE * kind.arrivals
  if is_stuck and self.released > 0 and (quiet or kind.arrivals > 0) then
    quiet = quiet or { from = at - self.unfinished, seconds = 0, arrivals = 0 }
    quiet.seconds, quiet.arrivals, quiet.busy = quiet.seconds + 1, quiet.arrivals + kind.arrivals, kind.busy
    local served = kind.released - kind.query_timeouts
    -- Under a great overload a trickle is all that even healthy work serves.
    local is_still = served * usual * HOLDS < math.min(kind.busy_seconds, 1) and served <= kind.busy
    if not quiet.stall and is_still and quiet.seconds >= HOLDS * usual and quiet.arrivals >= FEWEST_CALLS then
      quiet.stall = { from = quiet.from }
      self.found[#self.found + 1] = quiet.stall
    end
    self.quiet = is_still and quiet or nil
  else
    self.quiet = nil
  end

  local stall = quiet and quiet.stall
  if quiet and stall and self.quiet then
    stall.to = at + 1
  elseif quiet and stall then
    stall.to = at + math.max(math.min((kind.busy_seconds - kind.released * usual) / quiet.busy, 1), 0)
  else
    self.released, self.hold_seconds = self.released + kind.released, self.hold_seconds + kind.hold_seconds
  end
  self.unfinished = stall and 0
    or math.max(1 - kind.released / math.max(kind.arrivals, 1e-9), 0) * math.min(kind.busy, 1)
  return stall ~= nil
end

return stalls
