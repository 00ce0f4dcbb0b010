local cistern = require "cistern"
local eventually = require "spec.support.eventually"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"
local proxy = require "spec.support.proxy"

-- The log has each statement's parameters beside its transaction's number.
local database = postgres.start { settings = { log_statement = "all", log_line_prefix = "<%v> " } }
local fails, reach, value = pools.fails, pools.reach, pools.value
local READ, OTHER = "select 1000 / n from items where n = $1", "select n from others where n = $1"

database:sql [[create table items as select generate_series(0, 100) as n; create table others as table items;
  create schema tenant; create table tenant.items as select -n as n from items; create sequence ids;
  create function hidden() returns int language sql as 'select 1']]

describe("plain reads that are ready together", function()
  local open = pools.opener(database)

  -- Until a burst is seen to travel together, which a busy machine can delay.
  local function warm(source, sql)
    eventually(function()
      local before = source:stats().shared
      pools.many(8, function(i)
        assert(source:query(sql, i))
      end)
      return source:stats().shared >= before + 6
    end)
  end

  local function warm_pool(options)
    options = options or {}
    options.max, options.acquire_timeout = options.max or 1, 60
    local pool = open(options)
    warm(pool, READ)
    return pool
  end

  -- In how many transactions the server ran statements with a parameter, while `body` was run `count` times at once.
  local function transactions(count, body)
    local from, seen, found = #database:log(), {}, 0
    pools.many(count, body)
    for number in database:log():sub(from + 1):gmatch "<([%d/]+)> DETAIL:  parameters: %$1 = '[1-9]%d?'" do
      found, seen[number] = found + (seen[number] and 0 or 1), true
    end
    return found
  end

  it("share one transaction, but for the first, which waits for nobody", function()
    local pool = warm_pool { min = 4, max = 4 }
    eventually(function()
      return transactions(12, function(i)
        assert.equal(math.floor(1000 / i), value(pool, READ, i))
      end) == 2
    end)
    assert.equal(pool:stats().acquired, pool:stats().released)
  end)

  it("may be of different statements, with literals, or under the same settings", function()
    local pool = warm_pool()
    local tenant = pool:with { settings = { search_path = "tenant" } }
    eventually(function()
      return transactions(12, function(i)
        assert.equal(
          i,
          value(pool, i % 2 == 0 and OTHER or "select n from items where n = $1 or n = -" .. i, i)
        )
      end) == 2
    end)
    eventually(function()
      return transactions(12, function(i)
        assert.equal(-i, value(tenant, "select n from items where -n = $1", i))
      end) == 2
    end)
    assert.equal(0, value(pool, "select min(n) from items"))
  end)

  it("each keep their own settings", function()
    local pool = warm_pool()
    local sources = { pool, pool:with { settings = { search_path = "tenant" } } }
    for _ = 1, 10 do
      pools.many(24, function(i)
        local which = math.floor(i / 3) % 2
        assert.equal(
          which == 0 and i or -i,
          value(sources[which + 1], "select n from items where abs(n) = $1", i)
        )
      end)
    end
  end)

  it("are never joined by what writes, locks, leaves state or reads the transaction's time", function()
    local pool = warm_pool()
    for _, sql in ipairs {
      "update others set n = n where n = $1",
      "with gone as (delete from others where n = -$1::int) select 1",
      "select n from items where n = $1 for update",
      "select n from items where n = $1 for key share",
      "select n from items where n = $1 for no key update",
      "select pg_advisory_xact_lock($1::int)",
      "select set_config('app.n', $1, true)",
      "select nextval('ids'), $1::int",
      "select hidden(), $1::int",
      "select now(), $1::int",
      'select pg_catalog."now" (), $1::int',
      "select current_timestamp, $1::int",
      "select localtime, $1::int",
      "select age('2020-01-01'::date), $1::int",
      "select 'now'::timestamptz, $1::int",
      "select txid_current(), $1::int",
      "select pg_current_xact_id(), $1::int",
    } do
      for _ = 1, 4 do
        local count = transactions(6, function(i)
          assert(pool:query(sql, i))
        end)
        assert.same({ sql, 6 }, { sql, count })
      end
    end
    local SINCE = "select $1::int, $2::timestamptz"
    eventually(function()
      return transactions(6, function(i)
        assert(pool:query(SINCE, i, "2020-01-01"))
      end) == 2
    end)
    assert.equal(
      6,
      transactions(6, function(i)
        assert(pool:query(SINCE, i, "NOW"))
      end)
    )
  end)

  it("stay apart with group_reads off, with a key, a short timeout, or serializable transactions", function()
    local pool = warm_pool()
    for _, source in ipairs {
      open { max = 1, group_reads = false },
      open { max = 1, init_sql = "set default_transaction_isolation = serializable" },
      pool:with { settings = { default_transaction_isolation = "serializable" } },
      pool:with { key = "k" },
    } do
      for _ = 1, 5 do
        assert.equal(
          6,
          transactions(6, function(i)
            assert(source:query(READ, i))
          end)
        )
      end
    end
    local hasty, before = pool:with { query_timeout = 0.15 }, pool:stats().shared
    pools.many(6, function(i)
      hasty:query(READ, i)
    end)
    assert.equal(before, pool:stats().shared)
  end)

  for _, pipeline in ipairs { 1, 16 } do
    it("each get their own answer or error, with pipeline = " .. pipeline, function()
      local pool = warm_pool { max = 2, pipeline = pipeline }
      local before = pool:stats()
      pools.many(600, function(i)
        if i % 7 == 0 then
          assert.equal("rolled_back", fails("22012", "division", pool:query(READ, 0)).outcome)
        elseif i % 11 == 0 then
          fails("invalid", "wrong number", pool:query(READ, 1, 2))
        else
          assert.equal(math.floor(1000 / (i % 100 + 1)), value(pool, READ, i % 100 + 1))
        end
      end)
      local after = pool:stats()
      assert.is_true(after.shared > before.shared)
      assert.same({ 600, 132 }, { after.queries - before.queries, after.errors - before.errors })
    end)

    it("do not wait for one that is stuck on a lock, with pipeline = " .. pipeline, function()
      local lock, stuck = database:connect(), false
      eventually(function()
        local pool = warm_pool { min = 3, max = 3, pipeline = pipeline }
        eventually(function()
          return transactions(8, function(i)
            assert(pool:query(i == 4 and OTHER or READ, i))
          end) <= (pipeline > 1 and 4 or 2)
        end)
        lock:sql "begin; lock others"
        local answered = 0
        pools.many(9, function(i)
          if i == 9 then
            eventually(function()
              return answered == 7 or pipeline > 1 and pool:stats().busy == 1 and answered > 0
            end, { sleep = cistern.sleep })
            stuck = pool:stats().cancels > 0 or pipeline > 1
            lock:sql "commit"
          else
            assert.equal(i == 4 and 4 or math.floor(1000 / i), value(pool, i == 4 and OTHER or READ, i))
            answered = answered + 1
          end
        end)
        assert.equal(0, pool:stats().errors)
        assert.equal(pool:stats().acquired, pool:stats().released)
        return stuck
      end)
      lock:close()
    end)
  end

  it("have their wait for a connection again after a stall", function()
    local lock = database:connect()
    finally(function()
      lock:close()
    end)
    eventually(function()
      local pool = warm_pool { min = 9, max = 9 }
      reach(pool, { idle = 9 })
      local hasty, answered = pool:with { acquire_timeout = 0.05 }, 0
      warm(pool, OTHER)
      warm(pool, READ)
      reach(pool, { idle = 9 })
      lock:sql "begin; lock others"
      local codes = {}
      pools.many(9, function(i)
        if i == 9 then
          eventually(function()
            return answered >= 7
          end, { sleep = cistern.sleep })
          return lock:sql "commit"
        end
        local code = select(3, hasty:query(i == 8 and OTHER or READ, i))
        codes[#codes + 1], answered = code, answered + 1
      end)
      assert.same({}, codes)
      return pool:stats().cancels > 0
    end)
  end)

  it("are sent again if their connection is lost", function()
    local link = proxy.start(database)
    eventually(function()
      local pool, lost = warm_pool { url = link.url, min = 2, max = 2 }, 0
      assert(pool:wait_ready(30))
      local before = pool:stats().shared
      link:freeze "existing"
      pools.many(9, function(i)
        if i == 9 then
          cistern.sleep(0.01)
          link:cut()
          link:thaw()
        elseif not pool:query(READ, i) then
          lost = lost + 1
        end
      end)
      -- Those that were alone lose theirs, as ever.
      local grouped = pool:stats().shared - before
      assert.is_true(lost <= 8 - grouped)
      return grouped == 6 and lost == 1
    end)
    link:stop()
  end)

  it("each have max_result_size to themselves", function()
    local pool, WIDE =
      open { max = 1, max_result_size = "300kB", acquire_timeout = 60 }, "select repeat('x', $1)"
    eventually(function()
      warm(pool, WIDE)
      local before = pool:stats().shared
      pools.many(8, function(i)
        if i == 5 then
          fails("too_large", "max_result_size", pool:query(WIDE, 3000000))
        else
          assert.equal(200000, #value(pool, WIDE, 200000))
        end
      end)
      return pool:stats().shared >= before + 6
    end)
  end)

  it("follow a change of the schema", function()
    database:sql "create table shifting as select n, n as v from items"
    local pool, SHIFTING = open { max = 1 }, "select * from shifting where n = $1"
    warm(pool, SHIFTING)
    database:sql "alter table shifting alter v type text"
    pools.many(20, function(i)
      assert.same({ n = i, v = tostring(i) }, assert(pool:query(SHIFTING, i))[1])
    end)
  end)

  it("are all served by a pool that is closing", function()
    local pool = warm_pool()
    pools.many(9, function(i)
      assert(i == 9 and pool:close { timeout = 30 } or pool:query(READ, i))
    end)
    reach(pool, { total = 0 })
  end)
end)
