-- One pool of bench/cases/adaptive_load.lua: it takes one of the loads, and prints its figures.
local cistern = require "cistern"
local cqueues = require "cqueues"
local load = require "bench.harness.load"

local url, name, policy, shape, seconds = arg[1], arg[2], arg[3], arg[4], tonumber(arg[5])
local LOCK = 10

local function stream(rate, hold, client)
  return {
    rate = rate,
    request = function()
      return { client = client, hold = hold * (0.5 + math.random()) }
    end,
  }
end

local function from_a_quarter(before, after)
  return function(elapsed)
    return elapsed < seconds / 4 and before or after
  end
end

local function lock_table()
  cqueues.sleep(seconds / 4)
  local locker = assert(cistern.pool { url = url, name = "locker", min = 0, query_timeout = false })
  assert(locker:transaction(function(conn)
    assert(conn:query("lock table " .. name))
    return assert(conn:query("select pg_sleep($1)", LOCK))
  end))
  assert(locker:close())
end

-- 32 connections can take 400 calls of 80 ms a second.
local LOADS = {
  step = { stream(from_a_quarter(15, 300), 0.08) },
  calm = { stream(120, 0.005, "browse"), stream(20, 0.04, "orders"), stream(1, 1.4, "reports") },
  near_capacity = { stream(from_a_quarter(200, 360), 0.08) },
  overload = { stream(from_a_quarter(100, 800), 0.08) },
  table_lock = { stream(200, 0.02), beside = lock_table },
}

local pool = assert(cistern.pool {
  url = url,
  name = name,
  min = 2,
  max = 32,
  acquire_timeout = 1,
  policy = policy ~= "none" and policy or nil,
})
assert(pool:wait_ready(10))

local options, sql = LOADS[shape], ("select pg_sleep($1) from %s"):format(name)
options.seconds = seconds
function options.call(request)
  local rows, _, code = pool:with({ client = request.client }):query(sql, request.hold)
  return rows ~= nil, code
end
local result = load.run(options)
assert(pool:stats().policy_errors == 0, "the policy failed")
print(("sent=%d failed=%d p99=%f"):format(result.sent, result.failed, result.p99))
assert(pool:close())
