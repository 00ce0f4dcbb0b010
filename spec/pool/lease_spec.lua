local cistern = require "cistern"
local eventually = require "spec.support.eventually"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local database = postgres.shared()
local fails, reach, value = pools.fails, pools.reach, pools.value

describe("a lease", function()
  local open = pools.opener(database)
  database:sql "create table notes (n int)"

  it("is rolled back on release, whether its transaction is open or failed", function()
    local pool = open { min = 1, max = 1 }
    for _, last in ipairs { "select 1", "select 1 / 0" } do
      local conn = assert(pool:acquire())
      assert(conn:query "begin")
      assert(conn:query "insert into notes values (1)")
      conn:query(last)
      conn:release()
      conn = assert(pool:acquire())
      assert.equal("idle", conn:state())
      assert.equal(0, value(conn, "select count(*) from notes"))
      conn:release()
    end
    assert.equal(1, pool:stats().opened)
  end)

  it("cannot reach the next borrower once it is released", function()
    local pool = open { max = 1 }
    local first = assert(pool:acquire())
    first:release()
    local second = assert(pool:acquire())
    assert(second:query "begin")
    first:release()
    assert.error_matches(function()
      first:query "rollback"
    end, "released connection")
    assert.equal("transaction", second:state())
    second:release()
  end)

  it("serves one coroutine at a time", function()
    local pool = open { max = 1 }
    local conn, sent = assert(pool:acquire()), false
    pools.together(function()
      sent = true
      fails("cancelled", "released during the call", conn:query "select pg_sleep(600)")
    end, function()
      repeat
        cistern.sleep(0.01)
      until sent
      fails("invalid", "one coroutine at a time", conn:query "select 2")
      conn:release()
    end)
    assert.equal(3, value(pool, "select 3"))
  end)

  it("comes back when it is collected, and is reported with its place", function()
    local pool, leak = open { max = 1 }, nil
    pool:on("leak", function(event)
      leak = event
    end)
    local function forget()
      assert(assert(pool:acquire()):query "begin")
    end
    forget()
    collectgarbage()
    assert.equal(1, value(pool, "select 1"))
    assert.matches("lease_spec.lua:%d+$", leak.where)
    assert.matches("collected", leak.reason)
  end)

  if _VERSION ~= "Lua 5.1" then
    it("comes back at the end of a <close> block", function()
      local pool = open { max = 1 }
      collectgarbage "stop"
      finally(function()
        collectgarbage "restart"
      end)
      assert.is_false(pcall(load "local conn <close> = assert((...):acquire()); error 'leaving'", pool))
      assert.equal(1, pool:stats().released)
    end)
  end

  it("is taken back after max_hold, and its holder is told", function()
    local pool = open { max = 1, max_hold = 0.5, acquire_timeout = 20 }
    local conn = assert(pool:acquire())
    assert(conn:script "begin; insert into notes values (1)")
    assert.equal(0, value(pool, "select count(*) from notes"))
    fails("cancelled", "lease_spec.lua:%d+ was taken back.*max_hold", conn:query "commit")
    conn:release()
  end)
end)

describe("session state", function()
  local open = pools.opener(database)
  database:sql "do $$ begin create role visitor; exception when duplicate_object or unique_violation then end $$"
  local STATE =
    [[select current_user, current_setting('search_path') as path, current_setting('work_mem') as memory,
    current_setting('TimeZone') as zone, to_regclass('pg_temp.scratch')::text as scratch,
    (select count(*) from pg_locks where locktype = 'advisory' and pid = pg_backend_pid()) as locks,
    (select count(*) from pg_listening_channels()) as channels, (select count(*) from pg_cursors where name <> '') as cursors,
    (select count(*) from pg_prepared_statements where from_sql) as statements, pg_backend_pid(),
    concat(current_setting('local.tenant', true), current_setting('transaction.user_id', true)) as custom,
    current_setting('transaction_read_only') as read_only, chr(233) as letter]]
  database:sql [[create function move_zone() returns text language sql as $$ select set_config('TimeZone', 'Asia/Tokyo', false) $$;
    create function hide_path() returns text language sql as $$ select set_config('work_mem', '3MB', false) $$;
    create function hidden(sql text) returns void language plpgsql as $$ begin execute sql; end $$]]

  for _, sql in ipairs {
    "set search_path = pg_catalog",
    "set role visitor",
    "reset all",
    "discard all",
    "create temp table scratch (n int)",
    "select 1 as n into temporary scratch",
    "select pg_advisory_lock(1)",
    "select set_config('work_mem', '1MB', false)",
    "select move_zone()",
    "listen news",
    "declare held cursor with hold for select 1",
    "prepare mine as select 1",
    "set local.tenant = '42'",
    "set transaction.user_id = '42'",
    "update pg_settings set setting = '1024' where name = 'work_mem'",
    "explain analyze create temp table scratch as select 1",
    "set session authorization visitor",
    "deallocate all",
    "select hidden('prepare mine as select 1')",
    "select hidden('deallocate all')",
    "select hidden('set role visitor')",
    "select hidden('listen news')",
    "select hidden('declare held cursor with hold for select 1')",
    "select hidden('set default_transaction_read_only = on')",
    "select hidden('set client_encoding = latin1')",
  } do
    it("is reset, and init_sql holds, after: " .. sql, function()
      local pool = open { min = 1, max = 1, init_sql = "set work_mem = '9MB'" }
      local before = assert(pool:query(STATE))
      assert.equal("9MB", before[1].memory)
      local conn = assert(pool:acquire())
      assert(conn:query(sql))
      assert.is_true(conn:has_session_state())
      conn:release()
      assert.same(before, (pool:query(STATE)))
      -- By the last of these, the cleaning's own statements are prepared.
      for _ = 1, 40 do
        assert(pool:query(STATE))
      end
      assert(pool:query(sql))
      assert.same(before, (pool:query(STATE)))
    end)
  end

  it("costs no reset for SET LOCAL", function()
    local pool = open { min = 1, max = 1 }
    assert(pool:transaction(function(conn)
      return conn:query "/* quiet */ SET local work_mem = '5MB'"
    end))
    assert(pool:query "select 1")
    assert.equal(0, pool:stats().resets)
  end)

  it('is reset whatever hides it, but never by "never"', function()
    local function after(reset, sql)
      local pool = open { min = 1, max = 1, reset = reset, init_sql = "set work_mem = '9MB'" }
      assert(pool:query(sql))
      return value(pool, "show work_mem")
    end
    assert.equal("9MB", after("auto", "select hide_path()"))
    assert.equal("9MB", after("always", "select hide_path()"))
    assert.equal("2MB", after("never", "set work_mem = '2MB'"))
  end)
end)

describe("a fork", function()
  local open = pools.opener(database)

  it("gives the child connections of its own, and leaves the parent's alone", function()
    local pool = open { min = 2, max = 2 }
    local conn = assert(pool:acquire())
    local leased, idle = value(conn, "select pg_backend_pid()"), value(pool, "select pg_backend_pid()")
    local child = process.fork(function()
      local own = value(pool, "select pg_backend_pid()")
      assert(own ~= leased and own ~= idle)
      fails("closed", "parent process", conn:query "select 1")
      conn:release()
      reach(pool, { idle = 2, opened = 2 })
      assert(pool:close())
    end)
    assert.equal(0, child:wait())
    assert.same(
      { leased, idle },
      { value(conn, "select pg_backend_pid()"), value(pool, "select pg_backend_pid()") }
    )
    conn:release()
    eventually(function()
      return database:sessions() == 2
    end)
  end)
end)
