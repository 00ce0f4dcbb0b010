-- Pools for specs. After each test, every pool must be left with nothing leased, queued or open.

local assert = require "luassert"
local busted = require "busted"
local cistern = require "cistern"
local cqueues = require "cqueues"
local eventually = require "spec.support.eventually"

local pools = {}

--- Call in a describe block. Returns a function that opens a pool on `database`, unless the options have a url.
function pools.opener(database)
  local opened = {}
  busted.after_each(function()
    local list = opened
    opened = {}
    local problems = {}
    for _, pool in ipairs(list) do
      local ok, message = pool:close { timeout = 1 }
      problems[#problems + 1] = not ok and not pool.stopped_by_test and message or nil
    end
    assert.same({}, problems)
    for _, pool in ipairs(list) do
      eventually(function()
        return pool:stats().total == 0
      end)
    end
  end)
  return function(options)
    options = options or {}
    options.url = options.url or database.url
    local pool = assert(cistern.pool(options))
    opened[#opened + 1] = pool
    return pool
  end
end

--- Runs each function in a cqueues coroutine of its own, until all have ended.
function pools.together(...)
  local controller = cqueues.new()
  for _, body in ipairs { ... } do
    controller:wrap(body)
  end
  assert(controller:loop())
end

--- Runs `body(1)` to `body(count)` together, started in that order.
function pools.many(count, body)
  local controller, started = cqueues.new(), 0
  for _ = 1, count do
    controller:wrap(function()
      started = started + 1
      body(started)
    end)
  end
  assert(controller:loop())
end

--- Waits, in whichever loop is running, until the pool's statistics have these values.
function pools.reach(pool, wanted)
  local deadline, found = cistern.now() + 20, {}
  repeat
    local stats, same = pool:stats(), true
    for name, value in pairs(wanted) do
      found[name], same = stats[name], same and stats[name] == value
    end
  until same or not cistern.sleep(0.005) or cistern.now() > deadline
  assert.same(wanted, found)
end

--- Waits for `count` runs of the policy to end, or for one. A decision takes effect first, and is in
--- `pool:decisions()` by then.
function pools.await_run(pool, count)
  local runs = pool:stats().policy_runs
  eventually(function()
    return pool:stats().policy_runs >= runs + (count or 1)
  end, { sleep = cistern.sleep, what = "a run of the policy" })
end

--- The only value of a one-column query's first row.
function pools.value(source, sql, ...)
  local rows = assert(source:query(sql, ...))
  return rows[1][rows.columns[1]]
end

--- Asserts that a call failed with this code and a message that matches. Returns its details.
function pools.fails(code, pattern, result, message, found, details)
  assert.is_nil(result)
  assert.equal(code, found, message)
  assert.matches(pattern, message)
  return details
end

return pools
