local cistern = require "cistern"
local eventually = require "spec.support.eventually"
local pgbouncer = require "spec.support.pgbouncer"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"
local proxy = require "spec.support.proxy"

local database = postgres.shared()
local fails, value = pools.fails, pools.value

database:sql [[
  create table stock (id int primary key, n int);
  create table orders (id serial, item int, note text, data bytea);
  create table once (n int unique deferrable initially deferred);
  create sequence tries;
  create function hidden(sql text) returns void language plpgsql as $$ begin execute sql; end $$;
  create procedure commits() language plpgsql as $$ begin commit; end $$;
  create function conflict(times int, code text) returns int language plpgsql as $$
    begin if nextval('tries') <= times then raise using errcode = code; end if; return currval('tries'); end $$;
  create table late (code text);
  create function fail_late() returns trigger language plpgsql as $$
    begin perform conflict(1, new.code); return null; end $$;
  create constraint trigger fail_late after insert on late initially deferred for each row execute function fail_late()]]

local TAKE = "update stock set n = n - $2 where id = $1 and n >= $2"
local ORDER = { "insert into orders (item) values ($1) returning item", 1 }
local LEAVE =
  { "select hidden('set app.tenant = a; create temp table scratch (); select pg_advisory_lock(1)')" }
local STATE = [[select concat(current_setting('app.tenant', true), to_regclass('pg_temp.scratch'),
  (select string_agg(mode, '') from pg_locks where locktype = 'advisory' and pid = pg_backend_pid()))]]

local function sale(count)
  return { { TAKE, 1, count or 1, expect = 1 }, ORDER }
end

local function books()
  return database:value "select (select n from stock) || ' left, ' || (select count(*) from orders) || ' sold'"
end

local function restock()
  database:sql "delete from stock; delete from orders; delete from once; insert into stock values (1, 10)"
  database:sql "alter sequence tries restart"
end

local function await_lock_wait()
  while database:sessions "wait_event_type = 'Lock'" == 0 do
    cistern.sleep(0.005)
  end
end

