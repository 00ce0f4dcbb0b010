local Database = require "spec.support.database"
local cistern = require "cistern"
local eventually = require "spec.support.eventually"
local pgbouncer = require "spec.support.pgbouncer"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"

local fails, value = pools.fails, pools.value
local unpack = table.unpack or rawget(_G, "unpack")
local server, name = postgres.start(), "latin"
server:sql(("create database %s encoding 'LATIN1' template template0"):format(name))
local address = server:address()
address.database = name
local database = Database.new(address)

database:sql [[
  create table notes (text text, who text default current_user); grant all on notes to public;
  create table once (n int unique deferrable initially deferred);
  create function hidden(sql text) returns void language plpgsql as $$ begin execute sql; end $$;
  create procedure in_steps() language plpgsql as $$ begin perform set_config('app.tenant', 'a', false); commit; end $$]]

local STATE = [[select concat(current_setting('app.tenant', true)) as tenant, current_user,
  to_regclass('pg_temp.scratch') is not null as scratch, current_setting('work_mem') as memory,
  (select count(*) from pg_locks where locktype = 'advisory' and pid = pg_backend_pid()) as locks]]
local LEAVE = "hidden('set app.tenant = a; create temp table scratch (); select pg_advisory_lock_shared(1)')"
local CONNECT_QUERY = "connect_query='set work_mem = 9999'"

for _, mode in ipairs { "transaction", "session" } do
  describe(("behind PgBouncer in %s mode"):format(mode), function()
    local bouncer
    setup(function()
      bouncer = pgbouncer.start(database, { pool_mode = mode, default_pool_size = 20 }, CONNECT_QUERY)
    end)
    teardown(function()
      bouncer:stop()
    end)
    local open = pools.opener(database)

    it("what PgBouncer set holds through every cleaning", function()
      local pool = open { url = bouncer.url .. "?application_name=mine", max = 1 }
      for _, sql in ipairs { "select hidden('set timezone = 9')", "discard all", "select 1" } do
        assert(pool:query(sql))
        assert.same(
          { { length = 4, memory = "9999kB", name = "mine", zone = "UTC" } },
          (
            pool:query(
              [[select length($1::text), current_setting('work_mem') as memory,
            current_setting('application_name') as name, current_setting('timezone') as zone]],
              "café"
            )
          )
        )
      end
    end)

    it("a new column fails no call, and nothing fills the server's log", function()
      local pool = open { url = bouncer.url, max = 4, acquire_timeout = 60 }
      local direct, logged = open(), #server:log()
      local function read(source)
        return source:query("select * from notes where text = $1", "a")
      end
      pools.many(8, function(n)
        for round = 1, 10 do
          assert(read(pool))
          assert(pool:transaction(read))
          if n == 1 and round == 5 then
            assert(direct:query("alter table notes add " .. mode .. "_mode int"))
          end
        end
      end)
      -- A connection that caches learns of the column from one refusal.
      local _, errors = server:log():sub(logged):gsub("ERROR", "")
      assert.is_true(errors <= (mode == "session" and 4 or 0))
      assert.is_nil(server:log():find("WARNING", logged))
      direct:query "select 1 / 0"
      assert.matches("ERROR: +division by zero", server:log():sub(logged))
    end)

    it("init_sql holds for its own pool alone", function()
      local limited =
        open { url = bouncer.url, max = 2, init_sql = "set role pg_monitor", acquire_timeout = 60 }
      local owner = open { url = bouncer.url, max = 2, acquire_timeout = 60 }
      local function who(source)
        return value(source, "select current_user")
      end
      pools.many(8, function(n)
        local pool, expected = n % 2 == 0 and limited or owner, n % 2 == 0 and "pg_monitor" or database.user
        for _ = 1, 10 do
          assert.equal(expected, who(pool))
          assert.equal(expected, (pool:transaction({ isolation = "serializable" }, who)))
          local results = assert(pool:script "select user; begin; select user; rollback; select user").results
          assert.same(
            { expected, expected, expected },
            { results[1][1].user, results[3][1].user, results[5][1].user }
          )
        end
      end)
    end)
  end)
