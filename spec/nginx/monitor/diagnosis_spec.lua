-- The diagnosis and the rows of pools that are really in trouble.
local eventually = require "spec.support.eventually"
local kit = require "spec.nginx.monitor.kit"
local process = require "spec.support.process"
local urls = require "socket.url"

local SLOW = "/query?sql=select+pg_sleep(60)&client="

local function sum(rows, field)
  local total = 0
  for _, row in ipairs(rows) do
    total = total + row[field]
  end
  return total
end

local server

local function says(level, cause, pattern)
  return eventually(function()
    local pool = server:pool()
    assert.matches(pattern, pool.diagnosis.message)
    assert.same({ level, cause }, { pool.diagnosis.level, pool.diagnosis.cause })
    return pool
  end)
end

describe("the diagnosis in nginx", function()
  local pending

  setup(function()
    server = kit.start {
      expected = "cannot record in",
      locations = {
        ["/burst"] = [[
          local held = cistern.get("shop"):acquire()
          cistern.get("shop"):query "select 1"
          return held and held:release()
        ]],
        ["/often"] = "for _ = 1, 1000 do cistern.get('shop'):with({ client = 'reports' }):query 'select 1' end",
        ["/replace"] = [[
          local options = loadstring("return {" .. ngx.req.get_uri_args().options .. "}")()
          options.name, options.url, options.acquire_timeout, options.pipeline = "shop", options.url or url, 60, 1
          assert(cistern.get("shop"):close())
          assert(cistern.pool(options))
        ]],
      },
    }
  end)

  teardown(kit.stop)

  local function start(options)
    pending = {}
    server:text("/replace?options=" .. urls.escape(options))
  end

  local function send(path, count)
    for _ = 1, count do
      pending[#pending + 1] = server:send(path)
    end
  end

  local function cancel_all()
    eventually(function()
      kit.database:sql "select pg_cancel_backend(pid) from pg_stat_activity where datname = current_database() and wait_event = 'PgSleep'"
      local pool = server:pool()
      return pool.busy + pool.waiting == 0
    end)
  end

  after_each(function()
    kit.open_gate()
    cancel_all()
    for _, request in ipairs(pending) do
      request:response()
    end
  end)

  it("is not healthy while statements fail, and says how, without their values", function()
    start "min = 1"
    for _ = 1, 5 do
      server:text "/query?sql=select+'secret'::int"
    end
    local pool = says("critical", "statement", "5 of the latest 5 statements failed.*22P02")
    assert.not_matches("secret", pool.diagnosis.message)
    eventually(function()
      for _ = 1, 20 do
        server:text "/query"
      end
      return server:pool().diagnosis.level == "ok"
    end)
  end)

  it("names the client that holds every connection, though it made nearly every call", function()
    start "min = 8, max = 8"
    send(SLOW .. "reports", 8)
    server:reach { busy = 8 }
    send("/query?client=web", 1)
    says("warning", "client", "the client 'reports' holds 8 of the 8")
  end)

  it("blames nobody for a queue that has just cleared", function()
    start "min = 4, max = 4"
    server:act "pause"
    send("/query?client=web", 6)
    eventually(function()
      return server:pool().oldest_wait > 0.2
    end)
    server:act "resume"
    local seen = eventually(function()
      local pool = server:pool()
      return pool.recent.wait_p99 > 0.1 and pool.diagnosis
    end)
    assert.equal("recovered", seen.cause)
    assert.matches("the queue has cleared", seen.message)
  end)

  it("does not call it a recovery when burst after burst is refused", function()
    start "min = 1, max = 1, max_waiting = 0"
    server:reach { idle = 1 }
    eventually(function()
      server:text "/burst"
      return server:pool().diagnosis.message:find "being refused: they come in bursts"
    end)
  end)

  it("does not blame the database for a statement that was always slow", function()
    start "min = 2, max = 2"
    server:text "/often"
    eventually(function()
      local pool = server:pool()
      send("/query?client=reports&sql=select+pg_sleep(0.1)", 8 - pool.waiting)
      assert.matches("'reports' holds 2 of the 2 .* are slow by nature", pool.diagnosis.message)
      assert.equal("client", pool.diagnosis.cause)
    end)
  end)

  it("names a reserve that lies idle", function()
    start "min = 4, max = 4, clients = { checkout = { reserve = 2 } }"
    send(SLOW, 3)
    says("warning", "reserve", "2 connections are reserved for clients that are not using them")
  end)

  it("names a client's cap, and a rule that refuses", function()
    start "min = 4, max = 4, clients = { batch = { max = 1 }, bot = { deny = true } }"
    send(SLOW .. "batch", 3)
    says("warning", "rule", "'batch' is held to 1 connection by a client rule, with 2 of the 2 waiters")
    cancel_all()
    eventually(function()
      server:text "/query?client=bot"
      assert.matches("a client rule refuses the client 'bot'", server:pool().diagnosis.message)
    end)
  end)

  it("names the room that slow work leaves to quick work", function()
    start "min = 8, max = 8"
    for _ = 1, 20 do
      server:text "/query?client=web"
    end
    send(SLOW .. "reports", 12)
    eventually(function()
      server:text "/query?client=web"
      assert.matches(
        "'reports' holds.*idle connections? %a+ left for quicker work",
        server:pool().diagnosis.message
      )
    end)
  end)

  it("names a budget's share", function()
    start "min = 1, max = 8, budget = { name = 'tight', total = 3 }"
    send(SLOW, 5)
    says("warning", "pool", "share of the budget.* busy in the database for over a second")
  end)

  it("tells of a recording that cannot be written", function()
    start(("record = %q"):format(process.file("plain", "") .. "/night"))
    says("warning", "recording", "^The recording is not being written: .*Not a directory")
  end)

  it("tells of a pause during an outage", function()
    start(("min = 1, url = 'postgres://127.0.0.1:%d/shop'"):format(process.free_port()))
    server:act "pause"
    says("critical", "database", "cannot be reached.*paused")
    server:act "resume"
  end)

  it("has rows that add up to the busy figure, with unnamed callers and long names", function()
    start "min = 50, max = 50"
    local long, wide = ("n"):rep(63), ("x"):rep(70)
    kit.close_gate()
    send("/query?sql=select+from+gate", 2)
    for index = 1, 40 do
      send(("/query?sql=select+1+as+n%d+from+gate"):format(index), 1)
    end
    for _, ending in ipairs { "a", "b" } do
      send("/query?sql=select+from+gate&client=" .. long .. ending, 1)
      send("/query?sql=select+from+gate+" .. wide .. ending, 1)
    end
    -- A connection is busy while it is checked, before its caller has it.
    local pool = eventually(function()
      local found = server:pool()
      assert.same({ 46, 46, 46 }, { found.busy, sum(found.clients, "busy"), sum(found.kinds, "busy") })
      return found
    end)
    assert.same(
      { "", 44, long, 2 },
      { pool.clients[1].name, pool.clients[1].busy, pool.clients[2].name, pool.clients[2].busy }
    )
    assert.same(
      { 0, 0, 46 },
      { pool.unlisted.clients.busy, pool.unlisted.kinds.busy, pool.unlisted.keys.busy }
    )
    assert.equal(2, server:act("kill", "client=" .. long).killed)
  end)
end)
