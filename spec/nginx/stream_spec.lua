-- The stream block, beside an http block that has a pool of the same name. The collector is stopped.

local cjson = require "cjson"
local eventually = require "spec.support.eventually"
local files = require "spec.support.files"
local http = require "spec.support.http"
local kit = require "spec.nginx.kit"
local paths = require "spec.support.paths"
local process = require "spec.support.process"
local scenarios = require "spec.loops.scenarios"

local it = kit.needing(it, pending, "stream")

local MAKE_POOL =
  "assert(cistern.pool { name = 'shop', url = url, min = 1, max = %d, acquire_timeout = 60 }) "
local START = "assert(cistern.start()) collectgarbage 'stop' "
local COUNT = "reply(assert(cistern.get('shop'):query 'select count(*)::int as n from notes')[1].n)"
local AT_GATE = "reply(assert(cistern.get('shop'):query 'select count(*)::int + 1 as n from gate')[1].n)"
local TRY = "require('spec.nginx.try').try '%s'"
local WORKED = { "worked", "worked", "worked" }

-- The client's first line names a holder, and its second says to go on.
local HOLD = [[
  local socket, holders = ngx.req.socket(true), require "spec.nginx.holders"
  local holder = holders[socket:receive()] ]]
local IN_THREAD = HOLD .. "local thread = ngx.thread.spawn(holder, holders.linger) socket:receive() "

local server

local function start(stream, options)
  options = options or {}
  options.init, options.init_worker =
    MAKE_POOL:format(1) .. (options.init or ""), options.init_worker or START
  options.stream, options.expected = stream, "on purpose"
  stream.init = MAKE_POOL:format(stream.max or 1) .. (stream.init or "")
  stream.init_worker = stream.init_worker or START
  stream.sessions = stream.sessions or {}
  stream.sessions.count = COUNT
  stream.sessions.stats = "reply(cistern.get('shop'):stats())"
  stream.sessions.outcomes = "reply(require('spec.nginx.try').outcomes)"
  server = kit.start(options)
end

local function ask(name)
  return kit.hear(server:dial(name))
end

local function say(name, line)
  local client = server:dial(name)
  assert(client:send(line .. "\n"))
  return client
end

local function outcomes(name)
  return eventually(function()
    return ask("outcomes")[name]
  end)
end

local function await_stats(expected)
  eventually(function()
    local stats = ask "stats"
    for name, value in pairs(expected) do
      assert.equal(value, stats[name], name)
    end
  end)
end

