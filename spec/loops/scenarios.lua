-- What must hold in every event loop. Each scenario runs inside a coroutine of the loop under test.

local Database = require "spec.support.database"
local assert = require "luassert"
local cistern = require "cistern"
local eventually = require "spec.support.eventually"

local scenarios = {}

local function scenario(name, body)
  scenarios[#scenarios + 1] = { name = name, body = body }
end

local function until_true(check)
  return eventually(check, { sleep = cistern.sleep })
end

local function await_stat(pool, name, value)
  until_true(function()
    assert.equal(value, pool:stats()[name], name)
  end)
end

local function rows_of(rows, message)
  return rows or error(message, 2)
end

local function code_of(result, _, code)
  assert.is_nil(result)
  return code
end

-- What a scenario is given: pool(options), spawn(fn) -> join, database, and a gate that holds up the
-- statement `select from gate` until open_gate().
local function make_world(address, spawn)
  local world = { database = Database.new(address), spawn = spawn, pools = {} }
  world.database:sql "drop table if exists gate, notes; create table gate (); create table notes (n int)"
  world.gatekeeper = world.database:connect()
  world.gatekeeper:sql "begin; lock table gate"

  function world.open_gate()
    world.gatekeeper:close()
  end

  function world.await_at_gate(count)
    until_true(function()
      assert.equal(count, world.database:sessions "wait_event = 'relation'")
    end)
  end

  function world.pool(options)
    options.url, options.loop = options.url or world.database.url, address.loop
    options.acquire_timeout = options.acquire_timeout or 60
    world.pools[#world.pools + 1] = rows_of(cistern.pool(options))
    return world.pools[#world.pools]
  end

  function world.spawn_many(count, body)
    local joins = {}
    for n = 1, count do
      joins[n] = spawn(function()
        return body(n)
      end)
    end
    return function()
      local results = {}
      for n, join in ipairs(joins) do
        results[n] = join()
      end
      return results
    end
  end

  return world
end

--- Runs one scenario, and checks that it leaves nothing leased or queued. `spawn(fn)` starts a coroutine and
--- returns a function that waits for it and gives its first result.
function scenarios.run(index, address, spawn)
  local world = make_world(address, spawn)
  local finished, problem = xpcall(function()
    scenarios[index].body(world)
    for _, pool in ipairs(world.pools) do
      await_stat(pool, "busy", 0)
      await_stat(pool, "waiting", 0)
    end
  end, debug.traceback)
  world.open_gate()
  for _, pool in ipairs(world.pools) do
    pool:close { timeout = 1 }
  end
  until_true(function()
    return world.database:sessions() == 0
  end)
  if not finished then
    error(type(problem) == "table" and problem.message or problem, 0)
  end
end

scenario("lets other coroutines run while one is in a query and another in the queue", function(world)
  local pool = world.pool { min = 1, max = 1 }
  local join = world.spawn_many(2, function()
    return #rows_of(pool:query "select count(*) from gate")
  end)
  world.await_at_gate(1)
  await_stat(pool, "waiting", 1)
  world.open_gate()
  assert.same({ 1, 1 }, join())
end)

scenario("lets other coroutines run during an atomic, and between its tries", function(world)
  local pool = world.pool { min = 2, max = 2 }
  world.database:sql "insert into notes values (1)"
  local join = world.spawn_many(2, function()
    local results, _, code = pool:atomic {
      { "update notes set n = n - 1 where n > 0", expect = 1 },
      { "select from gate" },
      isolation = "repeatable read",
      retry = true,
    }
    return results and "sold" or code
  end)
  until_true(function()
    assert.equal(2, world.database:sessions "wait_event_type = 'Lock'")
  end)
  world.open_gate()
  local outcomes = join()
  table.sort(outcomes)
  assert.same({ "sold", "unexpected_rows" }, outcomes)
end)

scenario("gives a thousand coroutines their own answers on ten connections", function(world)
  local pool = world.pool { max = 10 }
  local join = world.spawn_many(1000, function(n)
    return rows_of(pool:query("select $1::int as n, count(*) from gate", n))[1].n
  end)
  world.await_at_gate(10)
  await_stat(pool, "waiting", 990)
  world.open_gate()
  local answers = join()
  for n = 1, 1000 do
    assert.equal(n, answers[n])
  end
  assert.equal(10, pool:stats().opened)
end)

scenario("serves waiters in the order they came", function(world)
  local pool = world.pool { min = 1, max = 1 }
  local holder, joins, order = rows_of(pool:acquire()), {}, {}
  for n = 1, 5 do
    joins[n] = world.spawn(function()
      local conn = rows_of(pool:acquire())
      order[#order + 1] = n
      conn:release()
    end)
    await_stat(pool, "waiting", n)
  end
  holder:release()
  for _, join in ipairs(joins) do
    join()
  end
  assert.same({ 1, 2, 3, 4, 5 }, order)
end)

scenario("times a waiter out, and refuses one beyond max_waiting", function(world)
  local pool = world.pool { min = 1, max = 1, max_waiting = 1 }
  local holder = rows_of(pool:acquire())
  assert.equal("timeout", code_of(pool:with({ acquire_timeout = 0.05 }):query "select 1"))
  local join = world.spawn(function()
    return #rows_of(pool:query "select 1")
  end)
  await_stat(pool, "waiting", 1)
  assert.equal("overloaded", code_of(pool:query "select 1"))
  holder:release()
  assert.equal(1, join())
end)

scenario("never gives a timed-out query's late reply to the next caller", function(world)
  local pool = world.pool { min = 1, max = 1 }
  rows_of(pool:wait_ready(30))
  local hasty = pool:with { query_timeout = 0.1 }
  assert.equal("query_timeout", code_of(hasty:query "select 'A' as x, pg_sleep(1)"))
  assert.equal("B", rows_of(pool:query "select 'B' as x")[1].x)
end)

scenario("rolls back what a borrower leaves open, failed or not", function(world)
  local pool = world.pool { min = 1, max = 1 }
  for _, last in ipairs { "select 1", "select 1 / 0" } do
    local conn = rows_of(pool:acquire())
    rows_of(conn:query "begin")
    rows_of(conn:query "insert into notes values (1)")
    conn:query(last)
    conn:release()
    local sql = "select count(*)::int as n, pg_current_xact_id_if_assigned() is null as fresh from notes"
    assert.same({ n = 0, fresh = true }, rows_of(pool:query(sql))[1])
  end
  assert.equal(1, pool:stats().opened)
end)

scenario("reports a transaction whose failed query was ignored as rolled back", function(world)
  local pool = world.pool {}
  local code = code_of(pool:transaction(function(conn)
    conn:query "insert into notes values (1)"
    conn:query "select 1 / 0"
  end))
  assert.equal("rolled_back", code)
  assert.equal(0, world.database:number "select count(*) from notes")
end)

scenario("keeps interleaved transactions apart, and raises again what one raises", function(world)
  local pool = world.pool { max = 3 }
  local committed = world.spawn_many(20, function(n)
    return (
      pcall(pool.transaction, pool, function(conn)
        rows_of(conn:query("insert into notes values ($1)", n))
        cistern.sleep(0.001)
        return n % 2 == 0 or error "odd"
      end)
    )
  end)()
  for n = 1, 20 do
    assert.equal(n % 2 == 0, committed[n])
  end
  assert.equal(110, world.database:number "select sum(n) from notes")
end)

scenario("refuses a second coroutine on a busy lease, and leaves the first its answer", function(world)
  local conn = rows_of(world.pool({ min = 1, max = 1 }):acquire())
  local join = world.spawn(function()
    return rows_of(conn:query "select 'first' as x, count(*) from gate")[1].x
  end)
  world.await_at_gate(1)
  assert.error_matches(function()
    rows_of(conn:query "select 'second' as x")
  end, "another")
  world.open_gate()
  assert.equal("first", join())
  conn:release()
end)

scenario("fails the query of a lease that another coroutine releases", function(world)
  local pool = world.pool { min = 1, max = 1 }
  local conn = rows_of(pool:acquire())
  local join = world.spawn(function()
    return code_of(conn:query "select from gate")
  end)
  world.await_at_gate(1)
  conn:release()
  assert.is_string(join())
  assert.equal("next", rows_of(pool:query "select 'next' as x")[1].x)
end)

scenario("keeps a released lease away from the next borrower", function(world)
  local pool = world.pool { min = 1, max = 1 }
  local stale = rows_of(pool:acquire())
  stale:release()
  rows_of(pool:transaction(function(conn)
    rows_of(conn:query "insert into notes values (1)")
    stale:release()
    assert.error_matches(function()
      stale:query "rollback"
    end, "release")
    assert.equal(1, pool:stats().busy)
  end))
  assert.equal(1, world.database:number "select count(*) from notes")
end)

scenario("serves waiters when it grows, and interrupts nobody when it shrinks", function(world)
  local pool = world.pool { min = 5, max = 5 }
  local join = world.spawn_many(60, function(n)
    return rows_of(pool:query("select $1::int as n, count(*) from gate", n))[1].n
  end)
  world.await_at_gate(5)
  rows_of(pool:configure { min = 20, max = 50 })
  world.await_at_gate(50)
  rows_of(pool:configure { min = 1, max = 5 })
  assert.equal("invalid", code_of(pool:configure { min = 9, max = 8 }))
  local stats = pool:stats()
  assert.same({ 1, 5, 50, 10 }, { stats.min, stats.max, stats.busy, stats.waiting })
  world.open_gate()
  assert.equal(60, #join())
  await_stat(pool, "total", 5)
end)

scenario("binds and reads large integers exactly", function(world)
  local pool = world.pool {}
  local sql = "select $1::int8 as n, $1::int8::text as text"
  assert.same({ n = 811205756297019, text = "811205756297019" }, rows_of(pool:query(sql, 811205756297019))[1])
  local limits = {
    ["9223372036854775807"] = math.maxinteger or "9223372036854775807",
    ["-9223372036854775808"] = math.mininteger or "-9223372036854775808",
  }
  for text, value in pairs(limits) do
    assert.same({ n = value, text = text }, rows_of(pool:query(sql, value))[1])
  end
end)

scenario("carries every byte as bytea, and refuses a zero byte in text", function(world)
  local pool, bytes = world.pool { min = 1 }, ""
  for byte = 0, 255 do
    bytes = bytes .. string.char(byte)
  end
  local sql = "select $1::bytea as bytes, length($1) as length"
  assert.same({ bytes = bytes, length = 256 }, rows_of(pool:query(sql, cistern.bytea(bytes)))[1])
  assert.equal("invalid", code_of(pool:query("select $1::text", "ab\0cd")))
end)

scenario("keeps empty arrays, NULL and its look-alikes apart", function(world)
  local pool, list = world.pool { min = 1 }, { cistern.null, "NULL", "", "a,b" }
  local sql = [[select 1 = any($1::int[]) as found, $2::text[] as list,
    $2 = array[null, 'NULL', '', 'a,b'] as same, $3::text is null as last]]
  assert.same(
    { found = false, list = list, same = true, last = true },
    rows_of(pool:query(sql, cistern.array {}, cistern.array(list), nil))[1]
  )
end)

scenario("resets what a borrower leaves in the session, and keeps init_sql", function(world)
  local pool = world.pool { min = 1, max = 1, init_sql = "set work_mem = '9MB'" }
  local state = [[select current_user, current_setting('search_path') as path, pg_backend_pid(),
    current_setting('work_mem') as memory, to_regclass('pg_temp.scratch')::text as scratch,
    (select count(*) from pg_locks where locktype = 'advisory' and pid = pg_backend_pid()) as locks]]
  local before = rows_of(pool:query(state))[1]
  assert.equal("9MB", before.memory)
  for _, sql in ipairs {
    "set search_path = pg_catalog",
    "set role pg_monitor",
    "create temp table scratch ()",
    "select pg_advisory_lock(1)",
    "discard all",
  } do
    local conn = rows_of(pool:acquire())
    rows_of(conn:query(sql))
    conn:release()
    assert.same(before, rows_of(pool:query(state))[1], sql)
  end
end)

scenario("refuses COPY as a query, and cleans up after one that is left half done", function(world)
  local pool = world.pool { min = 1, max = 1 }
  assert.equal("invalid", code_of(pool:query "copy notes from stdin"))
  local conn, pieces = rows_of(pool:acquire()), 0
  pcall(conn.copy_in, conn, "copy notes from stdin", function()
    pieces = pieces + 1
    if pieces == 2 then
      conn:release()
    end
    return ("1\n"):rep(100000)
  end)
  assert.equal(2, pieces)
  assert.equal(0, rows_of(pool:query "select count(*)::int as n from notes")[1].n)
  assert.equal(
    "cancelled",
    code_of(pool:copy_out("copy (select generate_series(1, 100000)) to stdout", function()
      return false
    end))
  )
  assert.equal(2, rows_of(pool:copy_in("copy notes from stdin", "1\n2\n")).affected)
end)

scenario("sends and receives values larger than a socket's buffer", function(world)
  local text = ("0123456789"):rep(1000000)
  assert.is_true(text == rows_of(world.pool({}):query("select $1::text as x", text))[1].x)
end)

scenario("tells a caller whose backend was killed, and recovers", function(world)
  local pool = world.pool { min = 1, max = 1 }
  local join = world.spawn(function()
    return code_of(pool:query "select from gate")
  end)
  world.await_at_gate(1)
  world.database:sql [[select pg_terminate_backend(pid) from pg_stat_activity
    where datname = current_database() and wait_event = 'relation']]
  local code = join()
  assert.is_true(code == "57P01" or code == "connection_lost", code)
  assert.equal(1, #rows_of(pool:query "select 1"))
end)

scenario("lets accepted callers finish while it closes, and refuses new ones", function(world)
  local pool = rows_of(world.pool { min = 1, max = 1 })
  world.pools = {}
  local join = world.spawn_many(2, function()
    return #rows_of(pool:query "select count(*) from gate")
  end)
  world.await_at_gate(1)
  await_stat(pool, "waiting", 1)
  local closed = world.spawn(function()
    return pool:close { timeout = 60 }
  end)
  cistern.sleep(0.01)
  assert.equal("closed", code_of(pool:query "select 1"))
  world.open_gate()
  assert.same({ 1, 1 }, join())
  assert.is_true(closed())
end)

scenario("delivers hooks, and a failing one fails no query", function(world)
  local pool, seen = world.pool { min = 0, max = 1 }, {}
  for _, event in ipairs { "connect", "acquire", "release", "resize" } do
    pool:on(event, function(details)
      seen[event] = details
      return event == "acquire" and error "a hook that fails on purpose"
    end)
  end
  rows_of(pool:query "select 1")
  rows_of(pool:configure { max = 3 })
  until_true(function()
    return seen.connect and seen.acquire and seen.release and seen.resize
  end)
  assert.equal(3, seen.resize.max)
  assert.equal(1, #rows_of(pool:query "select 1"))
end)

require "spec.loops.answers"(scenario)
require "spec.loops.deadlocks"(scenario)

return scenarios
