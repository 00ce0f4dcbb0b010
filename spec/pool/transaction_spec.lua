local cistern = require "cistern"
local eventually = require "spec.support.eventually"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"

local database = postgres.shared()
local fails, value = pools.fails, pools.value

describe("a transaction", function()
  local open = pools.opener(database)
  local pool
  before_each(function()
    database:sql "drop table if exists marks; create table marks (n int unique deferrable initially deferred)"
    pool = open()
  end)

  local function mark(conn, n)
    return conn:query("insert into marks values ($1)", n)
  end

  local function marks()
    return database:value "select coalesce(string_agg(n::text, ' ' order by n), '') from marks"
  end

  it("commits, and gives its function's results", function()
    assert.same({ true }, { pool:transaction(function(conn)
      mark(conn, 1)
    end) })
    assert.same(
      { "a", nil, "c" },
      { pool:transaction(function(conn)
        mark(conn, 2)
        return "a", nil, "c"
      end) }
    )
    assert.equal("1 2", marks())
  end)

  it("rolls back on false, on an error returned and on one raised", function()
    assert.is_false(pool:transaction(function(conn)
      mark(conn, 1)
      return false
    end))
    assert.same(
      { nil, "no" },
      { pool:transaction(function(conn)
        mark(conn, 2)
        return nil, "no"
      end) }
    )
    local problem = {}
    assert.equal(
      problem,
      select(
        2,
        pcall(pool.transaction, pool, function(conn)
          mark(conn, 3)
          error(problem)
        end)
      )
    )
    assert.equal("", marks())
    assert.equal(0, pool:stats().busy)
  end)

  it("does not report success after an ignored failure of any kind", function()
    for _, failing in ipairs { { "select 1 / 0" }, { "select $1", "\0" }, { "select pg_sleep(600)" } } do
      fails(
        "rolled_back",
        "had failed",
        pool:with({ query_timeout = 0.5 }):transaction(function(conn)
          mark(conn, 1)
          conn:query(failing[1], select(2, (table.unpack or unpack)(failing)))
        end)
      )
    end
    assert.equal("", marks())
  end)

  it("reports a commit that fails, and a raw one that rolled back", function()
    fails(
      "23505",
      "duplicate",
      pool:transaction(function(conn)
        return mark(conn, 1) and mark(conn, 1)
      end)
    )
    local conn = assert(pool:acquire())
    conn:script "begin; select 1 / 0"
    fails("rolled_back", "rolled back", conn:query "commit")
    conn:release()
  end)

  it("does not report success for any commit that the server turned into a rollback", function()
    local conn = assert(open():acquire())
    local function after_failure(method, sql)
      assert(conn:query "begin")
      conn:query "select 1 / 0"
      return conn[method](conn, sql)
    end
    for _, sql in ipairs { "commit", "/* done */ END;", "prepare transaction 'later'" } do
      for _, method in ipairs { "script", "query" } do
        assert.equal("rolled_back", fails("rolled_back", "had failed", after_failure(method, sql)).outcome)
      end
    end
    local details = fails("rolled_back", "had failed", after_failure("script", "commit; select 1"))
    assert.equal("unknown", details.outcome)
    assert(conn:script "commit; begin; rollback")
    conn:release()
  end)

  it("knows that a connection lost before the commit kept nothing", function()
    local details = fails(
      "connection_lost",
      "terminating",
      pool:transaction(function(conn)
        mark(conn, 1)
        return conn:query "select pg_terminate_backend(pg_backend_pid()), pg_sleep(60)"
      end)
    )
    assert.equal("rolled_back", details.outcome)
  end)

  it("has one deadline for all its statements", function()
    local count = 0
    fails(
      "query_timeout",
      "deadline",
      pool:with({ deadline = 1 }):transaction(function(conn)
        mark(conn, 1)
        while true do
          count = count + 1
          local rows, message, code, details = conn:query "select pg_sleep(0.1)"
          if not rows or count > 20 then
            return rows, message, code, details
          end
        end
      end)
    )
    assert.equal("", marks())
  end)

  it("leaves a kept connection clean when its deadline passes", function()
    local conn = assert(pool:wait_ready(20) and pool:with({ deadline = 0.5 }):acquire())
    fails(
      "query_timeout",
      "deadline",
      conn:transaction(function()
        mark(conn, 1)
        return conn:query "select pg_sleep(600)"
      end)
    )
    assert.equal("idle", conn:state())
    conn:release()
  end)

  it("takes an isolation level and read-only, before or after its function", function()
    local function modes(conn)
      return value(conn, "show transaction_isolation"), value(conn, "show transaction_read_only")
    end
    assert.same(
      { "serializable", "on" },
      { pool:transaction({ isolation = "serializable", read_only = true }, modes) }
    )
    assert.same({ "repeatable read", "off" }, { pool:transaction(modes, { isolation = "REPEATABLE_READ" }) })
    fails("invalid", "did you mean 'serializable'", pool:transaction(modes, { isolation = "serial; drop" }))
    fails("invalid", "did you mean 'retry'", pool:transaction(modes, { retries = 1 }))
  end)

  it("nests through savepoints", function()
    assert(pool:transaction(function(conn)
      mark(conn, 1)
      fails(
        "22012",
        "division",
        conn:transaction(function()
          mark(conn, 2)
          assert(conn:transaction(function()
            return mark(conn, 3)
          end))
          return conn:query "select 1 / 0"
        end)
      )
      assert.is_false(pcall(conn.transaction, conn, error))
      fails("invalid", "savepoint", conn:transaction(print, { read_only = true }))
      return conn:transaction(function()
        return mark(conn, 4)
      end)
    end))
    assert.equal("1 4", marks())
  end)

  it("retries a serialization failure only when asked", function()
    database:sql "insert into marks values (0)"
    local tries = 0
    local function add_one(conn)
      tries = tries + 1
      local n = value(conn, "select n from marks")
      if tries % 3 ~= 0 then
        database:sql "update marks set n = n + 10"
      end
      return assert(conn:query("update marks set n = $1", n + 1))
    end
    assert(pool:transaction(add_one, { isolation = "repeatable read", retry = true }))
    assert.same({ 3, "21" }, { tries, marks() })
    assert.error_matches(function()
      pool:transaction(add_one, { isolation = "repeatable read" })
    end, "could not serialize")
    assert.equal(4, tries)
  end)

  it("is never retried after a commit that may have gone through", function()
    database:sql [[create table lingering (n int);
      create function linger() returns trigger language plpgsql as $$
        begin perform pg_sleep(60); return null; exception when query_canceled then return null; end $$;
      create constraint trigger linger after insert on lingering initially deferred
        for each row execute function linger()]]
    local conn, runs = assert(pool:with({ query_timeout = 1 }):acquire()), 0
    local details = fails(
      "query_timeout",
      "timed out",
      conn:transaction({ retry = 1 }, function()
        runs = runs + 1
        conn:transaction(function()
          return conn:query "do $$ begin raise deadlock_detected; end $$"
        end)
        return conn:query "insert into lingering values (1)"
      end)
    )
    conn:release()
    assert.same({ "unknown", 1 }, { details.outcome, runs })
  end)

  if _VERSION ~= "Lua 5.1" then
    it("is rolled back at once when its coroutine is closed", function()
      local paused = coroutine.create(function()
        pool:transaction(function(conn)
          assert(mark(conn, 1))
          coroutine.yield(conn)
        end)
      end)
      local _, conn = assert(coroutine.resume(paused))
      assert(rawget(coroutine, "close")(paused))
      assert.equal("released", conn:state())
      assert.equal("", marks())
    end)
  end

  it("retries a deadlock", function()
    database:sql "insert into marks values (1), (2)"
    local locked, tries = 0, 0
    pool = open { init_sql = "set deadlock_timeout = '20ms'" }
    pools.many(2, function(i)
      assert(pool:transaction({ retry = 5 }, function(conn)
        tries = tries + 1
        assert(conn:query("select from marks where n = $1 for update", i))
        locked = locked + 1
        while locked < 2 do
          cistern.sleep(0.005)
        end
        return conn:query("select from marks where n = $1 for update", 3 - i)
      end))
    end)
    assert.is_true(tries >= 3)
    eventually(function()
      return database:sessions "state <> 'idle'" == 0
    end)
  end)
end)
