-- Waiting in nginx: a request sleeps on a semaphore that the end of its call posts.
local core = require "cistern.core"
local ffi = require "ffi"
local hooks = require "cistern.loops.hooks"

local LONGEST_WAIT = 3600
local NGX_OK = 0
local CAN_YIELD = {
  server_rewrite = true,
  rewrite = true,
  access = true,
  precontent = true,
  preread = true,
  content = true,
  timer = true,
  proxy_ssl_cert = true,
  proxy_ssl_verify = true,
  ssl_client_hello = true,
  ssl_cert = true,
  ssl_session_fetch = true,
}

local ngx = rawget(_G, "ngx")
local subsystem = ngx.config.subsystem
assert(core.nginx_check_build())
local get_phase, semaphore_for, next_obstacle = ngx.get_phase, core.nginx_semaphore_for, core.nginx_obstacle

-- The name is private, since C declarations are global.
ffi.cdef 'intptr_t cistern_no_timers_left(void) __asm__("ngx_event_no_timers_left");'

local nginx = {}

local attached, delivering, learnt = false, false, false
local seen_main = subsystem ~= "http" -- only http has subrequests
local duties, draining, drained = {}, false, false
local lasts, asks = false, false
local drain

---@type cistern.Loop
local loop = {
  wait = function(call)
    -- A semaphore can hold a post that was meant for an earlier call, so the call itself is asked each time.
    local semaphore = semaphore_for(call)
    while semaphore do
      local ok, problem = semaphore:wait(LONGEST_WAIT)
      if not ok and problem ~= "timeout" then
        error("cistern cannot wait here: " .. problem)
      end
      semaphore = semaphore_for(call)
    end
  end,
}

local function block(call)
  core.nginx_block(call)
  -- Or timers that are set next would count from before the wait.
  ngx.update_time()
end

-- The worker serves nobody yet.
---@type cistern.Loop
local starting = { blocks = true, wait = block, before_call = core.nginx_begin_start_up }

-- A script of the resty command holds up only itself.
---@type cistern.Loop
local console = { blocks = true, wait = block }

local function learn_coroutines()
  learnt = true
  if not core.nginx_learn_coroutines(coroutine.create(learn_coroutines)) then
    ngx.log(
      ngx.WARN,
      "cistern cannot follow the coroutines of this ",
      subsystem,
      " Lua module: see its nginx.md, Limits"
    )
  end
end

---@return thread[] lineage the running coroutine, and those that it runs under as far as its thread
---@return boolean in_handler that thread is a handler's own, and no light thread
function nginx.lineage()
  if not learnt and CAN_YIELD[get_phase()] and nginx.enter() then
    learn_coroutines()
  end
  return { coroutine.running() or nginx, core.nginx_resumers() }, core.nginx_in_handler()
end

local function is_subrequest()
  local phase = get_phase()
  return phase ~= "timer" and not phase:find "ssl" and ngx.is_subrequest
end

-- What an earlier handler or a killed thread of this request held is rolled back before anything is sent.
local function clear_the_way(wait)
  if drained then
    drained = not ngx.timer.at(0, drain)
  end
  if not learnt then
    learn_coroutines()
  end
  if not seen_main and not is_subrequest() then
    seen_main = true
    core.nginx_learn_requests()
  end
  local obstacle = next_obstacle()
  while obstacle do
    wait(obstacle)
    core.finish(obstacle)
    obstacle = next_obstacle()
  end
  return obstacle ~= false
end

function loop.before_call()
  if not clear_the_way(loop.wait) then
    return "cannot wait in a coroutine that was made outside a request, or by LuaJIT's own library"
  end
end

function console.before_call()
  clear_the_way(block)
end

local function run_duties(state)
  local stays = false
  for _, duty in ipairs(duties) do
    stays = duty(state) or stays
  end
  return stays
end

-- nginx lets an old worker exit once no request has a timer there. This has none while it runs, so it can ask
-- that same question. Two that asked would wait for each other, so of the Lua states in a process (those of http
-- and stream) only the first does. The other stays while its requests hold anything, and comes back at their next
-- call. So does a request's own state with the code cache off, which a repeating timer would keep for good.
local function has_requests()
  if asks then
    return ffi.C.cistern_no_timers_left() ~= NGX_OK
  end
  return core.nginx_holds_anything()
end

function drain()
  if draining then
    return
  end
  asks, draining = asks or lasts and core.nginx_claim_drain(), true
  while run_duties "draining" or has_requests() do
    ngx.sleep(hooks.INTERVAL)
  end
  draining, drained = false, true
  run_duties "gone"
end

---Runs `duty` again and again, after a reload too, and a last time as the worker exits. By returning true it
---keeps an old worker alive. It must not wait.
---@param interval number
---@param duty fun(state: "running"|"draining"|"gone"): boolean?
---@return boolean? started not if the worker was already exiting: nginx aborts over a first timer that is so late
---@return string? problem
function nginx.every(interval, duty)
  nginx.enter()
  if not lasts then
    if ngx.worker.exiting() then
      return nil, "process exiting"
    end
    drained = not ngx.timer.at(0, drain)
  elseif not draining then
    local started, problem = ngx.timer.every(interval, function(exiting)
      if not exiting then
        duty "running"
      else
        drain()
      end
    end)
    if not started then
      return nil, problem
    end
  end
  duties[#duties + 1] = duty
  return true
end

local function start_delivering()
  if attached and hooks.active and not delivering then
    delivering = nginx.every(hooks.INTERVAL, hooks.deliver) or false
  end
end

---In the master, keeps pools from starting threads. In a worker, joins its event loop.
---@return true? ok
---@return string? message
---@return string? code
function nginx.enter()
  if attached then
    return true
  end
  local master = get_phase() == "init"
  local ok, message, code = core.nginx_enter(subsystem, master)
  attached = ok and not master or false
  lasts = attached and core.nginx_state_lasts() or false
  start_delivering()
  return ok, message, code
end

---Nothing in the init phase, where blocking is harmless.
---@return cistern.Loop? loop
---@return string? message
---@return string? code
function nginx.find()
  if not attached then
    local ok, message, code = nginx.enter()
    if not ok or not attached then
      return nil, message, code
    end
  end
  local phase = get_phase()
  if CAN_YIELD[phase] then
    return ngx.config.is_console and not core.can_yield() and console or loop
  elseif phase == "init_worker" then
    return starting
  end
  return nil,
    ("cannot wait in nginx's %s phase, which cannot yield: do this in a timer (ngx.timer.at)"):format(phase),
    "invalid"
end

function hooks.on_first()
  nginx.enter()
  start_delivering()
end

if get_phase() == "init" then
  core.nginx_enter(subsystem, true)
end

return nginx
