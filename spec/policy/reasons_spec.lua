-- The reason of a ready-made policy's decision is the reason for what that decision changes.
local policy = require "cistern.policy"
local testing = require "cistern.policy.testing"

local BUSY = { utilization = 0.95, arrival_rate = 500, throughput = 500, hold_mean = 0.035 }

local function says(decision)
  return function()
    return decision
  end
end

describe("the reason for a change", function()
  for _, name in ipairs { "adaptive", "utilization", "littles_law" } do
    it("is the bound, and not the load, when that makes " .. name .. " cut a busy pool", function()
      local pool = assert(testing.pool(policy[name] { min = 2, max = 8 }, { max = 20 }))
      pool:step(BUSY)
      assert.same({ 8, "keeping to its bounds, 2 to 8" }, { pool.max, pool.reason:match "^[^;]*" })
    end)
  end

  it("is the recent peak, and not the present load, when littles_law cuts to that", function()
    local pool, cuts = assert(testing.pool(policy.littles_law { min = 1, max = 60 })), 0
    pool:step(BUSY)
    for _ = 1, 12 do
      local before = pool.max
      pool:step { arrival_rate = 0, throughput = 0 }
      pool:step { arrival_rate = 200, throughput = 200, hold_mean = 0.035 }
      pool:step { arrival_rate = 0, throughput = 0 }
      if pool.max < before and not pool.reason:find "^200 a second" then
        cuts = cuts + 1
        assert.equal(("at most %d were needed lately"):format(pool.max), pool.reason)
      end
    end
    assert.is_true(cuts > 0)
  end)

  it("names the bounds that hold a policy's size back", function()
    local pool = assert(testing.pool(policy.bounds(says { max = 30, reason = "a queue" }, { max = 8 })))
    assert.same({ max = 8, reason = "a queue; kept within bounds" }, pool:step())
  end)

  it("is that of the policy which moved min or a cap, while another has the largest max", function()
    local other = { min = 1, reason = "calm" }
    local pool = assert(testing.pool(policy.largest(says { max = 9, reason = "load" }, says(other))))
    assert.equal("load", pool:step().reason)
    other.min, other.reason = 5, "doors open"
    assert.equal("doors open", pool:step().reason)
    other.clients, other.reason = { batch = { max = 1 } }, "batch contends"
    assert.equal("batch contends", pool:step().reason)
  end)

  it("says so when a window lets go of the connections that it opened for its start", function()
    local use = policy.adaptive { min = 2, max = 30 }
    local sale =
      { name = "sale", from = "2026-11-11 00:00", to = "2026-11-11 02:00", warm_up = "5m", use = use }
    local pool = assert(testing.pool(policy.calendar { sale }))
    assert.equal(30, pool:at("2026-11-11 00:14").min)
    local decision = pool:at "2026-11-11 00:16"
    assert.same({ 2, "sale: the connections for its start may now go" }, { decision.min, decision.reason })
  end)
end)
