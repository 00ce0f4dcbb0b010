local cistern = require "cistern"
local eventually = require "spec.support.eventually"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local database = postgres.shared()
local fails, reach = pools.fails, pools.reach

local function as(pool, client, timeout)
  return assert(pool:with { client = client, acquire_timeout = timeout })
end

describe("overload", function()
  local open = pools.opener(database)

  it("runs up to max, queues up to max_waiting, and refuses the rest with a hint", function()
    local pool, outcomes = open { max = 2, max_waiting = 3 }, {}
    pools.many(9, function()
      local _, _, code, details = pool:query "select pg_sleep(0.05)"
      outcomes[code or "served"] = (outcomes[code or "served"] or 0) + 1
      assert.is_true(not code or details.retry_after > 0 and details.outcome == "not_sent")
    end)
    assert.same({ served = 5, overloaded = 4 }, outcomes)
    assert.equal(4, pool:stats().rejected)
  end)

  it("that lasts is refused early for those who cannot wait it out", function()
    local pool, refusal = open { max = 1, acquire_timeout = 60 }, nil
    pools.many(61, function(index)
      while index > 1 and not refusal do
        assert(pool:query "select pg_sleep(0.005)")
      end
      local give_up = cistern.now() + 20
      while not refusal do
        local _, message, code = as(pool, nil, 0.1):query "select pg_sleep(0)"
        refusal = (code == "overloaded" or cistern.now() > give_up) and message
      end
    end)
    assert.matches("would leave this call no time", refusal)
  end)

  it("is told from an outage, which fails fast once it has lasted", function()
    local pool = open { url = database:url_with { port = process.free_port() }, acquire_timeout = 600 }
    fails("unavailable", "refused", pool:query "select 1")
    fails("unavailable", "refused", pool:query "select 1")
    reach(pool, { timeouts = 0, rejected = 2, down = true })
  end)
end)

describe("client rules", function()
  local open = pools.opener(database)

  it("admit by name and range, and deny the rest", function()
    local pool =
      open { clients = { shop = {}, ["10.2.0.0/16"] = {}, ["2001:db8::/32"] = {}, ["*"] = { deny = true } } }
    for _, client in ipairs { "shop", "10.2.3.4", "2001:db8::7" } do
      assert(as(pool, client):query "select 1")
    end
    fails("denied", "10.3.0.1", as(pool, "10.3.0.1"):query "select 1")
    fails("denied", "unnamed", pool:query "select 1")
  end)

  it("hold a client to its cap without blocking others, and keep a reserve", function()
    local pool = open { max = 3, clients = { reports = { max = 1 }, checkout = { reserve = 1 } } }
    local report = assert(as(pool, "reports"):acquire())
    pools.together(function()
      assert(as(pool, "reports", 30):query "select 1")
    end, function()
      reach(pool, { waiting = 1 })
      local other = assert(pool:acquire())
      fails("timeout", "1 are reserved", as(pool, "browse", 0.05):query "select 1")
      assert(as(pool, "checkout"):query "select 1")
      other:release()
      report:release()
    end)
    assert.equal(2, pool:stats().clients.reports.acquired)
  end)

  it("serve the higher priority first", function()
    local pool, order = open { max = 1, clients = { checkout = { priority = 10 } } }, {}
    local conn = assert(pool:acquire())
    pools.many(4, function(index)
      if index == 4 then
        reach(pool, { waiting = 3 })
        return conn:release()
      end
      local lease = assert(as(pool, index == 3 and "checkout" or "browse"):acquire())
      order[#order + 1] = index
      lease:release()
    end)
    assert.same({ 3, 1, 2 }, order)
  end)

  it("take back a client's connections, rolled back, when they say so", function()
    database:sql "create table taken (n int)"
    local pool = open { clients = { cron = { max = 1, on_violation = "revoke" } } }
    local first = assert(as(pool, "cron"):acquire())
    assert(first:script "begin; insert into taken values (1)")
    assert.equal(0, pools.value(as(pool, "cron"), "select count(*) from taken"))
    fails("cancelled", "broke a rule", first:query "commit")
    first:release()
    assert.equal(0, database:number "select count(*) from taken")
  end)

  it("are written to the log at a bounded rate, with the name as text", function()
    local result = process.run(process.lua {
      database.url,
      source = [[
        local cistern = require "cistern"
        local pool = assert(cistern.pool { url = arg[1], clients = { quiet = { deny = true }, ["*"] = { deny = true, log = "warn" } } })
        for _ = 1, 1000 do
          pool:with({ client = "a\nb" }):query "select 1"
          pool:with({ client = "quiet" }):query "select 1"
        end
        pool:close()]],
    })
    local _, lines = result.errors:gsub("client 'a%?b' broke deny in the rule '%*'[^\n]*\n", "")
    assert.is_true(lines >= 1 and lines <= 32, result.errors)
    assert.not_matches("quiet", result.errors)
  end)

  it("change live, by configure or a policy, and stay when the new ones are bad", function()
    local pool = open { max = 4, clients = { spam = { deny = true } } }
    fails("invalid", "malformed range", pool:configure { clients = { ["10.2.0.0/40"] = { max = 1 } } })
    fails("invalid", "add up to 5", pool:configure { clients = { a = { reserve = 3 }, b = { reserve = 2 } } })
    fails("invalid", 'did you mean "priority"', pool:configure { clients = { a = { priorty = 1 } } })
    local policy = "return function() return { clients = { reports = { deny = true } } } end"
    assert(pool:configure { policy = process.file("festival.lua", policy) })
    eventually(function()
      fails("denied", "reports", as(pool, "reports"):query "select 1")
    end)
    fails("denied", "spam", as(pool, "spam"):query "select 1")
    assert(pool:configure { clients = {} })
    assert(as(pool, "spam"):query "select 1")
  end)

  it("count unnamed callers, and long names under their start", function()
    local pool, start = open {}, ("n"):rep(63)
    local held = { assert(pool:acquire()), assert(as(pool, start .. "a"):acquire()) }
    assert(as(pool, start .. "b"):acquire()):release()
    local clients = pool:stats().clients
    assert.same({ 1, 1, 2 }, { clients[""].busy, clients[start].busy, clients[start].acquired })
    assert.is_nil(clients["(other)"])
    for _, conn in ipairs(held) do
      conn:release()
    end
    assert.equal(0, pool:stats().clients[start].busy)
  end)

  it("keep figures for a bounded number of names", function()
    local pool, count = open { clients = { ["*"] = { max = 1 } } }, 0
    for index = 1, 3000 do
      assert(as(pool, "client " .. index):acquire()):release()
    end
    for _ in pairs(pool:stats().clients) do
      count = count + 1
    end
    assert.equal(513, count)
    assert.equal(3000 - 512, pool:stats().clients["(other)"].acquired)
  end)
end)
