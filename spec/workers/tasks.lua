-- The functions that the specs run on worker threads.
local tasks = { not_a_function = 42 }

local function exists(path)
  local file = io.open(path)
  return file and file:close()
end

function tasks.echo(...)
  return ...
end

-- Returns once the file `gate` exists, or the task is asked to stop.
function tasks.hold(gate)
  local cistern = require "cistern"
  assert(io.open(gate .. ".entered", "w")):close()
  while not exists(gate) do
    if cistern.workers.stopping() then
      return "stopped"
    end
    cistern.sleep(0.001)
  end
  return "opened"
end

-- Uses a whole processor until the file `gate` exists, and never asks whether it should stop.
function tasks.spin(gate)
  assert(io.open(gate .. ".entered", "w")):close()
  local text
  repeat
    for n = 1, 20000 do
      text = tostring(n)
    end
  until exists(gate)
  return text
end

local marks = {}

function tasks.mark(name)
  marks[#marks + 1] = name
  return table.concat(marks, " ")
end

function tasks.append(path, text)
  local file = assert(io.open(path, "a"))
  file:write(text)
  file:close()
end

local function go_wrong(problem)
  error(problem)
end

function tasks.raise(problem)
  go_wrong(problem)
  return "unreachable"
end

function tasks.run(source, ...)
  return assert(load(source))(...)
end

return tasks
