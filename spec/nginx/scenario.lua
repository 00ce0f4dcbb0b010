-- Runs in nginx: one of the scenarios that every event loop must pass, on light threads.

local scenarios = require "spec.loops.scenarios"

local ngx = rawget(_G, "ngx")

local function spawn(body)
  local thread = ngx.thread.spawn(function()
    return { pcall(body) }
  end)
  return function()
    local outcome = select(2, assert(ngx.thread.wait(thread)))
    assert(outcome[1], outcome[2])
    return outcome[2]
  end
end

return function(index, address)
  return pcall(scenarios.run, index, address, spawn)
end
