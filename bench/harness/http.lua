-- An HTTP/1.1 client for a server on loopback. It yields inside a cqueues loop, and blocks elsewhere.
local socket = require "cqueues.socket"

local http = {}

---@class bench.Request
---@field path string
---@field method string? "GET" by default
---@field body string? sent as a form

---@class bench.Response
---@field status integer
---@field headers table<string, string> by lower-case name
---@field body string

local TIMEOUT = 10

local function connect(port, timeout)
  local connection = socket.connect { host = "127.0.0.1", port = port, nodelay = true }
  connection:setmode("b", "bf")
  connection:settimeout(timeout or TIMEOUT)
  connection:onerror(function(_, _, errno)
    return errno
  end)
  return connection
end

local function encode(request)
  local lines = { ("%s %s HTTP/1.1\r\nHost: localhost"):format(request.method or "GET", request.path) }
  if request.body then
    lines[#lines + 1] = "Content-Type: application/x-www-form-urlencoded\r\nContent-Length: " .. #request.body
  end
  return table.concat(lines, "\r\n") .. "\r\n\r\n" .. (request.body or "")
end

local function read_exactly(connection, size)
  local data = size == 0 and "" or connection:read(size)
  return data and #data == size and data or nil
end

local function read_chunks(connection)
  local chunks = {}
  repeat
    local size = tonumber((connection:read("*l") or ""):match("^%x*"), 16)
    local chunk = size and read_exactly(connection, size + 2)
    if not chunk then
      return nil
    end
    chunks[#chunks + 1] = chunk:sub(1, size)
  until size == 0
  return table.concat(chunks)
end

local function exchange(connection, request)
  if not (connection:write(encode(request)) and connection:flush()) then
    return nil
  end
  local status = (connection:read("*l") or ""):match("^HTTP/1%.1 (%d%d%d)")
  if not status then
    return nil
  end
  local headers = {}
  for line in connection:lines("*l") do
    local name, value = line:match("^([^:]+): *(.-)\r$")
    if not name then
      break
    end
    headers[name:lower()] = value
  end
  local body
  if headers["transfer-encoding"] then
    body = read_chunks(connection)
  else
    body = read_exactly(connection, tonumber(headers["content-length"]) or 0)
  end
  return body and { status = tonumber(status), headers = headers, body = body }
end

---One request on a connection of its own.
---@param port integer
---@param request bench.Request
---@param timeout number? 10 s by default
---@return bench.Response? nil if it was lost
function http.fetch(port, request, timeout)
  local connection = connect(port, timeout)
  local response = exchange(connection, request)
  connection:close()
  return response
end

---@class bench.Client
local Client = {}
Client.__index = Client

---A client for any number of requests at once, which keeps its connections and uses them in turn.
---@param port integer
---@param options { timeout: number?, connections: integer? } it opens that many before it uses one again
---@return bench.Client
function http.client(port, options)
  local client = { port = port, timeout = options.timeout, idle = {}, first = 1, last = 0 }
  client.unopened = options.connections or 0
  return setmetatable(client, Client)
end

function Client:take()
  if self.unopened > 0 or self.first > self.last then
    self.unopened = self.unopened - 1
    return connect(self.port, self.timeout)
  end
  local connection = self.idle[self.first]
  self.idle[self.first], self.first = nil, self.first + 1
  return connection
end

---@param request bench.Request
---@return bench.Response? nil if it was lost
function Client:fetch(request)
  local connection = self:take()
  local response = exchange(connection, request)
  if response and response.headers.connection ~= "close" then
    self.last = self.last + 1
    self.idle[self.last] = connection
  else
    connection:close()
  end
  return response
end

function Client:close()
  for index = self.first, self.last do
    self.idle[index]:close()
  end
  self.idle, self.first = {}, self.last + 1
end

return http
