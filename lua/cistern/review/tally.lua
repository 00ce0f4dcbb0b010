-- Sums of calls over a period, by kind and in all.

local tables = require "cistern.base.tables"

local tally = {}

local MOST_KINDS, OTHERS = 200, "(other)"

---@class cistern.review.Sums
---@field name? string of the kind
---@field calls number
---@field finished number
---@field refused number
---@field timeouts number those of them that waited in vain
---@field failed number
---@field wait_seconds number
---@field longest_wait number
---@field hold_seconds number
---@field busy_seconds number

---@class cistern.review.Tally
---@field private kinds table<string, cistern.review.Sums>
---@field private count integer
local Tally = {}
Tally.__index = Tally

local function new_sums(name)
  -- stylua: ignore
  return {
    name = name, calls = 0, finished = 0, refused = 0, timeouts = 0, failed = 0, wait_seconds = 0, longest_wait = 0,
    hold_seconds = 0, busy_seconds = 0,
  }
end

---@return cistern.review.Tally
function tally.new()
  return setmetatable({ kinds = {}, count = 0 }, Tally)
end

---@param name string of a kind
---@return string name that it is counted under
function Tally:name_of(name)
  return (self.kinds[name] or self.count < MOST_KINDS) and name or OTHERS
end

---@private
function Tally:sums_of(name)
  name = self:name_of(name)
  if not self.kinds[name] then
    self.kinds[name], self.count = new_sums(name), self.count + 1
  end
  return self.kinds[name]
end

---@param second cistern.recording.Second the one before the period, whose waiters are among its calls
function Tally:add_waiting(second)
  for name, kind in pairs(second.kinds) do
    local sums = self:sums_of(name)
    sums.calls = sums.calls + kind.waiting
  end
end

---@param second cistern.recording.Second
function Tally:add(second)
  for name, kind in pairs(second.kinds) do
    local sums = self:sums_of(name)
    sums.calls, sums.finished = sums.calls + kind.arrivals, sums.finished + kind.released
    sums.refused, sums.timeouts = sums.refused + kind.timeouts + kind.rejected, sums.timeouts + kind.timeouts
    sums.failed, sums.wait_seconds = sums.failed + kind.errors, sums.wait_seconds + kind.wait_seconds
    sums.longest_wait = math.max(sums.longest_wait, kind.longest_wait)
    sums.hold_seconds, sums.busy_seconds =
      sums.hold_seconds + kind.hold_seconds, sums.busy_seconds + kind.busy_seconds
  end
end

---@param only? table<string, true> the kinds to count; by default all
---@return cistern.review.Sums total
---@return cistern.review.Sums[] kinds the worst off first, and then the busiest
function Tally:result(only)
  local total, kinds =
    new_sums(), tables.values(only and tables.pick(self.kinds, tables.keys(only)) or self.kinds)
  for _, sums in ipairs(kinds) do
    for field, value in pairs(total) do
      total[field] = field == "longest_wait" and math.max(value, sums[field]) or value + sums[field]
    end
  end
  table.sort(kinds, function(a, b)
    local by_harm, by_calls = a.refused + a.failed - b.refused - b.failed, a.calls - b.calls
    return by_harm > 0 or by_harm == 0 and (by_calls > 0 or by_calls == 0 and a.name < b.name)
  end)
  return total, kinds
end

return tally
