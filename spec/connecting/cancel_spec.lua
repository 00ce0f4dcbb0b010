local eventually = require "spec.support.eventually"
local pgbouncer = require "spec.support.pgbouncer"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"
local proxies = require "spec.support.proxy"

local server = postgres.start { tls = true }

-- By the library that this process has loaded.
local function libpq_encrypts_cancels()
  local maps = assert(io.open "/proc/self/maps")
  local library = assert(io.open(maps:read("*a"):match "/%S*/libpq%.so%S*", "rb"))
  local found = library:read("*a"):find("PQcancelCreate", 1, true) ~= nil
  maps:close()
  library:close()
  return found
end

describe("a cancel under sslmode=require", function()
  local open = pools.opener(server)

  -- The proxy counts only the cancels that it can read.
  local function check(behind)
    local proxy = proxies.start(behind)
    local url = behind:url_with { port = proxy.port, sslmode = "require" }
    local pool = open { url = url, min = 1, max = 1, acquire_timeout = 20, connect_timeout = 20 }
    assert(pool:wait_ready(20))
    pools.fails("query_timeout", "", pool:with({ query_timeout = 0.1 }):query "select pg_sleep(600)")
    assert.equal(1, pools.value(pool, "select 1"))
    eventually(function()
      return server:sessions "state = 'active'" == 0
    end)
    local stats = pool:stats()
    assert.is_true(stats.cancels > 0)
    assert.equal(1, stats.opened)
    assert.equal(libpq_encrypts_cancels() and 0 or stats.cancels, proxy:stats().cancels)
  end

  it("is encrypted wherever libpq can, and saves the connection", function()
    check(server)
  end)

  it("does the same through PgBouncer", function()
    check(pgbouncer.start(server, {
      client_tls_sslmode = "require",
      client_tls_cert_file = server.certificate,
      client_tls_key_file = server.directory .. "/server.key",
    }))
  end)
end)
