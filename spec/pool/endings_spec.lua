-- Success needs the server's word, and a failure's `outcome` claims no more than is known.
local cistern = require "cistern"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"
local proxy = require "spec.support.proxy"

local database = postgres.shared()
local fails, value = pools.fails, pools.value
local ROWS = 3000000
local EXPORT = ("select generate_series(1, %d) as exported"):format(ROWS)

database:sql "create table notes (n int); create type mood as enum ('calm', 'busy')"

local function notes()
  return database:number "select count(*) from notes"
end

describe("work that is cut short", function()
  local open = pools.opener(database)
  local link
  setup(function()
    link = proxy.start(database)
  end)
  teardown(function()
    link:stop()
  end)
  before_each(function()
    database:sql "truncate notes"
  end)

  local CUTS = {
    ["a kill"] = {
      code = "cancelled",
      cut = function(pool)
        assert.equal(1, pool:kill { client = "export" })
      end,
    },
    ["a close"] = {
      code = "closed",
      cut = function(pool)
        pool.stopped_by_test = true
        pool:close { timeout = 0 }
      end,
    },
    ["max_hold"] = {
      code = "cancelled",
      max_hold = 0.5,
      cut = function(pool)
        pools.reach(pool, { leaks = 1 })
      end,
    },
    ["a reset of the network"] = {
      code = "connection_lost",
      cut = function()
        link:cut()
      end,
    },
    ["a terminated backend"] = {
      code = "connection_lost",
      cut = function()
        database:sql [[select pg_terminate_backend(pid) from pg_stat_activity
          where datname = current_database() and pid <> pg_backend_pid() and state = 'active']]
      end,
    },
  }

  for name, way in pairs(CUTS) do
    local function start()
      local pool = open { url = link.url, min = 1, max = 1, max_hold = way.max_hold }
      return pool, assert(pool:with { client = "export" })
    end

    it("by " .. name .. " fails a copy_out", function()
      local pool, export = start()
      local pieces = 0
      fails(
        way.code,
        ".",
        export:copy_out("copy (" .. EXPORT .. ") to stdout", function()
          pieces = pieces + 1
          if pieces == 1 then
            way.cut(pool)
          end
        end)
      )
    end)

    it("by " .. name .. " fails a stream, however often it is asked", function()
      local pool, export = start()
      local stream, count = assert(export:stream(EXPORT)), 0
      way.cut(pool)
      while stream:next() do
        count = count + 1
      end
      assert.is_true(count < ROWS)
      fails(way.code, ".", stream:next())
      assert.error_matches(function()
        stream()
      end, "the stream failed")
    end)

    it("by " .. name .. " fails a copy_in and a batch, and keeps nothing", function()
      for method, sql in pairs { copy_in = "copy notes from stdin", batch = "insert into notes values ($1)" } do
        local pool, export = start()
        local count = 0
        local result, _, _, details = export[method](export, sql, function()
          count = count + 1
          if count == 3000 and name == "a terminated backend" then
            database:sql [[select pg_terminate_backend(pid, 20000) from pg_stat_activity
              where datname = current_database() and pid <> pg_backend_pid()]]
          elseif count == 3000 then
            way.cut(pool)
          end
          return count <= 100000 and (method == "batch" and { count } or count .. "\n") or nil
        end)
        assert.is_nil(result)
        assert.equal("rolled_back", details.outcome)
        assert.equal(0, notes())
      end
    end)
  end

  it("by its deadline fails a stream and a copy_out", function()
    local hurried = open({ min = 1, max = 2 }):with { deadline = 1 }
    local stream = assert(hurried:stream(EXPORT))
    fails(
      "query_timeout",
      "deadline",
      hurried:copy_out("copy (" .. EXPORT .. ") to stdout", function()
        cistern.sleep(1)
      end)
    )
    repeat
    until not stream:next()
    fails("query_timeout", "deadline", stream:next())
  end)

  it("by a release raises in a copy_out", function()
    local conn = assert(open():acquire())
    assert.error_matches(function()
      conn:copy_out("copy (" .. EXPORT .. ") to stdout", function()
        conn:release()
      end)
    end, "released connection")
  end)

  it("by the end of its transaction fails a stream that was not read", function()
    local stream = assert(open():transaction(function(conn)
      return conn:stream "select generate_series(1, 100000)"
    end))
    fails("cancelled", "its transaction ended", stream:next())
  end)

  it("by another coroutine's close fails a stream", function()
    local stream = assert(open():stream(EXPORT))
    assert(stream:next())
    coroutine.wrap(stream.close)(stream)
    fails("cancelled", "another coroutine closed it", stream:next())
  end)

  it("by a hole in its list fails a copy_in and a batch", function()
    local pool, pieces, rows = open(), { "1\n" }, { { 1 } }
    pieces[1000], rows[1000] = "2\n", { 2 }
    fails("cancelled", "no piece 2", pool:copy_in("copy notes from stdin", pieces))
    fails("invalid", "row 2", pool:batch("insert into notes values ($1)", rows))
    assert.equal(0, notes())
  end)

  it("after the server's last word is whole all the same", function()
    local pool, text = open { min = 1, max = 1 }, ""
    local result = assert(pool:copy_out("copy (select $q$it's$q$) to stdout", function(data)
      text = text .. data
    end))
    assert.same({ "it's\n", 1 }, { text, result.affected })
    local stream = assert(pool:stream "select 1 as n")
    assert.same({ n = 1 }, stream:next())
    assert.same({}, { select(2, stream:next()) })
  end)
end)

