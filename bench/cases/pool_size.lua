-- Throughput against pool size with 1,000 users, and where policy.adaptive settles on that curve.
-- The users never pause: the pool is resized under them, and the server's counters are read.
local accounts = require "bench.harness.accounts"
local bench = require "bench.harness"
local files = require "spec.support.files"
local lookups = require "bench.harness.lookups"
local paths = require "spec.support.paths"
local plot = require "bench.harness.curve_plot"
local process = require "spec.support.process"
local proxy = require "spec.support.proxy"

local USERS, LIMIT = 1000, 200
local SIZES = { 1, 2, 4, 8, 16, 32, 64, 128, LIMIT }
local WINDOW = tonumber(os.getenv "BENCH_SECONDS") or 0.5
local ADAPTING_WINDOWS, SETTLED_WINDOWS = 24, 6
local POLICY = ('return require("cistern.policy").adaptive { min = 1, max = %d }'):format(LIMIT)

local database = accounts.start()
local networks = {
  { name = "loopback", url = database.url },
  { name = "5 ms round trip", url = proxy.start(database, { round_trip = 0.005 }).url },
}

local function observe(server, seconds)
  local before = server:json "/figures"
  process.sleep(seconds)
  local after = server:json "/figures"
  assert(after.wrong == 0, server:problems()[1])
  assert(after.served > before.served, "nothing was served")
  return (after.served - before.served) / (after.at - before.at), after.busy
end

local function measure_curve(network, rows)
  local server = lookups.start_server { files = { ["adaptive.lua"] = POLICY } }
  local function use(key, options)
    options.url, options.limit, options.acquire_timeout = network.url, LIMIT, 120
    lookups.use(server, { driver = "cistern", key = key, rows = rows, options = options })
  end

  use("adaptive", { min = 1, max = 2, policy = "adaptive.lua" })
  local users =
    process.spawn { "wrk", "-t1", "-c" .. USERS, "-d5m", "--timeout=120s", server.url .. "/lookup" }
  observe(server, ADAPTING_WINDOWS * WINDOW)
  local rates, sizes = {}, {}
  for index = 1, SETTLED_WINDOWS do
    rates[index], sizes[index] = observe(server, WINDOW)
  end
  local curve = { network = network.name, rates = {} }
  curve.adaptive = { rate = bench.median(rates), size = bench.quantile(sizes, 0.5) }

  -- Down the sizes and up again, so that a drift in the machine's speed cancels out.
  for step = -#SIZES, #SIZES do
    local at = math.abs(step)
    if at > 0 then
      use("fixed", { min = SIZES[at], max = SIZES[at] })
      observe(server, WINDOW / 4)
      curve.rates[at] = (curve.rates[at] or 0) + observe(server, WINDOW) / 2
    end
  end

  use("fixed", { min = 0, max = LIMIT, max_uses = 1 })
  observe(server, 2 * WINDOW)
  curve.no_pool = observe(server, 2 * WINDOW)
  users:stop()
  server:stop()
  return curve
end

local panels, header, lines = { { rows = 100 }, { rows = 1000 } }, { "connections" }, { { "no pool" } }
for index, size in ipairs(SIZES) do
  lines[index + 1] = { tostring(size) }
end
lines[#lines + 1] = { "policy.adaptive" }

for _, panel in ipairs(panels) do
  for index, network in ipairs(networks) do
    local curve = measure_curve(network, panel.rows)
    panel[index] = curve
    header[#header + 1] = ("%s rows, %s"):format(bench.number(panel.rows), network.name)
    for line, rate in ipairs { curve.no_pool, table.unpack(curve.rates) } do
      lines[line][#header] = bench.number(rate)
    end
    lines[#lines][#header] = ("%s at %d"):format(bench.number(curve.adaptive.rate), curve.adaptive.size)
  end
end

print "\n### Requests a second with 1,000 users\n"
bench.table(header, lines)
print("\nThe plot is in " .. files.write(paths.build .. "/pool-size.svg", plot(panels, SIZES)))
