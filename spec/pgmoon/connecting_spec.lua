-- The adapter reaches what it was asked for, and no less securely than pgmoon.
local cistern = require "cistern"
local eventually = require "spec.support.eventually"
local pgmoon = require "cistern.pgmoon"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local secure = postgres.start {
  tls = true,
  hba = "hostssl all clear 127.0.0.1/32 reject\nhost all all 127.0.0.1/32 trust\n",
}
local plain = postgres.shared()
secure:sql "create role clear login; create role second login"
secure:create_database "other"

local keys = process.directory "keys"
-- stylua: ignore
process.check {
  "openssl", "req", "-x509", "-nodes", "-days", "2", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1",
  "-subj", "/CN=stranger", "-keyout", "ca.key", "-out", "ca.crt", directory = keys,
}
local WRONG_CA = keys .. "/ca.crt"

local function config_for(server, changes)
  local config = server:address()
  for name, value in pairs(changes) do
    config[name] = value
  end
  return config
end

local function ask(config, sql)
  local pg = pgmoon.new(config)
  assert(pg:connect())
  local row = assert(pg:query(sql))[1]
  pg:keepalive()
  return row
end

local function protocol(server, changes)
  return ask(config_for(server, changes), "select version from pg_stat_ssl where pid = pg_backend_pid()").version
end

local function refused(pattern, server, changes)
  changes.cistern = { acquire_timeout = 0.1 }
  eventually(function()
    local ok, message = pgmoon.new(config_for(server, changes)):connect()
    assert.is_nil(ok)
    assert.matches(pattern, message)
  end)
end

describe("the adapter", function()
  after_each(function()
    for _, pool in ipairs(cistern.pools()) do
      assert(pool:close())
    end
  end)

  it("encrypts whenever it is asked to and the server can", function()
    assert.is_nil(protocol(secure, {}))
    assert.matches("TLS", protocol(secure, { ssl = true, ssl_verify = false, cafile = WRONG_CA }))
    assert.matches("TLS", protocol(secure, { ssl = true, ssl_required = true, cafile = WRONG_CA }))
    assert.is_nil(protocol(plain, { ssl = true }))
    refused("does not support SSL", plain, { ssl = true, ssl_required = true })
    refused("rejects connection", secure, { ssl = true, user = "clear" })
    refused("certificate", secure, { ssl = true, cert = keys .. "/ca.key", key = keys .. "/ca.key" })
  end)

  it("honours a security option, or refuses it", function()
    local function luasec(options)
      return { ssl = true, luasec_opts = options }
    end
    assert.equal("TLSv1.2", protocol(secure, { ssl = true, ssl_version = "tlsv1_2" }))
    assert.equal(
      "TLSv1.3",
      protocol(secure, luasec { protocol = "tlsv1_3", options = { "all", "no_tlsv1" } })
    )
    assert.matches(
      "TLS",
      protocol(secure, luasec { verify = { "peer" }, cafile = secure.certificate, mode = "client" })
    )
    refused("verify failed", secure, luasec { verify = "peer", cafile = WRONG_CA })
    refused("luasec_opts.ciphers cannot", secure, luasec { ciphers = "HIGH" })
    refused("ssl_version = sslv3 cannot", secure, { ssl = true, ssl_version = "sslv3" })
    refused("cqueues_openssl_context cannot", secure, { ssl = true, cqueues_openssl_context = {} })
    refused("Unix socket", secure, { ssl = true, ssl_required = true, socket_path = keys .. "/.s.PGSQL.1" })
  end)

  it("says what to set when a certificate cannot be verified", function()
    local function verifying(changes)
      changes.ssl, changes.ssl_verify = true, changes.ssl_verify or true
      return changes
    end
    refused("^ssl_verify needs .* set cafile", secure, verifying { cafile = keys .. "/absent" })
    refused("another authority: set cafile", secure, verifying { cafile = WRONG_CA })
    refused('set host to the name .* ssl_verify = "ca"', secure, verifying { cafile = secure.certificate })
    assert.matches("TLS", protocol(secure, verifying { cafile = secure.certificate, host = "localhost" }))
    assert.matches("TLS", protocol(secure, verifying { cafile = secure.certificate, ssl_verify = "ca" }))
    refused("verify failed", secure, verifying { cafile = WRONG_CA, ssl_verify = "ca" })
    refused("cert must be the path of a file", secure, { ssl = true, cert = {} })
  end)

  it("uses a given pool only for what that pool leads to", function()
    local pool = assert(cistern.pool { url = secure.url })
    assert.equal("postgres", ask(config_for(secure, { pool = pool, host = "localhost" }), "select user").user)
    refused("asks for database other", secure, { pool = pool, database = "other" })
    refused("asks for user second", secure, { pool = pool, user = "second" })
    refused("asks for port", plain, { pool = pool, database = "postgres" })
    refused("asks for sslmode verify%-full", secure, { pool = pool, ssl = true, ssl_verify = true })
    refused("asks for sslmode require", secure, { pool = pool, ssl = true })
    local lax = assert(cistern.pool { url = plain:url_with { sslmode = "require" }, tls_optional = true })
    refused("asks for tls_optional false", plain, { pool = lax, ssl = true, ssl_required = true })
    local config =
      config_for(plain, { ssl = true, ssl_required = true, cistern = { url = "connect_timeout=5" } })
    assert.matches("would replace the TLS options", select(2, pgmoon.new(config):connect()), nil)
    refused("missing user", secure, { user = "" })
  end)

  it("shares no pool between configurations that act as different roles", function()
    for _, role in ipairs { "second", "clear" } do
      assert.equal(
        role,
        ask(config_for(secure, { cistern = { init_sql = "set role " .. role } }), "select user").user
      )
    end
  end)

  it("reaches a second database and user beside the installed pool, whatever the environment says", function()
    local output = process.check(process.lua {
      env = { PGHOSTADDR = "127.0.0.2" },
      source = ([[
        local pool = assert(require("cistern").pool { url = %q, name = "app" })
        assert(require("cistern.pgmoon").install { pool = "app" })
        for _, config in ipairs { {}, { database = "postgres" }, { database = "other", user = "second", port = %d } } do
          local pg = require("pgmoon").new(config)
          assert(pg:connect())
          print(pg:query("select concat_ws(' ', current_database(), user, current_setting('application_name')) as v")[1].v)
        end]]):format(secure:url_with { hostaddr = "127.0.0.1" }, secure.port),
    })
    assert.equal("postgres postgres app\npostgres postgres app\nother second pgmoon\n", output)
  end)
end)
