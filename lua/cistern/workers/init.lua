-- Worker pools: `cistern.workers { ... }` makes one, whose threads run Lua functions in states of their own.
local core = require "cistern.core"
local exceptions = require "cistern.base.exceptions"
local expect = require "cistern.base.expect"
local fail = require "cistern.base.fail"
local futures = require "cistern.workers.future"
local hooks = require "cistern.loops.hooks"
local loops = require "cistern.loops"
local options = require "cistern.workers.options"
local schema = require "cistern.base.schema"
local tables = require "cistern.base.tables"

local package, type, submit, try = package, type, core.future.submit, exceptions.try

local CLOSE, CLOSE_TIMEOUT = { timeout = schema.duration, now = schema.boolean }, 30
local EVENTS =
  { "task_start", "task_end", "task_failed", "rejected", "resize", "thread_start", "thread_stop", "replaced" }

---@class cistern.WorkersModule
---@overload fun(options: cistern.WorkersOptions?): cistern.Workers?, string?, string?, table?
local workers = {
  wait_all = futures.wait_all,
  wait_any = futures.wait_any,
  ---Inside a task: whether a cancel or `close { now = true }` has asked it to stop.
  stopping = core.task_stopping,
}

---@class cistern.Workers
---@field name string
---@field handle cistern.core.Workers
---@field package settings table
---@field package never_waits boolean whether `submit` returns at once, however full the queue
---@field package last_module string? spares the next `submit` a look at its type
---@field package path string
---@field package cpath string
---@field package hooks cistern.HookSet?
local Workers = {}
Workers.__index = Workers

-- By name. Holding them here keeps a schedule alive even if the program keeps no reference.
---@type table<string, cistern.Workers>
local open = {}

local function adopt_settings(self, settings)
  self.settings = settings
  self.never_waits = settings.on_full == "reject" or settings.on_full == "drop_oldest"
end

local function make(given)
  try(loops.enter())
  local settings = options.for_new(given)
  local name = settings.name or tables.free_key(open, "workers")
  if open[name] then
    exceptions.throw("workers named '%s' are already open", name)
  end
  settings.name = name
  local self = { name = name, path = package.path, cpath = package.cpath }
  adopt_settings(self, settings)
  self.handle = try(core.workers(name, settings, self.path, self.cpath, settings.max_memory, settings.init))
  open[name] = setmetatable(self, Workers)
  return self
end

---@param name string? "workers" by default
---@return cistern.Workers? workers, string? message, string? code, table? details
function workers.get(name)
  name = name or "workers"
  if open[name] then
    return open[name]
  end
  return fail("invalid", "there are no open workers named '%s'", name)
end

---The open worker pools, by name.
---@return cistern.Workers[]
function workers.list()
  return tables.values(open)
end

local function wait_for_room(self, future)
  local _, message, code, details = futures.await({ future }, self.settings.submit_timeout)
  local admitted, refusal, refusal_code, refusal_details = core.future.end_offer(future)
  if admitted then
    return future
  elseif code and code ~= "pending" then
    return nil, message, code, details
  end
  return nil, refusal, refusal_code, refusal_details
end

local function send(self, timing, ...)
  -- With nginx's code cache off this may be the first call since init, where tasks run on the caller's thread.
  loops.enter()
  if package.path ~= self.path or package.cpath ~= self.cpath then
    local set, message, code, details = self.handle:set_paths(package.path, package.cpath)
    if not set then
      return nil, message, code, details
    end
    self.path, self.cpath = package.path, package.cpath
  end
  if self.settings.on_full == "caller_runs" then
    local loop = loops.check()
    timing = timing or {}
    timing.in_loop = not (loop and loop.blocks)
  end
  local future, waits, code, details = submit(self.handle, timing, ...)
  if not waits then
    return future
  elseif future then
    return wait_for_room(self, future)
  end
  return loops.leave(nil, waits, code, details)
end

