-- The snapshots of a server's processes. When a process has ended, its counters move into one record of
-- all the departed, so that totals never fall and reloads leave nothing behind.
local core = require "cistern.core"
local journal = require "cistern.monitor.journal"
local json = require "cistern.output.json"
local kind_metrics = require "cistern.monitor.kind_metrics"
local loops = require "cistern.loops"
local order_log = require "cistern.monitor.order_log"
local store = require "cistern.monitor.store"
local tables = require "cistern.base.tables"
local totals = require "cistern.monitor.totals"

local processes = { STALLED_AFTER = 3 }

-- For this long the record names a process that it has taken in, so that no reader counts it twice.
local REMEMBERED_FOR = 60
local LONGEST_UNWRITTEN = 15
local MOST_CLIENTS = 1024
local ESRCH = 3

-- Only in nginx are there other processes. The name is private, since C declarations are global.
local ffi
if loops.in_nginx then
  ffi = require "ffi"
  ffi.cdef 'int cistern_probe_process(int pid, int signal) __asm__("kill");'
end

local function has_ended(pid)
  return ffi.C.cistern_probe_process(pid, 0) ~= 0 and ffi.errno() == ESRCH
end

local function read_departed()
  return store.read "departed" or { ids = {}, counters = { pools = {}, worker_pools = {} } }
end

-- Each generation of workers may have met new names.
local function bound_clients(pool, known)
  local room, clients = MOST_CLIENTS - #tables.keys(known), pool.clients
  for _, name in ipairs(tables.keys(clients)) do
    room = room - (known[name] and 0 or 1)
    if room < 0 and not known[name] and name ~= totals.OTHERS then
      clients[totals.OTHERS] = totals.add(clients[totals.OTHERS] or {}, clients[name])
      clients[name] = nil
    end
  end
end

local function keep_outcomes(departed, last)
  local kept = {}
  for _, order in ipairs(order_log.list()) do
    local key = ("%d"):format(order.number)
    local before, own = (departed.outcomes or {})[key], order_log.part_of(order, last)
    kept[key] = (before or own) and totals.add(before or {}, own)
  end
  departed.outcomes = kept
end

local function retire(id)
  local departed, last, now = read_departed(), store.read("process:" .. id), core.now()
  if last and not departed.ids[id] then
    for name, pool in pairs(last.counters.pools) do
      bound_clients(pool, (departed.counters.pools[name] or {}).clients or {})
    end
    totals.add(departed.counters, last.counters)
    for name, pool in pairs(departed.counters.pools) do
      kind_metrics.prune(pool.by_kind or {}, name)
    end
    keep_outcomes(departed, last)
    for other, since in pairs(departed.ids) do
      departed.ids[other] = now - since < REMEMBERED_FOR and since or nil
    end
    departed.ids[id] = now
    if not store.set("departed", departed) then
      return false
    end
    journal.retire(last)
  end
  return store.set("process:" .. id, nil)
end

-- The JSON of each pool's gauges and counters, for as long as the snapshots give the same tables.
local encoded = setmetatable({}, { __mode = "k" })

local function encode_gauges(name, gauges)
  encoded[gauges] = encoded[gauges] or ("%s:%s"):format(json.scalar(name), json.encode(gauges))
  return encoded[gauges]
end

-- It lacks its end: the value of open_seconds, and a brace.
local function encode_counters(name, counters)
  if not encoded[counters] then
    local rest = tables.copy(counters)
    rest.open_seconds = nil
    encoded[counters] = ('%s:%s,"open_seconds":'):format(json.scalar(name), json.encode(rest):sub(1, -2))
  end
  return encoded[counters]
end

