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
    local report = server:act("kill", "pool=stock&holder=" .. row.holder)
    assert.same({ 0, 1, 0 }, { report.killed, report.spared, report.ended })
    assert.equal(1, server:act("kill", "pool=shop&holder=" .. row.holder).killed)
    eventually(function()
      assert.matches("heard in shop: kill", server:log())
    end)
    assert.equal("cancelled", finish())
    server:await_workers(1)
    assert.matches("no pool is named 'shop'", server:act("pause", "pool=shop").error)
  end)

  local function start_task(options)
    options.more_init = "assert(cistern.workers { name = 'jobs' })"
    options.files = {
      ["task.lua"] = [[return { run = function(pool)
        while not pool:query "select from gate" do end
        return pool:query "insert into notes values (1)"
      end }]],
    }
    options.locations =
      { ["/start"] = "assert(cistern.workers.list()[1]:submit('task', 'run', cistern.get 'shop'))" }
    local server = kit.start(options)
    kit.close_gate()
    server:text "/start"
    kit.await_at_gate(1)
    server:reload()
    return server
  end

  it("stays for a thread task's statement, and exits once that has ended", function()
    local server = start_task {}
    local held_for = server:row({ running = true, draining = true }).held_for
    eventually(function()
      return server:row({ running = true, draining = true }).held_for > held_for + 1.5
    end)
    kit.open_gate()
    server:await_workers(1)
    assert.equal(1, #kit.database:sql "select * from notes")
  end)

  it("cancels on the server the statement of a thread task that it leaves behind", function()
    start_task({ http = "", cold = true }):await_workers(1)
    kit.await_at_gate(0)
  end)

  it("runs its hooks, with no monitor too", function()
    local server = kit.start {
      http = "lua_shared_dict other 1m;",
      cold = true,
      more_init = "cistern.get('shop'):on('release', function() ngx.shared.other:set('heard', true) end)",
      locations = {
        ["/late"] = [[
          local conn = assert(cistern.get("shop"):acquire())
          repeat ngx.sleep(0.01) until ngx.worker.exiting()
          ngx.sleep(0.2)
          conn:release()
          local deadline = ngx.now() + 5
          repeat ngx.sleep(0.01) until ngx.shared.other:get "heard" or ngx.now() > deadline
          ngx.print(ngx.shared.other:get "heard")
        ]],
      },
    }
    local pending = server:send "/late"
    kit.await_stats { busy = 1 }
    server:reload()
    assert.equal("true", pending:response().body)
    server:await_workers(1)
  end)

  it("exits with the code cache off, where each request that looks has a monitor of its own", function()
    local server = kit.start {
      http = "lua_shared_dict cistern 4m; lua_code_cache off;",
      expected = "lua_code_cache is off",
      cold = true,
    }
    for _, route in ipairs { "status", "metrics", "metrics" } do
      server:text("/cistern/" .. route)
    end
    server:reload()
    server:await_workers(1)
  end)

  it("exits cleanly if cistern is first started there", function()
    local server = kit.start {
      init_worker = "",
      cold = true,
      locations = {
        ["/late"] = [[
          assert(cistern.get("shop"):query "select from gate")
          assert(cistern.start())
          assert(cistern.get("shop"):on("release", function() end))
          ngx.print(ngx.worker.exiting())
        ]],
      },
    }
    kit.close_gate()
    local pending = server:send "/late"
    kit.await_at_gate(1)
    server:reload()
    kit.open_gate()
    assert.equal("true", pending:response().body)
    server:await_workers(1)
  end)
end)
