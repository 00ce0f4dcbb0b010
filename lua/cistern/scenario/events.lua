-- What a scenario has happen at a given time: stalls, slowdowns and rushes.

local document = require "cistern.scenario.document"
local figures = require "cistern.output.figures"
local runs = require "cistern.simulate.runs"
local tables = require "cistern.base.tables"
local timeline = require "cistern.scenario.timeline"
local traffic = require "cistern.simulate.traffic"

local fail = document.fail

local events = {}

local MOST_RUSHES = 100

-- The names that an event is for, as a set.
local function kinds_of(event, setting)
  local names, known, chosen = runs.names(setting), {}, {}
  for _, name in ipairs(names) do
    known[name] = true
  end
  for i, name in ipairs(event.kinds or {}) do
    chosen[name] = known[name] or fail(event.kinds, i, "%s", runs.unknown_kind(name, names))
  end
  if event.kinds and not next(chosen) then
    fail(event, "kinds", "kinds is empty; leave it out to mean all of them")
  end
  return event.kinds and chosen or known
end

-- Where no kind names its table, a lock on one can only be meant for all.
local function kinds_on_table(event, setting)
  local users, known, is_declared = {}, {}, false
  for _, kind in ipairs(setting.kinds or {}) do
    local name = kind.table or kind.name
    users[kind.name], known[name] = users[kind.name] or name == event.table or nil, true
    is_declared = is_declared or name ~= kind.name
  end
  if is_declared and not next(users) then
    local message = "no kind has the table '%s'; the tables are '%s'. `kinds` says whom it stops"
    fail(event, "table", message, event.table, table.concat(tables.keys(known), "', '"))
  end
  return next(users) and tables.keys(users)
end

local function with_incidents(recorded, list, setting, night)
  local incidents = tables.copy(recorded or {})
  for _, event in ipairs(list or {}) do
    kinds_of(event, setting)
    incidents[#incidents + 1] = tables.merge(event, {
      at = timeline.offset(night, event),
      kinds = event.kinds or event.table and kinds_on_table(event, setting),
    })
  end
  return incidents
end

local function add_rush(rush, setting, night)
  local from, chosen = timeline.offset(night, rush), kinds_of(rush, setting)
  if not (rush.over or night.step) then
    fail(rush, nil, "a rush needs `over`, since this traffic has no trace whose step it could use")
  end
  local to = rush.over and from + rush.over or (math.floor(from / night.step + 1e-9) + 1) * night.step
  to = math.min(to, night.duration)
  if rush.within >= to - from then
    local message = "within must be less than the %s whose requests rush; `over` changes that"
    fail(rush, "within", message, figures.duration(to - from))
  end
  local function rushed(spans)
    local drawn = traffic.only(spans, from, to)
    local burst =
      { { duration = from, rate = 0 }, { duration = rush.within, rate = traffic.total(drawn) / rush.within } }
    return traffic.sum({ spans, drawn, burst }, { 1, -rush.share, rush.share })
  end
  for _, kind in ipairs(setting.kinds or {}) do
    kind.spans = chosen[kind.name] and rushed(kind.spans) or kind.spans
  end
  setting.trace = setting.kinds and setting.trace
    or traffic.replace(setting.trace, rushed(setting.trace.spans))
end

---Throws for a mistake, with its line.
---@param values table the scenario's
---@param setting cistern.simulate.Setting
---@param night cistern.scenario.Timeline
function events.add(values, setting, night)
  local recorded = values.recorded_stalls ~= false and setting.locks or nil
  setting.locks = with_incidents(recorded, values.stalls, setting, night)
  setting.slowdowns = with_incidents(setting.slowdowns, values.slowdowns, setting, night)
  for i, rush in ipairs(values.rushes or {}) do
    add_rush(
      i <= MOST_RUSHES and rush or fail(rush, nil, "there may be at most %d rushes", MOST_RUSHES),
      setting,
      night
    )
  end
  if values.rushes and setting.kinds then
    setting.trace = traffic.of_kinds(setting.trace, setting.kinds)
  end
end

return events
