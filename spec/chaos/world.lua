-- The servers of a run: PostgreSQL, a proxy in front of it, and two nginx servers behind that.

local lfs = require "lfs"
local nginx = require "spec.support.nginx"
local paths = require "spec.support.paths"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local proxies = require "spec.support.proxy"

local World = {}
World.__index = World

local DATABASE = {
  max_connections = 250,
  max_wal_size = "64MB",
  min_wal_size = "32MB",
  -- A backend whose client is gone gives up its locks, even if the cancel was lost with the network.
  client_connection_check_interval = 500,
  log_min_messages = "log",
  log_min_error_statement = "panic",
}

local HANDLERS = {
  places = { "job", "nap" },
  leaving = { "follow", "after_task", "after_subrequest" },
  operator = { "kill", "resize", "leave", "inspect", "collect" },
}

local REDIRECTS = [[
  location = /detour { content_by_lua_block { ngx.exec "/nap" } }
  location @follow { content_by_lua_block { LEAVING.follow() } }
  location = /hold { error_page 418 = /follow; content_by_lua_block { LEAVING.hold() } }
  location = /hold_in_rewrite { rewrite_by_lua_block { LEAVING.hold() } }
  location = /hold_in_access { access_by_lua_block { LEAVING.hold() } content_by_lua_block { LEAVING.follow() } }
]]

-- Lua that makes `require` find cistern in the given checkout and build.
local function choose_build(self, runtime)
  local module = ("%s/%s/cistern/core.so"):format(self.build, runtime)
  assert(lfs.attributes(module), module .. " has not been built")
  local path = ("@/lua/?.lua;@/lua/?/init.lua;"):gsub("@", { ["@"] = self.checkout })
  local CHOOSE = "package.path, package.cpath = %q .. package.path, %q .. package.cpath\n"
  return CHOOSE:format(path, ("%s/%s/?.so;"):format(self.build, runtime))
end

local function start_server(self)
  local locations = {}
  for module, names in pairs(HANDLERS) do
    for _, name in ipairs(names) do
      locations["/" .. name] = ("require('spec.chaos.app.%s').%s()"):format(module, name)
    end
  end
  local OPEN = "require('spec.chaos.app').open(%q, { 'bank', 'narrow', 'fleet' }, %q)"
  return nginx.start {
    workers = 2,
    -- glibc then scribbles on freed memory, so that a use of it crashes in nginx's own code too.
    env = { MALLOC_PERTURB_ = "165" },
    http = "lua_check_client_abort on; lua_http10_buffering off;",
    init = choose_build(self, "luajit") .. OPEN:format(self.proxy.url, self.policy),
    init_worker = "require('cistern').start()",
    locations = locations,
    server = REDIRECTS:gsub("LEAVING", "require('spec.chaos.app.leaving')"),
  }
end

function World:spawn_script(job)
  local script = paths.root .. "/spec/chaos/app/script.lua"
  return process.spawn(
    process.lua { runtime = "lua5.4", "-e", choose_build(self, "lua5.4"), script, self.proxy.url, job }
  )
end

--- `options.checkout` and `options.build` name another cistern than this one.
return function(options, schema)
  local self =
    setmetatable({ checkout = options.checkout or paths.root, build = options.build or paths.build }, World)
  self.policy = process.file("policy.lua", "return function() end")
  self.database = postgres.start { settings = DATABASE }
  self.database:sql(schema)
  self.round_trip = 0.0005
  self.proxy = proxies.start(self.database, { round_trip = self.round_trip })
  -- The steady one is never reloaded, so that a leak in its workers has the whole run to show.
  self.reloaded, self.steady = start_server(self), start_server(self)
  self.servers = { self.reloaded, self.steady }
  return self
end
