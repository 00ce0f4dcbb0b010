-- Processes that ended without closing their pool. That shows only once the recording has gone on without them.

local evidence = require "cistern.review.evidence"
local journal = require "cistern.review.journal"
local tables = require "cistern.base.tables"
local tally = require "cistern.review.tally"

local deaths = {}

local SILENCE = 5 -- seconds after which a process is not merely behind with its writing

-- Those that fell silent together are one group.
local function find(all, ends)
  local dead, groups, latest_start = {}, {}, {}
  for _, process in pairs(all) do
    latest_start[process.host] = math.max(latest_start[process.host] or 0, process.started or 0)
  end
  for _, process in ipairs(tables.values(all)) do
    local last = not process.closed and not process.goes_on and process.last
    dead[#dead + 1] = last
        and (last + SILENCE < ends or last + 1 < math.min(latest_start[process.host], ends - 2))
        and process
      or nil
  end
  table.sort(dead, function(a, b)
    return a.last < b.last or a.last == b.last and a.id < b.id
  end)
  for _, process in ipairs(dead) do
    local death = groups[#groups]
    if not death or process.last > death.time + SILENCE then
      death = { time = process.last + 1, among = process.among, labels = {} }
      groups[#groups + 1] = death
    end
    table.insert(death.labels, process:label())
    death.had_callers = death.had_callers or (process.last_call or 0) >= process.last - 1
  end
  return groups, #dead
end

local function episode_of(death)
  local count, times = #death.labels, { from = death.time, to = death.time }
  local cause = tables.merge(evidence.words { cause = "dead", facts = { count = count } }, times)
  cause.cause, cause.share = "dead", 1
  -- stylua: ignore
  return tables.merge(times, {
    severity = count, total = tally.new():result(), kinds = {}, processes = death.among, only = death.labels,
    causes = { cause }, events = {}, events_left_out = 0,
  })
end

---Enters each death among the events, and as an episode if it had callers.
---@param processes table<string, cistern.review.Process>
---@param ends integer when the recording does
---@param log cistern.review.Journal
---@param episodes cistern.review.Episodes
---@return integer count of the processes
function deaths.report(processes, ends, log, episodes)
  local groups, count = find(processes, ends)
  for _, death in ipairs(groups) do
    local entry =
      { time = death.time, type = "died", who = "process", text = "Ended without closing the pool" }
    entry.processes, entry.count = #death.labels, #death.labels
    log:add(entry)
    for _, other in ipairs(episodes.kept) do
      if other.timeline and other.timeline.first <= death.time and death.time <= other.to then
        table.insert(other.events, entry)
        journal.in_order(other.events)
      end
    end
    if death.had_callers then
      episodes:keep(episode_of(death))
    end
  end
  return count
end

return deaths
