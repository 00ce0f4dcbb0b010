-- Whether a policy beats no policy. Both met the same requests, but a small change of size reorders them, so only
-- a difference well beyond chance counts.

local figures = require "cistern.output.figures"

local verdict = {}

---@alias cistern.simulate.Result "better"|"worse"|"same"|"trade"

---@class cistern.simulate.Difference
---@field figure "refused"|"latency_p99"|"connection_hours"
---@field kind? string
---@field policy number
---@field no_policy number
---@field better boolean

---@class cistern.simulate.Verdict
---@field result cistern.simulate.Result
---@field kinds table<string, cistern.simulate.Result>
---@field differences cistern.simulate.Difference[] refusals first, and the largest of them first

local DEVIATIONS = 4 -- refusals come in bursts, so they vary by more than a count of rare events does
local SHARE = 0.05 -- of the larger figure
local SLOWER, NOTICEABLE = 1.3, 0.005 -- the histogram's buckets are up to 25% wide
local FEWEST_TIMED = 20
local MOST_LISTED = 4
local RANKS = { refused = 1, latency_p99 = 2, connection_hours = 3 }
local HEADLINES = {
  better = "The policy is better than no policy (%s).",
  worse = "The policy is worse than no policy (%s).",
  same = "The policy does the same as no policy (%s), within noise.",
  trade = "The policy is a trade against no policy (%s): it gains and it loses.",
}

local function differs(a, b, floor)
  return math.abs(a - b) > math.max(SHARE * math.max(a, b), floor)
end

local function difference(figure, kind, own, plain)
  return {
    figure = figure,
    kind = kind,
    policy = own[figure],
    no_policy = plain[figure],
    better = own[figure] < plain[figure],
  }
end

local function refusals(kind, own, plain)
  local noise = DEVIATIONS * math.sqrt(own.refused + plain.refused)
  -- Chance cannot explain the loss of most of a rare kind, however few that is.
  noise = math.min(noise, math.max(own.requests / 2, 2))
  return differs(own.refused, plain.refused, noise) and difference("refused", kind, own, plain) or nil
end

-- A cap moves a wait from the database into the pool, and a larger pool moves it back. Callers feel their sum.
local function waits(kind, own, plain)
  local low, high = math.min(own.latency_p99, plain.latency_p99), math.max(own.latency_p99, plain.latency_p99)
  local counts = math.min(own.served, plain.served) >= FEWEST_TIMED
    and high > math.max(low * SLOWER, low + NOTICEABLE)
  return counts and difference("latency_p99", kind, own, plain) or nil
end

local function of_kind(name, own, plain)
  local refused, waited = refusals(name, own, plain), waits(name, own, plain)
  -- It is no gain that those who are left are served sooner.
  if refused and waited and waited.better and not refused.better then
    return { refused }
  end
  return refused and { refused, waited } or { waited }
end

local function result_of(differences)
  local gains, loses = false, false
  for _, item in ipairs(differences) do
    gains, loses = gains or item.better, loses or not item.better
  end
  return gains and (loses and "trade" or "better") or loses and "worse" or "same"
end

local function comes_first(a, b)
  local size_a, size_b = math.abs(a.policy - a.no_policy), math.abs(b.policy - b.no_policy)
  if a.figure ~= b.figure then
    return RANKS[a.figure] < RANKS[b.figure]
  end
  return size_a > size_b or size_a == size_b and (a.kind or "") < (b.kind or "")
end

---@param own cistern.simulate.Run the policy's
---@param plain cistern.simulate.Run
---@return cistern.simulate.Verdict
function verdict.of(own, plain)
  local differences, kinds, seen = {}, {}, {}
  for name, kind in pairs(own.kinds) do
    local found = of_kind(name, kind, plain.kinds[name])
    kinds[name] = result_of(found)
    for _, item in ipairs(found) do
      differences[#differences + 1] = item
      seen[item.better] = seen[item.better] or item.figure == "refused"
    end
  end
  local overall = refusals(nil, own, plain) -- many kinds can each lose a few
  differences[#differences + 1] = overall and not seen[overall.better] and overall or nil
  if differs(own.connection_hours, plain.connection_hours, 0) then
    differences[#differences + 1] = difference("connection_hours", nil, own, plain)
  end
  table.sort(differences, comes_first)
  return { result = result_of(differences), kinds = kinds, differences = differences }
end

local function phrase(item, names_kinds)
  local whose = names_kinds and item.kind and (" of %s"):format(item.kind) or ""
  if item.figure == "refused" then
    return ("%s refusals%s against %s"):format(
      figures.count(item.policy),
      whose,
      figures.count(item.no_policy)
    )
  elseif item.figure == "latency_p99" then
    return ("p99 time%s %s against %s"):format(
      whose,
      figures.duration(item.policy),
      figures.duration(item.no_policy)
    )
  end
  return ("%s connection-hours against %s"):format(
    figures.number(item.policy),
    figures.number(item.no_policy)
  )
end

---@param self cistern.simulate.Verdict
---@param plain cistern.simulate.Run
---@return string headline
---@return {met: boolean, text: string}[] reasons what is better, and what is worse
function verdict.words(self, plain)
  local reasons, names_kinds = {}, next(self.kinds, (next(self.kinds))) ~= nil
  for _, better in ipairs { true, false } do
    local phrases, more = {}, 0
    for _, item in ipairs(self.differences) do
      if item.better == better and #phrases >= MOST_LISTED and item.kind then
        more = more + 1
      elseif item.better == better then
        phrases[#phrases + 1] = phrase(item, names_kinds)
      end
    end
    phrases[#phrases + 1] = more > 0 and ("and %d more"):format(more) or nil
    local text = ("%s: %s."):format(better and "Better" or "Worse", table.concat(phrases, "; "))
    reasons[#reasons + 1] = phrases[1] and { met = better, text = text }
  end
  return HEADLINES[self.result]:format(("min %d, max %d"):format(plain.min, plain.max)), reasons
end

return verdict
