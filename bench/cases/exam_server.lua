-- examples/exam-server in its three modes: the mean time to fetch a paper when all candidates ask at once.
local bench = require "bench.harness"
local files = require "spec.support.files"
local paths = require "spec.support.paths"
local process = require "spec.support.process"

local MODES = { thread = "thread per request", fixed = "fixed pool", cached = "cached pool" }
-- About a second's worth.
local PAPERS_A_SECOND = 3200

local database = bench.postgres()
database:sql(files.read(paths.root .. "/examples/exam-server/schema.sql"))

local function start(mode)
  local port = process.free_port()
  local server = process.spawn { paths.build .. "/examples/exam-server", mode, port, database.url }
  server:await(function()
    return server:output():find "listening"
  end)
  return function(clients)
    return {
      name = MODES[mode],
      run = function(seconds)
        database:sql "truncate answers"
        local rounds = math.min(1000, math.ceil(seconds * PAPERS_A_SECOND / clients))
        return bench.measure { paths.build .. "/examples/exam-load", port, clients, rounds }
      end,
    }
  end
end

local thread, fixed, cached = start "thread", start "fixed", start "cached"

local rows = {}
for _, clients in ipairs { 200, 300, 500, 800 } do
  local results = bench.compare {
    title = ("Fetching a 160 KB paper, %d clients at once"):format(clients),
    unit = "papers",
    seconds = 0.75,
    thread(clients),
    fixed(clients),
    cached(clients),
  }
  rows[#rows + 1] = {
    tostring(clients),
    bench.time(results[MODES.thread].mean),
    bench.time(results[MODES.fixed].mean),
    bench.time(results[MODES.cached].mean),
    ("%.2f×"):format(results[MODES.thread].mean / results[MODES.fixed].mean),
  }
end

print "\n### The mean time to fetch a paper\n"
bench.table({ "clients", MODES.thread, MODES.fixed, MODES.cached, "fixed against thread" }, rows)
