-- What monitoring costs: one-row lookups in nginx without it, with a scrape a second, and with a console too.
local accounts = require "bench.harness.accounts"
local bench = require "bench.harness"
local lookups = require "bench.harness.lookups"
local process = require "spec.support.process"

local CLIENTS, IDLE_SECONDS = 64, 5

-- Asks for each address once a second, and prints a dot for each round that was answered rightly.
local WATCHER = [[
  local http, process = require "spec.support.http", require "spec.support.process"
  local started = process.now()
  for round = 1, 600 do
    for _, url in ipairs(arg) do
      local response = http.request((url:gsub("NOW", os.time() - 2)))
      assert(response.status == 200 and response.body:find "queries", response.body)
    end
    io.write("."):flush()
    process.sleep(math.max(0, started + round - process.now()))
  end
]]

local database = accounts.start()

local function side(name, routes)
  local server = lookups.start_server { monitored = routes ~= nil }
  lookups.use(server, { driver = "cistern", rows = 1, options = { url = database.url, min = 8, max = 8 } })

  local function watched(work)
    local command = { source = WATCHER }
    for index, route in ipairs(routes or {}) do
      command[index] = server.url .. "/cistern/" .. route
    end
    local watcher = process.spawn(process.lua(command))
    watcher:await(function()
      return watcher:output() ~= ""
    end)
    local result = work()
    assert(watcher:running(), watcher:errors())
    watcher:stop()
    return result
  end

  return {
    name = name,
    run = function(seconds)
      return watched(function()
        return bench.wrk(server, "/lookup", { clients = CLIENTS, seconds = seconds })
      end)
    end,
    idle_cost = function()
      return watched(function()
        local worker = server:workers()[1]
        local before = bench.thread_cpu(worker)
        process.sleep(IDLE_SECONDS)
        return (bench.thread_cpu(worker) - before) / IDLE_SECONDS
      end)
    end,
  }
end

local off = side "no monitoring"
local scraped = side("a scrape a second", { "metrics" })
local console = side("a scrape and a console", { "metrics", "status?since=NOW" })

local results = bench.compare {
  title = ("Monitoring: nginx, one row, %d clients"):format(CLIENTS),
  unit = "requests",
  rounds = 15,
  seconds = 1,
  off,
  scraped,
  console,
}
bench.ratio(results[scraped.name], results[off.name])
bench.ratio(results[console.name], results[off.name])

-- Runs differ by more than monitoring costs, so its work is also measured alone.
print "\nThe worker's processor time in a second with no other traffic:\n"
local rows = {}
for index, one in ipairs { off, scraped, console } do
  rows[index] = { one.name, bench.time(one.idle_cost()) }
end
bench.table({ "", "CPU" }, rows)
