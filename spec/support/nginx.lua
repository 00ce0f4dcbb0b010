-- Throwaway nginx servers, with the stock Lua module and the working copy of cistern.

local cjson = require "cjson"
local eventually = require "spec.support.eventually"
local files = require "spec.support.files"
local http = require "spec.support.http"
local paths = require "spec.support.paths"
local process = require "spec.support.process"
local socket = require "socket"

local nginx = {}

local Server = {}
Server.__index = Server

local MAIN = [[
${modules}
${user}
daemon off;
worker_processes ${workers};
pid nginx.pid;
error_log stderr notice;
${env}
${main}
events { worker_connections ${connections}; }
${stream}
]]

local HTTP = [[
http {
  access_log off;
  client_body_temp_path temp;
  proxy_temp_path temp;
  fastcgi_temp_path temp;
  uwsgi_temp_path temp;
  scgi_temp_path temp;
  lua_package_path "${prefix}/?.lua;${lua_path}";
  lua_package_cpath "${lua_cpath}";
  ${init}
  ${init_worker}
  ${http}
  server {
    listen 127.0.0.1:${port} backlog=4096 reuseport;
    add_header X-Worker $pid always;
    location = /_ready { return 204; }
    ${locations}
    ${server}
  }
}
]]

local STREAM = [[
stream {
  lua_package_path "${prefix}/?.lua;${lua_path}";
  lua_package_cpath "${lua_cpath}";
  ${init}
  ${init_worker}
  ${directives}
  ${servers}
}
]]

local PROGRAM = os.getenv "NGINX" or "nginx"
local SEARCH_PATH = os.getenv "PATH" .. ":/usr/sbin"

local function run_program(...)
  return process.run({ env = { PATH = SEARCH_PATH, NGINX = false }, PROGRAM, ... }).errors
end

local function describe_build()
  nginx.build = nginx.build or run_program "-V"
  return nginx.build
end

-- OpenResty has the Lua module built in.
local function load_modules()
  local build = describe_build()
  if build:find "openresty" then
    return ""
  end
  local directory = build:match "%-%-modules%-path=(%S+)" or "modules"
  return ("load_module %s/ndk_http_module.so;\nload_module %s/ngx_http_lua_module.so;"):format(
    directory,
    directory
  )
end

--- Why this nginx cannot run a spec, or nil if it can. `need` is "openresty", for its patches and commands;
--- "stream", for that block's Lua module; or the name of a directive of the http block.
function nginx.lacks(need)
  if need == "openresty" then
    return not describe_build():find "openresty" and "this nginx is not OpenResty" or nil
  end
  local block = need == "stream" and "stream { lua_code_cache; }" or ("http { %s; }"):format(need)
  local config = process.file("nginx.conf", ("%s\nevents {} %s"):format(load_modules(), block))
  local said = run_program("-t", "-e", "stderr", "-c", config)
  local missing = need == "stream" and "Lua module for stream" or need
  return said:find "unknown directive" and "this nginx has no " .. missing or nil
end

--- The path of one of OpenResty's commands, such as resty.
function nginx.command(name)
  return describe_build():match "%-%-prefix=(%S+)/nginx" .. "/bin/" .. name
end

local function lua_block(phase, code)
  return code and ("%s_by_lua_block {\n%s\n}"):format(phase, code) or ""
end

-- These come after the server's own paths, so its lua-resty-core and cjson are still the ones that it loads.
local function borrowed(options, kind)
  local command =
    { "luajit", "-e", ("io.write(package.%s)"):format(kind), env = { LUA_PATH = false, LUA_CPATH = false } }
  return options.test_modules and process.check(command) or ""
end

local function fill(template, values)
  return (template:gsub("%${([%w_]+)}", values))
end

local function stream_block(self, values)
  local stream, servers = self.options.stream, {}
  for name, directives in pairs(stream.servers or {}) do
    self.ports[name] = self.ports[name] or process.free_port()
    local flags = directives:find "ssl_certificate " and " ssl" or ""
    servers[#servers + 1] = ("server { listen 127.0.0.1:%d reuseport%s; %s }"):format(
      self.ports[name],
      flags,
      directives
    )
  end
  return fill(STREAM, {
    prefix = values.prefix,
    lua_path = values.lua_path,
    lua_cpath = values.lua_cpath,
    init = lua_block("init", stream.init),
    init_worker = lua_block("init_worker", stream.init_worker),
    directives = stream.directives or "",
    servers = table.concat(servers, "\n"),
  })
end

