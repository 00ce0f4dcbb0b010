-- Turns a scenario's kinds into the simulator's. An entry changes the parts of a recorded kind, or one new part.

local document = require "cistern.scenario.document"
local figures = require "cistern.output.figures"
local host = require "cistern.base.host"
local model = require "cistern.simulate.model"
local runs = require "cistern.simulate.runs"
local tables = require "cistern.base.tables"
local timeline = require "cistern.scenario.timeline"
local traffic = require "cistern.simulate.traffic"

local fail = document.fail

local kinds = {}

local MANY_KEYS = 1e9
local MOST_SPANS = 4e6
local SLACK = 1e-9 -- for shares that add up to 1 but for their rounding
local BEYOND = 1.25 -- times a kind's recorded traffic
local COPIED = {
  "variation",
  "network",
  "locked_network",
  "client",
  "numbers_clients",
  "acquire_timeout",
  "query_timeout",
  "keys",
  "table",
  "locks_row",
  "passes_key",
  "contention",
}

local function spans_of(part)
  return part.spans
end

local function requests_of(parts)
  local requests = 0
  for _, part in ipairs(parts) do
    requests = requests + traffic.total(part.spans)
  end
  return requests
end

local function step_spans(steps, night)
  local spans, reached, rate = {}, 0, 0
  for i, step in ipairs(steps) do
    local offset = timeline.offset(night, step)
    if i > 1 and offset - reached < 0.001 then
      fail(step, "at", "each step must start after the one before it")
    end
    spans[i], reached, rate = { duration = offset - reached, rate = rate }, offset, step.rate
  end
  spans[#spans + 1] = { duration = night.duration - reached, rate = rate }
  return #steps > 0 and traffic.between(spans, 0, night.duration) or fail(steps, nil, "rate needs a step")
end

-- The traffic that an entry gives, if any.
local function own_spans(work, name, entry)
  local given = tables.keys(tables.pick(entry, { "share", "rate", "trace" }))
  if #given > 1 then
    fail(entry, given[2], "%s has both `%s` and `%s`; give one", name, given[1], given[2])
  elseif entry.share then
    return traffic.scaled(
      work.whole or fail(entry, "share", "`share` needs --trace or --recording"),
      entry.share
    )
  elseif type(entry.rate) == "table" then
    return step_spans(entry.rate, work.night)
  end
  return entry.rate and { { duration = work.night.duration, rate = entry.rate } } or work.night.traces[name]
end

local function remaining_spans(work, name, entry)
  if work.names then
    local message =
      "no recorded kind is named '%s' (did you mean '%s'?), and a new one needs `share`, `rate` or `trace`"
    fail(entry, nil, message, name, host.nearest(name, work.names))
  elseif not work.whole then
    fail(entry, nil, "%s needs `rate` or `trace`, since there is no --trace", name)
  elseif work.unshared < SLACK then
    fail(entry, nil, "%s needs `share`, `rate` or `trace`, since other kinds take all of the trace", name)
  end
  local spans = traffic.scaled(work.whole, work.unshared)
  work.unshared = 0
  return spans
end

-- Recorded parts keep their proportions.
local function change_traffic(parts, spans, scale)
  local all = requests_of(parts)
  for i, part in ipairs(parts) do
    local share = all > 0 and traffic.total(part.spans) / all or i == 1 and 1 or 0
    part.spans = spans and traffic.scaled(spans, share * scale) or traffic.scaled(part.spans, scale)
  end
end

-- The server takes so much of the hold that the kind alone reaches the best throughput of its own model.
local function network_of(work, name, entry, hold)
  local own, shared = model.parallelism(entry.model), model.parallelism(work.model)
  if own * BEYOND < shared then
    work.caveats[#work.caveats + 1] = (
      "By its own model, %s stops gaining from connections at %s, which the "
      .. "database's model does not show. If rows are the cause, give it `hot`."
    ):format(name, figures.number(own))
  end
  return hold * math.max(1 - shared / own, 0)
end

local function change_hold(work, name, entry, parts)
  if entry.hold and entry.model then
    fail(entry, "model", "%s has both `hold` and `model`; give one", name)
  end
  local hold, seconds, requests = entry.hold or entry.model and model.hold(entry.model, 1), 0, 0
  for _, part in ipairs(hold and parts or {}) do
    local weight = traffic.total(part.spans) + SLACK
    part.hold = part.hold or hold
    seconds, requests = seconds + part.hold * weight, requests + weight
  end
  for _, part in ipairs(hold and parts or {}) do
    for _, field in ipairs { "hold", "network", "locked_network" } do
      part[field] = part[field] and part[field] * (hold / (seconds / requests))
    end
    part.variation = entry.model and entry.model.variation or part.variation
    if entry.model and not (entry.hot or entry.locks_row or entry.network) and #parts == 1 then
      part.network = network_of(work, name, entry, part.hold)
    end
  end
end

-- A recorded call that no other waited for does not show how long it kept its row. It does as those that were
-- waited for, and without any, to its end.
local function time_locks(parts, recorded)
  local shown
  for i, part in ipairs(parts) do
    shown = shown or recorded[i].locks_row and tables.pick(part, { "network", "locked_network" })
  end
  for i, part in ipairs(parts) do
    local fits = shown and shown.network <= part.hold
    parts[i] = part.locked_network and part
      or tables.merge(part, fits and shown or { locked_network = part.network })
  end
end

local function with_hot_rows(work, entry, parts)
  local hot, night = entry.hot, work.night
  local all, from = traffic.sum(tables.map(parts, spans_of)), hot.at and timeline.offset(night, hot) or 0
  local spans = traffic.scaled(
    traffic.only(all, from, math.min(from + (hot.duration or math.huge), night.duration)),
    hot.share or 1
  )
  local ordinary = tables.merge(parts[1], { keys = parts[1].keys or MANY_KEYS })
  ordinary.spans = traffic.sum({ all, spans }, { 1, -1 })
  return {
    ordinary,
    tables.merge(ordinary, { keys = hot.keys, locks_row = entry.locks_row ~= false, spans = spans }),
  }
end

local function check_part(work, name, entry, part)
  for _, field in ipairs { "locks_row", "passes_key" } do
    if part[field] and not part.keys then
      fail(entry, field, "`%s` needs `keys` or `hot`", field)
    end
  end
  if part.numbers_clients and not part.client then
    fail(entry, "numbers_clients", "`numbers_clients` needs `client`")
  end
  local within = { "hold", part.hold or model.hold(work.model, 1) }
  for _, field in ipairs { "network", "locked_network" } do
    if (part[field] or 0) > within[2] * (1 + SLACK) then
      local message = "`%s` is a part of `%s`, which is %s for %s"
      fail(entry, field, message, field, within[1], figures.duration(within[2]), name)
    end
    part[field] = part[field] and math.min(part[field], within[2])
    within = { field, part[field] or 0 }
  end
end

local function change(work, name, entry, recorded)
  local parts = recorded or { { name = name, work = name, spans = {} } }
  local spans = own_spans(work, name, entry) or not recorded and remaining_spans(work, name, entry) or nil
  local before = requests_of(parts)
  change_traffic(parts, spans, entry.scale or 1)
  if work.names and requests_of(parts) > before * BEYOND then
    work.caveats[#work.caveats + 1] = ("The scenario gives '%s' %s, which the recording cannot speak for."):format(
      name,
      before > 0 and figures.number(requests_of(parts) / before) .. " times its recorded traffic"
        or "new traffic"
    )
  end
  change_hold(work, name, entry, parts)
  local as_recorded = recorded and tables.copy(parts)
  for i, part in ipairs(parts) do
    part.numbers_clients = not entry.client and part.numbers_clients or nil
    part.locked_network = part.locked_network and math.min(part.locked_network, entry.network or math.huge)
    parts[i] = tables.merge(part, tables.pick(entry, COPIED))
    if entry.retry then
      parts[i].retries, parts[i].backoff = entry.retry.count, entry.retry.backoff or 0.1
      parts[i].backoff_factor = entry.retry.factor or 2
    end
  end
  if as_recorded and (entry.hot or entry.locks_row) then
    time_locks(parts, as_recorded)
  end
  parts = entry.hot and with_hot_rows(work, entry, parts) or parts
  local locks_rows = false
  for _, part in ipairs(parts) do
    check_part(work, name, entry, part)
    locks_rows, work.span_count = locks_rows or part.locks_row, work.span_count + #part.spans
  end
  if entry.contention and not locks_rows then
    fail(entry, "contention", "`contention` needs `locks_row` or `hot`")
  elseif work.span_count > MOST_SPANS then
    fail(
      entry,
      nil,
      "the kinds have more than %s steps of traffic together; use a coarser trace",
      figures.count(MOST_SPANS)
    )
  end
  return parts
end

local function unshared(entries)
  local left = 1
  for _, name in ipairs(document.keys(entries)) do
    left = left - (entries[name].share or 0)
    if left < -SLACK then
      fail(entries[name], "share", "the shares add up to %g here, which is more than 1", 1 - left)
    end
  end
  return left
end

local function check_trace_is_used(work, entries)
  if work.unshared > 1 - SLACK then
    fail(entries, nil, "no kind has any of --trace; give one a `share`")
  elseif work.unshared > SLACK then
    local caveat = "The kinds' shares leave out %s of the trace, which never reaches the pool."
    work.caveats[#work.caveats + 1] = caveat:format(figures.percent(work.unshared))
  end
end

---The setting's kinds with the scenario's changes and additions. Throws for a mistake, with its line.
---@param entries table the scenario's `kinds`
---@param setting cistern.simulate.Setting whose `trace`, if it has one, is as long as the night
---@param night cistern.scenario.Timeline
---@param caveats string[] to add to
---@return cistern.simulate.Kind[]
function kinds.of(entries, setting, night, caveats)
  local work = {
    night = night,
    model = setting.model,
    whole = setting.trace and setting.trace.spans,
    names = setting.kinds and runs.names(setting),
    unshared = unshared(entries),
    span_count = 0,
    caveats = caveats,
  }
  local order, parts = tables.copy(work.names or {}), {}
  for _, part in ipairs(setting.kinds or {}) do
    parts[part.name] = parts[part.name] or {}
    table.insert(parts[part.name], tables.copy(part))
  end
  for _, name in ipairs(document.keys(entries)) do
    order[#order + 1] = not parts[name] and name or nil
    parts[name] = change(work, name, entries[name], parts[name])
  end
  if #order == 0 then
    fail(entries, nil, "kinds is empty")
  elseif work.whole and not work.names then
    check_trace_is_used(work, entries)
  end
  local list = {}
  for _, name in ipairs(order) do
    for _, part in ipairs(parts[name]) do
      list[#list + 1] = part
    end
  end
  return #list <= runs.MOST_PARTS and list
    or fail(entries, nil, "with the recorded ones, there are too many kinds")
end

return kinds
