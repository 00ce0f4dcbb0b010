-- Waiting for futures, in whichever loop is running. A future is a userdata whose methods are set here.
local core = require "cistern.core"
local exceptions = require "cistern.base.exceptions"
local fail = require "cistern.base.fail"
local hooks = require "cistern.loops.hooks"
local loops = require "cistern.loops"

local protect, try = exceptions.protect, exceptions.try
local done, result, watch, unwatch =
  core.future.done, core.future.result, core.future.watch, core.future.unwatch

local DEFAULT_TIMEOUT = 60

local futures = {}

---@class cistern.Future
---@field done fun(self: cistern.Future): boolean whether the task has ended, in any way
---@field cancel fun(self: cistern.Future): boolean true if this kept the task from starting or repeating
local Future = { done = done, cancel = core.future.cancel }
core.future.metatable.__index = Future

local function seconds_of(timeout)
  return timeout == nil and DEFAULT_TIMEOUT or try(core.duration("timeout", timeout))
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
  for index = 1, #list do
    watch(list[index], signal)
  end
  local _, message, code, details = loops.wait_signal(signal, seconds)
  for index = 1, #list do
    unwatch(list[index], signal)
  end
  local index = first_done(list)
  if index then
    return index
  end
  return nil, message, code, details
end

-- Gives nothing at the timeout, and throws any other failure.
local function first_done_within(list, seconds)
  local index = first_done(list)
  -- A look with no wait works even where the loop could not wait.
  if index or seconds <= 0 then
    return index
  end
  local found, message, code, details = futures.await(list, seconds)
  return code ~= "pending" and try(found, message, code, details) or nil
end

local function wait_for_one(list, timeout, complaint)
  local seconds = seconds_of(timeout)
  local index = first_done_within(list, seconds)
  if not index then
    return fail("pending", complaint, seconds)
  end
  return list[index], index
end

---Returns what the task returned, or `nil, message, code, details`. It can be called again.
---@param timeout (number|string)? 60 s by default; after it the code is "pending", and the task goes on
---@return any ...
function Future:wait(timeout)
  if not done(self) then
    local ended, message, code, details =
      protect(wait_for_one, { self }, timeout, "the task is not done after %g s")
    if not ended then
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
  return protect(wait_for_one, list, timeout, "none of the tasks is done after %g s")
end

local function wait_for_all(list, timeout)
  local seconds = seconds_of(timeout)
  local deadline, pending = core.now() + seconds, 0
  -- The last tends to end last, so that one sleep serves for all.
  for index = #list, 1, -1 do
    if not (done(list[index]) or first_done_within({ list[index] }, deadline - core.now())) then
      pending = pending + 1
    end
  end
  if pending > 0 then
    return fail("pending", "%d of %d tasks are not done after %g s", pending, #list, seconds)
  end
  return true
end

---Waits until every future is done, however it ended.
---@param list cistern.Future[]
---@param timeout (number|string)? for them all; 60 s by default
---@return true? all_done, string? message, string? code, table? details
function futures.wait_all(list, timeout)
  check_list(list)
  return protect(wait_for_all, list, timeout)
end

return futures
