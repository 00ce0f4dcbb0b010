-- What each kind is like: in its latest calm seconds, and as far as can be told where it has had none.

local usual = {}

local MOST_KINDS = 512
local KEPT = 600 -- seconds of each kind
local SETTLING = 2 -- seconds after trouble, in which the calls that it held up are still ending
local LEFT_OUT = 0.15 -- the slowest of them, among which trouble may have gone unseen
local FEWEST_CALLS, FEWEST_FOR_A_TREND = 5, 30
local SUMS = { "released", "hold_seconds", "hold_squares", "company", "company_squares", "company_holds" }

---Means over the calm seconds in which some of the kind's calls ended.
---@class cistern.review.Norm
---@field hold number
---@field outside number the part of `hold` in which no statement ran
---@field rate number calls in such a second, for each process

---@class cistern.review.Usual
---@field private kinds table<string, table>
---@field private count integer
---@field private latest integer
local Usual = {}
Usual.__index = Usual

---@return cistern.review.Usual
function usual.new()
  return setmetatable({ kinds = {}, count = 0, latest = -1 }, Usual)
end

---@param second cistern.recording.Second
---@param except? table<string, any> if the second was calm, the kinds for which it was not
function Usual:add(second, except)
  local is_new = second.time > self.latest -- the first minutes are read twice
  self.latest = math.max(self.latest, second.time)
  for name, kind in pairs(second.kinds) do
    if not self.kinds[name] and self.count < MOST_KINDS then
      self.kinds[name], self.count = { added = 0, due = 0, quickest = math.huge, sums = {} }, self.count + 1
    end
    local samples = self.kinds[name]
    if samples and is_new and kind.released > 0 and kind.errors == 0 then
      samples.quickest = math.min(samples.quickest, kind.least_hold)
      for _, field in ipairs(SUMS) do
        samples.sums[field] = (samples.sums[field] or 0) + kind[field]
      end
    end
    if samples and (not except or except[name]) then
      samples.troubled = second.time
    end
    local since = samples and second.time - (samples.troubled or -math.huge)
    if samples and (since < 0 or since > SETTLING) and kind.released > 2 * kind.errors then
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

---Work that is slow by nature takes as long in any company. Work that waits for its like does not.
---@param name string
---@return number? seconds that each call of the kind which is already out adds to the next, if that is most of a hold
function Usual:cost_of_company(name)
  local sums = self.kinds[name] and self.kinds[name].sums
  local calls = sums and sums.released or 0
  if calls < FEWEST_FOR_A_TREND then
    return nil
  end
  local spread = sums.company_squares - sums.company ^ 2 / calls
  local together = sums.company_holds - sums.company * sums.hold_seconds / calls
  local variance = sums.hold_squares - sums.hold_seconds ^ 2 / calls
  local is_clear = spread > 0 and together > 0 and together ^ 2 * calls >= 9 * spread * variance -- 3 standard errors
  return is_clear and together / spread * sums.company >= sums.hold_seconds / 2 and together / spread or nil
end

return usual
