local cistern = require "cistern"
local core = require "cistern.core"
local kit = require "spec.tracing.kit"
local pgbouncer = require "spec.support.pgbouncer"
local pgmoon = require "cistern.pgmoon"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local recorded = require "spec.record.kit"
local tables = require "cistern.base.tables"

local database = postgres.shared()
database:sql "create table items as select 1 as n"

local STYLES = { "/*%s*/ @", "@ /*%s*/", "-- %s\n@", "@\n-- %s\n", "@/* /* nested */ %s */" }
local SHOWN = "select query from pg_stat_activity where pid = pg_backend_pid()"

local calls = 0

-- Each call has another comment, in the next style.
local function commented(sql)
  calls = calls + 1
  local comment = kit.traceparent()
  local before, after = STYLES[calls % #STYLES + 1]:format(comment):match "^(.*)@(.*)$"
  return before .. sql .. after, comment
end

local function prepared(pool)
  return assert(pool:script "select statement from pg_prepared_statements where statement !~ 'pg_catalog'")
end

describe("a traceparent comment", function()
  local open = pools.opener(database)

  it("is taken out of a statement's text, and nothing else is", function()
    for given, wanted in pairs {
      ["select 1 /*traceparent='a'*/;"] = "select 1;",
      ["select 1; -- traceparent"] = "select 1;",
      ["select/*traceparent*/1"] = "select 1",
      ["/*traceparent*/ /*traceparent*/\nselect /* a */ /*traceparent*/ 1"] = "select /* a */ 1",
      ["/*+ SeqScan(t) */ select 1 /*traceparent*/"] = "/*+ SeqScan(t) */ select 1",
      ["/*traceparent*/"] = "",
      ["select '/*traceparent*/', $$--traceparent$$, \"/*traceparent*/\" -- b"] = true,
      ["select traceparent /* unclosed traceparent"] = true,
      [""] = true,
    } do
      assert.equal(wanted == true and given or wanted, core.untraced(given))
    end
  end)

  it("is found in any text, which never grows", function()
    local pieces = { "/*", "*/", "--", "\n", " ", "'", "$$", ";", "a", "traceparent", "/*traceparent*/" }
    local changed = 0
    math.randomseed(1)
    for _ = 1, 20000 do
      local text = ""
      for _ = 1, math.random(10) do
        text = text .. pieces[math.random(#pieces)]
      end
      local untraced = core.untraced(text)
      assert(#untraced <= #text and core.untraced(untraced) == untraced, text)
      changed = changed + (untraced == text and 0 or 1)
    end
    assert.is_true(changed > 1000)
  end)

  it("leaves one statement and one kind, in the lists and in the recording", function()
    local folder = process.directory "record"
    local pool = open { max = 1, record = folder, slow_query = 1e-9 }
    local pg = pgmoon.new { pool = pool }
    assert(pg:connect())
    local function in_transaction(sql)
      assert(pool:transaction(function(tx)
        return tx:query(sql)
      end))
    end
    for _ = 1, 100 do
      assert(pool:query((commented "table items")))
      assert(pg:query((commented "select n from items")))
      assert(pool:query(commented "select $1::bytea", cistern.bytea "a"))
      assert(pool:atomic { { commented "update items set n = 1", expect = 1 }, { (commented "select 2") } })
      in_transaction((commented "select n + 1 from items"))
    end
    assert(pool:query "table items")
    pg:keepalive()
    local counts = {}
    for _, statement in ipairs(pool:statements()) do
      counts[statement.sql] = statement.calls
    end
    assert.same({
      ["table items"] = 101,
      ["select n from items"] = 100,
      ["select $1::bytea"] = 100,
      ["begin; update items set n = 1; select 2; commit"] = 100,
      ["select n + 1 from items"] = 100,
      commit = 100,
    }, counts)
    -- The sixth is the adapter's first connect.
    assert.equal(6, #pool:kinds())
    assert.not_matches("traceparent", assert(require("cistern.monitor").prometheus()))
    assert(pool:close())
    assert.equal(6, #tables.keys(recorded.read(folder).kinds))
    assert.not_matches("traceparent", recorded.text(folder))
  end)

  it("is left out of a statement that is too long to list whole", function()
    local pool, long = open { max = 1 }, "select " .. ("1 + "):rep(500) .. "1"
    assert(
      pool:query(
        "/*traceparent*/" .. (" "):rep(2000) .. "select /*traceparent*/ 0, " .. long:sub(8) .. "--traceparent"
      )
    )
    assert.matches("^select 0, 1 %+ 1 [1+ ]+$", pool:statements()[1].sql)
  end)

  it("takes no place in the cache, even when it comes again or is prepared", function()
    local pool = open { max = 1, statement_cache = 1 }
    for _ = 1, 3 do
      assert(pool:query "select 1")
    end
    for _ = 1, 10 do
      local sql = commented "select 1"
      assert(pool:query(sql) and pool:query(sql) and pool:prepare(sql)())
      assert(pool:atomic { { sql } })
    end
    assert.same({ { statement = "select 1" } }, prepared(pool))
    pools.reach(pool, { cache_evictions = 0, cache_hits = 1 })
  end)

  it("lets a read be found plain, so that the adapter keeps no connection for it", function()
    local pool = open { max = 1 }
    local pg = pgmoon.new { pool = pool }
    assert(pg:connect())
    for _ = 1, 10 do
      assert(pg:query((commented "select n from items")))
      assert.equal(0, pool:stats().busy)
    end
    pg:keepalive()
  end)

  it("does not have a statement's parameters checked again", function()
    local pool = open { max = 1 }
    for _ = 1, 50 do
      assert(pool:query(commented "select array[1] || $1", cistern.array { 2 }))
    end
    -- A check counts as a call, and its finding lasts a second.
    assert.is_true(pool:statements()[1].calls < 75)
    assert.equal(1, #pool:statements())
  end)

  for _, way in ipairs { "directly", "behind PgBouncer" } do
    it("reaches the server with its own call, as a hint does, " .. way, function()
      local bouncer = way ~= "directly" and pgbouncer.start(database, { pool_mode = "transaction" })
      local pool = open { max = 1, url = bouncer and bouncer.url or nil }
      local pg = pgmoon.new { pool = pool }
      assert(pg:connect())
      local hinted = "/*+ SeqScan(items) */ " .. SHOWN
      for _ = 1, #STYLES + 1 do
        assert.equal(hinted, pools.value(pool, hinted))
        assert.equal(hinted, assert(pool:script(hinted .. "; select 1")).results[1][1].query)
        for _, run in ipairs {
          function(sql)
            return pool:query(sql)
          end,
          function(sql)
            return pg:query(sql)
          end,
          function(sql)
            return pg:query("select 1; " .. sql)[2]
          end,
          function(sql)
            return pool:atomic({ { sql, expect = 1 } })[1]
          end,
          function(sql)
            return { pool:stream(sql):next() }
          end,
          function(sql)
            return pool:query(sql)
          end,
        } do
          local sql, comment = commented(hinted)
          local shown = assert(run(sql))[1].query
          assert.truthy(shown:find(comment, 1, true) and shown:find("/*+ SeqScan(items) */", 1, true), shown)
          assert(pg:keepalive() and pg:connect())
        end
      end
      if not bouncer then
        local sql = commented(SHOWN .. "; " .. SHOWN)
        assert.same({ { { query = sql } }, { { query = sql } } }, (pg:query(sql)))
      end
      pg:keepalive()
      assert(pool:close())
      return bouncer and bouncer:stop()
    end)
  end
end)
