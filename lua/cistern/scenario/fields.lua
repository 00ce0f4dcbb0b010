-- The fields that a scenario may have, each checked by itself. What they mean together is for the other modules.

local core = require "cistern.core"
local document = require "cistern.scenario.document"
local exceptions = require "cistern.base.exceptions"
local model = require "cistern.simulate.model"
local runs = require "cistern.simulate.runs"
local schema = require "cistern.base.schema"
local tables = require "cistern.base.tables"
local times = require "cistern.trace.times"
local zones = require "cistern.base.zone"

local fail = document.fail

local fields = {}

---One of `time`, `offset` and `is_peak`.
---@class cistern.scenario.Moment
---@field time? number on the wall clock, unless it is `zoned`
---@field zoned? boolean
---@field day_only? boolean
---@field offset? number seconds from the start
---@field is_peak? boolean

local LONGEST, MOST_KINDS, MOST_ITEMS = 93 * 86400, 256, 10000

-- A table whose values are all read. It keeps its lines.
local function table_of(wanted, read_item)
  return schema.of_type("table", wanted, function(given)
    local values = setmetatable({}, getmetatable(given))
    for count, key in ipairs(document.keys(given)) do
      local value, problem = read_item(key, given[key], count)
      values[key] = problem and fail(given, key, "%s", problem) or value
    end
    return values
  end)
end

local function record(readers, required)
  local read = table_of("a table", function(key, value)
    if type(key) ~= "string" then
      return nil, "this value needs a name, one of: " .. table.concat(tables.keys(readers), ", ")
    end
    local values, problem = schema.read(readers, { [key] = value })
    return values and values[key], problem
  end)
  return function(name, given)
    local values, problem = read(name, given)
    for _, key in ipairs(values and required or {}) do
      if values[key] == nil then
        fail(given, nil, "%s needs `%s`", name, key)
      end
    end
    return values, problem
  end
end

local function list_of(item_name, read, most)
  most = most or MOST_ITEMS
  return table_of("a list", function(key, value, count)
    if type(key) == "string" then
      return nil, ("this is a list, so %s goes in braces of its own, with no name"):format(item_name)
    elseif count > most then
      return nil, ("this list may have at most %d items"):format(most)
    end
    return read(item_name, value)
  end)
end

local NAME = schema.where("a name of 1 to 63 bytes", function(value)
  return type(value) == "string" and #value >= 1 and #value <= 63 and not value:find("\0", 1, true)
end)

local function map_of(example, most, read)
  return table_of("a table, as in " .. example, function(key, value, count)
    if type(key) ~= "string" then
      return nil, "this value needs a name, as in " .. example
    elseif count > most then
      return nil, ("there may be at most %d of these"):format(most)
    end
    local _, problem = NAME("the key", key)
    if problem then
      return nil, problem
    end
    return read(key, value)
  end)
end

local SPAN = schema.duration_within(0.001, LONGEST, "from 1ms to 93 days")
local HOLD = schema.duration_within(1e-6, 3600, "from a microsecond to an hour")
local UP_TO_AN_HOUR = schema.duration_within(0, 3600, "at most an hour")
local SHARE = schema.number(0, 1, "a share from 0 to 1")
local RATE = schema.number(0, 1e9, "requests a second, from 0 to 1e9")
local KEYS = schema.whole(1, 1e9)

local function moment(name, value)
  if type(value) == "string" and value:find "^%d%d%d%d%-" then
    return times.given_date(name, value)
  end
  local offset = value ~= "peak" and schema.duration(name, value)
  if value ~= "peak" and not offset then
    local wanted = 'a time from the start such as "5m", a date such as "2026-11-11 00:05", or "peak"'
    return nil, ("%s must be %s, not %s"):format(name, wanted, schema.show(value))
  end
  return { offset = offset or nil, is_peak = not offset }
end

local function zone(name, value)
  local text, problem = schema.text(name, value)
  if not text then
    return nil, problem
  end
  return zones.find(text)
end

local function as_text(name, value)
  return schema.where("a number, a string, true or false", function()
    return type(value) ~= "table" and not tostring(value):find("\0", 1, true)
  end, tostring)(name, value)
end

