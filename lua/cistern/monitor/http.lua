-- The routes, as a function from a request to a response that any server can call.
local access = require "cistern.monitor.access"
local actions = require "cistern.monitor.actions"
local console = require "cistern.monitor.console"
local exact_json = require "cistern.values.json"
local exceptions = require "cistern.base.exceptions"
local expect = require "cistern.base.expect"
local json = require "cistern.output.json"
local prometheus = require "cistern.monitor.prometheus"
local schema = require "cistern.base.schema"
local status = require "cistern.monitor.status"
local tables = require "cistern.base.tables"
local unicode = require "cistern.output.unicode"

local protect, throw, try = exceptions.protect, exceptions.throw, exceptions.try

---@class cistern.MonitorRequest
---@field method? string "GET" by default
---@field path? string with its query string; the last segment names the route
---@field route? string in place of that segment
---@field headers? table<string, string|string[]> names in any letter case
---@field body? string|fun(): string? a function is called only for an allowed action, and gives nil if it is too large
---@field address? string the caller's, for the log

local http = { LONGEST_INPUT = 4096 }

local CONTENT_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
  .. "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
  .. "require-trusted-types-for 'script'"

local function respond(code, content_type, body, headers)
  headers = headers or {}
  headers["Content-Type"] = content_type
  headers["Cache-Control"], headers["X-Content-Type-Options"] = "no-store", "nosniff"
  return code, headers, body
end

local function respond_json(code, value, headers)
  return respond(code, "application/json", json.encode(value) .. "\n", headers)
end

local function refuse(code, message, headers)
  return respond_json(code, { error = unicode.valid(message) }, headers)
end

local function unauthorized(message)
  return refuse(401, message, { ["WWW-Authenticate"] = 'Bearer realm="cistern"' })
end

local function unescape(escaped)
  return (
    escaped:gsub("+", " "):gsub("%%(%x%x)", function(hex)
      return string.char(tonumber(hex, 16))
    end)
  )
end

local function add_field(fields, name, value)
  fields[name] = fields[name] ~= nil and throw("'%s' is given twice", name) or value
end

local function read_form(form, fields)
  if form:gsub("%%%x%x", ""):find("%", 1, true) then
    throw "a %% must be followed by two hexadecimal digits"
  end
  for pair in form:gmatch "[^&]+" do
    local name, value = pair:match "^([^=]*)=?(.*)$"
    add_field(fields, unescape(name), unescape(value))
  end
  return fields
end

-- By its look, since `curl -d` calls JSON a form.
local function read_body(body, fields)
  if not body:find '^%s*[%[{"]' then
    return read_form(body:gsub("\r?\n$", ""), fields)
  end
  local decoded, object = pcall(exact_json.decode, body)
  if not decoded or not body:find "^%s*{" then
    throw("the body is not a JSON object%s", decoded and "" or ": " .. object)
  end
  for name, value in pairs(object) do
    add_field(fields, name, value)
  end
  return fields
end

local function headers_of(request)
  local found = {}
  for name, value in pairs(request.headers or {}) do
    found[name:lower()] = type(value) == "table" and table.concat(value, ",") or value
  end
  return found
end

local function given_token(request)
  local found = headers_of(request)
  local scheme, credentials = (found.authorization or ""):match "^(%a+) +(%S+)"
  return found["x-cistern-token"] or scheme and scheme:lower() == "bearer" and credentials or nil
end

local number = schema.where("a number", function(value)
  return #value < 16 and value:find "^%d+%.?%d*$"
end, tonumber)

local flag = schema.where("1", function(value)
  return value == "1"
end, function()
  return true
end)

local READS = {}

function READS.console()
  return respond(200, "text/html; charset=utf-8", console, { ["Content-Security-Policy"] = CONTENT_POLICY })
end

