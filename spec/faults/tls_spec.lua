local eventually = require "spec.support.eventually"
local everywhere = require "spec.faults.app"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local PASSWORD = "Zq@Xj:Vk/Wy?Qz#Jx%Kv"

local keys = process.directory "keys"
-- stylua: ignore
process.check {
  "openssl", "req", "-x509", "-nodes", "-days", "2", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1",
  "-subj", "/CN=carrier", "-keyout", "client.key", "-out", "client.crt", directory = keys,
}
process.check { "chmod", "a+rx", keys }
local server = postgres.start {
  tls = true,
  settings = { ssl_ca_file = keys .. "/client.crt" },
  hba = [[
host all postgres 127.0.0.1/32 trust
hostssl all carrier 127.0.0.1/32 cert
hostssl all all 127.0.0.1/32 scram-sha-256
]],
}
server:sql(("create role carrier login; create role app login password '%s'"):format(PASSWORD))

local function url(changes)
  local parts = { host = "localhost", hostaddr = "127.0.0.1", user = "app", sslmode = "verify-full" }
  parts.sslrootcert = server.certificate
  for name, value in pairs(changes) do
    parts[name] = value
  end
  return server:url_with(parts)
end

everywhere("over TLS", function(app)
  local function refusal(options)
    options.acquire_timeout = 0.1
    app:open(options)
    local outcome = eventually(function()
      local found = app:query "select 1"
      return app:stats().last_error and found.code == "unavailable" and found
    end)
    local everything = require("cjson").encode { outcome, app:stats(), app:run("events", "connect_error") }
    for piece in PASSWORD:gmatch "%a%a" do
      assert.is_nil(everything:gsub("/tmp[^ ]*", ""):find(piece), everything)
    end
    return outcome.message
  end

  it("SCRAM takes an awkward password as an option, or escaped in the URL", function()
    app:open { url = url {}, password = PASSWORD, acquire_timeout = 20 }
    assert.is_true(app:value "select ssl from pg_stat_ssl where pid = pg_backend_pid()")
    app:finish()
    app:open { url = url { password = PASSWORD, channel_binding = "require" }, acquire_timeout = 20 }
    assert.equal("app", app:value "select current_user")
  end)

  it("a wrong password is named as the cause, and never shown", function()
    assert.matches("password authentication failed", refusal { url = url { password = PASSWORD .. "!" } })
  end)

  it("a wrong server name is named as the cause", function()
    assert.matches(
      "does not match host name",
      refusal { url = url { host = "elsewhere" }, password = PASSWORD }
    )
  end)

  it("a client certificate is presented, and missed when it is not", function()
    assert.matches("certificate", refusal { url = url { user = "carrier" } })
    app:call(
      "configure",
      { url = url { user = "carrier", sslcert = keys .. "/client.crt", sslkey = keys .. "/client.key" } }
    )
    eventually(function()
      return app:value "select current_user" == "carrier"
    end)
  end)

  it("replies that end anywhere in a TLS record all arrive, and a cancel works", function()
    app:open { url = url {}, password = PASSWORD, min = 1, max = 1, acquire_timeout = 20, query_timeout = 20 }
    for size = 7000, 70000, 1499 do
      assert.equal(size, #app:value(("select repeat('x', %d)"):format(size)))
    end
    assert.equal(20000, #assert(app:query("select repeat('x', 500) from generate_series(1, 20000)").result))
    assert.equal(500000, app:value(("select length('%s')"):format(("y"):rep(500000))))
    assert.equal("query_timeout", app:query("select pg_sleep(600)", { query_timeout = 0.05 }).code)
    assert.equal(1, app:value "select 1")
    assert.equal(1, app:stats().opened)
  end)
end)
