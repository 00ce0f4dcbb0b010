local eventually = require "spec.support.eventually"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local proxy = require "spec.support.proxy"

local database = postgres.shared()
local fails = pools.fails
local unpack = table.unpack or unpack
local PATIENCE = 20

local function notify(channel, payload, where)
  (where or database):sql(("select pg_notify($q$%s$q$, $q$%s$q$)"):format(channel, payload))
end

local function expect(listener, payload)
  local found = assert(listener:wait(PATIENCE))
  assert.equal(payload, found.payload, found.reason)
  return found
end

local function expect_gap(listener, pattern)
  local found = assert(listener:wait(PATIENCE))
  assert.is_true(found.gap)
  assert.matches(pattern, found.reason)
end

local function reach_sessions(count)
  eventually(function()
    assert.equal(count, database:sessions())
  end)
end

describe("a listener", function()
  local open = pools.opener(database)

  after_each(function()
    reach_sessions(0)
  end)

  it("gives each notification once, in order, with its sender", function()
    local pool = open { min = 1, max = 1 }
    local listener = assert(pool:listen("orders", "stock"))
    local pid = pools.value(pool, "select pg_backend_pid()")
    assert(pool:script "notify orders, 'a'; notify other, 'b'; notify stock")
    assert.same({ channel = "orders", payload = "a", pid = pid }, listener:wait(PATIENCE))
    assert.same({ channel = "stock", payload = "", pid = pid }, listener:wait "20s")
    fails("pending", "no notification", listener:wait(0.01))
    fails("pending", "no notification", listener:wait(0))
  end)

  it("takes a channel's name as it is written", function()
    local names = { "Mixed Case", 'a"; select 1; --', "订单", ('"'):rep(63) }
    local listener = assert(open():listen(unpack(names)))
    for _, name in ipairs(names) do
      notify(name, name)
      assert.equal(name, expect(listener, name).channel)
    end
  end)

  it("refuses a bad name, and then adds none of the call's channels", function()
    local listener = assert(open():listen "kept")
    fails("invalid", "1 to 63 bytes, not 64", listener:listen("good", ("x"):rep(64)))
    fails("invalid", "1 to 63 bytes, not 0", listener:listen "")
    fails("invalid", "zero byte", listener:listen "a\0b")
    fails("22021", "UTF8", listener:listen("good", "\255"))
    fails("invalid", "timeout", listener:wait "soon")
    assert.error_matches(function()
      listener:listen(7)
    end, "a channel must be a string")
    notify("good", "unwanted")
    notify("kept", "wanted")
    expect(listener, "wanted")
  end)

  it("has a bound on its channels", function()
    local names = {}
    for i = 1, 1024 do
      names[i] = "c" .. i
    end
    local listener = assert(open({ acquire_timeout = PATIENCE }):listen(unpack(names)))
    fails("invalid", "at most 1024 channels", listener:listen "more")
    notify("c1024", "last")
    expect(listener, "last")
    listener:unlisten()
    assert(listener:listen "more")
  end)

  it("does not count the channels of failed calls toward that bound", function()
    local link = proxy.start(database)
    finally(function()
      link:stop()
    end)
    local pool = open { url = link.url, min = 0, acquire_timeout = PATIENCE, connect_timeout = 60 }
    local listener, names = assert(pool:listen()), {}
    link:freeze()
    assert(pool:configure { acquire_timeout = 0.01 })
    for round = 1, 3 do
      for i = 1, 1024 do
        names[i] = round .. "." .. i
      end
      fails("unavailable", "in time", listener:listen(unpack(names)))
    end
    link:thaw()
    assert(pool:configure { acquire_timeout = PATIENCE })
    assert(listener:listen "a")
    notify("1.1", "unwanted")
    notify("a", "wanted")
    expect(listener, "wanted")
    assert(pool:close())
  end)

  it("joins and leaves channels while it runs", function()
    local listener = assert(open():listen "a")
    assert(listener:listen("b", "a"))
    database:sql "notify b, 'first'; notify a, 'queued'"
    expect(listener, "first")
    listener:unlisten "a"
    database:sql "notify a, 'late'; notify b, 'second'"
    expect(listener, "second")
    for round = 1, 20 do
      listener:unlisten()
      notify("b", "unwanted")
      assert(listener:listen "a")
      notify("a", round)
      expect(listener, tostring(round))
    end
  end)

  it("outlives a shrink, and reports the gap once it is back from a killed backend", function()
    local pool = open { min = 4, max = 4 }
    local listener = assert(pool:listen("a", "b"))
    assert(pool:configure { min = 0, max = 1 })
    reach_sessions(2)
    notify("a", "before")
    expect(listener, "before")
    database:sql [[select pg_terminate_backend(pid) from pg_stat_activity
      where datname = current_database() and query like 'listen%']]
    expect_gap(listener, "administrator command")
    database:sql "notify a, 'one'; notify b, 'two'"
    expect(listener, "one")
    expect(listener, "two")
  end)

  it("notices a frozen link, and ends the backend that it left", function()
    local link = proxy.start(database)
    finally(function()
      link:stop()
    end)
    local pool = open { url = link.url, min = 0, check_after = 0.05, acquire_timeout = PATIENCE }
    local listener = assert(pool:listen "a")
    assert(pool:configure { connect_timeout = 0.5 })
    link:freeze "existing"
    expect_gap(listener, "did not answer")
    assert(pool:configure { connect_timeout = PATIENCE })
    reach_sessions(1)
    notify("a", "after")
    expect(listener, "after")
  end)

  it("waits out a restart, and says meanwhile that it is reconnecting", function()
    local server = postgres.start()
    finally(function()
      server:stop()
    end)
    local pool = open { url = server.url, min = 0 }
    local listener = assert(pool:listen "a")
    server:stop()
    eventually(function()
      fails("pending", "reconnecting: .*refused", listener:wait(0.01))
    end)
    eventually(function()
      fails("unavailable", "refused", pool:with({ acquire_timeout = 0.05 }):listen "b")
    end)
    server:start()
    expect_gap(listener, "lost")
    notify("a", "after", server)
    expect(listener, "after")
  end)

  it("follows the pool to another database", function()
    local other = database:create_database(database.database .. "_moved")
    local pool = open { min = 1, max = 1 }
    local listener = assert(pool:listen "a")
    assert(pool:configure { url = other.url })
    expect_gap(listener, "settings were changed")
    notify("a", "moved", other)
    expect(listener, "moved")
  end)

  it("reports an overflow as one gap, after what it kept", function()
    local listener = assert(open():listen "a")
    database:sql "select count(pg_notify('a', n || repeat(' ', 7900))) from generate_series(1, 2300) n"
    assert(listener:listen "b") -- its reply comes after them all
    local count, found = 0, assert(listener:wait(0))
    while not found.gap do
      count = count + 1
      assert.equal(count, tonumber(found.payload))
      found = assert(listener:wait(0))
    end
    assert.matches("overflowed", found.reason)
    assert.is_true(count > 2000 and count < 2300, count)
    notify("b", "again")
    expect(listener, "again")
  end)

  it("counts toward the pool's limit", function()
    local pool = open { min = 2, max = 2, limit = 2 }
    local first, second = assert(pool:acquire()), assert(pool:acquire())
    fails("timeout", "limit or budget", pool:with({ acquire_timeout = 0.3 }):listen "a")
    first:release()
    second:release()
    local listener = assert(pool:listen "a")
    assert.equal(1, pool:stats().total)
    fails("denied", "limit of 2", pool:listen "b")
    listener:close()
    assert(pool:listen "b"):close()
    pools.reach(pool, { total = 2 })
  end)

  it("ends with close, the collector or its pool", function()
    local pool = open { min = 0 }
    local listener = assert(pool:listen "a")
    assert.is_true(listener:close() and listener:close())
    fails("closed", "owner closed", listener:wait(1))
    fails("closed", "owner closed", listener:listen "b")
    reach_sessions(0)

    coroutine.wrap(function()
      assert(pool:listen "a")
    end)()
    collectgarbage()
    reach_sessions(0)

    listener = assert(pool:listen "a")
    assert(pool:close())
    assert.equal(0, database:sessions())
    fails("closed", "pool was closed", listener:wait(1))
    fails("closed", "is closed", pool:listen "a")
  end)

  if _VERSION == "Lua 5.4" then
    it("closes as a to-be-closed variable", function()
      local listener = load "local listener <close> = (...):listen 'a'; return listener"(open())
      fails("closed", "owner closed", listener:wait(0))
    end)
  end

  it("yields in cqueues, and gives each notification to one reader", function()
    local pool, seen = open(), {}
    local listener = assert(pool:listen "a")
    local function read()
      local found, _, code = listener:wait()
      while found do
        seen[#seen + 1] = tonumber(found.payload)
        if #seen == 50 then
          listener:close()
        end
        found, _, code = listener:wait()
      end
      assert.equal("closed", code)
    end
    pools.together(read, read, function()
      for n = 1, 50 do
        assert(pool:query("select pg_notify('a', $1)", n))
      end
    end)
    for n = 1, 50 do
      assert.equal(n, seen[n])
    end
  end)

  it("stays with the parent over a fork", function()
    local pool = open { min = 0 }
    local listener = assert(pool:listen "a")
    local child = process.fork(function()
      fails("closed", "parent process", listener:wait(1))
      listener:close()
      local own = assert(pool:listen "a")
      notify("a", "from the child")
      expect(own, "from the child")
      assert(pool:close())
    end)
    assert.equal(0, child:wait())
    expect(listener, "from the child")
  end)
end)
