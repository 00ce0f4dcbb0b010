-- Offers a pool up to ten times its capacity at a fixed arrival rate, beside a priority client with a reserve.
local bench = require "bench.harness"
local cistern = require "cistern"
local cqueues = require "cqueues"

local SECONDS = 2 * (tonumber(os.getenv "BENCH_SECONDS" or "") or 3)
local MAX, RESERVE, HOLD, PATIENCE = 10, 2, 0.02, 0.5
local CAPACITY, PRIORITY_RATE = (MAX - RESERVE) / HOLD, 40
local SQL = "select $1::int as n, pg_sleep($2)"

local pool = assert(cistern.pool {
  url = bench.postgres().url,
  min = MAX,
  max = MAX,
  acquire_timeout = PATIENCE,
  clients = { checkout = { priority = 10, reserve = RESERVE } },
})
assert(pool:wait_ready())
local checkout = assert(pool:with { client = "checkout" })

-- Poisson arrivals, whatever the response time. `record` gets each call's code and duration.
local function offer(loop, source, rate, record)
  loop:wrap(function()
    local started = cistern.now()
    local due = started
    for n = 1, math.huge do
      due = due - math.log(1 - math.random()) / rate
      if due - started > SECONDS then
        return
      elseif due > cistern.now() then
        cqueues.sleep(due - cistern.now())
      end
      loop:wrap(function()
        local called = cistern.now()
        local rows, message, code = source:query(SQL, n, HOLD)
        assert(rows and rows[1].n == n or code == "overloaded" or code == "timeout", message)
        record(code, cistern.now() - called, cistern.now() - started)
      end)
    end
  end)
end

local function run(multiple)
  local loop, priority, refusals = cqueues.new(), {}, {}
  local result = { served = 0, timeouts = 0, waiting = 0 }
  offer(loop, checkout, PRIORITY_RATE, function(code, took)
    assert(not code, "the priority client was not served")
    priority[#priority + 1] = took
  end)
  if multiple > 0 then
    offer(loop, pool, multiple * CAPACITY, function(code, took, at)
      result.served = result.served + (not code and at <= SECONDS and 1 or 0)
      result.timeouts = result.timeouts + (code == "timeout" and 1 or 0)
      refusals[#refusals + 1] = code == "overloaded" and took or nil
    end)
  end
  loop:wrap(function()
    cqueues.sleep(SECONDS * 0.9)
    result.waiting = pool:stats().waiting
  end)
  assert(loop:loop())
  assert(#priority > 0 and (multiple == 0 or result.served > 0), "nothing was served")
  result.refused, result.refusal_p99 = #refusals, bench.quantile(refusals, 0.99)
  result.priority_p99 = bench.quantile(priority, 0.99)
  result.memory = bench.memory()
  collectgarbage()
  return result
end

math.randomseed(1)
local rows = {}
for index, multiple in ipairs { 0, 1, 2, 5, 10, 10 } do
  local result = run(multiple)
  rows[index] = {
    multiple == 0 and "priority alone" or multiple .. (index == 6 and "× again" or "×"),
    bench.number(result.served / SECONDS),
    bench.number(result.refused / SECONDS),
    bench.number(result.timeouts),
    bench.number(result.waiting),
    bench.time(result.refusal_p99),
    bench.time(result.priority_p99),
    bench.megabytes(result.memory),
  }
end
assert(pool:close())

print(
  ("Overload: %d connections, %d of them reserved; queries of %d ms; %g s at each rate\n"):format(
    MAX,
    RESERVE,
    HOLD * 1000,
    SECONDS
  )
)
bench.table(
  { "Offered", "Served/s", "Refused/s", "Timeouts", "Queue", "Refusal p99", "Priority p99", "Memory" },
  rows
)
