-- A scenario file: describes a night to the simulator, or changes the one that a trace or a recording gives.
-- Its methods are called in the order in which they stand here, and each throws for a mistake, with its line.

local document = require "cistern.scenario.document"
local events = require "cistern.scenario.events"
local fields = require "cistern.scenario.fields"
local kinds = require "cistern.scenario.kinds"
local model = require "cistern.simulate.model"
local runs = require "cistern.simulate.runs"
local tables = require "cistern.base.tables"
local timeline = require "cistern.scenario.timeline"
local traffic = require "cistern.simulate.traffic"

local fail = document.fail

local scenario = {}

---How a kind's own trace is read. Its options are those of the command's flags.
---@class cistern.scenario.TraceReader
---@field check fun(name: string, value: any): string? gives what is wrong with one option
---@field read fun(options: table, zone: cistern.Zone): cistern.Trace throws

---@class cistern.Scenario
---@field zone? cistern.Zone
---@field caveats string[]
---@field inputs string[] the traces that it names
---@field package values table
---@field package traces cistern.scenario.TraceReader
---@field package night cistern.scenario.Timeline
local Scenario = {}
Scenario.__index = Scenario

---@param path string
---@param traces cistern.scenario.TraceReader
---@return cistern.Scenario
function scenario.read(path, traces)
  local values = fields.read(path, traces.check)
  local self = { values = values, traces = traces, zone = values.timezone, caveats = {}, inputs = {} }
  for _, entry in pairs(values.kinds or {}) do
    self.inputs[#self.inputs + 1] = entry.trace and entry.trace.file
  end
  return setmetatable(self, Scenario)
end

-- A model that is bound by rows says nothing of the server. The others can each be had from the narrowest.
local function narrowest_model(entries)
  local narrowest
  for _, name in ipairs(entries and document.keys(entries) or {}) do
    local own = not (entries[name].hot or entries[name].locks_row) and entries[name].model
    narrowest = own and (not narrowest or model.parallelism(own) < model.parallelism(narrowest)) and own
      or narrowest
  end
  return narrowest
end

---@param setting cistern.simulate.Setting
function Scenario:change_database(setting)
  local database = self.values.database or {}
  for _, name in ipairs(database.model and model.FORMULA or {}) do
    if database[name] then
      fail(database, name, "%s cannot change the measured curve of `model`", name)
    end
  end
  local base = database.model or setting.model or narrowest_model(self.values.kinds) or model.DEFAULT
  setting.model = model.changed(base, database)
end

---@param setting cistern.simulate.Setting
function Scenario:change_pools(setting)
  local options = tables.copy(self.values.pool or {})
  if options.clients then
    setting.clients, options.clients = tables.merge(setting.clients or {}, options.clients), nil
  end
  runs.change_pools(setting, options, self.values.processes, self.values.budget)
end

---@param setting cistern.simulate.Setting which may have no `trace` yet
---@param zone cistern.Zone for dates, unless the scenario has its own
function Scenario:change_traffic(setting, zone)
  local values, base = self.values, setting.trace
  if not (base or values.kinds) then
    fail(values, nil, "the scenario needs `kinds`, or --trace or --recording")
  end
  local night = timeline.of(values, base, self.zone or zone, self.traces.read)
  if base and night.duration ~= base.duration then
    local excerpt = traffic.excerpt(setting, 0, night.duration)
    setting.trace, setting.kinds = excerpt.trace, excerpt.kinds
  end
  local trace =
    tables.merge(setting.trace or { notes = {} }, { start = night.starts[1], dated = night.dated })
  if values.kinds then
    setting.kinds = kinds.of(values.kinds, setting, night, self.caveats)
    trace = traffic.of_kinds(trace, setting.kinds)
  end
  for _, note in ipairs(night.notes) do
    table.insert(trace.notes, note)
  end
  setting.trace, self.night = trace, night
end

---@param setting cistern.simulate.Setting whose traffic has its scale and its date
function Scenario:add_events(setting)
  table.insert(self.night.starts, 1, setting.trace.start)
  self.night.peak_offset = setting.trace.peak_offset
  events.add(self.values, setting, self.night)
end

local function note_idle_rules(self, rules, setting)
  local callers = {}
  for _, kind in ipairs(runs.kinds(setting)) do
    callers[kind.work or ""], callers[kind.client or ""] = true, true
  end
  for _, name in ipairs(document.keys(rules)) do
    if not (callers[name] or name:find "[*/]") then
      local caveat = "%s: no kind or client is named '%s', so no caller has this rule."
      self.caveats[#self.caveats + 1] = caveat:format(document.where(rules, name), name)
    end
  end
end

---Finds options and rules that do not fit together, once the flags have had their say.
---@param setting cistern.simulate.Setting
---@param given table<string, string> the options that the flags set
function Scenario:check_pools(setting, given)
  local pool = self.values.pool
  if not pool then
    return
  elseif pool.clients then
    note_idle_rules(self, pool.clients, setting)
  end
  local _, problem = runs.check(setting)
  for _, owner in ipairs(problem and { pool.clients or pool, pool } or {}) do
    for _, name in ipairs(document.keys(owner)) do
      if not given[name] and tostring(problem):find("%f[%w_]" .. name:gsub("%W", "%%%0") .. "%f[^%w_]") then
        fail(owner, name, "%s", problem)
      end
    end
  end
  if problem and not next(given) then
    fail(pool, "clients", "%s", problem)
  end
end

return scenario
