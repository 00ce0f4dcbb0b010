-- A hot row is locked under a busy pool, so that every query stalls and callers queue.
local cistern = require "cistern"
local cqueues = require "cqueues"
local eventually = require "spec.support.eventually"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local CLIENTS, LIMIT = 32, 24

local database = postgres.shared()
database:sql "create table hot (n int); insert into hot values (0)"

local function soon(check)
  return eventually(check, { sleep = cistern.sleep })
end

describe("while every query waits for a locked row", function()
  local open = pools.opener(database)

  -- Returns the pool's `max` once the stall had begun, and the largest that it reached during it.
  local function stall(policy, options)
    options.policy = process.file("policy.lua", 'return require("cistern.policy").' .. policy)
    options.policy_interval, options.max, options.limit = "250ms", 4, LIMIT
    local pool, loop, locker = open(options), cqueues.new(), database:connect()
    local served, stopping, before, largest = 0, false, nil, nil

    local function runs_again(times)
      local runs = pool:stats().policy_runs
      soon(function()
        local stats = pool:stats()
        largest = largest and math.max(largest, stats.max)
        return stats.policy_runs >= runs + times
      end)
    end

    for _ = 1, CLIENTS do
      loop:wrap(function()
        while not stopping do
          if pool:query "select n from hot for share" then
            served = served + 1
          end
          cistern.sleep(0.2)
        end
      end)
    end
    loop:wrap(function()
      runs_again(6)
      locker:sql "begin; select * from hot for update"
      -- The run that spans the moment of the lock still sees work being done.
      runs_again(2)
      before = pool:stats().max
      largest = before
      runs_again(12)

      local stalled_at = served
      locker:sql "rollback"
      soon(function()
        return served > stalled_at + CLIENTS
      end)
      stopping = true
    end)
    local ok, problem = loop:loop()
    locker:close()
    assert(ok, problem)
    assert.is_true(before < LIMIT)
    return before, largest
  end

  for name, options in pairs {
    ["callers wait"] = { acquire_timeout = 60 },
    ["callers time out"] = { acquire_timeout = "300ms" },
    ["queries time out"] = { query_timeout = "400ms" },
  } do
    it("the adaptive policy holds or shrinks, as " .. name, function()
      local before, largest = stall("adaptive { min = 2 }", options)
      assert.equal(before, largest)
    end)
  end

  it("a policy that only follows use grows, which shows that the pool is under pressure", function()
    local before, largest = stall("utilization { min = 2 }", { acquire_timeout = 60 })
    assert.is_true(largest > before)
  end)
end)
