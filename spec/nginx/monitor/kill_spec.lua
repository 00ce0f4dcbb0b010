local eventually = require "spec.support.eventually"
local kit = require "spec.nginx.monitor.kit"
local process = require "spec.support.process"

local function kill(server, row)
  local report, code =
    server:act("kill", ("id=%d&worker=%d&holder=%s"):format(row.id, row.worker, row.holder))
  assert.equal(200, code, report.error)
  return { killed = report.killed, ended = report.ended }
end

local ENDED, KILLED = { killed = 0, ended = 1 }, { killed = 1, ended = 0 }

describe("a kill in nginx", function()
  after_each(kit.stop)

  it("hits the lease or statement that was shown, and none that has its connection later", function()
    local server = kit.start { pool = "min = 1, max = 1" }
    local shown = { server:row { state = "idle" } }
    local finish = server:hold "reports"
    shown[2] = server:row { client = "reports" }
    assert.equal("ok", finish())
    kit.close_gate()
    local pending = server:send "/query?sql=select+from+gate&client=reports"
    shown[3] = server:row { running = true }
    kit.open_gate()
    assert.equal("ok", pending:response().body)

    finish = server:hold "reports"
    local present = server:row { client = "reports" }
    for _, row in ipairs(shown) do
      assert.equal(present.id, row.id)
      assert.same(ENDED, kill(server, row))
    end
    assert.equal("ok", finish())
    finish = server:hold "reports"
    assert.same(KILLED, kill(server, server:row { client = "reports" }))
    assert.equal("cancelled", finish())
  end)

  it("does not say that a holder has ended when another field kept it from being hit", function()
    local server = kit.start { workers = 2 }
    local finish = server:hold "reports"
    local row = server:row { client = "reports" }
    for _, other in ipairs { "client=checkout", "id=999", "worker=1" } do
      local report = server:act("kill", other .. "&holder=" .. row.holder)
      assert.same({ 0, 1, 0 }, { report.killed, report.spared, report.ended }, other)
    end
    assert.matches("holder must be", server:act("kill", "holder=" .. row.holder:sub(2)).error)
    row.holder = row.holder:upper()
    assert.same(KILLED, kill(server, row))
    assert.equal("cancelled", finish())
  end)

  it("hits a client with a long name by the name that is listed", function()
    local server, name = kit.start {}, ("reports-"):rep(10)
    for _, form in ipairs { "client=$client", "client=$client&holder=$holder", "client=" .. name } do
      local finish = server:hold(name)
      local row = server:row { client = name:sub(1, 63) }
      assert.equal(1, server:act("kill", (form:gsub("%$(%a+)", row))).killed, form)
      assert.equal("cancelled", finish())
    end
  end)

  it("does not say that a holder has ended when its worker is out of reach", function()
    local server = kit.start { workers = 2, http = "", cold = true }
    kit.close_gate()
    local pending = server:send "/query?sql=select+from+gate"
    local row = server:row { running = true }
    server:reload()
    local report = server:act("kill", "holder=" .. row.holder)
    assert.same(
      { killed = 0, unseen = 1 },
      { killed = report.killed, unseen = report.unseen, ended = report.ended }
    )
    kit.open_gate()
    assert.equal("ok", pending:response().body)
  end)

  it("spares the same id in the worker that replaced a crashed one", function()
    local server = kit.start { pool = "min = 1, max = 1", expected = "exited on signal 9" }
    server:hold "first"
    local row = server:row { client = "first" }
    process.kill(row.worker, "KILL")
    kit.await_sessions(0, "state = 'idle in transaction'")
    local finish = server:hold "second"
    assert.equal(row.id, server:row({ client = "second" }).id)
    assert.same(ENDED, kill(server, row))
    assert.equal(0, server:act("kill", "holder=" .. row.holder).killed)
    assert.equal("ok", finish())
  end)

  it("hits nothing that began while its order was on its way", function()
    local server = kit.start {
      workers = 2,
      pool = "min = 2, max = 2",
      locations = {
        -- It keeps its worker from following orders, and then takes a connection before that does anything else.
        ["/stick"] = [[
          local pool, shared = cistern.get("shop"):with { client = "reports" }, ngx.shared.cistern
          local early = assert(pool:acquire())
          shared:set("stuck", ngx.worker.pid())
          for _ = 1, 1200 do
            if shared:get "stuck" then os.execute "sleep 0.05" end
          end
          local late = assert(pool:acquire())
          repeat ngx.sleep(0.01) until not early:query "select 1"
          ngx.print(late:query "select 1" and "spared")
          early:release()
          late:release()
        ]],
        ["/order"] = [[
          local monitor, shared = require "cistern.monitor", ngx.shared.cistern
          local worker = shared:get "stuck"
          if not (worker and shared:add("ordered", true)) then return end
          ngx.timer.at(0, function()
            for _, fields in ipairs { { client = "reports" }, { id = 1, worker = worker }, { id = 2, worker = worker } } do
              assert(monitor.act("kill", fields).applied == 1)
            end
            shared:delete "stuck"
          end)
          ngx.print "sent"
        ]],
      },
    }
    server:reach { idle = 4 }
    local pending = server:send "/stick"
    -- Half of these go to the stuck worker, and are given up.
    eventually(function()
      return server:text("/order", { timeout = 0.3 }) == "sent" or server:log():find '"action":"kill"'
    end)
    assert.equal("spared", pending:response().body)
  end)

  it("goes to no pool of several without a name, though the worker that is asked has only one", function()
    local server = kit.start {
      workers = 2,
      locations = {
        ["/open"] = [[
          local pool = assert(cistern.pool { name = "tenant", url = url })
          pool:on("action", function(event) ngx.shared.cistern:incr("heard", 1, 0) end)
        ]],
        ["/heard"] = "reply(ngx.shared.cistern:get 'heard' or 0)",
      },
    }
    server:text "/open"
    local asked, sent = {}, 0
    eventually(function()
      local response = server:get("/cistern/pause", { method = "POST", headers = kit.AUTHORIZED })
      assert.matches("name a pool: the open ones are shop, tenant", response.body)
      response = server:get("/cistern/pause?pool=tenant", { method = "POST", headers = kit.AUTHORIZED })
      sent = sent + 1
      assert.equal(200, response.status)
      asked[tonumber(response.headers["x-worker"])] = true
      return asked[server:workers()[1]] and asked[server:workers()[2]]
    end)
    local pools = select(2, server:pool()).pools
    assert.same({ false, true }, { pools[1].paused, pools[2].paused })
    eventually(function()
      assert.equal(sent, server:json "/heard")
    end)
  end)
end)
