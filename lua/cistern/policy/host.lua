-- What the policy library needs from its surroundings, for use outside the sandbox, which brings its own.
local core = require "cistern.core"

local host = { check_decision = core.check_decision, pool_options = core.pool_options }

-- No pool is listening here.
local function ignore(...) end -- luacheck: no unused

host.log, host.wake_in, host.count_peers, host.announce = ignore, ignore, ignore, ignore
host.follow_window = ignore

return host
