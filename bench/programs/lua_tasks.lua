-- Submits batches of small Lua tasks, and checks every result. Usage: lua_tasks.lua cistern|luv SECONDS THREADS
-- luv takes its number of threads from UV_THREADPOOL_SIZE.
local tasks = {}

function tasks.add(a, b)
  return a + b, a
end

if not arg then
  return tasks
end

local uv = require "luv"

local BATCH = 1000
local side, seconds, threads = arg[1], tonumber(arg[2]), tonumber(arg[3])
local count, wrong = 0, 0

local function check(sum, a)
  count = count + 1
  if sum ~= a + 1 then
    wrong = wrong + 1
  end
end

local run_batch
if side == "luv" then
  local work = uv.new_work(tasks.add, check)
  function run_batch()
    for n = 1, BATCH do
      work:queue(n, 1)
    end
    uv.run()
  end
else
  local workers, futures = assert(require("cistern").workers { preset = "fixed", max = threads }), {}
  function run_batch()
    for n = 1, BATCH do
      futures[n] = workers:submit("bench.programs.lua_tasks", "add", n, 1)
    end
    for n = 1, BATCH do
      check(futures[n]:wait())
    end
  end
end

run_batch()
count = 0
local began, cpu, batches = uv.hrtime(), os.clock(), 0
repeat
  run_batch()
  batches = batches + 1
until uv.hrtime() - began > seconds * 1e9
wrong = wrong + math.abs(batches * BATCH - count)
print(
  ("count=%d seconds=%f wrong=%d cpu=%f"):format(count, (uv.hrtime() - began) / 1e9, wrong, os.clock() - cpu)
)
