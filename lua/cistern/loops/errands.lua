-- Runs the Lua that a pool's own threads ask for, beside the callers that may be waiting for it: in a timer in
-- nginx, in a coroutine of the running loop in cqueues and luv, and in a script inside its calls.
local core = require "cistern.core"
local fail = require "cistern.base.fail"
local tickets = require "cistern.loops.tickets"

local LOOK_INTERVAL = 0.05
-- A script may be away for long after its call, so a quick errand is seen to its end first.
local HEAD_START = 0.1
-- How long a pool's calls wait for an errand that is urgent, or that a script was late for.
local LONG_HEAD_START = 1
-- Each takes one of nginx's running timers.
local MOST_STUCK = 16

local unpack = table.unpack or rawget(_G, "unpack")
local ngx = rawget(_G, "ngx")
local nginx = ngx and ngx.get_phase and require "cistern.loops.nginx"

---@class cistern.Errand
---@field handle userdata the pool that it serves, and so may not use
---@field run fun() may wait, and never raises
---@field is_wanted fun(exiting: boolean?): boolean false once it has ended, or may be dropped
---@field patience number the seconds for which it may hold up a thread that has nothing else to run it beside
---@field late? boolean it fell due while the program was away
---@field urgent? boolean its pool's calls may fail if they go first
---@field thread? thread
---@field ticket? integer
---@field alarm? userdata
---@field threads? table<thread, true> in cqueues, its coroutines that have used cistern
---@field waits? table<userdata, integer> and their tickets, by call

local errands = {
  ---Whether there has been any source of errands.
  active = false,
  ---The core raises it when a source has one.
  signal = core.signal(),
}

---@type table<userdata, fun(exiting: boolean?): cistern.Errand?> by pool
local sources = {}
---@type table<any, cistern.Errand> by the coroutine or the cqueues controller that runs each
local hosted = setmetatable({}, { __mode = "k" })
---@type cistern.Errand? the one that a blocked thread is running
local current

