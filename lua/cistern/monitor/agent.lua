-- This process's part in monitoring: it follows orders and publishes its snapshot, once a second and whenever
-- another process asks. In nginx a timer drives it. Elsewhere it runs only when somebody looks.
local core = require "cistern.core"
local history = require "cistern.monitor.history"
local journal = require "cistern.monitor.journal"
local loops = require "cistern.loops"
local order_log = require "cistern.monitor.order_log"
local pools = require "cistern.pool"
local processes = require "cistern.monitor.processes"
local snapshot = require "cistern.monitor.snapshot"
local store = require "cistern.monitor.store"
local totals = require "cistern.monitor.totals"

local TICK = 0.1
local ANSWER_TIMEOUT = 1
local ANSWER_LIFE = 3
local LISTS_LIFE = 10
local LONGEST_DRAIN = 30

local ngx = rawget(_G, "ngx")

local agent = {}

-- Outside nginx there is one process, and it goes by 0.
local this = { id = "0", pid = 0, slot = 0, state = "running" }
local answered, listed, last_second, warmed, drain_deadline

local function is_warm(gauges)
  for _, pool in pairs(gauges.pools) do
    if pool.cold and not pool.replica then
      return false
    end
  end
  return true
end

local function publish()
  local asked, asked_lists, second = store.get "asked", store.get "asked for lists", math.floor(store.time())
  local new_second = second ~= last_second
  order_log.follow(this.pid)
  local taken = totals.add(snapshot.take(new_second), this)
  taken.at, taken.outcomes = core.now(), order_log.outcomes
  processes.write(taken, asked ~= answered)
  history.offer(this.id, this.state ~= "gone" and taken.gauges.pools or {})
  snapshot.save_journal(function(own)
    return journal.write(this.id, own)
  end)
  if asked_lists ~= listed then
    -- With the gauges of the same moment, to which the rows add up.
    store.set(
      "lists:" .. this.id,
      { at = taken.at, gauges = taken.gauges, pools = snapshot.lists() },
      LISTS_LIFE
    )
  end
  -- By slot, so that neither a reload nor a crash during an outage makes the server unready.
  warmed = warmed or is_warm(taken.gauges) and store.set("warmed:" .. this.slot, true)
  store.set("answered:" .. this.id, this.state ~= "gone" and (asked or 0) or nil, ANSWER_LIFE)
  answered, listed, last_second = asked, asked_lists, second

  if new_second and this.state == "running" and store.claim("second:" .. second, 2) then
    history.record(second, processes.living())
    store.sweep()
  end
end

local function publish_if_due()
  if not warmed or store.get "asked" ~= answered or math.floor(store.time()) ~= last_second then
    publish()
  end
end

local function has_callers()
  for _, pool in ipairs(pools.of_all_servers()) do
    for _, connection in ipairs(pool:connections()) do
      if connection.running then
        return true
      end
    end
    if pool:stats().waiting > 0 then
      return true
    end
  end
  return false
end

local function tick(state)
  if state ~= this.state then
    this.state, drain_deadline = state, core.now() + LONGEST_DRAIN
    publish()
  else
    publish_if_due()
  end
  -- A request keeps its worker alive, but nginx knows nothing of a thread task's statement.
  return state == "draining" and core.now() < drain_deadline and has_callers()
end

---@return table? dictionary this block's, if it has one
function agent.dictionary()
  return ngx.shared[store.DICTIONARY]
end

---Starts the timer in an nginx worker. Elsewhere, and a second time, it does nothing.
function agent.start()
  if this.pid ~= 0 or not loops.in_nginx or ngx.get_phase() == "init" then
    return
  end
  loops.enter()
  store.share(agent.dictionary())
  local pid = ngx.worker.pid()
  this.id, this.pid, this.slot = ("%d-%.3f"):format(pid, core.now()), pid, ngx.worker.id() or -1
  last_second, warmed = nil, false
  local started, problem = require("cistern.loops.nginx").every(TICK, tick)
  assert(started or ngx.worker.exiting(), problem)
  this.state = started and "running" or "gone"
  publish()
end

---Every process's snapshot as it was last published, within the last second.
---@return cistern.Snapshot[]
function agent.last_published()
  agent.start()
  publish_if_due()
  return processes.read()
end

---Has every process follow its orders and publish afresh, so that the totals hold all that came before.
---@param with_lists? boolean
---@return cistern.Snapshot[]
function agent.gather(with_lists)
  agent.start()
  if with_lists then
    store.count "asked for lists"
  end
  local asked, asked_at = store.count "asked", core.now()
  publish()
  local ids = store.list "answered:"
  store.await(ANSWER_TIMEOUT, function()
    while ids[1] and (store.get("answered:" .. ids[#ids]) or asked) >= asked do
      ids[#ids] = nil
    end
    return not ids[1]
  end)
  local snapshots, has_waited = processes.read(), core.now() - asked_at >= ANSWER_TIMEOUT
  for _, one in ipairs(snapshots) do
    one.is_silent = has_waited and one.current and one.at < asked_at
  end
  return snapshots
end

---@return integer warm how many workers have warmed up at least once
---@return integer count
function agent.warmed()
  if not store.is_shared() then
    return warmed and 1 or 0, 1
  end
  local warm = 0
  for slot = 0, ngx.worker.count() - 1 do
    warm = warm + (store.get("warmed:" .. slot) and 1 or 0)
  end
  return warm, ngx.worker.count()
end

return agent
