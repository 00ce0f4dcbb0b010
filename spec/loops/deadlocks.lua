-- Callers that wait on themselves, in every event loop. The timeouts are far longer than a test may take.

local assert = require "luassert"
local cistern = require "cistern"

local HERE = "deadlocks%.lua:%d+"
local TOUCH = "update notes set n = n + 1"

local function told(code, result, message, found, details)
  assert.is_nil(result)
  assert.equal(code, found, message)
  assert.matches("waits on itself.*" .. HERE, message)
  assert.matches(HERE, details.held_at)
end

return function(scenario)
  local function on_one_row(name, options, body)
    scenario(name, function(world)
      world.database:sql "insert into notes values (0), (100)"
      local all = { acquire_timeout = 3600, query_timeout = false, max_hold = false }
      for key, value in pairs(options) do
        all[key] = value
      end
      body(world.pool(all), world)
    end)
  end

  on_one_row("tells a transaction that asks a full pool for more", { min = 1, max = 1 }, function(pool)
    assert(pool:transaction(function(conn)
      told("timeout", pool:query "select 1")
      told("timeout", pool:acquire())
      return conn:query(TOUCH)
    end))
    assert.equal(2, pool:stats().timeouts)
  end)

  on_one_row("tells one that is at its client's max", { clients = { job = { max = 1 } } }, function(pool)
    local job = pool:with { client = "job" }
    assert(job:transaction(function()
      told("timeout", job:query "select 1")
    end))
  end)

  on_one_row(
    "fails one of the transactions that fill a pool and all ask for more",
    { max = 4 },
    function(pool, world)
      local inside = 0
      local served = world.spawn_many(4, function()
        return pool:transaction(function()
          inside = inside + 1
          while inside < 4 do
            cistern.sleep(0.005)
          end
          return pool:query "select 1"
        end) and "served" or "told"
      end)()
      table.sort(served)
      assert.same({ "served", "served", "served", "told" }, served)
    end
  )

  on_one_row(
    "tells a statement that needs its caller's lock, in a full pool too",
    { max = 2 },
    function(pool, world)
      assert(pool:transaction(function(conn)
        assert(conn:query(TOUCH))
        told("query_timeout", pool:query(TOUCH))
        told("query_timeout", world.pool({ query_timeout = false }):batch(TOUCH, { {} }))
      end))
      assert.equal(1, world.database:number "select min(n) from notes")
    end
  )

  on_one_row("tells one that is behind others in the queue for that lock", { max = 3 }, function(pool, world)
    local join
    assert(pool:transaction(function(conn)
      assert(conn:query(TOUCH))
      join = world.spawn(function()
        return pool:query(TOUCH)
      end)
      while world.database:sessions "wait_event = 'transactionid'" < 1 do
        cistern.sleep(0.005)
      end
      told("query_timeout", pool:query(TOUCH))
    end))
    assert(join())
    assert.equal(2, world.database:number "select min(n) from notes")
  end)

  on_one_row("tells the holder of a lease with a transaction or a stream", { max = 2 }, function(pool)
    local conn = assert(pool:acquire())
    assert(conn:script("begin; " .. TOUCH))
    told("query_timeout", pool:query(TOUCH))
    conn:release()
    local stream = assert(pool:stream "select generate_series(1, 3000000) from notes")
    told("query_timeout", pool:query "truncate notes")
    stream:close()
    assert(pool:transaction({ isolation = "serializable" }, function(outer)
      assert(outer:query(TOUCH))
      told(
        "query_timeout",
        pool:transaction({ isolation = "serializable", read_only = true, deferrable = true }, function(inner)
          return inner:query "select from notes"
        end)
      )
    end))
  end)

  on_one_row("breaks a circle of two transactions that the server cannot see", {}, function(pool, world)
    local inside = 0
    local served = world.spawn_many(2, function(n)
      return pool:transaction(function(conn)
        assert(conn:query("select from notes where n = $1 for update", n == 1 and 0 or 100))
        inside = inside + 1
        while inside < 2 do
          cistern.sleep(0.005)
        end
        return pool:query("select from notes where n = $1 for update", n == 1 and 100 or 0)
      end) and "served" or "told"
    end)()
    table.sort(served)
    assert.equal("told", served[2])
  end)

  on_one_row("lets a transaction's caller wait for someone else", { max = 3 }, function(pool, world)
    local joins, inside = {}, false
    joins[1] = world.spawn(function()
      return pool:transaction(function(conn)
        assert(conn:query(TOUCH))
        inside = true
        cistern.sleep(1.5)
      end)
    end)
    while not inside do
      cistern.sleep(0.005)
    end
    for n = 2, 3 do -- one waits for the lock, and one in the queue
      joins[n] = world.spawn(function()
        return pool:transaction(function(conn)
          assert(conn:query "select from notes")
          return pool:query(TOUCH)
        end)
      end)
      cistern.sleep(0.1)
    end
    for _, join in ipairs(joins) do
      assert(join())
    end
    assert.equal(3, world.database:number "select min(n) from notes")
  end)

  on_one_row(
    "lets a caller wait for a lease that it gave away, and else names its own",
    { max = 1 },
    function(pool, world)
      local conn = assert(pool:acquire())
      local _, message, code, details = pool:with({ acquire_timeout = 0.05 }):query "select 1"
      assert.equal("timeout", code)
      assert.matches("the caller itself holds the connection acquired at .*" .. HERE, message)
      assert.matches(HERE, details.held_at)
      assert(conn:query "begin")
      local join = world.spawn(function()
        cistern.sleep(1.4)
        return conn:release()
      end)
      assert(pool:query "select 1")
      assert(join())
    end
  )
end
