-- Describes a night of mixed work in a few lines, and runs it through the simulator.

local model = require "cistern.simulate.model"
local runs = require "cistern.simulate.runs"
local schema = require "cistern.base.schema"
local tables = require "cistern.base.tables"
local testing = require "cistern.policy.testing"

local night = {}

---`work` is its `name` by default, as if each kind had a statement of its own.
---@class spec.NightKind: cistern.simulator.Work
---@field rate number|table<number, number> requests a second: all night, or from each of these seconds on

---@class spec.Night
---@field duration? number seconds; 60 by default
---@field at? string when it starts, as "2026-11-11 00:00"
---@field timezone? string of that time
---@field kinds? spec.NightKind[]
---@field locks? cistern.simulator.Lock[]
---@field slowdowns? cistern.simulator.Slowdown[]
---@field database? table what differs from cistern.simulate.model.DEFAULT
---@field pool? table its options, `clients` among them
---@field processes? integer
---@field process_weights? number[]
---@field budget? integer
---@field policy? string a path
---@field params? table
---@field policy_interval? number
---@field seed? integer

local function reader_of(what, names)
  local readers = {}
  for name in names:gmatch "%S+" do
    readers[name] = schema.any
  end
  return function(given)
    return assert(schema.read(readers, given, what))
  end
end

local read_night = reader_of(
  "night.run",
  [[duration at timezone kinds locks slowdowns database pool processes process_weights budget policy params
    policy_interval seed]]
)
local read_kind = reader_of(
  "a kind",
  [[name rate client numbers_clients work acquire_timeout query_timeout hold variation network locked_network
    keys table passes_key locks_row contention retries backoff backoff_factor]]
)

local function spans_of(rate, duration)
  local rates = tables.merge({ [0] = 0 }, type(rate) == "table" and rate or { [0] = rate })
  local times, spans = tables.keys(rates), {}
  for i, time in ipairs(times) do
    assert(time < duration, "a rate starts after the night has ended")
    spans[i] = { offset = time, duration = (times[i + 1] or duration) - time, rate = rates[time] }
  end
  return spans
end

local function as_text(values)
  local text = {}
  for name, value in pairs(values) do
    text[name] = type(value) == "table" and as_text(value) or tostring(value)
  end
  return text
end

---Fields of later tables replace those of earlier ones: `night.run(SALE, { policy = path, seed = 2 })`.
---@param ... spec.Night
---@return cistern.simulate.Outcome
function night.run(...)
  local given = { duration = 60, at = "2026-03-03 12:00", processes = 1, seed = 1, pool = {} }
  for _, part in ipairs { ... } do
    given = tables.merge(given, read_night(part))
  end
  local options = as_text(given.pool)
  local setting = tables.merge(given, {
    trace = { start = assert(testing.time(given.at, given.timezone)), duration = given.duration },
    model = tables.merge(model.DEFAULT, given.database or {}),
    options = options,
    clients = options.clients,
    kinds = tables.map(given.kinds, function(kind)
      return tables.merge({ work = kind.name, spans = spans_of(kind.rate, given.duration) }, read_kind(kind))
    end),
  })
  options.clients = nil
  local outcome = assert(runs.all(setting, { { name = "night", kind = "policy", policy = given.policy } }))[1]
  for _, note in ipairs(outcome.notes) do
    assert(note.kind ~= "error", note.text)
  end
  return outcome
end

return night
