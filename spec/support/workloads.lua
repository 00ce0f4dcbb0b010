-- Seeded random nights for the simulator, drawn widely, and what a policy costs on one against a plain pool.
local night = require "spec.support.night"
local process = require "spec.support.process"
local tables = require "cistern.base.tables"

local workloads = {}

local Dice = {}
Dice.__index = Dice

-- The same numbers on every runtime.
function Dice:uniform()
  self.state = self.state * 48271 % 2147483647
  return self.state / 2147483647
end

function Dice:chance(share)
  return self:uniform() < share
end

-- Each doubling is as likely as the next.
function Dice:between(low, high)
  return low * (high / low) ^ self:uniform()
end

function Dice:whole(low, high)
  return math.floor(self:between(low, high + 1))
end

function Dice:pick(list)
  return list[1 + math.floor(self:uniform() * #list)]
end

-- Each gives the share of the peak rate at a time.
local SHAPES = {
  function() -- steady
    return function()
      return 1
    end
  end,
  function(dice, duration) -- a step
    local at, base = duration * dice:between(0.1, 0.8), dice:between(0.02, 0.5)
    return function(time)
      return time < at and base or 1
    end
  end,
  function(dice, duration) -- steps or bursts that come back
    local every, base = dice:between(4, duration / 2), dice:between(0.02, 0.5)
    local length = math.max(1, every * dice:between(0.03, 0.6))
    return function(time)
      return time % every >= every - length and 1 or base
    end
  end,
  function(dice, duration) -- a gentle peak, a lull, and then a step
    local base, at = dice:between(0.02, 0.3), duration * dice:between(0.6, 0.9)
    return function(time)
      return time >= at and 1 or math.max(base, 1 - math.abs(time / duration * 4 - 1))
    end
  end,
  function(dice) -- levels at random
    local every, levels = dice:between(2, 60), {}
    return function(time)
      local index = math.floor(time / every)
      levels[index] = levels[index] or dice:between(0.03, 1)
      return levels[index]
    end
  end,
}

local function draw_kind(dice, name, connections, duration)
  local hold = dice:between(0.001, 3)
  local kind = { name = name, hold = hold, variation = dice:between(0.1, 2), rate = {} }
  kind.client = dice:chance(0.3) and name or nil
  kind.network = dice:chance(0.4) and hold * dice:uniform() or 0
  if dice:chance(0.25) then
    kind.locks_row, kind.keys = true, dice:whole(1, 16)
    kind.locked_network, kind.contention = kind.network, dice:chance(0.6) and dice:between(0.002, 0.2) or 0
    connections = math.min(connections, kind.keys * dice:between(0.5, 3))
  end
  local shape, peak = dice:pick(SHAPES)(dice, duration), math.min(connections / hold, 3000)
  for second = 0, duration - 1 do
    kind.rate[second] = peak * shape(second)
  end
  return kind, peak
end

---From calm to three times overloaded, with up to four kinds, which may share a client, hot rows, a table lock,
---8 processes and a budget.
---@param seed integer
---@return spec.Night
function workloads.draw(seed)
  local dice = setmetatable({ state = seed * 7919 % 2147483646 + 1 }, Dice)
  dice:uniform()
  dice:uniform()
  local processes, max = dice:pick { 1, 1, 1, 2, 4, 8 }, dice:whole(4, 64)
  local drawn = {
    seed = seed,
    duration = dice:whole(40, 600),
    processes = processes,
    budget = processes > 1 and dice:chance(0.4) and dice:whole(processes * 3, processes * max) or nil,
    pool = {
      min = dice:whole(1, max / 2 + 1) - 1,
      max = max,
      acquire_timeout = dice:pick { 0.5, 1, 1, 2, 5 },
    },
    database = {
      capacity = dice:whole(4, 512),
      contention = dice:chance(0.6) and dice:between(0.002, 0.2) or 0,
      connect_time = dice:between(0.002, 0.4),
    },
    kinds = {},
    locks = {},
  }
  local room = math.min(drawn.budget or max * processes, drawn.database.capacity)
  local count, load = dice:pick { 1, 1, 2, 3, 4 }, dice:between(0.1, 3)
  for i = 1, count do
    drawn.kinds[i] = draw_kind(dice, "kind " .. i, room * load / count * dice:between(0.5, 2), drawn.duration)
  end
  if dice:chance(0.15) then
    local at = drawn.duration * dice:between(0.1, 0.7)
    drawn.locks[1] = { at = at, duration = dice:between(1, 20), kinds = { "kind 1" } }
  end
  for _, kind in ipairs(dice:chance(0.2) and drawn.kinds or {}) do
    kind.client = dice:chance(0.8) and "shop" or kind.client
  end
  return drawn
end

---A file with this policy, in which `policy` is the library.
---@param expression string
---@return string path
function workloads.policy(expression)
  return process.file("policy.lua", 'local policy = require "cistern.policy"\nreturn ' .. expression)
end

---Runs a night under policy.adaptive with the pool's own bounds, and under no policy.
---@param given spec.Night
---@return cistern.simulate.Outcome adaptive
---@return cistern.simulate.Outcome plain
function workloads.compare(given)
  local path =
    workloads.policy(("policy.adaptive { min = %d, max = %d }"):format(given.pool.min, given.pool.max))
  return night.run(tables.merge(given, { policy = path })), night.run(given)
end

---The further share of all requests that `adaptive` refused, and its worst p99 of any kind over that of `plain`.
---A kind with too few requests to have a p99 is left out.
---@param adaptive cistern.simulate.Outcome
---@param plain cistern.simulate.Outcome
---@return number refused
---@return number p99
function workloads.harm(adaptive, plain)
  local p99 = 0
  for name, kind in pairs(plain.kinds) do
    p99 = kind.served >= 100 and math.max(p99, adaptive.kinds[name].latency_p99 / kind.latency_p99) or p99
  end
  return (adaptive.refused - plain.refused) / plain.requests, p99
end

return workloads
