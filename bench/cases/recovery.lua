-- A frozen network, a crash and a promotion, met by every side at the same moment.
local bench = require "bench.harness"
local eventually = require "spec.support.eventually"
local files = require "spec.support.files"
local lookups = require "bench.harness.lookups"
local nginx = require "spec.support.nginx"
local process = require "spec.support.process"
local proxies = require "spec.support.proxy"

local ROUNDS = tonumber(os.getenv "BENCH_ROUNDS") or 3
local OUTAGE, PATIENCE = 3, 15

local class_path, no_hikari = require "bench.harness.hikari"()

local function in_nginx(driver)
  return function(...)
    return nginx.start {
      lua_path = lookups.PGMOON_PATH,
      http = "lua_socket_log_errors off;",
      init_worker = ("ngx.timer.at(0, function() require('bench.programs.prober').%s(%q, %d, %d) end)"):format(
        driver,
        ...
      ),
    }
  end
end

local SIDES = {
  { name = "cistern in nginx", start = in_nginx "cistern" },
  {
    name = "cistern in a script",
    start = function(...)
      return process.spawn(
        process.lua { source = ("require('bench.programs.prober').cistern(%q, %d, %d)"):format(...) }
      )
    end,
  },
  { name = "pgmoon in nginx", start = in_nginx "pgmoon", skip = lookups.NO_PGMOON },
  {
    name = "HikariCP",
    skip = no_hikari,
    start = function(...)
      return process.spawn { "java", class_path, bench.sources .. "Prober.java", ... }
    end,
  },
}

local sides = {}
for _, side in ipairs(SIDES) do
  if side.skip then
    print(("Skipped %s: %s"):format(side.name, side.skip))
  else
    sides[#sides + 1] = side
  end
end

-- The longest call that started after `since`, and when the first of them to succeed ended.
local function read_log(side, since)
  local longest, recovered = 0, nil
  for started, ended, ok in files.read(side.log):gmatch "(%S+) (%S+) (%d)\n" do
    if tonumber(ended) > since then
      longest = math.max(longest, ended - started)
      recovered = recovered or ok == "1" and ended - since or nil
    end
  end
  return longest, recovered
end

local function keep_worst(side, figure, value)
  side[figure] = math.max(side[figure] or 0, value)
end

local function await_recovery(figure)
  local since = process.now()
  for _, side in ipairs(sides) do
    keep_worst(
      side,
      figure,
      eventually(function()
        return (select(2, read_log(side, since)))
      end, { timeout = PATIENCE * 2, what = side.name })
    )
  end
  process.sleep(1)
end

local slowest_other_request = 0

local function round(index)
  local primary = bench.postgres()
  primary:sql "create table probes ()"
  local standby, proxy = primary:start_standby(), proxies.start(primary)
  for _, side in ipairs(sides) do
    side.log = process.file("probes", "")
    side.running = side.start(side.log, proxy.port, standby.port)
  end
  await_recovery "warm_up"

  local frozen_at = process.now()
  proxy:freeze()
  while process.now() < frozen_at + OUTAGE + 1 do
    local asked = process.now()
    assert(sides[1].running:get("/_ready").status == 204)
    slowest_other_request = math.max(slowest_other_request, process.now() - asked)
    process.sleep(0.02)
  end
  proxy:thaw()
  await_recovery "thaw"
  for _, side in ipairs(sides) do
    keep_worst(side, "call", (read_log(side, frozen_at)))
  end

  -- Outages of different lengths end at different points of each side's backoff.
  primary:stop "immediate"
  process.sleep(OUTAGE + index * 0.37)
  primary:start()
  await_recovery "restart"

  proxy:freeze()
  primary:stop "immediate"
  process.sleep(OUTAGE + index * 0.37)
  standby:sql "select pg_promote()"
  await_recovery "promotion"
  for _, side in ipairs(sides) do
    side.running:stop()
  end
  proxy:stop()
  standby:stop()
end

for index = 1, ROUNDS do
  round(index)
end

print(("\n### Recovery: the worst of %d rounds, with 1 s allowed to each call\n"):format(ROUNDS))
local rows = {}
for index, side in ipairs(sides) do
  rows[index] = { side.name }
  for column, figure in ipairs { "call", "thaw", "restart", "promotion" } do
    rows[index][column + 1] = bench.time(side[figure])
  end
end
bench.table(
  { "", "longest call while frozen", "after the thaw", "after a restart", "after a promotion" },
  rows
)
bench.figure("nginx's slowest other request while frozen", bench.time(slowest_other_request))
