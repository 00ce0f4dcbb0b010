local eventually = require "spec.support.eventually"
local everywhere = require "spec.faults.app"
local postgres = require "spec.support.postgres"

local server = postgres.start { settings = { max_connections = 8, superuser_reserved_connections = 2 } }
server:sql "create role app login password 'first'"

local function as_app(password)
  return server:url_with { user = "app", password = password }
end

local function count(app, event)
  return #app:run("events", event)
end

everywhere("when the database goes away", function(app)
  local function await_recovery()
    eventually(function()
      return app:query("select 1").result and count(app, "up") == count(app, "down")
    end)
  end

  it("under load, the pool says so, backs off, and recovers by itself", function()
    app:open { url = server.url, min = 2, max = 4 }
    local stop = app:load(6, "select pg_sleep(0.005)")
    app:await_queries(20)
    server:stop "immediate"
    eventually(function()
      local outcome = app:query("select 1", { acquire_timeout = 600 })
      assert.same({ "unavailable", "not_sent" }, { outcome.code, outcome.outcome })
      assert.matches("refused", outcome.message)
    end)
    local failures = app:run("events", "connect_error")
    local lasted = failures[#failures].time - failures[1].time
    assert.is_true(#failures < 20 + 5 * lasted, #failures)
    server:start()
    await_recovery()
    app:await_queries(20)
    local tally = stop()
    assert.same(
      { ok = tally.ok, connection_lost = tally.connection_lost, unavailable = tally.unavailable },
      tally
    )
    assert.equal(1, count(app, "down"))
  end)

  it("while idle, the pool refills with no query to prompt it, and no caller notices", function()
    app:open { url = server.url, min = 3 }
    app:reach { idle = 3 }
    server:restart()
    app:reach { idle = 3, opened = 6, closed = 3 }
    assert.equal(1, app:value "select 1")
    assert.equal(0, app:stats().errors)
  end)

  it("with max_connections used up, a full server is told from a busy pool", function()
    local hogs = {}
    server:sql "alter role app password 'first'"
    for i = 1, 6 do
      hogs[i] = server:connect()
    end
    app:open { url = as_app "first", min = 1, max = 1, acquire_timeout = 0.3 }
    eventually(function()
      local outcome = app:query "select 1"
      assert.equal("unavailable", outcome.code)
      assert.matches("connection slots", outcome.message)
    end)
    for _, hog in ipairs(hogs) do
      hog:close()
    end
    await_recovery()
    app:load(1, "select pg_sleep(600)")
    app:reach { busy = 1 }
    assert.equal("timeout", app:query("select 1").code)
    app:run("call", "close", { timeout = 0 })
  end)
end)

everywhere("when a password changes", function(app)
  it("no query fails, and a wrong one destroys no connection", function()
    server:sql "alter role app password 'first'"
    app:open { url = as_app "first", min = 3, max = 3, acquire_timeout = 20 }
    app:reach { idle = 3 }
    local stop = app:load(4, "select 1")
    server:sql "alter role app password 'second'"
    app:call("configure", { password = "second" })
    eventually(function()
      return app:call("connections")[1].id > 3
    end)
    app:reach { total = 3, closing = 0, connecting = 0 }
    local kept = app:call "connections"
    app:call("configure", { password = "hunter2" })
    local failure = eventually(function()
      return app:run("events", "connect_error")[1]
    end)
    assert.matches("newly configured.*password authentication failed", failure.message)
    app:reach { total = 3 }
    app:await_queries(20)
    local now = app:call "connections"
    assert.is_true(#kept >= 3 and #now >= 3)
    for i, connection in ipairs(now) do
      assert.equal(kept[i] and kept[i].id or connection.id, connection.id)
    end
    local tally = stop()
    assert.same({ ok = tally.ok }, tally)
  end)
end)
