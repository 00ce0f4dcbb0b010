-- A throwaway PgBouncer in front of a Database. It is a Database itself.

local Database = require "spec.support.database"
local files = require "spec.support.files"
local process = require "spec.support.process"

local pgbouncer = {}

local Bouncer = setmetatable({}, Database)
Bouncer.__index = Bouncer

--- `settings` go in pgbouncer.ini. The pool mode is "transaction" unless they say otherwise.
--- `extra` is added to the line that names the server.
function pgbouncer.start(database, settings, extra)
  local port = process.free_port()
  local directory = process.directory("pgbouncer", process.server_user)
  local lines = {
    "[databases]",
    ("* = host=%s port=%d %s"):format(database.host, database.port, extra or ""),
    "[pgbouncer]",
    "listen_addr = 127.0.0.1",
    "listen_port = " .. port,
    "unix_socket_dir =",
    "auth_type = trust",
    "auth_file = " .. files.write(directory .. "/users", ('"%s" ""\n'):format(database.user)),
    "pool_mode = transaction",
    "max_client_conn = 2000",
  }
  for name, value in pairs(settings or {}) do
    lines[#lines + 1] = name .. " = " .. value
  end
  local child = process.spawn {
    os.getenv "PGBOUNCER" or "pgbouncer",
    files.write(directory .. "/pgbouncer.ini", table.concat(lines, "\n") .. "\n"),
    env = { PATH = os.getenv "PATH" .. ":/usr/sbin" },
    user = process.server_user,
    stop_signal = "QUIT",
  }
  child:await(function()
    return child:errors():find "process up"
  end)
  return Database.new(
    { host = "127.0.0.1", port = port, user = database.user, database = database.database, child = child },
    Bouncer
  )
end

function Bouncer:stop()
  self.child:stop()
end

return pgbouncer
