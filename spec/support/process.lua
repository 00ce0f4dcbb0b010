-- Child processes, temporary directories and ports, none of which outlives the process that asked for it.
--
-- stop_all() clears up at once. After a crash or Ctrl-C, the kernel signals each child and a janitor removes
-- the files.

local eventually = require "spec.support.eventually"
local files = require "spec.support.files"
local lfs = require "lfs"
local paths = require "spec.support.paths"
local socket = require "socket"
local system = paths.native "system"

local process = {
  now = system.now,
  sleep = socket.sleep,
  pid = system.pid,
  --- kill(pid, "TERM")
  kill = system.kill,
  --- The user for servers that refuse to run as root; nil when we are not root.
  server_user = system.is_root() and "nobody" or nil,
}

local JANITOR = [[
trap 'kill $!; for try in 1 2 3 4 5; do sleep 1; rm -rf "$0" && exit; done' TERM
sleep infinity & wait]]

local children, reserved_ports = {}, {}
local scratch, janitor
local names_used = 0

local Child = {}
Child.__index = Child

local function adopt(child)
  children[#children + 1] = child
  return setmetatable(child, Child)
end

local function spawn_quietly(arguments)
  local null = "/dev/null"
  return setmetatable({ pid = system.spawn(arguments, null, null, null, "TERM") }, Child)
end

local function scratch_path(name)
  if not scratch then
    scratch = system.mkdtemp((os.getenv "TMPDIR" or "/tmp") .. "/cistern-XXXXXX")
    janitor = spawn_quietly { "sh", "-c", JANITOR, scratch }
    if process.server_user then
      process.check { "chmod", "711", scratch }
    end
  end
  names_used = names_used + 1
  return ("%s/%d-%d-%s"):format(scratch, system.pid(), names_used, name)
end

--- A new temporary directory, optionally owned by another user.
function process.directory(name, owner)
  local path = scratch_path(name or "files")
  assert(lfs.mkdir(path))
  if owner then
    process.check { "chown", owner, path }
  end
  return path
end

--- A new temporary file that holds `text`. Its name ends in `name`.
function process.file(name, text)
  return files.write(scratch_path(name), text)
end

--- A free loopback port. It lies below the range of outgoing connections, and a UDP socket on the same number
--- keeps other runs from choosing it, so it stays free while its server is stopped.
function process.free_port()
  for try = 1, 1000 do
    local port = 10000 + (system.pid() * 61 + #reserved_ports + try) % 22000
    local reservation, probe = assert(socket.udp4()), assert(socket.tcp4())
    local is_free = reservation:setsockname("127.0.0.1", port) and probe:bind("127.0.0.1", port)
    probe:close()
    if is_free then
      reserved_ports[#reserved_ports + 1] = reservation
      return port
    end
    reservation:close()
  end
  error "no free port"
end

--- Starts `command`, a list of arguments with no shell. Its named fields are options:
--- env (a value of false unsets), directory, input (text), user, stop_signal ("TERM"),
--- merge (standard error goes to the output too).
function process.spawn(command)
  -- A preloaded sanitizer is for the programs that load cistern, which ask for it. It hangs PostgreSQL's.
  local arguments =
    { "env", "--unset=LD_PRELOAD", "--chdir=" .. (command.directory or command.user and "/" or ".") }
  for name, value in pairs(command.env or {}) do
    if value then
      arguments[#arguments + 1] = name .. "=" .. value
    else
      table.insert(arguments, 2, "--unset=" .. name)
    end
  end
  for _, argument in ipairs(command) do
    arguments[#arguments + 1] = tostring(argument)
  end
  local child = { name = command[1], stop_signal = command.stop_signal or "TERM" }
  child.output_path = process.file("output", "")
  child.errors_path = command.merge and child.output_path or process.file("errors", "")
  local input = command.input and process.file("input", command.input) or "/dev/null"
  child.pid =
    system.spawn(arguments, input, child.output_path, child.errors_path, child.stop_signal, command.user)
  return adopt(child)
end

--- Runs a command to its end, within its `timeout` (60 s). Returns { status, output, errors }.
function process.run(command)
  local child = process.spawn(command)
  if not child:wait(command.timeout) then
    child:stop()
    error(("%s did not end in time\n%s%s"):format(child.name, child:output(), child:errors()), 2)
  end
  return { status = child.status, output = child:output(), errors = child:errors() }
end

--- Runs a command that must succeed, and returns its output.
function process.check(command)
  local result = process.run(command)
  if result.status ~= 0 then
    error(
      ("%s ended with status %d\n%s%s"):format(command[1], result.status, result.output, result.errors),
      2
    )
  end
  return result.output
end

--- Makes a command for spawn, run or check out of interpreter arguments, such as { "script.lua", "--flag" }.
--- The child finds the working copy of cistern. More options: runtime (the running one), source (a script's text).
function process.lua(options)
  local runtime = options.runtime or paths.runtime
  local command = { runtime, options.source and process.file("script.lua", options.source) }
  for _, argument in ipairs(options) do
    command[#command + 1] = argument
  end
  for name, value in pairs(options) do
    if type(name) == "string" then
      command[name] = value
    end
  end
  command.env =
    { LUA_PATH = paths.lua_path, LUA_CPATH = paths.lua_cpath(runtime), CISTERN_BUILD = paths.build }
  command.env.LD_PRELOAD = os.getenv "LD_PRELOAD"
  for name, value in pairs(options.env or {}) do
    command.env[name] = value
  end
  return command
end

--- Runs `body` in a forked copy of this process. It exits with 0, or 1 if `body` raises, after running finalizers.
function process.fork(body)
  local pid = system.fork()
  if pid ~= 0 then
    return adopt { pid = pid, name = "the forked child", stop_signal = "KILL" }
  end
  children, scratch, janitor = {}, nil, nil
  local finished, problem = xpcall(body, debug.traceback)
  if not finished then
    io.stderr:write(tostring(type(problem) == "table" and problem.message or problem), "\n")
  end
  os.exit(finished and 0 or 1, true)
end

--- The ids of the living children of any process.
function process.children_of(parent)
  local found = {}
  for entry in lfs.dir "/proc" do
    local readable, stat = pcall(files.read, "/proc/" .. entry .. "/stat")
    if tonumber(entry) and readable and tonumber((stat or ""):match "^.*%) [^Z] (%d+)" or "") == parent then
      found[#found + 1] = tonumber(entry)
    end
  end
  return found
end

--- Stops every child, the newest first, and removes the temporary files.
function process.stop_all()
  while #children > 0 do
    table.remove(children):stop()
  end
  if scratch then
    spawn_quietly({ "rm", "-rf", scratch }):wait()
    system.kill(-janitor.pid, "KILL")
    janitor:wait()
    scratch, janitor = nil, nil
  end
end

function Child:running()
  self.status = self.status or system.reap(self.pid)
  return self.status == nil
end

--- The exit status (128 + the signal, if one ended it), or nil if it still runs after `timeout` (60 s).
function Child:wait(timeout)
  pcall(eventually, function()
    return not self:running()
  end, { timeout = timeout or 60 })
  return self.status
end

function Child:signal(name)
  return self:running() and system.kill(self.pid, name)
end

--- Signals the child and waits. One that ignores the signal is killed, with its process group.
function Child:stop(signal)
  self:signal(signal or self.stop_signal)
  if not self:wait(15) then
    system.kill(-self.pid, "KILL")
    self:wait()
  end
  return self.status
end

function Child:output()
  return files.read(self.output_path)
end

function Child:errors()
  return files.read(self.errors_path)
end

--- Waits for a server to pass `is_ready`. Raises with what it printed if it exits instead.
function Child:await(is_ready)
  local in_time, problem = pcall(eventually, function()
    return not self:running() or is_ready()
  end, { timeout = 60, what = self.name })
  if not (in_time and self:running()) then
    self:stop()
    error(
      ("%s did not start: %s\n%s"):format(self.name, in_time and "it exited" or problem, self:errors()),
      0
    )
  end
end

return process
