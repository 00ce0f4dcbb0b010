local core = require "cistern.core"
local eventually = require "spec.support.eventually"
local hooks = require "cistern.loops.hooks"
local kit = require "spec.monitor.kit"
local monitor = require "cistern.monitor"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local store = require "cistern.monitor.store"
local tables = require "cistern.base.tables"

describe("the monitor, for a pool at rest", function()
  local open = kit.opener(postgres.shared())

  -- The monitor's clocks move only when a test lets time pass. It begins near the end of a minute.
  local real_now, real_time = core.now, store.time
  local began, passed = real_now(), 0
  local function time()
    return 1800000000 + 55 + passed
  end
  setup(function()
    rawset(store, "time", time)
    rawset(core, "now", function()
      return began + passed
    end)
  end)
  teardown(function()
    rawset(core, "now", real_now)
    rawset(store, "time", real_time)
  end)

  local function pass(seconds)
    for _ = 1, seconds do
      passed = passed + 1
      monitor.ready()
    end
  end

  local function shown(pool, since, runs)
    for _, one in ipairs(assert(monitor.status { reveal = true, since = since, runs = runs }).pools) do
      if one.name == pool.name then
        return one
      end
    end
  end

  local function rested(options)
    local pool = open(tables.merge({ min = 1, max = 1 }, options or {}))
    eventually(function()
      return pool:stats().idle == 1
    end)
    pass(4)
    return pool
  end

  it("does not read it, and still counts the time that its connections are open", function()
    local pool, reads = rested(), 0
    local stats = pool.stats
    rawset(pool, "stats", function(self)
      reads = reads + 1
      return stats(self)
    end)
    pass(3)
    local least = stats(pool).open_seconds
    local counted = shown(pool).open_seconds
    assert.is_true(counted > least - 1e-6 and counted < stats(pool).open_seconds + 1e-6)
    assert.equal(0, reads)
    assert(pool:query "select 1")
    assert.same({ 1, 1 }, { shown(pool).queries, reads })
  end)

  it("gives the rate of the second in which it wakes, and then forgets its failures", function()
    local pool = rested()
    pass(30)
    for _ = 1, 3 do
      assert.is_nil((pool:query "select 1 / 0"))
    end
    pass(1)
    assert.equal(3, shown(pool).recent.error_rate)
    pass(10)
    assert.same({ 0, 3 }, { shown(pool).recent.error_rate, shown(pool).lately.failed })
    pass(15)
    assert.same({ statements = 0, failed = 0 }, shown(pool).lately)
  end)

  it("sees a pause, and a hook's error", function()
    local pool = rested()
    assert(pool:on("action", error))
    core.emit_action(pool.handle, "pause", "", "", "", "")
    hooks.deliver()
    assert.equal(1, shown(pool).hook_errors)
    pass(4)
    pool:pause()
    assert.is_true(shown(pool).paused)
  end)

  it("sees a policy come, and a decision that changes no figure", function()
    local pool = rested()
    local path =
      process.file("p.lua", "return function(s) return s.params.go and { min = 0, reason = 'go' } end")
    assert(pool:configure { policy = path, policy_interval = "10ms", dry_run = true })
    assert.equal(path, shown(pool).policy.path)
    eventually(function()
      return pool:stats().policy_runs > 2
    end)
    pass(4)
    assert(pool:configure { policy_params = { go = true } })
    eventually(function()
      return pool:decisions()[1]
    end)
    assert.equal("go", shown(pool).decisions[1].reason)
  end)

  it("has a point for each second, though it stores only changes", function()
    local pool, other = rested { name = 'a "name"\twith a tab' }, rested()
    local since = time()
    pass(40)
    assert(pool:configure { max = 3 })
    assert(other:close())
    pass(40)
    local points = shown(pool, since).history
    assert.equal(80, #points)
    for index, point in ipairs(points) do
      local wanted = { since + index, index > 40 and 3 or 1, 1, 0, 0 }
      assert.same(wanted, { point.time, point.max, point.total, point.throughput, point.wait_p99 })
    end
    local runs = tables.map(shown(pool, since, true).history, function(run)
      return { run.time - since, run.seconds, run.max }
    end)
    assert.same({ { 1, 40, 1 }, { 41, 40, 3 } }, runs)
    assert.equal(40, #require("cistern.monitor.history").read(since)[other.name])
    assert.is_true(#store.get(("history:%d"):format(math.floor(time() / 60) - 1)) < 1500)
  end)
end)
