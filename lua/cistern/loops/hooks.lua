-- Delivers queued events to the functions registered for them, outside the core and on this thread.
local core = require "cistern.core"
local expect = require "cistern.base.expect"
local fail = require "cistern.base.fail"
local tables = require "cistern.base.tables"

-- Events that keep coming must not hold up the call that delivers them.
local MOST_AT_ONCE = 8192
-- Every pool that records has a hook for this. While there is no other, most calls need not pay for a look.
local UNHURRIED, CALLS_APART = "record_error", 16

local ngx = rawget(_G, "ngx")
-- nginx cannot recover from a wait that fails to yield, so there a hook that waits only delays other hooks.
local protect = ngx and pcall or core.protect

---@class cistern.hooks
---@field INTERVAL number the seconds between deliveries, where no call ends to bring one
---@field active boolean whether any hook is registered
---@field calls_apart integer how many calls end for each that delivers
---@field inside? thread|true the coroutine that is running a hook
---@field on_first? fun() called when a hook is registered
local hooks = { active = false, calls_apart = 1, INTERVAL = 0.05 }

---@type table<cistern.HookSet, true>
local listening = {}
-- Those of worker pools, whose events core.news does not count.
---@type table<cistern.HookSet, true>
local uncounted = {}
-- What core.news gave when no set had an event.
local quiet_at

---@class cistern.HookSet
---@field names string[]
---@field source cistern.core.Events
---@field pool? string the name that each event is given
---@field handlers table<string, function[]>
---@field errors integer how many times a hook has raised
---@field last_error? string
local HookSet = {}
HookSet.__index = HookSet

---@param names string[] the events there are
---@param source cistern.core.Events
---@param pool? string
---@return cistern.HookSet
function hooks.new(names, source, pool)
  return setmetatable({ names = names, source = source, pool = pool, handlers = {}, errors = 0 }, HookSet)
end

local function without(list, unwanted)
  local rest = {}
  for _, item in ipairs(list or {}) do
    rest[#rest + 1] = item ~= unwanted and item or nil
  end
  return rest
end

-- Lists are replaced, never changed, so a hook may add or remove hooks.
function HookSet:replace(name, list)
  self.handlers[name] = list[1] and list or nil
  self.source:select(name, list[1] ~= nil)
  listening[self] = next(self.handlers) and true or nil
  uncounted[self], quiet_at = not self.pool and listening[self] or nil, nil
  hooks.active, hooks.calls_apart = next(listening) ~= nil, CALLS_APART
  for set in pairs(listening) do
    for event in pairs(set.handlers) do
      hooks.calls_apart = event == UNHURRIED and hooks.calls_apart or 1
    end
  end
end

---@param name string
---@param handler fun(event: table)
---@return true? ok
---@return string? message
---@return string? code
---@return table? details
function HookSet:on(name, handler)
  expect(name, "string", "the event's name")
  expect(handler, "function", "the hook")
  local nearest = core.nearest(name, self.names)
  if nearest ~= name then
    return fail("invalid", "unknown event '%s': did you mean '%s'?", name, nearest)
  end
  local list = without(self.handlers[name], handler)
  list[#list + 1] = handler
  self:replace(name, list)
  if hooks.on_first then
    hooks.on_first()
  end
  return true
end

---@param name string
---@param handler function
function HookSet:off(name, handler)
  if self.handlers[name] then
    self:replace(name, without(self.handlers[name], handler))
  end
end

---Delivers what is left, and removes every hook.
function HookSet:close()
  hooks.deliver()
  for name in pairs(self.handlers) do
    self:replace(name, {})
  end
end

function HookSet:dispatch(name, event)
  event.event, event.pool = name, self.pool
  for _, handler in ipairs(self.handlers[name] or {}) do
    local ok, problem = protect(handler, event)
    if not ok then
      self.errors = self.errors + 1
      self.last_error = ("the %s hook failed: %s"):format(name, tostring(problem))
      if ngx and ngx.log then
        ngx.log(ngx.ERR, "cistern: ", self.last_error)
      end
    end
  end
end

local function drain(first, first_name, first_event)
  first:dispatch(first_name, first_event)
  for set in pairs(tables.copy(listening)) do
    for _ = 1, MOST_AT_ONCE do
      local name, event = set.source:next()
      if not name then
        break
      end
      set:dispatch(name, event)
    end
  end
end

---A long wait is cut into pieces, so that hooks run while it lasts.
---@param seconds number
---@return number
function hooks.longest_wait(seconds)
  return hooks.active and math.min(seconds, hooks.INTERVAL) or seconds
end

local function take_any()
  local news = core.news()
  for set in pairs(news == quiet_at and uncounted or listening) do
    local name, event = set.source:next()
    if name then
      return set, name, event
    end
  end
  quiet_at = news
end

---Runs the hooks for every queued event. With none, which is how most calls end, it allocates nothing.
function hooks.deliver()
  if not hooks.active or hooks.inside then
    return
  end
  local set, name, event = take_any()
  if set then
    hooks.inside = coroutine.running() or true
    local ok, problem = pcall(drain, set, name, event)
    hooks.inside = nil
    if not ok then
      error(problem, 0)
    end
  end
end

return hooks
