-- Policy parameters for a whole fleet. Each pool is a member of its own.

local cistern = require "cistern"
local eventually = require "spec.support.eventually"
local files = require "spec.support.files"
local fleet = require "cistern.fleet"
local paths = require "spec.support.paths"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local database = postgres.shared()
local fails = pools.fails

local ROLE = "member_" .. database.database
local POLICY = process.file(
  "dial.lua",
  "return function(s) return { max = s.params.max, max_waiting = s.params.queues[2] } end"
)

describe("a fleet's policy parameters", function()
  local open = pools.opener(database)

  local function join(options)
    options = options or {}
    options.budget, options.policy_interval = { name = "it's a dial", total = 100 }, "10ms"
    options.policy, options.policy_params = POLICY, { max = 5, queues = { 1, 50 } }
    return open(options)
  end

  local function await_progress(pool, order, members, applied)
    eventually(function()
      assert.same({ members = members, applied = applied }, fleet.progress(pool, order))
    end)
  end

  before_each(function()
    database:sql "set client_min_messages = error; drop schema if exists cistern cascade"
    database:sql(files.read(paths.root .. "/spec/budget/version_1.sql"))
  end)
  teardown(function()
    database:sql("drop schema cistern cascade; drop role if exists " .. ROLE)
  end)

  it("reach the members of a budget that version 1 stored, whatever their role, later ones too", function()
    database:sql(
      ([[
      create role %s login password 'secret'; grant usage on schema cistern to %s;
      grant select, insert, update, delete on all tables in schema cistern to %s]]):format(
        ROLE,
        ROLE,
        ROLE
      )
    )
    local first = join()
    local other = join {
      url = database:url_with { user = ROLE, password = "secret" },
      init_sql = "set default_transaction_read_only = on",
    }
    assert(first:wait_ready(20))
    assert.same({}, fleet.params(first))
    local stored =
      "select string_agg(b::text, '' order by name) from cistern.budgets_v1 b where name = 'ordered'"
    local before = assert(database:value(stored))

    assert(fleet.set_params(first, { max = 7, note = 'é"\n', id = 2 ^ 53 - 1 }))
    local order = assert(fleet.set_params(first, { queues = { 1, 60 }, note = cistern.null }))
    local late = join()
    for _, pool in ipairs { first, other, late } do
      pools.reach(pool, { max = 7, max_waiting = 60 })
      assert.same({ max = 7, queues = { 1, 60 }, id = 2 ^ 53 - 1 }, pool:params())
    end
    await_progress(first, order, 3, 3)
    assert.equal(before, database:value(stored))

    assert(fleet.reset_params(first))
    pools.reach(other, { max = 5, max_waiting = 50 })
    assert.same({}, fleet.params(first))
  end)

  it("are not counted as taken by a member of that version, which still counts for a pause", function()
    local pool = join()
    assert(pool:wait_ready(20))
    local function old_member_renews(order)
      database:sql(([[
        select cistern.renew_v1('it''s a dial', 1, 'elsewhere', 1, 'old', 1, 0, 1, 1, 4, 100, 0, %d, '{}',
          '1 h', '1 h')]]):format(order))
    end
    local set = assert(fleet.set_params(pool, { max = 6 }))
    local resume = assert(fleet.pause(pool, false))
    old_member_renews(resume)
    await_progress(pool, resume, 2, 2)
    await_progress(pool, set, 2, 1)
  end)

  it("are ignored by a member that has another type configured, which says so and does not count", function()
    local member, sender = join(), open { budget = { name = "it's a dial", total = 100 } }
    assert(member:wait_ready(20) and sender:wait_ready(20))
    local order = assert(fleet.set_params(sender, { max = "high", queues = { 1, 60 } }))
    pools.reach(member, {
      max = 5,
      max_waiting = 60,
      policy_error = "the fleet's parameter max is ignored: it must be a number, as configured, or false; it is a string",
    })
    assert.same({ max = 5, queues = { 1, 60 } }, member:params())
    await_progress(sender, order, 2, 1)

    assert(member:configure { policy_params = { max = false, queues = {} } })
    assert.equal("high", member:params().max)
  end)

  it("are refused whole, with the cause and without the value", function()
    local pool, loop = join(), {}
    loop.self = loop
    assert(pool:wait_ready(20))
    for cause, bad in pairs {
      ["max must be a number, as configured, or false; it is a string"] = { max = "hunter2" },
      ["policy_params.f is a function"] = { f = print },
      ["policy_params.n must be a finite number"] = { n = math.huge },
      ["policy_params.t.1 must be UTF%-8"] = { t = { "hunter2\255" } },
      ["policy_params.t must be a list, or have only strings"] = { t = { 1, a = 2 } },
      ["contains itself"] = { t = loop },
      ["name must be text"] = { "hunter2" },
      ["policy_params is larger than 256 kB"] = { big = ("x"):rep(256 * 1024) },
    } do
      bad.queues = { 1, 2 }
      local result, message, code = fleet.set_params(pool, bad)
      fails("invalid", cause, result, message, code)
      assert.not_matches("hunter2", message)
    end
    fails("invalid", "at least one", fleet.set_params(pool, {}))
    fails("invalid", "has no budget", fleet.set_params(open(), { max = 1 }))
    assert.same({}, fleet.params(pool))

    -- Another member's order, of which this one has not heard.
    assert(fleet.reset_params(pool))
    database:sql "update cistern.params_v1 set params = jsonb_build_object('a', repeat('x', 200000))"
    fails("invalid", "larger than 256 kB", fleet.set_params(pool, { b = ("x"):rep(100000) }))
  end)
end)
