-- What the modules of this folder need from C. A policy's sandbox has no cistern.core, and brings its own.
local core = require "cistern.core"

local host = { duration = core.duration, nearest = core.nearest }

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

return host