---Takes all before it starts any, since an errand may add or remove a source.
---@return boolean any
local function start_each(start, exiting)
  local taken
  for _, take in pairs(sources) do
    local errand = take(exiting)
    if errand then
      taken = taken or {}
      taken[#taken + 1] = errand
    end
  end
  for i = 1, taken and #taken or 0 do
    start(taken[i])
  end
  return taken ~= nil
end

---@type table<userdata, { ends_at: number, over: cistern.core.Signal }> by pool
local head_starts = {}

---@return fun() run in place of the errand's own
local function with_head_start(errand)
  local head_start = { ends_at = core.now() + LONG_HEAD_START, over = core.signal() }
  head_starts[errand.handle] = head_start
  return function()
    errand.run()
    head_start.over:raise()
  end
end

local function let_errand_lead(handle, loop)
  local head_start = head_starts[handle]
  local call = assert(core.call_signal(head_start.over, math.max(head_start.ends_at - core.now(), 0)))
  loop.wait(call)
  core.finish(call)
  if head_starts[handle] == head_start then
    head_starts[handle] = nil
  end
end

-- ---- In nginx's loop ----

local polling, stuck = false, setmetatable({}, { __mode = "k" })

-- An errand that is stuck is killed. But nginx would leave the sleep of a coroutine inside it pointing at the
-- freed request, so that one has to come back first.
local function run_in_timer(_, errand)
  ngx.ctx[errands] = errand
  local thread = ngx.thread.spawn(errand.run)
  while errand.is_wanted(ngx.worker.exiting()) do
    ngx.sleep(LOOK_INTERVAL)
  end
  while coroutine.status(thread) == "normal" do
    stuck[errand] = true
    ngx.sleep(LOOK_INTERVAL)
  end
  stuck[errand] = nil
  ngx.thread.kill(thread)
end

local function start_in_timer(errand)
  local count = 0
  for other in pairs(stuck) do
    count = count + (other.handle == errand.handle and 1 or 0)
  end
  if count >= MOST_STUCK then
    return
  end
  local started, problem = ngx.timer.at(0, run_in_timer, errand)
  if not started then
    ngx.log(ngx.ERR, "cistern cannot start a timer: ", problem)
  end
end

local function poll()
  start_each(start_in_timer, ngx.worker.exiting())
end

local function poll_while_busy()
  if polling then
    return
  end
  polling = true
  repeat
    poll()
    ngx.sleep(LOOK_INTERVAL)
  until not core.nginx_holds_anything()
  polling = false
end

---In an nginx worker, has errands start by themselves from now on. One that is exiting polls while it has callers.
function errands.start()
  if not nginx or not errands.active or polling or ngx.get_phase() == "init" then
    return
  end
  polling = nginx.every(LOOK_INTERVAL, poll) or false
  ngx.timer.at(0, polling and poll or poll_while_busy)
end

-- ---- In cqueues and luv ----

local outer_of = setmetatable({}, { __mode = "kv" })

local function running_controller()
  return package.loaded.cqueues and package.loaded.cqueues.running()
end

-- It gets a controller of its own, so that one that is stuck can be dropped, and the program's loop can end.
local function start_in_loop(errand)
  local controller, run = running_controller(), errand.urgent and with_head_start(errand) or errand.run
  if not controller then
    local thread = coroutine.create(run)
    hosted[thread] = errand
    coroutine.resume(thread)
    return
  end
  local outer, inner = outer_of[controller] or controller, package.loaded.cqueues.new()
  hosted[inner], outer_of[inner] = errand, outer
  local returned = false
  errand.threads, errand.waits = {}, {}
  inner:wrap(function()
    run()
    returned = true
  end)
  outer:wrap(function()
    while errand.is_wanted() do
      inner:step(LOOK_INTERVAL)
    end
    if not returned then
      for call, ticket in pairs(errand.waits) do
        tickets.wakers[ticket] = nil
        core.finish(call)
      end
      core.take_back_from(errand.threads)
    end
  end)
end

---Notes what the errand comes to hold, which goes back if it is dropped.
local function noting(errand, loop)
  errand.threads[coroutine.running()] = true
  return {
    wait = function(call)
      loop.wait(call, errand.waits)
      errand.waits[call] = nil
    end,
  }
end

local watch, watch_ticket = nil, 0

-- A call that ends when the signal is raised. It counts as no wait, and so keeps no loop alive.
local function keep_watch()
  if watch and not core.done(watch) then
    return
  end
  repeat
    if watch then
      tickets.wakers[watch_ticket] = nil
      core.finish(watch)
    end
    errands.signal:lower()
    watch = assert(core.call_signal(errands.signal, math.huge))
    watch_ticket = core.new_ticket(watch) or 0
  until watch_ticket > 0
  tickets.wakers[watch_ticket] = function()
    keep_watch()
    start_each(start_in_loop)
  end
end

-- ---- On a thread that blocks ----

---@type table<cistern.Errand, userdata> the call that each waits for
local paused = {}
---@type table<thread, true> their coroutines
local beside = {}

local function enter(errand, run, argument)
  local outer = current
  current = errand
  run(argument)
  current = outer
end

local function unpause(errand)
  paused[errand], beside[errand.thread], tickets.wakers[errand.ticket or 0] = nil, nil, nil
end

local function resume(errand)
  unpause(errand)
  enter(errand, coroutine.resume, errand.thread)
end

---An errand's waits in a script. The ticket lets a loop that the script starts later go on with it.
---@type cistern.Loop
local aside = {
  wait = function(call)
    local errand = current --[[@as cistern.Errand]]
    errand.ticket = core.new_ticket(call)
    while errand.ticket do
      paused[errand], beside[errand.thread] = call, true
      tickets.wakers[errand.ticket] = function()
        resume(errand)
      end
      coroutine.yield()
      errand.ticket = core.new_ticket(call)
    end
  end,
}

-- nginx has no coroutines in the phases that block.
local function start_blocked(errand)
  if nginx then
    errand.alarm = assert(core.call_signal(nil, errand.patience))
    enter(errand, errand.run)
    core.finish(errand.alarm)
  else
    errand.thread = coroutine.create((errand.urgent or errand.late) and with_head_start(errand) or errand.run)
    resume(errand)
  end
end

---Runs errands until the wait for `call` is over, or with `briefly` until none is left.
local function serve(call, briefly)
  while true do
    local owners, calls = {}, { watch }
    for errand, awaited in pairs(paused) do
      if errand.is_wanted() then
        calls[#calls + 1] = awaited
        owners[#calls] = errand
      else
        unpause(errand)
        core.finish(awaited)
        core.take_back_from { [errand.thread] = true }
      end
    end
    if briefly and not calls[2] then
      return
    end
    calls[#calls + 1] = current and current.alarm
    calls[#calls + 1] = call
    local over = core.block_for_any(unpack(calls))
    if over == #calls then
      return
    elseif over == 1 then
      keep_watch()
      start_each(start_blocked)
    elseif owners[over] then
      resume(owners[over])
    else
      core.finish(call)
      error("it waited for longer than connect_timeout, in a phase of nginx that blocks", 0)
    end
  end
end

local serving = setmetatable({}, {
  __index = function(self, loop)
    self[loop] = {
      blocks = true,
      beside = beside,
      wait = function(call)
        serve(call)
        loop.wait(call)
      end,
    }
    return self[loop]
  end,
})

local function catch_up()
  local started = start_each(start_blocked)
  if next(paused) then
    core.loop_run()
    local timer = assert(core.call_signal(nil, started and HEAD_START or 0))
    serve(timer, true)
    core.finish(timer)
  end
end

-- ---- For loops.check ----

local function running_errand()
  if nginx then
    return current or ngx.get_phase() == "timer" and ngx.ctx[errands]
  end
  return hosted[running_controller() or coroutine.running() or errands] or current
end

---Starts what is due, and gives a loop whose waits see to what falls due later.
---@param pool? { handle: userdata } the one that is about to be used
---@param loop cistern.Loop
---@return cistern.Loop? loop
---@return string? message
---@return string? code
---@return table? details
function errands.adapt(pool, loop)
  local errand = running_errand()
  if errand and pool and errand.handle == pool.handle then
    return fail("invalid", "a pool cannot be used to fetch its own credentials")
  elseif errand and errand.thread and errand.thread == coroutine.running() and core.can_yield() then
    return aside
  end
  errands.start()
  if loop.blocks then
    keep_watch()
    catch_up()
    loop = serving[loop]
  elseif not nginx then
    keep_watch()
    start_each(start_in_loop)
    loop = errand and errand.waits and noting(errand, loop) or loop
  end
  if pool and head_starts[pool.handle] then
    let_errand_lead(pool.handle, loop)
  end
  return loop
end

---@param handle userdata a pool's
---@param take? fun(exiting: boolean?): cistern.Errand? gives the errand that is due, if any. nil removes it
function errands.set_source(handle, take)
  sources[handle], head_starts[handle] = take, nil
  errands.active = errands.active or take ~= nil
  errands.start()
end

return errands
