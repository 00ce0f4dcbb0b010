-- Events as JSON lines, in nginx's error log or in a file.
local core = require "cistern.core"
local expect = require "cistern.base.expect"
local fail = require "cistern.base.fail"
local json = require "cistern.output.json"
local schema = require "cistern.base.schema"
local tables = require "cistern.base.tables"
local write_to_log = require "cistern.output.log"

local logger = {}

local DEFAULT_RATE = 20

-- The events that are logged by default, with their levels. Any other is "info".
local POOL_EVENTS = {
  down = "error",
  policy_error = "error",
  connect_error = "warn",
  timeout = "warn",
  rejected = "warn",
  leak = "warn",
  slow_query = "warn",
  violation = "warn",
  action = "warn",
  up = "warn",
  replica = "warn",
  resize = "notice",
  policy_log = "notice",
  connect = "info",
  disconnect = "info",
}
local WORKER_EVENTS = { task_failed = "error", rejected = "warn", resize = "notice", replaced = "info" }
local LEVELS = tables.merge(POOL_EVENTS, WORKER_EVENTS)

local function log(write, event, suppressed)
  local record = { level = LEVELS[event.event] or "info", suppressed = suppressed }
  for name, value in pairs(event) do
    local kind = type(value)
    if record[name] == nil and (kind == "string" or kind == "number" or kind == "boolean") then
      record[name] = value
    end
  end
  write(json.encode(json.tidy(record)), record.level)
end

---An action is logged whether or not a logger was set up.
---@param order cistern.Order
function logger.action(order)
  local event = tables.pick(order, { "time", "pool", "action", "summary", "scope", "by", "reason" })
  event.event = "action"
  log(write_to_log, event)
end

local function writer(to)
  if to == nil or type(to) == "function" then
    return to or write_to_log
  end
  local file, problem = to, nil
  if type(to) == "string" then
    file, problem = io.open(to, "a")
  end
  if io.type(file) ~= "file" then
    return nil, problem or "it must be a path, an open file or a function"
  end
  -- One write for each line, so that the lines of several workers do not mix.
  return function(line)
    assert(file:write(line .. "\n"))
    assert(file:flush())
  end
end

-- Overload brings thousands of refusals a second, and logging them all would add to it.
local function limited(write, rate)
  local since, written, suppressed = -math.huge, 0, nil
  return function(event)
    if core.now() - since >= 1 then
      since, written = core.now(), 0
    end
    written = written + 1
    if written > rate then
      suppressed = (suppressed or 0) + 1
    else
      log(write, event, suppressed)
      suppressed = nil
    end
  end
end

local OPTIONS = {
  to = schema.any,
  events = schema.where('a list of names, such as { "resize", "leak" }', function(value)
    return type(value) == "table" and value[1]
  end),
  rate = schema.unless(false, schema.number(1, nil, "a number of lines a second, from 1")),
}

---Logs the events of a pool or a worker pool.
---@param source cistern.Pool|cistern.Workers
---@param given? { to?: string|file*|fun(line: string, level: string), events?: string[], rate?: number }
---@return function? stop
---@return string? message
---@return string? code
---@return table? details
function logger.attach(source, given)
  expect(source, "table", "the pool")
  expect(given or {}, "table", "the options")
  local options, message, code, details = schema.read(OPTIONS, given or {}, "log")
  if not options then
    return nil, message, code, details
  end
  local write, problem = writer(options.to)
  if not write then
    return fail("invalid", "cannot log to that: %s", problem)
  end

  local handlers = {}
  local function stop()
    for name, handler in pairs(handlers) do
      source:off(name, handler)
    end
  end
  for _, name in ipairs(options.events or tables.keys(source["submit"] and WORKER_EVENTS or POOL_EVENTS)) do
    if not handlers[name] and not (name == "action" and write == write_to_log) then
      handlers[name] = limited(write, options.rate or DEFAULT_RATE)
      local ok
      ok, message, code, details = source:on(name, handlers[name])
      if not ok then
        stop()
        return nil, message, code, details
      end
    end
  end
  return stop
end

return logger
