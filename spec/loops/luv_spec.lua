local postgres = require "spec.support.postgres"
local scenarios = require "spec.loops.scenarios"
local uv = require "luv"

local function spawn(body)
  local outcome, joiner
  coroutine.wrap(function()
    outcome = { pcall(body) }
    if joiner then
      assert(coroutine.resume(joiner))
    end
  end)()
  return function()
    if not outcome then
      joiner = coroutine.running()
      coroutine.yield()
    end
    assert(outcome[1], outcome[2])
    return outcome[2]
  end
end

describe("in luv, a pool", function()
  local address = postgres.shared():address()
  address.loop = "luv"

  for index, scenario in ipairs(scenarios) do
    it(scenario.name, function()
      local outcome
      coroutine.wrap(function()
        outcome = { pcall(scenarios.run, index, address, spawn) }
      end)()
      uv.run()
      assert.same({ true }, outcome)
    end)
  end
end)
