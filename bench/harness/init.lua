-- What a benchmark in bench/cases needs. bench/README.md shows one.
local compare = require "bench.harness.compare"
local eventually = require "spec.support.eventually"
local machine = require "bench.harness.machine"
local paths = require "spec.support.paths"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local report = require "bench.harness.report"
local stats = require "bench.harness.stats"

local bench = {
  compare = compare,
  ratio = report.ratio,
  figure = report.figure,
  table = report.table,
  number = report.number,
  percent = report.percent,
  time = report.time,
  megabytes = report.megabytes,
  median = stats.median,
  quantile = stats.quantile,
  cpu = machine.cpu,
  thread_cpu = machine.thread_cpu,
  memory = machine.memory,
  has = machine.has,
  now = process.now,
  sources = paths.root .. "/bench/programs/",
  programs = paths.build .. "/bench/",
}

---The `settings` of a side that tries several sizes of pool.
---@param sizes integer[]
---@return { label: string, size: integer }[]
function bench.pool_sizes(sizes)
  local settings = {}
  for index, size in ipairs(sizes) do
    settings[index] = { label = "pool of " .. size, size = size }
  end
  return settings
end

---A throwaway PostgreSQL with room for large pools.
---@param settings table? more lines for postgresql.conf
function bench.postgres(settings)
  local all = { max_connections = 300, shared_buffers = "256MB" }
  for name, value in pairs(settings or {}) do
    all[name] = value
  end
  return postgres.start { settings = all }
end

---Repeats `operation` in this process for a time. It returns whether its answer was right.
---@param seconds number
---@param operation fun(index: integer): any
---@return bench.Run
function bench.repeated(seconds, operation)
  local now, latencies, count, wrong = process.now, {}, 0, 0
  collectgarbage()
  local started, cpu = now(), os.clock()
  local last = started
  while last - started < seconds do
    count = count + 1
    if not operation(count) then
      wrong = wrong + 1
    end
    local ended = now()
    latencies[count], last = ended - last, ended
  end
  return {
    count = count,
    wrong = wrong,
    seconds = last - started,
    cpu = os.clock() - cpu,
    p50 = stats.quantile(latencies, 0.5),
    p99 = stats.quantile(latencies, 0.99),
  }
end

local function parse_run(line)
  local run = {}
  for name, value in line:gmatch "([%w_]+)=(%S+)" do
    run[name] = tonumber(value)
  end
  return run
end

---Runs a program whose last line is its figures, such as "count=9000 seconds=2.01 wrong=0 cpu=1.2".
---@param command table as for process.run
---@return bench.Run
function bench.measure(command)
  return parse_run(process.check(command):match "([^\n]*)\n*$")
end

---Starts a program that stays for many runs, as a JVM must to be warm. The function that this returns sends
---its arguments as a line of input, and reads a line of figures back.
---@param command table as for process.spawn; it is changed
---@return fun(...: any): bench.Run
function bench.resident(command)
  local fifo = process.directory "resident" .. "/input"
  process.check { "mkfifo", fifo }
  for index, word in ipairs { "sh", "-c", 'exec "$@" < "$0"', fifo } do
    table.insert(command, index, word)
  end
  local child, input, read = process.spawn(command), assert(io.open(fifo, "r+")), 0
  return function(...)
    input:write(table.concat({ ... }, " "), "\n"):flush()
    local line = eventually(function()
      return child:output():match("^[^\n]*\n", read + 1) or not child:running()
    end, { timeout = 120, what = command[5] })
    assert(line ~= true, child:errors())
    read = read + #line
    return parse_run(line)
  end
end

---Loads one path of an nginx from spec.support with clients that each send a request as soon as the last is
---answered. The handler checks its own answer, and replies with an error status if that is wrong.
---@param server table
---@param path string
---@param options { clients: integer, seconds: number } wrk runs for whole seconds
---@return bench.Run with the processor time of nginx's workers
function bench.wrk(server, path, options)
  local workers = server:workers()
  local cpu = machine.cpu(workers)
  local run = bench.measure {
    "wrk",
    "--threads=1",
    "--timeout=60s",
    "--connections=" .. options.clients,
    ("--duration=%ds"):format(math.ceil(options.seconds)),
    "--script=" .. paths.root .. "/bench/harness/wrk_report.lua",
    server.url .. path,
  }
  run.cpu = machine.cpu(workers) - cpu
  return run
end

return bench
