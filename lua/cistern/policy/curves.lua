-- What policy.adaptive believes about throughput against the number of busy connections, in all processes.
--
-- It keeps a few hundred possible curves. Each rises in proportion to a knee, and then flattens or falls. A
-- measurement moves weight to the curves that predicted it, so evidence adds up and no one fluke is final.
-- Only neighbouring measurements are compared, since the machine's own speed drifts.
--
-- Connections and throughput are logarithms throughout: a gain of 0.1 is about 10%.
local abs, exp, log, max, sqrt = math.abs, math.exp, math.log, math.max, math.sqrt

local STEP = log(2) / 32 -- sizes are rounded to about 2%
local HIGHEST_KNEE, KNEE_EVERY = 4096, 8 -- connections, and steps
local KNEE_SPREAD = 2 -- before any evidence, how far from the present size the knee may be
local TAILS = { 0.35, 0.15, 0, -0.15, -0.4, -0.9 } -- slopes past the knee
local BENDS = { 0, 0.6 } -- how gradual the knee is
local MISFIT = 0.08 -- no real curve is one of these: the error in slope to allow for that

-- Between two measurements, the chance that the machine's speed jumped, and that the work changed.
local JUMP, NEW_WORK = 0.1, 0.02
local NEGLIGIBLE = 1e-4

---@class cistern.Curves
---@field private all { shape: table<integer, number>, knee: integer, weight: number }[]
---@field private doubted number the share of the weight to spread afresh before the next use
local Curves = {}
Curves.__index = Curves

-- A shape's height at each number of steps from its knee, worked out when first needed.
local function new_shape(tail, bend)
  return setmetatable({}, {
    __index = function(shape, steps)
      local x = steps * STEP
      shape[steps] = x - (1 - tail) * (bend > 0 and bend * log(1 + exp(x / bend)) or max(x, 0))
      return shape[steps]
    end,
  })
end

local function in_steps(x)
  return math.floor(x / STEP + 0.5)
end

local function every_curve()
  local all = {}
  for _, tail in ipairs(TAILS) do
    for _, bend in ipairs(BENDS) do
      local shape = new_shape(tail, bend)
      for knee = 0, in_steps(log(HIGHEST_KNEE)), KNEE_EVERY do
        all[#all + 1] = { shape = shape, knee = knee, weight = 0 }
      end
    end
  end
  return all
end

-- The density of an error that is usually about `scale`, and has a long tail.
local function chance(miss, scale)
  return exp(-abs(miss) / scale) / (2 * scale)
end

---Sets aside a share, from 0 to 1, of what has been learnt.
---@param share number
function Curves:doubt(share)
  self.doubted, self.likely = 1 - (1 - self.doubted) * (1 - math.min(share, 1)), nil
end

-- The curves, with weights that add up to 1. A pool that never has a queue never makes them.
function Curves:around(x)
  self.all = self.all or every_curve()
  if self.doubted > 0 then
    local fresh, sum = {}, 0
    for i, curve in ipairs(self.all) do
      fresh[i] = exp(-((curve.knee * STEP - x) / KNEE_SPREAD) ^ 2 / 2)
      sum = sum + fresh[i]
    end
    for i, curve in ipairs(self.all) do
      curve.weight = curve.weight * (1 - self.doubted) + fresh[i] / sum * self.doubted
    end
    self.doubted = 0
  end
  return self.all
end

function Curves:likely_around(x)
  if not self.likely then
    self.likely = {}
    for _, curve in ipairs(self:around(x)) do
      self.likely[#self.likely + 1] = curve.weight > NEGLIGIBLE and curve or nil
    end
  end
  return self.likely
end

---Takes in what happened when the busy connections went from one number to another.
---@param from number
---@param to number
---@param gain number in throughput
---@param noise number the usual error in `gain`
---@return number chance that the work changed meanwhile
function Curves:learn(from, to, gain, noise)
  local scale, sum = sqrt(noise ^ 2 + (MISFIT * (to - from)) ^ 2), 0
  local all, a, b = self:around(to), in_steps(from), in_steps(to)
  for _, curve in ipairs(all) do
    local miss = gain - (curve.shape[b - curve.knee] - curve.shape[a - curve.knee])
    local usual = exp(-(miss / scale) ^ 2 / 2) / (scale * sqrt(2 * math.pi))
    curve.weight = curve.weight * ((1 - JUMP) * usual + JUMP * chance(miss, scale + 0.2))
    sum = sum + curve.weight
  end
  local new_work = NEW_WORK * chance(gain, 1.5)
  for _, curve in ipairs(all) do
    curve.weight = sum > 0 and curve.weight / sum or 0
  end
  self:doubt(new_work / (new_work + sum))
  return self.doubted
end

---What a move from one number of busy connections to another should do.
---@param from number
---@param to number
---@param toll? number the slope that more connections must beat, to pay for themselves
---@return number gain in throughput, on average
---@return number worth that, less the price of the connections
---@return number hope the mean worth, if the move could be taken back whenever it lost
function Curves:expect(from, to, toll)
  local gain, hope, price = 0, 0, (toll or 0) * (to - from)
  local a, b = in_steps(from), in_steps(to)
  for _, curve in ipairs(self:likely_around(from)) do
    local rise = curve.shape[b - curve.knee] - curve.shape[a - curve.knee]
    gain, hope = gain + curve.weight * rise, hope + curve.weight * max(rise - price, 0)
  end
  return gain, gain - price, hope
end

---@return cistern.Curves
return function()
  return setmetatable({ doubted = 1 }, Curves)
end
