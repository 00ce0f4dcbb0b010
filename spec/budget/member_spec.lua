-- Each pool is a member of its own, so several in one process make a fleet.

local cistern = require "cistern"
local eventually = require "spec.support.eventually"
local fleet = require "cistern.fleet"
local pgbouncer = require "spec.support.pgbouncer"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local database = postgres.shared()
local fails = pools.fails

-- The statistics of the fleet are given as fleet_members, and so on.
local function reach(pool, wanted)
  local function stats()
    local flat = pool:stats()
    for name, value in pairs(flat.fleet or { total = 0 }) do
      flat["fleet_" .. name] = value
    end
    return flat
  end
  pools.reach({ stats = stats }, wanted)
end

describe("a member of a budget", function()
  local open, budgets = pools.opener(database), 0
  before_each(function()
    budgets = budgets + 1
  end)

  local function join(total, options)
    options = options or {}
    options.budget = { name = "it's budget " .. budgets, total = total }
    return open(options)
  end

  it("is not cut by a total that suffices, and its upkeep is not in its figures", function()
    local pool = join(100, { reset = "always" })
    assert(pool:wait_ready())
    reach(pool, { fleet_members = 1, fleet_total = 100, fleet_share = 11, min = 2, max = 10, total = 2 })
    reach(pool, { acquired = 0, queries = 0, errors = 0 })
    assert(pool:query "discard all")
    assert.equal(11, assert(fleet.members(pool))[1].claim)
  end)

  it("has its min and its reserve cut, and says so", function()
    local pool, last = join(4, { min = 6, clients = { checkout = { reserve = 5 } } }), nil
    pool:on("resize", function(event)
      last = event
    end)
    assert(pool:wait_ready())
    reach(pool, { min = 4, total = 4 })
    assert.same({ "budget", 6, 2 }, { last.clamped_by, last.asked_min, last.reserve_cut })
    assert.matches("a share of 4 out of 4", last.reason)
    assert(pool:query "select 1")
  end)

  it("makes room for a newcomer, and gives its share back when it closes", function()
    local first = join(6, { min = 6 })
    reach(first, { total = 6 })
    local second = join(6, { min = 6 })
    reach(second, { total = 3, fleet_members = 2 })
    eventually(function()
      assert.equal(3, first:stats().closed_by.budget)
    end)
    assert(first:close())
    local lasting = "select count(*) from cistern.members_v1 where expires > now() + '1 s' and pool = '%s'"
    assert.equal(0, database:number(lasting:format(first.name)))
    reach(second, { total = 6, fleet_members = 1 })
  end)

  it("goes without, once it has joined, if the total does not reach it and nobody drains", function()
    local first, second = join(1), join(1)
    local function share(pool)
      pool:with({ acquire_timeout = 0.05 }):query "select 1"
      local standing = pool:stats().fleet
      return standing.members == 2 and standing.share or 2
    end
    eventually(function()
      return share(first) + share(second) == 1
    end)
  end)

  it("goes by the smallest configured total, unless a policy sets one", function()
    local first, second = join(30), join(12)
    reach(first, { fleet_total = 12, fleet_members = 2 })
    assert(first:configure {
      policy = process.file("raise.lua", "return function() return { budget = { total = 50 } } end"),
    })
    reach(second, { fleet_total = 50, max = 10 })
  end)

  it("can join, change and leave a budget while it runs", function()
    local pool = open { min = 5 }
    assert(pool:wait_ready())
    assert(pool:configure { budget = { name = "joined late", total = 3 } })
    reach(pool, { total = 3, opened = 5 })
    assert(pool:configure { budget = { name = "another", total = 4 } })
    reach(pool, { total = 4, fleet_total = 4 })
    assert(pool:configure { budget = false })
    reach(pool, { total = 5, max = 10, fleet_total = 0 })
    fails("invalid", "has no budget", fleet.pause(pool, true))
  end)

  it("leaves no claim on the sessions that it takes out of a budget", function()
    local leaver, stayer = join(6, { min = 6 }), join(6, { min = 6 })
    reach(leaver, { total = 3, fleet_members = 2 })
    local conn = assert(leaver:acquire())
    assert(conn:query "begin")
    assert(leaver:configure { budget = false })
    reach(stayer, { fleet_share = 6, fleet_members = 1 })
    assert(conn:query "commit")
    conn:release()
  end)

  it("does not leave its next budget's total behind in the last", function()
    local mover = join(30)
    reach(mover, { fleet_total = 30 })
    assert(mover:configure { budget = { name = "a small one", total = 1 } })
    reach(mover, { fleet_total = 1 })
    local strays = "select count(*) from cistern.members_v1 where budget = 'it''s budget %d' and total <> 30"
    assert.equal(0, database:number(strays:format(budgets)))
  end)

  it("joins after a long statement on its only connection, and does not stop it", function()
    local pool = open { max = 1 }
    local conn = assert(pool:acquire())
    assert(pool:configure { budget = { name = "joined when busy", total = 3 } })
    assert(conn:query "select pg_sleep(8)")
    conn:release()
    reach(pool, { fleet_members = 1, max = 1 })
  end)

  it("renews on its spare while callers hold all the rest", function()
    local pool = join(10, { max = 1 })
    local conn = assert(pool:acquire())
    local held_from = database:value "select now()"
    eventually(function()
      return database:number(
        ("select count(*) from cistern.members_v1 where renewed > '%s'"):format(held_from)
      ) == 1
    end)
    assert(conn:query "select 1")
    conn:release()
  end)

  it("works behind PgBouncer in transaction mode", function()
    local bouncer = pgbouncer.start(database)
    local first = join(6, { url = bouncer.url, min = 6, statement_cache = 0 })
    local second = join(6, { url = bouncer.url, min = 6, statement_cache = 0 })
    reach(first, { total = 3, fleet_share = 3 })
    reach(second, { total = 3, fleet_share = 3 })
    assert(second:query "select 1")
  end)

  it("carries out orders for the fleet, even those given before it joined", function()
    local first, second = join(100), join(100)
    reach(first, { fleet_members = 2 })
    fails("invalid", "must not be more than max", fleet.override(first, { min = 5, max = 4 }, 60))
    fails("invalid", "duration", fleet.override(first, { max = 4 }))
    assert(fleet.override(first, { max = 4 }, "1m", "incident"))
    local order = assert(fleet.pause(first, true))
    local late = join(100)
    eventually(function()
      assert.same({ members = 3, applied = 3 }, fleet.progress(first, order))
    end)
    reach(second, { max = 4, paused = true })
    reach(late, { max = 4, paused = true })
    assert(fleet.pause(second, false))
    assert(fleet.override(second, nil))
    reach(late, { max = 10, paused = false })
  end)

  describe("on a server of its own", function()
    local server
    lazy_setup(function()
      server = postgres.start()
      server:sql "create role app login password 'secret'"
    end)

    -- A renewal takes its locks in another order, and the server may choose either side of that deadlock.
    local function drop(what)
      eventually(function()
        return server:sql(("set client_min_messages = error; drop %s cascade"):format(what))
      end)
    end

    it("names a missing privilege, and joins once it has it", function()
      local pool = join(5, { url = server:url_with { user = "app", password = "secret" } })
      eventually(function()
        return (pool:stats().last_error or ""):find "cannot be claimed"
      end)
      fails("unavailable", "permission denied", pool:with({ acquire_timeout = 0.05 }):query "select 1")
      server:sql "create schema cistern authorization app"
      assert(pool:wait_ready(20))
      assert(pool:query "select 1")
    end)

    it("makes a table again that was dropped", function()
      assert(join(6, { url = server.url }):wait_ready(20))
      drop "table cistern.members_v1"
      eventually(function()
        assert.is_true(server:number "select count(*) from cistern.members_v1" > 0)
      end)
    end)

    it("claims again from a server that has lost the claims", function()
      local first, second = join(6, { url = server.url, min = 6 }), join(6, { url = server.url, min = 6 })
      reach(first, { total = 3, fleet_members = 2 })
      drop "schema cistern"
      server:restart()
      eventually(function()
        assert.equal(6, server:number "select claimed from cistern.budgets_v1 where members = 2")
        assert.equal(6, server:sessions())
      end, { sleep = cistern.sleep })
      assert(second:query "select 1")
    end)
  end)
end)
