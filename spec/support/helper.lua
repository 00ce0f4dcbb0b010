-- busted loads this before the specs, to stop whatever they leave running.

local busted = require "busted"
local process = require "spec.support.process"

busted.subscribe({ "exit" }, function()
  process.stop_all()
  return nil, true
end)
