-- Finds how the running code can wait: by blocking, or by yielding to nginx, cqueues or luv.
local core = require "cistern.core"
local errands = require "cistern.loops.errands"
local fail = require "cistern.base.fail"
local hooks = require "cistern.loops.hooks"
local schema = require "cistern.base.schema"

---@class cistern.Loop
---@field blocks? boolean
---@field beside? table<thread, any> the coroutines that go on while it blocks
---@field wait fun(call: userdata, waits?: table<userdata, integer>) returns once the call is done, or its alarm goes
---off. In cqueues, `waits` has the call's ticket meanwhile
---@field before_call? fun(): string? may give a reason against it

local loops = {}

---@type cistern.Loop
local blocking = { blocks = true, wait = core.block }

local ngx = rawget(_G, "ngx")
local nginx = ngx and ngx.get_phase and require "cistern.loops.nginx"
local loaded = package.loaded
local cqueues = require "cistern.loops.cqueues"
local luv
local chosen = {}
local calls = 0 -- since hooks were last delivered

---Whether this is an nginx process, where a timer delivers the hooks.
loops.in_nginx = nginx and true or false

---Checks the name of a loop that cannot be detected. Nothing changes until the function is called.
---@param name any
---@return fun(pool_name: string)? choose luv serves the whole Lua state while any pool has chosen it
---@return string? message
---@return string? code
---@return table? details
function loops.prepare(name)
  local found, module = true, nil
  if name == "luv" then
    found, module = pcall(require, "cistern.loops.luv")
  elseif name ~= "auto" and name ~= false then
    return fail("invalid", 'loop must be "auto" or "luv", not %s', schema.show(name))
  end
  if not found then
    return fail("invalid", 'loop = "luv" needs the luv module: %s', tostring(module):match "[^\n]*")
  end
  return function(pool_name)
    chosen[pool_name] = module
    luv = select(2, next(chosen))
  end
end

---Tells the core what kind of process this is, before anything starts a thread.
---@return true? ok
---@return string? message
---@return string? code
function loops.enter()
  if nginx then
    errands.start()
    return nginx.enter()
  end
  return true
end

---The loop to wait in. Ask before starting a call: where waiting is impossible, nothing may be sent.
---@param pool? { handle: userdata } the one that the call is for
---@return cistern.Loop? loop
---@return string? message
---@return string? code
---@return table? details
function loops.check(pool)
  if hooks.inside and hooks.inside == (coroutine.running() or true) then
    return fail("invalid", "a hook must not wait, so it cannot use the database")
  end
  local loop, problem, code
  if nginx then
    loop, problem, code = nginx.find()
  elseif loaded.cqueues then
    loop = cqueues.find(loaded.cqueues)
  end
  if problem then
    return nil, problem, code, { outcome = "not_sent" }
  end
  loop = loop or luv and luv.find()
  if not loop then
    loop = blocking
  elseif not (loop.blocks or core.can_yield()) then
    problem = "cannot wait here, under a C function such as require, table.sort or string.gsub: "
      .. "query from a function that runs later, not while a module loads"
  elseif loop.before_call then
    problem = loop.before_call()
  end
  if problem then
    return nil, problem, "invalid", { outcome = "not_sent" }
  elseif errands.active then
    return errands.adapt(pool, loop)
  end
  return loop
end

---Outside nginx: where the running coroutine is, and whether those that resumed it there stand still while it waits.
---@return any place its cqueues controller, or false
---@return boolean holds_up
function loops.nesting()
  local controller, is_task
  if loaded.cqueues then
    controller, is_task = loaded.cqueues.running()
  end
  return controller or false, controller and not is_task or not (controller or luv)
end

---Whether the running code stands for one request, whose reads need not wait for what others write.
---@return boolean
function loops.is_request()
  if nginx then
    return ngx.get_phase() ~= "timer"
  end
  local controller, is_task
  if loaded.cqueues then
    controller, is_task = loaded.cqueues.running()
  end
  return (controller and is_task or not controller and luv and luv.find()) and true or false
end

---Ends a call of the API: outside nginx, this is when hooks run.
---@param ... any
---@return any ...
function loops.leave(...)
  if hooks.active and not nginx then
    calls = calls + 1
    if calls >= hooks.calls_apart then
      calls = 0
      hooks.deliver()
    end
  end
  return ...
end

---Starts a call that gives no value, and waits for it.
---@param pool? { handle: userdata } as for `check`
---@param start fun(...): userdata?, string?, string?, table?
---@param ... any its arguments
---@return true? ok
---@return string? message
---@return string? code
---@return table? details
function loops.run(pool, start, ...)
  local loop, message, code, details = loops.check(pool)
  if not loop then
    return nil, message, code, details
  end
  local call
  call, message, code, details = start(...)
  if not call then
    return nil, message, code, details
  end
  loop.wait(call)
  return loops.leave(core.finish(call))
end

---@param signal userdata? nil only waits out the time
---@param timeout? number seconds; none means for ever
---@return true? raised
---@return string? message
---@return string? code "pending" at the timeout
---@return table? details
function loops.wait_signal(signal, timeout)
  return loops.run(nil, core.call_signal, signal, timeout or math.huge)
end

return loops