---Runs `require(module)[name](...)` later, or again and again.
---@param timing cistern.TaskOptions
---@param module string
---@param name string
---@param ... any copied now
---@return cistern.Future? future, string? message, string? code, table? details
function Workers:schedule(timing, module, name, ...)
  expect(timing, "table", "the task's options")
  local checked, message, code, details = schema.read(options.TASK, timing, "task")
  if not checked then
    return nil, message, code, details
  end
  checked.after = checked.after or checked.every or checked.delay
  return send(self, checked, module, name, ...)
end

---Runs `require(module)[name](...)` on a worker thread. Options such as `{ priority = 5 }` may come first.
---@param module string|cistern.TaskOptions
---@param ... any the function's name, then its arguments, which are copied
---@return cistern.Future? future, string? message, string? code, table? details
function Workers:submit(module, ...)
  if
    self.never_waits
    and module == self.last_module
    and package.path == self.path
    and package.cpath == self.cpath
  then
    return submit(self.handle, nil, module, ...)
  elseif type(module) == "table" then
    return self:schedule(module, ...)
  end
  self.last_module = module --[[@as string]]
  return send(self, nil, module, ...)
end

---Applies all of the options or none.
---@param given cistern.WorkersOptions
---@return true? changed, string? message, string? code, table? details
function Workers:configure(given)
  expect(given, "table", "the options")
  return exceptions.protect(function()
    local settings = options.for_change(self.settings, given)
    try(self.handle:configure(settings))
    adopt_settings(self, settings)
    return loops.leave(true)
  end)
end

---@return table<string, number|boolean>
function Workers:stats()
  return self.handle:stats()
end

---@param event "task_start"|"task_end"|"task_failed"|"rejected"|"resize"|"thread_start"|"thread_stop"|"replaced"
---@param hook fun(event: table)
---@return true? ok, string? message, string? code, table? details
function Workers:on(event, hook)
  self.hooks = self.hooks or hooks.new(EVENTS, self.handle)
  return self.hooks:on(event, hook)
end

---@param event string
---@param hook function
function Workers:off(event, hook)
  if self.hooks then
    self.hooks:off(event, hook)
  end
end

---Refuses new tasks, and waits for the accepted ones. With `now`, it drops those that have no thread yet and
---asks the others to stop. After a timeout the tasks go on, and `close` can be called again.
---Where waiting is impossible, it only starts the close.
---@param given { timeout: (number|string)?, now: boolean? }?
---@return true? ended, (table|string)? dropped_or_message, string? code, table? details
function Workers:close(given)
  expect(given or {}, "table", "the options")
  local how, message, code, details = schema.read(CLOSE, given or {}, "close")
  if not how then
    return nil, message, code, details
  end
  local timeout = how.timeout or CLOSE_TIMEOUT
  local dropped = how.now and self.handle:shutdown_now() or {}
  self.handle:shutdown(timeout)
  local ended
  ended, message, code, details = core.future.ended(self.handle)
  if not ended then
    return nil, message, code, details
  end
  if open[self.name] == self then
    open[self.name] = nil
  end
  if loops.check() and (how.timeout or not how.now) then
    message, code, details = select(2, ended:wait(timeout))
  end
  if code == "pending" then
    local stats = self:stats()
    local format = "workers '%s' still have %d tasks running and %d waiting after %g s"
    message, code, details =
      select(2, fail("timeout", format, self.name, stats.active, stats.queued + stats.scheduled, timeout))
  end
  if code then
    details.dropped = dropped
    return nil, message, code, details
  end
  if self.hooks then
    self.hooks:close()
  end
  return true, dropped
end

function Workers:__close()
  self:close()
end

function Workers:__tostring()
  return ("cistern.workers (%s)"):format(self.name)
end

return setmetatable(workers --[[@as table]], {
  __call = function(_, given)
    expect(given or {}, "table", "the options")
    return exceptions.protect(make, given or {})
  end,
})
