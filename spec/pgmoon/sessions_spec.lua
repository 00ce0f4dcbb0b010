-- The adapter's own pools: `connect` tells the truth, and `disconnect` leaves no more than pgmoon would.
local cistern = require "cistern"
local eventually = require "spec.support.eventually"
local pgmoon = require "cistern.pgmoon"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local proxy = require "spec.support.proxy"

local server = postgres.start()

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
