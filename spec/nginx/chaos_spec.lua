local run = require "spec.chaos.run"

describe("a short chaos run", function()
  it("loses, repeats and misdelivers nothing", function()
    local outcome = run(15, tonumber(os.getenv "SEED") or 1111)
    assert.same({}, outcome.problems)
    assert.is_true(outcome.committed > 200 and outcome.unknown > 0)
  end)
end)
