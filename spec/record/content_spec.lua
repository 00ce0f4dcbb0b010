-- What a real pool's recording holds, and what it must not.
local cistern = require "cistern"
local eventually = require "spec.support.eventually"
local files = require "spec.support.files"
local kit = require "spec.record.kit"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local proxy = require "spec.support.proxy"
local socket = require "socket"

local database = postgres.shared()

describe("a recording", function()
  local open_pool = pools.opener(database)
  local pool, folder

  local function open(options)
    folder = process.directory "recording"
    options.record = folder
    pool = open_pool(options)
  end

  local function close()
    assert(pool:close())
    return kit.read(folder)
  end

  local function await_decision(pattern)
    eventually(function()
      local decisions = pool:decisions()
      return decisions[#decisions].reason:find(pattern)
    end, { sleep = cistern.sleep })
  end

  it("counts every sort of call under its kind, and no housekeeping", function()
    open { min = 1, max = 1, pipeline = 8, clients = { barred = { deny = true } } }
    assert(pool:wait_ready())
    assert(pool:query("select $1::int", 0))
    pools.many(40, function(n)
      assert(pool:query("select $1::int", n))
    end)
    assert.is_true(pool:stats().shared > 0)
    assert(pool:with({ client = "order", query_timeout = false }):atomic { { "select 1" }, { "select 2" } })
    assert(pool:with({ client = "pay" }):transaction(function(conn)
      assert(conn:query "select pg_sleep(0.02)")
      return cistern.sleep(0.04)
    end))
    local held = assert(pool:with({ client = "holder" }):acquire())
    assert.is_nil(held:query "select 1 / 0")
    assert.is_nil(pool:with({ client = "hasty", acquire_timeout = 0.01 }):query "select 1")
    held:release()
    assert.is_nil(pool:with({ client = "barred" }):query "select 1")
    assert.is_nil(pool:with({ client = "slow", query_timeout = 0.02 }):query "select pg_sleep(5)")
    local legacy = require("cistern.pgmoon").new { pool = pool }
    assert(legacy:connect())
    assert(legacy:query "select 'legacy' as origin")
    legacy:keepalive()

    local found = close()
    local kinds, stats = found.kinds, pool:stats()
    for _, field in ipairs { "arrivals", "released", "timeouts", "rejected", "errors", "query_timeouts" } do
      assert.equal(stats[field], kit.total(kinds, field), field)
    end
    assert.same({ 41, 41 }, { kinds["select $1::int"].arrivals, kinds["select $1::int"].released })
    assert.is_true(kinds["select $1::int"].wait_seconds > 0)
    assert.same({ 1, 1, 1, 1, 1, 1 }, {
      kinds.order.released,
      kinds.holder.errors,
      kinds.hasty.timeouts,
      kinds.barred.rejected,
      kinds.slow.query_timeouts,
      kinds["select ? as origin"].released,
    })
    assert.is_true(kinds.pay.service_seconds > 0.015)
    assert.is_true(kinds.pay.hold_seconds - kinds.pay.service_seconds > 0.03)
    assert.near(kinds.pay.hold_seconds, kinds.pay.busy_seconds, kinds.pay.hold_seconds / 20)
    assert.equal(stats.opened, kit.total(found.seconds, "opened"))
    assert.is_true(kit.total(found.seconds, "connect_seconds") > 0)
    local declared = {}
    for _, kind in ipairs(found.events.kind) do
      declared[kind.name] = { kind.client, kind.acquire_timeout, kind.query_timeout }
    end
    assert.same({ true, 0.01 }, declared.hasty)
    assert.same({ true, nil, false }, declared.order)
    assert.same({}, declared["select $1::int"])
    assert.same({ 1, 1 }, { #found.events.start, #found.events["end"] })
  end)

  it("tells hot keys from those that are spread out", function()
    open {}
    for n = 1, 120 do
      assert(pool:with({ client = "sale", key = n % 2 == 0 and "sku 1" or "sku " .. n + 1 }):query "select 1")
      assert(pool:with({ client = "profile", key = "user " .. n }):query "select 1")
    end
    local kinds = close().kinds
    assert.same({ 120, 120, 0 }, { kinds.sale.keyed, kinds.profile.keyed, kinds.profile.hot })
    assert.near(60, kinds.sale.hot, 4)
  end)

  it("has the callers that a rule or a key holds back", function()
    open { max_per_key = 1, clients = { reports = { max = 1 } } }
    local capped, keyed = pool:with { client = "reports" }, pool:with { key = "sku" }
    local held = { assert(capped:acquire()), assert(keyed:acquire()) }
    pools.many(4, function(n)
      if n < 4 then
        return assert((n == 1 and capped or keyed):query "select 1")
      end
      pools.reach(pool, { waiting = 3 })
      assert(pool:configure { record = false })
      held[1]:release()
      held[2]:release()
    end)
    local last = table.remove(close().seconds)
    assert.same({ 1, 2 }, { last.waiting_at_cap, last.waiting_for_key })
  end)

  it("loses no call among statements and names without end", function()
    open {}
    for n = 1, 400 do
      assert(pool:with({ client = "user " .. n }):query(("select 1 as column_%d"):format(n)))
      assert(pool:query "select 1 as steady")
    end
    local kinds = close().kinds
    assert.same({ 800, 800 }, { kit.total(kinds, "arrivals"), kit.total(kinds, "released") })
    assert.equal(400, kinds["select ? as steady"].arrivals)
    assert.is_true(kinds["(other)"].arrivals > 0)
  end)

  it("has the settings, each change of them, and each action once", function()
    open { min = 1, max = 4, clients = { reports = { max = 2 } }, leak_after = 0.001 }
    assert(pool:configure { max = 6 })
    assert(pool:configure { max = 6 })
    assert(pool:override { max = 3, duration = 60, reason = "the disks are busy" })
    pool:pause()
    pool:resume()
    assert(pool:override())
    local held = assert(pool:with({ client = "forgetful" }):acquire())
    pools.reach(pool, { leaked = 1 })
    assert.equal(1, pool:kill { client = "forgetful" })
    held:release()

    local events = close().events
    local first, second = events.settings[1], events.settings[2]
    assert.same({ 2, "4", "6" }, { #events.settings, first.options.max, second.options.max })
    assert.same({ reports = { max = "2" } }, first.clients)
    assert.same({ "override", "pause", "resume", "end_override", "kill" }, kit.each(events.action, "action"))
    local override = events.action[1]
    assert.same(
      { "the disks are busy", 60, { max = "3" } },
      { override.reason, override.duration, override.options }
    )
    assert.equal(1, events.action[5].count)
    assert.same({ 6, 3, 6 }, kit.each(events.resize, "max"))
    assert.same({ "forgetful", "reported" }, { events.leak[1].kind, events.leak[1].action })
  end)

  it("has each policy, its window, and the decisions that differ", function()
    local path = process.file(
      "sale.lua",
      'return require("cistern.policy").calendar { timezone = "UTC", { name = "sale", from = "00:00", to = "24:00", max = 7 } }'
    )
    open { policy = path, policy_interval = 0.002 }
    await_decision "sale"
    local hash = pool:stats().policy_hash
    assert(pool:override { max = 2, duration = 60 })
    files.write(path, 'return function() return { max = 9, reason = "plenty" } end')
    assert(pool:reload_policy())
    await_decision "plenty"
    local new_hash = pool:stats().policy_hash
    assert(pool:configure { policy = false })

    local events = close().events
    assert.same({ hash, new_hash, false }, kit.each(events.policy, "hash"))
    assert.equal(path:match "[^/]*$", events.policy[1].file)
    assert.same({ "sale", "plenty", "the policy was removed" }, kit.each(events.decision, "reason"))
    assert.same({ "sale", false, false }, kit.each(events.decision, "window"))
    assert.same({ true, false, true }, kit.each(events.decision, "applied"))
    assert.equal("7", events.decision[1].options.max)
    assert.same({ "override", "reload_policy" }, kit.each(events.action, "action"))
  end)

  it("loses nothing to a configure that repeats the settings", function()
    open { max = 5 }
    for _ = 1, 1000 do
      assert(pool:configure { max = 5 })
    end
    assert(pool:configure { max = 6 })
    local events = close().events
    assert.same({}, events.skipped or {})
    assert.equal(2, #events.settings)
  end)

  it("has a window that opens with no change of any setting", function()
    local source = [[local calendar = require("cistern.policy").calendar {
        { name = "lunch", from = "01:00", to = "02:00", max = 7 }, { name = "tea", from = "02:00", to = "03:00", max = 7 } }
      return function(s) s.time = s.params.time return calendar(s) end]]
    open { policy = process.file("day.lua", source), policy_interval = 0.002, policy_params = { time = 5400 } }
    await_decision "lunch"
    assert(pool:configure { policy_params = { time = 9000 } })
    pools.reach(pool, { policy_window = "tea" })
    pools.await_run(pool)
    assert.same({ "lunch", "tea" }, kit.each(close().events.decision, "window"))
  end)

  it("has what a policy would have decided in a dry run, apart from what is in force", function()
    local source =
      'return function() return { max = 7, clients = { ["10.0.0.9"] = { max = 1 } }, reason = "try" } end'
    open { policy = process.file("trial.lua", source), policy_interval = 0.002, dry_run = true }
    await_decision "try"
    local events = close().events
    local trial = events.dry_run[1]
    assert.same({ 0, 1 }, { #events.decision, #events.dry_run })
    assert.same(
      { "try", { max = "7" }, { ["(address 1)"] = { max = "1" } } },
      { trial.reason, trial.options, trial.clients }
    )
  end)

  it("has an outage and its cause, but not where the server is", function()
    local network = proxy.start(database)
    network:stop()
    open { url = network.url }
    pools.reach(pool, { down = true })
    assert(pool:configure { url = database.url })
    pools.reach(pool, { down = false })
    local found = close()
    assert.same({ "the connection was refused" }, kit.each(found.events.down, "cause"))
    assert.is_true(found.events.up[1].down_for > 0)
    assert.is_true(kit.total(found.seconds, "connect_errors") > 0)
    for _, secret in ipairs { "127.0.0.1", database.database, folder } do
      assert.is_nil(kit.text(folder):find(secret, 1, true), secret)
    end
  end)

  it("takes a connect that its close cuts short for no failure", function()
    local silent = assert(socket.bind("127.0.0.1", 0))
    open {
      url = ("postgres://127.0.0.1:%d/x"):format(tonumber((select(2, silent:getsockname())))),
      connect_timeout = 60,
    }
    local peer = assert(silent:accept())
    local found = close()
    peer:close()
    silent:close()
    assert.same({ 0, {} }, { kit.total(found.seconds, "connect_errors"), found.events.down })
  end)

  it("holds no parameter, literal, key or address", function()
    local policy = process.file(
      "policy.lua",
      [[return function(s)
        local key = s.keys[1] and s.keys[1].key
        if key and s.max == 5 then
          error("stuck on " .. key:upper() .. s.params.token)
        end
        return key and { max = 5, reason = "crowded: " .. key:reverse(), clients = { [key] = {}, ["10.99.0.9"] = {} } }
      end]]
    )
    open {
      name = "shop of canary@example.com",
      init_sql = "select 'canary'",
      policy = policy,
      policy_interval = 0.002,
      policy_params = { token = " canarytoken" },
      clients = {
        ["10.99.0.0/16"] = { max = 3 },
        ["2001:db8::99"] = {},
        ["canary@example.com"] = { max = 1 },
      },
    }
    for _, sql in ipairs {
      "select 'canary', E'canary', $$canary$$, 987654321 -- canary",
      "select /* canary */ 'O'Canary canary'",
      "select 'the boys' canary 'x'",
      "select 1 where 'a' = canary",
      'select "canary"',
      "select canary canary canary",
      "do $body$ begin perform 'canary'; end $body$",
      "set app.tenant = canary",
    } do
      pool:query(sql)
    end
    assert(pool:query("select $1::text", "canary"))
    pool:pause()
    assert.is_nil(pool:with({ acquire_timeout = 0.001 }):query "select 'never ' canary ' sent' as unsent")
    pool:resume()
    for _, client in ipairs {
      "10.99.3.4",
      "2001:db8::99",
      "canary@example.com",
      "from 10.99.9.9:80",
      "ip-10-99-0-1",
    } do
      assert(pool:with({ client = client, settings = { ["app.id"] = "canary" } }):query "select 1")
    end
    pools.many(4, function()
      assert(pool:with({ key = "canarykey 5150" }):query "select pg_sleep(0.01)")
    end)
    eventually(function()
      return pool:stats().policy_errors > 0
    end)
    local reason = "for canarykey 5150, at canary.example.com or 10.99.1.1, where name = 'o''canary'"
    assert(pool:override { max = 4, duration = 1, reason = reason })

    local found = close()
    for line in kit.text(folder):lower():gmatch "%f[^\n%z]{[^\n]*" do
      line = line:gsub('"time":[%d.]+', ""):gsub('"process".*', ""):gsub('"hash":"%x*"', "")
      for _, secret in ipairs {
        "canary",
        "yranac",
        "987654321",
        "5150",
        "0515",
        "10.99",
        "10-99",
        "db8",
        "example",
      } do
        assert.is_nil(line:find(secret, 1, true), line)
      end
    end
    assert.equal(19, kit.total(found.kinds, "arrivals"))
    assert.equal("crowded: ? ?", found.events.decision[1].reason)
    assert.matches("policy.lua:4: stuck on %? %? %?$", found.events.policy_error[1].message)
    assert.equal("for ? ?, at (address) or (address) where name = ?", found.events.action[3].reason)
    local covered = {}
    for name, rule in pairs(found.events.settings[1].clients) do
      covered[rule.max or "none"] = found.kinds[name].arrivals
    end
    assert.same({ ["3"] = 1, ["1"] = 1, none = 1 }, covered)
  end)
end)
