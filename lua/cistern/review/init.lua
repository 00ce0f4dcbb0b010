-- Reviews a recording: finds when callers suffered and why, in one pass and in memory that does not grow with it.

local causes = require "cistern.review.causes"
local episode = require "cistern.review.episode"
local evidence = require "cistern.review.evidence"
local journal = require "cistern.review.journal"
local processes = require "cistern.review.processes"
local symptoms = require "cistern.review.symptoms"
local tables = require "cistern.base.tables"
local tally = require "cistern.review.tally"
local timeline = require "cistern.review.timeline"
local usual = require "cistern.review.usual"

local review = {}

local LULL = 10 -- calm seconds that end an episode
local LEAD_IN = 15 -- seconds that an episode's plots show before it
local PREVIEW = 300 -- seconds
local SILENCE = 10 -- seconds after which a process that has not closed is not merely behind with its writing
local MOST_EPISODES, MOST_GAPS, STEPS = 100, 20, 720

---@class cistern.Review
---@field pool string
---@field from? integer nil if no second was recorded in the period
---@field to? integer
---@field seconds integer that were recorded
---@field total cistern.review.Sums
---@field kinds cistern.review.Sums[]
---@field episodes cistern.review.Episode[] the worst, in the order of time
---@field episode_count integer
---@field episode_seconds integer
---@field events cistern.review.Entry[]
---@field event_counts table<string, integer> by type, including those that `events` leaves out
---@field processes { count: integer, at_once: integer, hosts: integer, reloads: integer, died: integer, unclosed: integer }
---@field gaps { from: integer, to: integer }[] the longest
---@field gap_count integer
---@field timeline cistern.review.Timeline
---@field notes string[]

-- Learns what is usual from the first minutes, since a recording may begin with its trouble.
local function preview(source)
  local norms, left = usual.new(), PREVIEW
  local watch = symptoms.new(norms)
  source:read {
    second = function(second)
      if not next(watch:of(second)) and second.late == 0 then
        norms:add(second)
      end
      left = left - 1
      return left == 0
    end,
  }
  return norms
end

