-- One bulk job in a process of its own, so that the peak of its memory is the job's.
-- Usage: bulk.lua URL batch|one_by_one|stream COUNT
local cistern = require "cistern"
local machine = require "bench.harness.machine"

local ORDERS = 100000
local UPDATE = "update orders set revision = revision + $2 where id = $1"

local url, job, count = arg[1], arg[2], tonumber(arg[3])
local pool =
  assert(cistern.pool { url = url, min = 1, max = 1, statement_cache = job == "one_by_one" and 0 or nil })
assert(pool:wait_ready(30))

local function revisions()
  return assert(pool:query "select sum(revision) as sum from orders")[1].sum
end

local jobs = {}

function jobs.batch()
  local done = 0
  assert(pool:batch(UPDATE, function()
    done = done + 1
    return done <= count and { done % ORDERS + 1, 1 } or nil
  end))
end

function jobs.one_by_one()
  assert(pool:transaction(function(conn)
    for done = 1, count do
      assert(conn:query(UPDATE, done % ORDERS + 1, 1))
    end
  end))
end

local streamed_in_order = 0

function jobs.stream()
  for row in pool:stream("select generate_series(1, $1::int) as n, repeat('x', 40) as filler", count) do
    if row.n == streamed_in_order + 1 then
      streamed_in_order = row.n
    end
  end
end

local before = revisions()
local started, cpu = cistern.now(), os.clock()
jobs[job]()
local seconds = cistern.now() - started
cpu = os.clock() - cpu
local done = streamed_in_order + revisions() - before
local _, peak = machine.memory()
print(
  ("count=%d seconds=%g cpu=%g wrong=%d peak=%d"):format(count, seconds, cpu, math.abs(count - done), peak)
)
