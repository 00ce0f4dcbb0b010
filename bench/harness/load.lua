-- An open-loop load generator. Requests leave at the given rate whatever the response time, and each is
-- timed from the moment that it was due, so a stall cannot hide.
local cqueues = require "cqueues"
local http = require "bench.harness.http"
local stats = require "bench.harness.stats"

local load = {}

---@alias load.Rate number|fun(elapsed: number): number arrivals a second

---A bench.Request, or with `call` any table. One with a `group` is also counted in `groups[group]`.
---@alias load.Request table

---@class load.Stream
---@field rate load.Rate
---@field request load.Request|fun(index: integer, elapsed: number): load.Request

---@class load.Options: { [integer]: load.Stream } one stream's fields, or a list of streams to send together
---@field rate load.Rate?
---@field request (load.Request|fun(index: integer, elapsed: number): load.Request)?
---@field seconds number how long requests arrive for
---@field port integer? of the HTTP server on loopback
---@field call (fun(request: load.Request): boolean, string?)? in place of HTTP: whether it was served, or why not
---@field on_response (fun(request: load.Request, response: bench.Response?, latency: number, due: number))?
---@field beside (fun(started: number))? runs in a coroutine of the same loop, and is waited for
---@field even boolean? evenly spaced arrivals, in place of random (Poisson) ones
---@field seed integer? seeds math.random, so that the same seed gives the same arrivals and requests
---@field timeout number? for each answer; 10 s by default
---@field connections integer? the fewest to send on. nginx deals connections to its workers, not requests

---@class load.Tally
---@field sent integer
---@field served integer answers with a 2xx status
---@field failed integer other answers, and requests that got none
---@field statuses table<integer|string, integer> by HTTP status or "lost"; for calls, "served" or the reason
---@field p50 number? of served requests
---@field p99 number?

---@class load.Result: load.Tally
---@field seconds number until the last answer
---@field lag number the p99 of how late the generator sent; if it is large, the machine could not keep up
---@field groups table<string, load.Tally>

local STEP = 0.001 -- a changing rate is read at least this often

local function new_tally()
  return { sent = 0, served = 0, failed = 0, statuses = {}, times = {} }
end

local function count(tally, served, status, latency)
  local outcome = served and "served" or "failed"
  tally.sent = tally.sent + 1
  tally[outcome] = tally[outcome] + 1
  tally.times[#tally.times + 1] = served and latency or nil
  tally.statuses[status] = (tally.statuses[status] or 0) + 1
end

local function finish(tally)
  tally.p50 = stats.quantile(tally.times, 0.5)
  tally.p99 = stats.quantile(tally.times, 0.99)
  tally.times = nil
end

local function evaluate(value, ...)
  return type(value) == "function" and value(...) or value
end

local function total_rate(streams, at)
  local total = 0
  for _, stream in ipairs(streams) do
    total = total + evaluate(stream.rate, at)
  end
  return total
end

-- Yields the time of each arrival. A gap is one unit of rate × time, or a random amount with that mean.
local function arrivals(streams, options)
  local at = 0
  return function()
    local gap = options.even and 1 or -math.log(1 - math.random())
    while at < options.seconds do
      local read_at, rate = at, total_rate(streams, at)
      if gap < rate * STEP then
        at = at + gap / rate
        return at < options.seconds and at or nil, read_at
      end
      gap, at = gap - rate * STEP, at + STEP
    end
  end
end

-- Each stream is as likely as its share of the rate.
local function pick(streams, at)
  if #streams == 1 then
    return streams[1]
  end
  local left = math.random() * total_rate(streams, at)
  for index = 1, #streams - 1 do
    left = left - evaluate(streams[index].rate, at)
    if left < 0 then
      return streams[index]
    end
  end
  return streams[#streams]
end

---Sends the load, and returns once every request has been answered or has timed out.
---@param options load.Options
---@return load.Result
function load.run(options)
  local loop, lags, groups = cqueues.new(), {}, {}
  local streams = options[1] and options or { options }
  local client = options.port and http.client(options.port, options)
  local result = new_tally()
  math.randomseed(options.seed or 1)
  local started = cqueues.monotime()

  local function perform(request)
    if not client then
      local served, reason = options.call(request)
      return served, served and "served" or reason or "failed"
    end
    local response = client:fetch(request)
    return response and response.status < 300, response and response.status or "lost", response
  end

  local function send(request, due)
    lags[#lags + 1] = cqueues.monotime() - started - due
    local served, status, response = perform(request)
    local latency = cqueues.monotime() - started - due
    count(result, served, status, latency)
    if request.group then
      groups[request.group] = groups[request.group] or new_tally()
      count(groups[request.group], served, status, latency)
    end
    if options.on_response then
      options.on_response(request, response, latency, due)
    end
  end

  loop:wrap(function()
    local index = 0
    for at, rate_read_at in arrivals(streams, options) do
      local early = started + at - cqueues.monotime()
      if early > 0 then
        cqueues.sleep(early)
      end
      index = index + 1
      loop:wrap(send, evaluate(pick(streams, rate_read_at).request, index, at), at)
    end
  end)
  if options.beside then
    loop:wrap(options.beside, started)
  end
  local ok, problem = loop:loop()
  if client then
    client:close()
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
