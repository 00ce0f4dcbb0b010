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
  content = true,
  timer = true,
  proxy_ssl_cert = true,
  proxy_ssl_verify = true,
  ssl_client_hello = true,
  ssl_cert = true,
  ssl_session_fetch = true,
}

local ngx = rawget(_G, "ngx")
local get_phase, semaphore_for, next_obstacle = ngx.get_phase, core.nginx_semaphore_for, core.nginx_obstacle

-- The name is private, since C declarations are global.
ffi.cdef 'intptr_t cistern_no_timers_left(void) __asm__("ngx_event_no_timers_left");'

local nginx = {}

local attached, delivering, learnt, seen_main = false, false, false, false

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

local function learn_coroutines()
  learnt = true
  if not core.nginx_learn_coroutines(coroutine.create(learn_coroutines)) then
    ngx.log(
      ngx.WARN,
      "cistern cannot follow the coroutines of this lua-nginx-module: see its nginx.md, Limits"
    )
  end
end

local function is_subrequest()
  local phase = get_phase()
  return phase ~= "timer" and not phase:find "ssl" and ngx.is_subrequest
end

-- What an earlier handler or a killed thread of this request held is rolled back before anything is sent.
function loop.before_call()
  if not learnt then
    learn_coroutines()
  end
  if not seen_main and not is_subrequest() then
    seen_main = true
    core.nginx_learn_requests()
  end
  local obstacle = next_obstacle()
  while obstacle do
    loop.wait(obstacle)
    core.finish(obstacle)
    obstacle = next_obstacle()
  end
  if obstacle == false then
    return "cannot wait in a coroutine that was made outside a request, or by LuaJIT's own library"
  end
end

local duties, draining = {}, false

local function run_duties(state)
  local stays = false
  for _, duty in ipairs(duties) do
    stays = duty(state) or stays
  end
  return stays
end

-- nginx lets an old worker exit once no request has a timer there. This has none while it runs, so it can ask
-- that same question. Two that asked would wait for each other, and with the code cache off each request has a
-- Lua state of its own: so only the first in the process does.
local function drain()
  local asks = core.nginx_claim_drain()
  draining = true
  while run_duties "draining" or asks and ffi.C.cistern_no_timers_left() ~= NGX_OK do
    ngx.sleep(hooks.INTERVAL)
  end
  draining = false
  run_duties "gone"
end

---Runs `duty` again and again, after a reload too, and a last time as the worker exits. By returning true it
---keeps an old worker alive. It must not wait.
---@param interval number
---@param duty fun(state: "running"|"draining"|"gone"): boolean?
---@return boolean? started not if the worker was already exiting: nginx aborts over a first timer that is so late
---@return string? problem
function nginx.every(interval, duty)
  if not draining then
    local started, problem = ngx.timer.every(interval, function(exiting)
      if not exiting then
        duty "running"
      elseif not draining then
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
  elseif ngx.config.subsystem ~= "http" then
    return nil, "cistern runs in nginx's http block, not in " .. ngx.config.subsystem, "invalid"
  end
  local master = get_phase() == "init"
  local ok, message, code = core.nginx_enter(master)
  attached = ok and not master or false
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
    return loop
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
  core.nginx_enter(true)
end

return nginx