describe("a failure's outcome", function()
  local open = pools.opener(database)
  before_each(function()
    database:sql "truncate notes; insert into notes values (1), (1)"
  end)

  it("is unknown for a command that uses several transactions", function()
    local pool = open()
    local details = fails("23505", "unique", pool:query "create unique index concurrently once on notes (n)")
    assert.equal("unknown", details.outcome)
    assert.equal("f", database:value "select indisvalid from pg_index where indexrelid = 'once'::regclass")
    assert.equal("unknown", fails("23505", "unique", pool:script "reindex index concurrently once").outcome)
    assert.equal("rolled_back", fails("42601", "syntax", pool:query "create index concurrently on").outcome)
    assert.equal(
      "rolled_back",
      fails("23505", "unique", pool:query "create unique index on notes (n)").outcome
    )
  end)

  it("is unknown for a script that committed before it left a transaction open", function()
    local pool = open()
    local details =
      fails("invalid", "left a transaction open", pool:script "begin; delete from notes; commit; begin")
    assert.same({ "unknown", 0 }, { details.outcome, notes() })
    details = fails("invalid", "left a transaction open", pool:script "begin; insert into notes values (2)")
    assert.same({ "rolled_back", 0 }, { details.outcome, notes() })
  end)

  it("is unknown for a transaction whose function committed, which is then not run again", function()
    local runs = 0
    local details = fails(
      "40001",
      "conflict",
      open():transaction({ retry = true }, function(conn)
        runs = runs + 1
        assert(conn:script "delete from notes; commit and chain")
        return conn:query "do $$ begin raise exception 'a conflict' using errcode = '40001'; end $$"
      end)
    )
    assert.same({ "unknown", 0, 1 }, { details.outcome, notes(), runs })
  end)

  it("is no success for a transaction whose function rolled back and began again", function()
    fails(
      "invalid",
      "ended the transaction itself",
      open():transaction(function(conn)
        return conn:script "delete from notes; rollback; begin"
      end)
    )
  end)

  it("stays another connection's own when a transaction's function returns it", function()
    local pool = open()
    local details = fails(
      "22012",
      "zero",
      pool:transaction(function()
        return pool:query "do $$ begin delete from notes; commit; perform 1 / 0; end $$"
      end)
    )
    assert.same({ "unknown", 0 }, { details.outcome, notes() })
  end)

  it("is unknown where the server says that it lost another", function()
    database:sql [[create function lose() returns void language plpgsql as
      $$ begin raise exception 'no word from the foreign server' using errcode = '08007'; end $$]]
    assert.equal("unknown", fails("08007", "foreign", open():query "select lose()").outcome)
  end)
end)

describe("a graceful close", function()
  local open = pools.opener(database)

  for _, column in ipairs { "array['busy']::mood[]", "array['busy']::xml[]" } do
    it("lets an insert finish whose result is the first " .. column:match "::(.*)", function()
      database:sql "truncate notes"
      local pool, gate = open { min = 1, max = 1 }, database:connect()
      gate:sql "begin; lock table notes"
      local rows, closed
      pools.together(function()
        rows = assert(pool:query("insert into notes values (1) returning " .. column .. " as found"))
      end, function()
        pools.reach(pool, { busy = 1 })
        closed = pool:close { timeout = 60 }
      end, function()
        pools.reach(pool, { is_closed = true })
        gate:close()
      end)
      assert.same({ { "busy" }, true, 1 }, { rows[1].found, closed, notes() })
      pools.reach(pool, { total = 0 })
    end)
  end
end)

describe("on a standby, a transaction with retry", function()
  local primary, standby
  setup(function()
    primary = postgres.start { settings = { max_standby_streaming_delay = 0 } }
    primary:sql "create table stock as select 1 as n"
    standby = primary:start_standby()
  end)
  teardown(function()
    standby:stop "immediate"
    primary:stop "immediate"
  end)
  local open = pools.opener(database)

  for name, last in pairs { ["a statement"] = "select n from stock", ["its commit"] = false } do
    it("runs again when recovery ends its session before " .. name, function()
      local pool, runs = open { url = standby.url, min = 1, max = 1 }, 0
      local function conflict(conn)
        runs = runs + 1
        local pid = value(conn, "select pg_backend_pid() from stock")
        if runs == 1 then
          primary:sql "begin; lock table stock; update stock set n = n; commit"
          while standby:sessions("pid = " .. pid) > 0 do
            cistern.sleep(0.01)
          end
        end
        return not last or conn:query(last)
      end
      assert(pool:transaction({ retry = true }, conflict))
      assert.equal(2, runs)
      runs = 0
      assert.equal("40001", fails("connection_lost", "recovery", pool:transaction(conflict)).sqlstate)
    end)
  end
end)