local function rule(client, given)
  return map_of("{ max = 2 }", MOST_ITEMS, function(key, value)
    local text, problem = as_text(key, value)
    return text, problem or select(2, core.options():set_client(client, key, text))
  end)("the rule for " .. client, given)
end

local function pool_option(name, value)
  if name == "clients" then
    return map_of("{ reports = { max = 2 } }", 1024, rule)(name, value)
  elseif name:find "^budget" then
    return nil, "give `budget` beside `pool`, as a number of connections"
  elseif runs.TARGET[name] then
    return nil, ("a simulated pool connects to nothing, so it has no %s"):format(name)
  end
  local text, problem = as_text(name, value)
  if name == "policy_interval" then
    return text, problem or select(2, runs.read_interval(name, text))
  end
  return text, problem or select(2, core.options():set(name, text))
end

local STEPS = list_of("a step", record({ at = moment, rate = RATE }, { "at", "rate" }))
local NAMES = list_of("each of kinds", NAME, MOST_KINDS)

local function rate(name, value)
  return (type(value) == "table" and STEPS or RATE)(name, value)
end

local function with_time(readers)
  return tables.merge({ at = moment, duration = SPAN, kinds = NAMES }, readers)
end

---Throws for a mistake, with its line.
---@param path string
---@param check_trace_option fun(name: string, value: any): string? gives what is wrong
---@return table values in which each table still knows its lines
function fields.read(path, check_trace_option)
  local function file(name, value)
    local text, problem = schema.text(name, value)
    return text and (text:find "^/" and text or (path:match "^.*/" or "./") .. text), problem
  end

  local function model_file(name, value)
    local text, problem = file(name, value)
    if not text then
      return nil, problem
    end
    return exceptions.protect(model.read, text)
  end

  local trace_table = map_of('{ file = "orders.csv", column = "count" }', 64, function(key, value)
    if key == "file" or key == "at" then
      return (key == "file" and file or moment)(key, value)
    end
    return value, check_trace_option(key, value)
  end)

  local function trace(name, value)
    if type(value) == "table" then
      return trace_table(name, value.file and value or fail(value, nil, "trace needs `file`"))
    end
    local text, problem = file(name, value)
    return { file = text }, problem
  end

  local kind = record {
    share = SHARE,
    rate = rate,
    trace = trace,
    scale = schema.number(0, 1e6),
    hold = HOLD,
    model = model_file,
    variation = schema.number(0, 10),
    network = UP_TO_AN_HOUR,
    locked_network = UP_TO_AN_HOUR,
    client = NAME,
    numbers_clients = schema.boolean,
    acquire_timeout = SPAN,
    query_timeout = schema.unless(false, SPAN, math.huge),
    retry = record({
      count = schema.whole(0, 100),
      backoff = UP_TO_AN_HOUR,
      factor = schema.number(1, 100),
    }, { "count" }),
    keys = KEYS,
    table = NAME,
    locks_row = schema.boolean,
    passes_key = schema.boolean,
    contention = schema.number(0, 100),
    hot = record({ keys = KEYS, share = SHARE, at = moment, duration = SPAN }, { "keys" }),
  }

  return exceptions.try(record {
    start = times.given_date,
    timezone = zone,
    duration = SPAN,
    processes = schema.whole(1, 256),
    budget = schema.whole(1, 1e6),
    pool = map_of("{ max = 12 }", MOST_ITEMS, pool_option),
    database = record {
      model = model_file,
      service_time = HOLD,
      capacity = schema.number(0.01, 1e6),
      contention = schema.number(0, 100),
      variation = schema.number(0, 10),
      connect_time = UP_TO_AN_HOUR,
      max_connections = schema.whole(1, 1e6),
    },
    kinds = map_of("{ browse = { rate = 100 } }", MOST_KINDS, kind),
    stalls = list_of("a stall", record(with_time { table = NAME }, { "at", "duration" })),
    recorded_stalls = schema.boolean,
    slowdowns = list_of(
      "a slowdown",
      record(with_time { factor = schema.number(0.001, 1e6) }, { "at", "duration", "factor" })
    ),
    rushes = list_of(
      "a rush",
      record(
        { at = moment, share = SHARE, within = SPAN, over = SPAN, kinds = NAMES },
        { "at", "share", "within" }
      )
    ),
  }("the scenario", document.read(path)))
end

return fields
