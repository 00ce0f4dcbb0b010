-- The server's lock waits, as a policy sees them.
local cistern = require "cistern"
local core = require "cistern.core"
local eventually = require "spec.support.eventually"
local pgbouncer = require "spec.support.pgbouncer"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local database = postgres.shared()
local ROLE = "app_" .. database.database

local function soon(check)
  return eventually(check, { sleep = cistern.sleep })
end

local POLICY = process.file(
  "locks.lua",
  [[return function(s)
    local blocker = s.locks and s.locks.blockers[1]
    return s.locks and { max_waiting = 100 + s.locks.waiting, reason = blocker and "pid " .. blocker.pid or "none" }
  end]]
)

-- What the pool knows, once its script has seen that many wait.
local function locks_of(pool, waiting)
  return soon(function()
    local locks = core.server_locks(pool.handle, false)
    return pool:stats().max_waiting == 100 + waiting and locks.waiting == waiting and locks,
      pool:stats().last_error
  end)
end

local function await_waiters(count)
  soon(function()
    return database:sessions "wait_event_type = 'Lock'" == count
  end)
end

describe("the lock waits in a policy's sample", function()
  local open = pools.opener(database)
  local sessions

  local function watcher(options)
    options.policy, options.policy_interval = POLICY, "20ms"
    return open(options)
  end

  local function session(sql)
    local opened = database:connect()
    sessions[#sessions + 1] = opened
    local pid = tonumber(opened:sql("select pg_backend_pid() as pid")[1].pid)
    opened:sql(sql)
    return pid
  end

  local function end_sessions()
    for _, opened in ipairs(sessions) do
      opened:close()
    end
    sessions = {}
  end

  -- Runs `look` while the statements, each { pool, sql }, wait for locks in that order.
  local function while_stuck(statements, look)
    pools.many(#statements + 1, function(index)
      local statement = statements[index]
      if statement then
        soon(function()
          return database:sessions "wait_event_type = 'Lock'" >= (statement.after or 0)
        end)
        return assert(statement[1]:script(statement[2]))
      end
      await_waiters(#statements)
      local ok, problem = pcall(look)
      end_sessions()
      assert(ok, problem)
    end)
  end

  setup(function()
    database:sql(
      ([[
      create table stock (id int primary key, n int); insert into stock values (1, 9), (2, 9);
      create table other (id int); create role %s login password 'app'; grant all on stock, other to public]]):format(
        ROLE
      )
    )
  end)
  teardown(function()
    database:sql("drop role " .. ROLE)
  end)
  before_each(function()
    sessions = {}
  end)
  after_each(end_sessions)

  it("are known when every connection is stuck, within the limit and the budget", function()
    local bouncer = pgbouncer.start(database)
    finally(function()
      bouncer:stop()
    end)
    local watchers = {
      plain = watcher { min = 1, max = 1 },
      unprivileged = watcher { min = 1, max = 1, url = database:url_with { user = ROLE, password = "app" } },
      bounced = watcher { min = 1, max = 1, url = bouncer.url },
      budgeted = watcher { min = 1, max = 1, budget = { name = "locks", total = 1 } },
    }
    local full = watcher { min = 1, max = 1, limit = 1 }
    local statements = { { full, "select from stock" } }
    for _, pool in pairs(watchers) do
      assert.same({}, locks_of(pool, 0).blockers)
      statements[#statements + 1] = { pool, "select from stock" }
    end
    local pid = session "set application_name = migration; begin; lock stock"
    while_stuck(statements, function()
      for name, pool in pairs(watchers) do
        local locks = locks_of(pool, 5)
        local blocker, is_hidden = locks.blockers[1], name == "unprivileged"
        assert.same(
          { 1, pid, 5, false, "relation", "AccessExclusiveLock", "stock", "migration", database.user },
          {
            #locks.blockers,
            blocker.pid,
            blocker.blocked,
            blocker.ours,
            blocker.lock,
            blocker.mode,
            blocker.relation,
            blocker.application,
            blocker.user,
          }
        )
        assert.equal(not is_hidden and "idle in transaction" or nil, blocker.state)
        assert.same({ 1, locks.longest }, { blocker.blocked_ours, blocker.blocking_for })
        assert.equal(is_hidden, blocker.statement == nil)
        assert.is_true(locks.longest > 0 and (is_hidden or blocker.age >= locks.longest))
        pools.await_run(pool)
        assert.equal("pid " .. pid, pool:decisions()[#pool:decisions()].reason)
      end
      assert.equal(1, full:stats().opened)
    end)
    assert.same({}, locks_of(watchers.plain, 0).blockers)
    assert.equal(1, watchers.plain:stats().total)
  end)

  it("are followed to their end by a pool that did not suffer, or are unknown if it cannot ask", function()
    local others = open {}
    local following
    session "begin; lock stock"
    while_stuck({ { others, "select from stock" } }, function()
      -- It counts the runs that are shown a blocker while the pool has no connection.
      local emptied = open {
        min = 1,
        policy_interval = "20ms",
        policy = process.file(
          "emptied.lua",
          [[local runs = 0
          return function(s)
            local is_blocked = s.locks and s.locks.waiting > 0
            runs = runs + (is_blocked and s.total == 0 and 1 or 0)
            return { max_waiting = is_blocked and 1000 or 100 + runs }
          end]]
        ),
      }
      pools.reach(emptied, { max_waiting = 1000 })
      assert(emptied:configure { min = 0, idle_timeout = "1ms" })
      soon(function()
        return emptied:stats().max_waiting < 1000
      end)
      assert.is_true(emptied:stats().max_waiting < 110)
      soon(function()
        return core.server_locks(emptied.handle, false) == nil
      end)
      local leased = watcher { min = 1 }
      locks_of(leased, 1)
      local lease = assert(leased:acquire())
      soon(function()
        return core.server_locks(leased.handle, false) == nil
      end)
      assert.equal(1, leased:stats().opened)
      lease:release()
      following = watcher { min = 1 }
      locks_of(following, 1)
    end)
    assert.same({}, locks_of(following, 0).blockers)
  end)

  it("are read on the first connection that a pool at its limit gets back", function()
    local full = watcher { min = 1, max = 1, limit = 1 }
    locks_of(full, 0)
    local pid = session "begin; lock stock"
    session "select pg_advisory_lock(9)"
    local release = sessions[#sessions]
    while_stuck({
      { open {}, "select from stock" },
      { full, "select pg_advisory_xact_lock(9)" },
    }, function()
      soon(function()
        return core.server_locks(full.handle, false) == nil
      end)
      release:sql "select pg_advisory_unlock(9)"
      assert.equal(pid, locks_of(full, 1).blockers[1].pid)
      assert.equal(1, full:stats().opened)
    end)
  end)

  it("lead through every chain to its root, the worst first, and show no literal", function()
    local shop = database:url_with { application_name = "shop" }
    local others = open { url = shop }
    local reader =
      session [[begin; select 'se''cret', $x$secret$x$, /* secret */ 42.5e3, stock."id" from stock, other o2
      where o2.id is null -- secret
      and E'secret\\' <> 'secret\' and 'secret' <> '']]
    session "begin; select pg_advisory_lock(8)"
    local own = assert(others:acquire())
    local writer = pools.value(own, "select pg_backend_pid()")
    assert(own:script "begin; update stock set n = 5 where id = 1")
    sessions[#sessions + 1] = {
      close = function()
        own:release()
      end,
    }
    while_stuck({
      { others, "begin; select pg_advisory_xact_lock(7); lock other; commit" },
      { others, "select from other", after = 1 },
      { others, "select pg_advisory_xact_lock(7)", after = 1 },
      { others, "update stock set n = 0 where id = 1" },
      { others, "update stock set n = 0 where id = 1" },
    }, function()
      local blockers = locks_of(watcher { url = shop }, 5).blockers
      local first, second = blockers[1], blockers[2]
      assert.same({ 2, 3, 2 }, { #blockers, first.blocked_ours, second.blocked_ours })
      assert.same(
        { reader, 3, false, "AccessShareLock", "other" },
        { first.pid, first.blocked, first.ours, first.mode, first.relation }
      )
      assert.equal(
        'begin; select ?, stock."id" from stock, other o2 where o2.id is null and ? <> ...',
        first.statement
      )
      assert.same(
        { writer, 2, true, "transactionid", "stock" },
        { second.pid, second.blocked, second.ours, second.lock, second.relation }
      )
    end)
  end)
end)