for _, behind in ipairs { false, true } do
  describe(behind and "an atomic behind PgBouncer" or "an atomic", function()
    local server
    setup(function()
      server = behind and pgbouncer.start(database, { default_pool_size = 3 }) or database
    end)
    teardown(function()
      return behind and server:stop()
    end)
    before_each(restock)
    local open_any = pools.opener(database)
    local function open(options)
      options = options or {}
      options.url, options.max = options.url or server.url, options.max or 1
      return open_any(options)
    end

    it("commits its steps, and gives a result for each in the view's form", function()
      local pool = open()
      local results = assert(pool:atomic(sale(3)))
      assert.same({ {}, { { item = 1 } } }, results)
      assert.same({ 1, "UPDATE 1", {} }, { results[1].affected, results[1].tag, results[1].columns })
      assert.equal("7 left, 1 sold", books())
      local view = pool:with { rows = "array", types = { numeric = tonumber } }
      results =
        view:atomic { { "select 1.5, null" }, { "select array['a'::name], '1 day'::interval", expect = 1 } }
      assert.same({ { { 1.5, cistern.null } }, { { { "a" }, "1 day" } } }, results)
    end)

    it("keeps nothing if a step or the commit fails, and leaves its connection fit for use", function()
      local pool = open()
      for _, case in ipairs {
        { "unexpected_rows", 2, { TAKE, 1, 11, expect = 1 } },
        { "22012", 2, { "select 1 / 0" } },
        { "42601", 2, { "selec" } },
        { "2D000", 2, { "call commits()" } },
        { "2D000", 2, { "do $$ begin commit; end $$" } },
        { "23505", nil, { "insert into once values (1), (1)", expect = 2 } },
      } do
        local details = fails(case[1], ".", pool:atomic { ORDER, case[3], ORDER })
        assert.same({ case[2], "rolled_back" }, { details.step, details.outcome })
        assert.equal("10 left, 0 sold", books())
      end
      assert(pool:atomic(sale()))
      assert.equal(1, pool:stats().opened)
    end)

    it("commits, or lets go of its locks, with no word from the client after its first", function()
      local link = proxy.start(server)
      finally(function()
        link:stop()
      end)
      local pool = open { url = link.url }
      assert(pool:wait_ready())
      link:mute(true)
      pools.together(function()
        local steps = { ORDER, { TAKE, 1, 1, expect = 1 }, { "select 1", expect = 1 } }
        assert.equal("unknown", fails("connection_lost", ".", pool:atomic(steps)).outcome)
      end, function()
        while books() ~= "9 left, 1 sold" do
          cistern.sleep(0.005)
        end
        link:cut()
      end)
    end)

    it("takes the options of a transaction, before, after or among its steps", function()
      local pool = open():with { settings = { ["app.tenant"] = "mine" } }
      local show = {
        [[select concat_ws(' ', current_setting('transaction_isolation'), current_setting('transaction_read_only'),
          current_setting('transaction_deferrable'), current_setting('app.tenant')) as mode]],
        expect = 1,
      }
      local function mode(...)
        return assert(pool:atomic(...))[1][1].mode
      end
      assert.equal("read committed off off mine", mode { show })
      assert.equal("repeatable read off off mine", mode({ show }, { isolation = "repeatable read" }))
      assert.equal("read committed on off mine", mode({ read_only = true }, { show }))
      assert.equal(
        "serializable on on mine",
        mode { show, isolation = "serializable", read_only = true, deferrable = true }
      )
      fails("25006", "read%-only", pool:atomic(sale(), { read_only = true }))
      local unknown = pool:with { settings = { work_mem = "lots" } }
      assert.equal("not_sent", fails("22023", "work_mem", unknown:atomic(sale())).outcome)
      assert.equal("10 left, 0 sold", books())
    end)

    it("runs again after a conflict in a step or at the commit, as often as it may", function()
      local pool = open()
      local conn = assert(pool:acquire())
      assert.equal(
        3,
        assert(conn:atomic { ORDER, { "select conflict(2, '40P01')" }, retry = 2 })[2][1].conflict
      )
      conn:release()
      assert.equal("10 left, 1 sold", books())
      restock()
      assert(
        pool:atomic { ORDER, { "insert into late values ('40001')" }, retry = true, isolation = "serializable" }
      )
      assert.equal("10 left, 1 sold", books())
      for _, case in ipairs { { "40001", 2, 3 }, { "40001", false, 1 }, { "23505", true, 1 } } do
        restock()
        local steps = { ORDER, { "select conflict(99, $1)", case[1] }, retry = case[2] }
        assert.equal("rolled_back", fails(case[1], ".", pool:atomic(steps)).outcome)
        assert.equal(case[3], database:number "select last_value from tries")
        assert.equal("10 left, 0 sold", books())
      end
    end)

    it("leaves nothing in the session, whether it commits or fails", function()
      local pool = open()
      local tenant = pool:with { settings = { ["app.tenant"] = "mine" } }
      for _, source in ipairs { pool, tenant } do
        for _, last in ipairs { "select 1", "select 1 / 0", "insert into once values (1), (1)" } do
          source:atomic { LEAVE, { last } }
          assert.equal("", value(pool, STATE))
        end
      end
      assert.equal(1, pool:stats().opened)
    end)

    it("runs on an idle lease, and is refused inside a transaction, which then cannot commit", function()
      local pool = open()
      local conn = assert(pool:acquire())
      assert(conn:atomic(sale()))
      fails("unexpected_rows", "step 1 affected 0 rows, and expected 1", conn:atomic(sale(99)))
      assert.equal("idle", conn:state())
      fails(
        "rolled_back",
        "had failed",
        conn:transaction(function()
          assert(conn:query(TAKE, 1, 1))
          assert.equal("not_sent", fails("invalid", "inside a transaction", conn:atomic(sale())).outcome)
        end)
      )
      assert(conn:transaction(function()
        return conn:query(TAKE, 1, 1)
      end))
      conn:release()
      assert.equal("8 left, 1 sold", books())
    end)

    it("claims nothing when it times out behind a lock, and is cancelled", function()
      local pool, holder = open(), database:connect()
      holder:sql "begin; update stock set n = n"
      local hasty = pool:with { query_timeout = 0.05 }
      assert.equal("unknown", fails("query_timeout", "timed out", hasty:atomic(sale())).outcome)
      local conn = assert(hasty:acquire())
      assert.equal("unknown", fails("query_timeout", "timed out", conn:atomic(sale())).outcome)
      eventually(function()
        return conn:query "select 1" and conn:state() == "idle"
      end)
      conn:release()
      local bounded = pool:with { settings = { lock_timeout = 10 } }
      assert.same("rolled_back", fails("55P03", "lock timeout", bounded:atomic(sale())).outcome)
      holder:sql "commit"
      holder:close()
      assert.equal("10 left, 0 sold", books())
    end)

    it("knows that nothing was kept when the server stops one of its steps", function()
      local pool, holder = open(), database:connect()
      holder:sql "begin; update stock set n = n"
      for code, stop in pairs { ["57014"] = "pg_cancel_backend", connection_lost = "pg_terminate_backend" } do
        pools.together(function()
          local details = fails(code, ".", pool:atomic { ORDER, { TAKE, 1, 1, expect = 1 } })
          assert.same({ 2, "rolled_back" }, { details.step, details.outcome })
        end, function()
          await_lock_wait()
          database:sql(
            ("select %s(pid) from pg_stat_activity where %s"):format(
              stop,
              "wait_event_type = 'Lock' and datname = current_database()"
            )
          )
        end)
      end
      holder:close()
      assert.equal("10 left, 0 sold", books())
    end)

    it("never oversells to a crowd, with pipeline on", function()
      local pool, sold = open { max = 3, pipeline = 8 }, 0
      pools.many(40, function()
        assert.equal(1, value(pool, "select id from stock"))
        local results, message, code = pool:atomic(sale())
        assert(results or code == "unexpected_rows", message)
        sold = sold + (results and 1 or 0)
      end)
      assert.same({ 10, "0 left, 10 sold" }, { sold, books() })
    end)

    it("carries large parameters and results in both directions at once, and its most steps", function()
      local pool, big, steps = open(), ("x"):rep(1024 * 1024), {}
      for i = 1, 8 do
        steps[i] = { "select $1::text as big", big, expect = 1 }
      end
      assert.is_true(assert(pool:atomic(steps))[8][1].big == big)
      for i = 1, 1024 do
        steps[i] = { "select $1::int as i", i }
      end
      assert.equal(1024, assert(pool:atomic(steps))[1024][1].i)
    end)
  end)
