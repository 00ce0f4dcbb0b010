-- The phases of a TLS handshake, as a server and as a proxy, and TLS to PostgreSQL on the server's own OpenSSL.

local eventually = require "spec.support.eventually"
local kit = require "spec.nginx.kit"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local keys = process.directory "keys"
-- stylua: ignore
process.check {
  "openssl", "req", "-x509", "-nodes", "-days", "2", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1",
  "-subj", "/CN=localhost", "-keyout", "site.key", "-out", "site.crt", directory = keys,
}

local CERTIFICATE = ("ssl_certificate @/site.crt; ssl_certificate_key @/site.key;"):gsub(
  "@",
  { ["@"] = keys }
)
local MAKE_POOL = "assert(cistern.pool { name = 'shop', url = url, min = 1, max = 1 }) collectgarbage 'stop'"
local TRY = "require('spec.nginx.try').try 'handshake'"
local REPORT =
  "reply { outcomes = require('spec.nginx.try').outcomes.handshake, stats = cistern.get('shop'):stats() }"
local HOLD = "require('spec.nginx.holders').statement()"
local WORKED = { "worked", "worked", "worked" }

-- Without OpenResty's patches, nginx fails a handshake whose Lua waits. Debian's has the one for ssl_certificate.
local it_patched = kit.needing(it, pending, "openresty")

local function block(phase, code)
  return ("%s_by_lua_block { %s }"):format(phase, code)
end

-- Each starts a TLS server with `directives`. It gives its port, and a function that reads REPORT.
local sites = {}

function sites.http(directives, timeout)
  local port = process.free_port()
  local everywhere = directives:find "^ssl_session" and directives or ""
  local server = kit.start {
    init_worker = MAKE_POOL,
    locations = { ["/"] = REPORT },
    http = ("%s server { listen 127.0.0.1:%d ssl; client_header_timeout %s; %s %s }"):format(
      everywhere,
      port,
      timeout or "60s",
      CERTIFICATE,
      everywhere == "" and directives or ""
    ),
  }
  return port, function()
    return server:json "/"
  end, server
end

function sites.stream(directives, timeout)
  local site = ("ssl_handshake_timeout %s; %s %s return 1;"):format(timeout or "60s", CERTIFICATE, directives)
  local server = kit.start {
    stream = { init_worker = MAKE_POOL, servers = { site = site }, sessions = { report = REPORT } },
  }
  return server.ports.site, function()
    return kit.hear(server:dial "report")
  end
end

-- Sessions by id, which is what the session phases are for, end with TLS 1.2.
local function handshake(port, ...)
  return { "openssl", "s_client", "-connect", "127.0.0.1:" .. port, "-tls1_2", "-no_ticket", ... }
end

local function check_idle(report, notes)
  eventually(function()
    local stats = report().stats
    assert.same({ 0, 0, 1 }, { stats.busy, stats.waiting, stats.idle })
  end)
  kit.await_sessions(0, "state <> 'idle'")
  assert.equal(notes, kit.database:number "select count(*) from notes")
end

