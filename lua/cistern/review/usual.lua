-- What each kind is like while nobody suffers, from its latest calm seconds.

local usual = {}

local MOST_KINDS = 512
local KEPT = 600 -- seconds of each kind
local LEFT_OUT = 0.15 -- the slowest of them, among which trouble may have gone unseen
local FEWEST_CALLS = 5

---Means over the calm seconds in which some of the kind's calls ended.
---@class cistern.review.Norm
---@field hold number
---@field outside number the part of `hold` in which no statement ran
---@field rate number calls in such a second, for each process

---@class cistern.review.Usual
---@field private kinds table<string, table>
---@field private count integer
local Usual = {}
Usual.__index = Usual

---@return cistern.review.Usual
function usual.new()
  return setmetatable({ kinds = {}, count = 0 }, Usual)
end

---@param second cistern.recording.Second
---@param except? table<string, any> if the second was calm, the kinds for which it was not
function Usual:add(second, except)
  for name, kind in pairs(second.kinds) do
    if not self.kinds[name] and self.count < MOST_KINDS then
      self.kinds[name], self.count = { added = 0, due = 0, quickest = math.huge }, self.count + 1
    end
    local samples = self.kinds[name]
    if samples and kind.released > 0 and kind.errors == 0 then
      samples.quickest = math.min(samples.quickest, kind.least_hold)
    end
    if samples and except and not except[name] and kind.released > 2 * kind.errors then
      local place = samples.added % KEPT + 1
      local sample = samples[place] or {}
      sample.calls, sample.processes = kind.released, second.processes
      sample.held, sample.served = kind.hold_seconds, kind.service_seconds
      samples[place], samples.added = sample, samples.added + 1
    end
  end
end

local function norm_of(samples)
  local sorted = {}
  for i, sample in ipairs(samples) do
    sorted[i] = sample
  end
  table.sort(sorted, function(a, b)
    return a.held / a.calls < b.held / b.calls
  end)
  local calls, processes, held, served = 0, 0, 0, 0
  for i = 1, math.max(math.floor(#sorted * (1 - LEFT_OUT)), math.min(#sorted, 1)) do
    calls, processes = calls + sorted[i].calls, processes + sorted[i].processes
    held, served = held + sorted[i].held, served + sorted[i].served
  end
  return calls >= FEWEST_CALLS
      and { hold = math.max(held / calls, 1e-6), outside = (held - served) / calls, rate = calls / processes }
    or nil
end

---@param name string
---@return cistern.review.Norm? norm nil if too little of the kind was seen in calm
function Usual:of(name)
  local samples = self.kinds[name]
  if samples and samples.added >= samples.due then
    samples.norm, samples.due = norm_of(samples), samples.added + 1 + math.floor(#samples / 4)
  end
  return samples and samples.norm
end

---@param name string
---@return number hold the shortest of any of its calls, in calm or not
function Usual:quickest(name)
  return self.kinds[name] and self.kinds[name].quickest or math.huge
end

return usual
