-- What the policy, the operators and the processes did. The same event in many processes is one entry.

local entries = require "cistern.review.entries"
local figures = require "cistern.output.figures"
local tables = require "cistern.base.tables"

local journal = {}

local TOGETHER, RUN = 5, 60 -- seconds between events that make one entry
local RELOAD = 60 -- seconds in which old processes close, around new ones that start
local BEFORE = 600 -- seconds before an episode
local MOST, MOST_BEFORE, MOST_DURING = 200, 3, 8 -- entries of each type, so that none crowds out another

---@class cistern.review.Journal
---@field reloads integer
---@field private open table<string, table> by key, those that more processes may join
---@field private types table<string, table> for each, a sample of all its entries, and the latest
---@field private settings table<string, cistern.recording.Event> by process, and under "" the latest of any
---@field private replaced? { at: number, settings: cistern.recording.Event } by the latest processes to start
---@field private watches table<table, true> one for each open episode
---@field private order integer
---@field private swept number
local Journal = {}
Journal.__index = Journal

---@return cistern.review.Journal
function journal.new()
  return setmetatable(
    { open = {}, watches = {}, types = {}, settings = {}, reloads = 0, order = 0, swept = 0 },
    Journal
  )
end

---@param list cistern.review.Entry[]
---@return cistern.review.Entry[] list sorted by time
function journal.in_order(list)
  table.sort(list, function(a, b)
    return a.time < b.time or a.time == b.time and a.order < b.order
  end)
  return list
end

---@param entry table
function Journal:add(entry)
  self.order = self.order + 1
  entry.order, entry.processes, entry.count = self.order, entry.processes or 0, entry.count or 0
  local kept = self.types[entry.type] or { seen = 0, every = 1, latest = {} }
  self.types[entry.type] = kept
  if #kept == MOST then
    for i = 1, MOST do
      kept[i] = kept[2 * i - 1]
    end
    kept.every = kept.every * 2
  end
  kept[#kept + 1], kept.seen = kept.seen % kept.every == 0 and entry or nil, kept.seen + 1
  table.insert(kept.latest, entry)
  if #kept.latest > MOST_BEFORE + MOST_DURING then
    table.remove(kept.latest, 1)
  end
  for watch in pairs(self.watches) do
    watch.counts[entry.type] = (watch.counts[entry.type] or 0) + 1
    watch[#watch + 1] = watch.counts[entry.type] <= MOST_DURING and entry or nil
    watch.left_out = watch.left_out + (watch.counts[entry.type] > MOST_DURING and 1 or 0)
  end
end

---@private
function Journal:sweep(time)
  if time - self.swept > RUN then
    for key, group in pairs(self.open) do
      self.open[key] = time - group.last <= RUN and group or nil
    end
    self.swept = time
  end
end

-- Processes that close while others start are a reload.
---@private
function Journal:pair_up(entry, process)
  local starts, ends = self.open["start Started"], self.open["end Closed the pool"]
  if not starts or not ends or math.abs(starts.entry.time - ends.entry.time) > RELOAD then
    return
  end
  local is_new = starts.members[process.id]
  if entry.type == "end" and is_new and ends.pair == starts and starts.pair == ends then
    self.reloads, starts.entry.is_reload, starts.pair = self.reloads - 1, nil, nil -- all are shutting down
  elseif not ends.pair and not starts.pair and (entry.type == "start" or not is_new) then
    self.reloads, starts.entry.is_reload, starts.pair, ends.pair = self.reloads + 1, true, ends, starts
  end
  starts.entry.text = starts.entry.is_reload and "Started, in a reload or restart" or "Started"
end

-- Returns those that they replace. Processes that start together all replace the same.
---@private
function Journal:take_settings(event, process)
  local own, latest, replaced = self.settings[process.id], self.settings[""], self.replaced
  if latest and not own and not (replaced and event.time - replaced.at <= TOGETHER) then
    self.replaced = { at = event.time, settings = latest }
  end
  self.settings[process.id], self.settings[""] = event, event
  return own or self.replaced and self.replaced.settings
end

---@param event cistern.recording.Event
---@param process cistern.review.Process
function Journal:take(event, process)
  local entry = entries.of(event, event.type == "settings" and self:take_settings(event, process) or nil)
  if not entry or event.earlier and event.type ~= "decision" and event.type ~= "policy" then
    return
  end
  self:sweep(event.time)
  local key = ("%s %s"):format(entry.type, entry.key or entry.text)
  local group = self.open[key]
  local joins = group
    and (
      entry.repeats and event.time - group.last <= RUN
      or event.time - group.last <= TOGETHER and not group.members[process.id]
    )
  if not joins then
    group = { entry = entry, members = {}, killed = 0 }
    self.open[key] = group
    if event.earlier then
      self.types[entry.type] = nil -- only the last is still in force
    end
    self:add(entry)
  end
  local killed = entry.killed
  entry = group.entry
  entry.count, entry.processes = entry.count + 1, entry.processes + (group.members[process.id] and 0 or 1)
  group.last, group.members[process.id] = event.time, true
  if killed then
    group.killed = group.killed + killed
    entry.text =
      entry.text:gsub("^Killed .-connections?", "Killed " .. figures.counted(group.killed, "connection"))
  end
  if event.type == "start" or event.type == "end" then
    self:pair_up(entry, process)
  end
end

---Starts to collect for an episode: what came shortly before it, the decision in force, and what follows.
---@param time number
---@return table watch
function Journal:open_watch(time)
  local watch = { counts = {}, left_out = 0 }
  for type, kept in pairs(self.types) do
    for i = math.max(#kept.latest - MOST_BEFORE + 1, 1), #kept.latest do
      local entry = kept.latest[i]
      local is_in_force = type == "decision" and i == #kept.latest
      watch[#watch + 1] = (is_in_force or entry.time >= time - BEFORE) and entry or nil
    end
  end
  self.watches[watch] = true
  return watch
end

---@param watch table
---@return cistern.review.Entry[] entries
---@return integer left_out
function Journal:close_watch(watch)
  self.watches[watch] = nil
  return journal.in_order(tables.map(watch, function(entry)
    return entry
  end)), watch.left_out
end

---@return cistern.review.Entry[] entries of a type that has too many, an even sample
---@return table<string, integer> counts of all, by type
function Journal:result()
  local list, counts = {}, {}
  for type, kept in pairs(self.types) do
    counts[type] = kept.seen
    for _, entry in ipairs(kept) do
      list[#list + 1] = entry
    end
  end
  return journal.in_order(list), counts
end

return journal
