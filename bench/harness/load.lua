-- An open-loop HTTP load generator for a server on loopback. Requests leave at the given rate whatever
-- the response time, and each is timed from the moment that it was due, so a stall cannot hide.
local cqueues = require "cqueues"
local socket = require "cqueues.socket"
local stats = require "bench.harness.stats"

local load = {}

---@class load.Request
---@field path string
---@field method string? "GET" by default
---@field body string? sent as a form
---@field group string? also counts the request in `groups[group]`

---@class load.Response
---@field status integer
---@field headers table<string, string> by lower-case name
---@field body string

---@class load.Options
---@field port integer
---@field seconds number how long requests arrive for
---@field rate number|fun(elapsed: number): number arrivals a second
---@field request load.Request|fun(index: integer, elapsed: number): load.Request
---@field on_response (fun(request: load.Request, response: load.Response?, latency: number))? nil if lost
---@field beside (fun(started: number))? runs in a coroutine of the same loop, and is waited for
---@field even boolean? evenly spaced arrivals, in place of random (Poisson) ones
---@field seed integer? seeds math.random, so that the same seed gives the same arrivals and requests
---@field timeout number? for each answer; 10 s by default

---@class load.Tally
---@field sent integer
---@field served integer answers with a 2xx status
---@field failed integer other answers, and requests that got none
---@field statuses table<integer|"lost", integer>
---@field p50 number? of served requests
---@field p99 number?

---@class load.Result: load.Tally
---@field seconds number until the last answer
---@field lag number the p99 of how late the generator sent; if it is large, the machine could not keep up
---@field groups table<string, load.Tally>

local STEP = 0.001 -- a changing rate is read at least this often

local function connect(port)
  local connection = socket.connect { host = "127.0.0.1", port = port, nodelay = true }
  connection:setmode("b", "bf")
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

---One request on a connection of its own. It yields inside a cqueues loop, and blocks elsewhere.
---@param port integer
---@param request load.Request
---@param timeout number?
---@return load.Response?
function load.fetch(port, request, timeout)
  local connection = connect(port)
  connection:settimeout(timeout or 10)
  local response = exchange(connection, request)
  connection:close()
  return response
end

local function new_tally()
  return { sent = 0, served = 0, failed = 0, statuses = {}, times = {} }
end

local function count(tally, status, latency)
  local outcome = status ~= "lost" and status < 300 and "served" or "failed"
  tally.sent = tally.sent + 1
  tally[outcome] = tally[outcome] + 1
  tally.times[#tally.times + 1] = outcome == "served" and latency or nil
  tally.statuses[status] = (tally.statuses[status] or 0) + 1
end

local function finish(tally)
  tally.p50 = stats.quantile(tally.times, 0.5)
  tally.p99 = stats.quantile(tally.times, 0.99)
  tally.times = nil
end

-- Yields the time of each arrival. A gap is one unit of rate × time, or a random amount with that mean.
local function arrivals(options)
  local at = 0
  return function()
    local gap = options.even and 1 or -math.log(1 - math.random())
    while at < options.seconds do
      local rate = type(options.rate) == "function" and options.rate(at) or options.rate
      if gap < rate * STEP then
        at = at + gap / rate
        return at < options.seconds and at or nil
      end
      gap, at = gap - rate * STEP, at + STEP
    end
  end
end

---Sends the load, and returns once every request has been answered or has timed out.
---@param options load.Options
---@return load.Result
function load.run(options)
  local loop, idle, lags, groups = cqueues.new(), {}, {}, {}
  local result = new_tally()
  math.randomseed(options.seed or 1)
  local started = cqueues.monotime()

  local function send(request, due)
    lags[#lags + 1] = cqueues.monotime() - due
    local connection = table.remove(idle) or connect(options.port)
    connection:settimeout(options.timeout or 10)
    local response = exchange(connection, request)
    local latency = cqueues.monotime() - due
    if response and response.headers.connection ~= "close" then
      idle[#idle + 1] = connection
    else
      connection:close()
    end
    local status = response and response.status or "lost"
    count(result, status, latency)
    if request.group then
      groups[request.group] = groups[request.group] or new_tally()
      count(groups[request.group], status, latency)
    end
    if options.on_response then
      options.on_response(request, response, latency)
    end
  end

  loop:wrap(function()
    local index = 0
    for at in arrivals(options) do
      local early = started + at - cqueues.monotime()
      if early > 0 then
        cqueues.sleep(early)
      end
      index = index + 1
      local request = type(options.request) == "function" and options.request(index, at) or options.request
      loop:wrap(send, request, started + at)
    end
  end)
  if options.beside then
    loop:wrap(options.beside, started)
  end
  local ok, problem = loop:loop()
  for _, connection in ipairs(idle) do
    connection:close()
  end
  if not ok then
    error(problem, 0)
  end

  assert(result.sent > 0, "no request was sent")
  finish(result)
  for _, tally in pairs(groups) do
    finish(tally)
  end
  result.seconds, result.groups = cqueues.monotime() - started, groups
  result.lag = stats.quantile(lags, 0.99)
  return result
end

return load