local function write_config(self)
  local options, env, locations = self.options, {}, {}
  for name in pairs(options.env or {}) do
    env[#env + 1] = ("env %s;"):format(name)
  end
  for path, code in pairs(options.locations or {}) do
    locations[#locations + 1] = ("location = %s { %s }"):format(path, lua_block("content", code))
  end
  for name, text in pairs(options.files or {}) do
    files.write(self.prefix .. "/" .. name, text)
  end
  local values = {
    modules = load_modules(),
    -- As `nobody`, workers could not read a checkout in root's home.
    user = process.server_user and "user root;" or "",
    workers = options.workers or 1,
    connections = options.connections or 4096,
    env = table.concat(env, "\n"),
    main = options.main or "",
    prefix = self.prefix,
    lua_path = (options.lua_path and options.lua_path .. ";" or "")
      .. paths.lua_path
      .. borrowed(options, "path"),
    lua_cpath = (options.lua_cpath and options.lua_cpath .. ";" or "")
      .. paths.lua_cpath "luajit"
      .. borrowed(options, "cpath"),
    init = lua_block("init", options.init),
    init_worker = lua_block("init_worker", options.init_worker),
    http = options.http or "",
    port = self.port,
    locations = table.concat(locations, "\n"),
    server = options.server or "",
  }
  values.stream = options.stream and stream_block(self, values) or ""
  local template = options.config or options.http == false and MAIN or MAIN .. HTTP
  files.write(self.prefix .. "/nginx.conf", fill(template, values))
end

--- Starts nginx, or raises with its log. The server has the fields url, port and prefix. Options:
---   port                a free one by default
---   workers             1 by default
---   connections         for each worker, to clients and to servers; 4096 by default
---   init, init_worker   Lua for those phases
---   locations           { ["/path"] = "Lua for the content phase" }
---   main, http, server  more directives for those blocks; http = false leaves that block out
---   stream              { init, init_worker, directives, servers = { name = "directives" } }; see `ports` and `dial`
---   helpers             how many processes it has besides the workers, such as the privileged agent
---   env                 { NAME = value }, passed on to the workers
---   master_env          the same, for the master alone
---   files               { name = text }, written to the prefix, where `require` also looks
---   lua_path, lua_cpath more places for `require`
---   test_modules        true lets `require` find the system's modules, such as luassert, in any nginx
---   config              a whole template in place of MAIN and HTTP
function nginx.start(options)
  local self =
    setmetatable({ options = options, ports = {}, port = options.port or process.free_port() }, Server)
  self.prefix, self.url = process.directory "nginx", "http://127.0.0.1:" .. self.port
  write_config(self)
  local env = { PATH = SEARCH_PATH, NGINX = false, LUA_PATH = false, LUA_CPATH = false }
  env.LD_PRELOAD = os.getenv "LD_PRELOAD"
  for _, variables in ipairs { options.master_env or {}, options.env or {} } do
    for name, value in pairs(variables) do
      env[name] = value
    end
  end
  self.child = process.spawn { PROGRAM, "-p", self.prefix, "-c", "nginx.conf", "-e", "stderr", env = env }
  local workers = (options.main or ""):find "master_process off" and 0 or options.workers or 1
  self.child:await(function()
    return #self:workers() == workers + (options.helpers or 0)
      and (options.http == false or self:get "/_ready")
  end)
  return self
end

--- See http.lua for the optional `request` and for the response. Its header x-worker is the worker's pid.
function Server:send(path, request)
  local whole = { url = self.url .. path }
  for name, value in pairs(request or {}) do
    whole[name] = value
  end
  return http.send(whole)
end

function Server:get(path, request)
  return self:send(path, request):response()
end

--- The body of a response that must have status 200.
function Server:text(path, request)
  local response = self:get(path, request)
  if response.status ~= 200 then
    error(("%s gave status %d\n%s"):format(path, response.status, table.remove(self:problems()) or ""), 2)
  end
  return response.body
end

function Server:json(path, request)
  return cjson.decode(self:text(path, request))
end

--- Connects to one of the stream block's servers, and returns the socket.
function Server:dial(name)
  local connection = assert(socket.tcp4())
  connection:settimeout(30)
  assert(connection:connect("127.0.0.1", self.ports[name]))
  return connection
end

--- Repeats a request until every worker has answered it. Returns their responses by pid.
function Server:from_each_worker(path)
  local responses, missing = {}, #self:workers()
  eventually(function()
    local response = self:get(path)
    local pid = tonumber(response.headers["x-worker"])
    missing = missing - (responses[pid] and 0 or 1)
    responses[pid] = responses[pid] or response
    return missing == 0
  end)
  return responses
end

--- The pids of the workers, draining ones included.
function Server:workers()
  return process.children_of(self.child.pid)
end

--- Asks for a reload, optionally with some options replaced, and does not wait.
function Server:send_reload(changes)
  for name, value in pairs(changes or {}) do
    self.options[name] = value
  end
  write_config(self)
  self.child:signal "HUP"
end

--- Reloads, and returns once the old workers have stopped accepting; they may still be draining.
function Server:reload(changes)
  local old_workers = self:workers()
  self:send_reload(changes)
  for _, pid in ipairs(old_workers) do
    eventually(function()
      return self:log():find(("%d#%%d+: gracefully shutting down"):format(pid)), self:log()
    end, { what = "nginx to reload" })
  end
end

function Server:log()
  return self.child:errors()
end

--- The lines of the log at level error or worse, a worker's crash among them.
function Server:problems()
  assert(self.options.config or self:log():find "%[notice%]", "nginx's log is not being read")
  local found = {}
  for line in self:log():gmatch "[^\n]+" do
    local level = line:match "%[(%l+)%]"
    if level == "error" or level == "crit" or level == "alert" or level == "emerg" then
      found[#found + 1] = line
    end
  end
  return found
end

--- Stops at once, or with "QUIT" gracefully. Returns the exit status.
function Server:stop(signal)
  return self.child:stop(signal)
end

return nginx
