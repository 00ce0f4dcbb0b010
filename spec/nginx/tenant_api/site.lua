-- examples/tenant-api, set up by the commands of its README in a copy of the checkout, with a server of its own.
local Database = require "spec.support.database"
local files = require "spec.support.files"
local http = require "spec.support.http"
local paths = require "spec.support.paths"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local EXAMPLE = paths.root .. "/examples/tenant-api"
local NGINX = os.getenv "NGINX" or "nginx"
local SEARCH_PATH = os.getenv "PATH" .. ":/usr/sbin"

local Site = {}
Site.__index = Site

local function replace(text, old, new)
  local changed, count = text:gsub(old:gsub("%p", "%%%0"), { [old] = new })
  assert(count > 0, "the example no longer has " .. old)
  return changed
end

---The README's first block of code that has these words.
function Site.block(words)
  for text in files.read(EXAMPLE .. "/README.md"):gmatch "```%l+\n(.-)```" do
    if text:find(words, 1, true) then
      return text
    end
  end
  error("the README has no block with " .. words)
end

---A command for `process` that runs a script with the README's variables.
function Site:shell(script)
  local preload = os.getenv "LD_PRELOAD"
  -- A sanitizer is only for the programs that load cistern.
  local functions = preload and ('migrator() { LD_PRELOAD="%s" lua5.4 "$@"; }\n'):format(preload) or ""
  script = preload and script:gsub("lua5%.4 ", "migrator ") or script
  local text = functions .. self.variables .. script:gsub("8080", tostring(self.port))
  return {
    "sh",
    "-ec",
    text,
    directory = self.root,
    env = { PATH = SEARCH_PATH, NGINX = false, no_proxy = "*" },
    merge = true,
  }
end

---Starts the README's last command, with a version or none.
function Site:migrate(version)
  return process.spawn(self:shell(replace(Site.block "migrate.lua\n", "\n", " " .. (version or ""))))
end

---Starts nginx, after the shell commands `before`.
function Site:serve(before)
  local line = replace(Site.block "nginx -p", "nginx -p", NGINX .. " -p")
  if process.run({ NGINX, "-V", env = { PATH = SEARCH_PATH } }).errors:find "openresty" then
    line = replace(line, "debian.conf", "nginx.conf")
  end
  local preload = ("LD_PRELOAD='%s' "):format(os.getenv "LD_PRELOAD" or "")
  self.nginx = process.spawn(self:shell((before or "") .. "\nexec env " .. preload .. line))
  self.nginx:await(function()
    return #process.children_of(self.nginx.pid) == 2 and http.request(self.url .. "/")
  end)
end

---Returns its token.
function Site:add_tenant(name)
  return self.database:value(("select add_tenant('%s')"):format(name))
end

---A request for `http`, from a line such as "GET /documents".
function Site:request(token, line, body)
  local method, path = line:match "^(%u+) (.*)$"
  return {
    url = self.url .. path,
    method = method,
    body = body,
    headers = { Authorization = token and "Bearer " .. token },
  }
end

---Leaves the schema at version 1.
function Site.start()
  local server = postgres.start()
  server:sql "create role you login createrole password 'mine'"
  server:sql "create database documents owner you"
  local self =
    setmetatable({ server = server, port = process.free_port(), root = process.directory "checkout" }, Site)
  self.url = "http://127.0.0.1:" .. self.port
  self.database =
    Database.new { host = server.host, port = server.port, user = "postgres", database = "documents" }
  self.variables =
    replace(replace(Site.block "export", "you@", "you:mine@"), "localhost", "127.0.0.1:" .. server.port)

  local copy =
    'mkdir examples build; cp -r "$0" examples; ln -s "$1/lua" .; ln -s "$2/luajit" "$2/lua5.4" build'
  process.check { "sh", "-ec", copy, EXAMPLE, paths.root, paths.build, directory = self.root }
  local config = self.root .. "/examples/tenant-api/nginx.conf"
  -- As `nobody`, workers could not read a checkout in root's home.
  local user = process.server_user and "user root;\n" or ""
  files.write(config, user .. replace(files.read(config), "8080", tostring(self.port)))

  process.check(self:shell(Site.block "create role"))
  self:serve()
  return self
end

return Site
