-- Real processes under one budget. A claim lasts 10 s, so the faults that wait for one to end run side by side.

local cistern = require "cistern"
local eventually = require "spec.support.eventually"
local fleet = require "spec.support.fleet"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local proxy = require "spec.support.proxy"

local database = postgres.start { settings = { max_connections = 150 } }
local PATIENT = { timeout = 60 }

local function gets(member, count, watch)
  eventually(function()
    watch.look()
    assert.equal(count, member:sessions "wait_event = 'PgSleep'")
  end, PATIENT)
end

-- Holds one lock in an idle transaction and another in a COPY that it does not read.
local HOLDER = [[
local cistern = require "cistern"
local pool = assert(cistern.pool { url = arg[1], max = 2, limit = 2, budget = { name = "locks", total = 9 } })
local idle, reading = assert(pool:acquire()), assert(pool:acquire())
for key, conn in ipairs { idle, reading } do
  assert(conn:query "begin")
  assert(conn:query("select pg_advisory_xact_lock_shared($1)", key))
end
reading:copy_out("copy (select repeat('x', 1000) from generate_series(1, 100000)) to stdout", function()
  cistern.sleep(600)
end)
]]

describe("a fleet", function()
  local killed, frozen, heir, heir_watch
  local witness, old_pool, old_lease

  lazy_setup(function()
    killed = fleet.member(database, "lost-1", { budget = "lost", total = 6, callers = 6 })
    frozen = fleet.member(database, "lost-2", { budget = "lost", total = 6, callers = 6 })
    heir = fleet.member(database, "lost-3", { budget = "lost", total = 6, callers = 6 })
    heir_watch = fleet.watch(database, "lost-.")
    for _, member in ipairs { killed, frozen, heir } do
      gets(member, 2, heir_watch)
    end
    eventually(function()
      assert.equal(
        3,
        database:number "select count(*) from cistern.members_v1 where cardinality(backends) = 4 and claim = 2"
      )
    end)
    heir_watch.most_shared = 0
    killed.child:stop "KILL"
    frozen.child:signal "STOP"

    local line = proxy.start(database)
    local stopped = process.spawn(process.lua { source = HOLDER, stop_signal = "KILL", database.url })
    process.spawn(process.lua { source = HOLDER, stop_signal = "KILL", line.url })
    witness = assert(cistern.pool { url = database.url, budget = { name = "locks", total = 9 } })
    eventually(function()
      assert.equal(2, database:sessions "wait_event = 'ClientWrite'")
      assert.equal(
        2,
        database:number [[
        select count(*) from cistern.members_v1 where budget = 'locks' and max = 2
          and renewed > (select max(query_start) from pg_stat_activity where wait_event = 'ClientWrite')]]
      )
    end, PATIENT)
    stopped:signal "STOP"
    line:freeze()
    old_pool = assert(cistern.pool { url = database.url })
    old_lease = assert(old_pool:acquire())
    assert(
      old_lease:query(
        fleet.RENEW_V1,
        "locks",
        ("{%d}"):format(pools.value(old_lease, "select pg_backend_pid()"))
      )
    )
    assert(old_lease:query "begin")
    assert(old_lease:query "select pg_advisory_xact_lock_shared(1)")
  end)

  it("of 16 keeps to its total, uses it, and moves it to where the load is", function()
    local members, watch = {}, fleet.watch(database, "many-\\d+")
    for index = 1, 16 do
      members[index] = fleet.member(database, "many-" .. index, { budget = "many", total = 64, callers = 20 })
    end
    for _, member in ipairs(members) do
      gets(member, 4, watch)
    end
    watch.keep(3) -- until none is a newcomer
    assert.is_true(watch.most > 0 and watch.most <= 64 + 16, watch.most)
    watch.most_at_work = 0
    for index = 2, 16 do
      members[index]:order(0)
    end
    gets(members[1], 20, watch)
    assert.is_true(watch.most_at_work > 0 and watch.most_at_work <= 64, watch.most_at_work)
    for _, member in ipairs(members) do
      assert.equal("", member.child:errors())
      member.child:stop()
    end
  end)

  it("keeps to its total through a rolling deploy, and fails no caller", function()
    local watch, options =
      fleet.watch(database, "(old|new)-\\d"), { budget = "deploy", total = 12, callers = 8 }
    local old = { fleet.member(database, "old-1", options), fleet.member(database, "old-2", options) }
    gets(old[2], 6, watch)
    gets(old[1], 6, watch)
    local new = {}
    for index, leaver in ipairs(old) do
      new[index] = fleet.member(database, "new-" .. index, options)
      eventually(function()
        return watch.look() and new[index]:sessions "wait_event = 'PgSleep'" > 0
      end)
      leaver:order "exit"
      assert.equal(0, leaver.child:wait())
      local lasting = "select count(*) from cistern.members_v1 where expires > now() + '1 s' and pool = '%s'"
      assert.equal(0, database:number(lasting:format(leaver.name)))
    end
    for index, member in ipairs(new) do
      gets(member, 6, watch)
      assert.equal("", member.child:errors() .. old[index].child:errors())
      member.child:stop()
      if index == 1 then
        assert.is_true(watch.most > 0 and watch.most <= 12 + 2, watch.most)
      end
    end
  end)

  it("frees the share of a member that exits while callers hold all of it", function()
    local source = [[
      local pool = assert(require("cistern").pool { url = arg[1], max = 1, budget = { name = "exit", total = 1 } })
      assert(assert(pool:with({ acquire_timeout = 30 }):acquire()):query "begin")
      os.exit(0)]]
    assert.equal(0, process.spawn(process.lua { source = source, database.url }):wait())
    local lasting = "select max(expires) < now() + '1 s' from cistern.members_v1 where budget = 'exit'"
    assert.equal("t", database:value(lasting))
  end)

  it("follows a failover that loses its latest claims", function()
    local primary = postgres.start()
    local standby = primary:start_standby()
    standby:configure { primary_conninfo = "" }
    local url = ("host=127.0.0.1,127.0.0.1 port=%d,%d user=%s dbname=%s target_session_attrs=read-write"):format(
      primary.port,
      standby.port,
      primary.user,
      primary.database
    )
    local options = { url = url, budget = "failover", total = 6, callers = 6 }
    local members = { fleet.member(primary, "moved-1", options), fleet.member(primary, "moved-2", options) }
    local watch = fleet.watch(primary, "moved-.")
    gets(members[1], 3, watch)
    gets(members[2], 3, watch)
    primary:stop "immediate"
    standby:sql "select pg_promote()"
    watch = fleet.watch(standby, "moved-.")
    eventually(function()
      assert.same({ 6, 6 }, { watch.look() })
      assert.equal(2, standby:number "select count(*) from cistern.members_v1 where claim = 3")
    end, PATIENT)
    watch.most = 0
    watch.keep(0.3)
    assert.equal(6, watch.most)
    members[1].child:stop()
    members[2].child:stop()
    standby:stop()
  end)

  it("takes over the shares of a killed member and a frozen one, whose backends it ends", function()
    gets(heir, 6, heir_watch)
    assert.equal(0, frozen:sessions())
    frozen.child:signal "CONT"
    gets(frozen, 3, heir_watch)
    assert.is_true(heir_watch.most_shared > 0 and heir_watch.most_shared <= 6, heir_watch.most_shared)
    assert.equal("", heir.child:errors())
  end)

  it("frees the locks of members that are stopped or cut off, and of a silent one of version 1", function()
    eventually(function()
      assert.equal(0, database:number "select count(*) from pg_locks where locktype = 'advisory'")
      assert.same({ members = 1, total = 9, share = 6 }, witness:stats().fleet)
    end, PATIENT)
    old_lease:release()
    assert(old_pool:close())
    assert(witness:close())
  end)
end)