describe("in the stream block, a query", function()
  after_each(kit.stop)

  for place, stream in pairs {
    init = { init = TRY:format "init" },
    init_worker = { init_worker = TRY:format "init_worker" },
    timer = { init_worker = ("ngx.timer.at(0, function() %s end)"):format(TRY:format "timer") },
    content = { sessions = { visit = TRY:format "content" } },
    coroutine = { sessions = { visit = "coroutine.wrap(require('spec.nginx.try').try) 'coroutine'" } },
    preread = { servers = { visit = ("preread_by_lua_block { %s } return 1;"):format(TRY:format "preread") } },
  } do
    it("works in " .. place, function()
      start(stream)
      local client = server.ports.visit and server:dial "visit"
      assert.same(WORKED, outcomes(place))
      assert.equal(2, ask "count")
      return client and client:close()
    end)
  end

  for phase, stream in pairs {
    log = { servers = { visit = ("return 1; log_by_lua_block { %s }"):format(TRY:format "log") } },
    balancer = {
      directives = ("upstream nowhere { server 127.0.0.1:1; balancer_by_lua_block { %s error 'on purpose' } }"):format(
        TRY:format "balancer"
      ),
      servers = { visit = "proxy_pass nowhere;" },
    },
  } do
    it("is refused in " .. phase, function()
      start(stream)
      server:dial("visit"):receive "*a"
      for index = 1, 3 do
        assert.matches("^invalid: .*" .. phase, outcomes(phase)[index])
      end
      assert.equal(0, ask "count")
    end)
  end

  it("is refused in a coroutine that nginx did not make", function()
    start {
      init = [[package.loaded.early = coroutine.wrap(function() return cistern.get("shop"):query "select 1" end)]],
      sessions = { visit = "reply { select(2, require 'early'()) }" },
    }
    assert.equal("invalid", ask("visit")[2])
  end)

  it("works as the manual shows", function()
    local ports, example = {}, files.read(paths.root .. "/docs/nginx.md"):match "```nginx\nstream {(.-)}\n```"
    example = example:gsub("listen 7000", "listen 127.0.0.1:7000"):gsub("700%d", function(port)
      ports[port] = ports[port] or process.free_port()
      return ports[port]
    end)
    kit.database:sql "create table banned (address inet)"
    local behind = ("server { listen 127.0.0.1:%d; return 1; }"):format(ports["7001"])
    server = kit.start { stream = { directives = example .. behind } }
    server.ports.front = ports["7000"]
    assert.equal(1, ask "front")
    kit.database:sql "insert into banned values ('127.0.0.1')"
    assert.is_nil(server:dial("front"):receive(1))
    assert.equal(200, http.request(("http://127.0.0.1:%d/metrics"):format(ports["7002"])).status)
  end)

  it("waits for credentials that a timer fetches, and is traced in its session", function()
    start {
      init_worker = "",
      sessions = {
        visit = [[
          local pool = assert(cistern.pool {
            url = url,
            credentials = function() ngx.sleep(0.01) package.loaded.fetched = ngx.get_phase() return { password = "word" } end,
            trace = function(span) ngx.ctx.sql = span.sql end,
          })
          assert(pool:query "select 1")
          reply { package.loaded.fetched, ngx.ctx.sql }]],
      },
    }
    assert.same({ "timer", "select 1" }, ask "visit")
  end)

  it("works with no http block", function()
    start({ sessions = { visit = TRY:format "content" .. " reply(true)" } }, { http = false })
    ask "visit"
    assert.same(WORKED, outcomes "content")
  end)

  it("works with the code cache off", function()
    start { directives = "lua_code_cache off;", init_worker = "" }
    server.options.expected = "lua_code_cache is off"
    for _ = 1, 3 do
      assert.equal(0, ask "count")
    end
  end)

  it("can go on with a lease from preread, which is no leak if the log phase releases it", function()
    start {
      servers = {
        visit = [[
          preread_by_lua_block {
            ngx.ctx.conn = assert(require("cistern").get("shop"):acquire())
            assert(ngx.ctx.conn:script "begin; insert into notes values (1)")
          }
          content_by_lua_block { ngx.print(assert(ngx.ctx.conn:query "commit") and 1) }
          log_by_lua_block { ngx.ctx.conn:release() }]],
      },
    }
    ask "visit"
    assert.equal(1, ask "count")
    await_stats { busy = 0, leaks = 0 }
  end)

  it("finds the transaction that preread abandoned rolled back", function()
    start {
      servers = {
        visit = [[
          preread_by_lua_block { require("spec.nginx.holders").transaction(function() ngx.exit(ngx.OK) end) }
          content_by_lua_block { ngx.print(#assert(require("cistern").get("shop"):query "select from notes")) }]],
      },
    }
    assert.equal(0, ask "visit")
  end)

  it("is told that it waits on itself", function()
    start {
      sessions = {
        visit = [[
          local pool = cistern.get("shop"):with { max_hold = false }
          pool:transaction(function() reply((select(2, pool:query "select 1"))) end)]],
      },
    }
    assert.matches("waits on itself", ask "visit")
  end)

  it("does not wait for a lock that the http block's init_worker left", function()
    local lock = "assert(assert(cistern.get('shop'):acquire()):script 'begin; lock table notes') " .. START
    start({ init_worker = lock }, { init_worker = lock })
    assert.equal(0, ask "count")
  end)
end)

describe("the stream block rolls back and frees the connection", function()
  before_each(function()
    start {
      directives = "lua_check_client_abort on;",
      sessions = {
        hold = HOLD .. "holder(holders.linger)",
        kill = IN_THREAD .. "assert(ngx.thread.kill(thread)) socket:receive()",
        ["sibling-exit"] = IN_THREAD .. "ngx.exit(200)",
        ["return"] = HOLD .. "holder(function() end)",
        exit = HOLD .. "holder(function() ngx.exit(403) end)",
        error = HOLD .. "holder(function() error 'on purpose' end)",
        timer = HOLD .. "ngx.timer.at(0, function() holder(function() end) end)",
      },
    }
    kit.close_gate()
  end)
  after_each(kit.stop)

  -- The gate is still closed, so a statement can only have ended by being cancelled.
  local function check_recovered()
    await_stats { busy = 0, waiting = 0, idle = 1 }
    kit.await_sessions(0, "state <> 'idle'")
    kit.open_gate()
    assert.equal(0, ask "count")
  end

  for holder, condition in pairs(kit.HOLDING) do
    it("when the client hangs up on a " .. holder, function()
      local client = say("hold", holder)
      kit.await_sessions(1, condition)
      local queued = say("hold", holder)
      await_stats { waiting = 1 }
      queued:close()
      await_stats { waiting = 0, busy = 1 }
      client:close()
      check_recovered()
    end)

    for _, ending in ipairs { "sibling-exit", holder ~= "lease" and "kill" or nil } do
      it(("when a %s ends a thread with a %s"):format(ending, holder), function()
        local client = say(ending, holder)
        kit.await_sessions(1, condition)
        assert(client:send "go\n")
        check_recovered()
        client:close()
      end)
    end
  end

  for _, ending in ipairs { "return", "exit", "error", "timer" } do
    it("that is still held at the end by " .. ending, function()
      local client = say(ending, "lease")
      await_stats { leaks = 1 }
      check_recovered()
      client:close()
    end)
  end
end)

describe("with both blocks, nginx", function()
  after_each(kit.stop)

  it("answers each from its own pool of one name, at once", function()
    start({ max = 3, sessions = { visit = AT_GATE } }, { locations = { ["/"] = AT_GATE } })
    kit.close_gate()
    local sessions, requests = {}, {}
    for n = 1, 20 do
      sessions[n], requests[n] = server:dial "visit", server:send "/"
    end
    await_stats { busy = 3, waiting = 17 }
    kit.await_stats { busy = 1, waiting = 19 }
    kit.open_gate()
    for n = 1, 20 do
      assert.same({ 1, "1" }, { kit.hear(sessions[n]), requests[n]:response().body })
    end
  end)

  -- Which of the two Lua states watches for the worker's end depends on whose timer is first.
  it("finishes the work of both in an old worker, runs the hooks of both, and lets it exit", function()
    local hook =
      [[cistern.get("shop"):on("notice", function() ngx.log(ngx.NOTICE, "hook in ", ngx.config.subsystem) end)]]
    local late = [[
      while not ngx.worker.exiting() do ngx.sleep(0.01) end
      ngx.sleep(0.2)
      cistern.get("shop"):query "do 'begin perform from gate; raise notice ''late''; end'"
      reply(1)]]
    start(
      { init = hook, sessions = { visit = "ngx.log(ngx.NOTICE, 'session began') " .. late } },
      { init = hook, locations = { ["/"] = "ngx.log(ngx.NOTICE, 'request began') " .. late } }
    )
    kit.close_gate()
    local session, request, old = server:dial "visit", server:send "/", server:workers()[1]
    eventually(function()
      return server:log():find "session began" and server:log():find "request began"
    end)
    server:reload()
    kit.await_at_gate(2)
    kit.open_gate()
    assert.same({ 1, "1" }, { kit.hear(session), request:response().body })
    eventually(function()
      return server:log():find("worker process " .. old .. " exited with code 0")
    end)
    assert.matches("hook in http", server:log())
    assert.matches("hook in stream", server:log())
    assert.equal(0, ask "count")
  end)

  describe("has a monitor for each", function()
    local SERVE = "require('cistern.monitor').serve()"

    local function monitor(path, request)
      request = request or {}
      request.url = ("http://127.0.0.1:%d/%s"):format(server.ports.monitor, path)
      return http.request(request)
    end

    before_each(function()
      start({
        max = 3,
        directives = "lua_shared_dict cistern_stream 1m;",
        init = "require('cistern.monitor').configure { token = 'word' }",
        sessions = { monitor = SERVE },
      }, { workers = 2, http = "lua_shared_dict cistern 1m;", locations = { ["/status"] = SERVE } })
    end)

    it("that adds up its workers, and steers only its own pools", function()
      local pause = { method = "POST", body = '{"pool":"shop"}', headers = { Authorization = "Bearer word" } }
      eventually(function()
        assert.equal(6, cjson.decode(monitor("status").body).pools[1].max)
        assert.equal(2, server:json("/status").pools[1].max)
      end)
      assert.matches("cistern_", monitor("metrics").body)
      assert.equal(401, monitor("pause", { method = "POST", body = pause.body }).status)
      assert.equal(200, monitor("pause", pause).status)
      assert.is_true(ask("stats").paused)
      assert.is_false(server:json("/stats").paused)
    end)

    it("that refuses what is no HTTP request, or too large", function()
      for text, status in pairs {
        ["hello\r\n\r\n"] = 400,
        ["GET /" .. ("a"):rep(16400)] = 400,
        ["POST /pause HTTP/1.1\r\nContent-Length: -1\r\n\r\n"] = 400,
        ["POST /pause HTTP/1.1\r\nAuthorization: Bearer word\r\nContent-Length: 99999999\r\n\r\n"] = 413,
      } do
        local client = server:dial "monitor"
        assert(client:send(text))
        assert.matches("^HTTP/1.1 " .. status, assert(client:receive()))
        client:close()
      end
    end)
  end)
end)

describe("in a session, a pool", function()
  lazy_setup(function()
    local visit = ([[
      local index = tonumber(ngx.req.socket(true):receive())
      reply { require "spec.nginx.scenario"(index, cjson.decode(%q)) }]]):format(
      cjson.encode(kit.database:address())
    )
    server = kit.start {
      test_modules = true,
      expected = "a hook that fails on purpose",
      stream = { sessions = { visit = visit } },
    }
  end)
  lazy_teardown(kit.stop)

  for index, scenario in ipairs(scenarios) do
    it(scenario.name, function()
      assert.same({ true }, kit.hear(say("visit", index)))
    end)
  end
end)
