local cistern = require "cistern"
local pgbouncer = require "spec.support.pgbouncer"
local pgmoon = require "cistern.pgmoon"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"
local proxy = require "spec.support.proxy"

local database = postgres.shared()
local fails, value = pools.fails, pools.value
local ADD = "insert into items values ($1)"

describe("a BEGIN", function()
  local open = pools.opener(database)

  before_each(function()
    database:sql "drop table if exists items; create table items (n int primary key)"
  end)

  local function count()
    return database:number "select count(*) from items"
  end

  -- While the link is frozen, whatever waits for the server fails.
  local function needs_no_round_trip(upstream, work)
    local link = proxy.start(upstream)
    local pool = open { url = link.url, min = 1, max = 1, check_after = false }
    assert(pool:query "select 1")
    link:freeze()
    work(pool:with { query_timeout = 5 }, link)
    assert(pool:close())
    link:stop()
  end

  it("travels with the first statement, which is in its transaction", function()
    local bouncer = pgbouncer.start(database)
    for _, upstream in ipairs { database, bouncer } do
      needs_no_round_trip(upstream, function(pool, link)
        assert.is_false(pool:transaction({ isolation = "repeatable read" }, function(tx)
          assert.equal("transaction", tx:state())
          link:thaw()
          assert(tx:query(ADD, 1))
          assert.equal("repeatable read", value(tx, "show transaction_isolation"))
          return false
        end))
      end)
    end
    bouncer:stop()
    assert.equal(0, count())
  end)

  it("does so in the adapter", function()
    needs_no_round_trip(database, function(pool, link)
      local pg = pgmoon.new { pool = pool }
      assert(pg:connect())
      assert.same({ true, 1 }, { pg:query "BEGIN;" })
      link:thaw()
      assert.same({ affected_rows = 1 }, (pg:query "insert into items values (1)"))
      assert.equal(0, count())
      assert(pg:query "COMMIT")
      assert.matches("syntax error", select(2, pg:query "begin isolation level sloppy"))
      assert(pg:query "begin")
      assert.matches("already a transaction", select(4, pg:query "begin")[1])
      pg:keepalive()
    end)
    assert.equal(1, count())
  end)

  it("goes before a script, a stream, a COPY, a batch or a savepoint", function()
    local pool = open { max = 1 }
    for _, source in ipairs { pool, pool:with { settings = { work_mem = "7MB" } } } do
      for _, first in ipairs {
        function(tx)
          return tx:script "insert into items values (1); create table more ()"
        end,
        function(tx)
          for _ in assert(tx:stream "insert into items values (1) returning n") do
            assert.equal(0, count())
          end
          return true
        end,
        function(tx)
          return tx:copy_in("copy items from stdin", "1\n")
        end,
        function(tx)
          return tx:batch(ADD, { { 1 } })
        end,
        function(tx)
          return tx:transaction(function()
            return tx:query(ADD, 1)
          end)
        end,
      } do
        assert.is_false(source:transaction(function(tx)
          assert(first(tx))
          assert.equal(1, value(tx, "select count(*) from items"))
          assert.equal(source ~= pool, value(tx, "show work_mem") == "7MB")
          return false
        end))
        assert.equal(0, count())
      end
    end
  end)

  it("leaves nothing behind if no statement follows", function()
    local pool = open { max = 1 }
    assert(pool:transaction(function(tx)
      fails("invalid", "inside a transaction", tx:atomic { { ADD, 1 } })
      tx:release()
      return true
    end) == nil)
    assert(pool:transaction(function() end))
    assert(pool:query(ADD, 2))
    assert.equal(1, count())
  end)

  it("lets the first statement use the cache, and starts again if that is out of date", function()
    local pool, READ = open { max = 1 }, "insert into items values ($1) returning *"
    local function add(n)
      return assert(pool:transaction(function(tx)
        return tx:query(READ, n)
      end))[1]
    end
    local n = 0
    repeat
      n = n + 1
      add(n)
    until pool:stats().cache_hits > 0
    database:sql "alter table items add extra int default 7"
    assert.same({ n = 0, extra = 7 }, add(0))
    assert.equal(n + 1, count())
  end)

  it("is sent by itself where the server may refuse it, so that the function does not run", function()
    local pool = open { max = 1 }
    fails("22023", "nobody", pool:with({ settings = { role = "nobody" } }):transaction(error))
  end)

  it("fails its transaction if it could not run, so that no later statement commits", function()
    local role = "passing_" .. database.database
    database:sql(("create role %s; grant all on items to public"):format(role))
    local view = open({ max = 1 }):with { settings = { role = role } }
    assert(view:query "select 1")
    database:sql("drop role " .. role)
    fails(
      "rolled_back",
      "had failed",
      view:transaction(function(tx)
        fails("22023", role, tx:query(ADD, 1))
        assert.equal("failed", tx:state())
        database:sql("create role " .. role)
        fails("25P02", "aborted", tx:query(ADD, 2))
      end)
    )
    database:sql("drop role " .. role)
    assert.equal(0, count())
  end)

  it("keeps the transaction whole when the first statement times out", function()
    local pool = open { max = 1 }
    fails(
      "rolled_back",
      "had failed",
      pool:with({ query_timeout = 0.5 }):transaction(function(tx)
        fails("query_timeout", "timed out", tx:query "select pg_sleep(60)")
        cistern.sleep(0.01)
        assert.is_nil((tx:query(ADD, 1)))
      end)
    )
    assert.equal(0, count())
  end)
end)
