local eventually = require "spec.support.eventually"
local kit = require "spec.credentials.kit"
local nginx = require "spec.support.nginx"
local paths = require "spec.support.paths"
local process = require "spec.support.process"

-- The secret comes over a cosocket, from a location of the same server that reads it through another pool.
local APP = [[
local cistern = require "cistern"
local app = {}

local function read_secret()
  local rows = assert(app.store:query("select password from secrets where role = $1", os.getenv "ROLE"))
  return rows[1].password
end

local function ask_over_http()
  local socket = ngx.socket.tcp()
  assert(socket:connect("127.0.0.1", tonumber(os.getenv "PORT")))
  assert(socket:send "GET /secret HTTP/1.0\r\n\r\n")
  return assert(socket:receive "*a"):match "\r\n\r\n(.+)"
end

function app.open(options, fetch)
  app.store = assert(cistern.pool { name = "store", url = os.getenv "STORE_URL", max = 2 })
  options.url, options.max = os.getenv "APP_URL", 3
  options.credentials = function()
    return fetch(read_secret, ask_over_http)
  end
  app.pool = assert(cistern.pool(options))
  app.read_secret = read_secret
  return app.pool
end

return app
]]

describe("credentials in nginx", function()
  local server, role

  local function start(options)
    role, options.port = kit.role(), process.free_port()
    options.env =
      { APP_URL = role.url, STORE_URL = kit.server.url, ROLE = role.name, PORT = tostring(options.port) }
    options.files = { ["app.lua"] = APP }
    options.locations = {
      ["/secret"] = [[ngx.print(require("app").read_secret())]],
      ["/query"] = [[
        local rows, message = require("app").pool:query "select 1"
        ngx.print(rows and "ok" or message)
      ]],
      ["/stats"] = [[ngx.print(require("cjson").encode(require("app").pool:stats()))]],
      ["/note"] = [[ngx.print(require("app").note)]],
    }
    server = nginx.start(options)
  end

  local function stop()
    assert.equal(0, server:stop "QUIT")
    assert.is_nil(server:log():find "s3cret")
    return server:problems()
  end

  it("keep every query of several workers whole through rotations and a reload", function()
    start {
      workers = 2,
      init = [[
        require("app").open({ max_uses = 2, acquire_timeout = 20 }, function(_, ask_over_http)
          return { password = ask_over_http(), valid_for = "1h" }
        end)
      ]],
    }
    for round = 1, 6 do
      local requests = {}
      for i = 1, 24 do
        requests[i] = server:send "/query"
      end
      role:rotate()
      for _, request in ipairs(requests) do
        assert.equal("ok", request:response().body)
      end
      if round == 3 then
        server:reload()
      end
    end
    assert.is_true(role:refusals() > 0)
    assert.same({}, stop())
  end)

  it("are fetched for queries in init and init_worker, and again when those are stale", function()
    start {
      init = [[
        local app, calls = require "app", 0
        local pool = app.open({}, function(read_secret)
          calls = calls + 1
          assert(select(2, app.pool:query "select 1") == "a pool cannot be used to fetch its own credentials")
          return { password = calls == 1 and "stale" or read_secret() }
        end)
        assert(calls == 0 and pool:query "select 1" and pool:query "select 1" and calls == 2)
        assert(app.store:script(([=[
          alter role %s password 's3cret-master'; update secrets set password = 's3cret-master'
        ]=]):format(os.getenv "ROLE")))
      ]],
      init_worker = [[
        local app = require "app"
        app.note = assert(app.pool:query "select 'started' as note")[1].note
      ]],
    }
    assert.equal("started", server:text "/note")
    assert.equal(1, server:json("/stats").credentials_fetches)
    assert.same({}, stop())
  end)

  it("fail a query in init with the cause", function()
    start {
      init = [[
        local app, calls = require "app", 0
        local pool = app.open({ connect_timeout = 0.2 }, function(read_secret)
          calls = calls + 1
          require("cistern").sleep(calls == 1 and 3600 or 0)
          return { password = "wrong" }
        end)
        app.note = select(2, pool:query "select 1")
        assert(pool:configure { connect_timeout = 20 })
        app.note = app.note .. "\n" .. select(2, pool:query "select 1")
      ]],
    }
    assert.matches("longer than connect_timeout.*\n.*password authentication failed", server:text "/note")
    stop()
  end)

  local function needing(need)
    return nginx.lacks(need) and pending or it
  end

  needing "stream"("are fetched in a stream block, beside an http block", function()
    local init = [[
      require("app").open({ max_uses = 1, min = 0, acquire_timeout = 20 }, function(_, ask_over_http)
        return { password = ask_over_http() }
      end)
    ]]
    local session =
      [[content_by_lua_block { ngx.print(assert(require("app").pool:query "select 7 as n")[1].n) }]]
    start { init = init, stream = { init = init, servers = { query = session } } }
    for _ = 1, 2 do
      assert.same({ "7", "ok" }, { (server:dial("query"):receive "*a"), server:text "/query" })
      role:rotate()
    end
    assert.same({}, stop())
  end)

  needing "openresty"("are fetched under resty, whose script outlives the fetch", function()
    role = kit.role()
    local script = process.file(
      "script.lua",
      [[
      local answers = { "stale", arg[2] }
      local pool = assert(require("cistern").pool { url = arg[1], credentials = function()
        ngx.sleep(0.001)
        return { password = table.remove(answers, 1) }
      end })
      print(assert(pool:query "select 7 as n")[1].n)
    ]]
    )
    -- stylua: ignore
    assert.equal("7\n", process.check {
      nginx.command "resty", "--ns", "127.0.0.1", "-I", paths.root .. "/lua", "-I", paths.build .. "/luajit", script,
      role.url, role.password, env = { LUA_PATH = false, LUA_CPATH = false, NGINX = false, LD_PRELOAD = os.getenv "LD_PRELOAD" },
    })
  end)

  it("leave no connections behind each request with the code cache off", function()
    start {
      http = "lua_code_cache off;",
      init = [[
        require("app").open({ min = 1, acquire_timeout = 20 }, function(read_secret)
          return { password = read_secret() }
        end)
      ]],
    }
    for _ = 1, 6 do
      assert.equal("ok", server:text "/query")
    end
    eventually(function()
      return role:sessions() <= 3
    end)
    stop()
  end)

  it("outlive fetches that hang, which keep no worker from exiting", function()
    start {
      init = [[
        local app, calls = require "app", 0
        app.open({ connect_timeout = 0.3, acquire_timeout = 20 }, function(read_secret)
          calls = calls + 1
          app.note = app.came_back and select(2, app.pool:query "select 1")
          if calls == 1 then
            coroutine.wrap(function() ngx.sleep(1.5) end)()
            app.came_back = true
          elseif calls % 4 ~= 2 then
            ngx.sleep(3600)
          end
          return { password = read_secret(), valid_for = 0.1 }
        end)
      ]],
      init_worker = [[assert(require("cistern").start())]],
    }
    eventually(function()
      return server:text "/query" == "ok" and server:text "/note" ~= "nil"
    end)
    assert.equal("ok", server:text "/query")
    assert.equal("a pool cannot be used to fetch its own credentials", server:text "/note")
    local problems = stop()
    assert.is_true(#problems > 0)
    for _, line in ipairs(problems) do
      assert.matches("cannot fetch the credentials: no answer within connect_timeout", line)
    end
  end)
end)
