-- A pool's figures by kind, as counters that a server can export for its whole life.
--
-- A pool forgets kinds, and each process meets others. So a process adds what each kind did since its last look to
-- counters of its own, under one of a fixed number of places that the server's processes share. Whatever has no
-- place is counted under OTHERS, and nothing ever moves from one counter to another.
local access = require "cistern.monitor.access"
local metrics = require "cistern.monitor.metrics"
local store = require "cistern.monitor.store"
local tables = require "cistern.base.tables"
local totals = require "cistern.monitor.totals"
local unicode = require "cistern.output.unicode"

local kind_metrics = {}

local OTHERS = totals.OTHERS
-- Half go to the first comers. The rest are kept for kinds that matter, which a crowd of rare ones would shut out.
local PLACES, FREE_PLACES, CALLS_TO_MATTER = 64, 32, 100
local PLACE_LIFE = 86400 -- seconds without a caller

-- Of the core's buckets, every other doubling from 1 ms to 17 s.
local BUCKETS = { 41, 49, 57, 65, 73, 81, 89, 97 }

local COUNTERS, GAUGES = metrics.fields(metrics.KIND, "counter"), metrics.fields(metrics.KIND, "gauge")
local CALLERS = { "arrivals", "acquired", "released", "timeouts", "rejected" }

local function key_of(pool_name, number)
  return ("kind:%d:%s"):format(number, pool_name)
end

-- A place's `id` is never used again, so a kind that takes over a place does not inherit its counters.
local function parse(text, number)
  local id, label = text:match "^(%d+) (.*)$"
  return { id = "#" .. id, label = label, number = number, text = text }
end

local VERBS =
  { select = true, insert = true, update = true, delete = true, merge = true, with = true, call = true }

---What the metrics call a kind, the same on every server. They are kept far from the token, so they hold no
---statement's text, no place and no address.
---@param kind { name: string, is_client?: boolean }
---@return string
function kind_metrics.label(kind)
  local name, hash = kind.name, 0
  if kind.is_client or name == OTHERS then
    return access.without_addresses(name)
  end
  for index = 1, #name do
    hash = (hash * 65599 + name:byte(index)) % 4294967296
  end
  local verb = (name:match "^(%a+) " or ""):lower()
  return ("%s #%08x"):format(VERBS[verb] and verb or "work", hash)
end

local function read_places(pool_name)
  local by_label, by_id = {}, {}
  for number = 1, PLACES do
    local text = store.get(key_of(pool_name, number))
    local place = text and parse(text, number)
    if place then
      by_label[place.label], by_id[place.id], by_id[number] = by_label[place.label] or place, place, place
    end
  end
  return by_label, by_id
end

-- Processes try the places in one order, so two that meet a kind at once agree on it.
local function take_place(pool_name, kind, by_id)
  for number = 1, kind.arrivals >= CALLS_TO_MATTER and PLACES or FREE_PLACES do
    if not by_id[number] then
      local key = key_of(pool_name, number)
      store.claim(key, PLACE_LIFE, ("%d %s"):format(store.count "kinds", kind.label))
      local text = store.get(key)
      if not text then
        return nil -- the dictionary is full
      end
      local place = parse(text, number)
      by_id[number], by_id[place.id] = place, place
      if place.label == kind.label then
        return place
      end
    end
  end
end

-- A kind's counters or the pool's, with the histogram of waits in few buckets.
local function read_counters(from)
  local counters, buckets, coarse = tables.pick(from, COUNTERS), {}, 1
  for index = 1, #BUCKETS do
    buckets[index] = 0
  end
  for index, count in ipairs(from.wait.buckets) do
    coarse = index > (BUCKETS[coarse] or math.huge) and coarse + 1 or coarse
    buckets[coarse] = buckets[coarse] and buckets[coarse] + count
  end
  counters.wait = { count = from.wait.count, sum = from.wait.sum, buckets = buckets }
  return counters
end

