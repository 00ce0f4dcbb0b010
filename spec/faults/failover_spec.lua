local eventually = require "spec.support.eventually"
local everywhere = require "spec.faults.app"
local postgres = require "spec.support.postgres"
local proxies = require "spec.support.proxy"

local first, second = postgres.start(), postgres.start()
first:sql "create table writes (n serial)"
second:sql "create table writes (n serial)"

local WRITE = "insert into writes default values returning inet_server_port()"

local function hosts(a, b, wanted)
  return ("postgresql://postgres@127.0.0.1:%d,127.0.0.1:%d/postgres?sslmode=disable&target_session_attrs=%s"):format(
    a.port,
    b.port,
    wanted
  )
end

everywhere("with several hosts", function(app)
  local function await_writes_on(server)
    eventually(function()
      for _ = 1, 20 do
        assert.equal(server.port, app:value(WRITE))
      end
    end)
  end

  it("writes move on when the first turns read-only", function()
    finally(function()
      first:configure { default_transaction_read_only = "off" }
    end)
    app:open { url = hosts(first, second, "read-write"), min = 3 }
    app:reach { idle = 3 }
    assert.equal("25006", app:run("transaction", WRITE, { read_only = true }).code)
    assert(app:query("set default_transaction_read_only = on").result)
    assert.equal(first.port, app:value(WRITE))
    assert.equal(0, app:stats().closed)
    first:configure { default_transaction_read_only = "on" }
    await_writes_on(second)
    eventually(function()
      return first:sessions() == 0
    end)
    assert.equal(3, app:stats().closed_by.wrong_role)
  end)

  it("a silent first host does not stall the list", function()
    local silent = proxies.start(first)
    silent:silence()
    app:open { url = hosts(silent, second, "any"), min = 1, connect_timeout = 600, acquire_timeout = 20 }
    assert.equal(second.port, app:value(WRITE))
    silent:stop()
  end)

  it("a new URL is tried first, and the old connections then retire one by one", function()
    app:open { url = first.url, min = 4, max = 4, acquire_timeout = 20 }
    app:reach { idle = 4 }
    local stop = app:load(3, "select 1")
    app:call("configure", { url = second.url })
    eventually(function()
      return first:sessions() == 0 and #app:run("events", "disconnect") >= 4
    end)
    local closes, tally = app:run("events", "disconnect"), stop()
    assert.is_true(closes[4].time - closes[1].time > 0.1)
    assert.same({ ok = tally.ok }, tally)
    await_writes_on(second)
  end)

  it("a URL that is withdrawn while it is being tried leaves no connection behind", function()
    local slow = proxies.start(second)
    finally(function()
      slow:stop()
    end)
    app:open { url = first.url, min = 1, max = 4, connect_timeout = 60, acquire_timeout = 20 }
    app:reach { idle = 1 }
    slow:freeze()
    app:call("configure", { url = slow.url })
    app:reach { connecting = 1 }
    eventually(function()
      return slow:stats().accepted == 1
    end)
    app:call("configure", { url = first.url })
    slow:thaw()
    app:reach { opened = 2, connecting = 0 }
    assert.equal(first.port, app:value(WRITE))
    app:reach { total = 1 }
    assert.equal(0, second:sessions())
  end)

  it("writes follow a promotion, and reads find a standby while there is one", function()
    local standby = first:start_standby()
    finally(function()
      standby:stop()
      first:start()
    end)
    app:open { url = hosts(first, standby, "prefer-standby"), min = 1 }
    assert.equal(standby.port, app:value "select inet_server_port()")
    app:finish()
    app:open { url = hosts(first, standby, "read-write"), min = 2 }
    local stop = app:load(3, WRITE)
    await_writes_on(first)
    first:stop "immediate"
    app:reach { down = true }
    standby:sql "select pg_promote()"
    await_writes_on(standby)
    assert.is_nil(stop()["25006"])
  end)
end)
