-- Policies on real pools.
local cistern = require "cistern"
local eventually = require "spec.support.eventually"
local files = require "spec.support.files"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local database = postgres.shared()

local function soon(check)
  return eventually(check, { sleep = cistern.sleep })
end

local function source(body)
  return "return function(s)\n" .. body .. "\nend"
end

describe("a pool's policy", function()
  local open = pools.opener(database)
  local pool, path, events

  local function start(body, options)
    options = options or {}
    path = process.file("policy.lua", source(body))
    options.policy = options.policy or path
    options.policy_interval = options.policy_interval or "20ms"
    pool = open(options)
    events = {}
    for _, name in ipairs { "resize", "policy_error", "policy_log", "sample" } do
      events[name] = {}
      pool:on(name, function(event)
        table.insert(events[name], event)
      end)
    end
  end

  local function reaches(key, value)
    soon(function()
      assert.equal(value, pool:stats()[key])
    end)
  end

  local function reports(name, pattern)
    return soon(function()
      for _, event in ipairs(events[name]) do
        if (event.message or event.reason):find(pattern) then
          return event
        end
      end
      return false
    end)
  end

  it("resizes it within the limit, announces why, and keeps the decision", function()
    start("return s.params.go and { min = 3, max = 500, reason = 'festival' }", { limit = 12 })
    assert(pool:configure { policy_params = { go = true } })
    local event = reports("resize", "festival")
    assert.same({ 3, 12, "limit" }, { event.min, event.max, event.clamped_by })
    reaches("idle", 3)
    pools.await_run(pool, 3)
    local decisions = pool:decisions()
    assert.equal(1, #decisions)
    assert.same({ 500, 10, true }, { decisions[1].max, decisions[1].old_max, decisions[1].applied })
    assert.equal("min = 3, max = 500", decisions[1].settings)
    assert.matches("^%x+$", pool:stats().policy_hash)
    assert.is_number(events.sample[1].utilization)
  end)

  it("is given the pool's figures, its clients and the server's room", function()
    start [[
      local shop = s.clients.shop
      if s.server and shop and shop.throughput > 0 and s.throughput > 0 and s.hold_mean >= 0.01 then
        print(s.configured.max, s.limit, s.server > 0, math.abs(s.time - os.time()) <= 1, s.configured.url)
      end]]
    soon(function()
      assert(pool:with({ client = "shop" }):query "select pg_sleep(0.01)")
      return events.policy_log[1] or false
    end)
    assert.equal("10 64 true true nil", events.policy_log[1].message)
  end)

  it("is told how many callers waited for a connection, and how long a connect takes", function()
    start(
      "if s.delayed > 0 then print(s.delayed, s.connect_time > 0) end",
      { min = 0, init_sql = "select pg_sleep(0.002)" }
    )
    pools.await_run(pool, 2)
    assert(pool:query "select 1")
    assert.equal("1 true", reports("policy_log", "true").message)
  end)

  it("asks the server nothing at the cost of a connection", function()
    start("", { min = 0 })
    pools.await_run(pool, 6)
    assert.equal(0, pool:stats().opened)
  end)

  -- Every run outlasts the shorter interval.
  for _, interval in ipairs { "100ms", "1ms" } do
    it("counts the busy connections of its namesakes, and not its own, each " .. interval, function()
      start(
        "require('cistern.policy').count_peers() for _ = 1, 1e6 do end if s.peers then print('peers', s.peers) end",
        { name = "fleet", policy_interval = interval }
      )
      local own = assert(pool:acquire())
      local name = assert(own:query "select current_setting('application_name') as name")[1].name
      assert(own:query "begin")
      local peer = database:connect()
      peer:sql(("set application_name = '%s'"):format(name))
      peer:sql "begin"
      reports("policy_log", "peers 1")
      peer:close()
      own:release()
    end)
  end

  it("has its first run though its parameters never stop changing", function()
    start("return { max = 7 }", { policy_interval = "500ms" })
    local turn = 0
    soon(function()
      turn = turn + 1
      assert(pool:configure { policy_params = { turn = turn } })
      return pool:stats().max == 7
    end)
  end)

  it("keeps to its interval when its options are repeated", function()
    start("return { max = s.params.max }", { policy_params = { max = 7 } })
    reaches("max", 7)
    local options = { policy = path, policy_params = { max = 6 }, policy_interval = "1h", dry_run = false }
    assert(pool:configure(options))
    reaches("max", 6)
    local runs = pool:stats().policy_runs
    for _ = 1, 20 do
      assert(pool:configure(options))
      cistern.sleep(0.02)
    end
    assert.is_true(pool:stats().policy_runs <= runs + 1) -- that which decided may not have been counted yet
  end)

  it("takes the same parameters in another order for a repeat", function()
    local function params(is_reversed)
      local given = { max = 6, [1] = "a", [true] = "b" }
      for i = 1, 40 do
        given["k" .. (is_reversed and 41 - i or i)] = { [2.5] = 1, x = 2 }
      end
      return given
    end
    start("return { max = s.params.max }", { policy_params = { max = 7 } })
    reaches("max", 7)
    assert(pool:configure { policy_params = params(), policy_interval = "1h" })
    reaches("max", 6)
    local runs = pool:stats().policy_runs
    for turn = 1, 20 do
      assert(pool:configure { policy_params = params(turn % 2 == 1) })
      cistern.sleep(0.02)
    end
    assert.is_true(pool:stats().policy_runs <= runs + 1)
  end)

  it("still shows the interval that it chose when auto is repeated", function()
    start("return { max = 7 }", { policy_interval = "auto" })
    soon(function()
      return (pool:stats().policy_interval or 0) > 0
    end)
    assert(pool:configure { policy_interval = "auto" })
    assert.is_true(pool:stats().policy_interval > 0)
  end)

  it("forgets the error of a file that is given again as it was before", function()
    start("return { max = 7 }", { on_bad_policy = "fallback" })
    reaches("max", 7)
    assert(pool:configure { policy_interval = "1h" })
    files.write(path, "return return")
    assert(pool:configure { policy = path })
    soon(function()
      return #events.policy_error >= 2 -- the caller's load, and the thread's
    end)
    files.write(path, source "return { max = 7 }")
    assert(pool:configure { policy = path })
    soon(function()
      return not pool:stats().policy_error
    end)
  end)

  it("says once, and not for each repeat of its path, that its file is missing", function()
    local options = { policy = process.directory "policy" .. "/late.lua", on_bad_policy = "fallback" }
    start("", options)
    reports("policy_error", "late.lua")
    for _ = 1, 20 do
      assert(pool:configure(options))
      cistern.sleep(0.02)
    end
    assert.is_true(#events.policy_error <= 2, #events.policy_error) -- the caller's load, and the thread's
    files.write(options.policy, source "return { max = 7 }")
    reaches("max", 7)
  end)

  it("takes new parameters live and keeps its state", function()
    start(
      "runs = (runs or 0) + 1 return { max = s.params.max, min = runs > 3 and 1 or 0 }",
      { policy_params = { max = 5 } }
    )
    reaches("min", 1)
    assert(pool:configure { policy = path, policy_params = { max = 6 } })
    reaches("max", 6)
    pools.await_run(pool)
    assert.equal(1, pool:decisions()[#pool:decisions()].min)
  end)

  it("only records in a dry run, and applies once that ends", function()
    start("return { max = 20, reason = 'would' }", { dry_run = true })
    pools.await_run(pool, 3)
    assert.same(
      { 10, false, "would" },
      { pool:stats().max, pool:decisions()[1].applied, pool:decisions()[1].reason }
    )
    assert(pool:configure { dry_run = false })
    reaches("max", 20)
  end)

  it("marks a decision as not applied only if an override holds some of it back", function()
    start("return s.params.decision", { limit = 30 })
    for count, case in ipairs {
      { { max = 12 }, { max = 20 }, false, 12 },
      { { max = 12 }, { max = 12 }, true, 12 },
      { { max = 12 }, { min = 14, max_waiting = 7 }, false, 12 },
      { { max = 12 }, { clients = { batch = { max = 2 } } }, true, 12 },
      { { min = 6 }, { min = 6, max = 40 }, true, 30 },
      { { min = 6 }, { max = 4 }, false, 6 },
    } do
      case[1].duration = "1m"
      assert(pool:override(case[1]))
      assert(pool:configure { policy_params = { decision = case[2] } })
      local decision = soon(function()
        return pool:decisions()[count] or false
      end)
      assert.same(
        { case[3], not case[3], case[4] },
        { decision.applied, decision.overridden, decision.new_max }
      )
    end
  end)

  for cause, body in pairs {
    ["policy.lua:2: boom"] = "error('boom')",
    ["instructions"] = "while true do end",
    ["memory cap"] = "return ('x'):rep(1e8)",
    ["bad decision: max must be a number"] = "return { max = 'all' }",
    ["bad decision: .*no budget"] = "return { max = 3, budget = 5 }",
    ["bad decision: .*no `workers`"] = "return { max = 3, workers = { max = 2 } }",
  } do
    it("keeps its last good settings, and the pool serves, after: " .. cause, function()
      start("if s.params.bad then " .. body .. " end return { max = 7 }")
      reaches("max", 7)
      assert(pool:configure { policy_params = { bad = true } })
      reports("policy_error", cause)
      local stats = pool:stats()
      assert.is_true(stats.max == 7 and stats.policy_errors > 0)
      assert.matches(cause, stats.policy_error)
      assert.is_false(stats.policy_edit_failed)
      assert.equal(1, assert(pool:query "select 1 as n")[1].n)
      assert(pool:configure { policy_params = {} })
      reaches("policy_error", nil)
    end)
  end

  it("is told that its previous decision was refused, and only then", function()
    start [[
      runs, seen = (runs or 0) + 1, (seen or "") .. tostring(s.failed) .. " "
      return { max_per_key = runs == 1 and 0 or 1, max = seen:find "^false true false" and 7 or 5 }]]
    reaches("max", 7)
  end)

  it("is noticed when it sticks in a C function, and can be replaced", function()
    -- In a process of its own, since the stuck thread cannot be ended.
    local stuck = process.file("stuck.lua", source "return ('a'):rep(40):find(('a*'):rep(40) .. 'b')")
    process.check(process.lua {
      stuck,
      database.url,
      source = [[
        local eventually = require "spec.support.eventually"
        local pool = assert(require("cistern").pool { url = arg[2], policy = arg[1] })
        eventually(function() return (pool:stats().policy_error or ""):find "stuck" or false end, { timeout = 50 })
        assert(pool:query "select 1")
        require("spec.support.files").write(arg[1], "return function() return { max = 4 } end")
        eventually(function() return pool:stats().max == 4 end)
        assert(pool:close())]],
    })
  end)

  it("follows an edit, outlives a broken one, and takes only the sizes over", function()
    start "return { min = 1, max = 5, max_waiting = 9 }"
    reaches("max_waiting", 9)
    local hash = pool:stats().policy_hash
    files.write(path, "return function(")
    reports("policy_error", "policy.lua:1:")
    pools.await_run(pool, 3)
    assert.same({ hash, 5, 1 }, { pool:stats().policy_hash, pool:stats().max, pool:stats().policy_errors })
    assert.is_true(pool:stats().policy_edit_failed)
    files.write(path, source "return { min = 3 }")
    reaches("min", 3)
    assert.is_false(pool:stats().policy_edit_failed)
    local stats = pool:stats()
    assert.same({ 5, 4096 }, { stats.max, stats.max_waiting })
    assert.are_not.equal(hash, stats.policy_hash)
  end)

  it("follows a directory's link being swapped, as Kubernetes does it", function()
    local root = process.directory "mount"
    for version = 1, 2 do
      process.check { "mkdir", root .. "/" .. version }
      files.write(("%s/%d/policy.lua"):format(root, version), source("return { max = 2" .. version .. " }"))
    end
    process.check { "ln", "-s", "1", root .. "/..data" }
    process.check { "ln", "-s", "..data/policy.lua", root .. "/policy.lua" }
    start("", { policy = root .. "/policy.lua" })
    reaches("max", 21)
    process.check { "ln", "-s", "2", root .. "/..next" }
    assert(os.rename(root .. "/..next", root .. "/..data"))
    reaches("max", 22)
  end)

  it("is reloaded on request, with the cause if that fails, and can be removed", function()
    start "return { max = 5 }"
    reaches("max", 5)
    files.write(path, "return 1")
    assert.matches("must return a function", (select(2, pool:reload_policy())))
    files.write(path, source "return { max = 6 }")
    assert(pool:reload_policy())
    reaches("max", 6)
    assert(pool:configure { policy = false })
    reaches("max", 10)
    assert.is_nil(pool:stats().policy_hash)
    assert.matches("has no policy", (select(2, pool:reload_policy())))
  end)

  it("may start broken under on_bad_policy = fallback, until the file is mended", function()
    local broken = process.file("broken.lua", "return function(")
    start("", { policy = broken, on_bad_policy = "fallback", max = 4 })
    reports("policy_error", "broken.lua:1:")
    assert.equal(4, pool:stats().max)
    files.write(broken, source "return { max = 6 }")
    reaches("max", 6)
  end)

  it("refuses bad options whole, naming the cause", function()
    start "return { min = 1 }"
    for cause, options in pairs {
      ["No such file"] = { policy = path .. ".missing" },
      ["path of a script"] = { policy = print },
      ["policy_interval"] = { policy_interval = 0 },
      ["policy_params.f is a function"] = { policy_params = { f = print } },
      ["on_bad_policy"] = { on_bad_policy = "ignore" },
      ["dry_run"] = { dry_run = "yes" },
      ["worker pool"] = { workers = 4 },
    } do
      options.max = 3
      local ok, message, code = pool:configure(options)
      assert.same({ nil, "invalid" }, { ok, code })
      assert.matches(cause, message)
    end
    assert.same({ 10, path }, { pool:stats().max, pool:stats().policy })
  end)

  it("lists its calendar's windows, and meets one on time though the pool is idle", function()
    local now = os.time()
    local calendar = ([[return require("cistern.policy").calendar {
      { name = "soon", from = "%s", to = "%s", min = 4 } }]]):format(
      os.date("!%F %T", now + 2),
      os.date("!%F %T", now + 600)
    )
    start("", { policy = process.file("calendar.lua", calendar), policy_interval = "auto" })
    local window = pool:windows()[1]
    assert.same({ "soon", now + 2, 4 }, { window.name, window.from, window.min })
    assert.is_nil(pool:stats().policy_window)
    assert.is_true(reports("resize", "soon").time >= now + 2)
    reaches("policy_window", "soon")
    assert.equal("open", pool:windows()[1].state)
  end)

  it("runs less often while the pool is idle, and more often again when it is busy", function()
    start("", { policy_interval = "auto", min = 1, max = 1 })
    soon(function()
      return pool:stats().policy_interval > 1
    end)
    soon(function()
      assert(pool:query "select pg_sleep(0.02)")
      return pool:stats().policy_interval < 0.5
    end)
  end)

  it("starts afresh in a forked child", function()
    start("return { max = s.params.max }", { policy_params = { max = 5 } })
    reaches("max", 5)
    local child = process.fork(function()
      assert(pool:configure { policy_params = { max = 6 } })
      reaches("max", 6)
    end)
    assert.equal(0, child:wait())
    assert.equal(5, pool:stats().max)
  end)
end)
