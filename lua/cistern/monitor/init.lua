-- Seeing and steering the pools of a running server. In nginx, everything here covers all the workers.
local access = require "cistern.monitor.access"
local actions = require "cistern.monitor.actions"
local exceptions = require "cistern.base.exceptions"
local expect = require "cistern.base.expect"
local files = require "cistern.base.files"
local http = require "cistern.monitor.http"
local logger = require "cistern.monitor.logger"
local prometheus = require "cistern.monitor.prometheus"
local schema = require "cistern.base.schema"
local serve_session = require "cistern.monitor.session"
local status = require "cistern.monitor.status"

local ngx = rawget(_G, "ngx")

local monitor = { handle = http.handle, log = logger.attach }

-- Its message does not show the value, which is a secret.
local function token(_, value)
  if type(value) ~= "string" or not value:find "^[!-~]+$" then
    return nil, "token must be text that fits in a header: not empty, ASCII, and with no space"
  end
  return value
end

local OPTIONS = { token = schema.unless(false, token) }
local METRICS_VIEW = { worker = schema.any, reveal = schema.any }
local STATUS_VIEW = { worker = schema.any, reveal = schema.any, since = schema.any, runs = schema.any }

---Sets the token. Without one, actions are off.
---@param given { token?: string|false }
---@return true? ok
---@return string? message
---@return string? code
---@return table? details
function monitor.configure(given)
  expect(given, "table", "the options")
  local options, message, code, details = schema.read(OPTIONS, given, "monitor")
  if not options then
    return nil, message, code, details
  elseif options.token ~= nil then
    access.set_token(options.token or nil)
  end
  return true
end

local function show(render, readers, given)
  local view = exceptions.try(schema.read(readers, given or {}, "monitor"))
  view.trusted = view.reveal == true
  view.reveal = view.trusted or not access.has_token()
  return render(view)
end

---The metrics of every pool, in Prometheus's text format.
---@param view? cistern.MonitorView
---@return string? text
---@return string? message
---@return string? code
---@return table? details
function monitor.prometheus(view)
  return exceptions.protect(show, prometheus, METRICS_VIEW, view)
end

---What the route `status` gives, as a table.
---@param view? cistern.MonitorView
---@return table? status
---@return string? message
---@return string? code
---@return table? details
function monitor.status(view)
  return exceptions.protect(show, status.document, STATUS_VIEW, view)
end

---Whether every worker has warmed up once. The database's health is in the report, and does not count.
---@return boolean ready
---@return table report
function monitor.ready()
  local report = status.readiness()
  return report.ready, report
end

---Carries out an action in every worker, as its route does. The program needs no token.
---@param action "override"|"end_override"|"pause"|"resume"|"kill"|"reload_policy"|"set_params"|"reset_params"
---@param fields? table
---@return table? report
---@return string? message
---@return string? code
---@return table? details
function monitor.act(action, fields)
  expect(action, "string", "the action")
  expect(fields or {}, "table", "the fields")
  return actions.run(action, fields or {})
end

local function read_body()
  if (tonumber(ngx.var.http_content_length) or 0) > http.LONGEST_INPUT then
    return nil
  end
  ngx.req.read_body()
  local path = ngx.req.get_body_file()
  return path and assert(files.read(path, http.LONGEST_INPUT + 1)) or ngx.req.get_body_data() or ""
end

---Answers the current request in nginx. In the stream block, it reads an HTTP request from the session.
---@param route? "console"|"metrics"|"status"|"ready" by default, the last segment of the path
function monitor.serve(route)
  if ngx.config.subsystem == "stream" then
    return serve_session(route)
  end
  local code, headers, body = http.handle {
    method = ngx.req.get_method(),
    path = ngx.var.request_uri,
    route = route,
    headers = {
      accept = ngx.var.http_accept,
      authorization = ngx.var.http_authorization,
      ["x-cistern-token"] = ngx.var.http_x_cistern_token,
    },
    body = read_body,
    address = ngx.var.remote_addr,
  }
  ngx.status = code
  for name, value in pairs(headers) do
    ngx.header[name] = value
  end
  ngx.header["Content-Length"] = #body
  ngx.print(body)
end

return monitor
