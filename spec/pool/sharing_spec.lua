local cistern = require "cistern"
local eventually = require "spec.support.eventually"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"

local database = postgres.shared()
local fails, reach, value = pools.fails, pools.reach, pools.value
local WORK = "select 10 / $1::int as answer, pg_sleep($2)"

describe("sharing a connection", function()
  local open = pools.opener(database)

  -- A statement shares only once it has been seen to be quick, which a busy machine can delay.
  local function sharing_pool(options)
    options.max, options.pipeline, options.acquire_timeout = options.max or 1, 8, 60
    local pool = open(options)
    eventually(function()
      pools.many(20, function()
        assert(pool:query(WORK, 1, 0))
      end)
      return pool:stats().shared > 10
    end)
    return pool, pool:stats().shared
  end

  it("gives each caller its own answer or its own error", function()
    local pool, before = sharing_pool { max = 2 }
    pools.many(600, function(i)
      if i % 3 == 0 then
        fails("22012", "division", pool:query(WORK, 0, 0))
      else
        assert.equal(i % 3 == 1 and 10 or 5, value(pool, WORK, i % 3, 0))
      end
    end)
    assert.is_true(pool:stats().shared > before + 100)
    assert.equal(pool:stats().acquired, pool:stats().released)
  end)

  it("is not for statements that are new, slow or leave state", function()
    local pool, before = sharing_pool {}
    for _, sql in ipairs { "select pg_sleep(0.05)", "set work_mem = '5MB'", "select pg_advisory_lock(1)" } do
      assert(pool:query(sql))
      pools.many(4, function()
        assert(pool:query(sql))
      end)
    end
    pools.many(4, function(i)
      assert(pool:query("select " .. i))
    end)
    assert.equal(before, pool:stats().shared)
  end)

  it("never joins a lease, and lets a waiting transaction through", function()
    local pool, finished = sharing_pool {}, false
    pools.many(30, function(i)
      while i < 30 and not finished do
        assert(pool:query(WORK, 1, 0))
      end
      finished = finished
        or assert(pool:transaction(function(conn)
          local queries = pool:stats().queries
          cistern.sleep(0.05)
          return pool:stats().queries == queries and conn:query "select 1"
        end))
    end)
  end)

  it("lets a caller time out alone, and cancels only when nobody is left", function()
    local pool, before = sharing_pool {}
    local lock = database:connect()
    lock:sql "create table gate (n int)"
    local GATED = "select count(*) from gate"
    eventually(function()
      local shared = pool:stats().shared
      pools.many(4, function()
        assert(pool:query(GATED))
      end)
      before = pool:stats().shared
      return before == shared + 3
    end)
    lock:sql "begin; lock gate"
    pools.together(function()
      assert.equal(0, value(pool, GATED))
    end, function()
      reach(pool, { busy = 1 })
      local details = fails("query_timeout", "timed out", pool:with({ query_timeout = 0.1 }):query(GATED))
      assert.equal("unknown", details.outcome)
      pools.together(function()
        assert(pool:query(WORK, 1, 0))
      end, function()
        reach(pool, { waiting = 1, shared = before + 1, cancels = 0 })
        lock:sql "commit"
      end)
    end)
    lock:close()
  end)

  it("fails every sharer with an unknown outcome when the connection is lost", function()
    local pool, before = sharing_pool { name = "doomed" }
    local lost = 0
    pools.many(5, function(i)
      if i == 5 then
        reach(pool, { busy = 1, waiting = 0 })
        database:sql [[select pg_terminate_backend(pid) from pg_stat_activity
          where datname = current_database() and application_name = 'doomed']]
      elseif fails("connection_lost", "lost", pool:query(WORK, 1, 600)).outcome == "unknown" then
        lost = lost + 1
      end
    end)
    assert.same({ 4, before + 3 }, { lost, pool:stats().shared })
  end)
end)
