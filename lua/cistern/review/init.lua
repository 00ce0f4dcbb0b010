-- Reviews a recording: finds when callers suffered and why, in one pass and in memory that does not grow with it.

local causes = require "cistern.review.causes"
local deaths = require "cistern.review.deaths"
local episodes = require "cistern.review.episodes"
local journal = require "cistern.review.journal"
local processes = require "cistern.review.processes"
local successions = require "cistern.review.successions"
local symptoms = require "cistern.review.symptoms"
local tables = require "cistern.base.tables"
local tally = require "cistern.review.tally"
local timeline = require "cistern.review.timeline"
local usual = require "cistern.review.usual"

local review = {}

local PREVIEW = 300 -- seconds
local MOST_GAPS, STEPS = 20, 720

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
      local found, is_calm = watch:of(second), second.late == 0
      for _, symptom in pairs(found) do
        is_calm = is_calm and not symptom.queued and not symptom.held
      end
      norms:add(second, is_calm and found or nil)
      left = left - 1
      return left == 0
    end,
  }
  return norms
end

local function note_presence(pass, second)
  local result, time = pass.result, second.time
  if result.to and time > result.to + 1 then
    result.gap_count = result.gap_count + 1
    tables.keep_greatest(result.gaps, { from = result.to, to = time }, MOST_GAPS, function(gap)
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
  local found, blames = pass.symptoms:of(second), {}
  if next(found) or second.late > 0 then
    blames = pass.causes:of(second, among, found, pass.episodes:since(time))
  end
  pass.usual:add(second, episodes.are_confined(blames) and found or nil)
  pass.episodes:add(second, point, blames)
end

local function count_processes(pass)
  local died = deaths.report(pass.processes, pass.result.to, pass.journal, pass.episodes)
  local counts, hosts = { count = 0, unclosed = -died, died = died, at_once = pass.at_once }, {}
  for _, process in pairs(pass.processes) do
    if process.last then
      counts.count, hosts[process.host] = counts.count + 1, true
      counts.unclosed = counts.unclosed + ((process.closed or process.goes_on) and 0 or 1)
    end
  end
  counts.hosts, counts.reloads = #tables.keys(hosts), pass.journal.reloads
  return counts
end

---@param source cistern.recording.Source of one pool
---@return cistern.Review
function review.run(source)
  local result = {
    pool = source.pool,
    seconds = 0,
    gaps = {},
    gap_count = 0,
    timeline = timeline.new(STEPS),
    notes = source.notes,
  }
  local pass = { result = result, processes = {}, at_once = 0, usual = preview(source) }
  pass.tally, pass.journal, pass.symptoms = tally.new(), journal.new(), symptoms.new(pass.usual)
  pass.causes = causes.new(pass.processes, pass.usual, pass.symptoms)
  pass.episodes, pass.successions = episodes.new(pass.journal), successions.new()
  source:read {
    second = function(second, among)
      take_second(pass, second, among)
    end,
    event = function(event)
      local process = processes.find(pass.processes, event)
      pass.journal:take(event, process)
      process:take(event)
      pass.successions:take(event, process)
    end,
  }
  pass.episodes:finish()
  for id, process in pairs(pass.processes) do
    process.goes_on = source.going_on[id]
  end
  result.processes = count_processes(pass)
  result.episodes, result.episode_count = pass.episodes.kept, pass.episodes.count
  result.episode_seconds = math.min(pass.episodes.seconds, result.seconds)
  result.total, result.kinds = pass.tally:result()
  result.events, result.event_counts = pass.journal:result()
  table.sort(result.episodes, function(a, b)
    return a.from < b.from or a.from == b.from and a.to < b.to
  end)
  return result
end

return review
