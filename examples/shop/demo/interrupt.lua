-- Holds Ctrl-C back until a point where the demo can stop tidily, since it may have a schema to drop.
local signal = require "cqueues.signal"

local SIGNALS = { signal.SIGINT, signal.SIGTERM, signal.SIGHUP }

signal.block(table.unpack(SIGNALS))
local listener = signal.listen(table.unpack(SIGNALS))

local interrupt = {
  ---@type integer? the signal that came
  signal = nil,
}

---Raises if a signal has come.
function interrupt.check()
  interrupt.signal = interrupt.signal or listener:wait(0)
  if interrupt.signal then
    error("interrupted", 0)
  end
end

return interrupt
