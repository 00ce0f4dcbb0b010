-- eventually(check, { timeout = 20, sleep = socket.sleep, what = "..." })
--
-- Calls `check` until it returns a true value, and returns that. An error or a failed assertion counts as
-- "not yet", and is raised at the timeout. A check that only asserts and returns nothing passes once it does
-- not raise. Give `sleep = cistern.sleep` where hooks or other coroutines must run meanwhile.

local socket = require "socket"
local system = require("spec.support.paths").native "system"

local function judge(finished, ...)
  if not finished then
    return false, ...
  end
  return select("#", ...) == 0 or (...), select(2, ...)
end

return function(check, options)
  options = options or {}
  local timeout, sleep = options.timeout or 20, options.sleep or socket.sleep
  local deadline, pause = system.now() + timeout, 0.001
  while true do
    local is_last_try = system.now() > deadline
    local result, problem = judge(pcall(check))
    if result then
      return result
    elseif is_last_try then
      local cause = type(problem) == "table" and problem.message or problem
      local what = options.what or "a condition"
      error(("waited %g s for %s%s"):format(timeout, what, cause and ": " .. tostring(cause) or ""), 2)
    end
    sleep(pause)
    pause = math.min(pause * 1.5, 0.02)
  end
end
