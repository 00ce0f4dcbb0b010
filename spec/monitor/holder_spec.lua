local cistern = require "cistern"
local eventually = require "spec.support.eventually"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"

describe("a kill by holder", function()
  local database = postgres.shared()
  local open = pools.opener(database)

  local function listed(pool)
    return pool:connections()[1]
  end

  it("stops the lease that was listed, whatever it has run since", function()
    local pool = open { max = 1 }
    local conn = assert(pool:acquire())
    local row = listed(pool)
    assert(conn:query "select 1")
    assert.equal(0, pool:kill { holder = row.holder, client = "another" })
    assert.equal(1, pool:kill { holder = row.holder })
    pools.fails("cancelled", "killed", conn:query "select 1")
    conn:release()
  end)

  it("spares every later lease and rest of that connection, however quickly they follow", function()
    local pool, earlier = open { max = 1 }, {}
    for _ = 1, 20 do
      for _ = 1, 3 do
        assert(pool:acquire()):release()
      end
      local resting = listed(pool)
      local conn = assert(pool:acquire())
      earlier[#earlier + 1] = resting
      for _, row in ipairs(earlier) do
        assert.equal(0, pool:kill { holder = row.holder, id = row.id })
      end
      earlier[#earlier + 1] = listed(pool)
      conn:release()
      assert.equal(0, pool:kill { holder = earlier[#earlier].holder })
    end
    assert.equal(1, pool:stats().opened)
    assert.equal(1, pool:kill { holder = listed(pool).holder })
  end)

  it("spares a pool that was made again under the same name", function()
    local first = open { name = "again", max = 1 }
    local conn = assert(first:acquire())
    local row = listed(first)
    conn:release()
    assert(first:close())
    local pool = open { name = "again", max = 1 }
    conn = assert(pool:acquire())
    assert.same({ row.id, row.uses }, { listed(pool).id, listed(pool).uses })
    assert.equal(0, pool:kill { holder = row.holder })
    assert(conn:query "select 1")
    conn:release()
  end)

  it(
    "spares statements that have joined a shared connection, or have outlived the one that was listed",
    function()
      local pool, sql =
        open { max = 1, pipeline = 8, acquire_timeout = 60 }, "select from gates where n = $1 for share"
      database:sql "create table gates as select generate_series(0, 2) as n"
      eventually(function()
        pools.many(100, function()
          assert(pool:query(sql, 0))
        end)
        return pool:stats().shared > 50
      end)
      local keepers = { database:connect(), database:connect() }
      for n, keeper in ipairs(keepers) do
        keeper:sql(("begin; select from gates where n = %d for update"):format(n))
      end
      local function await(sharers)
        return eventually(function()
          local row = listed(pool)
          return row.running and row.sharers == sharers and row
        end, { sleep = cistern.sleep })
      end
      local alone
      pools.together(function()
        assert(pool:query(sql, 1))
      end, function()
        alone = await(0)
        pools.fails("cancelled", "killed", pool:query(sql, 2))
      end, function()
        local both = await(1)
        assert.equal(0, pool:kill { holder = alone.holder })
        keepers[1]:close()
        local last = await(0)
        assert.equal(0, pool:kill { holder = both.holder })
        assert.equal(1, pool:kill { holder = last.holder })
      end)
      keepers[2]:close()
    end
  )

  it("takes a holder in either case, and a long client's name as it was listed", function()
    local pool = open { max = 1 }
    local conn = assert(pool:with({ client = ("é"):rep(40) }):acquire())
    local row = listed(pool)
    assert.equal(0, pool:kill { client = ("é"):rep(30) })
    assert.equal(1, pool:kill { holder = row.holder:upper(), client = row.client })
    conn:release()
  end)

  it("still counts as killed after its pool was closed", function()
    local monitor, pool = require "cistern.monitor", open { name = "brief", max = 1 }
    local conn = assert(pool:acquire())
    assert.equal(1, assert(monitor.act("kill", { holder = listed(pool).holder })).killed)
    conn:release()
    assert(pool:close())
    monitor.status()
    open { name = "brief", max = 1 }
    local report = monitor.status().pools[1].actions[1]
    assert.same({ 1, 0 }, { report.killed, report.ended })
  end)

  it("refuses what is no holder", function()
    local pool = open()
    for _, holder in ipairs { "", 7, "1\0", false } do
      pools.fails("invalid", "holder must be", pool:kill { holder = holder })
    end
  end)
end)
