local eventually = require "spec.support.eventually"
local kit = require "spec.nginx.kit"

local function phase_location(phase)
  return ("location = /%s { %s_by_lua_block { require('spec.nginx.try').try '%s' } content_by_lua_block { ngx.exit(204) } }"):format(
    phase,
    phase,
    phase
  )
end

describe("a query in nginx", function()
  local server

  local function start(options)
    options.init = "assert(cistern.pool { name = 'shop', url = url, min = 1, max = 1 }) "
      .. (options.init or "")
    options.files = { ["eager.lua"] = "require('spec.nginx.try').try 'module'" }
    options.locations = options.locations or {}
    options.locations["/outcomes"] = "reply(require('spec.nginx.try').outcomes)"
    options.locations["/query"] = "reply(#assert(cistern.get('shop'):query 'select 1'))"
    server = kit.start(options)
  end

  local function outcomes(name)
    return eventually(function()
      return server:json("/outcomes")[name]
    end)
  end

  local function check_worked(name)
    assert.same({ "worked", "worked", "worked" }, outcomes(name))
    assert.equal(2, kit.database:number "select count(*) from notes")
  end

  local function check_refused(name, cause)
    assert.is_true(#outcomes(name) > 0)
    for _, outcome in ipairs(outcomes(name)) do
      assert.matches("^invalid: .*" .. cause, outcome)
    end
    assert.equal(1, server:json "/query")
    assert.equal(0, kit.database:number "select count(*) from notes")
  end

  after_each(function()
    kit.await_stats { busy = 0, waiting = 0 }
    kit.stop()
  end)

  it("works in the init phase", function()
    start { init = "require('spec.nginx.try').try 'init'" }
    check_worked "init"
    assert.equal(1, server:json "/query")
  end)

  it("works in a module that the init phase loads", function()
    start { init = "require 'eager'" }
    check_worked "module"
  end)

  for when, code in pairs { before = "%s assert(cistern.start())", after = "assert(cistern.start()) %s" } do
    it("blocks in the init_worker phase, " .. when .. " cistern.start", function()
      start { init_worker = code:format "require 'eager'" }
      check_worked "module"
      assert.equal(1, server:json "/query")
    end)
  end

  it("keeps its session's settings from one call to the next on a lease in init_worker", function()
    start {
      init_worker = [[
        local conn = assert(cistern.get("shop"):acquire())
        assert(conn:query "set app.n = 7")
        assert(conn:query "insert into notes values (current_setting('app.n')::int)")
        conn:release()]],
    }
    assert.equal(7, kit.database:number "select n from notes")
  end)

  it("is rolled back when init_worker ends with it open, though no request comes", function()
    start {
      init_worker = [[
        package.loaded.kept = assert(cistern.get("shop"):acquire())
        assert(package.loaded.kept:script "begin; insert into notes values (1)")]],
      locations = {
        ["/late"] = "local conn = require 'kept' reply { select(2, pcall(conn.query, conn, 'commit')) }",
      },
    }
    kit.await_sessions(0, "state <> 'idle'")
    assert.matches("ended", server:json("/late")[1])
    assert.equal(1, server:json "/query")
    assert.equal(0, kit.database:number "select count(*) from notes")
  end)

  it("is told in init_worker that it waits on itself", function()
    start {
      init_worker = [[
        local pool = cistern.get("shop"):with { acquire_timeout = 20, max_hold = false }
        pool:transaction(function()
          require("spec.nginx.try").outcomes.nested = { (select(2, pool:query "select 1")) }
        end)]],
    }
    assert.matches("waits on itself", outcomes("nested")[1])
  end)

  it("leaves nginx's clock right after it has blocked", function()
    start {
      init_worker = [[
        local before = ngx.now()
        assert(cistern.get("shop"):query "select pg_sleep(0.05)")
        require("spec.nginx.try").outcomes.elapsed = ngx.now() - before]],
    }
    assert.is_true(outcomes "elapsed" > 0.04)
  end)

  kit.needing(it, pending, "server_rewrite_by_lua_block")("works in the server_rewrite phase", function()
    start {
      server = "server_rewrite_by_lua_block { if ngx.var.uri == '/query' then require('spec.nginx.try').try 'server' end }",
    }
    server:text "/query"
    check_worked "server"
  end)

  for _, phase in ipairs { "rewrite", "access", "precontent" } do
    kit.needing(it, pending, phase .. "_by_lua_block")("works in the " .. phase .. " phase", function()
      start { server = phase_location(phase) }
      server:get("/" .. phase)
      check_worked(phase)
    end)
  end

  it("works in a coroutine of the application's own", function()
    start { locations = { ["/"] = "coroutine.wrap(require('spec.nginx.try').try) 'nested'" } }
    server:text "/"
    check_worked "nested"
  end)

  for _, phase in ipairs { "header_filter", "log" } do
    it("is refused in the " .. phase .. " phase", function()
      start { server = phase_location(phase) }
      assert.equal(204, server:get("/" .. phase).status)
      check_refused(phase, phase)
    end)
  end

  it("is refused in a module that a request loads", function()
    start { locations = { ["/"] = "require 'eager'" } }
    server:text "/"
    check_refused("module", "require")
  end)

  it("is refused in a hook", function()
    start {
      init_worker = "cistern.get('shop'):on('resize', function() require('spec.nginx.try').try 'hook' end)",
      locations = { ["/"] = "assert(cistern.get('shop'):configure { max = 2 })" },
    }
    server:text "/"
    check_refused("hook", "hook")
  end)

  it("leaves a lease that the log phase can still release", function()
    start {
      server = [[location = / {
        content_by_lua_block { ngx.ctx.conn = assert(require("cistern").get("shop"):acquire()) }
        log_by_lua_block { ngx.ctx.conn:release() }
      }]],
    }
    server:text "/"
    assert.equal(1, server:json "/query")
  end)
end)
