-- Waiting for futures, in whichever loop is running. A future is a userdata whose methods are set here.
local core = require "cistern.core"
local fail = require "cistern.base.fail"
local hooks = require "cistern.loops.hooks"
local loops = require "cistern.loops"

local done, result, watch, unwatch =
  core.future.done, core.future.result, core.future.watch, core.future.unwatch

local DEFAULT_TIMEOUT = 60

local futures = {}

---@class cistern.Future
---@field done fun(self: cistern.Future): boolean whether the task has ended, in any way
---@field cancel fun(self: cistern.Future): boolean true if this kept the task from starting or repeating
local Future = core.future.methods
Future.done = done
Future.cancel = core.future.cancel

local function seconds_of(timeout)
  if timeout == nil then
    return DEFAULT_TIMEOUT
  end
  return core.duration("timeout", timeout)
end

local function first_done(list)
  for index = 1, #list do
    if done(list[index]) then
      return index
    end
  end
end

---Waits until one of the futures is done, and returns its position. The code is "pending" at the timeout.
---@param list cistern.Future[]
---@param seconds number
---@return integer? index, string? message, string? code, table? details
function futures.await(list, seconds)
  local signal = core.signal()
  ---@type true?, string?, string?, table?
  local going, message, code, details = true, nil, nil, nil
  for index = 1, #list do
    if going then
      going, message, code, details = watch(list[index], signal)
    end
  end
  if going then
    message, code, details = select(2, loops.wait_signal(signal, seconds))
  end
  for index = 1, #list do
    unwatch(list[index], signal)
  end
  local index = first_done(list)
  if index then
    return index
  end
  return nil, message, code, details
end

local function wait_for_one(list, timeout, complaint)
  local seconds, message, code, details = seconds_of(timeout)
  if not seconds then
    return nil, message, code, details
  end
  ---@type integer?
  local index = first_done(list)
  code = "pending"
  -- A look with no wait works even where the loop could not wait.
  if not index and seconds > 0 then
    index, message, code, details = futures.await(list, seconds)
  end
  if index then
    return index
  elseif code == "pending" then
    return fail("pending", complaint, seconds)
  end
  return nil, message, code, details
end

---Returns what the task returned, or `nil, message, code, details`. It can be called again.
---@param timeout (number|string)? 60 s by default; after it the code is "pending", and the task goes on
---@return any ...
function Future:wait(timeout)
  if not done(self) then
    local index, message, code, details = wait_for_one({ self }, timeout, "the task is not done after %g s")
    if not index then
      return nil, message, code, details
    end
  end
  if hooks.active then
    loops.leave()
  end
  return result(self)
end

local function check_list(list)
  if type(list) ~= "table" then
    error("expected a list of futures, not a " .. type(list), 3)
  end
  for index = 1, #list do
    if not pcall(done, list[index]) then
      error(("item %d of the list is a %s, not a future"):format(index, type(list[index])), 3)
    end
  end
end

---Waits for the first of the futures to be done, however it ended.
---@param list cistern.Future[]
---@param timeout (number|string)? 60 s by default
---@return cistern.Future? first, (integer|string)? index_or_message, string? code, table? details
function futures.wait_any(list, timeout)
  check_list(list)
  if #list == 0 then
    return fail("invalid", "there is no future to wait for")
  end
  local index, message, code, details = wait_for_one(list, timeout, "none of the tasks is done after %g s")
  if not index then
    return nil, message, code, details
  end
  return list[index], index
end

---Waits until every future is done, however it ended.
---@param list cistern.Future[]
---@param timeout (number|string)? for them all; 60 s by default
---@return true? all_done, string? message, string? code, table? details
function futures.wait_all(list, timeout)
  check_list(list)
  local seconds, message, code, details = seconds_of(timeout)
  if not seconds then
    return nil, message, code, details
  end
  local deadline, pending = core.now() + seconds, 0
  -- The last tends to end last, so that one sleep serves for all.
  for index = #list, 1, -1 do
    if not done(list[index]) then
      message, code, details =
        select(2, wait_for_one({ list[index] }, math.max(0, deadline - core.now()), ""))
      if code == "pending" then
        pending = pending + 1
      elseif code then
        return nil, message, code, details
      end
    end
  end
  if pending > 0 then
    return fail("pending", "%d of %d tasks are not done after %g s", pending, #list, seconds)
  end
  return true
end

return futures
