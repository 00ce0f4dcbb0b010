local cistern = require "cistern"
local cjson = require "cjson"
local eventually = require "spec.support.eventually"
local files = require "spec.support.files"
local kit = require "spec.monitor.kit"
local metrics = require "spec.support.metrics"
local monitor = require "cistern.monitor"
local paths = require "spec.support.paths"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local AUTHORIZED, ask, post = kit.AUTHORIZED, kit.ask, kit.post
local ALERTS = paths.root .. "/examples/prometheus/"

describe("the monitor outside nginx", function()
  local database = postgres.shared()
  local open = kit.opener(database)

  it("exports every pool and worker pool, with any name, in a form that promtool accepts", function()
    local odd, plain = open { name = 'a"b\\c' }, open { name = "plain" }
    local workers = assert(cistern.workers { name = "jobs", max = 1 })
    assert.equal(4, assert(workers:submit("math", "abs", -4)):wait(20))
    assert(odd:with({ client = 'x\n"\255é' }):query "select 1")
    for _ = 1, 5 do
      assert(plain:query "select pg_sleep(0.002)")
    end
    plain:query "select 1/0"
    local text = monitor.prometheus()
    assert(workers:close())
    metrics.check(text)
    local samples = metrics.parse(text)
    assert.equal(1, samples['client_acquired_total{pool="a\\"b\\\\c",client="x\\n\\"\\\\xFFé"}'])
    assert.equal(6, samples['queries_total{pool="plain"}'])
    assert.equal(1, samples['query_errors_total{pool="plain"}'])
    assert.is_true(plain:stats().cache_hits > 0)
    assert.equal(plain:stats().cache_hits, samples['statement_cache_hits_total{pool="plain"}'])
    assert.is_true(samples['query_duration_seconds_bucket{pool="plain",le="0.001048576"}'] <= 1)
    assert.equal(6, samples['query_duration_seconds_bucket{pool="plain",le="68.719476736"}'])
    assert.equal(1, samples['workers_submitted_total{workers="jobs"}'])
  end)

  it("sends a browser on to the console's slash, and still refuses a program's mistyped route", function()
    local code, headers = monitor.handle { path = "/ops/pools?x=1", headers = { Accept = "text/html" } }
    assert.same({ 302, "pools/" }, { code, headers.Location })
    assert.equal(302, (ask { path = "/cistern" }))
    assert.equal(404, (ask { path = "/cistern/metric" }))
    assert.equal(404, (ask { path = "/cistern", method = "POST" }))
    assert.equal(404, (ask { path = "/https:elsewhere", headers = { accept = "text/html" } }))
  end)

  it("has alert rules that fire, on metrics that exist and are documented", function()
    process.check { "promtool", "check", "rules", ALERTS .. "alerts.yml" }
    process.check { "promtool", "test", "rules", ALERTS .. "alerts_test.yml" }
    open { policy = process.file("p.lua", "return function() end") }
    local text, manual = monitor.prometheus(), files.read(paths.root .. "/docs/monitoring.md")
    local alerts = files.read(ALERTS .. "alerts.yml")
    assert.matches("cistern_[%l_]+", alerts)
    assert.matches("# TYPE cistern_", text)
    for name in alerts:gmatch "cistern_[%l_]+" do
      assert.matches("\n" .. name .. "[{ ]", text)
    end
    for name in text:gmatch "# TYPE cistern_(%S+)" do
      assert.matches("`" .. name .. "`", manual)
    end
  end)

  it("keeps statement text and addresses for the token, and parameters and passwords from all", function()
    local pool = open { password = "hunter2" }
    for _, client in ipairs { "10.1.2.3", "10.1.2.4", "2001:db8::7", "web" } do
      assert(pool:with({ client = client }):query("select $1::text as private", "card-4111"))
    end
    local held = assert(pool:with({ client = "10.1.2.3" }):acquire())
    assert(held:query "select 1 as private")
    assert.equal(200, (post("/kill", "client=10.1.2.4")))
    local public = select(2, ask { path = "/status" })
      .. select(2, ask { path = "/metrics" })
      .. monitor.prometheus()
    local private = select(2, ask { path = "/status", headers = { ["X-Cistern-Token"] = "sesame" } })
    held:release()
    for _, secret in ipairs { "10.1.2.3", "10.1.2.4", "db8::7", "as private" } do
      assert.not_matches(secret, public, 1, true)
      assert.matches(secret, private, 1, true)
    end
    for _, secret in ipairs { "hunter2", "card-4111", "sesame" } do
      assert.not_matches(secret, public .. private, 1, true)
    end
    assert.matches('client_acquired_total{[^\n]*client="%(address%)"} 4', public)
    assert.matches("10.1.2.3", monitor.prometheus { reveal = true })
  end)

  it("writes empty lists as lists, and leaves text that looks like one alone", function()
    local pool = open()
    assert(pool:query [[select '{"a":{}}']])
    local _, body = ask { path = "/status", headers = AUTHORIZED }
    assert.matches('"recent_leaks":[]', body, 1, true)
    assert.equal([[select '{"a":{}}']], cjson.decode(body).pools[1].statements[1].sql)
  end)

  it("has actions off without a token, and refuses any other token", function()
    local pool = open()
    for _, token in ipairs { "", "sesam", "sesamesesame", "Sesame" } do
      assert.equal(401, (post("/pause", "", { ["x-cistern-token"] = token })))
    end
    assert(monitor.configure { token = false })
    assert.equal(403, (post "/pause"))
    assert.is_false(pool:stats().paused)
    pools.fails("invalid", "not empty", monitor.configure { token = "" })
    pools.fails("invalid", "did you mean 'token'", monitor.configure { tokn = "x" })
  end)

  it("names the cause of each bad request, and changes nothing", function()
    local pool = open { max = 4 }
    for _, case in ipairs {
      { 400, "/override", "max=8", "needs min or max, and a duration" },
      { 400, "/override", "max=lots&duration=1m", "max must be a whole number" },
      { 400, "/override", "max=1e999&duration=1m", "max must be a whole number" },
      { 400, "/override", "min=9&max=8&duration=1m", "must not be more than max" },
      { 400, "/override", "max=65&duration=1m", "limit of 64" },
      { 400, "/override", "max=8&duration=soon", "duration" },
      { 400, "/override", "max=8&duration=0", "duration" },
      { 400, "/override", "max=8&duraton=1m", "did you mean 'duration'" },
      { 400, "/override?max=8", "max=9&duration=1m", "given twice" },
      { 400, "/override", '{"max": [8], "duration": 60}', "max must be text or a number" },
      { 400, "/override", '{"max": 8', "not a JSON object" },
      { 400, "/pause", "[1]", "not a JSON object" },
      { 400, "/pause", "reason=%zz", "hexadecimal" },
      { 400, "/pause", "reason=%00", "zero byte" },
      { 400, "/pause", "pool=other", "no pool is named 'other'" },
      { 400, "/pause", "scope=fleet", "pool with a budget" },
      { 400, "/kill", "", "needs an id or a client" },
      { 400, "/kill", "id=1&holder=", "holder must be the holder of a connection" },
      { 400, "/kill", "holder=1f,,2e", "holder must be the holder of a connection" },
      { 400, "/kill", '{"holder": 12}', "holder must be the holder of a connection" },
      { 400, "/kill", "id=1&worker=7", "no worker 7" },
      { 400, "/reload_policy", "", "has no policy" },
      { 413, "/pause", ("x"):rep(4097), "longer than 4096" },
      { 414, "/pause?" .. ("x"):rep(4097), "", "longer than 4096" },
      { 404, "/nothing", "", "no route 'nothing'" },
      { 405, "/status", "", "needs GET" },
    } do
      local code, answer = post(case[2], case[3])
      assert.equal(case[1], code, case[3])
      assert.matches(case[4], answer.error, 1, true)
    end
    assert.equal(400, (ask { path = "/status?since=nan" }))
    assert.equal(400, (ask { path = "/metrics?wroker=1" }))
    assert.same({ 4, false }, { pool:stats().max, pool:stats().paused })
    assert.stub(kit.log).was_not_called()
  end)

  it("steers the pool that is named, and tells its hooks", function()
    local pool, other, heard = open(), open(), {}
    pool:on("action", function(event)
      heard[#heard + 1] = event.summary
    end)
    pools.fails("invalid", "name a pool", monitor.act "pause")
    pools.fails("invalid", "did you mean 'pause'", monitor.act "paws")
    assert.equal(1, assert(monitor.act("override", { pool = pool.name, max = 20, duration = "1m" })).applied)
    assert.same({ 20, 10 }, { pool:stats().max, other:stats().max })
    assert.same({ "override max 20 for 60 s" }, heard)
    assert.stub(kit.log).was_called(1)
  end)

  it("kills a client by the name that it showed", function()
    local pool = open()
    local held = assert(pool:with({ client = "caf\233" }):acquire())
    local shown = monitor.status().pools[1].clients[1].name
    assert.equal("caf\\xE9", shown)
    assert.equal(1, monitor.act("kill", { client = shown }).killed)
    assert.is_nil((held:query "select 1"))
    held:release()
  end)

  it("kills a client whose name is too long to be shown whole", function()
    local pool, name = open(), ("tenant/"):rep(20)
    local held = assert(pool:with({ client = name }):acquire())
    local other = assert(pool:with({ client = name .. "2" }):acquire())
    local killed = monitor.act("kill", { client = name }).killed
    local outcomes = { killed, held:query "select 1" ~= nil, other:query "select 1" ~= nil }
    held:release()
    other:release()
    assert.same({ 1, false, true }, outcomes)
  end)

  it("leaves what a new pool's program has set to it, if the last orders only ended others", function()
    local first = open { name = "again" }
    assert(monitor.act "resume")
    assert(monitor.act "end_override")
    assert(first:close())
    local pool = open { name = "again" }
    pool:pause()
    assert(pool:override { max = 3, duration = "1m" })
    local shown = monitor.status().pools[1]
    assert.same({ true, 3 }, { shown.paused, shown.max })
  end)

  it("lists a leak with its place, and is ready once warm", function()
    local pool = open { leak_after = "10ms" }
    eventually(monitor.ready)
    local held = assert(pool:acquire())
    local leak = eventually(function()
      return monitor.status().pools[1].recent_leaks[1]
    end)
    held:release()
    assert.matches("routes_spec.lua:%d+", leak.where)
  end)
end)
