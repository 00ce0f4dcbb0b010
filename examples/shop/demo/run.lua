-- `make demo`: the shop rides a real day's traffic under its policy, then under three pools that have none.
local interrupt = require "examples.shop.demo.interrupt"

local Day = require "examples.shop.demo.day"
local Store = require "examples.shop.demo.store"
local display = require "examples.shop.demo.display"
local paths = require "spec.support.paths"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local report = require "bench.harness.report"
local traces = require "cistern.trace"

local SECONDS = tonumber(os.getenv "DEMO_SECONDS" or "") or 28
local SHARE = 1 / 4 -- of the real traffic, so that two cores can be the crowd, nginx and PostgreSQL at once
local SMALL, LARGE = 8, 40
local IDLE_TIMEOUT = 600 -- cistern's default
local NOTICEABLE_LAG = 0.02

local INTRODUCTION = [[
A shop in nginx meets the traffic of the World Cup's web site on 7 July 1998:
a quiet day, then a semi-final in the evening.

- The day is squeezed into %g seconds, at a quarter of its real rate: up to
  %s requests a second, which arrive whether or not the shop keeps up.
- Instant queries on loopback would need only a few connections. So a sleep in
  the database makes browsing hold one for 20 ms, and a checkout for 40 ms.
- The policy's clock and the idle timeout (10 minutes) are squeezed with the
  day. Queries, connects and the 1 s that a request may wait are not.
]]

local COMPARISON = [[
The plain pool grows only once requests wait, and made %d connects: cheap while
the database is near and well. The policy made %d, and was warm before the match.]]

local store

local function open_store()
  local url = os.getenv "DATABASE_URL"
  if url and url ~= "" then
    store = Store.open(url)
    print(("Database: DATABASE_URL, in the schema %s, which is dropped afterwards."):format(store.schema))
  else
    store = Store.open(postgres.start().url)
    print "Database: a throwaway PostgreSQL. Set DATABASE_URL to use your own."
  end
  local room = store:room()
  if room < LARGE then
    error(("the demo needs %d connections, and the server has room for %d"):format(LARGE, room), 0)
  end
end

local function replay(day, pool, watcher)
  interrupt.check()
  store:create()
  pool.options.idle_timeout = IDLE_TIMEOUT / day.speed
  pool.result = day:replay(store, pool.options, watcher)
  pool.audit = store:audit()
  store:drop()
end

local function without_policy(name, min, max)
  return { name = name, options = { min = min, max = max, policy = false } }
end

-- Returns whether everything adds up.
local function check_books(pools)
  local orders, units, sound = 0, 0, true
  for _, pool in ipairs(pools) do
    local audit, confirmed = pool.audit, pool.result.confirmed
    orders, units = orders + audit.orders, units + audit.units
    if audit.mismatched > 0 or audit.orders ~= confirmed.orders or audit.units ~= confirmed.units then
      sound = false
      local message =
        "%s: stock and orders DO NOT add up: %d orders stored, %d confirmed, %d items miscounted."
      print(message:format(pool.name, audit.orders, confirmed.orders, audit.mismatched))
    end
    if audit.orders == 0 then
      sound = false
      print(("%s: no order was placed."):format(pool.name))
    end
    if #pool.result.problems > 0 or pool.result.policy_errors > 0 then
      sound = false
      print(
        ("%s: the policy failed %d times, and nginx logged:"):format(pool.name, pool.result.policy_errors)
      )
      print(table.concat(pool.result.problems, "\n", 1, math.min(5, #pool.result.problems)))
    end
  end
  if sound then
    local message = "Stock and orders add up: %s orders confirmed and stored, %s units taken from stock."
    print(message:format(report.number(orders), report.number(units)))
  end
  return sound
end

local function main()
  local trace = assert(traces.read(paths.root .. "/examples/traces/worldcup-1998-07-07.csv"))
  local day = Day.new(trace, SECONDS, SHARE)
  print(INTRODUCTION:format(SECONDS, report.number(trace.peak * SHARE)))
  open_store()

  local small = without_policy(("fixed at %d"):format(SMALL), SMALL, SMALL)
  local large = without_policy(("fixed at %d"):format(LARGE), LARGE, LARGE)
  local plain = without_policy(("min 2, max %d"):format(LARGE), 2, LARGE)
  local festival = { name = "the policy", options = { policy_interval = 0.1 } }
  local pools = { small, large, plain, festival }

  print "\nFirst, with the policy in examples/shop/festival.lua."
  replay(day, festival, display.hour_by_hour(trace.peak * SHARE, LARGE))
  print "\nNow the same requests with no policy. A mark is an hour; x means failures.\n"
  for _, pool in ipairs { small, large, plain } do
    replay(day, pool, display.in_brief(pool.name))
  end

  print()
  display.side_by_side(pools)
  print "\np99 is of served requests. A connection-second is one connection open for a"
  print "second: what the database pays. Peak is the most that were open at once.\n"
  print(
    ("The policy served %.1f%% of what the large pool did, on %.0f%% of its connection-seconds."):format(
      100 * festival.result.served / large.result.served,
      100 * festival.result.connection_seconds / large.result.connection_seconds
    )
  )
  print(COMPARISON:format(plain.result.connects, festival.result.connects))
  for _, pool in ipairs(pools) do
    if pool.result.lag > NOTICEABLE_LAG then
      print(
        ("%s: this machine was busy, and sent requests up to %s late."):format(
          pool.name,
          report.time(pool.result.lag)
        )
      )
    end
  end
  return check_books(pools)
end

io.stdout:setvbuf "line"
local finished, outcome = pcall(main)
if not finished and not interrupt.signal then
  io.stderr:write("\ndemo: ", tostring(outcome), "\n")
end
if store and store.url == os.getenv "DATABASE_URL" then
  -- nginx goes first, so that nothing holds a lock in the schema.
  process.stop_all()
  local dropped, problem = pcall(store.drop, store)
  if not dropped then
    io.stderr:write(("demo: could not drop the schema %s: %s\n"):format(store.schema, problem))
  end
end
process.stop_all()
if interrupt.signal then
  print "\nInterrupted. Everything that the demo started has stopped."
  os.exit(128 + interrupt.signal)
end
os.exit(finished and outcome)
