-- `make demo`: the same night of a sale, played against the shop with four pools in turn.
local interrupt = require "examples.shop.demo.interrupt"

local Night = require "examples.shop.demo.night"
local Store = require "examples.shop.demo.store"
local display = require "examples.shop.demo.display"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local report = require "bench.harness.report"

local DEFAULT_SECONDS = 24
local CONNECTIONS = 40 -- the shop's limit
local NETWORK = { round_trip = 0.004, connect_delay = 0.09, connect_jitter = 0.06 }
local NOTICEABLE_LAG = 0.02

local INTRODUCTION = [[
Festival night in a shop that runs in nginx. At midnight browsing and orders
rise twentyfold, and a flash sale opens on three items, beside slow reports.
About 600 requests a second then arrive, whether or not the shop keeps up.

The same %g seconds are played four times, each time with 4 to 24 connections
and 1 s of patience. Sleeps in the database make a page take 25 ms, an order's
commit 8 ms and a report 1 s.
]]

---@type (demo.Run|{ about: string })[]
local RUNS = {
  {
    name = "a first-come pool",
    about = "one queue in order of arrival, as other pools have",
    first_come = true,
    transactions = true,
  },
  {
    name = "cistern's defaults",
    about = "the same code, with no names, rules or policy",
    transactions = true,
  },
  { name = "keys and atomic", about = "orders as in examples/shop/orders.lua" },
  { name = "and a policy", about = "examples/shop/festival.lua, with its sale moved to now", policy = true },
}

local store

local function read_seconds()
  local text = os.getenv "DEMO_SECONDS" or ""
  local seconds = text == "" and DEFAULT_SECONDS or tonumber(text)
  if not (seconds and seconds >= 0.5 and seconds <= 3600) then
    error(("DEMO_SECONDS must be a number from 0.5 to 3600, not %q"):format(text), 0)
  end
  return seconds
end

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
  if room < CONNECTIONS then
    error(("the demo needs %d connections, and the server has room for %d"):format(CONNECTIONS, room), 0)
  end
  if store:add_delays(NETWORK) then
    print "Network:  a proxy adds a round trip of 4 ms, and makes a connect take 90 to 150 ms."
  else
    print "Network:  your server's own. The demo adds delays only to one that it can reach on localhost."
  end
end

local function check_books(run, audit)
  local confirmed, problem = run.result.confirmed, run.result.problem
  if audit.mismatched > 0 or audit.orders ~= confirmed.orders or audit.units ~= confirmed.units then
    local message = "stock and orders DO NOT add up: %d orders stored, %d confirmed, %d items miscounted"
    problem = problem or message:format(audit.orders, confirmed.orders, audit.mismatched)
  elseif audit.orders == 0 then
    problem = problem or "no order was placed"
  end
  if problem then
    error(("%s: %s"):format(run.name, problem), 0)
  end
end

local function play(night, run)
  interrupt.check()
  store:create()
  run.result = night:play(store, run, display.period)
  check_books(run, store:audit())
  store:drop()
end

local function sum_up()
  print "\nOf the requests that came from midnight on. The p99 is of those that were served.\n"
  display.side_by_side(RUNS)
  print()
  local orders, units = 0, 0
  for _, run in ipairs(RUNS) do
    orders, units = orders + run.result.confirmed.orders, units + run.result.confirmed.units
    if run.result.lag > NOTICEABLE_LAG then
      local message = "%s: this machine was busy, and sent requests up to %s late."
      print(message:format(run.name, report.time(run.result.lag)))
    end
  end
  local message = "Stock and orders add up: %s orders confirmed and stored, %s units taken from stock."
  print(message:format(report.number(orders), report.number(units)))
end

local function main()
  local night = Night.new(read_seconds())
  print(INTRODUCTION:format(night.seconds))
  open_store()
  print(("Console:  http://127.0.0.1:%d/cistern/ shows each run live."):format(night.port))
  for number, run in ipairs(RUNS) do
    display.start(("Run %d of %d, %s: %s."):format(number, #RUNS, run.name, run.about))
    play(night, run)
  end
  sum_up()
end

io.stdout:setvbuf "line"
local finished, failure = pcall(main)
if not finished and not interrupt.signal then
  io.stderr:write("\ndemo: ", tostring(failure), "\n")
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
os.exit(finished)
