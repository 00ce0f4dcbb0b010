-- Waiting in luv: a coroutine yields, and a poll handle on the core's descriptor resumes it. The handle is
-- active only while a call is out, so it never keeps uv.run from returning.
local core = require "cistern.core"
local tickets = require "cistern.loops.tickets"
local uv = require "luv"

local adapter = {}

local poll, polled_fd
local waiting = 0

-- The application may have closed the handle, as uv.walk at a shutdown does.
local function watch()
  local fd = assert(core.loop_fd())
  if fd ~= polled_fd or poll:is_closing() then
    poll, polled_fd = assert(uv.new_poll(fd)), fd
  end
  poll:start("r", tickets.run)
end

local function stop_waiting()
  waiting = waiting - 1
  if waiting == 0 and not poll:is_closing() then
    poll:stop()
  end
end

local Wait = {}

-- coroutine.close ends a wait that was never answered.
function Wait:__close()
  if tickets.wakers[self.ticket] then
    tickets.wakers[self.ticket] = nil
    stop_waiting()
    core.finish(self.call)
  end
end

local function unanswered(ticket)
  return tickets.wakers[ticket]
end

---@type cistern.Loop
local loop = {
  wait = function(call)
    local ticket = core.new_ticket(call)
    if not ticket then
      return
    end
    if waiting == 0 or poll:is_closing() then
      watch()
    end
    waiting = waiting + 1
    local caller = coroutine.running()
    tickets.wakers[ticket] = function()
      stop_waiting()
      local ok, problem = coroutine.resume(caller)
      if not ok then
        error(debug.traceback(caller, tostring(problem)), 0)
      end
    end
    -- Lua 5.4 closes a loop's fourth value, and LuaJIT, which cannot parse <close>, ignores it.
    for _ in unanswered, ticket, nil, setmetatable({ ticket = ticket, call = call }, Wait) do
      coroutine.yield()
    end
  end,
}

---@return cistern.Loop? loop in a coroutine. The main thread blocks
function adapter.find()
  local running, is_main = coroutine.running()
  return running and not is_main and loop or nil
end

return adapter
