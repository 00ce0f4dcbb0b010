-- The adapter's own pools: `connect` tells the truth, and `disconnect` leaves no more than pgmoon would.
local cistern = require "cistern"
local eventually = require "spec.support.eventually"
local pgmoon = require "cistern.pgmoon"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local proxy = require "spec.support.proxy"

local server = postgres.start {
  settings = { unix_socket_directories = "." },
  hba = "local all postgres trust\nhost all postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256",
}

local function new(changes)
  local config = server:address()
  for name, value in pairs(changes or {}) do
    config[name] = value
  end
  return pgmoon.new(config)
end

local function connect(changes)
  local pg = new(changes)
  assert(pg:connect())
  return pg
end

local function await_sessions(count)
  eventually(function()
    assert.equal(count, server:sessions "application_name = 'pgmoon'")
  end)
end

describe("a pool of the adapter's own", function()
  after_each(function()
    for _, pool in ipairs(cistern.pools()) do
      assert(pool:close { timeout = 1 })
    end
  end)

  it("fails `connect` at the first refusal, in pgmoon's words, and tries no more", function()
    local pg = new { database = "later" }
    assert.same({ nil, 'FATAL: database "later" does not exist' }, { pg:connect() })
    assert.equal("unavailable", pg:last_error())
    assert.matches("cannot reach the database", select(2, pg:last_error()), nil)
    cistern.sleep(0.2)
    assert.equal(1, cistern.get("pgmoon"):stats().connect_errors)
    server:create_database "later"
    assert(pg:connect())
    assert.same({ nil, "connection refused" }, { new({ port = process.free_port() }):connect() })
    local no_tls = "the server does not support SSL connections"
    assert.same({ nil, no_tls }, { new({ ssl = true, ssl_required = true }):connect() })
    assert.same({ nil, "missing database for connect" }, { new({ database = false }):connect() })
    assert.matches("socket_path", select(2, new({ socket_path = "/x" }):connect()), nil)
  end)

  it("times `connect` out", function()
    local silent = proxy.start(server)
    silent:silence()
    local pg = new { port = silent.port }
    pg.sock:settimeout(50)
    assert.same({ nil, "timeout" }, { pg:connect() })
  end)

  it("fails `connect` while the server is away, and not once it is back", function()
    local pg = connect()
    server:stop()
    pools.reach(cistern.get "pgmoon", { total = 0 })
    assert.same({ nil, "connection refused" }, { pg:connect() })
    server:start()
    assert(pg:connect() and pg:query "select 1")
  end)

  it("ends its sessions at `disconnect`, whatever they were doing", function()
    server:create_database "dropped"
    pools.many(6, function(n)
      local pg = connect { database = "dropped" }
      pg:settimeout(n == 1 and 100 or 20000)
      pg:query(({ "select pg_sleep(20)", "begin", "set work_mem = '9MB'" })[n] or "select pg_sleep(0.05)")
      assert(pg:disconnect())
    end)
    server:sql "drop database dropped"
  end)

  it("keeps what `keepalive` gave back, and what others hold", function()
    local kept, holder, leaver = connect(), connect(), connect()
    for _, pg in ipairs { kept, holder, leaver } do
      assert(pg:query "set work_mem = '9MB'")
    end
    kept:keepalive()
    leaver:disconnect()
    await_sessions(2)
    assert.equal("9MB", holder:query("show work_mem")[1].work_mem)
    assert(kept:connect())
    assert.equal(0, kept.sock:getreusedtimes())
    assert.equal("4MB", kept:query("show work_mem")[1].work_mem)
    kept:disconnect()
    holder.sock:close()
    await_sessions(0)
  end)

  it("gives the next `connect` what ALTER ROLE has set, and leaves other sessions alone", function()
    server:sql "create role altered login password 'first'"
    local login = { user = "altered", password = "first" }
    local admin, holder = connect(), connect(login)
    assert(holder:query "set work_mem = '5MB'")
    for n = 11, 15 do
      local pg = connect(login)
      assert(pg:query "select 1")
      assert(admin:query(("alter role altered set work_mem = '%dMB'; select 1"):format(n)))
      assert(pg:disconnect() and pg:connect())
      assert.equal(n .. "MB", pg:query("show work_mem")[1].work_mem)
      pg:disconnect()
    end
    assert.equal("5MB", holder:query("show work_mem")[1].work_mem)
    assert(admin:query "alter role altered password 'second'" and holder:disconnect())
    assert.matches("password authentication failed", select(2, holder:connect()), nil)
    admin:disconnect()
  end)

  it("stops connecting to a database that is gone, once its object has disconnected", function()
    server:create_database "recreated"
    local pg = connect { database = "recreated" }
    local pool = cistern.get "pgmoon"
    server:sql "drop database recreated with (force)"
    pools.reach(pool, { total = 0 })
    pg:settimeout(200)
    assert.is_nil(pg:query "select 1")
    pools.reach(pool, { down = true })
    pg:disconnect()
    pools.reach(pool, { down = false, total = 0 })
    server:create_database "recreated"
    pg:settimeout(20000)
    assert.is_true(pg:connect())
    assert.is_nil(pg:last_error())
  end)

  it("takes the settings that a cosocket does", function()
    local pg = connect { host = "[127.0.0.1]", pool_name = "", backlog = false, password = false }
    pg.sock:settimeouts(20000, nil, 30)
    assert.matches("timeout$", select(2, pg:query "select pg_sleep(5)"), nil)
    pg.sock:settimeouts(20000, nil, nil)
    assert(pg:query "select pg_sleep(0.06)")
    pg:disconnect()
    assert(
      connect({ host = ("unix:%s/.s.PGSQL.%d"):format(server.directory, server.port), port = 1 }):query "select 1"
    )
  end)

  it("bounds a reply's notices by max_result_size", function()
    local pg = connect { cistern = { max_result_size = 100000 } }
    assert.is_nil(pg:query "do $$ begin for n in 1..200000 loop raise notice '%', n; end loop; end $$")
    assert.equal("too_large", pg:last_error())
    pg:disconnect()
  end)

  it("keeps a `min` that it was given", function()
    local first, second = connect { cistern = { min = 1 } }, connect { cistern = { min = 1 } }
    assert(first:query "begin" and second:query "begin")
    local pool = cistern.get "pgmoon"
    pools.reach(pool, { connecting = 0 })
    local opened = pool:stats().opened
    first:disconnect()
    second:disconnect()
    pools.reach(pool, { total = 1, idle = 1, opened = opened })
  end)

  it("never takes back a session that only has settings, unless max_hold is given", function()
    local daemon, bounded = connect(), connect { pool_name = "bounded", cistern = { max_hold = 0.1 } }
    assert(cistern.get("pgmoon"):configure { max_hold = 0.05 })
    assert(daemon:query "set work_mem = '9MB'" and bounded:query "set work_mem = '9MB'")
    pools.reach(cistern.get "bounded", { busy = 0 })
    assert.equal("9MB", daemon:query("show work_mem")[1].work_mem)
    assert.is_nil(bounded:query "select 1")
    daemon:disconnect()
  end)

  it("closes unused pools once there are many", function()
    local idle = connect()
    for n = 1, 60 do
      assert.is_nil(new({ user = "nobody", password = "guess " .. n }):connect())
    end
    assert.is_true(#cistern.pools() <= 17)
    assert(idle:query "select 1")
  end)

  it("passes bytes as they are, in a database of any encoding", function()
    server:sql "create database latin encoding 'LATIN1' template template0"
    local pg = connect { database = "latin" }
    assert.same({ { v = "\233", same = true } }, (pg:query "select chr(233) v, chr(233) = '\233' same"))
  end)

  it("opens no pool for each new credentials function", function()
    local function options(name)
      return {
        pool_name = name,
        cistern = {
          credentials = function()
            return { password = name or "unused" }
          end,
        },
      }
    end
    connect(options())
    assert.matches("give each a pool_name", select(2, new(options()):connect()), nil)
    assert(connect(options "named"):query "select 1" and connect(options "named"):query "select 1")
    assert.equal(2, #cistern.pools())
  end)
end)
