-- Lua that nginx runs beside its workers: in the privileged agent, and on the threads of ngx.run_worker_thread.

local cjson = require "cjson"
local eventually = require "spec.support.eventually"
local kit = require "spec.nginx.kit"

describe("the privileged agent", function()
  local it = kit.needing(it, pending, "openresty")
  after_each(kit.stop)

  local function start(options, in_agent)
    return kit.start {
      workers = 2,
      helpers = 1,
      http = "lua_shared_dict cistern 1m;",
      init = ([[
        assert(require("ngx.process").enable_privileged_agent())
        assert(cistern.pool { name = "shop", url = url, min = 1, %s })]]):format(options),
      init_worker = ([[
        assert(cistern.start())
        local pool = cistern.get "shop"
        if require("ngx.process").type() == "privileged agent" then %s end]]):format(in_agent),
      locations = {
        ["/status"] = "reply(require('cistern.monitor').status())",
        ["/ready"] = "reply((require('cistern.monitor').ready()))",
        ["/pause"] = "reply(assert(require('cistern.monitor').act('pause', { pool = 'shop' })))",
      },
    }
  end

  local function await_notes(count)
    eventually(function()
      assert.equal(count, kit.database:number "select count(*) from notes")
    end)
  end

  it("queries in init_worker and in timers, and is in the monitor's totals through a reload", function()
    local server = start(
      "max = 3",
      [[assert(pool:query "insert into notes values (1)")
      ngx.timer.at(0, function() assert(pool:query "insert into notes values (2)") end)]]
    )
    for generation = 1, 2 do
      await_notes(2 * generation)
      eventually(function()
        local shop = server:json("/status").pools[1]
        assert.same({ 9, 2 * generation, 3 }, { shop.max, shop.queries, #server:workers() })
        assert.is_true(server:json "/ready")
      end)
      if generation == 1 then
        server:send_reload()
      end
    end
    local report = server:json "/pause"
    assert.same({ 3, "done" }, { report.applied, report.state })
  end)

  it("is a member of a budget, and leaves it at a reload", function()
    local server = start("max = 9, budget = { name = 'site', total = 6 }", "")
    local function await_members(old)
      return eventually(function()
        local pids = server:workers()
        table.sort(pids)
        local members =
          kit.database:value "select string_agg(pid::text, ' ' order by pid) from cistern.members_v1"
        assert.same({ 3, table.concat(pids, " ") }, { #pids, members })
        assert.not_equal(old, members)
        return members
      end, { timeout = 8 })
    end
    local first = await_members()
    server:send_reload()
    await_members(first)
  end)
end)

describe("a function that ngx.run_worker_thread runs", function()
  after_each(kit.stop)

  it("blocks its thread on a pool of its own, while the worker goes on", function()
    local server = kit.start {
      main = "thread_pool side threads=2;",
      init = "assert(cistern.pool { name = 'shop', url = url })",
      files = {
        ["side.lua"] = [[
          local cistern = require "cistern"
          local _, absent = cistern.get "shop"
          local pool = assert(cistern.pool { url = os.getenv "DATABASE_URL", max = 1 })
          return { count = function()
            return absent, assert(pool:transaction(function(conn) return conn:query "select count(*)::int from gate" end))[1].count
          end }]],
      },
      locations = { ["/"] = "reply { ngx.run_worker_thread('side', 'side', 'count') }" },
    }
    kit.close_gate()
    local client = server:send "/"
    kit.await_at_gate(1)
    kit.await_stats { busy = 0 }
    kit.open_gate()
    assert.same({ true, "no pool named 'shop' is open", 0 }, cjson.decode(client:response().body))
    -- Its state moves from one thread to another.
    for _ = 1, 20 do
      assert.equal(0, server:json("/")[3])
    end
  end)
end)
