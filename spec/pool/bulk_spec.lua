local cistern = require "cistern"
local eventually = require "spec.support.eventually"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"

local database = postgres.shared()
local fails, value = pools.fails, pools.value
local ENDLESS = "select generate_series(1, 2000000000) n"

local function counter(last, make)
  local n = 0
  return function()
    n = n + 1
    return n <= last and make(n) or nil
  end
end

describe("bulk work:", function()
  local pool
  after_each(function()
    assert.equal(1, value(pool, "select 1"))
  end)
  local open = pools.opener(database)
  before_each(function()
    database:sql "drop table if exists items; create table items (n int primary key, data bytea)"
    pool = open { min = 1, max = 1, acquire_timeout = 20 }
  end)

  local function count()
    return database:number "select count(*) from items"
  end

  describe("a batch", function()
    local INSERT = "insert into items values ($1, $2)"

    it("takes a list or an iterator, with the cache on or off", function()
      local result =
        assert(pool:batch(INSERT, { { 1, cistern.null }, { 2, cistern.bytea "\0" }, { 3, n = 2 } }))
      assert.same({ 3, 3 }, { result.affected, result.count })
      assert(pool:configure { statement_cache = 0 })
      local reused = { 0, "x" }
      result = assert(pool:batch(
        INSERT,
        counter(10000, function(n)
          reused[1] = n + 3
          return reused
        end)
      ))
      assert.same({ 10000, 10003 }, { result.affected, count() })
      assert.equal("\0", value(pool, "select data from items where n = 2"))
      assert.equal(0, assert(pool:batch(INSERT, {})).affected)
    end)

    it("names the row that failed, and keeps nothing", function()
      for code, bad in pairs { ["23505"] = { 1, "x" }, ["22P02"] = { "one", "x" } } do
        local details = fails(
          code,
          "^row 5000 of the batch",
          pool:batch(
            INSERT,
            counter(6000, function(n)
              return n == 5000 and bad or { n, "x" }
            end)
          )
        )
        assert.same({ 5000, "rolled_back" }, { details.row, details.outcome })
      end
      for _, bad in ipairs { { 2 }, { 2, "x", "y" }, { 2, "\0" }, { 2, {} }, "no row" } do
        assert.equal(2, fails("invalid", "^row 2", pool:batch(INSERT, { { 1, "x" }, bad, { 3, "x" } })).row)
      end
      assert.error_matches(function()
        pool:batch(
          INSERT,
          counter(5000, function(n)
            return { assert(n < 4000 and n, "the source broke"), "x" }
          end)
        )
      end, "the source broke")
      assert.equal(0, count())
    end)

    it("takes a stream for its rows, and refuses a table that is not a list", function()
      local source = open():with { rows = "array" }
      assert(pool:batch(INSERT, (assert(source:stream "select generate_series(1, 3), null"))))
      assert.equal(3, count())
      assert.error_matches(function()
        pool:batch(INSERT, { first = { 4, n = 2 } })
      end, "must be a list")
      assert.error_matches(function()
        pool:copy_in("copy items (n) from stdin", { first = "4\n" })
      end, "must be a list")
    end)

    it("takes each row as it was when the iterator gave it", function()
      local reused = {}
      assert(
        pool:batch(
          "insert into items values (($1::int[])[1] * 10 + ($2::json ->> 0)::int)",
          counter(3, function(n)
            reused[1] = n
            return { cistern.array(reused), cistern.json(reused) }
          end)
        )
      )
      assert.same({ 11, 22, 33 }, value(pool, "select array_agg(n order by n) from items"))
      local ragged = { { 4, cistern.null }, { 5, cistern.array { {}, 1 } } }
      assert.equal(2, fails("invalid", "parameter 2 is a ragged", pool:batch(INSERT, ragged)).row)
    end)

    it("refuses a row whose n is not a count", function()
      for _, n in ipairs { -1, 1.5, "two" } do
        assert.equal(1, fails("invalid", "its n", pool:batch(INSERT, { { 1, n = n } })).row)
      end
    end)

    it("fails alone inside a transaction", function()
      assert(pool:transaction(function(conn)
        assert(conn:batch(INSERT, { { 1, "x" } }))
        fails("23505", "row 2", conn:batch(INSERT, { { 2, "x" }, { 1, "x" } }))
      end))
      assert.equal(1, count())
    end)
  end)

  describe("a stream", function()
    it("gives every row, in more bytes than a result may have", function()
      assert(pool:configure { max_result_size = 1000000 })
      database:sql "drop type if exists size; create type size as enum ('big')"
      local total, sql = 0, "select n, repeat('x', 100), '{big}'::size[] from generate_series(1, $1::int) n"
      for row in assert(pool:stream(sql, 50000)) do
        total = total + row.n + #row.size
      end
      assert.equal(50000 * 50001 / 2 + 50000, total)
      assert.is_nil(assert(pool:stream(sql, 0)):next())
    end)

    it("counts as one statement", function()
      local before, sql, calls = pool:stats().queries, "select 'counted once'", nil
      for row in assert(pool:stream(sql)) do
        assert.is_table(row)
      end
      for _, statement in ipairs(pool:statements()) do
        calls = statement.sql == sql and statement.calls or calls
      end
      assert.same({ 1, 1 }, { calls, pool:stats().queries - before })
    end)

    it("gives the rows before an error, and then never a silent end", function()
      local sql = "select 1 / (3 - n) from generate_series(1, 5) n"
      local stream = assert(pool:stream(sql))
      assert(stream:next() and stream:next())
      fails("22012", "division", stream:next())
      assert.error_matches(function()
        for row in assert(pool:stream(sql)) do
          assert(row)
        end
      end, "division by zero")
      fails("42601", "syntax", pool:stream "selec")
    end)

    it("fails like a query if it cannot start, and on Lua 5.4 tells a bare for loop why", function()
      assert.equal("42P01", fails("42P01", "absent", pool:stream "table absent").sqlstate)
      assert.error_matches(function()
        for _ in pool:stream "table absent" do
          error "a row"
        end
      end, jit and "nil value" or 'the stream failed: relation "absent" does not exist')
    end)

    it("is cancelled when it is left early", function()
      local stream = assert(pool:stream(ENDLESS))
      assert.equal(1, stream:next().n)
      stream:close()
      local function leave()
        for row in assert(pool:stream(ENDLESS)) do
          if row.n == 1000 then
            return
          end
        end
      end
      leave()
      if _VERSION == "Lua 5.1" then
        collectgarbage()
      end
      eventually(function()
        return database:sessions "state = 'active'" == 0
      end)
    end)

    it("leaves a kept connection usable when a row cannot be decoded", function()
      local conn = assert(pool:with({ types = { int4 = error } }):acquire())
      fails("invalid", "cannot be decoded", conn:stream "select generate_series(1, 5000)")
      assert.equal("next", value(conn, "select 'next'"))
      conn:release()
    end)

    local function read_to_failure(stream)
      local row, message, code, details
      repeat
        row, message, code, details = stream:next()
      until not row
      return row, message, code, details
    end

    it("leaves a kept connection usable when its deadline passes between rows", function()
      assert(pool:wait_ready(20))
      local conn = assert(pool:with({ deadline = 1 }):acquire())
      local stream = assert(conn:stream(ENDLESS))
      cistern.sleep(1)
      assert.equal("unknown", fails("query_timeout", "deadline", read_to_failure(stream)).outcome)
      eventually(function()
        return conn:state() == "idle"
      end)
      assert.equal(1, value(conn, "select 1"))
      conn:release()
    end)

    it("does not say that it was never sent when its connection is taken away", function()
      local stream = assert(pool:stream(ENDLESS))
      assert.equal(1, pool:kill { id = pool:connections()[1].id })
      assert.equal("unknown", fails("cancelled", "killed", read_to_failure(stream)).outcome)
    end)

    it("leaves its transaction whole when it is left early", function()
      assert(pool:transaction(function(conn)
        assert(conn:query "insert into items values (1)")
        assert(assert(conn:stream "select generate_series(1, 100000)"):next())
      end))
      assert.equal(1, count())
      local conn = assert(pool:acquire())
      assert(conn:stream(ENDLESS))
      fails("invalid", "middle of a stream", conn:query "select 1")
      conn:release()
    end)
  end)

  describe("COPY", function()
    local IN, OUT = "copy items (n) from stdin", "copy (select n from items order by n) to stdout"

    local function lines(last)
      return counter(last, function(n)
        return n .. "\n"
      end)
    end

    it("goes in and out", function()
      assert.equal(100000, assert(pool:copy_in(IN, lines(100000))).affected)
      assert.equal(2, assert(pool:copy_in(IN, "100001\n100002\n")).affected)
      local pieces, expected = {}, {}
      local result = assert(pool:copy_out(OUT, function(data)
        pieces[#pieces + 1] = data
      end))
      for line in lines(100002) do
        expected[#expected + 1] = line
      end
      assert.equal(100002, result.affected)
      assert.is_true(#pieces > 1 and table.concat(pieces) == table.concat(expected))
    end)

    it("keeps nothing when its data is bad or its source fails", function()
      assert.matches("line 2", fails("22P02", "two", pool:copy_in(IN, { "1\n", "two\n" })).context)
      assert.error_matches(function()
        pool:copy_in(
          IN,
          counter(100000, function(n)
            return assert(n < 90000 and n, "the source broke") .. "\n"
          end)
        )
      end, "the source broke")
      fails(
        "cancelled",
        "disk",
        pool:copy_in(IN, function()
          return nil, "disk error"
        end)
      )
      fails("invalid", "FROM STDIN", pool:copy_in("delete from items", ""))
      fails("42P01", "nowhere", pool:copy_in("copy nowhere from stdin", ""))
      assert.same({ 0, 1 }, { count(), pool:stats().opened })
    end)

    it("takes its direction from the statement, not from a string in it", function()
      for _, text in ipairs { "'from stdin'", "'--'", [[e'\' from stdin']], [[1 as "from stdin"]] } do
        assert.equal(1, assert(pool:copy_out("copy (select " .. text .. ") to stdout", type)).affected)
      end
    end)

    it("fails when its receiver does, as a write to a full disk would", function()
      local function write()
        return nil, "No space left on device"
      end
      fails("cancelled", "No space left", pool:copy_out("copy (select 1) to stdout", write))
    end)

    it("leaves a kept connection usable when its deadline passes between pieces", function()
      assert(pool:wait_ready(20))
      local conn = assert(pool:with({ deadline = 1 }):acquire())
      local slowly = counter(1, function()
        cistern.sleep(1)
        return "1\n"
      end)
      fails("query_timeout", "deadline", conn:copy_in("copy items (n) from stdin", slowly))
      eventually(function()
        return conn:state() == "idle"
      end)
      assert.equal(0, value(conn, "select count(*) from items"))
      conn:release()
    end)

    it("leaves a clean connection when it is abandoned half done", function()
      fails(
        "cancelled",
        "receiver",
        pool:copy_out("copy (" .. ENDLESS .. ") to stdout", function()
          return false
        end)
      )
      local conn, source = assert(pool:acquire()), lines(100000)
      coroutine.wrap(function()
        conn:copy_in(IN, function()
          return source() or coroutine.yield()
        end)
      end)()
      conn:release()
      assert.equal(0, value(pool, "select count(*) from items"))
    end)
  end)
end)