local function keep_greatest(list, item, most, size_of)
  list[#list + 1] = item
  if #list > most then
    local least = #list
    for i, other in ipairs(list) do
      least = size_of(other) < size_of(list[least]) and i or least
    end
    table.remove(list, least)
  end
end

local function add_episode(result, closed)
  result.episode_count = result.episode_count + 1
  result.episode_seconds = result.episode_seconds + closed.to - closed.from
  keep_greatest(result.episodes, closed, MOST_EPISODES, function(each)
    return each.victims
  end)
end

local function close_episode(pass)
  local closed, events, left_out = pass.episode:close(), pass.journal:close_episode()
  if closed then
    closed.events, closed.events_left_out = events, left_out
    add_episode(pass.result, closed)
  end
  pass.episode = nil
  return closed
end

local function note_presence(pass, second)
  local result, time = pass.result, second.time
  if result.to and time > result.to + 1 then
    result.gap_count = result.gap_count + 1
    keep_greatest(result.gaps, { from = result.to, to = time }, MOST_GAPS, function(gap)
      return gap.to - gap.from
    end)
  end
  result.from, result.to, result.seconds = result.from or time, time + 1, result.seconds + 1
  pass.at_once = math.max(pass.at_once, second.processes)
  for id, calls in pairs(second.arrivals_by_process) do
    local process = pass.processes[id] or processes.find(pass.processes, { process = id, host = "?" })
    process.last, process.among = time, second.processes
    if calls > 0 then
      process.last_call = time
    end
  end
end

local function take_second(pass, second, among)
  local time, point = second.time, timeline.point(second)
  note_presence(pass, second)
  pass.tally:add(second)
  pass.result.timeline:add(point)
  if pass.episode and time >= pass.episode.to + LULL then
    close_episode(pass)
  end
  local found, blames = pass.symptoms:of(second), {}
  if next(found) or second.late > 0 then
    blames = pass.causes:of(second, among, found, pass.episode and pass.episode.from or time)
  end
  while pass.lead_in[1] and pass.lead_in[1].time < time - LEAD_IN do
    table.remove(pass.lead_in, 1)
  end
  if blames[1] and not pass.episode then
    pass.episode = episode.open(time, pass.lead_in)
    pass.journal:open_episode(time)
  elseif not blames[1] then
    pass.usual:add(second)
  end
  if pass.episode then
    pass.episode:add(second, point, found, blames)
  end
  table.insert(pass.lead_in, point)
end

-- Those that fell silent together, without closing, while the recording went on.
local function deaths_of(all, ends)
  local dead, deaths, latest_start = {}, {}, {}
  for _, process in pairs(all) do
    latest_start[process.host] = math.max(latest_start[process.host] or 0, process.started or 0)
  end
  for _, process in ipairs(tables.values(all)) do
    local last = not process.closed and process.last
    dead[#dead + 1] = last
        and (last + SILENCE < ends or last + 1 < math.min(latest_start[process.host], ends - 2))
        and process
      or nil
  end
  table.sort(dead, function(a, b)
    return a.last < b.last or a.last == b.last and a.id < b.id
  end)
  for _, process in ipairs(dead) do
    local death = deaths[#deaths]
    if not death or process.last > death.time + SILENCE then
      death = { time = process.last + 1, among = process.among, labels = {} }
      deaths[#deaths + 1] = death
    end
    table.insert(death.labels, process:label())
    death.had_callers = death.had_callers or (process.last_call or 0) >= process.last - 1
  end
  return deaths, #dead
end

local function add_death(pass, death)
  local count = #death.labels
  local entry = { time = death.time, type = "died", who = "process", text = "Ended without closing the pool" }
  entry.processes, entry.count = count, count
  pass.journal:add(entry)
  for _, other in ipairs(pass.result.episodes) do
    if other.from - LULL <= death.time and death.time <= other.to and other.timeline then
      table.insert(other.events, entry)
      journal.in_order(other.events)
    end
  end
  if death.had_callers then
    local cause = evidence.words { cause = "dead", facts = { count = count } }
    local times = { from = death.time, to = death.time }
    -- stylua: ignore
    add_episode(pass.result, tables.merge(times, {
      victims = count, total = tally.new():result(), kinds = {}, processes = death.among, only = death.labels,
      causes = { tables.merge(tables.merge(cause, times), { cause = "dead", share = 1 }) }, events = {}, events_left_out = 0,
    }))
  end
end

local function count_processes(pass)
  local deaths, died = deaths_of(pass.processes, pass.result.to)
  local counts, hosts = { count = 0, unclosed = -died, died = died, at_once = pass.at_once }, {}
  for _, death in ipairs(deaths) do
    add_death(pass, death)
  end
  for _, process in pairs(pass.processes) do
    if process.last then
      counts.count, hosts[process.host] = counts.count + 1, true
      counts.unclosed = counts.unclosed + (process.closed and 0 or 1)
    end
  end
  counts.hosts, counts.reloads = #tables.keys(hosts), pass.journal.reloads
  return counts
end

---@param source cistern.recording.Source of one pool
---@return cistern.Review
function review.run(source)
  -- stylua: ignore
  local result = {
    pool = source.pool, seconds = 0, episodes = {}, episode_count = 0, episode_seconds = 0, gaps = {}, gap_count = 0,
    timeline = timeline.new(STEPS), notes = source.notes,
  }
  local pass = { result = result, processes = {}, lead_in = {}, at_once = 0, usual = preview(source) }
  pass.tally, pass.journal, pass.symptoms = tally.new(), journal.new(), symptoms.new(pass.usual)
  pass.causes = causes.new(pass.processes, pass.usual, pass.symptoms)
  source:read {
    second = function(second, among)
      take_second(pass, second, among)
    end,
    event = function(event)
      local process = processes.find(pass.processes, event)
      pass.journal:take(event, process)
      process:take(event)
    end,
  }
  local last = pass.episode and close_episode(pass)
  if last then
    last.ongoing = last.to == result.to or nil
  end
  result.processes = count_processes(pass)
  result.total, result.kinds = pass.tally:result()
  result.events, result.event_counts = pass.journal:result()
  table.sort(result.episodes, function(a, b)
    return a.from < b.from or a.from == b.from and a.to < b.to
  end)
  return result
end

return review
