local eventually = require "spec.support.eventually"
local everywhere = require "spec.faults.app"
local postgres = require "spec.support.postgres"
local proxies = require "spec.support.proxy"

local database = postgres.shared()
-- Each fault here would hold a wrong pool for 20 s or for ever, so this leaves room for a busy machine.
local PROMPTLY = 8

everywhere("on a bad network", function(app)
  local proxy
  before_each(function()
    proxy = proxies.start(database)
  end)
  after_each(function()
    proxy:stop()
    database:sql "select pg_terminate_backend(pid, 20000) from pg_stat_activity where datname = current_database() and pid <> pg_backend_pid()"
  end)

  local function open(options)
    options.url = proxy.url
    app:open(options)
    app:call("wait_ready", 20)
  end

  local function await_sleepers(count)
    eventually(function()
      return database:sessions "wait_event = 'PgSleep'" == count
    end)
  end

  it("a late cancel does not hit the next query", function()
    open { min = 1, max = 1, acquire_timeout = 20, connect_timeout = 20 }
    proxy:set { cancel_delay = 0.6 }
    assert.equal("query_timeout", app:query("select pg_sleep(0.3)", { query_timeout = 0.05 }).code)
    assert.equal(1, app:value "select 1 from pg_sleep(0.8)")
    assert.equal(1, app:stats().opened)
  end)

  it("a cancel that never arrives costs the connection, and its backend is ended later", function()
    open { min = 1, max = 1, acquire_timeout = 20, connect_timeout = 1 }
    proxy:set { cancel_delay = 600 }
    assert.equal("query_timeout", app:query("select pg_sleep(600)", { query_timeout = 0.05 }).code)
    assert.equal(1, app:value "select 1")
    await_sleepers(0)
    assert.equal(0, app:stats().left_behind)
  end)

  it("a frozen query and a close both return on time", function()
    open { min = 2, max = 2, connect_timeout = 60 }
    proxy:freeze()
    local outcome = app:query("select 1", { query_timeout = 0.2 })
    assert.same({ "query_timeout", "unknown" }, { outcome.code, outcome.outcome })
    assert.is_true(outcome.took + app:run("call", "close", { timeout = 0.2 }).took < PROMPTLY)
  end)

  it("twenty frozen idle connections cost one timeout in all", function()
    open { min = 20, max = 20, check_after = 0.01, acquire_timeout = 1 }
    proxy:freeze()
    eventually(function()
      local connections = app:call "connections"
      assert.equal(20, #connections)
      for _, connection in ipairs(connections) do
        assert(connection.idle_for > 0.02)
      end
    end)
    local outcome = app:query "select 1"
    assert.equal("not_sent", outcome.outcome)
    assert.is_true(outcome.took < PROMPTLY)
    proxy:thaw()
    eventually(function()
      return app:query("select 1").result
    end)
  end)

  it("connects that are never answered lose no slot", function()
    proxy:silence(5)
    open { min = 3, max = 3, connect_timeout = 0.5 }
    app:reach { idle = 3, total = 3 }
    assert.is_true(app:stats().connect_errors >= 5)
  end)

  it("a failing init_sql loses no slot and leaves no session", function()
    database:sql "drop table if exists needed"
    app:open { url = proxy.url, min = 3, max = 3, init_sql = "table needed" }
    app:reach { down = true }
    database:sql "create table needed ()"
    app:reach { idle = 3, total = 3, down = false }
    assert.equal(3, database:sessions())
  end)

  it("shrinking in the middle of connects loses no slot", function()
    proxy:set { connect_delay = 0.3 }
    app:open { url = proxy.url, min = 8, max = 8 }
    app:call("configure", { min = 1, max = 1 })
    app:reach { idle = 1, total = 1 }
    app:call("configure", { min = 4, max = 4 })
    app:reach { idle = 4, total = 4 }
  end)

  it("a statement that was cut off is reported as unknown, and never repeated", function()
    database:sql "drop sequence if exists runs; create sequence runs"
    open { min = 1, max = 1 }
    local stop =
      app:load(1, "select nextval('runs'), pg_sleep(case when currval('runs') = 1 then 600 else 0 end)")
    await_sleepers(1)
    proxy:cut()
    app:await_queries(3)
    local tally = stop()
    assert.equal(1, tally.connection_lost)
    assert.equal(tally.ok + 1, database:number "select last_value from runs")
    await_sleepers(0)
  end)

  it("one broken connection has its siblings checked", function()
    open { min = 4, max = 4, check_after = false, acquire_timeout = 20, connect_timeout = 1 }
    proxy:freeze "existing"
    assert.equal("query_timeout", app:query("select 1", { query_timeout = 0.05 }).code)
    app:reach {
      closed = function(closed)
        return closed >= 4
      end,
    }
    assert.equal(1, app:value "select 1")
  end)

  it("a storm of timeouts piles up no connects, cancels or backends", function()
    open { min = 4, max = 4, acquire_timeout = 20 }
    local stop, most = app:load(12, "select pg_sleep(600)", { query_timeout = 0.05 }), 0
    eventually(function()
      most = math.max(most, database:sessions())
      return app:stats().query_timeouts >= 100
    end, { timeout = 60 })
    local tally = stop()
    assert.same({ query_timeout = tally.query_timeout }, tally)
    assert.same({ 4, 4 }, { most, app:stats().opened })
    assert.is_true(proxy:stats().cancels > 0)
    assert.is_true(proxy:stats().cancels <= 2 * tally.query_timeout)
    await_sleepers(0)
  end)

  it("connections that were opened together retire apart", function()
    open { min = 20, max = 20, max_lifetime = 2, acquire_timeout = 20 }
    local stop = app:load(4, "select 1")
    local ages = eventually(function()
      local found = {}
      for _, event in ipairs(app:run("events", "disconnect")) do
        found[#found + 1] = event.id <= 20 and event.reason == "lifetime" and event.age or nil
      end
      return #found == 20 and found
    end)
    table.sort(ages)
    assert.is_true(ages[20] - ages[1] > 0.1)
    local tally = stop()
    assert.same({ ok = tally.ok }, tally)
  end)
end)
