-- A faulty network between a client and PostgreSQL. Connect to proxy.url, or to proxy.port.
-- Each method has taken effect when it returns.

local paths = require "spec.support.paths"
local process = require "spec.support.process"
local socket = require "socket"

local proxy = {}

local Proxy = {}
Proxy.__index = Proxy

local DELAYS = { round_trip = true, connect_delay = true, connect_jitter = true, cancel_delay = true }

local function send(self, command, value)
  assert(self.control:send(("%s %.17g"):format(command, value or 0)))
  return assert(self.control:receive())
end

--- Starts a proxy to a Database, optionally with delays as for Proxy:set.
function proxy.start(database, delays)
  local port = process.free_port()
  local self = setmetatable({
    port = port,
    -- Without TLS, so that the proxy can tell cancel requests from connects.
    url = database:url_with { port = port, sslmode = "disable" },
    child = process.spawn { paths.build .. "/support/proxy", port, database.port },
    control = assert(socket.udp4()),
  }, Proxy)
  local control_port
  self.child:await(function()
    control_port = self.child:errors():match "control port (%d+)\n"
    return control_port
  end)
  self.control:settimeout(30)
  assert(self.control:setpeername("127.0.0.1", control_port))
  self:set(delays or {})
  return self
end

--- Sets delays in seconds: round_trip (half each way), connect_delay (before a new session reaches the
--- server), connect_jitter (up to this much more, at random) and cancel_delay (for cancel requests alone).
function Proxy:set(delays)
  for name, seconds in pairs(delays) do
    send(self, DELAYS[name] and name or error("no such delay: " .. name, 2), seconds)
  end
end

--- Accepts the next `count` connections (all, by default) and never answers them. 0 ends that.
function Proxy:silence(count)
  send(self, "silent", count or math.huge)
end

--- Holds all bytes and closes until thaw(). With "existing", later connections work.
function Proxy:freeze(which)
  send(self, "freeze", which == "existing" and 0 or 1)
end

function Proxy:thaw()
  send(self, "thaw")
end

--- While muted, the server is heard by nobody, but still gets what clients send.
function Proxy:mute(muted)
  send(self, "mute", muted and 1 or 0)
end

--- Resets every connection, on both sides.
function Proxy:cut()
  send(self, "cut")
end

--- accepted (cancel requests included), cancels, open, peak, bytes_to_server and bytes_to_client.
function Proxy:stats()
  local stats = {}
  for name, value in send(self, "stats"):gmatch "([%w_]+)=(%d+)" do
    stats[name] = tonumber(value)
  end
  return stats
end

function Proxy:stop()
  self.control:close()
  self.child:stop()
end

return proxy
