-- Runs the benchmarks in bench/cases, or those named as arguments. Each gets a process of its own, so that
-- none inherits another's memory, threads or servers.
local lfs = require "lfs"
local machine = require "bench.harness.machine"
local paths = require "spec.support.paths"
local process = require "spec.support.process"

local CASES = paths.root .. "/bench/cases/"

local function all_names()
  local names = {}
  for file in lfs.dir(CASES) do
    names[#names + 1] = file:match "^(.+)%.lua$"
  end
  table.sort(names)
  return names
end

local function passes(name)
  print(("\n## %s"):format(name))
  local child = process.fork(function()
    local finished, problem = xpcall(dofile, debug.traceback, CASES .. name .. ".lua")
    process.stop_all()
    if not finished then
      io.stderr:write(tostring(problem), "\n")
      os.exit(1)
    end
  end)
  return child:wait(math.huge) == 0
end

io.stdout:setvbuf "line"
local names = #arg > 0 and arg or all_names()
for _, name in ipairs(names) do
  if not lfs.attributes(CASES .. name .. ".lua") then
    io.stderr:write(
      ("no benchmark is named %q; there are: %s\n"):format(name, table.concat(all_names(), ", "))
    )
    os.exit(2)
  end
end

print(machine.describe())
local failed = {}
for _, name in ipairs(names) do
  failed[#failed + 1] = not passes(name) and name or nil
end
process.stop_all()
if #failed > 0 then
  io.stderr:write("\nfailed: ", table.concat(failed, ", "), "\n")
  os.exit(1)
end
