local run = require "spec.chaos.run"

describe("a round of chaos", function()
  it("meets every kind of work and of fault, and passes every audit", function()
    local tally = run { seconds = 0, seed = tonumber(os.getenv "SEED") or 1111 }
    assert.equal("", table.concat(tally:problems(), "\n"))
    assert.is_true(tally.counts.writes.committed > 100)
  end)
end)
