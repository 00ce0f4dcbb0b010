local cjson = require "cjson"
local eventually = require "spec.support.eventually"
local http = require "spec.support.http"
local kit = require "spec.nginx.kit"
local lfs = require "lfs"
local process = require "spec.support.process"
local proxies = require "spec.support.proxy"

local MAKE_POOL = "assert(cistern.pool { name = 'shop', url = url, min = 2, max = 2 })"
local BACKEND = "reply(assert(cistern.get('shop'):query 'select pg_backend_pid() as pid')[1].pid)"
local ECHO = [[
  local sql = "select $1::int as n, count(*) from gate"
  reply(assert(cistern.get("shop"):query(sql, ngx.var.arg_n))[1].n)]]

local function echo_requests(server, count)
  local requests = {}
  for n = 1, count do
    requests[n] = server.url .. "/echo?n=" .. n
  end
  return requests
end

local function check_echoes(responses)
  for n, response in ipairs(responses) do
    assert.same({ 200, tostring(n) }, { response.status, response.body })
  end
end

describe("nginx", function()
  after_each(kit.stop)

  local places = {
    init_by_lua = { init = MAKE_POOL, locations = { ["/"] = BACKEND } },
    init_worker_by_lua = { init_worker = MAKE_POOL, locations = { ["/"] = BACKEND } },
    ["a module that a request loads"] = { locations = { ["/"] = "require 'db' " .. BACKEND } },
    ["a module that the master loads"] = { init = "require 'db'", locations = { ["/"] = BACKEND } },
  }
  for place, options in pairs(places) do
    it("gives each worker its own connections from a pool made in " .. place, function()
      options.workers = 3
      options.files =
        { ["db.lua"] = "local cistern, url = require 'cistern', os.getenv 'DATABASE_URL' " .. MAKE_POOL }
      local backends = {}
      for _, response in pairs(kit.start(options):from_each_worker "/") do
        assert.equal(200, response.status)
        assert.is_nil(backends[response.body])
        backends[response.body] = true
      end
      kit.await_sessions(6)
    end)
  end

  it("starts no thread and keeps no connection in the master", function()
    local server = kit.start { init = MAKE_POOL .. ":query 'insert into notes values (1)'" }
    assert.equal(1, kit.database:number "select count(*) from notes")
    kit.await_sessions(0)
    -- A directory has two links, and one for each directory in it.
    assert.equal(3, lfs.attributes("/proc/" .. server.child.pid .. "/task", "nlink"))
  end)

  it("warms up and runs the policy before any request, after cistern.start()", function()
    kit.start {
      workers = 2,
      files = { ["policy.lua"] = "return function() return { min = 3, max = 4 } end" },
      init = "assert(cistern.pool { name = 'shop', url = url, min = 1, policy = 'policy.lua' })",
      init_worker = "cistern.start()",
    }
    kit.await_sessions(6)
  end)

  it("gives 1,000 clients their own answers, and never has more than max sessions", function()
    local server = kit.start {
      init = "assert(cistern.pool { name = 'shop', url = url, max = 10, acquire_timeout = 60 })",
      locations = { ["/echo"] = ECHO },
    }
    kit.close_gate()
    check_echoes(http.all(echo_requests(server, 1000), function()
      kit.await_stats { busy = 10, waiting = 990 }
      assert.equal(10, kit.database:sessions())
      kit.open_gate()
      repeat
        assert.is_true(kit.database:sessions() <= 10)
      until server:json("/stats").waiting == 0
    end))
    kit.await_stats { busy = 0, opened = 10, errors = 0 }
  end)

  it("serves other requests while connects, queries and cancels all hang", function()
    local proxy = proxies.start(kit.database)
    local server = kit.start {
      url = proxy.url,
      init = "assert(cistern.pool { name = 'shop', url = url, min = 1, max = 3, connect_timeout = 60 })",
      locations = {
        ["/"] = BACKEND,
        ["/hasty"] = "reply((select(3, cistern.get('shop'):with({ deadline = 0.2 }):query 'select 1')))",
      },
    }
    server:json "/"
    proxy:freeze()
    assert.equal("query_timeout", server:json "/hasty")
    local pending = server:send "/"
    eventually(function()
      local stats = server:json "/stats"
      return stats.connecting > 0 and stats.waiting == 1
    end)
    proxy:thaw()
    assert.equal(200, pending:response().status)
  end)

  it("starts with the database down, and says why queries fail", function()
    local server = kit.start {
      url = kit.database:url_with { port = process.free_port() },
      init = "assert(cistern.pool { name = 'shop', url = url, acquire_timeout = 0.5 })",
      init_worker = "cistern.start()",
      locations = { ["/"] = "reply { select(2, cistern.get('shop'):query 'select 1') }" },
    }
    local failure = server:json "/"
    assert.matches("refused", failure[1])
    assert.equal("unavailable", failure[2])
  end)

  it("runs the master's hooks in each worker, with no request to drive them", function()
    local server = kit.start {
      workers = 2,
      init = MAKE_POOL
        .. [[:on("connect", function() ngx.log(ngx.NOTICE, "hook in ", ngx.worker.pid(), ".") end)]],
      init_worker = "cistern.start()",
    }
    for _, pid in ipairs(server:workers()) do
      eventually(function()
        assert.equal(2, select(2, server:log():gsub("hook in " .. pid .. "%.", "")))
      end)
    end
  end)

  it("keeps a hook that a request registered after that request has ended", function()
    local server = kit.start {
      init = MAKE_POOL,
      locations = {
        ["/hook"] = "cistern.get('shop'):on('resize', function(e) ngx.log(ngx.NOTICE, 'now ', e.max) end) reply(true)",
        ["/resize"] = "reply(assert(cistern.get('shop'):configure { max = 9 }) and true)",
      },
    }
    server:json "/hook"
    server:json "/resize"
    eventually(function()
      return server:log():find "now 9"
    end)
  end)

  it("finishes running and queued requests over a reload, and lets the old workers exit", function()
    local server = kit.start {
      workers = 2,
      init = [[assert(cistern.pool { name = "shop", url = url, min = 2, max = 2, acquire_timeout = 60 })
        :on("release", function() end)]],
      init_worker = "cistern.start()",
      locations = { ["/echo"] = ECHO },
    }
    for _ = 1, 2 do
      kit.close_gate()
      check_echoes(http.all(echo_requests(server, 100), function()
        eventually(function()
          local callers = 0
          for _, response in pairs(server:from_each_worker "/stats") do
            local stats = cjson.decode(response.body)
            callers = callers + stats.busy + stats.waiting
          end
          return callers == 100
        end)
        server:reload()
        kit.open_gate()
      end))
      eventually(function()
        return #server:workers() == 2
      end)
      kit.await_sessions(4)
    end
  end)

  it("stops at once on TERM, with queries in flight", function()
    local server = kit.start { init = MAKE_POOL, locations = { ["/echo"] = ECHO } }
    kit.close_gate()
    local pending = server:send "/echo?n=1"
    kit.await_at_gate(1)
    assert.equal(0, server:stop "TERM")
    pending:abort()
  end)

  it("gives a working pool to the worker that replaces a crashed one", function()
    local server = kit.start { init = MAKE_POOL, locations = { ["/"] = BACKEND }, expected = "signal 9" }
    local before = server:json "/"
    process.kill(server:workers()[1], "KILL")
    eventually(function()
      return server:json "/" ~= before
    end)
    kit.await_sessions(2)
  end)
end)