end

describe("behind PgBouncer with one server connection, in transaction mode", function()
  local bouncer, clean
  setup(function()
    bouncer = pgbouncer.start(database, { default_pool_size = 1 })
    clean = bouncer:sql(STATE)
  end)
  teardown(function()
    bouncer:stop()
  end)
  local open = pools.opener(database)

  it("no other client sees what a call left, however it ended", function()
    local pool = open { url = bouncer.url, max = 1, acquire_timeout = 60 }
    local function sink() end
    local function in_transaction(sql)
      return function(conn)
        return conn:query("select " .. LEAVE) and conn:query(sql)
      end
    end
    for _, source in ipairs { pool, pool:with { settings = { work_mem = "5MB" } } } do
      for _, call in ipairs {
        { true, "query", "select " .. LEAVE },
        { false, "query", ("select %s, 1 / (random() * 0)::int"):format(LEAVE) },
        { false, "query", "insert into once values (1), (1) returning hidden('set app.tenant = a')" },
        { source == pool, "query", "call in_steps()" },
        { true, "script", "set app.tenant = a; select " .. LEAVE },
        { true, "script", ("begin; select %s; commit; select %s"):format(LEAVE, LEAVE) },
        { false, "script", ("begin; select %s; commit; select %s; select 1 / 0"):format(LEAVE, LEAVE) },
        { false, "script", "begin; select " .. LEAVE },
        { true, "transaction", in_transaction "set role pg_monitor" },
        { false, "transaction", in_transaction "select 1 / 0" },
        { false, "transaction", in_transaction "insert into once values (1), (1)" },
        { true, "batch", "select " .. LEAVE, { {} } },
        { true, "copy_out", ("copy (select %s) to stdout"):format(LEAVE), sink },
        { true, "copy_in", "copy notes (text) from stdin", "a\n" },
        { false, "copy_in", "copy once from stdin", "1\n1\n" },
      } do
        local result, message = source[call[2]](source, unpack(call, 3))
        assert.equal(call[1], result ~= nil, message or tostring(call[3]))
        assert.same(clean, bouncer:sql(STATE), tostring(call[3]))
      end
      local stream = assert(
        source:stream(
          ("select %s union all select null from generate_series(1, 1e6)"):format(
            "hidden('set app.tenant = a')::text"
          )
        )
      )
      stream:close()
      assert.same(clean, bouncer:sql(STATE))
      local slow = ("select %s, pg_sleep(60)"):format(LEAVE)
      fails("query_timeout", "timed out", source:with({ query_timeout = 0.2 }):query(slow))
      assert.same(clean, bouncer:sql(STATE))
    end
    assert.equal(2, value(pool, "select count(*) from notes"))
    assert.equal(1, pool:stats().opened)
  end)

  it("a client that is waiting sees nothing of a failure that ended its transaction", function()
    database:sql(([[create procedure halfway() language plpgsql as $$
      begin perform %s; commit; perform pg_sleep(0.1), 1 / (random() * 0)::int; end $$]]):format(LEAVE))
    local pool = open { url = bouncer.url, min = 2, max = 2, acquire_timeout = 60 }
    assert(pool:wait_ready(60))
    local insert = ("insert into once select 1 from generate_series(1, 2), pg_sleep(0.1), pg_advisory_lock_shared(%s)"):format(
      "1"
    )
    local hidden = ("select hidden($$%s$$)"):format(insert)
    for _, failing in ipairs {
      function()
        return pool:query "call halfway()"
      end,
      function()
        return pool:query(hidden)
      end,
      function()
        return pool:transaction(function(conn)
          return conn:query(hidden)
        end)
      end,
    } do
      local failed = false
      pools.together(function()
        assert.matches("^2[23]", select(3, failing()))
        failed = true
      end, function()
        repeat
          local seen = assert(pool:query(STATE))[1]
          assert.same({ "", false, 0 }, { seen.tenant, seen.scratch, seen.locks })
        until failed
      end)
    end
  end)

  it("what another client left on one server connection is not spread to the next", function()
    bouncer:sql "set work_mem = '7MB'; set role pg_monitor"
    local pool = open { url = bouncer.url, min = 1, max = 1, acquire_timeout = 60 }
    assert(pool:wait_ready(60))
    local pid = bouncer:value "select pg_backend_pid()"
    database:sql(("select pg_terminate_backend(%s, 20000)"):format(pid))
    eventually(function()
      return bouncer:value "select pg_backend_pid()" ~= pid
    end)
    for _ = 1, 2 do
      assert.equal(database.user, value(pool, "select current_user"))
    end
    assert.same(clean, bouncer:sql(STATE))
  end)

  it("a script's error has its place, and a commit that rolled back is no success", function()
    local pool = open { url = bouncer.url, max = 1 }
    assert.equal(20, fails("42703", "nothing", pool:script "select 'é'; select nothing").position)
    local conn = assert(pool:acquire())
    fails("22012", "division", conn:script "begin; select 1 / 0")
    fails("rolled_back", "rolled back", conn:query "commit")
    conn:release()
    assert(pool:query "vacuum notes")
  end)

  it("what cannot hold is refused by name", function()
    local pool = open { url = bouncer.url, max = 1 }
    local HERE = "PgBouncer in transaction mode"
    local conn = assert(pool:acquire())
    for _, sql in ipairs {
      "set app.tenant = a",
      "select set_config('app.tenant', 'a', false)",
      "select pg_advisory_lock(1)",
      "create temp table scratch ()",
      "declare c cursor with hold for select 1",
      "listen news",
      "prepare mine as select 1",
    } do
      fails("invalid", HERE, conn:query(sql))
    end
    assert(conn:script "begin; set local app.tenant = a; create temp table scratch () on commit drop; commit")
    assert(conn:script "begin; set app.tenant = a; commit")
    fails("invalid", "is gone.*" .. HERE, conn:query "select 1")
    conn:release()
    fails("invalid", HERE, pool:listen "news")
    local view = pool:with { settings = { work_mem = "5MB" } }
    fails(
      "invalid",
      "LOCK.*" .. HERE,
      view:script "begin isolation level repeatable read; lock notes; commit"
    )
    assert(view:script "begin; lock notes; commit")
    fails(
      "invalid",
      HERE,
      pool:with({ settings = { default_transaction_read_only = true } }):query "select 1"
    )
    fails("25001", HERE, pool:with({ settings = { work_mem = "5MB" } }):query "vacuum notes")
    local other = open { url = bouncer.url, init_sql = "create temp table scratch ()" }
    eventually(function()
      assert.matches("init_sql cannot hold behind " .. HERE, other:stats().last_error)
    end, { sleep = cistern.sleep })
    assert.same(clean, bouncer:sql(STATE))
  end)
end)

describe("PgBouncer's mode", function()
  local open = pools.opener(database)

  for description, settings in pairs {
    ["session mode"] = { pool_mode = "session" },
    ["session mode, with no server connection to spare"] = { pool_mode = "session", default_pool_size = 1 },
    ["transaction mode, in rotation"] = { server_round_robin = 1, default_pool_size = 2 },
  } do
    it("is found in " .. description, function()
      local bouncer = pgbouncer.start(database, settings)
      if not settings.pool_mode then
        local first = bouncer:connect()
        first:sql "begin"
        bouncer:sql "select"
        first:sql "commit"
        first:close()
      end
      local pool = open { url = bouncer.url, max = 1, acquire_timeout = 60 }
      local conn = assert(pool:acquire())
      local held = conn:query "set app.tenant = a" and value(conn, STATE) == "a"
      conn:release()
      assert.equal(settings.pool_mode == "session", held or false)
      assert(pool:close())
      bouncer:stop()
    end)
  end
end)
