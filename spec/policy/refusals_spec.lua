-- What a real pool finds as it loads a policy, and that a check knows the samples that a real pool gives.
local cistern = require "cistern"
local eventually = require "spec.support.eventually"
local files = require "spec.support.files"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local tables = require "cistern.base.tables"

local database = postgres.shared()

local function calendar(settings, times)
  local text = 'require("cistern.policy").calendar { { name = "sale", %s, %s } }'
  return text:format(times or 'from = "2099-11-11 00:00", to = "2099-11-11 02:00"', settings)
end

local function file(expression)
  return process.file("policy.lua", "return " .. expression)
end

describe("a pool that loads a policy", function()
  local open = pools.opener(database)
  local NO_BUDGET = 'window "sale": it sets budget, and the pool has no budget'

  local function refusal(path, options)
    local pool, message = cistern.pool(tables.merge({ url = database.url, policy = path }, options or {}))
    assert.is_nil(pool)
    return message
  end

  it("refuses a window that it would refuse on the night", function()
    assert.matches(NO_BUDGET, refusal(file(calendar "budget = 50")))
    assert.matches("no `workers` option", refusal(file(calendar "workers = { max = 2 }")))
    assert.matches(
      "reserve %(3%) is more than its max",
      refusal(file(calendar "clients = { a = { reserve = 3, max = 2 } }"))
    )
    assert.matches(
      "add up to 11, which is more than max %(10%)",
      refusal(file(calendar "clients = { a = { reserve = 11 } }"))
    )
    assert.matches(
      "add up to 6, which is more than max %(4%)",
      refusal(file(calendar "max = 4"), { clients = { a = { reserve = 6 } } })
    )
    assert.matches(
      "default: it sets budget",
      refusal(file 'require("cistern.policy").calendar { default = { budget = 5 } }')
    )
    local wrapped = ("local sale = %s\nreturn function(s) return sale(s) end"):format(calendar "budget = 50")
    assert.matches(NO_BUDGET, refusal(process.file("policy.lua", wrapped)))
  end)

  it("takes one that suits it, that has ended, or that the script adapts", function()
    open { policy = file(calendar "budget = 50"), budget = { name = "refusals", total = 20 } }
    open { policy = file(calendar "clients = { a = { reserve = 11 } }"), max = 12 }
    open {
      policy = file(calendar "max = 4, clients = { a = { reserve = 1 } }"),
      clients = { a = { reserve = 6 } },
    }
    open { policy = file(calendar("budget = 50", 'from = "2020-01-01 00:00", to = "2020-01-02 00:00"')) }
    local adapted = "local sale = %s\nreturn function(s) return s.fleet and sale(s) end"
    open { policy = process.file("policy.lua", adapted:format(calendar "budget = 50")) }
  end)

  it("judges it by the options that come with it, and changes nothing if it is refused", function()
    local pool, path = open { max = 5 }, file(calendar "budget = 50")
    assert.matches(NO_BUDGET, (select(2, pool:configure { policy = path, max = 7 })))
    assert.equal(5, pool:stats().max)
    assert(pool:configure { policy = path, budget = { name = "refusals", total = 20 } })
    assert(pool:configure { policy = file(calendar "budget = 60") })
    assert.matches(NO_BUDGET, (select(2, pool:configure { policy = path, budget = false })))
    assert.matches(NO_BUDGET, open({ policy = path, on_bad_policy = "fallback" }):stats().policy_error)
  end)

  it("keeps the old policy when an edit adds such a window", function()
    local path = file(calendar "max = 4")
    local pool = open { policy = path }
    local hash = pool:stats().policy_hash
    files.write(path, "return " .. calendar "budget = 50")
    assert.matches(NO_BUDGET, (select(2, pool:reload_policy())))
    eventually(function()
      assert.matches(NO_BUDGET, pool:stats().policy_error or "")
    end, { sleep = cistern.sleep })
    assert.equal(assert(hash), pool:stats().policy_hash)
  end)

  it("gives it the fields that a check knows, and no others", function()
    local path = file [[function(s)
      local shape, problems = require "cistern.policy.shape", {}
      local function compare(value, of)
        for key, part in pairs(value) do
          problems[#problems + 1] = shape.misread(of, key)
          local inner = of.each or of.fields and of.fields[key]
          if type(inner) == "table" then compare(part, inner) end
        end
        for name, field in pairs(of.fields or {}) do
          problems[#problems + 1] = value[name] == nil and not of.optional[name] and of.path .. " lacks " .. name or nil
        end
      end
      if s.clients.a and s.keys[1] and s.fleet and s.locks and s.locks.blockers[1] then
        compare(s, shape.of.sample)
        return { max = 9, reason = "differences: " .. table.concat(problems, ", ") }
      end
    end]]
    local workers = assert(cistern.workers { max = 1 })
    local pool = open {
      policy = path,
      policy_interval = "20ms",
      workers = workers,
      max_per_key = 1,
      replicas = { { url = "postgresql://127.0.0.1:" .. process.free_port(), max = 3 } },
      budget = { name = "shapes", total = 20 },
      clients = { a = { max = 5, reserve = 1, priority = 1, on_violation = "wait" } },
    }
    local holder = assert(open():acquire())
    assert(holder:query "select pg_advisory_lock(7)")
    local view = pool:with { client = "a", key = "k", query_timeout = "1500ms" }
    local lease = assert(view:acquire())
    assert.is_nil((view:with({ acquire_timeout = "10ms" }):acquire()))
    local reason = eventually(function()
      lease:query "select pg_advisory_xact_lock(7)"
      return (pool:decisions()[1] or {}).reason
    end)
    lease:release()
    holder:release()
    workers:close()
    assert.equal("differences: ", reason)
  end)
end)
