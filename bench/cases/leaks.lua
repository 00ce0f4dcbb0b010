-- 300 named clients share a pool, and 10 of them never release a connection. LEAK_SECONDS sets the length.
local bench = require "bench.harness"
local cistern = require "cistern"
local cqueues = require "cqueues"

local SECONDS = tonumber(os.getenv "LEAK_SECONDS" or "") or 10
local CLIENTS, LEAKERS, RATE, READINGS = 300, 10, 5000, 5

local pool = assert(
  cistern.pool { url = bench.postgres().url, max = 30, clients = { ["*"] = { max = 2, max_hold = 1 } } }
)
assert(pool:wait_ready())

local loop, started = cqueues.new(), cistern.now()
local served, failed, rows = 0, 0, {}

local function running()
  return cistern.now() < started + SECONDS
end

-- The latest leases stay reachable, so that it is the pool that takes them back and not the collector.
local function leak(client)
  local leases, count = {}, 0
  while running() do
    local conn = client:acquire()
    if conn then
      conn:query "begin"
      count = count + 1
      leases[count % 16] = conn
    end
  end
  return leases
end

local function work(client, index)
  local gap = (CLIENTS - LEAKERS) / RATE
  local due = started + gap * index / CLIENTS
  while running() do
    cqueues.sleep(math.max(due - cistern.now(), 0))
    due = due + gap
    local answer = client:query("select $1::int as n", index)
    assert(not answer or answer[1].n == index, "a wrong answer")
    served, failed = served + (answer and 1 or 0), failed + (answer and 0 or 1)
  end
end

for index = 1, CLIENTS do
  loop:wrap(index <= LEAKERS and leak or work, assert(pool:with { client = "client " .. index }), index)
end
loop:wrap(function()
  for reading = 1, READINGS do
    cqueues.sleep(started + SECONDS * reading / READINGS - cistern.now())
    local elapsed = cistern.now() - started
    rows[reading] = {
      ("%.0f s"):format(elapsed),
      bench.number(served / elapsed),
      bench.number(failed),
      bench.number(pool:stats().leaks),
      bench.megabytes(bench.memory()),
    }
  end
end)
assert(loop:loop())
assert(served > 0 and pool:stats().leaks > 0, "nothing was served, or no lease was taken back")
pool:close { timeout = 0 }

print(("Leaks: %d clients, of which %d leak every connection\n"):format(CLIENTS, LEAKERS))
bench.table({ "After", "Queries/s", "Failed", "Leases taken back", "Memory" }, rows)
