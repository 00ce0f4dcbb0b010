-- Throwaway PostgreSQL servers on loopback. Each is also a Database (database.lua) for the superuser `postgres`.

local Database = require "spec.support.database"
local eventually = require "spec.support.eventually"
local files = require "spec.support.files"
local process = require "spec.support.process"
local urls = require "socket.url"

local postgres = {}

local Server = setmetatable({}, Database)
Server.__index = Server

local DEFAULT_SETTINGS = {
  listen_addresses = "127.0.0.1",
  unix_socket_directories = "",
  max_connections = 100,
  shared_buffers = "32MB",
  dynamic_shared_memory_type = "mmap",
  fsync = "off",
  full_page_writes = "off",
  jit = "off",
  timezone = "UTC",
}

-- The superuser needs no password, and every other role does.
local DEFAULT_HBA = [[
host all postgres 127.0.0.1/32 trust
host replication postgres 127.0.0.1/32 trust
host all all 127.0.0.1/32 scram-sha-256
]]

local STOP_SIGNALS = { smart = "TERM", fast = "INT", immediate = "QUIT" }

local bindir, shared

--- The path of one of PostgreSQL's programs, such as "pgbench". PG_BINDIR chooses another installation.
function postgres.program(name)
  bindir = bindir or os.getenv "PG_BINDIR" or process.check({ "pg_config", "--bindir" }):match "[^\n]+"
  return bindir .. "/" .. name
end

local function write_settings(server, changes)
  for name, value in pairs(changes) do
    server.settings[name] = value
  end
  local lines = {}
  for name, value in pairs(server.settings) do
    lines[#lines + 1] = ("%s = '%s'\n"):format(name, (tostring(value):gsub("'", "''")))
  end
  files.write(server.directory .. "/postgresql.conf", table.concat(lines))
end

local function make_certificate(server)
  server.certificate = server.directory .. "/server.crt"
  -- stylua: ignore
  process.check {
    "openssl", "req", "-x509", "-nodes", "-days", "2", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1",
    "-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost", "-keyout", "server.key", "-out", "server.crt",
    directory = server.directory, user = process.server_user,
  }
  server.settings.ssl = "on"
end

local function new_server()
  return Database.new({
    host = "127.0.0.1",
    port = process.free_port(),
    user = "postgres",
    database = "postgres",
    directory = process.directory("postgres", process.server_user),
  }, Server)
end

--- Starts a private server. Options: settings (for postgresql.conf), hba (the text of pg_hba.conf), and tls,
--- which gives it a self-signed certificate for the name "localhost" alone, at server.certificate.
function postgres.start(options)
  options = options or {}
  local server = new_server()
  -- stylua: ignore
  process.check {
    postgres.program "initdb", "--no-sync", "--no-locale", "--encoding=UTF8", "--auth=trust", "--username=postgres",
    server.directory, user = process.server_user,
  }
  server.settings = { port = server.port }
  if options.tls then
    make_certificate(server)
  end
  write_settings(server, DEFAULT_SETTINGS)
  write_settings(server, options.settings or {})
  files.write(server.directory .. "/pg_hba.conf", options.hba or DEFAULT_HBA)
  server:start()
  return server
end

--- The empty database that the runner made for this spec file; without the runner, a private server.
--- Other specs use the same server meanwhile: roles, settings and restarts need a private one.
function postgres.shared()
  local url = os.getenv "CISTERN_TEST_URL"
  if url and not shared then
    local parts = urls.parse(url)
    shared = Database.new {
      host = parts.host,
      port = tonumber(parts.port),
      user = parts.user,
      database = parts.path:sub(2),
    }
  end
  shared = shared or postgres.start()
  return shared
end

--- Starts a streaming standby of this server.
function Server:start_standby()
  local standby = new_server()
  -- stylua: ignore
  process.check {
    postgres.program "pg_basebackup", "--no-sync", "--checkpoint=fast", "--write-recovery-conf",
    "--dbname=" .. self.url, "--pgdata=" .. standby.directory, user = process.server_user,
  }
  process.check { "chmod", "700", standby.directory }
  standby.settings = {}
  write_settings(standby, self.settings)
  write_settings(standby, { port = standby.port })
  standby:start()
  return standby
end

function Server:start()
  self.child = process.spawn {
    postgres.program "postgres",
    "-D",
    self.directory,
    user = process.server_user,
    stop_signal = STOP_SIGNALS.immediate,
  }
  self.child:await(function()
    return self:log():find "database system is ready to accept"
  end)
end

--- `mode` is "fast" (the default), "smart" or "immediate", as for pg_ctl.
function Server:stop(mode)
  self.child:stop(STOP_SIGNALS[mode or "fast"])
end

--- Restarts on the same port, optionally with changed settings.
function Server:restart(settings)
  self:stop()
  write_settings(self, settings or {})
  self:start()
end

--- Changes settings without a restart. New sessions have them when this returns.
function Server:configure(settings)
  local loaded_at = self:value "select pg_conf_load_time()"
  write_settings(self, settings)
  self.child:signal "HUP"
  eventually(function()
    return self:value "select pg_conf_load_time()" ~= loaded_at
  end)
end

--- What the server has logged since it last started.
function Server:log()
  return self.child:errors()
end

return postgres
