local cistern = require "cistern"
local cluster = require "spec.replicas.cluster"
local eventually = require "spec.support.eventually"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local proxies = require "spec.support.proxy"

local primary, first, second = cluster.primary, cluster.standbys[1], cluster.standbys[2]
local WHERE, await, await_read = cluster.WHERE, cluster.await, cluster.await_read
local fails, value = pools.fails, pools.value

local next_note = 0
local function write(source)
  next_note = next_note + 1
  assert(source:query("insert into notes values ($1)", next_note))
  return next_note
end

local function has_note(source, n)
  return value(source, "select count(*) from notes where n = $1", n) == 1
end

describe("a pool with replicas", function()
  local open_pool = pools.opener(primary)
  after_each(cluster.restore)

  -- Gives it once its replicas have all that the process has written, and a read_only view.
  local function open(options, servers)
    options = options or {}
    options.replicas, options.acquire_timeout = options.replicas or cluster.urls, 30
    local pool = open_pool(options)
    local view = assert(pool:with { read_only = true })
    for _, server in ipairs(servers or cluster.standbys) do
      await_read(view, server)
    end
    return pool, view
  end

  it("sends them every kind of call of a read_only view, and nothing else", function()
    local pool, view = open()
    local function port_of(rows)
      return rows[1].inet_server_port
    end
    for source, is_replica in pairs { [view] = true, [pool] = false } do
      local conn, streamed = assert(source:acquire()), {}
      for row in assert(source:stream(WHERE)) do
        streamed[1] = row
      end
      for way, port in pairs {
        query = value(source, WHERE),
        checked = value(source, WHERE .. " where $1::numeric > 0", 0.5),
        script = port_of(assert(source:script(WHERE))),
        prepared = port_of(assert(source:prepare(WHERE):query())),
        atomic = port_of(assert(source:atomic { { WHERE } })[1]),
        transaction = source:transaction({ read_only = true }, function(inner)
          return value(inner, WHERE)
        end),
        lease = value(conn, WHERE),
        stream = port_of(streamed),
      } do
        assert.equal(is_replica, port ~= primary.port, way)
      end
      conn:release()
      await_read(view, first)
      await_read(view, second)
    end
    assert.equal(primary.port, value(view:with { read_only = false }, WHERE))
  end)

  it("picks the least busy", function()
    local _, view = open()
    local conn = assert(view:acquire())
    local busy = value(conn, WHERE)
    for _ = 1, 6 do
      assert.equal(first.port + second.port - busy, value(view, WHERE))
    end
    conn:release()
  end)

  it("passes over one that lags, falls back on the primary, and takes them back", function()
    local pool, view = open { max_replica_lag = 0.5 }
    local events = {}
    pool:on("replica", function(event)
      events[event.replica .. " " .. event.state] = true
    end)
    cluster.hold_back(first)
    primary:sql "update notes set n = 0 where n = 0"
    assert.is_true(await(pool, "lagging serving")[1].lag > 0)
    cluster.hold_back(second)
    primary:sql "update notes set n = 0 where n = 0"
    await(pool, "lagging lagging")
    assert.equal(primary.port, value(view, WHERE))
    cluster.restore()
    await_read(view, first)
    await_read(view, second)
    assert.is_true(events[("127.0.0.1:%d lagging"):format(first.port)])
  end)

  describe("that are held back", function()
    local pool, view

    before_each(function()
      pool, view = open { max_replica_lag = false }
      cluster.hold_back(first)
      cluster.hold_back(second)
    end)

    it("shows a script its writes, however they were committed", function()
      for _, commit in ipairs {
        write,
        function()
          return pool:transaction(write)
        end,
        function()
          return write(pool:with { settings = { synchronous_commit = "off" } })
        end,
      } do
        assert.is_true(has_note(view, commit(pool)))
        cluster.let_go(first)
        await_read(view, first)
        assert.is_true(has_note(view, next_note))
        cluster.hold_back(first)
      end
    end)

    it("shows a cqueues task its own, and leaves the others on the replicas", function()
      local note
      pools.together(function()
        note = write(pool)
        assert.is_true(has_note(view, note))
      end)
      pools.together(function()
        assert.is_false(has_note(view, note))
      end)
      note = write(pool)
      pools.together(function()
        assert.is_true(has_note(view, note))
      end)
    end)

    it("shows a request what its worker task wrote, and a task what the request did", function()
      local workers = assert(cistern.workers { min = 0, max = 1 })
      finally(function()
        workers:close()
      end)
      local function in_task(source, sql)
        return assert(assert(workers:submit("spec.replicas.task", "query", source, sql)):wait(30))
      end
      pools.together(function()
        assert.equal(1, in_task(view, "select count(*) from notes where n = " .. write(pool)).count)
      end)
      pools.together(function()
        assert.is_true(has_note(view, in_task(pool, "insert into notes values (-1) returning n").n))
      end)
    end)
  end)

  it("sends a read that one of them lost elsewhere, and takes that one back", function()
    local pool, view = open { min = 0 }
    local gate, ports =
      "select inet_server_port() from pg_sleep(case when inet_server_port() = $1 then 60 end)", {}
    local readers = {
      function()
        return value(view, gate, first.port)
      end,
      function()
        return value(view, gate .. " where $2::numeric > 0", first.port, 0.5)
      end,
      function()
        return assert(view:stream(gate, first.port))().inet_server_port
      end,
      function()
        return view:transaction({ retry = true }, function(conn)
          local rows, message = conn:query(gate, first.port)
          return rows and rows[1].inet_server_port, message
        end)
      end,
    }
    local other = pool:replicas()[2].pool
    other:pause()
    pools.many(#readers + 1, function(i)
      if readers[i] then
        ports[i] = readers[i]()
        return
      end
      eventually(function()
        return first:sessions "wait_event = 'PgSleep'" == #readers
      end, { sleep = cistern.sleep })
      other:resume()
      first:stop "immediate"
    end)
    collectgarbage()
    for i in ipairs(readers) do
      assert.is_true(ports[i] == second.port or ports[i] == primary.port, i)
    end
    local down = await(pool, "down serving")[1]
    assert.is_true(down.resent > 0 and down.reason ~= nil and down.lag == nil)
    first:start()
    await_read(view, first)
  end)

  it("does so for one that falls silent", function()
    local proxy = proxies.start(first)
    finally(function()
      proxy:stop()
    end)
    local pool, view = open({ replicas = { cluster.url_of(proxy) } }, { first })
    proxy:freeze()
    assert.equal(primary.port, value(view, WHERE))
    await(pool, "down")
    proxy:thaw()
    await_read(view, first)
  end)

  it("asks the primary what a standby cannot answer", function()
    primary:sql "create unlogged table scratch as select 7 as n"
    local pool, view = open()
    eventually(function()
      return first:value "select to_regclass('scratch')" and second:value "select to_regclass('scratch')"
    end)
    assert.equal(7, value(view, "select n from scratch"))
    fails("22012", "division", view:query "select 1 / 0")
    local replicas = await(pool, "serving serving")
    assert.equal(1, replicas[1].resent + replicas[2].resent)
    local function read(conn)
      return conn:query "select n from scratch"
    end
    for _, how in ipairs {
      function()
        local stream = assert(view:stream "select n from scratch")
        return { stream(), stream() }
      end,
      function()
        return view:transaction({ retry = true }, read)
      end,
      function()
        return view:transaction({ isolation = "serializable" }, read)
      end,
    } do
      await_read(view, first)
      assert.equal(7, assert(how())[1].n)
    end
  end)

  it("goes on reading while the primary is down", function()
    primary:sql "create type mood as enum ('calm')"
    local proxy = proxies.start(primary)
    local pool, view = open { url = proxy.url, max_replica_lag = 1 }
    proxy:stop()
    pools.reach(pool, { down = true })
    cistern.sleep(1.2)
    await_read(view, first)
    assert.same({ "calm" }, value(view, "select array['calm'::mood]"))
  end)

  it("keeps using them while the primary's pool is full", function()
    local pool, view = open { max = 1, limit = 1, max_replica_lag = 0.8 }
    local conn = assert(pool:acquire())
    cistern.sleep(1)
    await_read(view, first)
    conn:release()
  end)

  it(
    "sends them only the plain reads of the pgmoon adapter, which keeps a connection for anything else",
    function()
      local pool, view = open { max_replica_lag = false }
      local pg = require("cistern.pgmoon").new { pool = view }
      assert(pg:connect())
      eventually(function()
        local before = pool:replicas()[1].queries
        return assert(pg:query "select n from notes where n = 0")[1] and pool:replicas()[1].queries > before
      end)
      assert(pg:query "set search_path = public")
      cluster.hold_back(first)
      cluster.hold_back(second)
      assert.equal(1, #assert(pg:query("select n from notes where n = " .. write(pool))))
      pg:keepalive()
    end
  )

  it("does not use one that stayed with the old primary, however far behind it is", function()
    local promoted = primary:start_standby()
    finally(function()
      promoted:stop()
    end)
    local pool, view = open({ replicas = { cluster.urls[1] } }, { first })
    promoted:sql "select pg_promote()"
    promoted:sql "create table filler as select generate_series(1, 100000)"
    assert(pool:configure { url = promoted.url })
    assert.matches("timeline", await(pool, "down")[1].reason)
    assert.equal(promoted.port, value(view, WHERE))
  end)

  it("uses no server that is not a standby of this database", function()
    local stranger = postgres.shared()
    local urls = { cluster.url_of(primary), cluster.urls[1] .. "/template1" }
    local pool, view = open({ replicas = urls }, {})
    local replicas = await(pool, "down down")
    assert.matches("not a standby", replicas[1].reason)
    assert.matches("another database", replicas[2].reason)
    assert.equal(primary.port, value(view, WHERE))
    local other = open({ url = stranger.url, replicas = { first.url } }, {})
    assert.matches("another server", await(other, "down")[1].reason)
  end)

  it("gives each its own size, and follows configure", function()
    local pool, view =
      open { max = 5, replicas = { { url = cluster.urls[1], min = 1, max = 3 }, cluster.urls[2] } }
    local replicas = pool:replicas()
    assert.same({ 1, 3, 2, 5 }, { replicas[1].min, replicas[1].max, replicas[2].min, replicas[2].max })
    assert(pool:configure { max = 7, init_sql = "set app.mark = 'set'", replicas = { cluster.urls[2] } })
    assert.same({ 7, "127.0.0.1:" .. second.port }, { pool:replicas()[1].max, pool:replicas()[1].name })
    eventually(function()
      return first:sessions() == 0 and value(view, "select current_setting('app.mark', true)") == "set"
    end)
    await_read(view, second)
    assert(pool:configure { replicas = false })
    assert.same({ {}, primary.port }, { pool:replicas(), value(view, WHERE) })
    assert(pool:configure { replicas = cluster.urls })
    await_read(view, first)
    assert(pool:close())
    eventually(function()
      return first:sessions() + second:sessions() == 0
    end)
  end)

  it("refuses a wrong list whole, and shows no password", function()
    local pool = open()
    for pattern, replicas in pairs {
      ["must be a list"] = { cluster.urls[1], max = 3 },
      ["replica 2 needs one URL"] = { cluster.urls[1], { max = 3 } },
      ["listed twice"] = { cluster.urls[1], cluster.urls[1] },
      ["names no host"] = { "postgresql://app:hunter2@/shop" },
      ["replica 1: .*min"] = { { url = cluster.urls[1], min = 9, max = 3 } },
      ["replica 1: "] = { "postgresql://app:hunter2@127.0.0.1:port?x" },
    } do
      local ok, message, code = pool:configure { max = 3, replicas = replicas }
      fails("invalid", pattern, ok, message, code)
      assert.not_matches("hunter2", message)
    end
    assert.same({ 10, 2 }, { pool:stats().max, #pool:replicas() })
  end)

  it("logs in to them with the primary's credentials, as they change", function()
    local password = "one"
    primary:sql "create role reader login password 'one'"
    local function credentials()
      return { user = "reader", password = password }
    end
    local _, view = open { credentials = credentials }
    assert.equal("reader", value(view, "select current_user"))
    password = "two"
    primary:sql "alter role reader password 'two'"
    first:restart()
    await_read(view, first)
  end)

  it("pauses them with the primary, and kills a client on them too", function()
    local pool, view = open()
    local conn = assert(view:with({ client = "reports" }):acquire())
    assert.equal(1, pool:kill { client = "reports" })
    fails("cancelled", "killed", conn:query(WHERE))
    conn:release()
    pool:pause()
    fails("timeout", "paused", view:with({ acquire_timeout = 0.05 }):query(WHERE))
  end)

  it("lets a policy see their lag, and size each", function()
    local policy = process.file(
      "replicas.lua",
      [[return function(s)
        local sizes = { ["*"] = { max = 6 } }
        for _, replica in ipairs(s.replicas) do
          sizes[replica.name] = replica.lag > 0.3 and { min = 0, max = 1 } or nil
        end
        return { max = 3, max_waiting = 77, replicas = sizes }
      end]]
    )
    local pool = open { policy = policy, policy_interval = 0.05 }
    cluster.hold_back(second)
    primary:sql "update notes set n = 0 where n = 0"
    eventually(function()
      local replicas = pool:replicas()
      assert.same(
        { 3, 6, 1, 77 },
        { pool:stats().max, replicas[1].max, replicas[2].max, replicas[2].max_waiting }
      )
    end)
    assert(pool:configure { policy = false })
    eventually(function()
      return pool:replicas()[2].max == 10
    end)
  end)
end)
