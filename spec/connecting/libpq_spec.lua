local cases = require "spec.connecting.cases"
local cistern = require "cistern"
local eventually = require "spec.support.eventually"
local files = require "spec.support.files"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local proxies = require "spec.support.proxy"

local server = cases.server

local PREAMBLE = [[
local cistern = require "cistern"
local function value(pool, sql)
  return (select(2, next(assert(pool:query(sql))[1])))
end
]]

local function run(env, source, ...)
  source = PREAMBLE .. source
  return process.check(process.lua { source = source, env = env, ... })
end

local function service(text, ...)
  return { PGSERVICE = "db", PGSERVICEFILE = process.file("services", "[db]\n" .. text:format(...)) }
end

describe("libpq's settings mean what they mean to psql:", function()
  for _, case in ipairs(cases) do
    it(case.name, function()
      local shown = cases.ask_psql(case)
      assert.matches(case.shows, shown, 1, true)
      local source =
        "io.write(value(assert(cistern.pool { url = arg[1], min = 0, acquire_timeout = 20 }), arg[2]))"
      assert.equal(shown, run(case.env, source, case.url, cases.SHOW))
    end)
  end

  it("PGREQUIRESSL", function()
    local source = "io.write((select(2, assert(cistern.pool { url = arg[1] }):query 'select')))"
    assert.matches("SSL was required", run({ PGREQUIRESSL = "1" }, source, postgres.shared().url))
  end)
end)

describe("connect_timeout", function()
  local function timeout_of(pool)
    return require("cistern.core").configured(pool.handle):get "connect_timeout"
  end

  it("in the URL gives a slow server its time, or cuts it short", function()
    local slow = proxies.start(server, { connect_delay = 5.5 })
    local patient = assert(cistern.pool { url = slow.url .. "&connect_timeout=60", min = 1 })
    local hasty = assert(cistern.pool { url = slow.url .. "&connect_timeout=2", min = 1 })
    finally(function()
      patient:close()
      hasty:close()
      slow:stop()
    end)
    assert(patient:wait_ready())
    assert.equal(0, patient:stats().connect_errors)
    eventually(function()
      return hasty:stats().connect_errors >= 2
    end)
    assert.matches("timed out", hasty:stats().last_error)
  end)

  it("is the option's, or else the URL's, the service's or the variable's", function()
    local pool =
      assert(cistern.pool { url = server.url .. "?connect_timeout=30", connect_timeout = 7, min = 0 })
    assert.equal("7", timeout_of(pool))
    assert(pool:configure { connect_timeout = cistern.null })
    assert.equal("30", timeout_of(pool))
    assert(pool:configure { url = server.url .. "?connect_timeout=0" })
    assert.equal("130", timeout_of(pool))
    assert(pool:configure { url = server.url })
    assert.equal("5", timeout_of(pool))
    assert.matches("whole number", (select(2, pool:configure { url = server.url .. "?connect_timeout=2s" })))
    assert(pool:close())

    local source = [[local pool = assert(cistern.pool { url = arg[1], min = 0 })
      io.write(require("cistern.core").configured(pool.handle):get "connect_timeout")]]
    local env = service "connect_timeout=20"
    env.PGCONNECT_TIMEOUT = "40"
    assert.equal("20", run(env, source, server.url))
    assert.equal("40", run({ PGCONNECT_TIMEOUT = "40" }, source, server.url))
  end)
end)

describe("a service file", function()
  it("with several hosts fails over from a silent one", function()
    local silent = proxies.start(server)
    silent:silence()
    local env = service("host=127.0.0.1,127.0.0.1\nport=%d,%d\nuser=postgres", silent.port, server.port)
    local source =
      [[local pool = assert(cistern.pool { min = 0, connect_timeout = 600, acquire_timeout = 20 })
      io.write(value(pool, "select inet_server_port()"))]]
    assert.equal(tostring(server.port), run(env, source))
    assert.is_true(silent:stats().accepted > 0)
    silent:stop()
  end)

  it("is read again for each connect, and an edit that spoils it changes nothing", function()
    local env = service("host=127.0.0.1\nport=%d\nuser=postgres\ndbname=postgres\n", server.port)
    local source = [[
      local files, path = require "spec.support.files", os.getenv "PGSERVICEFILE"
      local pool = assert(cistern.pool { url = "service=db", min = 0, max = 1, max_uses = 1, acquire_timeout = 20 })
      local first = files.read(path)
      for _, text in ipairs { first, first:gsub("dbname=postgres", "dbname=shop"), "[db]\nhalf writ", "", first } do
        files.write(path, text)
        require("spec.support.eventually")(function() return pool:stats().total == 0 end)
        io.write(value(pool, "select current_database()"), " ")
        pool:kill { idle_for = 1e-9 }
      end]]
    env.PGSERVICE = false
    assert.equal("postgres shop shop shop postgres ", run(env, source))
  end)

  it("that is missing or wrong is named, and not quoted", function()
    local source = "io.write((select(2, cistern.pool { url = arg[1], min = 0 })))"
    local env = service "user=app\npassword = hunter2"
    local message = run(env, source, server.url)
    assert.matches('line 3 of the service file "' .. env.PGSERVICEFILE, message, 1, true)
    assert.is_nil(message:find "hunter")
    files.write(env.PGSERVICEFILE, "[other]")
    local unknown = "io.write((select(2, assert(cistern.pool { url = arg[1] }):query 'select')))"
    assert.matches('service "db" not found', run(env, unknown, server.url))
    os.remove(env.PGSERVICEFILE)
    assert.matches("cannot be opened", run(env, source, server.url))
  end)
end)
