local paths = require "spec.support.paths"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local PROGRAM = paths.build .. "/examples/embed"

describe("the embedding example", function()
  it("queries a pool that its Lua policy has resized", function()
    local output =
      process.check { PROGRAM, postgres.shared().url, paths.root .. "/examples/embed/policy.lua" }
    assert.equal("6 x 7 = 42\nthe policy set max to 16\n", output)
  end)

  it("says why a policy does not load", function()
    local result = process.run { PROGRAM, postgres.shared().url, process.file("bad.lua", "return (") }
    assert.equal(1, result.status)
    assert.matches("bad.lua", result.errors, 1, true)
  end)
end)
