-- The time and memory that reading an access log of one day takes, for two lengths and on both runtimes.
local bench = require "bench.harness"
local process = require "spec.support.process"

local DAY, MIDNIGHT = 86400, 1794355200
local LINE =
  '192.0.2.%d - - [%s +0000] "GET /items/%d HTTP/1.1" 200 512 "-" "Mozilla/5.0 (X11; Linux x86_64)"\n'
local READER = [[
  local read = assert(require("cistern.trace").read(PATH))
  print(("%.0f %d %f"):format(read.requests, read.step, os.clock()), io.open("/proc/self/status"):read "*a":match "VmHWM:%s*(%d+)")]]

local function write_log(path, lines)
  local file, written = assert(io.open(path, "wb")), 0
  for second = 1, DAY do
    local stamp, batch = os.date("!%d/%b/%Y:%H:%M:%S", MIDNIGHT + second - 1), {}
    for i = written + 1, math.floor(lines * second / DAY) do
      batch[#batch + 1], written = LINE:format(i % 250, stamp, i % 9999), i
    end
    assert(file:write(table.concat(batch)))
  end
  assert(file:close())
end

local path, rows = process.directory "access_log" .. "/access.log", {}
for _, lines in ipairs { 1e6, 1e7 } do
  write_log(path, lines)
  for _, runtime in ipairs { "lua5.4", "luajit" } do
    local command =
      process.lua { "-e", ("PATH = %q"):format(path), "-e", READER, runtime = runtime, timeout = 200 }
    local requests, step, seconds, kilobytes = process.check(command):match "(%d+) (%d+) (%S+)%s+(%d+)"
    assert(tonumber(requests) == lines, "requests were lost")
    rows[#rows + 1] = {
      bench.number(lines),
      runtime,
      step .. " s",
      bench.time(tonumber(seconds)),
      ("%.0f MB"):format(kilobytes / 1024),
    }
  end
end
os.remove(path)

print "\nReading an access log of one day\n"
bench.table({ "Lines", "Runtime", "Step", "CPU time", "Peak memory" }, rows)
