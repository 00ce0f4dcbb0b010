-- A bar on standard error, if that is a terminal.
local exceptions = require "cistern.base.exceptions"
local simulator = require "cistern.simulator"

local progress = {}

local function draw(text)
  if simulator.stderr_is_terminal() then
    io.stderr:write("\r", text, "\27[K")
  end
end

---@param fraction number
---@param label string
function progress.show(fraction, label)
  local filled = math.floor(math.min(fraction, 1) * 30)
  draw(("[%s%s] %s"):format(("#"):rep(filled), ("-"):rep(30 - filled), label))
end

---Gives what `job(plan)` does, and wipes the bar before anything else is written, a failure included.
---@param job function
---@param plan table
---@return any
function progress.during(job, plan)
  local result, message = exceptions.protect(job, plan)
  draw ""
  return exceptions.try(result, message)
end

return progress
