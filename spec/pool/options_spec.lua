local cistern = require "cistern"
local eventually = require "spec.support.eventually"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local database = postgres.shared()
local fails, value = pools.fails, pools.value

describe("a pool's options", function()
  local open = pools.opener(database)

  it("are refused by their cause", function()
    fails("invalid", "acquire_timeout", cistern.pool { aquire_timeout = 1 })
    fails("invalid", 'unknown option "polcy"; did you mean "policy"', cistern.pool { polcy = "x" })
    fails("invalid", "min.*max", cistern.pool { min = 5, max = 2 })
    fails("invalid", "query_timeout", cistern.pool { query_timeout = -1 })
    fails("invalid", "max.*not a table", cistern.pool { max = {} })
    fails("invalid", "zero byte", cistern.pool { user = "a\0b" })
    fails("invalid", "loop", cistern.pool { loop = "epoll" })
    fails("invalid", "types.jsonb", cistern.pool { types = { jsonb = 1 } })
    fails("invalid", "did you mean 'deadline'", open():with { dedline = 1 })
    fails("invalid", "deadline", open():with { deadline = "soon" })
    assert.equal(2, #cistern.pools())
  end)

  it("count when a call's table inherits them", function()
    local function inheriting(defaults, own)
      return setmetatable(own or {}, { __index = defaults })
    end
    local pool = open()
    local strict = inheriting({ isolation = "serializable", read_only = false }, { read_only = true })
    local modes = pool:transaction(strict, function(conn)
      return value(conn, "show transaction_isolation") .. " " .. value(conn, "show transaction_read_only")
    end)
    assert.equal("serializable on", modes)
    assert.equal("7MB", value(pool:with(inheriting { settings = { work_mem = "7MB" } }), "show work_mem"))
    assert.equal(0, pool:kill(inheriting({ id = 123456 }, { idle_for = 0 })))
  end)

  it("never show a password that was given to the wrong option", function()
    for _, text in ipairs { "postgresql://app:hunter@127.0.0.1/shop", "password=hunter" } do
      for _, name in ipairs {
        "policy_params",
        "policy_interval",
        "dry_run",
        "workers",
        "on_bad_policy",
        "loop",
        "types",
        "max",
        "clients",
        "budget",
      } do
        local pool, message = cistern.pool { [name] = text }
        assert.is_nil(pool)
        assert.matches(name, message)
        assert.not_matches("hunter", message)
      end
    end
  end)

  it("never show a password, however the URL is malformed", function()
    for _, url in ipairs {
      "postgresql://app:hunter%zz@127.0.0.1/shop",
      "postgresql://app:my@hunter@127.0.0.1/shop",
      "postgresql://app:hunter/2@127.0.0.1/shop",
      "postgresql://app:hunter@[::1/shop",
      "postgresql://app:hunter",
      "postgresql://127.0.0.1?password=my@hunter",
      "mysql://app:hunter@127.0.0.1/shop",
      "host=127.0.0.1 password=my hunter",
      "host=127.0.0.1 password=my hunter=2",
    } do
      local pool, message, code = cistern.pool { url = url }
      assert.same({ nil, "invalid" }, { pool, code }, url)
      assert.matches("url", message)
      assert.is_nil(message:find "hunter", message)
    end
    fails("invalid", "sslmod", cistern.pool { url = "postgresql://127.0.0.1/shop?sslmod=require" })
  end)

  it("give each pool a name of its own", function()
    local first, second = open(), open()
    assert.same({ "default", "default-2" }, { first.name, second.name })
    assert.equal(second, cistern.get "default-2")
    fails("invalid", "already open", cistern.pool { name = "default" })
  end)

  it("let parts override the URL", function()
    assert.equal("postgres", value(open { database = "postgres" }, "select current_database()"))
  end)

  it("make a pool while the database is down, whose queries name the cause", function()
    local pool = open { port = process.free_port(), acquire_timeout = 0.5 }
    assert.equal("not_sent", fails("unavailable", "refused", pool:query "select 1").outcome)
    fails("unavailable", "refused", pool:wait_ready(0.1))
  end)

  it("name a failing init_sql", function()
    local pool = open { init_sql = "select nonsense" }
    eventually(function()
      return pool:stats().last_error
    end)
    fails("unavailable", "init_sql failed.*nonsense", pool:wait_ready(0.1))
    assert(pool:configure { init_sql = "select 1" })
    assert(pool:wait_ready(20))
  end)
end)

describe("hooks", function()
  local open = pools.opener(database)

  it("get their events as a call ends", function()
    local pool, seen = open { name = "hooked", min = 0, slow_query = 0.001 }, {}
    for _, name in ipairs { "connect", "acquire", "slow_query", "release", "disconnect" } do
      assert(pool:on(name, function(event)
        seen[#seen + 1], seen[name] = event.event, event
      end))
    end
    assert(pool:with({ client = "web" }):query("select pg_sleep(0.01), $1", "a secret"))
    assert.equal("connect acquire slow_query release", table.concat(seen, " "))
    assert.same({ "hooked", "web" }, { seen.acquire.pool, seen.acquire.client })
    assert.equal("select pg_sleep(0.01), $1", seen.slow_query.sql)
    assert(pool:close())
    assert.equal("pool_closed", seen.disconnect.reason)
    fails("invalid", "did you mean 'resize'", pool:on("resise", print))
  end)

  it("cannot fail a query, nor wait", function()
    local pool, refusal = open(), nil
    local function broken()
      refusal = select(2, pool:query "select 2")
      error "broken hook"
    end
    pool:on("release", broken)
    assert.equal(1, value(pool, "select 1"))
    assert.matches("must not wait", refusal)
    assert.matches("broken hook", pool:stats().hook_error)
    pool:off("release", broken)
    assert(pool:query "select 1")
    assert.equal(1, pool:stats().hook_errors)
  end)

  it("get the server's notices, which never reach stderr", function()
    local child = process.run(process.lua {
      source = ([[
        local pool = assert(require("cistern").pool { url = %q })
        assert(pool:query "do $$ begin raise warning 'unheard'; end $$")
        pool:on("notice", function(event) io.write(event.severity, " ", event.message, " ", event.hint) end)
        assert(pool:query "do $$ begin raise notice 'heard' using hint = 'listen'; end $$")
      ]]):format(database.url),
    })
    assert.same({ 0, "NOTICE heard listen", "" }, { child.status, child.output, child.errors })
  end)

  it("are not shown a password that a statement sets", function()
    local pool = open()
    pool:query "alter role nobody_at_all password 'hunter2'"
    assert.equal("alter role nobody_at_all password ...", pool:statements()[1].sql)
  end)
end)
