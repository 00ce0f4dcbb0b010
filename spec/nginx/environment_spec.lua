local cases = require "spec.connecting.cases"
local eventually = require "spec.support.eventually"
local nginx = require "spec.support.nginx"
local pgbouncer = require "spec.support.pgbouncer"
local process = require "spec.support.process"

local server

local function start(url, master_env, main)
  server = nginx.start {
    master_env = master_env,
    main = main,
    init = ("assert(require('cistern').pool { url = %q, min = 0, acquire_timeout = 20 })"):format(url),
    locations = {
      ["/"] = ([[
        assert(not os.getenv "HOME" and not os.getenv "PGTZ" and not os.getenv "PGSERVICEFILE")
        local pool, wanted = require("cistern").get "default", ngx.req.get_uri_args()
        if wanted.database then assert(pool:configure { database = wanted.database }) end
        ngx.print(assert(pool:transaction(function(conn)
          if wanted.reset then assert(conn:query "reset all") end
          return assert(conn:query(%q))[1].shown
        end)))]]):format(cases.SHOW),
    },
  }
end

describe("a pool from init_by_lua, in a worker with no environment,", function()
  after_each(function()
    server:stop()
  end)

  for _, case in ipairs(cases) do
    it("agrees with psql on " .. case.name, function()
      start(case.url, case.env)
      local shown = cases.ask_psql(case)
      assert.equal(shown, server:text "/")
      assert.equal(shown, server:text "/?reset")
    end)
  end

  it("keeps the master's variables through a configure", function()
    local port = cases.server.port
    start(
      ("host=127.0.0.1 port=%d dbname=postgres"):format(port),
      { PGUSER = "app", PGPASSWORD = "open sesame", PGTZ = "Asia/Tokyo" }
    )
    eventually(function()
      assert.matches("app|shop|2026-03-04|Asia/Tokyo", server:text "/?database=shop", 1, true)
    end)
  end)

  it("puts the URL's time zone over PGTZ", function()
    start(cases.server.url .. "?timezone=Asia/Tokyo", { PGTZ = "America/Lima" })
    assert.matches("|Asia/Tokyo|", server:text "/", 1, true)
  end)

  local function service(user)
    return ("[db]\nhost=127.0.0.1\nport=%d\ndbname=postgres\nuser=%s\npassword=open sesame\n"):format(
      cases.server.port,
      user
    )
  end

  it("keeps the master's service when its file is out of reach, through a configure too", function()
    local home = cases.folder { [".pg_service.conf"] = service "app" }
    local system = cases.folder { ["pg_service.conf"] = service "postgres" }
    for _, env in ipairs { { HOME = home }, { PGSERVICEFILE = process.file("services", service "app") } } do
      env.PGSYSCONFDIR = system
      if env.PGSERVICEFILE then
        server:stop()
      end
      start("service=db", env)
      assert(os.remove(env.PGSERVICEFILE or home .. "/.pg_service.conf"))
      assert.matches("^app|postgres|", server:text "/")
      eventually(function()
        assert.matches("^app|shop|", server:text "/?database=shop")
      end)
    end
  end)

  it("does not let libpq look elsewhere for a service that PGSERVICEFILE lacks", function()
    local home = cases.folder { [".pg_service.conf"] = service "app" }
    server = nginx.start {
      master_env = { PGSERVICEFILE = process.file("services", "[other]") },
      main = ('env "HOME=%s";'):format(home),
      init = "assert(require('cistern').pool { url = 'service=db', min = 0, acquire_timeout = 20 })",
      locations = {
        ["/"] = "ngx.print(select(2, require('cistern').get('default'):query 'select') or 'found')",
      },
    }
    assert.matches('service "db" not found', server:text "/")
  end)

  it("takes a variable that only the workers have", function()
    start(cases.server:url_with { user = "app" }, {}, 'env "PGPASSWORD=open sesame";')
    assert.matches("^app|", server:text "/")
  end)

  for name, settings in pairs { refuses = {}, ignores = { ignore_startup_parameters = "options" } } do
    it(("has its time zone and date style behind a PgBouncer that %s options"):format(name), function()
      local bouncer = pgbouncer.start(cases.server, settings)
      finally(function()
        bouncer:stop()
      end)
      start(bouncer.url, { PGTZ = "America/Lima", PGDATESTYLE = "ISO, DMY" })
      for _ = 1, 3 do
        assert.matches("2026-04-03|America/Lima", server:text "/", 1, true)
      end
    end)
  end
end)
