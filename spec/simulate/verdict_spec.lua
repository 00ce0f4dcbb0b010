local night = require "spec.support.night"
local tables = require "cistern.base.tables"
local verdict = require "cistern.simulate.verdict"

local function run_of(kinds, hours)
  local run = { kinds = {}, requests = 0, refused = 0, connection_hours = hours or 10, min = 2, max = 10 }
  for name, given in pairs(kinds) do
    local kind = tables.merge({ requests = 10000, refused = 0, latency_p99 = 0.02 }, given)
    kind.served, run.kinds[name] = kind.requests - kind.refused, kind
    run.requests, run.refused = run.requests + kind.requests, run.refused + kind.refused
  end
  return run
end

local function result(own, plain, hours)
  return verdict.of(run_of({ a = own }, hours), run_of { a = plain }).result
end

describe("the verdict against no policy", function()
  it("takes small differences for noise", function()
    assert.equal("same", result({ refused = 3 }, { refused = 12 }))
    assert.equal(
      "same",
      result({ refused = 4900, latency_p99 = 0.9 }, { refused = 5000, latency_p99 = 1 }, 9.7)
    )
    assert.equal("same", result({ latency_p99 = 0.001 }, { latency_p99 = 0.004 }))
  end)

  it("weighs refusals, waits and connection-hours", function()
    assert.equal("better", result({}, { refused = 40 }))
    assert.equal("better", result({}, { latency_p99 = 0.9 }))
    assert.equal("better", result({}, {}, 8))
    assert.equal("worse", result({}, {}, 12))
    assert.equal("trade", result({}, { refused = 40 }, 12))
    assert.equal("worse", result({ requests = 6, refused = 6 }, { requests = 6 }))
  end)

  it("gives no credit for serving sooner those who were not refused", function()
    assert.equal("worse", result({ refused = 5000 }, { latency_p99 = 0.9 }))
  end)

  it("sees a loss that is spread over many kinds", function()
    local own, plain = {}, {}
    for i = 1, 20 do
      own["k" .. i], plain["k" .. i] = { refused = 10 }, {}
    end
    assert.equal("worse", verdict.of(run_of(own), run_of(plain)).result)
  end)

  it("says which kind gains and which loses", function()
    local plain = run_of { browse = { refused = 2525 }, order = { refused = 100 } }
    local found = verdict.of(run_of { browse = {}, order = { refused = 900 } }, plain)
    assert.same({ "trade", { browse = "better", order = "worse" } }, { found.result, found.kinds })
    assert.same({
      { met = true, text = "Better: 0 refusals of browse against 2,525." },
      { met = false, text = "Worse: 900 refusals of order against 100." },
    }, select(2, verdict.words(found, plain)))
  end)

  it("finds no difference between two seeds of one overloaded pool", function()
    local function overloaded(seed)
      local run = night.run {
        seed = seed,
        pool = { max = 8, acquire_timeout = 1 },
        kinds = {
          { name = "browse", rate = 120, hold = 0.005 },
          { name = "order", rate = 80, hold = 0.05, keys = 2, locks_row = true },
        },
      }
      return tables.merge(run, { connection_hours = run.connection_seconds / 3600 })
    end
    for seed = 2, 6 do
      assert.equal("same", verdict.of(overloaded(seed), overloaded(1)).result)
    end
  end)
end)
