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

  it("a PGLOADBALANCEHOSTS that only some versions mind", function()
    local source = "io.write(cistern.pool { url = arg[1], min = 0 } and 'made' or 'refused')"
    local env = { PGLOADBALANCEHOSTS = "yes" }
    local minds =
      "io.write(select(2, cistern.pool { url = arg[1] .. '?sslcertmode=allow', min = 0 }) and 'made' or 'refused')"
    assert.equal(run({}, minds, server.url), run(env, source, server.url)) -- libpq 16 brought both
  end)

  it("PGREQUIRESSL", function()
    local source = "io.write((select(2, assert(cistern.pool { url = arg[1] }):query 'select')))"
    assert.matches("SSL was required", run({ PGREQUIRESSL = "1" }, source, postgres.shared().url))
  end)
end)

describe("a URL's own parameters", function()
  local SHOW = [[local pool, message = cistern.pool { url = arg[1], min = 0, max = 1, acquire_timeout = 20 }
    local rows
    if pool then rows, message = pool:query(arg[2]) end
    io.write(rows and rows[1].shown or message)]]

  it("outrank PGTZ and PGDATESTYLE, for every borrower", function()
    local source = [[local pool = assert(cistern.pool { url = arg[1], max = 1, acquire_timeout = 20 })
      io.write(value(pool, arg[2]))
      assert(pool:script "reset all")
      io.write(value(pool, arg[2]))]]
    local env = { PGTZ = "America/Lima", PGDATESTYLE = "ISO, MDY" }
    local shown = run(env, source, server.url .. "?timezone=Asia/Tokyo&datestyle=ISO,DMY", cases.SHOW)
    assert.equal(2, select(2, shown:gsub("2026%-04%-03|Asia/Tokyo", "")), shown)
  end)

  it("do not lower PGSSLMODE by asking for TLS", function()
    for _, tail in ipairs { "?ssl=1", "?ssl=require", "?ssl=True" } do
      local env = { PGSSLMODE = "verify-full", HOME = cases.folder {} }
      assert.matches("root certificate", run(env, SHOW, server.url .. tail, cases.SHOW))
      assert.matches("|t$", run({ PGSSLMODE = "disable" }, SHOW, server.url .. tail, cases.SHOW))
    end
  end)

  it("that ask for no check of the server get none, whatever root.crt holds", function()
    local env = { HOME = cases.folder { [".postgresql/root.crt"] = "another authority" } }
    assert.matches("root certificate", run(env, SHOW, server.url .. "?sslmode=require", cases.SHOW))
    for _, tail in ipairs {
      "?sslmode=no-verify",
      "?ssl=no-verify",
      "?sslmode=require&sslaccept=accept_invalid_certs",
      "?sslfactory=org.postgresql.ssl.NonValidatingFactory",
    } do
      assert.matches("|t$", run(env, SHOW, server.url .. tail, cases.SHOW))
    end
  end)

  it("are not the only place where a stray password is kept out of errors", function()
    for _, env in ipairs {
      { PGDATABASE = "postgresql://app:hunter@127.0.0.1/shop" },
      service "user=app password=hunter",
    } do
      local message = run(env, SHOW, ("host=127.0.0.1 port=%d"):format(server.port), cases.SHOW)
      assert.matches("runs on into a password", message)
      assert.is_nil(message:find "hunter")
    end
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
    local moved = assert(cistern.pool { url = server.url, min = 0 })
    finally(function()
      moved:close()
      patient:close()
      hasty:close()
      slow:stop()
    end)
    assert(moved:configure { url = slow.url .. "&connect_timeout=60" })
    assert(patient:wait_ready())
    eventually(function()
      assert.equal("60", timeout_of(moved))
    end)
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
    for _, case in ipairs { { "?connect_timeout=0", "130" }, { "?connect_timeout=7.5", "8" }, { "", "5" } } do
      assert(pool:configure { url = server.url .. case[1] })
      eventually(function()
        assert.equal(case[2], timeout_of(pool))
      end)
    end
    assert.matches("a number", (select(2, pool:configure { url = server.url .. "?connect_timeout=2s" })))
    assert(pool:configure { url = server:url_with { user = "nobody" } .. "?connect_timeout=60" })
    eventually(function()
      assert.matches("do not work", pool:stats().last_error)
    end)
    assert.equal("5", timeout_of(pool))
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

  it("is read again for each connect, and an edit that spoils it is only reported", function()
    local env = service("host=127.0.0.1\nport=%d\nuser=postgres\ndbname=postgres\n", server.port)
    local source = [[
      local files, path = require "spec.support.files", os.getenv "PGSERVICEFILE"
      local pool = assert(cistern.pool { url = "service=db", min = 0, max = 1, max_uses = 1, acquire_timeout = 20 })
      local first = files.read(path)
      for _, text in ipairs { first, first:gsub("dbname=postgres", "dbname=shop"), "[db]\nhalf writ", "", first } do
        files.write(path, text)
        require("spec.support.eventually")(function() return pool:stats().total == 0 end)
        io.write(value(pool, "select current_database()"), " ")
        io.write((pool:stats().last_error or ""):match "last values: (%a+ %w+)" or "fine", ", ")
        pool:kill { idle_for = 1e-9 }
      end]]
    env.PGSERVICE = false
    assert.equal("postgres fine, shop fine, shop line 2, shop the service, postgres fine, ", run(env, source))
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
