-- Fault tests prove nothing unless the faults happen, so the servers and the proxy are tested themselves.

local eventually = require "spec.support.eventually"
local http = require "spec.support.http"
local lfs = require "lfs"
local nginx = require "spec.support.nginx"
local pgbouncer = require "spec.support.pgbouncer"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local proxies = require "spec.support.proxy"

local database = postgres.shared()

local function psql(url, sql)
  return { postgres.program "psql", "--no-psqlrc", "-At", "-c", sql, url }
end

describe("the proxy", function()
  local proxy
  before_each(function()
    proxy = proxies.start(database)
  end)
  after_each(function()
    proxy:stop()
  end)

  local function start_sleeper()
    local client = process.spawn(psql(proxy.url, "select pg_sleep(60)"))
    eventually(function()
      return database:sessions "wait_event = 'PgSleep'" == 1
    end)
    return client
  end

  it("delays connects and round trips, and passes a large reply whole", function()
    proxy:set { round_trip = 0.05, connect_delay = 0.1 }
    local started = process.now()
    assert.equal(10000001, #process.check(psql(proxy.url, "select repeat('x', 10000000)")))
    assert.is_true(process.now() - started >= 0.2)
  end)

  it("delays and counts cancel requests", function()
    proxy:set { cancel_delay = 0.2 }
    local client, started = start_sleeper(), process.now()
    assert.equal(1, client:stop "INT")
    assert.is_true(process.now() - started >= 0.2)
    assert.equal(1, proxy:stats().cancels)
  end)

  it("holds a session while frozen", function()
    proxy:freeze()
    local client = process.spawn(psql(proxy.url, "select 1"))
    assert.is_nil(client:wait(0.2))
    proxy:thaw()
    assert.equal(0, client:wait())
  end)

  it("stays silent for as many connects as it is told, and cuts", function()
    proxy:silence(1)
    local ignored = process.spawn(psql(proxy.url, "select 1"))
    eventually(function()
      return proxy:stats().open == 1
    end)
    assert.equal("2\n", process.check(psql(proxy.url, "select 2")))
    assert.is_true(ignored:running())
    proxy:cut()
    assert.equal(2, ignored:wait())
  end)
end)

describe("a private PostgreSQL", function()
  it("has TLS and SCRAM, and takes settings live and at a restart", function()
    local server = postgres.start { tls = true }
    server:sql "create role app login password 'p@ss'"
    local login = { user = "app", password = "p@ss", host = "localhost", sslmode = "verify-full" }
    login.sslrootcert = server.certificate
    assert.equal("app\n", process.check(psql(server:url_with(login), "select current_user")))
    login.password = "wrong"
    assert.matches("password authentication", process.run(psql(server:url_with(login), "select 1")).errors)
    server:configure { work_mem = "7MB" }
    assert.equal("7MB", server:value "show work_mem")
    server:restart { max_connections = 17 }
    assert.equal(17, server:number "show max_connections")
    server:stop()
    assert.has_error(function()
      server:connect()
    end)
  end)
end)

describe("PgBouncer", function()
  it("reaches the database", function()
    local bouncer = pgbouncer.start(database)
    assert.equal(database.database, bouncer:value "select current_database()")
    bouncer:stop()
  end)
end)

describe("nginx", function()
  it("serves a thousand clients from several workers, and reloads", function()
    local server = nginx.start { workers = 2, locations = { ["/"] = "ngx.print(ngx.var.arg_n)" } }
    local requests = {}
    for n = 1, 1100 do
      requests[n] = server.url .. "/?n=" .. n
    end
    for n, response in ipairs(http.all(requests)) do
      assert.equal(tostring(n), response.body)
    end
    server:reload { locations = { ["/"] = "ngx.print 'new'" } }
    assert.equal("new", server:text "/")
    assert.same({}, server:problems())
    server:stop()
  end)

  it("reports why it could not start", function()
    assert.error_matches(function()
      nginx.start { init = "error 'no good'" }
    end, "no good")
  end)
end)

describe("Ctrl-C", function()
  it("leaves no server and no file behind", function()
    local script = process.spawn(process.lua {
      source = [[
        local server = require("spec.support.postgres").start()
        print(server.child.pid, require("spec.support.nginx").start({}).child.pid, server.directory)
        io.flush()
        require("spec.support.process").sleep(60)]],
    })
    eventually(function()
      return script:output():find "\n"
    end)
    local postgres_pid, nginx_pid, directory = script:output():match "(%d+)\t(%d+)\t(%S+)"
    assert.equal(130, script:stop "INT")
    eventually(function()
      assert.is_nil(lfs.attributes("/proc/" .. postgres_pid .. "/cwd"))
      assert.is_nil(lfs.attributes("/proc/" .. nginx_pid .. "/cwd"))
      assert.is_nil(lfs.attributes(directory))
    end)
  end)
end)
