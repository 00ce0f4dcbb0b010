local cjson = require "cjson"
local eventually = require "spec.support.eventually"
local kit = require "spec.monitor.kit"
local monitor = require "cistern.monitor"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local AUTHORIZED, post = kit.AUTHORIZED, kit.post
local POLICY = process.file("dial.lua", "return function(s) return { max = s.params.max } end")

local function status(headers)
  return (select(2, kit.ask { path = "/status", headers = headers }))
end

describe("a policy's parameters, through the monitor", function()
  local open = kit.opener(postgres.shared())

  it("change one at a time, at once, over whatever is configured, until they are reset", function()
    local pool = open { policy = POLICY, policy_params = { max = 5, label = "calm" } }
    pools.reach(pool, { max = 5 })
    assert(pool:configure { policy_interval = "1h" })
    for _, body in ipairs {
      "name=max&value=7",
      "name=label&value=007",
      "name=word&value=hello",
      '{"name": "on", "value": false}',
      '{"params": {"hot": [4, 2], "gone": 1}}',
      '{"params": {"gone": null}}',
    } do
      assert.equal(1, select(2, post("/set_params", body)).applied, body)
    end
    assert.same({ max = 7, label = "007", word = "hello", on = false, hot = { 4, 2 } }, pool:params())
    pools.reach(pool, { max = 7 })
    eventually(function()
      assert.equal(2, #pool:decisions())
    end)

    assert(pool:configure { policy_params = { max = 6, other = 1 } })
    assert.same({ 7, 1 }, { pool:params().max, pool:params().other })
    assert.equal("reset params max", select(2, post("/reset_params", "name=max")).summary)
    pools.reach(pool, { max = 6 })
    assert.equal("hello", pool:params().word)
    assert(monitor.act "reset_params")
    assert.same({ max = 6, other = 1 }, pool:params())
  end)

  it("show their values only to the token, and what looks like a password to nobody", function()
    open {
      policy = POLICY,
      policy_params = {
        max = 5,
        plan = "plan-b",
        feed = { url = "https://me:hunter2@feed", Password = "hunter2" },
      },
    }
    assert.equal(200, (post("/set_params", '{"params": {"plan": "plan-c", "api_token": "hunter2"}}')))
    local shown = cjson.decode(status(AUTHORIZED)).pools[1]
    assert.same({
      { name = "api_token", source = "server", value = '"(not shown)"' },
      { name = "plan", source = "server", value = '"plan-c"', configured = '"plan-b"' },
      { name = "feed", source = "configured", value = '{"url":"(not shown)","Password":"(not shown)"}' },
      { name = "max", source = "configured", value = "5" },
    }, shown.params)
    assert.equal("set params api_token, plan", shown.actions[1].summary)
    assert.equal('{"plan":"plan-c","api_token":"(not shown)"}', shown.actions[1].values)

    local public = status()
    assert(monitor.configure { token = false })
    public = public .. status() .. cjson.encode(monitor.status())
    assert.matches("api_token", public)
    assert.not_matches("plan%-", public)
    assert.not_matches("hunter2", public)
    assert.equal('"plan-c"', monitor.status({ reveal = true }).pools[1].params[2].value)
  end)

  it("do not show a password that is all digits", function()
    open { policy = POLICY, policy_params = { max = 5, tokens = 50 } }
    assert.equal(200, (post("/set_params", "name=feed_password&value=90417733")))
    local shown = cjson.decode(status(AUTHORIZED)).pools[1]
    assert.same({ '"(not shown)"', "50" }, { shown.params[1].value, shown.params[3].value })
    assert.not_matches("90417733", shown.actions[1].values)
  end)

  it("do not show through the policy's words, even after they have changed", function()
    local pool = open {
      policy_interval = "10ms",
      policy_params = { plan = "calm", code = { 48213 }, size = 5, folder = "words" },
      policy = process.file(
        "words.lua",
        [[local policy, first, calendar = require "cistern.policy"
        return function(s)
          local p = s.params
          first = first or p.code[1]
          calendar = calendar or policy.calendar { { name = "for " .. first, from = "00:00", to = "00:01", max = 4 } }
          assert(p.size ~= 9, "out of order")
          return ({
            [5] = { max = 5, reason = p.plan == "calm" and "calm at 5" },
            [6] = { max = 6, reason = "was " .. first },
            [7] = { max = 7, reason = p.plan:upper(), clients = {} },
            [8] = { max = 8, clients = { [p.plan] = { max = 1 } } },
          })[p.size] or { max_per_key = p.plan }
        end]]
      ),
    }
    pools.reach(pool, { max = 5 })
    for size = 6, 8 do
      assert(monitor.act("set_params", { params = { size = size, code = { 1 }, plan = "hunter2" } }))
      pools.reach(pool, { max = size })
    end
    local function await_error(size, pattern)
      assert(monitor.act("set_params", { name = "size", value = size }))
      eventually(function()
        assert.matches(pattern, pool:stats().policy_error or "")
      end)
    end
    await_error(10, "hunter2")
    eventually(function() -- the calendar is listed after the run
      assert.matches("for 48213", status(AUTHORIZED), 1, true)
    end)
    local public, shown = status():lower() .. monitor.prometheus(), status(AUTHORIZED)
    for _, words in ipairs { "was 48213", "for 48213", "HUNTER2", "clients.hunter2", 'not \\"hunter2' } do
      assert.matches(words, shown, 1, true)
      assert.not_matches(words:lower(), public, 1, true)
    end
    assert.matches("calm at 5", public)
    await_error(9, "out of order")
    assert.matches("out of order", status())
  end)

  it("give way to a configured value of another type that comes later", function()
    local pool = open { policy = POLICY, policy_interval = "10ms" }
    assert(monitor.act("set_params", { name = "max", value = "high" }))
    assert(pool:configure { policy_params = { max = 6 } })
    pools.reach(pool, { max = 6 })
    assert.same({ max = 6 }, pool:params())
    eventually(function()
      assert.matches("the server's parameter max is ignored", status())
    end)
  end)

  it("may be the largest integer that the runtime holds", function()
    local pool = open { policy = POLICY }
    local largest = rawget(math, "maxinteger") or 2 ^ 53 - 1
    assert.equal(200, (post("/set_params", ("name=id&value=%d"):format(largest))))
    assert.equal(largest, pool:params().id)
  end)

  it("are refused whole, with the cause", function()
    local pool = open { policy = POLICY, policy_params = { max = 5 } }
    for _, case in ipairs {
      { "/set_params", "name=max", "either a name and a value, or params" },
      { "/set_params", '{"name": "a", "value": 1, "params": {"b": 1}}', "either a name" },
      { "/set_params", "params=1", "params must be a JSON object" },
      { "/set_params", '{"params": {}}', "at least one" },
      { "/set_params", '{"params": [1]}', "name must be text" },
      { "/set_params", '{"params": {"a": 1, "max": "9"}}', "max must be a number, as configured" },
      { "/set_params", '{"params": {"a": [1, null]}}', "policy_params.a.2 is a userdata" },
      { "/set_params", "name=max&value=1e999", "max must be a number" },
      { "/set_params", '{"params": {"a": [1e19]}}', "policy_params.a.1 would be read back as text" },
      { "/set_params", "name=a&value=[1,", "the value of a is not JSON" },
      { "/set_params", "name=a&value=%00", "zero byte" },
      { "/reset_params", "name=", "name must be text" },
    } do
      local code, answer = post(case[1], case[2])
      assert.equal(400, code, case[2])
      assert.matches(case[3], answer.error, 1, true)
    end
    assert(monitor.act("set_params", { name = "a", value = ("x"):rep(200000) }))
    pools.fails("invalid", "256 kB", monitor.act("set_params", { name = "b", value = ("x"):rep(100000) }))
    assert(monitor.act("reset_params", { name = "a" }))
    assert.same({ max = 5 }, pool:params())
    assert.stub(kit.log).was_called(2)

    assert(pool:configure { policy = false })
    pools.fails("invalid", "has no policy", monitor.act("set_params", { name = "max", value = 1 }))
  end)
end)
