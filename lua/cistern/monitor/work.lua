-- A pool's kinds and hot keys: each process's last second of them, their sums, and the locks that they wait for.
local tables = require "cistern.base.tables"
local totals = require "cistern.monitor.totals"
local unicode = require "cistern.output.unicode"

---@class cistern.Work
---@field name? string a kind's
---@field is_client? boolean
---@field label? string a kind's, in the metrics
---@field key? string
---@field is_full? boolean it holds max_per_key, in some process
---@field busy integer
---@field waiting integer
---@field acquired integer since the pool began to follow it
---@field refused integer
---@field throughput number
---@field refusal_rate number
---@field concurrency number the connections that it held on average, going by the leases that ended
---@field hold_mean? number
---@field queue_length? number the same for a kind's callers that waited
---@field wait_mean? number

local work = {}

-- A key may have a kilobyte, so few are shared.
local LISTS = { kinds = { id = "name", most = 32 }, keys = { id = "key", most = 10 } }

local function top(entries, list)
  local id, most = LISTS[list].id, LISTS[list].most
  totals.top(
    entries,
    list == "keys" and most or #entries,
    "waiting",
    "refusal_rate",
    "busy",
    "concurrency",
    "acquired",
    id
  )
  return list == "kinds" and totals.fold(entries, most) or entries
end

local function read(pool, list)
  local by_id = {}
  for _, entry in ipairs(pool[list](pool)) do
    -- Names that were cut to fit may be the same.
    local id = entry[LISTS[list].id]
    by_id[id] = by_id[id] and totals.add(by_id[id], entry) or entry
  end
  return by_id
end

local function refusals(entry)
  return entry.refused or (entry.timeouts or 0) + (entry.rejected or 0)
end

local NOTHING = { acquired = 0, released = 0, hold_seconds = 0, wait_seconds = 0 }

local function rates(before, after, interval)
  -- The pool may have forgotten it, and counted afresh.
  if not before or after.released < before.released or refusals(after) < refusals(before) then
    before = NOTHING
  end
  local function rate(increase)
    return totals.round(math.max(increase, 0) / interval)
  end
  return {
    throughput = rate(after.released - before.released),
    refusal_rate = rate(refusals(after) - refusals(before)),
    concurrency = rate(after.hold_seconds - before.hold_seconds),
    queue_length = after.wait_seconds and rate(after.wait_seconds - before.wait_seconds),
  }
end

---Reads the counters as an interval ends, unless nothing has happened in it.
---@param pool cistern.Pool
---@param memory cistern.PoolMemory as of the interval's start
---@param stats table
---@param now number
---@return table? work for the memory
function work.end_interval(pool, memory, stats, now)
  local last, before = memory.work or { kinds = {}, keys = {} }, memory.before or {}
  if
    stats.arrivals == before.arrivals
    and stats.released == before.released
    and stats.timeouts == before.timeouts
  then
    return { kinds = last.kinds, keys = last.keys }
  end
  local ended = { kinds = read(pool, "kinds"), keys = read(pool, "keys") }
  if memory.before_at then
    ended.before, ended.interval = { kinds = last.kinds, keys = last.keys }, now - memory.before_at
  end
  return ended
end

local STILL = { throughput = 0, refusal_rate = 0, concurrency = 0 }

---This process's busiest.
---@param pool cistern.Pool
---@param memory cistern.PoolMemory
---@param list "kinds"|"keys"
---@return cistern.Work[]
function work.list(pool, memory, list)
  local entries, last = {}, memory.work or {}
  for id, now in pairs(read(pool, list)) do
    local after = last.before and last[list][id]
    local recent = after and rates(last.before[list][id], after, last.interval) or STILL
    local entry =
      tables.merge(recent, tables.pick(now, { "busy", "waiting", "acquired", "is_client", "is_full" }))
    entry[LISTS[list].id], entry.refused = unicode.valid(id), refusals(now)
    entries[#entries + 1] = entry
  end
  return top(entries, list)
end

---Little's law: the mean time of each caller, from how many there are on average. Only the latter adds up.
---@param callers number
---@param entry cistern.Work
---@return number
function work.time_in(callers, entry)
  return entry.throughput > 0 and totals.round(callers / entry.throughput) or 0
end

---Over the lists of several processes, with the one that has most waiters first.
---@param parts table<string, cistern.Work[]>[]
---@param list "kinds"|"keys"
---@return cistern.Work[]
function work.add_up(parts, list)
  local sums = {}
  for _, part in ipairs(parts) do
    for _, entry in ipairs(part[list] or {}) do
      local id = entry[LISTS[list].id]
      sums[id] = totals.add(sums[id] or {}, entry)
    end
  end
  local kept = top(tables.values(sums), list)
  for _, sum in ipairs(kept) do
    sum.hold_mean = work.time_in(sum.concurrency, sum)
    sum.wait_mean = sum.queue_length and work.time_in(sum.queue_length, sum)
  end
  return kept
end

---@param blocker cistern.Blocker
---@return string such as "a row of stock"
function work.describe_lock(blocker)
  if blocker.lock == "transactionid" or blocker.lock == "tuple" then
    return blocker.relation and "a row of " .. blocker.relation or "a row"
  elseif blocker.lock == "relation" then
    return "a lock on " .. (blocker.relation or "a table")
  end
  return ("%s %s lock"):format(blocker.lock:find "^[aeiou]" and "an" or "a", blocker.lock)
end

return work
