-- What the policy library needs from its surroundings, for use outside the sandbox, which brings its own.
local core = require "cistern.core"

local host = { duration = core.duration, nearest = core.nearest, check_decision = core.check_decision }

---@param name string an IANA name
---@return string? data the contents of its TZif file
function host.read_zone(name)
  local directory = os.getenv("TZDIR") or "/usr/share/zoneinfo"
  local file = name:find("^[%w/_+-]+$") and io.open(directory .. "/" .. name, "rb")
  if not file then
    return nil
  end
  local data = file:read(65536)
  file:close()
  return data and data:sub(1, 4) == "TZif" and data or nil
end

-- No pool is listening here.
local function ignore(...) end -- luacheck: no unused

host.log, host.wake_in, host.count_peers, host.announce = ignore, ignore, ignore, ignore

return host
