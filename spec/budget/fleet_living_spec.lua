-- Nothing that a budget does may cost a living member a transaction. Each trial leaves transactions unused for
-- longer than a claim lasts, beside a witness who would end a frozen member's. They share that wait.

local cistern = require "cistern"
local cqueues = require "cqueues"
local eventually = require "spec.support.eventually"
local fleet = require "spec.support.fleet"
local pgbouncer = require "spec.support.pgbouncer"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"
local proxy = require "spec.support.proxy"

local HARDSHIP, AFTERMATH = 13, 4 -- seconds

local database = postgres.start { settings = { max_connections = 200 } }
local opened = {}

local function until_true(check)
  return eventually(check, { sleep = cistern.sleep, timeout = 60 })
end

local Trial = {}
Trial.__index = Trial

function Trial:join(options)
  options = options or {}
  options.url, options.acquire_timeout = options.url or self.url, 60
  options.budget = { name = self.name, total = self.total }
  local pool = assert(cistern.pool(options))
  opened[#opened + 1] = pool
  assert(pool:wait_ready(60))
  return pool
end

--- A member with `count` transactions open.
function Trial:holder(count, options)
  local pool = self:join(options)
  for _ = 1, count do
    local conn = assert(pool:acquire())
    assert(conn:query "begin")
    assert(conn:query "select 1")
    self.leases[#self.leases + 1] = conn
  end
  -- The ledger hears of new backends at the next renewal.
  local server = self.server
  local fresh = ("select count(*) from cistern.members_v1 where pool = '%s' and renewed > '%s'"):format(
    pool.name,
    server:value "select now() + '0.1 s'"
  )
  until_true(function()
    return server:number(fresh) == 1
  end)
  return pool
end

function Trial:commit()
  assert.is_true(#self.leases > 0)
  for _, conn in ipairs(self.leases) do
    assert(conn:query "commit")
    conn:release()
  end
  self.leases = {}
end

function Trial:ledger(columns, condition)
  return self.server:number(
    ("select %s from cistern.members_v1 where budget = '%s' and %s"):format(
      columns,
      self.name,
      condition or "true"
    )
  )
end

--- Cuts off a member that is in a transaction. Returns a check that its session has been ended.
function Trial:lose_member(line)
  self:holder(1, { url = line.url })
  local pid = pools.value(table.remove(self.leases), "select pg_backend_pid()")
  line:freeze()
  return function()
    return database:sessions("pid = " .. pid) == 0
  end
end

local function role(name)
  database:sql(("create role %s login password 'secret'"):format(name))
  database:sql(
    ("grant usage on schema cistern to %s; grant all on all tables in schema cistern to %s"):format(
      name,
      name
    )
  )
  return database:url_with { user = name, password = "secret" }
end

local function wait()
  cistern.sleep(HARDSHIP + AFTERMATH)
end

local function with_lock(trial, sql)
  trial.total = 6
  local holder = trial:holder(2, { max = 2 })
  local witness = trial:join { min = 1 }
  local locker = assert(cistern.pool { url = trial.url, min = 0 })
  assert(locker:transaction(function(conn)
    assert(conn:query((sql:gsub("NAME", trial.name):gsub("POOL", holder.name))))
    cistern.sleep(HARDSHIP)
    assert(witness:with({ acquire_timeout = 10 }):query "select 1")
    return true
  end))
  assert(locker:close())
  cistern.sleep(AFTERMATH)
end

local function behind_pgbouncer(mode)
  local bouncer = pgbouncer.start(database, { pool_mode = mode })
  return function(trial)
    trial.url = bouncer.url
    trial:holder(3)
    assert(trial:join():query "select 1")
    wait()
    assert.equal(3, trial:ledger "max(claim)")
  end
end

local small = postgres.start { settings = { max_connections = 12, superuser_reserved_connections = 0 } }
local lines = { proxy.start(database), proxy.start(database), proxy.start(database), proxy.start(database) }
local elsewhere = database:create_database "elsewhere"

local TRIALS = {
  ["a newcomer joins, and max is limit"] = function(trial)
    trial:holder(3, { max = 3, limit = 3 })
    assert(trial:join():query "select 1")
    wait()
    assert.equal(2, trial:ledger("count(*)", "renewed > now() - interval '8 s'"))
  end,

  ["there are more members than the total"] = function(trial)
    trial.total = 1
    trial:holder(1)
    trial:holder(1)
    trial:join()
    wait()
  end,

  ["the total is lowered, and one of them runs a long statement"] = function(trial)
    trial.total = 5
    local pool = trial:holder(4)
    trial:join()
    assert(pool:configure { budget = { name = trial.name, total = 1 } })
    assert(trial.leases[1]:query("select pg_sleep($1)", HARDSHIP + AFTERMATH))
    assert.equal(1, pool:stats().fleet.total)
    trial:commit()
    until_true(function()
      return trial:ledger "sum(claim)" == 1
    end)
    return "committed"
  end,

  ["its pool leaves"] = function(trial)
    local pool = trial:holder(3)
    trial:join()
    assert(pool:configure { budget = false })
    wait()
    assert.equal(1, trial:ledger "count(*)")
  end,

  ["its pool moves to another budget"] = function(trial)
    local pool = trial:holder(3)
    trial:join()
    assert(pool:configure { budget = { name = "the other", total = 2 } })
    wait()
    assert.same({ 1, 2 }, { trial:ledger "count(*)", pool:stats().fleet.total })
  end,

  ["its pool moves to another database"] = function(trial)
    local pool = trial:holder(3)
    trial:join()
    assert(pool:configure { url = elsewhere.url })
    wait()
    assert.equal(1, elsewhere:number "select count(*) from cistern.members_v1")
  end,

  ["its pool is closing"] = function(trial)
    local pool = trial:holder(3)
    trial:join()
    local closed
    cqueues.running():wrap(function()
      closed = { pool:close { timeout = 120 } }
    end)
    wait()
    trial:commit()
    assert.same(
      { true },
      until_true(function()
        return closed
      end)
    )
    return "committed"
  end,

  ["its pool is paused and has a listener"] = function(trial)
    trial.total = 4
    local pool = trial:holder(3)
    local listener = assert(pool:listen "news")
    pool:pause()
    trial:join()
    wait()
    database:sql "notify news, 'still here'"
    assert.equal("still here", assert(listener:wait(20)).payload)
    listener:close()
  end,

  ["it is behind PgBouncer in session mode"] = behind_pgbouncer "session",
  ["it is behind PgBouncer in transaction mode"] = behind_pgbouncer "transaction",

  ["the budget's row is locked"] = function(trial)
    with_lock(trial, "select from cistern.budgets_v1 where name = 'NAME' for update")
  end,

  ["its own row is locked"] = function(trial)
    with_lock(trial, "select from cistern.members_v1 where pool = 'POOL' for update")
  end,

  ["a newcomer finds the ledger locked"] = function(trial)
    trial:holder(3)
    local locker = database:connect()
    locker:sql(("begin; select from cistern.budgets_v1 where name = '%s' for update"):format(trial.name))
    assert(trial:join():query "select 1")
    locker:close()
  end,

  ["nobody can reach the server, and the witness is back first"] = function(trial)
    trial.total = 6
    trial:holder(2, { url = lines[1].url, max = 2 })
    trial:join { url = lines[2].url }
    lines[1]:freeze()
    lines[2]:freeze()
    cistern.sleep(HARDSHIP)
    lines[2]:thaw()
    cistern.sleep(2)
    lines[1]:thaw()
    cistern.sleep(AFTERMATH)
  end,

  ["the server is at max_connections, and one pool leaves"] = function(trial)
    trial.url, trial.server, trial.total = small.url, small, 20
    local observer = small:connect()
    trial:holder(2, { min = 0, max = 2 })
    local leaver = trial:holder(2, { min = 0, max = 2 })
    trial:join()
    local others = {}
    for _ = 1, HARDSHIP * 10 do -- they take each place that a renewal gives up
      local ok, session
      repeat
        ok, session = pcall(small.connect, small)
        others[#others + 1] = ok and session or nil
      until not ok
      if
        leaver and observer:sql("select from cistern.members_v1 where renewed < now() - interval '2 s'")[2]
      then
        leaver = not assert(leaver:configure { budget = false })
      end
      cistern.sleep(0.1)
    end
    assert.is_false(leaver)
    until_true(function()
      return observer:sql("select from cistern.members_v1 where renewed < now() - interval '12 s'")[2] ~= nil
    end)
    for _, session in ipairs(others) do
      session:close()
    end
    observer:close()
    until_true(function()
      return trial:ledger "count(*)" == 2
    end)
  end,

  ["its role may open no more, and members of version 1 survey"] = function(trial)
    trial.total = 6
    trial:join()
    trial:holder(2, { url = role "limited", max = 2 })
    database:sql "alter role limited connection limit 2"
    local ends = cistern.now() + HARDSHIP + AFTERMATH
    database:sql "update cistern.members_v1 set expires = now() where role = 'limited'"
    while cistern.now() < ends do
      database:sql(("select from cistern.survey_v1('%s')"):format(trial.name))
      cistern.sleep(0.5)
    end
  end,

  ["it is of version 1, and too busy to renew"] = function(trial)
    trial:join()
    local pool = assert(cistern.pool { url = trial.url })
    opened[#opened + 1] = pool
    local active, parked = assert(pool:acquire()), assert(pool:acquire())
    trial.leases = { active, parked }
    assert(parked:query "begin")
    local backends = ("{%d,%d}"):format(
      pools.value(active, "select pg_backend_pid()"),
      pools.value(parked, "select pg_backend_pid()")
    )
    assert(active:query(fleet.RENEW_V1, trial.name, backends))
    assert(active:query "begin")
    for _ = 1, HARDSHIP + AFTERMATH do
      assert(active:query "select 1")
      cistern.sleep(1)
    end
  end,

  ["its role may open no more, and another role's member is cut off"] = function(trial)
    trial.total = 12
    trial:join()
    trial:holder(2, { url = role "crammed", max = 2 })
    database:sql "alter role crammed connection limit 2"
    until_true(trial:lose_member(lines[3]))
  end,

  ["it is alone, after members that came and went have ended one that was cut off"] = function(trial)
    local is_ended = trial:lose_member(lines[4])
    until_true(function()
      cistern.sleep(3.5)
      assert(trial:join():close())
      return is_ended()
    end)
    trial:holder(1)
  end,

  ["its role's sessions become read-only"] = function(trial)
    trial.name, trial.total = 'Ré"$1\\', 4
    trial:join()
    trial:holder(3, { url = role "reader", max = 3 })
    database:sql "alter role reader set default_transaction_read_only = on"
    wait()
    assert.equal(1, trial:ledger("count(*)", "role = 'reader' and renewed > now() - interval '8 s'"))
    local late = trial:join { url = database:url_with { user = "reader", password = "secret" } }
    assert.equal("on", pools.value(late, "show transaction_read_only"))
  end,

  ["its role loses its privileges"] = function(trial)
    trial.total = 6
    trial:join()
    trial:holder(2, { url = role "revoked", max = 2 })
    database:sql "revoke update on cistern.members_v1 from revoked"
    wait()
    assert.equal(1, trial:ledger("count(*)", "claim >= 2 and renewed < now() - interval '12 s'"))
  end,

  ["its pool leaves while the ledger refuses it"] = function(trial)
    trial.total = 6
    trial:join()
    local pool = trial:holder(2, { url = role "barred", max = 2 })
    database:sql "revoke update on cistern.members_v1 from barred"
    until_true(function()
      return (pool:stats().last_error or ""):find "cannot be claimed"
    end)
    assert(pool:configure { budget = false })
    cistern.sleep(3)
    database:sql "grant update on cistern.members_v1 to barred"
    until_true(function()
      return trial:ledger "count(*)" == 1
    end)
  end,

  ["its role may open no more"] = function(trial)
    trial.total = 6
    trial:join()
    trial:holder(2, { url = role "capped", max = 2 })
    database:sql "alter role capped connection limit 2"
    wait()
    assert.equal(
      1,
      trial:ledger("count(*)", "claim >= 2 and expires > now() and renewed < now() - interval '12 s'")
    )
  end,
}

describe("a living member keeps its transactions when", function()
  local outcomes = {}

  lazy_setup(function()
    local bodies = {}
    for title, body in pairs(TRIALS) do
      local trial =
        { name = "trial " .. #bodies, url = database.url, server = database, total = 3, leases = {} }
      bodies[#bodies + 1] = function()
        outcomes[title] = {
          pcall(function()
            if body(setmetatable(trial, Trial)) ~= "committed" then
              trial:commit()
            end
          end),
        }
      end
    end
    pools.together((table.unpack or unpack)(bodies))
  end)

  lazy_teardown(function()
    for _, pool in ipairs(opened) do
      pool:close { timeout = 0 }
    end
  end)

  for title in pairs(TRIALS) do
    it(title, function()
      assert.same({ true }, outcomes[title])
    end)
  end
end)
