-- How the caps of policy.adaptive combine with the rules that others have set.
local caps = require "cistern.policy.caps"
local policy = require "cistern.policy"
local testing = require "cistern.policy.testing"

local CAP = { max = 3, on_violation = "wait", log = false, shared = true }

-- Caps these kinds, and sets idle_timeout, as policy.adaptive does.
local function capping(wanted)
  local clients = caps.tracker()
  return function(s)
    return { max = 20, idle_timeout = 2, clients = clients(nil, wanted, s) }
  end
end

local function pool_of(chosen, configured)
  local pool = assert(testing.pool(chosen))
  pool.configured.clients = configured
  return pool
end

describe("a cap", function()
  local function rule_for(name, configured)
    return pool_of(capping { [name] = 3 }, configured):step({ clients = { orders = {} } }).clients[name]
  end

  it("keeps all else that the client's own rule says, and never raises its max", function()
    local rule = { priority = 5, acquire_timeout = 2, max = 10, log = "warn" }
    assert.same(
      { priority = 5, acquire_timeout = 2, max = 3, log = "warn" },
      rule_for("orders", { orders = rule })
    )
    assert.same({ max = 2 }, rule_for("orders", { orders = { max = 2 } }))
    assert.equal(4, rule_for("orders", { orders = { reserve = 4 } }).max)
    assert.equal("warn", rule_for("orders", { orders = { max_waiting = 1, log = "warn" } }).log)
    assert.is_not_false(rule_for("orders", { orders = { max_waiting = 1 } }).log)
  end)

  it('keeps what "*" says of a client that it counts by itself', function()
    local rule = rule_for("orders", { ["*"] = { max = 2, priority = -1 } })
    assert.same({ max = 2, priority = -1, shared = true }, rule)
  end)

  it("is not made where a rule by its name would free callers from a limit, or refuse them", function()
    assert.is_nil(rule_for("orders", { ["*"] = { max = 8, shared = true } }))
    assert.is_nil(rule_for("select ?", { ["*"] = { max = 8 } }))
    assert.is_nil(rule_for("orders", { ["*"] = { reserve = 2 } }))
    assert.is_nil(rule_for("orders", { ["*"] = { deny = true } }))
    assert.is_nil(rule_for("orders", { orders = { max = 8, on_violation = "revoke" } }))
    assert.is_nil(rule_for("10.2.0.7", { ["10.2.0.0/16"] = { max = 5 } }))
    assert.same(CAP, rule_for("10.2.0.7"))
    assert.is_nil(rule_for("orders", { ["select pg_sleep(?)"] = { max = 1 } }))
    assert.is_nil(rule_for("yet-to-call", { ["shop.lua:41"] = { max_waiting = 1 } }))
    assert.same(CAP, rule_for("select ?", { ["shop.lua:41"] = { max = 1 } }))
    assert.same(CAP, rule_for("orders", { ["::1"] = { max = 1 }, ["delete from t"] = { deny = true } }))
  end)

  it("is not made for a name that a rule would misread", function()
    for _, name in ipairs { "*", "(other)", "10.0.0.0/8", "1.2.3", ("x"):rep(64) } do
      assert.is_nil(rule_for(name), name)
    end
    assert.same(CAP, rule_for "select a / ? from t")
  end)
end)

describe("caps and an idle_timeout", function()
  local RULES = { reports = { deny = true }, orders = { max = 10, priority = 1 } }
  local BOTH = { reports = { deny = true }, orders = { max = 3, priority = 1 } }

  local function rules_once()
    local decision = { clients = RULES }
    return function()
      local given = decision
      decision = nil
      return given
    end
  end

  it("lie over a window's rules, which outlast them", function()
    local wanted = { orders = 3 }
    local use = policy.bounds(policy.step_limit(capping(wanted), 4), { max = 16 })
    local pool = pool_of(policy.calendar { { from = "12:00", to = "13:00", clients = RULES, use = use } })
    assert.same(BOTH, pool:at("2026-01-01 12:00").settings.clients)
    wanted.orders = nil
    assert.same(RULES, pool:run(2).settings.clients)
    wanted.orders = 3
    pool:step()
    assert.same({ {}, 600 }, { pool:at("2026-01-01 13:00").settings.clients, pool.settings.idle_timeout })
  end)

  it(
    "of a calendar's default hold in a window that only adds rules, and end in one that replaces it",
    function()
      local pool = pool_of(policy.calendar {
        default = capping { orders = 3 },
        { from = "12:00", to = "13:00", clients = RULES },
        { from = "13:00", to = "14:00", min = 8, max = 30 },
      })
      assert.same({ orders = CAP }, pool:step().clients)
      assert.same({ BOTH, 2 }, { pool:at("2026-01-01 12:00").settings.clients, pool.settings.idle_timeout })
      assert.same({ {}, 600 }, { pool:at("2026-01-01 13:00").settings.clients, pool.settings.idle_timeout })
    end
  )

  it("give way to a window's own idle_timeout", function()
    local window = { from = "00:00", to = "24:00", idle_timeout = "1h", use = capping {} }
    assert.equal(3600, pool_of(policy.calendar { window }):step().idle_timeout)
  end)

  it("are taken back by policy.first again if its decision is refused", function()
    local function earlier(s)
      return s.params.max and { max = s.params.max }
    end
    local pool = pool_of(policy.first { earlier, capping { orders = 3 } })
    pool:run(1).params = { max = "all" }
    assert.is_false((pcall(pool.step, pool)))
    pool.params = { max = 8 }
    assert.same({ {}, 600 }, { pool:step().clients, pool.settings.idle_timeout })
  end)

  for _, name in ipairs { "first", "largest" } do
    it(("keep the rules that another policy in %s gave earlier"):format(name), function()
      local wanted = { orders = 3 }
      local pool = pool_of(policy[name] { rules_once(), capping(wanted) })
      assert.same(BOTH, pool:run(2).settings.clients)
      wanted.orders = nil
      assert.same(RULES, pool:run(2).settings.clients)
    end)
  end

  it("end when first gives the pool to another policy", function()
    local calendar = policy.calendar { { from = "12:00", to = "13:00", max = 30 } }
    local pool = pool_of(policy.first { calendar, capping { orders = 3 } })
    assert.same({ orders = CAP }, pool:step().clients)
    assert.same({ {}, 600 }, { pool:at("2026-01-01 12:00").settings.clients, pool.settings.idle_timeout })
  end)

  it("keep a rule that a script has added to the decision", function()
    local inner = capping { orders = 3 }
    local function use(s)
      local decision = inner(s)
      decision.clients.reports = { max = 1 }
      return decision
    end
    local pool = pool_of(policy.calendar { { from = "00:00", to = "24:00", use = use } })
    assert.same({ orders = CAP, reports = { max = 1 } }, pool:step().clients)
  end)
end)
