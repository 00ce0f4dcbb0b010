-- nginx set up in its less usual ways.

local eventually = require "spec.support.eventually"
local http = require "spec.support.http"
local kit = require "spec.nginx.kit"
local paths = require "spec.support.paths"
local process = require "spec.support.process"

local MAKE_POOL = "assert(cistern.pool { name = 'shop', url = url, min = 1, max = 1 })"
local QUERY = "reply(assert(cistern.get('shop'):query 'select count(*)::int + 1 as n from gate')[1].n)"

describe("a pool in nginx", function()
  after_each(kit.stop)

  it("works with the code cache off, and leaves no connection behind each request", function()
    local server = kit.start {
      http = "lua_code_cache off;",
      init = MAKE_POOL,
      locations = { ["/"] = QUERY },
      expected = "lua_code_cache is off",
    }
    for _ = 1, 5 do
      assert.equal(1, server:json "/")
    end
    kit.await_sessions(0)
  end)

  it("runs hooks with the code cache off, and keeps no request's pool for them or the monitor", function()
    local server = kit.start {
      http = "lua_code_cache off; lua_shared_dict cistern 1m;",
      init = MAKE_POOL
        .. [[
        cistern.get("shop"):on("notice", function(event) ngx.log(ngx.NOTICE, "heard ", event.message) end)]],
      locations = {
        ["/"] = [[reply(#assert(cistern.get("shop"):query "do 'begin raise notice ''it''; end'"))]],
        ["/status"] = "cistern.start() require('cistern.monitor').serve()",
        ["/held"] = QUERY,
      },
      expected = "lua_code_cache is off",
    }
    kit.close_gate()
    local held = server:send "/held"
    kit.await_at_gate(1)
    for _ = 1, 3 do
      assert.equal(0, server:json "/")
      server:text "/status"
    end
    eventually(function()
      assert.equal(3, select(2, server:log():gsub("heard it", "")))
    end)
    kit.await_sessions(1, "query not like 'begin%'")
    kit.open_gate()
    assert.equal("1", held:response().body)
    kit.await_sessions(0)
  end)

  it("does not block the worker after a request to a location with the code cache off", function()
    local server = kit.start {
      init = MAKE_POOL,
      locations = {
        ["/join"] = "assert(cistern.sleep(0.001))",
        ["/"] = QUERY,
      },
      server = "location = /draft { lua_code_cache off; content_by_lua_block { ngx.print 'draft' } }",
      expected = "lua_code_cache is off",
    }
    server:text "/join"
    server:text "/draft"
    assert.equal(1, server:json "/")
    -- A call that blocks would have closed its connection.
    kit.await_stats { idle = 1 }
  end)

  it("runs a request's first task on a thread with the code cache off", function()
    local server = kit.start {
      http = "lua_code_cache off;",
      init = "assert(cistern.workers {})",
      locations = {
        ["/"] = [[
          local source = "return io.open('/proc/thread-self/stat'):read '*n'"
          local future = assert(cistern.workers.get():submit("spec.workers.tasks", "run", source))
          reply(assert(future:wait()) ~= ngx.worker.pid())]],
      },
      expected = "lua_code_cache is off",
    }
    assert.is_true(server:json "/")
  end)

  it("serves overlapping requests with the code cache off", function()
    local server = kit.start {
      http = "lua_code_cache off;",
      init = MAKE_POOL,
      locations = { ["/"] = QUERY },
      expected = "lua_code_cache is off",
    }
    kit.close_gate()
    local responses = http.all({ server.url .. "/", server.url .. "/", server.url .. "/" }, function()
      kit.await_at_gate(3)
      server:get "/_ready"
      kit.open_gate()
    end)
    for _, response in ipairs(responses) do
      assert.equal("1", response.body)
    end
  end)

  it("works without a master process", function()
    local server = kit.start { main = "master_process off;", init = MAKE_POOL, locations = { ["/"] = QUERY } }
    assert.equal(1, server:json "/")
    kit.await_stats { idle = 1 }
  end)

  it("lets a handler run to its commit after a hang-up that nginx is not told to notice", function()
    local server = kit.start {
      init = MAKE_POOL,
      locations = {
        ["/"] = [[assert(cistern.get("shop"):transaction(function(conn)
          return conn:query "insert into notes select count(*) from gate"
        end))]],
      },
    }
    kit.close_gate()
    local client = server:send "/"
    kit.await_at_gate(1)
    client:abort()
    kit.open_gate()
    eventually(function()
      return kit.database:number "select count(*) from notes" == 1
    end)
  end)

  it("does not keep a worker past worker_shutdown_timeout", function()
    local server = kit.start {
      main = "worker_shutdown_timeout 100ms;",
      init = MAKE_POOL,
      locations = { ["/"] = QUERY },
    }
    kit.close_gate()
    local client = server:send "/"
    kit.await_at_gate(1)
    assert.equal(0, server:stop "QUIT")
    client:abort()
  end)

  it("goes on working after a reload that failed", function()
    local server = kit.start { init = MAKE_POOL, locations = { ["/"] = QUERY }, expected = "on purpose" }
    server:send_reload { init = server.options.init .. " error 'on purpose'" }
    eventually(function()
      return #server:problems() > 0
    end)
    assert.equal(1, server:json "/")
  end)

  it("takes a reload after the same build is installed again, and refuses one after an upgrade", function()
    local folder = process.directory "modules"
    local function install(runtime)
      process.check {
        "install",
        "-D",
        "-t",
        folder .. "/cistern",
        paths.build .. "/" .. runtime .. "/cistern/core.so",
      }
    end
    install "luajit"
    local server = kit.start {
      lua_cpath = folder .. "/?.so",
      init = MAKE_POOL,
      locations = { ["/"] = QUERY },
      expected = "cistern was upgraded.*: restart nginx",
    }
    install "luajit"
    server:reload()
    install "lua5.4"
    server:send_reload()
    eventually(function()
      return #server:problems() > 0
    end)
    assert.equal(1, server:json "/")
  end)

  it("frees the connection of a killed thread's query while the request goes on", function()
    local server = kit.start {
      init = MAKE_POOL,
      init_worker = "collectgarbage 'stop'",
      locations = {
        ["/"] = [[
          local pool = cistern.get "shop"
          for _ = 1, 20 do
            local running = ngx.thread.spawn(pool.query, pool, "select 0 as n, pg_sleep(0.002)")
            local queued = ngx.thread.spawn(pool.query, pool, "select 0 as n")
            ngx.thread.kill(running)
            ngx.thread.kill(queued)
            assert(assert(pool:query "select 1 as n")[1].n == 1)
          end
          reply(true)]],
      },
    }
    assert.is_true(server:json "/")
  end)

  it("runs a long request's queries in level memory", function()
    local server = kit.start {
      init = MAKE_POOL,
      locations = {
        ["/"] = [[
          local pool = cistern.get "shop"
          local function memory_after(count)
            for n = 1, count do assert(pool:query("select $1::int", n)) end
            collectgarbage()
            collectgarbage()
            return collectgarbage "count"
          end
          jit.off()
          local before = memory_after(100)
          reply(memory_after(3000) - before)]],
      },
    }
    assert.is_true(server:json "/" < 50)
  end)
end)
