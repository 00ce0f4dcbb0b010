local cjson = require "cjson"
local eventually = require "spec.support.eventually"
local kit = require "spec.nginx.monitor.kit"
local metrics = require "spec.support.metrics"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local QUERIES = 'queries_total{pool="shop"}'

local function send(server, count)
  for _ = 1, count do
    assert.equal("ok", server:text "/query?client=web")
  end
end

local function await_queries(server, count)
  return eventually(function()
    local samples = server:metrics()
    assert.equal(count, samples[QUERIES])
    return samples
  end)
end

describe("the figures of nginx's workers", function()
  after_each(kit.stop)

  it("add up to the requests that were sent, and can be seen one worker at a time", function()
    local server = kit.start { workers = 4, token = false, pool = "min = 1, max = 3" }
    send(server, 400)
    local samples = await_queries(server, 400)
    for _, series in ipairs {
      'acquired_total{pool="shop"}',
      'client_acquired_total{pool="shop",client="web"}',
      'query_duration_seconds_count{pool="shop"}',
      'wait_duration_seconds_bucket{pool="shop",le="+Inf"}',
    } do
      assert.equal(400, samples[series], series)
    end
    assert.equal(12, samples['max_connections{pool="shop"}'])
    assert.equal(4, samples['processes{state="running"}'])
    metrics.check(server:text "/cistern/metrics")

    local sum = 0
    for _, pid in ipairs(server:workers()) do
      local own = server:metrics("?worker=" .. pid)[QUERIES]
      assert.is_true(own > 0 and own < 400)
      assert.equal(3, server:pool("?worker=" .. pid).max)
      sum = sum + own
    end
    assert.equal(400, sum)
    assert.equal(404, server:get("/cistern/status?worker=1").status)
    eventually(function()
      local pool = server:pool "?since=0"
      assert.same({ "select 1", 400 }, { pool.statements[1].sql, pool.statements[1].calls })
      assert.equal(12, pool.history[#pool.history].max)
    end)
  end)

  it("never fall over reloads, and count what a worker did last", function()
    local server = kit.start {
      workers = 2,
      pool = "min = 1, max = 3",
      locations = {
        ["/late"] = [[
          ngx.shared.cistern:set("late", true)
          repeat ngx.sleep(0.01) until ngx.worker.exiting()
          ngx.sleep(0.2)
          ngx.print(assert(cistern.get("shop"):query "select 1") and "ok")
        ]],
        ["/arrived"] = "reply(ngx.shared.cistern:get 'late' or false) ngx.shared.cistern:delete 'late'",
        ["/keys"] = "reply(ngx.shared.cistern:get_keys(0))",
      },
    }
    local before, compared = {}, 0
    for round = 1, 3 do
      send(server, 20)
      local late = server:send "/late"
      eventually(function()
        return server:json "/arrived"
      end)
      server:reload()
      local fallen = {}
      eventually(function()
        local samples = server:metrics()
        for series, value in pairs(before) do
          local is_counter = series:find "_total{" or series:find "_duration_seconds"
          compared = compared + (is_counter and 1 or 0)
          fallen[#fallen + 1] = is_counter and (samples[series] or -1) < value and series or nil
        end
        before = samples
        return samples[QUERIES] == 21 * round and #server:workers() == 2
      end)
      assert.same({}, fallen)
      assert.equal("ok", late:response().body)
    end
    assert.is_true(compared > 0)
    server:reach { max = 6, queries = 63 }
    assert.equal(2, select(2, server:text("/keys"):gsub("process:", "")))
  end)

  it("never fall when a worker closes its pools as it exits", function()
    local server = kit.start {
      more_init = "assert(cistern.workers { name = 'jobs' })",
      locations = {
        ["/last"] = [[
          local pool, jobs = cistern.get "shop", cistern.workers.list()[1]
          assert(pool:query "select 1")
          assert(assert(jobs:submit("math", "abs", 1)):wait(20))
          repeat ngx.sleep(0.01) until ngx.worker.exiting()
          assert(pool:query "select 1")
          ngx.print(assert(pool:close()) and assert(jobs:close()) and "ok")
        ]],
      },
    }
    local last = server:send "/last"
    await_queries(server, 1)
    server:reload()
    assert.equal("ok", last:response().body)
    eventually(function()
      return #server:workers() == 1
    end)
    local samples = server:metrics()
    assert.same({ 2, 1 }, { samples[QUERIES], samples['workers_submitted_total{workers="jobs"}'] })
  end)

  it("drop a killed worker's connections and keep its counts", function()
    local server = kit.start { workers = 2, pool = "min = 2, max = 2", expected = "exited on signal 9" }
    send(server, 50)
    await_queries(server, 50)
    local victim = server:workers()[1]
    process.kill(victim, "KILL")
    eventually(function()
      local pool, status = server:pool()
      assert.same({ 2, 4, 50 }, { #status.workers, pool.total, pool.queries })
      assert.is_true(status.workers[1].pid ~= victim and status.workers[2].pid ~= victim)
    end)
  end)

  it("name a worker that is stuck, and count it once when it returns", function()
    local stuck =
      "ngx.shared.cistern:set('stuck', true) while ngx.shared.cistern:get 'stuck' do os.execute 'sleep 0.05' end"
    local server = kit.start {
      workers = 2,
      pool = "min = 2, max = 2",
      locations = { ["/stick"] = stuck, ["/free"] = "ngx.shared.cistern:delete 'stuck'" },
    }
    send(server, 30)
    await_queries(server, 30)
    local pending = server:send "/stick"
    -- Half of these go to the stuck worker, and are given up.
    eventually(function()
      local samples = metrics.parse(server:text("/cistern/metrics", { timeout = 0.3 }))
      assert.same(
        { 1, 2, 30 },
        { samples['processes{state="stalled"}'], samples['max_connections{pool="shop"}'], samples[QUERIES] }
      )
    end)
    local diagnosis = eventually(function()
      return server:json("/cistern/status", { timeout = 0.3 }).pools[1].diagnosis
    end)
    assert.same({ "critical", "worker" }, { diagnosis.level, diagnosis.cause })
    assert.matches("^Worker %d+ has not answered for %d+ s", diagnosis.message)
    eventually(function()
      return server:get("/free", { timeout = 0.3 })
    end)
    pending:response()
    server:reach { max = 4, queries = 30 }
  end)

  it("are ready once every worker has warmed up, and stay so through an outage and a reload", function()
    local database = postgres.start()
    database:stop()
    local server = kit.start { workers = 2, url = database.url, pool = "min = 1", cold = true }
    local response = server:get "/cistern/ready"
    assert.same({ 503, 0 }, { response.status, cjson.decode(response.body).warmed })
    database:start()
    eventually(function()
      assert.equal("up", server:json("/cistern/ready").database)
    end)

    database:stop()
    server:reload()
    local report = eventually(function()
      local found = cjson.decode(server:get("/cistern/ready").body)
      return found.database == "down" and found
    end)
    assert.same({ ready = true, workers = 2, warmed = 2, database = "down", down = { "shop" } }, report)
    assert.equal(0, server:metrics()['database_up{pool="shop"}'])
    assert.equal("database", server:pool().diagnosis.cause)
  end)

  it("say that they are one worker's when there is no dictionary", function()
    local server = kit.start { workers = 2, http = "", pool = "max = 3" }
    local pool, status = server:pool()
    assert.same({ true, 3 }, { status.partial, pool.max })
  end)

  it("keep counting, and say so, when the dictionary is too small for the lists", function()
    local server = kit.start {
      http = "lua_shared_dict cistern 32k;",
      expected = "lua_shared_dict cistern is full",
      locations = {
        ["/many"] = [[
        for n = 1, 100 do cistern.get("shop"):query(("select %d -- %s"):format(n, ("\1"):rep(240))) end
      ]],
      },
    }
    server:text "/many"
    server:reach { queries = 100 }
    assert.matches("is full", server:log())
  end)
end)
