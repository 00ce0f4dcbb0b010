-- Kinds, keys and blockers in the status.
local cistern = require "cistern"
local cjson = require "cjson"
local eventually = require "spec.support.eventually"
local monitor = require "cistern.monitor"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local work = require "cistern.monitor.work"

local database = postgres.shared()

local function soon(check)
  return eventually(check, { sleep = cistern.sleep })
end

local function shown()
  return monitor.status({ reveal = true }).pools[1]
end

local function public()
  return (select(3, monitor.handle { path = "/status" }))
end

describe("the status", function()
  local open = pools.opener(database)

  setup(function()
    assert(monitor.configure { token = "sesame" })
    database:sql "create table private_stock (n int)"
  end)

  it("names the key, the kinds and the blocker of a pool with no policy, and only to the token", function()
    local pool, key = open { max_per_key = 1, acquire_timeout = 60 }, "private\0\255" .. ("k"):rep(1015)
    assert(pool:with({ client = "web" }):query "select 1")
    assert(pool:acquire()):release()
    local blocker = database:connect()
    blocker:sql "set application_name = private_job; begin; lock private_stock; select 'literal' as private"
    pools.many(4, function(index)
      if index < 4 then
        return assert(pool:with({ key = key }):query "select n from private_stock where n = 4111")
      end
      local ok, problem = pcall(function()
        local found = soon(function()
          local status = shown()
          return status.diagnosis.message:find "backend" and status, status.diagnosis.message
        end)
        local hot, kind = found.keys[1], found.kinds[1]
        assert.same({ "private\0\\xFF" .. ("k"):rep(1015), 1, 2 }, { hot.key, hot.busy, hot.waiting })
        assert.same(
          { "select n from private_stock where n = ?", 1, 2 },
          { kind.name, kind.busy, kind.waiting }
        )
        assert.matches(
          "private_job.* holds a lock on private_stock.* The key 'private",
          found.diagnosis.message
        )
        assert.matches("work_spec.lua:%d+", cjson.encode(found.kinds))
        assert.not_matches("literal", cjson.encode(found))

        assert.matches('"name":"web"', cjson.encode(cjson.decode(public()).pools[1].kinds))
        assert.matches("holds a lock on a table", public())
        for _, text in ipairs { public(), monitor.prometheus { reveal = true } } do
          assert.not_matches('private[^"]', text)
          assert.not_matches("work_spec", text)
        end
      end)
      blocker:close()
      assert(ok, problem)
    end)
  end)

  it("keeps a policy's words for the token if they name a statement, a place or a key", function()
    local path = process.file(
      "p.lua",
      [[return function(s)
        local turn, name = s.params.turn, next(s.kinds)
        kept = kept or s.keys[1] and s.keys[1].key:upper()
        return turn == 1 and { max = 1, reason = "lunch", clients = { web = { max = 1 } } }
          or turn == 2 and { max = 2, reason = "capped " .. name }
          or turn == 3 and { max = 3, clients = { ["secret.lua:7"] = { max = 1 } } }
          or turn == 4 and error("what is " .. name)
          or turn == 5 and kept and { max = 5, reason = "hot: " .. kept }
      end]]
    )
    local pool = open { policy = path, policy_interval = "10ms", max_per_key = 1 }
    local function take(turn)
      assert(pool:configure { policy_params = { turn = turn } })
      soon(function()
        return #pool:decisions() == math.min(turn, 4) or turn == 4 and pool:stats().policy_error ~= nil
      end)
      assert.not_matches("secret", public():lower())
    end
    assert(pool:query "select 1 as secret")
    for turn = 1, 4 do
      take(turn)
    end
    assert.matches("what is select %? as secret", shown().diagnosis.message)
    local keyed = pool:with { key = "secret key", acquire_timeout = 0.01 }
    local held = assert(keyed:acquire())
    pools.fails("timeout", "max_per_key", keyed:acquire())
    take(5)
    held:release()
    assert.equal("hot: SECRET KEY", shown().decisions[1].reason)
    assert.matches('"reason":"lunch"', public())
    assert.matches("clients.web.max = 1", public())
  end)

  it("keeps them for the token if they name a blocker that has gone", function()
    local path = process.file(
      "p.lua",
      [[return function(s)
        local blocker = s.locks and s.locks.blockers[1]
        last = blocker or last
        return blocker and { max = 6 }
          or last and { max = s.params.max, reason = "freed " .. (last[s.params.field] or "at last"):upper() }
      end]]
    )
    local pool = open { policy = path, policy_interval = "10ms", policy_params = { max = 7 } }
    local blocker = database:connect()
    blocker:sql "set application_name = private_job; begin; lock private_stock"
    pools.many(2, function(index)
      if index == 1 then
        return assert(pool:with({ client = "web" }):query "select n from private_stock")
      end
      -- A pool that has had a slow statement looks again as soon as that is over.
      local ok, problem = pcall(soon, function()
        local status = shown()
        return status.max == 6 and (status.connections[1].held_for or 0) > 0.3
      end)
      blocker:close()
      assert(ok, problem)
    end)
    soon(function()
      return shown().max == 7
    end)
    for max, field in pairs { [8] = "relation", [9] = "application" } do
      assert(pool:configure { policy_params = { max = max, field = field } })
      soon(function()
        return shown().decisions[1].max == max
      end)
      assert.matches("freed PRIVATE_", shown().decisions[1].reason)
    end
    assert.not_matches("PRIVATE_", public())
    assert.matches("freed AT LAST", public())
  end)

  it("adds up the clients and kinds that it has no rows for", function()
    local pool = open {}
    for index = 1, 120 do
      assert(pool:with({ client = "user " .. index }):query(("select 1 as n%d"):format(index)))
    end
    local status = shown()
    for list, most in pairs { clients = 100, kinds = 32 } do
      local acquired = 0
      for _, row in ipairs(status[list]) do
        acquired = acquired + row.acquired
      end
      assert.same({ most, "(other)", 120 }, { #status[list], status[list][most].name, acquired })
    end
  end)

  it("adds kinds up over processes, and gives the mean times of all their callers", function()
    local function kind(name, waiting, throughput, concurrency)
      local rates =
        { throughput = throughput, concurrency = concurrency, queue_length = waiting, refusal_rate = 0 }
      rates.name, rates.waiting, rates.busy, rates.acquired = name, waiting, 1, 1
      return rates
    end
    local parts =
      { { kinds = { kind("a", 3, 10, 1), kind("b", 2, 10, 1) } }, { kinds = { kind("b", 2, 30, 1) } }, {} }
    local first = work.add_up(parts, "kinds")[1]
    assert.same(
      { "b", 4, 2, 0.05, 0.1 },
      { first.name, first.waiting, first.busy, first.hold_mean, first.wait_mean }
    )
  end)
end)
