-- The tables of version 1, as version_1.sql keeps them, and a member that uses them as that release did.

local cistern = require "cistern"
local eventually = require "spec.support.eventually"
local files = require "spec.support.files"
local fleet = require "cistern.fleet"
local paths = require "spec.support.paths"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"

local database = postgres.shared()

local DEFINITIONS = [[
  select pg_get_functiondef(oid) as text from pg_proc where pronamespace = 'cistern'::regnamespace
  union all select concat_ws(' ', table_name, ordinal_position, column_name, udt_name, is_nullable, column_default)
  from information_schema.columns where table_schema = 'cistern' order by 1]]

describe("a budget that version 1 stored", function()
  local open = pools.opener(database)
  before_each(function()
    database:sql "set client_min_messages = error; drop schema if exists cistern cascade"
    database:sql(files.read(paths.root .. "/spec/budget/version_1.sql"))
  end)

  it("has the tables and functions that a member makes now", function()
    local stored = database:sql(DEFINITIONS)
    database:sql "set client_min_messages = error; drop schema cistern cascade"
    assert(open({ budget = { name = "new", total = 2 } }):wait_ready(20))
    assert.is_true(#stored > 30)
    assert.same(stored, database:sql(DEFINITIONS))
  end)

  it("still gives its pause and its override", function()
    local pool = open { budget = { name = "ordered", total = 20 } }
    pools.reach(pool, { paused = true, min = 1, max = 4 })
    assert.equal(8, fleet.pause(pool, false))
    pools.reach(pool, { paused = false, max = 4 })
  end)

  -- A member of that version claims the whole total for four sessions, and has listed some of them.
  local function newcomer_beside(statement, listed)
    local old, leases, pids = open { max = 4 }, {}, {}
    for index = 1, 4 do
      leases[index] = assert(old:acquire())
      pids[index] = pools.value(leases[index], "select pg_backend_pid()")
      assert(leases[index]:query(statement))
    end
    database:sql(
      ([[
      insert into cistern.budgets_v1 (name, total, claimed) values ('held', 4, 4);
      insert into cistern.members_v1 values ('held', 1, 'elsewhere', 1, 'old', session_user, 4, 4, 2, 4, 4, 0, 0,
        now(), now() + '1 h', pg_postmaster_start_time(), '{%s}')]]):format(
        table.concat(pids, ",", 1, listed)
      )
    )
    local pool, most = open { budget = { name = "held", total = 4 } }, 0
    local function greatest_share()
      local function call()
        pool:query "select pg_sleep(0.01)"
      end
      pools.together(call, call)
      most = math.max(most, pool:stats().fleet.share)
      return most
    end
    return greatest_share, leases
  end

  local function release(leases)
    for _, conn in ipairs(leases) do
      conn:release()
    end
  end

  it("lends a newcomer nothing against idle sessions", function()
    local greatest_share, leases = newcomer_beside("select 1", 4)
    local ends = cistern.now() + 1
    repeat
      assert.equal(1, greatest_share())
    until cistern.now() > ends
    release(leases)
  end)

  it("lends a newcomer its share against transactions that such a member was too busy to list", function()
    local greatest_share, leases = newcomer_beside("begin", 1)
    eventually(function()
      return greatest_share() == 2
    end)
    assert.equal(6, database:number "select claimed from cistern.budgets_v1 where name = 'held'")
    release(leases)
  end)

  it("keeps one total with a member of that version", function()
    local pool = open { min = 6, budget = { name = "shared", total = 6 } }
    pools.reach(pool, { total = 2, max = 2 })
    local function old_member_asks(target)
      return database:number(([[
        select granted from cistern.renew_v1('shared', 1, 'elsewhere', 1, 'old', %d, 0, %d, 2, 4, 6, 0, 0, '{}',
          '1 h', '1 h')]]):format(target, target))
    end
    assert.equal(4, old_member_asks(6))
    assert.equal(1, old_member_asks(1))
    pools.reach(pool, { total = 4 })
    eventually(function()
      return old_member_asks(4) == 4
    end)
    pools.reach(pool, { total = 2 })
    assert.equal(6, database:number "select claimed from cistern.budgets_v1 where name = 'shared'")
  end)
end)