function READS.metrics(query, reveal)
  local view = try(schema.read({ worker = number }, query, "metrics"))
  local metrics, missing = protect(prometheus, tables.merge(view, { reveal = reveal }))
  if not metrics then
    return refuse(404, missing)
  end
  return respond(200, "text/plain; version=0.0.4; charset=utf-8", metrics)
end

function READS.status(query, reveal)
  local view = try(schema.read({ worker = number, since = number, runs = flag }, query, "status"))
  local document, missing =
    protect(status.document, tables.merge(view, { reveal = reveal, trusted = reveal and access.has_token() }))
  if not document then
    return refuse(404, missing)
  end
  document.actions = not access.has_token() and "off" or reveal and "allowed" or "locked"
  return respond_json(200, document)
end

function READS.ready()
  local report = status.readiness()
  return respond_json(report.ready and 200 or 503, report)
end

local function act(action, request, query, has_token)
  if not access.has_token() then
    return refuse(
      403,
      'actions are off until a token is set: require("cistern.monitor").configure { token = ... }'
    )
  elseif not has_token then
    return unauthorized "an action needs the token, in the header 'Authorization: Bearer TOKEN'"
  end
  local body = request.body or ""
  if type(body) == "function" then
    body = body()
  end
  if not body or #body > http.LONGEST_INPUT then
    return refuse(413, ("the body is longer than %d bytes"):format(http.LONGEST_INPUT))
  end
  local report, message, code, details = actions.run(action, read_body(body, query), request.address)
  if report then
    return respond_json(200, report)
  elseif details and details.number then
    return respond_json(422, details)
  end
  return refuse(code == "invalid" and 400 or 503, message)
end

-- Nothing tells the console's own address from a route that is mistyped, but a browser wants the console either way.
-- Its page asks for the routes beside it, so it needs the slash.
local function lacks_slash(request, route)
  local is_read = (request.method or "GET") == "GET" or request.method == "HEAD"
  local wants_page = route == "cistern" or (headers_of(request).accept or ""):find("text/html", 1, true)
  return is_read and wants_page and not request.route and route:find "^[%w_~%%-][%w_~%%.-]*$"
end

-- Throws for a request that is malformed.
local function answer(request)
  local target, method = request.path or "/", request.method or "GET"
  if #target > http.LONGEST_INPUT then
    return refuse(414, ("the address is longer than %d bytes"):format(http.LONGEST_INPUT))
  end
  local path, query_text = target:match "^([^?]*)%??(.*)$"
  local route = request.route or ("/" .. path):match "^.*/(.*)$"
  route = route == "" and "console" or route
  local is_action = actions.FIELDS[route] ~= nil
  local is_known = is_action or READS[route]
  if not is_known and lacks_slash(request, route) then
    return respond(302, "text/plain", ("The console is at %s/\n"):format(route), { Location = route .. "/" })
  elseif not is_known then
    local reads, changes =
      table.concat(tables.keys(READS), ", "), table.concat(tables.keys(actions.FIELDS), ", ")
    return refuse(404, ("there is no route '%s': GET %s, or POST %s"):format(route, reads, changes))
  elseif is_action and method ~= "POST" then
    return refuse(405, route .. " needs POST", { Allow = "POST" })
  elseif not is_action and method ~= "GET" and method ~= "HEAD" then
    return refuse(405, route .. " needs GET", { Allow = "GET, HEAD" })
  end

  local query = read_form(query_text, {})
  local token = access.has_token() and given_token(request) or nil
  if token and not access.matches(token) then
    return unauthorized "the token is wrong"
  elseif is_action then
    return act(route, request, query, token)
  end
  return READS[route](query, token ~= nil or not access.has_token())
end

---@param request cistern.MonitorRequest
---@return integer status
---@return table<string, string> headers
---@return string body
function http.handle(request)
  expect(request, "table", "the request")
  local code, headers_or_message, body = protect(answer, request)
  if not code then
    return refuse(400, headers_or_message)
  end
  return code, headers_or_message, body
end

return http