describe("in a TLS handshake, a query", function()
  after_each(kit.stop)

  for subsystem, start in pairs(sites) do
    for _, phase in ipairs { "ssl_client_hello", "ssl_certificate" } do
      local place = ("%s's %s"):format(subsystem, phase)
      local it_here = place == "http's ssl_certificate" and it or it_patched

      it_here("works in " .. place, function()
        local port, report = start(block(phase, TRY))
        process.check(handshake(port))
        assert.same(WORKED, report().outcomes)
        check_idle(report, 2)
      end)

      it_here("leaves no lease at the end of " .. place, function()
        local port, report = start(block(phase, "require('spec.nginx.holders').lease(function() end)"))
        process.check(handshake(port))
        check_idle(report, 0)
      end)

      it_here("is cancelled when nginx gives up on the handshake in " .. place, function()
        local port, report = start(block(phase, HOLD), "500ms")
        kit.close_gate()
        assert.not_equal(0, process.run(handshake(port)).status)
        check_idle(report, 0)
      end)

      it_here("runs to its end after the client has hung up in " .. place, function()
        local port, report = start(block(phase, HOLD))
        kit.close_gate()
        local client = process.spawn(handshake(port))
        kit.await_at_gate(1)
        client:stop "KILL"
        kit.open_gate()
        check_idle(report, 1)
      end)
    end
  end

  it_patched("works in ssl_session_fetch", function()
    local port, report, server = sites.http(block("ssl_session_fetch", TRY))
    server.options.expected = "cannot yield in sess get cb"
    local session = process.file("session", "")
    process.check(handshake(port, "-sess_out", session))
    process.check(handshake(port, "-sess_in", session))
    if server:log():find(server.options.expected) then
      kit.await_stats { busy = 0, waiting = 0 }
      return pending "works in ssl_session_fetch: this OpenSSL lacks OpenResty's patch for it"
    end
    assert.same(WORKED, report().outcomes)
    check_idle(report, 2)
  end)

  it("is refused in ssl_session_store", function()
    local port, report = sites.http(block("ssl_session_store", TRY))
    process.check(handshake(port))
    for index = 1, 3 do
      assert.matches("^invalid: .*ssl_session_store", report().outcomes[index])
    end
    check_idle(report, 0)
  end)

  for _, phase in ipairs { "proxy_ssl_certificate", "proxy_ssl_verify" } do
    local it_proxied = kit.needing(it, pending, phase .. "_by_lua_block")

    local lua = ("proxy_ssl_verify on; proxy_ssl_name localhost; proxy_ssl_trusted_certificate %s/site.crt; %s"):format(
      keys,
      block(phase, TRY)
    )

    local function upstream(port)
      return ("server { listen 127.0.0.1:%d ssl; ssl_verify_client optional_no_ca; %s return 204; }"):format(
        port,
        CERTIFICATE
      )
    end

    it_proxied("works in http's " .. phase, function()
      local port = process.free_port()
      local server = kit.start {
        init_worker = MAKE_POOL,
        http = upstream(port),
        locations = { ["/"] = REPORT },
        server = ("location = /far { proxy_pass https://127.0.0.1:%d; %s }"):format(port, lua),
      }
      assert.equal(204, server:get("/far").status)
      assert.same(WORKED, server:json("/").outcomes)
    end)

    it_proxied("works in stream's " .. phase, function()
      local port = process.free_port()
      local far = ("proxy_pass 127.0.0.1:%d; proxy_ssl on; %s"):format(port, lua)
      local server = kit.start {
        http = upstream(port),
        stream = { init_worker = MAKE_POOL, servers = { far = far }, sessions = { report = REPORT } },
      }
      local client = server:dial "far"
      assert(client:send "GET / HTTP/1.0\r\n\r\n")
      assert.matches("^HTTP/1.1 204", assert(client:receive "*a"))
      client:close()
      assert.same(WORKED, kit.hear(server:dial "report").outcomes)
    end)
  end
end)

describe("on the OpenSSL that nginx has loaded, TLS to PostgreSQL", function()
  local READ = [[
    local pool = assert(cistern.pool { url = url .. ngx.unescape_uri(ngx.var.arg_more), acquire_timeout = 5 })
    local rows, message = pool:query "select ssl, repeat('x', 2000000) as text from pg_stat_ssl where pid = pg_backend_pid()"
    pool:close()
    reply { ssl = rows and rows[1].ssl, length = rows and #rows[1].text, message = message }]]
  local database, server

  lazy_setup(function()
    local hba = "host all postgres 127.0.0.1/32 trust\nhostssl all app 127.0.0.1/32 scram-sha-256\n"
    database = postgres.start { tls = true, hba = hba }
    database:sql "create role app login password 'word'"
    server = kit.start {
      url = database:url_with {
        host = "localhost",
        hostaddr = "127.0.0.1",
        user = "app",
        password = "word",
        sslmode = "verify-full",
        channel_binding = "require",
      },
      locations = { ["/"] = READ },
    }
  end)
  lazy_teardown(kit.stop)

  it("verifies the server, binds the password to the channel, and reads a large result", function()
    assert.same(
      { ssl = true, length = 2000000 },
      server:json("/?more=%26sslrootcert=" .. database.certificate)
    )
  end)

  it("refuses a server that another authority signed", function()
    assert.matches(
      "certificate verify failed",
      server:json("/?more=%26sslrootcert=" .. keys .. "/site.crt").message
    )
  end)
end)
