local browser = require "spec.support.browser"
local cluster = require "spec.replicas.cluster"
local eventually = require "spec.support.eventually"
local kit = require "spec.nginx.monitor.kit"
local metrics = require "spec.support.metrics"

local primary, first, second = cluster.primary, cluster.standbys[1], cluster.standbys[2]

primary:sql "create table orders (id serial primary key)"

local READER = [[
  local pool = cistern.get "shop"
  local view = pool:with { read_only = true }
  local function find(id)
    return assert(view:query("select count(*) = 1 as found, inet_server_port() as port from orders where id = $1", id))[1]
  end
  local function order()
    return assert(pool:query "insert into orders default values returning id")[1].id
  end
]]

-- Each client is a run of requests, of which every fourth writes and then reads that.
local LOAD = [[
  local tally = ngx.shared.tally
  local function client()
    local peer, ends = ngx.socket.tcp(), ngx.now() + 120
    assert(peer:connect("127.0.0.1", tonumber(ngx.var.server_port)))
    for i = 1, math.huge do
      if tally:get "stop" or ngx.now() > ends then return end
      assert(peer:send(("GET /%s HTTP/1.1\r\nHost: a\r\n\r\n"):format(i % 4 == 0 and "order" or "read")))
      local status = assert(peer:receiveuntil "\r\n\r\n"()):match " (%d+)"
      tally:incr("status" .. status, 1, 0)
      assert(status == "204")
      ngx.sleep(0.005)
    end
  end
  local threads = {}
  for i = 1, 16 do threads[i] = ngx.thread.spawn(client) end
  for _, thread in ipairs(threads) do assert(ngx.thread.wait(thread)) end
]]

describe("replicas in nginx", function()
  local server

  local function start(lag)
    server = kit.start {
      url = primary.url,
      workers = 2,
      http = "lua_shared_dict cistern 4m; lua_shared_dict tally 1m; client_header_timeout 1s; keepalive_requests 1000000;",
      pool = ("acquire_timeout = 30, max_replica_lag = %s, replicas = { %q, %q }"):format(
        lag,
        cluster.urls[1],
        cluster.urls[2]
      ),
      locations = {
        ["/read"] = READER .. "ngx.shared.tally:incr(tostring(find(1).port), 1, 0) ngx.exit(204)",
        ["/order"] = READER
          .. "ngx.shared.tally:incr(find(order()).found and 'own' or 'missed', 1, 0) ngx.exit(204)",
        ["/load"] = LOAD,
        ["/stop"] = "ngx.shared.tally:set('stop', true)",
        ["/tally"] = "reply(ngx.shared.tally:get(ngx.var.arg_key) or 0)",
        ["/find"] = READER .. "reply(find(tonumber(ngx.var.arg_id)))",
        ["/thread"] = READER .. "reply(find(select(2, ngx.thread.wait(ngx.thread.spawn(order)))))",
        ["/capture"] = READER .. "ngx.print(ngx.location.capture('/find?id=' .. order()).body)",
        ["/timer"] = READER .. [[
          local id, found = order(), nil
          ngx.timer.at(0, function() found = find(id) end)
          repeat ngx.sleep(0.005) until found
          reply(found)]],
      },
    }
  end

  local function tally(key)
    return server:json("/tally?key=" .. key)
  end

  local function await_reads(by)
    local before = tally(by.port)
    eventually(function()
      return tally(by.port) > before + 50
    end)
  end

  local function await_servers(states)
    return eventually(function()
      local pool, found = server:pool(), {}
      for i, row in ipairs(pool.servers) do
        found[i] = row.state
      end
      assert.equal(states, table.concat(found, " "))
      return pool
    end)
  end

  after_each(function()
    cluster.restore()
    kit.stop()
    eventually(function()
      return primary:sessions() + first:sessions() + second:sessions() == 0
    end)
  end)

  it("fail no read and hide no request's own write, as one stops, the other lags, and both return", function()
    start(0.5)
    eventually(function()
      return first:value "select to_regclass('orders')" and second:value "select to_regclass('orders')"
    end)
    local load = server:send "/load"
    await_reads(first)
    await_reads(second)
    first:stop "immediate"
    await_reads(second)
    cluster.hold_back(second)
    await_servers "serving down lagging"
    await_reads(primary)
    cluster.restore()
    await_reads(first)
    await_reads(second)
    second:stop "fast"
    await_reads(first)
    server:text "/stop"
    assert.equal(200, load:response().status)
    assert.same({ 0, 0 }, { tally "missed", tally "status500" })
    assert.is_true(tally "own" > 50)
  end)

  it(
    "show a request's writes to its threads, subrequests and timers, and leave others on the replicas",
    function()
      start(false)
      await_servers "serving serving serving"
      cluster.hold_back(first)
      cluster.hold_back(second)
      for _, path in ipairs { "/thread", "/capture", "/timer" } do
        assert.same({ found = true, port = primary.port }, server:json(path))
      end
      assert.is_false(server:json("/find?id=" .. primary:value "select max(id) from orders").found)
    end
  )

  it("have their own metrics, actions and rows in the console", function()
    start(5)
    await_servers "serving serving serving"
    assert.equal(200, select(2, server:act("override", "pool=shop/replica2&max=3&duration=1m")))
    assert.equal("shop", server:act("override", "max=4&duration=1m").pool)
    first:stop()
    local pool = await_servers "serving down serving"
    assert.same({ "replica", "warning" }, { pool.diagnosis.cause, pool.diagnosis.level })
    assert.same({ 8, 20, 6 }, { pool.servers[1].max, pool.servers[2].max, pool.servers[3].max })
    assert.equal("up", server:json("/cistern/ready").database)

    local text = server:text "/cistern/metrics"
    metrics.check(text)
    local samples = metrics.parse(text)
    assert.equal(0, samples['replica_serving{pool="shop/replica1"}'])
    assert.equal(1, samples['replica_serving{pool="shop/replica2"}'])
    assert.is_number(samples['replica_lag_seconds{pool="shop/replica2"}'])
    assert.equal(6, samples['max_connections{pool="shop/replica2"}'])
    assert.not_matches("127%.0%.0%.1", text .. server:text "/cistern/status")

    local page = browser.start()
    finally(function()
      page:stop()
    end)
    page:open(server.url .. "/cistern/")
    page:await("#servers", "shop%s+primary%s+serving.*shop/replica1.*down.*shop/replica2.*serving")
    assert.same({}, page:problems())
  end)
end)
