-- Who waits for which call, for the event loops that resume coroutines from Lua.
local core = require "cistern.core"

local tickets = {}

---What to call when the call with that ticket is done.
---@type table<integer, fun()>
tickets.wakers = {}

---Runs the core's loop, and wakes those whose calls have ended.
function tickets.run()
  core.loop_run()
  for ticket in core.next_ready do
    local wake = tickets.wakers[ticket]
    tickets.wakers[ticket] = nil
    if wake then
      wake()
    end
  end
end

return tickets