local function increase(after, before)
  local gained = {}
  for key, value in pairs(after) do
    gained[key] = type(value) == "table" and increase(value, before[key] or {})
      or math.max(totals.round(value) - totals.round(before[key] or 0), 0)
  end
  return gained
end

local NOTHING = read_counters { wait = { count = 0, sum = 0, buckets = {} } }
for _, field in ipairs(COUNTERS) do
  NOTHING[field] = 0
end

local function keep_placed(counters, by_id)
  for id in pairs(counters) do
    counters[id] = (id == OTHERS or by_id[id]) and counters[id] or nil
  end
end

---Leaves out the counters of kinds that have given their places up.
---@param counters table<string, table> by a place's id
---@param pool_name string
function kind_metrics.prune(counters, pool_name)
  local _, by_id = read_places(pool_name)
  keep_placed(counters, by_id)
end

-- The callers of a kind that came and went between two looks show only in the pool's own counters.
local function add_unseen(state, stats)
  local unseen = increase(tables.pick(stats, CALLERS), state.sum)
  for _, field in ipairs(CALLERS) do
    if unseen[field] > 0 then
      totals.add(state.sum, unseen)
      state.counters[OTHERS] = totals.add(state.counters[OTHERS] or {}, unseen)
      return
    end
  end
end

local function update(state, pool, stats)
  local pool_name, last = unicode.valid(pool.name), state.last
  local by_label, by_id = read_places(pool_name)
  state.last, state.gauges = {}, {}
  for _, kind in ipairs(pool:kinds()) do
    kind.name = unicode.valid(kind.name)
    local key, now =
      tables.free_key(state.last, ("%.9f %s"):format(kind.since, kind.name)), read_counters(kind)
    local gained = increase(now, last[key] or {})
    state.last[key] = now
    if gained.arrivals + gained.released + gained.timeouts + kind.busy + kind.waiting > 0 then
      kind.label = kind_metrics.label(kind)
      local place = kind.label ~= OTHERS and (by_label[kind.label] or take_place(pool_name, kind, by_id))
      local id = place and place.id or OTHERS
      if place then
        by_label[kind.label] = place
        store.set(key_of(pool_name, place.number), place.text, PLACE_LIFE)
      end
      state.counters[id] = totals.add(state.counters[id] or {}, gained)
      state.gauges[id] = totals.add(state.gauges[id] or {}, tables.pick(kind, GAUGES))
      totals.add(state.sum, tables.pick(gained, CALLERS))
    end
  end
  add_unseen(state, stats)
  keep_placed(state.counters, by_id)
end

local function rounded(figures)
  local copy = {}
  for key, value in pairs(figures) do
    copy[key] = type(value) == "table" and rounded(value) or totals.round(value)
  end
  return copy
end

---This process's gauges and counters, each by the id of a place.
---@param pool cistern.Pool
---@param memory cistern.PoolMemory
---@param stats table the pool's, just read
---@return table gauges
---@return table counters
function kind_metrics.read(pool, memory, stats)
  local state = memory.by_kind or { last = {}, sum = {}, gauges = {}, counters = {} }
  memory.by_kind = state
  if next(state.gauges) or stats.arrivals ~= state.arrivals then
    update(state, pool, stats)
  end
  state.arrivals = stats.arrivals
  return state.gauges, rounded(state.counters)
end

---A pool's kinds by their label.
---@param pool_name string
---@param by_id? table<string, table> the sums of `read`
---@return table<string, table>
function kind_metrics.labelled(pool_name, by_id)
  local kinds, _, places = {}, read_places(pool_name)
  for id, figures in pairs(by_id or {}) do
    local label = id == OTHERS and id or places[id] and places[id].label
    if label then
      kinds[label] = totals.add(kinds[label] or totals.add({ busy = 0, waiting = 0 }, NOTHING), figures)
      kinds[label].wait.bounds = BUCKETS
    end
  end
  return kinds
end

return kind_metrics
