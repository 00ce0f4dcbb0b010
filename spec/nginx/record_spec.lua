local eventually = require "spec.support.eventually"
local monitored = require "spec.nginx.monitor.kit"
local process = require "spec.support.process"
local recorded = require "spec.record.kit"

describe("a recording in nginx", function()
  after_each(monitored.stop)

  it("has every worker's calls through a reload, and each of the console's actions once", function()
    local folder = process.directory "recording"
    process.check { "chmod", "777", folder }
    local server = monitored.start {
      files = { ["policy.lua"] = "return function(s) return { max = s.params.size } end" },
      pool = ("record = %q, policy = 'policy.lua', policy_params = { size = 4 }"):format(folder .. "/shop"),
    }
    local function call(count)
      for _ = 1, count do
        assert.equal("ok", server:text "/query?client=browse")
      end
    end
    call(10)
    server:reload()
    server:await_workers(1)
    call(15)
    local first, second = server:hold "stuck", server:hold "stuck"
    for _, order in ipairs {
      { "kill", "client=stuck&reason=it+hangs" },
      { "override", "max=3&duration=60" },
      { "pause", "reason=failover" },
      { "resume", "" },
      { "set_params", "name=size&value=5" },
      { "reload_policy", "" },
    } do
      local report, status = server:act(order[1], order[2])
      assert.equal(200, status, report.error)
    end
    first()
    second()
    assert.equal(0, server:stop "QUIT")

    local found = recorded.read(folder)
    assert.equal(25, found.kinds.browse.released)
    assert.same({ 2, 2, 2 }, { #found.events.start, #found.events.policy, #found.events["end"] })
    local actions = found.events.action
    assert.same(
      { "kill", "override", "pause", "resume", "set_params", "reload_policy" },
      recorded.each(actions, "action")
    )
    assert.same({ 2, "it hangs", "failover" }, { actions[1].count, actions[1].reason, actions[3].reason })
  end)

  it("logs that its folder, which is under the prefix, cannot be written to", function()
    local server = monitored.start { pool = "record = 'pools.lua/recording'", expected = "cannot record" }
    eventually(function()
      assert.equal("ok", server:text "/query")
      return server:problems()[1]
    end)
    assert.matches(server.prefix .. "/pools.lua/recording: Not a directory", server:problems()[1], 1, true)
  end)
end)
