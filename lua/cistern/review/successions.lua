-- Finds the processes that took over from others with a larger max, as after a reload with a changed configuration.

local successions = {}

local RELOAD = 60 -- seconds between a start and the close that it goes with

---@class cistern.review.Successions
---@field private hosts table<string, table> the `latest` to close, and those `started` lately
local Successions = {}
Successions.__index = Successions

---@return cistern.review.Successions
function successions.new()
  return setmetatable({ hosts = {} }, Successions)
end

---@param event cistern.recording.Event
---@param process cistern.review.Process which has taken it
function Successions:take(event, process)
  if event.type ~= "start" and event.type ~= "settings" and event.type ~= "end" then
    return
  end
  local host = self.hosts[process.host] or { started = {} }
  self.hosts[process.host] = host
  if event.type == "start" then
    host.started[process] = event.time
  elseif event.type == "end" then
    host.started[process], host.latest, host.closed_at = nil, process, event.time
  end
  for new, time in pairs(host.started) do
    local is_heir = host.latest
      and math.abs(time - host.closed_at) <= RELOAD
      and time > (host.latest.started or 0)
    if is_heir and new.configured.max and not new.cut then
      new:note_cut("configure", host.latest:configured_max(), new:configured_max(), time)
    end
    host.started[new] = event.time - time <= RELOAD and time or nil
  end
end

return successions
