local cjson = require "cjson"
local eventually = require "spec.support.eventually"
local files = require "spec.support.files"
local kit = require "spec.nginx.monitor.kit"
local nginx = require "spec.support.nginx"
local process = require "spec.support.process"

local GATED = "/query?sql=select+from+gate&client="

local function policy(max)
  return ("return function() return { max = %d, reason = 'steady' } end"):format(max)
end

local function reload(server)
  server:reload()
  eventually(function()
    return #server:workers() == server.options.workers
  end)
end

describe("an action in nginx", function()
  after_each(kit.stop)

  it("overrides the policy in every worker, later ones too, until it ends", function()
    local server = kit.start { workers = 3, pool = "policy = 'p.lua'", files = { ["p.lua"] = policy(4) } }
    server:reach { max = 12 }
    local report = server:act("override", "min=3&max=7&duration=10m&reason=crowd")
    assert.same({ "server", "crowd" }, { report.scope, report.reason })
    local pool = server:reach { min = 9, max = 21 }
    assert.same({ 3, 3 }, { pool.actions[1].applied, pool.actions[1].members })
    assert.same({ "override", "crowd" }, { pool.decisions[1].source, pool.decisions[1].reason })
    local logged = cjson.decode(server:log():match "%b{}")
    assert.same(
      { "action", "override min 3 max 7 for 600 s", "127.0.0.1" },
      { logged.event, logged.summary, logged.by }
    )

    reload(server)
    assert.is_true(server:reach({ min = 9, max = 21 }).override_left < 600)
    server:act "end_override"
    server:reach { max = 12, override_left = 0 }

    server:act("override", '{"max": 9, "duration": "10m"}')
    server:reach { max = 27 }
    server:act("override", "max=8&duration=200ms")
    server:reach { max = 12 }
  end)

  it("pauses every worker, and a resume reaches one that is draining", function()
    local server = kit.start { workers = 2, pool = "acquire_timeout = 60" }
    server:act "pause"
    eventually(function()
      assert.equal(2, server:pool().actions[1].applied)
    end)
    local old = server:send "/query"
    server:reach { waiting = 1 }
    server:reload()
    local new = server:send "/query"
    assert.equal("operator", server:reach({ waiting = 2 }).diagnosis.cause)
    server:act "resume"
    assert.same({ "ok", "ok" }, { old:response().body, new:response().body })
  end)

  it("kills one connection, or a client's in every worker, and no later ones", function()
    local server = kit.start { workers = 2, pool = "max = 12" }
    kit.close_gate()
    local reports, web = {}, server:send(GATED .. "web")
    for index = 1, 8 do
      reports[index] = server:send(GATED .. "reports")
    end
    kit.await_at_gate(9)
    server:act("kill", "client=reports")
    for _, pending in ipairs(reports) do
      assert.equal("cancelled", pending:response().body)
    end
    kit.await_at_gate(1)
    local pool = server:reach { busy = 1 }
    assert.equal(8, pool.actions[1].killed)

    local held = pool.connections[1]
    local refusal, code = server:act("kill", ("id=%d"):format(held.id))
    assert.same(
      { 400, "each worker numbers its own connections, so an id needs its worker too" },
      { code, refusal.error }
    )
    server:act("kill", ("id=%d&worker=%d"):format(held.id, held.worker))
    assert.equal("cancelled", web:response().body)
    assert.equal(1, server:pool().actions[1].killed)
  end)

  it("reloads the policy in every worker, and reports one that is broken", function()
    local server = kit.start { workers = 2, pool = "policy = 'p.lua'", files = { ["p.lua"] = policy(4) } }
    server:reach { max = 8 }
    files.write(server.prefix .. "/p.lua", policy(6))
    assert.equal(200, select(2, server:act "reload_policy"))
    assert.equal(2, server:reach({ max = 12 }).actions[1].applied)
    files.write(server.prefix .. "/p.lua", "return function(")
    local report, code = server:act "reload_policy"
    assert.equal(422, code)
    assert.matches("p.lua", report.error)
    server:reach { max = 12 }
  end)

  it("reaches every member of a budget, and counts them", function()
    local server = kit.start { workers = 2, pool = "min = 1, max = 3, budget = { name = 'db', total = 40 }" }
    eventually(function()
      assert.equal(2, server:pool().fleet.members)
    end)
    assert.equal("fleet", server:act("override", "min=5&max=5&duration=10m").scope)
    local options = {}
    for name, value in pairs(server.options) do
      options[name] = value
    end
    options.workers = 1
    local later = nginx.start(options)
    finally(function()
      later:stop "QUIT"
    end)
    eventually(function()
      assert.equal(5, later:json("/stats").min)
      local action = server:pool().actions[1]
      assert.same({ 3, 3 }, { action.applied, action.members })
    end)
    for _, action in ipairs { "pause", "resume" } do
      assert.equal(200, select(2, server:act(action)))
      eventually(function()
        assert.equal(action == "pause", later:json("/stats").paused)
      end)
    end
    later:stop "QUIT"
  end)

  it("is kept through a reload and a crash with what came of it, as are the decisions", function()
    local server = kit.start {
      expected = "signal 9",
      workers = 2,
      pool = "policy = 'p.lua'",
      files = { ["p.lua"] = policy(4) },
    }
    server:reach { max = 8 }
    server:act("override", "max=7&duration=10m&reason=crowd")
    server:act "end_override"
    assert.equal("no_effect", server:act("kill", "client=nobody").state)
    files.write(server.prefix .. "/p.lua", "return function(")
    server:act "reload_policy"
    local before = server:pool()
    assert.equal("the override was ended", before.decisions[1].reason)
    process.check { "kill", "-KILL", tostring(server:workers()[1]) }
    files.write(server.prefix .. "/p.lua", policy(4))
    reload(server)
    local pool, results = server:pool(), {}
    for index, action in ipairs(pool.actions) do
      results[index] = ("%s %d/%d"):format(action.state, action.applied, action.members)
    end
    assert.same({ "failed 0/2", "no_effect 2/2", "done 2/2", "done 2/2" }, results)
    assert.same(before.actions, pool.actions)
    for index, decision in ipairs(before.decisions) do
      decision.exited = true
      assert.same(decision, pool.decisions[#pool.decisions - #before.decisions + index])
    end
    assert.equal(6, #before.decisions)
  end)

  it("is answered under a budget once the members have it", function()
    local server = kit.start { workers = 2, pool = "min = 1, max = 3, budget = { name = 'few', total = 40 }" }
    eventually(function()
      assert.equal(2, server:pool().fleet.members)
    end)
    for _, action in ipairs { "pause", "resume" } do
      local report = server:act(action)
      assert.same({ 2, 2, "done" }, { report.applied, report.members, report.state })
    end
    assert.equal("2 of 2 members of the fleet", server:pool().actions[2].result)
  end)

  it("sets a policy's parameters in every worker, through a reload, over those of the fleet", function()
    local server = kit.start {
      workers = 2,
      pool = "policy = 'p.lua', policy_params = { max = 3 }, budget = { name = 'dial', total = 40 }",
      files = { ["p.lua"] = "return function(s) return { max = s.params.max } end" },
    }
    server:reach { max = 6 }
    assert.equal("fleet", server:act("set_params", "name=max&value=4").scope)
    assert.equal("fleet", server:reach({ max = 8 }).params[1].source)
    server:act("set_params", '{"params": {"max": 5, "plan": "plan-b"}, "scope": "server"}')
    reload(server)
    assert.equal("server", server:reach({ max = 10 }).params[1].source)
    server:act("reset_params", "scope=server")
    server:reach { max = 8 }
    assert.matches('"summary":"set params max, plan"', server:log(), 1, true)
    assert.not_matches("plan-b", server:log(), 1, true)
  end)

  it("needs the token, POST and a small body", function()
    local server = kit.start {}
    assert.equal(401, server:get("/cistern/pause", { method = "POST" }).status)
    assert.equal(401, server:get("/cistern/pause?token=" .. kit.TOKEN, { method = "POST" }).status)
    assert.equal(405, server:get("/cistern/pause", { headers = kit.AUTHORIZED }).status)
    assert.equal(413, select(2, server:act("pause", "reason=" .. ("x"):rep(20000))))
    assert.is_false(server:pool().paused)
  end)
end)
