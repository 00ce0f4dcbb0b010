-- This process's part in monitoring: it follows orders and publishes its snapshot, once a second and whenever
-- another process asks. In nginx a timer drives it. Elsewhere it runs only when somebody looks.
local core = require "cistern.core"
local history = require "cistern.monitor.history"
local loops = require "cistern.loops"
local orders = require "cistern.monitor.orders"
local pools = require "cistern.pool"
local roster = require "cistern.monitor.roster"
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
local answered, listed, last_second, warmed

local function is_warm(gauges)
  for _, pool in pairs(gauges.pools) do
    if pool.cold then
      return false
    end
  end
  return true
end

local function publish()
  local asked, asked_lists, second = store.get "asked", store.get "asked for lists", math.floor(store.time())
  local new_second = second ~= last_second
  orders.follow(this.pid)
  local taken = totals.add(snapshot.take(new_second), this)
  taken.at, taken.outcomes = core.now(), orders.outcomes
  store.set("process:" .. this.id, taken)
  if asked_lists ~= listed then
    store.set("lists:" .. this.id, snapshot.lists(), LISTS_LIFE)
  end
  -- By slot, so that neither a reload nor a crash during an outage makes the server unready.
  warmed = warmed or is_warm(taken.gauges) and store.set("warmed:" .. this.slot, true)
  store.set("answered:" .. this.id, this.state ~= "gone" and (asked or 0) or nil, ANSWER_LIFE)
  answered, listed, last_second = asked, asked_lists, second

  if new_second and this.state == "running" and store.claim("second:" .. second, 2) then
    history.record(second, totals.of(roster.read(), "pools"))
    store.sweep()
  end
end

local function publish_if_due()
  if not warmed or store.get "asked" ~= answered or math.floor(store.time()) ~= last_second then
    publish()
  end
end

local function has_callers()
  for _, pool in pairs(pools.open) do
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

-- In LuaJIT from before its rolling releases, a compiled `pairs` loop that meets a new type starts again until the
-- compiler has added that case. The compiler never runs in a finalizer, and nothing can be flushed there.
local function shun_compiled_code()
  local jit, util = require "jit", require "jit.util"
  local affected = jit.version:find "beta"
  if affected then
    jit.off()
    jit.flush()
  end
  return function()
    return not (affected and util.traceinfo(1))
  end
end

-- Requests go on after the last timer, and only a finalizer runs late enough to count them. The newest
-- finalizer runs first, so this one still finds the pools.
local function leave()
  this.state = "gone"
  publish()
  local is_safe = shun_compiled_code()
  agent.farewell = newproxy(true)
  getmetatable(agent.farewell).__gc = function()
    if is_safe() then
      pcall(publish)
    end
  end
end

-- nginx ends a worker's timers at a reload. Staying while callers wait lets a resume or a kill reach them.
local function drain()
  local deadline = core.now() + LONGEST_DRAIN
  this.state = "draining"
  while has_callers() and core.now() < deadline do
    publish_if_due()
    ngx.sleep(TICK)
  end
  leave()
end

local function tick(exiting)
  if not exiting then
    publish_if_due()
  elseif this.state == "running" then
    drain()
  end
end

---Starts the timer in an nginx worker. Elsewhere, and a second time, it does nothing.
function agent.start()
  if this.pid ~= 0 or not loops.in_nginx or ngx.get_phase() == "init" then
    return
  end
  loops.enter()
  store.share(ngx.shared.cistern)
  local pid = ngx.worker.pid()
  this.id, this.pid, this.slot = ("%d-%.3f"):format(pid, core.now()), pid, ngx.worker.id() or -1
  last_second, warmed = nil, false
  if ngx.worker.exiting() then
    leave()
  else
    assert(ngx.timer.every(TICK, tick))
    publish()
  end
end

---Every process's snapshot as it was last published, within the last second.
---@return cistern.Snapshot[]
function agent.glance()
  agent.start()
  publish_if_due()
  return roster.read()
end

---Has every process follow its orders and publish afresh, so that the totals hold all that came before.
---@param with_lists? boolean
---@return cistern.Snapshot[]
function agent.gather(with_lists)
  agent.start()
  if with_lists then
    store.count "asked for lists"
  end
  local asked = store.count "asked"
  publish()
  local ids = store.list "answered:"
  store.await(ANSWER_TIMEOUT, function()
    while ids[1] and (store.get("answered:" .. ids[#ids]) or asked) >= asked do
      ids[#ids] = nil
    end
    return not ids[1]
  end)
  return roster.read()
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
