-- What a pool for each tenant costs while it is idle: an nginx worker with 200 of them, monitored.
local bench = require "bench.harness"
local eventually = require "spec.support.eventually"
local lfs = require "lfs"
local metrics = require "spec.support.metrics"
local nginx = require "spec.support.nginx"
local process = require "spec.support.process"

local POOLS, SETTLE_SECONDS, SECONDS = 200, 6, 20

local INIT = [[
  for n = 1, %d do
    local pool = assert(require("cistern").pool { name = "tenant-" .. n, url = %q, min = %s })
    %s
  end
]]

local USE = [[
  for _, pool in ipairs(require("cistern").pools()) do assert(pool:query("select $1::int as n", 7)[1].n == 7) end
  ngx.print "ok"
]]

local ONE_BUSY = [[
  local pool = require("cistern").get "tenant-1"
  ngx.timer.every(0.5, function() pool:query "select 1" end)
]]

local database = bench.postgres { max_connections = 2 * POOLS + 50 }

local function count_entries(pid, folder)
  local count = -2
  for _ in lfs.dir(("/proc/%d/%s"):format(pid, folder)) do
    count = count + 1
  end
  return count
end

local function sessions()
  return tonumber(database:sql([[select count(*) as n from pg_stat_activity
    where backend_type = 'client backend' and pid <> pg_backend_pid()]])[1].n)
end

-- Returns how long the scrape took.
local function check(server, side)
  local started = bench.now()
  local text = server:text "/cistern/metrics"
  local took, samples, idle = bench.now() - started, metrics.parse(text), 0
  for n = 1, POOLS do
    local open =
      assert(samples[('connections{pool="tenant-%d",state="idle"}'):format(n)], "a pool is not listed")
    local queries = samples[('queries_total{pool="tenant-%d"}'):format(n)]
    assert(n == 1 and side.one_busy or open == (side.min or 2) and queries == (side.min and 0 or 1))
    idle = idle + open
  end
  assert(
    math.abs(sessions() - idle) <= (side.one_busy and 1 or 0),
    "the server has other sessions than the pools"
  )
  assert(not server:log():find "is full", "the dictionary is too small")
  return took
end

local function measure(side)
  local server = nginx.start {
    http = "lua_shared_dict cistern 4m;",
    init = INIT:format(POOLS, database.url, tostring(side.min), side.each or ""),
    init_worker = 'assert(require("cistern").start())\n' .. (side.one_busy and ONE_BUSY or ""),
    server = 'location /cistern { content_by_lua_block { require("cistern.monitor").serve() } }',
    locations = { ["/use"] = USE },
  }
  eventually(function()
    return server:get("/cistern/ready").status == 200
  end)
  assert(side.min or server:text "/use" == "ok")
  process.sleep(SETTLE_SECONDS)

  local worker, threads = server:workers()[1], 0
  local before, started = bench.cpu { worker }, bench.now()
  for _ = 1, SECONDS do
    process.sleep(1)
    threads = math.max(threads, count_entries(worker, "task"))
  end
  local share = (bench.cpu { worker } - before) / (bench.now() - started)
  local row = {
    side.name,
    bench.number(threads),
    bench.number(count_entries(worker, "fd")),
    ("%.2f%%"):format(100 * share),
    bench.megabytes((bench.memory(worker))),
    bench.time(check(server, side)),
  }
  server:stop()
  eventually(function()
    return sessions() == 0
  end)
  return row
end

print(("An nginx worker with %d idle pools, monitored, over %d s:\n"):format(POOLS, SECONDS))
bench.table({ "", "Threads", "Descriptors", "Of a core", "Memory", "A scrape" }, {
  measure { name = "default settings, each used once" },
  measure { name = "min = 0, never used", min = 0 },
  measure {
    name = "one in use, and all logged",
    one_busy = true,
    each = 'assert(require("cistern.monitor").log(pool))',
  },
})
