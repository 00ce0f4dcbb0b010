-- A small blocking HTTP client. Sending and reading are separate steps, so many requests can be in flight.
--
-- A request is a URL, or { url, method = "GET", headers = {}, body = "", timeout = 30 }.
-- A response is { status, headers (with lower-case names), body }. A failure raises.

local socket = require "socket"
local urls = require "socket.url"

local http = {}

local Pending = {}
Pending.__index = Pending

--- Sends a request and returns at once, with an object that has :response() and :abort().
function http.send(request)
  request = type(request) == "string" and { url = request } or request
  local url, body = urls.parse(request.url), request.body or ""
  local target = (url.path or "/") .. (url.query and "?" .. url.query or "")
  -- HTTP/1.0 has no chunks, and the response ends with the connection.
  local lines = { ("%s %s HTTP/1.0"):format(request.method or "GET", target), "Content-Length: " .. #body }
  local headers = { Host = url.authority }
  for name, value in pairs(request.headers or {}) do
    headers[name] = value
  end
  for name, value in pairs(headers) do
    lines[#lines + 1] = name .. ": " .. value
  end
  local connection = assert(socket.tcp4())
  connection:settimeout(request.timeout or 30)
  assert(connection:connect(url.host, url.port))
  assert(connection:send(table.concat(lines, "\r\n") .. "\r\n\r\n" .. body))
  return setmetatable({ connection = connection, url = request.url }, Pending)
end

function Pending:response()
  local text, problem = self.connection:receive "*a"
  self.connection:close()
  local status, head, body = (text or ""):match "^HTTP/1%.%d (%d+)(.-)\r\n\r\n(.*)$"
  if not status then
    error(("no response from %s: %s"):format(self.url, problem or text), 2)
  end
  local headers = {}
  for name, value in head:gmatch "\r\n([^:]+): *([^\r]*)" do
    headers[name:lower()] = value
  end
  return { status = tonumber(status), headers = headers, body = body }
end

--- Hangs up, as a client that has lost patience does.
function Pending:abort()
  self.connection:close()
end

function http.request(request)
  return http.send(request):response()
end

--- Sends every request, calls `meanwhile` if it is given, then reads the responses and returns them in order.
function http.all(requests, meanwhile)
  local pending, responses = {}, {}
  for index, request in ipairs(requests) do
    pending[index] = http.send(request)
  end
  if meanwhile then
    meanwhile()
  end
  for index, request in ipairs(pending) do
    responses[index] = request:response()
  end
  return responses
end

return http