end

describe("an atomic", function()
  local open = pools.opener(database)
  before_each(restock)

  it("is refused for bad input without asking for a connection", function()
    local pool = open()
    local function refused(pattern, step, ...)
      assert.same({ step = step, outcome = "not_sent" }, fails("invalid", pattern, pool:atomic(...)))
    end
    refused("at least one step", nil, {})
    refused("at least one step", nil, { retry = true })
    refused("^step 1: it must be a list", 1, { "select $1", 1 })
    refused("^step 2: it must be a list", 2, { ORDER, nil, ORDER })
    refused("must be a list", 1, { { sql = "select 1" } })
    for _, expect in ipairs { -1, 1.5, "1", true, false, math.huge, 0 / 0, {} } do
      refused("expect must be a count of rows", 1, { { "select 1", expect = expect } })
    end
    refused("unknown key 'expects': did you mean 'expect'", 1, { { "select 1", expects = 1 } })
    refused("unknown key '0'", 1, { { "select 1", [0] = 1 } })
    refused("unknown atomic option 'retries': did you mean 'retry'", nil, { ORDER, retries = 1 })
    refused("unknown atomic option 'expect'", nil, { ORDER, expect = 1 })
    refused("given twice", nil, { ORDER, retry = 1 }, { read_only = true })
    refused("did you mean 'serializable'", nil, { ORDER }, { isolation = "serialisable" })
    refused("at most 1024", nil, { ORDER, [1025] = ORDER })
    refused("at most 65535 parameters", nil, { { "select 1", [2 ^ 40] = 1 } })
    refused("step 2: parameter 1 is a function", 2, { ORDER, { "select $1", print } })
    refused("step 2: parameter 1 contains a zero byte", 2, { ORDER, { "select $1", "a\0" } })
    refused("step 1: the SQL contains a zero byte", 1, { { "select 1\0; commit" } })
    refused("it takes 1, and has 2", 1, { { "select $1", 1, 2 } })
    refused("ORDER BY", 1, { { "select * from stock order by $1", "n" } })
    for pattern, statements in pairs {
      ["no statement"] = { "", "; -- nothing" },
      ["several statements"] = { "select 1; select 2", "select 1; commit" },
      ["COPY"] = { "copy stock from stdin", "copy stock to stdout", "copy stock to '/dev/null'" },
      ["begin, end or split"] = {
        "begin",
        "start transaction",
        "/* */ COMMIT",
        "end",
        "commit and chain",
        "abort",
        "rollback",
        "savepoint a",
        "release a",
        "rollback to a",
        "prepare transaction 'a'",
      },
      ["cannot run inside a transaction"] = {
        "vacuum",
        "create index concurrently on stock (n)",
        "create unique index concurrently on stock (n)",
        "drop index concurrently a",
        "reindex (verbose) table concurrently stock",
        "reindex schema public",
        "cluster verbose;",
        "create database a",
        "drop tablespace a",
        "alter database a set tablespace b",
        "alter table a detach partition b concurrently",
        "alter system reset all",
        "discard all",
        "commit prepared 'a'",
      },
    } do
      for _, sql in ipairs(statements) do
        refused(pattern, 2, { ORDER, { sql } })
      end
    end
    assert.has_error(function()
      pool:atomic "select 1"
    end, "an atomic's steps must be a table, not a string")
    assert.equal(0, pool:stats().acquired)
  end)

  it("takes the statements that only look as if they could not run in a transaction", function()
    assert(open():atomic {
      { "lock stock" },
      { "set local lock_timeout = 100" },
      { "create table looks (system text, database text)" },
      { "create index looks_system on looks (system)" },
      { "analyze looks" },
      { "reindex table looks" },
      { "cluster looks using looks_system" },
      { "create function looks(int) returns int begin atomic select 1; select $1; end" },
      { "drop table looks" },
    })
  end)

  it("takes a hole for NULL, and a last nil only where the step's length is known", function()
    local pool, sql = open():with { rows = "array" }, "select $1::int, $2::int"
    local null = cistern.null
    assert.same(
      { { { null, 2 } }, { { 1, null } }, { { null, null } } },
      pool:atomic { { sql, nil, 2 }, { sql, 1, null }, { sql, n = 3 } }
    )
    fails("invalid", "it takes 2, and has 1 .*cistern%.null", pool:atomic { { sql, 1, nil } })
    fails("invalid", "beyond its n", pool:atomic { { sql, 1, 2, n = 2 } })
  end)

  it("takes and checks parameters as query does", function()
    local pool = open { init_sql = "set array_nulls = off" }
    local results = assert(pool:atomic {
      {
        "insert into orders (note, data) values ($1, $2) returning note, data",
        "a\\b",
        cistern.bytea "\0\\",
        expect = 1,
      },
      {
        "select $1::jsonb as doc, $2::text[] as list",
        cistern.json { a = 1 },
        cistern.array { "x", cistern.null },
      },
    })
    assert.same(
      { { { note = "a\\b", data = "\0\\" } }, { { doc = { a = 1 }, list = { "x", cistern.null } } } },
      results
    )
    for pattern, step in pairs {
      ["^step 2: parameter 1 is a list"] = {
        "delete from orders where note not in ($1)",
        cistern.array { "a" },
      },
      ["^step 2: parameter 1 has a backslash"] = { "insert into orders (data) values ($1)", "a\\001" },
    } do
      assert.same({ step = 2, outcome = "not_sent" }, fails("invalid", pattern, pool:atomic { ORDER, step }))
    end
    assert.equal("10 left, 1 sold", books())
  end)

  it("takes its first step from the cache, and runs once even if that has gone stale", function()
    local pool = open { max = 1 }
    database:sql "create table changing (id int); insert into changing values (1)"
    local steps = { { "update changing set id = $1 returning *", 1, expect = 1 }, ORDER }
    local function run_until_hit(source)
      local hits, runs = pool:stats().cache_hits, 0
      while pool:stats().cache_hits == hits and runs < 20 do
        runs = runs + #assert(source:atomic(steps))[2]
      end
      return runs
    end
    assert.equal(20, run_until_hit(pool:with { cache = false }))
    local runs = run_until_hit(pool)
    assert.is_true(runs < 20)
    database:sql "alter table changing add note text default 'new'"
    assert.same({ { id = 1, note = "new" } }, assert(pool:atomic(steps))[1])
    assert.equal(20 + runs + 1, database:number "select count(*) from orders")
    assert.equal(20 + runs, database:number "select max(id) - min(id) from orders")
    run_until_hit(pool)
    database:sql "alter table changing rename id to key"
    assert.equal(21, fails("42703", '"id"', pool:atomic(steps)).position)
  end)

  it("is one entry in the table of statements, and one query for each try", function()
    local pool = open()
    assert(pool:atomic(sale()))
    fails("unexpected_rows", ".", pool:atomic(sale(99)))
    local entry = pool:statements()[1]
    assert.equal(("begin; %s; %s; commit"):format(TAKE, ORDER[1]), entry.sql)
    assert.same({ 1, 2, 1 }, { #pool:statements(), entry.calls, entry.errors })
    assert(pool:atomic { { "select conflict(1, '40001')" }, retry = 1 })
    local stats = pool:stats()
    assert.same({ 3, 4, 2 }, { stats.acquired, stats.queries, stats.errors })
  end)

  it("is of the kind of its first step, and waits in the pool for its key", function()
    local pool, holder = open { min = 3, max = 3, max_per_key = 1 }, database:connect()
    holder:sql "begin; update stock set n = n"
    local function buy()
      assert(pool:with({ key = "item 1" }):atomic { { "update stock set n = n - 1", expect = 1 }, ORDER })
    end
    pools.together(buy, buy, function()
      pools.reach(pool, { busy = 1, waiting = 1 })
      holder:close()
    end)
    assert(
      pool:atomic { { "update stock set n = n - 2" }, { "insert into orders (note) values ($1)", "\\" } }
    )
    local kinds = pool:kinds()
    assert.same({ 1, "update stock set n = n - ?", 3 }, { #kinds, kinds[1].name, kinds[1].acquired })
  end)

  -- As a standby does to a transaction that conflicts with its recovery.
  it("runs again on another connection after a conflict that ends its session, but not on a lease", function()
    local pool = open { max = 1 }
    local steps = { { "set local exit_on_error = on" }, ORDER, { "select conflict(2, '40001')" }, retry = 1 }
    local conn = assert(pool:acquire())
    assert.equal("rolled_back", fails("connection_lost", "40001", conn:atomic(steps)).outcome)
    conn:release()
    assert.equal(3, assert(pool:atomic(steps))[3][1].conflict)
    assert.equal("10 left, 1 sold", books())
  end)

  it("stops retrying at its deadline", function()
    local pool = open()
    assert(pool:wait_ready())
    local results, _, code, details =
      pool:with({ deadline = 0.1 }):atomic { { "select conflict(9999, '40001')" }, retry = 9999 }
    assert.is_nil(results)
    assert.is_true(code == "40001" or code == "timeout" or code == "query_timeout", code)
    assert.equal(code == "query_timeout", details.outcome == "unknown")
  end)

  it("holds each step's reply to max_result_size", function()
    local pool = open { max_result_size = 2000 }
    local details =
      fails("too_large", "max_result_size", pool:atomic { { "select repeat('x', 3000)" }, ORDER })
    assert.equal("unknown", details.outcome)
  end)

  it("gives each notice once, and causes none", function()
    local pool, notices = open { max = 1 }, {}
    pool:on("notice", function(notice)
      notices[#notices + 1] = notice.code
    end)
    assert(pool:atomic { { "select 1 as " .. ("a"):rep(64), expect = 1 } })
    fails("unexpected_rows", ".", pool:atomic(sale(99)))
    fails("23505", ".", pool:atomic { { "insert into once values (1), (1)" } })
    assert(pool:query "select 1")
    assert.same({ "42622" }, notices)
  end)
end)
