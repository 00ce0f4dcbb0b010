local eventually = require "spec.support.eventually"
local kit = require "spec.nginx.monitor.kit"

describe("a worker from before a reload", function()
  after_each(kit.stop)

  it("shows its leaks and long statements, and kills them, after a second reload too", function()
    local server = kit.start { pool = "min = 1, max = 2, leak_after = '200ms'" }
    local finish = server:hold "forgetful"
    server:reload()
    kit.close_gate()
    local slow = server:send "/query?sql=select+from+gate&client=reports"
    kit.await_at_gate(1)
    server:reload()

    local leak = server:row { client = "forgetful", leaked = true, draining = true }
    local statement = server:row { client = "reports", running = true, draining = true }
    assert.is_true(leak.worker ~= statement.worker)
    local pool, samples = server:pool(), server:metrics()
    assert.same(
      { level = "warning", cause = "client", message = "Leaked leases hold 1 connection." },
      pool.diagnosis
    )
    assert.same({ "forgetful", leak.worker }, { pool.recent_leaks[1].client, pool.recent_leaks[1].worker })
    assert.equal(1, samples['leaked_connections{pool="shop"}'])
    assert.equal(1, samples['client_busy_connections{pool="shop",client="reports"}'])
    assert.equal(2, samples['processes{state="draining"}'])
    assert.matches("an id needs its worker", server:act("kill", ("id=%d"):format(leak.id)).error)

    assert.equal(1, server:act("kill", "client=forgetful").killed)
    assert.equal("cancelled", finish())
    eventually(function()
      local diagnosis = server:pool().diagnosis
      assert.same({ "warning", "database" }, { diagnosis.level, diagnosis.cause })
      assert.matches("from before a reload still hold 1 connection", diagnosis.message)
    end)
    local report = server:act("kill", "holder=" .. statement.holder)
    assert.same({ 1, 0 }, { report.killed, report.ended })
    assert.equal("cancelled", slow:response().body)
    kit.await_at_gate(0)

    server:await_workers(1)
    -- The first look moves the old workers into the record of the departed, and the second reads that.
    for _ = 1, 2 do
      pool = server:reach { leaked = 0, busy = 0, leaks = 1, warmed = true }
      assert.same({ 1, 0, 1 }, { pool.actions[1].killed, pool.actions[1].ended, pool.actions[2].killed })
    end
    eventually(function()
      assert.equal("ok", server:pool().diagnosis.level)
    end)
  end)

  it("follows orders while a request lives that has yet to use the pool, and exits with it", function()
    local server = kit.start {
      pool = "min = 1, max = 2, acquire_timeout = 60",
      locations = {
        ["/later"] = [[
          ngx.shared.cistern:set("arrived", true)
          local deadline = ngx.now() + 60
          repeat ngx.sleep(0.01) until ngx.shared.cistern:get "later" or ngx.now() > deadline
          ngx.print(cistern.get("shop"):query "select 1" and cistern.get("shop"):stats().max)
        ]],
        ["/arrived"] = "reply(ngx.shared.cistern:get 'arrived' or false)",
      },
    }
    local pending = server:send "/later"
    eventually(function()
      return server:json "/arrived"
    end)
    server:reload()
    server:reach { processes = 2 }
    server:act "pause"
    server:act("override", "max=5&duration=1m")
    server:text "/let_go?key=later"
    server:reach { waiting = 1, max = 10 }
    server:act "resume"
    assert.equal("5", pending:response().body)
    server:await_workers(1)
  end)

  it("can be steered in a pool that the new workers do not have", function()
    local server = kit.start {
      more_init = "for _, pool in ipairs(cistern.pools()) do pool:on('action', function(event) "
        .. "ngx.log(ngx.WARN, 'heard in ', event.pool, ': ', event.action) end) end",
    }
    local finish = server:hold "forgetful"
    server:reload_with_pools { "stock" }
    local row = server:row({ client = "forgetful" }, "shop")
    assert.matches("name a pool", server:act("kill", "client=forgetful").error)
    assert.equal(0, server:act("kill", "pool=stock&holder=" .. row.holder).killed)
    assert.equal(1, server:act("kill", "pool=shop&holder=" .. row.holder).killed)
    eventually(function()
      assert.matches("heard in shop: kill", server:log())
    end)
    assert.equal("cancelled", finish())
    server:await_workers(1)
    assert.matches("no pool is named 'shop'", server:act("pause", "pool=shop").error)
  end)

  it("exits though a thread of its own still holds a connection", function()
    local server = kit.start {
      more_init = "assert(cistern.workers { name = 'jobs' })",
      files = { ["task.lua"] = "return { wait = function(pool) return pool:query 'select from gate' end }" },
      locations = {
        ["/start"] = "assert(cistern.workers.list()[1]:submit('task', 'wait', cistern.get 'shop'))",
      },
    }
    kit.close_gate()
    server:text "/start"
    server:row { running = true }
    server:reload()
    server:await_workers(1)
  end)
end)
