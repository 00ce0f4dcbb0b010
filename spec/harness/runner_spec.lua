local paths = require "spec.support.paths"
local process = require "spec.support.process"

describe("the test runner", function()
  it("counts a failure, a crash, an early exit, an empty file and a hang as failed", function()
    local specs = {
      "it('passes', function() assert.is_true(true) end) it('fails', function() assert.is_true(false) end)",
      "it('crashes', function() local p = require 'spec.support.process' p.kill(p.pid(), 'KILL') end)",
      "it('exits', function() os.exit(0) end)",
      "",
      "it('hangs', function() require('spec.support.process').sleep(600) end)",
    }
    local arguments = { "spec/support/run.lua", "--runtimes", paths.runtime, "--jobs=5", "--timeout=5" }
    for _, text in ipairs(specs) do
      arguments[#arguments + 1] = process.file("sample_spec.lua", text)
    end
    local result = process.run(process.lua(arguments))
    assert.equal(1, result.status)
    assert.matches("\n1 passed, 5 failed\n$", result.output)
    assert.matches("still running after 5 s", result.output)
  end)
end)