local function encode(snapshot)
  local head = tables.copy(snapshot)
  head.gauges, head.counters = nil, nil
  local parts, count = { json.encode(head):sub(1, -2), ',"gauges":{"pools":{' }, 2
  for name, gauges in pairs(snapshot.gauges.pools) do
    parts[count + 1], parts[count + 2], count = encode_gauges(name, gauges), ",", count + 2
  end
  count = parts[count] == "," and count or count + 1
  parts[count] = ('},"worker_pools":%s},"counters":{"pools":{'):format(
    json.encode(snapshot.gauges.worker_pools)
  )
  for name, counters in pairs(snapshot.counters.pools) do
    parts[count + 1], parts[count + 2] = encode_counters(name, counters), json.scalar(counters.open_seconds)
    parts[count + 3], count = "},", count + 3
  end
  parts[count] = parts[count] == "}," and "}" or parts[count]
  parts[count + 1] = ('},"worker_pools":%s}}'):format(json.encode(snapshot.counters.worker_pools))
  return table.concat(parts)
end

local function has_same_pools(a, b)
  for name, gauges in pairs(a.gauges.pools) do
    if gauges ~= b.gauges.pools[name] then
      return false
    end
  end
  return true
end

local function all_but_pools(snapshot)
  return json.encode {
    snapshot.id,
    snapshot.state,
    snapshot.outcomes,
    snapshot.gauges.worker_pools,
    snapshot.counters.worker_pools,
  }
end

local stored, stored_rest

---One that differs from the last only in its time and `open_seconds` is not written out each second, unless it was asked for.
---@param snapshot cistern.Snapshot this process's
---@param is_asked_for boolean
function processes.write(snapshot, is_asked_for)
  local rest = all_but_pools(snapshot)
  local is_same = stored
    and rest == stored_rest
    and has_same_pools(snapshot, stored)
    and has_same_pools(stored, snapshot)
  if
    is_same
    and not is_asked_for
    and snapshot.at - stored.at < LONGEST_UNWRITTEN
    and store.set("same at:" .. snapshot.id, snapshot.at, LONGEST_UNWRITTEN)
  then
    return
  end
  local is_stored = store.set("process:" .. snapshot.id, encode(snapshot))
  if is_stored and not (stored and stored.id == snapshot.id) then
    store.count "joined"
  end
  stored, stored_rest = is_stored and snapshot or nil, rest
end

---Every process's snapshot, and last the record of the departed. Running ones come first, since where
---workers differ, as in a policy's path, the first speaks for all.
---@return cistern.Snapshot[]
function processes.read()
  local found = {}
  for _, id in ipairs(store.list "process:") do
    local same_at, snapshot = store.get("same at:" .. id), store.read("process:" .. id)
    if snapshot then
      found[#found + 1], snapshot.at = snapshot, math.max(snapshot.at, same_at or 0)
    end
  end
  -- Read second, since a process joins the departed before its snapshot is removed.
  local departed, snapshots = read_departed(), {}
  for _, snapshot in ipairs(found) do
    if store.is_shared() and has_ended(snapshot.pid) then
      -- The privileged agent has no slot, and nginx ends it with no notice.
      snapshot.state, snapshot.crashed = "gone", snapshot.state ~= "gone" and snapshot.slot ~= -1
      store.exclusively("departed", function()
        return retire(snapshot.id)
      end)
    elseif snapshot.state ~= "gone" and core.now() - snapshot.at > processes.STALLED_AFTER then
      snapshot.state = "stalled"
    end
    snapshot.current = snapshot.state == "running" or snapshot.state == "draining"
    snapshots[#snapshots + 1] = not departed.ids[snapshot.id] and snapshot or nil
  end
  table.sort(snapshots, function(a, b)
    if (a.state == "running") ~= (b.state == "running") then
      return a.state == "running"
    end
    return a.pid < b.pid
  end)
  snapshots[#snapshots + 1] =
    { state = "gone", counters = departed.counters, outcomes = departed.outcomes or {} }
  return snapshots
end

local known, known_at = {}, nil

---The ids of the processes that have not ended, with no snapshot read unless one must join the departed.
---@return string[]
function processes.living()
  local joined, living = store.get "joined", {}
  if joined ~= known_at or not joined then
    known, known_at = store.list "process:", joined
  end
  for _, id in ipairs(known) do
    living[#living + 1] = not (store.is_shared() and has_ended(tonumber(id:match "^%d+"))) and id or nil
  end
  if #living < #known then
    processes.read()
    known_at = nil
  end
  return living
end

return processes
