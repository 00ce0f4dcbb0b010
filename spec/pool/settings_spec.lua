local cistern = require "cistern"
local eventually = require "spec.support.eventually"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"
local proxy = require "spec.support.proxy"

local database = postgres.shared()
local fails, value = pools.fails, pools.value
local TENANT = "select concat(current_setting('app.tenant', true)) as tenant"

database:sql [[
  create table marks (tenant text default current_setting('app.tenant', true), n int);
  create table asset_config (n int);
  create function hidden(sql text) returns void language plpgsql as $$ begin execute sql; end $$]]

describe("a view's settings", function()
  local open = pools.opener(database)

  after_each(function()
    database:sql "delete from marks"
  end)

  it("are in force for every kind of call, and for nobody else", function()
    local pool = open { max = 1 }
    local text = "a'); drop table marks; -- \\"
    local view = pool:with { settings = { ["app.tenant"] = text } }
    local calls = {
      { "query", "insert into marks (n) values ($1)", 1 },
      { "script", "insert into marks (n) values (1); select 1" },
      { "script", "lock marks; insert into marks (n) values (1)" },
      { "batch", "insert into marks (n) values ($1)", { { 1 } } },
      { "copy_in", "copy marks (n) from stdin", "1\n" },
      {
        "transaction",
        { isolation = "serializable" },
        function(conn)
          return conn:query "insert into marks (n) values (1)"
        end,
      },
    }
    for _, call in ipairs(calls) do
      assert(view[call[1]](view, call[2], call[3]))
      assert.equal("", value(pool, TENANT))
    end
    assert.equal(#calls, value(pool, "select count(*) from marks where tenant = $1", text))
    local streamed = 0
    for row in assert(view:stream(TENANT)) do
      assert.equal(text, row.tenant)
      streamed = streamed + 1
    end
    assert.equal(1, streamed)
    assert.equal("", value(pool, TENANT))
  end)

  it("outlast a lease's failed statement and its rollback", function()
    local conn = assert(open():with({ settings = { ["app.tenant"] = 7 } }):acquire())
    fails("22012", "division", conn:query "select 1 / 0")
    assert(conn:script "begin; rollback")
    assert.equal("7", value(conn, TENANT))
    conn:release()
  end)

  it("come back after a lease resets its session", function()
    local conn = assert(open():with({ settings = { role = "pg_monitor" } }):acquire())
    for _, sql in ipairs { "reset role", "discard all", "begin; reset role", "rollback" } do
      assert(conn:script(sql))
      assert.equal("pg_monitor", value(conn, "select current_user"), sql)
    end
    conn:release()
  end)

  it("keep the statement from running if the server refuses one", function()
    local view = open():with { settings = { role = "nobody at all" } }
    local conn = assert(view:acquire())
    for _, source in ipairs { view, conn, conn } do
      assert.equal(
        "not_sent",
        fails("22023", "nobody at all", source:query "insert into marks values ('a')").outcome
      )
      fails("22023", "nobody at all", source:script "lock marks; insert into marks values ('a')")
    end
    conn:release()
    assert.equal(0, database:number "select count(*) from marks")
  end)

  it("need no transaction, and can shape one", function()
    local pool = open { max = 1 }
    assert(
      pool:with({ settings = { work_mem = "5MB" } }):query "create index concurrently on asset_config (n)"
    )
    local view = pool:with { settings = { default_transaction_read_only = true } }
    fails("25006", "read%-only", view:query "insert into marks values ('a')")
    fails(
      "57014",
      "timeout",
      pool:with({ settings = { statement_timeout = 200 } }):query "select pg_sleep(20)"
    )
    assert(pool:query "insert into marks values ('a')")
  end)

  it("add to those of the view before, set the role last, and are copied", function()
    local given = { Role = "pg_monitor", ["app.tenant"] = "a" }
    local parent = open():with { settings = given }
    given["app.tenant"] = "changed"
    local child =
      parent:with { settings = { session_replication_role = "replica", role = "pg_signal_backend" } }
    assert.same(
      { { tenant = "a", current_user = "pg_signal_backend" } },
      (child:with({ client = "c" }):query(TENANT .. ", current_user"))
    )
  end)

  for _, reset in ipairs { "always", "never" } do
    it(("are undone, and survive a resend, with reset = %s"):format(reset), function()
      local pool = open { max = 1, reset = reset }
      local view = pool:with { settings = { ["app.tenant"] = "a" } }
      for round = 1, 2 do
        for _ = 1, 4 do
          assert.equal("a", value(view, TENANT .. ", a.* from (select) s left join asset_config a on false"))
        end
        database:sql(("alter table asset_config add %s_%d int"):format(reset, round))
      end
      assert.equal("", value(pool, TENANT))
    end)
  end

  it("are refused, with the cause, if they are malformed", function()
    local pool, many = open(), {}
    for n = 1, 65 do
      many["app.n" .. n] = n
    end
    for pattern, settings in pairs {
      ["table of values"] = "role=app",
      ["such as"] = { "app" },
      ["settings.a.b must be"] = { ["a.b"] = {} },
      ["settings.role must be"] = { role = cistern.null },
      ["zero byte"] = { role = "a\0b" },
      ["role twice"] = { role = "a", ROLE = "b" },
      ["at most 64"] = many,
    } do
      fails("invalid", pattern, pool:with { settings = settings })
    end
    local view = pool:with { settings = { transaction_read_only = true } }
    fails("invalid", "default_transaction_read_only", view:query "select 1")
  end)
end)

describe("a cleaning", function()
  local open = pools.opener(database)

  -- The server is not heard from, so a statement that arrives has waited for no reply.
  it("costs no round trip, and nor do settings", function()
    local network = proxy.start(database)
    local pool = open { url = network.url, max = 1, acquire_timeout = 20, init_sql = "set work_mem = '9MB'" }
    for round, sql in ipairs {
      "select set_config('a.b', 'c', true)",
      "table asset_config",
      "set work_mem = 99",
    } do
      local conn = assert(pool:acquire())
      assert(conn:query(sql))
      network:mute(true)
      conn:release()
      pools.together(function()
        assert(
          pool:with({ settings = { ["app.tenant"] = "a" } }):query("insert into marks (n) values ($1)", round)
        )
      end, function()
        eventually(function()
          return database:number "select count(*) from marks where tenant = 'a'" == round
        end, { sleep = cistern.sleep })
        network:mute(false)
      end)
    end
    assert.equal(1, pool:stats().resets)
    assert(pool:close())
    network:stop()
  end)

  it("is left out after a plain read, and only then", function()
    database:sql "create sequence cleanings"
    local pool = open { max = 1, init_sql = "select nextval('cleanings')" }
    local function cleanings(sql)
      local before = value(pool, "select last_value from cleanings")
      for _ = 1, 200 do
        assert(pool:query(sql))
      end
      return value(pool, "select last_value from cleanings") - before
    end
    assert.is_true(cleanings "select lower('A'), count(*) from asset_config where n > 1" < 100)
    assert.is_true(cleanings "select hidden('select')" >= 200)
  end)

  it("brings back whatever init_sql made", function()
    for _, init in ipairs {
      "begin; create temp table mine as select 1 as n; commit; prepare one as table mine; -- done",
      "select hidden('create temp table mine as select 1 as n; prepare one as table mine')",
    } do
      local pool = open { max = 1, init_sql = init }
      for _, sql in ipairs {
        "delete from mine",
        "deallocate one",
        "select hidden('deallocate all')",
        "discard all",
      } do
        assert(pool:query(sql))
        assert.equal(1, value(pool, "execute one"))
      end
      assert.equal(1, pool:stats().opened)
    end
  end)

  it("that is cancelled at any point lets no statement run as the borrower before", function()
    database:sql "create table authors (who text default current_user)"
    local pool = open { max = 1, name = "pestered", acquire_timeout = 60 }
    local other, pest, written = pool:with { settings = { role = "pg_monitor" } }, open(), 0
    local cancels = 0
    assert(pool:query "insert into authors default values") -- a first connect that is cancelled would refuse all
    pools.together(function()
      for _ = 1, 1500 do
        other:query "select 1"
        written = written + (pool:query "insert into authors default values" and 1 or 0)
      end
      pest = nil
    end, function()
      local sql =
        "select pg_cancel_backend(pid) from pg_stat_activity where application_name = 'pestered' and datname = current_database()"
      while pest do
        cancels = cancels + #assert(pest:query(sql))
      end
    end)
    assert.is_true(written > 0 and cancels > 0)
    assert.equal(0, database:number "select count(*) from authors where who = 'pg_monitor'")
  end)

  it("whose commit fails lets no statement run", function()
    database:sql [[create table parents (id int primary key); insert into parents values (1);
      create table logins (id int references parents deferrable initially deferred, n serial);
      create table written (who text default current_user); grant all on written to public]]
    local init = "insert into logins values (case when (select count(*) from parents) = 1 then 1 else 0 end)"
    local network = proxy.start(database, { round_trip = 0.05 })
    local pool = open { url = network.url, min = 1, max = 1, init_sql = init, acquire_timeout = 20 }
    assert(pool:query "select hidden('select')")
    local conn = assert(pool:with({ settings = { role = "pg_monitor" } }):acquire())
    assert(conn:query "select 1")
    database:sql "insert into parents values (2)"
    conn:release()
    local _, _, _, details = pool:with({ acquire_timeout = 0.5 }):query "insert into written default values"
    assert.equal("not_sent", details.outcome)
    assert.equal(0, database:number "select count(*) from written")
    assert(pool:close())
    network:stop()
  end)

  it("does not run under the last borrower's transaction defaults, and reseeds random()", function()
    local pool, writer = open { max = 1, query_timeout = 20 }, database:connect()
    local conn = assert(pool:acquire())
    assert(conn:query "select setseed(0.5)")
    local predicted = value(conn, "select random()")
    assert(conn:query "select setseed(0.5)")
    assert(
      conn:query "set session characteristics as transaction isolation level serializable, read only, deferrable"
    )
    writer:sql "begin isolation level serializable; insert into marks values ('a')"
    conn:release()
    assert.not_equal(predicted, value(pool, "select random()"))
    writer:close()
  end)

  it("fails no caller if init_sql cannot run twice", function()
    database:sql "create table once (pid int primary key)"
    local pool =
      open { max = 1, init_sql = "insert into once values (pg_backend_pid())", acquire_timeout = 20 }
    for _ = 1, 3 do
      assert(pool:query "select hidden('set app.tenant = a')")
      assert.equal("", value(pool, TENANT))
    end
  end)

  it("that fails lets nothing behind it run before it is made good", function()
    database:sql "create table ran (n int)"
    local pool = open { max = 1, pipeline = 8, acquire_timeout = 60 }
    local sql =
      "insert into ran select 1 where concat(current_setting('app.tenant', true)) = '' returning hidden($1)"
    local calls = 0
    repeat
      pools.many(16, function(n)
        local state = "set app.tenant = a; prepare left_over as select"
        assert.equal(1, assert(pool:query(sql, n % 4 == 0 and state or "select")).affected)
      end)
      calls = calls + 16
    until pool:stats().shared > 30 or calls > 1600
    assert.is_true(pool:stats().shared > 30)
    assert.same({ calls, 1 }, { value(pool, "select count(*) from ran"), pool:stats().opened })
  end)
end)
