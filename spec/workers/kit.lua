-- What the worker specs share: pools that are closed after each test, and gates that hold a task.
local cistern = require "cistern"
local eventually = require "spec.support.eventually"
local files = require "spec.support.files"
local lfs = require "lfs"
local process = require "spec.support.process"

local kit = { TASKS = "spec.workers.tasks", PATIENCE = 20 }

local Gate = {}
Gate.__index = Gate

local directory, gates = nil, 0

function kit.gate()
  directory, gates = directory or process.directory "gates", gates + 1
  return setmetatable({ path = directory .. "/" .. gates }, Gate)
end

function Gate:open()
  files.write(self.path, "")
end

function Gate:await_task()
  eventually(function()
    return lfs.attributes(self.path .. ".entered") ~= nil
  end)
end

--- Keeps one thread busy. Returns the gate and the future.
function kit.occupy(workers)
  local gate = kit.gate()
  local future = assert(workers:submit(kit.TASKS, "hold", gate.path))
  gate:await_task()
  return gate, future
end

function kit.call(workers, name, ...)
  return assert(workers:submit(kit.TASKS, name, ...)):wait(kit.PATIENCE)
end

function kit.pack(...)
  return { n = select("#", ...), ... }
end

--- Checks that a call returned `nil, message, code`, and returns its details.
function kit.fails(code, text, value, message, actual, details)
  assert(value == nil, "it did not fail")
  assert(actual == code, ("expected %s, got %s: %s"):format(code, tostring(actual), tostring(message)))
  assert(message:find(text, 1, true), ("expected %q in: %s"):format(text, message))
  return details
end

function kit.close_all()
  for _, workers in ipairs(cistern.workers.list()) do
    assert(workers:close { now = true, timeout = kit.PATIENCE })
    local stats = workers:stats()
    assert(stats.threads + stats.active + stats.queued + stats.scheduled == 0, "something is left")
  end
end

return kit
