-- Gathers an episode's findings by cause, and weighs the causes against each other at its end.

local evidence = require "cistern.review.evidence"
local tables = require "cistern.base.tables"

local cases = {}

local MOST_CASES, MOST_NAMES, MOST_CAUSES = 64, 200, 5
local MINOR = 0.15 -- of the victims
local ALWAYS_TOLD = { down = true, pause = true, frozen = true, deny = true, leak = true }

---@class cistern.review.Cause: cistern.review.Words
---@field cause string
---@field subject? string
---@field share number of the victims
---@field from integer
---@field to integer

---@class cistern.review.Cases
---@field private by_key table<string, table>
---@field private count integer
---@field private leaked number the most at once
---@field private returns table<string, { held: number, served: number }> by kind, of long holds that ended
local Cases = {}
Cases.__index = Cases

---@return cistern.review.Cases
function cases.new()
  return setmetatable({ by_key = {}, count = 0, leaked = 0, returns = {} }, Cases)
end

-- A slow database is one cause, whichever kind stands for it in a second.
local function key_of(finding)
  return finding.cause .. " " .. (finding.cause ~= "slow" and finding.subject or "")
end

---@param finding cistern.review.Finding
---@return boolean
function Cases:has(finding)
  return self.by_key[key_of(finding)] ~= nil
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

---@param blame cistern.review.Blame
---@param time integer
function Cases:add(blame, time)
  local finding, key = blame.finding, key_of(blame.finding)
  if not self.by_key[key] and self.count < MOST_CASES then
    local fields = { from = time, victims = 0, seconds = 0, facts = {}, weights = {} }
    self.by_key[key], self.count = tables.merge(finding, fields), self.count + 1
  end
  local case = self.by_key[key]
  if not case then
    return
  end
  case.victims = case.victims + blame.victims
  if not (blame.is_aftermath and case.to) then
    case.seconds, case.to = case.seconds + (case.to == time + 1 and 0 or 1), time + 1
    add_facts(case, case.subject == finding.subject and finding.facts or {}, blame.victims)
  end
end

---Only when a long hold ends, or is reported as a leak, does the recording show whether a statement ran in it.
---@param second cistern.recording.Second
function Cases:watch(second)
  self.leaked = math.max(self.leaked, second.leaked)
  for name, kind in pairs(second.kinds) do
    if kind.hold_seconds >= 1.1 * kind.busy_seconds + 0.5 then
      local sums = self.returns[name] or { held = 0, served = 0 }
      sums.held, sums.served = sums.held + kind.hold_seconds, sums.served + kind.service_seconds
      self.returns[name] = sums
    end
  end
end

---@private
function Cases:settle(case)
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
    if self.leaked >= math.max(facts.held / 2, 1) then
      case.cause, case.subject, facts.leaked = "leak", nil, self.leaked
    elseif served < held / 2 then
      case.cause, facts.outside = "idle", 1 - served / held
      case.subject = not facts.kinds[2] and facts.kinds[1] or nil
    end
  end
end

---@private
function Cases:ranked()
  local list, settled = {}, {}
  for _, case in ipairs(tables.values(self.by_key)) do
    self:settle(case)
    local twin = settled[key_of(case)]
    if twin then
      twin.victims, twin.facts = twin.victims + case.victims, tables.merge(case.facts, twin.facts)
      twin.from, twin.to = math.min(twin.from, case.from), math.max(twin.to, case.to)
    else
      list[#list + 1], settled[key_of(case)], case.order = case, case, #list
    end
  end
  table.sort(list, function(a, b)
    return a.victims > b.victims or a.victims == b.victims and a.order < b.order
  end)
  return list
end

-- A few seconds that were judged otherwise, in the midst of the main cause's, are noise.
local function matters(case, main, share)
  local is_amid = case.to > main.from and case.from < main.to and case.seconds < main.seconds / 2
  local is_rival = is_amid and case.subject and case.subject == main.subject and case.cause ~= "cap"
  local is_brief = case.seconds < (case.cause == "stall" and 3 or 5) or case.cause == "unknown"
  return not is_rival and (not is_brief or share >= (case.seconds > 1 and MINOR or 2 * MINOR))
end

---@param victims number of all causes
---@param scope? cistern.review.Scope
---@return cistern.review.Cause[] causes the main one first
function Cases:close(victims, scope)
  local ranked, causes = self:ranked(), {}
  local opener = ranked[1] -- what the episode began with is told, however little it came to
  for _, case in ipairs(ranked) do
    opener = case.from < math.min(opener.from, ranked[1].from - 2) and case or opener
  end
  for rank, case in ipairs(ranked) do
    local share = case.victims / victims
    if
      rank == 1
      or case == opener
      or ALWAYS_TOLD[case.cause]
      or #causes < MOST_CAUSES and matters(case, ranked[1], share)
    then
      local cause = tables.pick(case, { "cause", "subject", "from", "to" })
      cause.share = share
      causes[#causes + 1] = tables.merge(cause, evidence.words(case, scope))
    end
  end
  return causes
end

return cases
