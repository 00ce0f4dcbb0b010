local cistern = require "cistern"
local cqueues = require "cqueues"
local eventually = require "spec.support.eventually"
local files = require "spec.support.files"
local kit = require "spec.workers.kit"
local process = require "spec.support.process"

local call, fails, occupy, TASKS = kit.call, kit.fails, kit.occupy, kit.TASKS

local function sizes(workers)
  local stats = workers:stats()
  return { stats.min, stats.max }
end

local function in_cqueues(...)
  local loop = cqueues.new()
  for _, body in ipairs { ... } do
    loop:wrap(body)
  end
  assert(loop:loop())
end

describe("workers", function()
  after_each(kit.close_all)

  describe("options", function()
    it("have presets", function()
      local usual = 2 * tonumber(process.check { "getconf", "_NPROCESSORS_ONLN" }) + 2
      assert.same({ 1, 1 }, sizes(cistern.workers { preset = "single" }))
      assert.same({ usual, usual }, sizes(cistern.workers { preset = "fixed" }))
      assert.same({ 3, 3 }, sizes(cistern.workers { preset = "fixed", max = 3 }))
      assert.same({ 0, 1024 }, sizes(cistern.workers { preset = "cached" }))
      assert.same({ 0, 2 }, sizes(cistern.workers { limit = 2 }))
    end)

    it("are refused with the cause", function()
      for expected, options in pairs {
        ["did you mean 'queue'"] = { queu = 1 },
        ["min (3) must not be above max (2)"] = { min = 3, max = 2 },
        ["max must be a whole number"] = { max = 1.5 },
        ["max must be from 1 to 10000"] = { max = 1e6 },
        ["limit (2) must not be below max (3)"] = { max = 3, limit = 2 },
        ['order must be one of "fifo", "lifo", "priority", not "FIFO"'] = { order = "FIFO" },
        ["promises strict order"] = { preset = "single", max = 2 },
        keep_alive = { keep_alive = "soon" },
        max_memory = { max_memory = "a lot" },
        ["init must be text"] = { init = print },
      } do
        fails("invalid", expected, cistern.workers(options))
      end
      assert.same({}, cistern.workers.list())
    end)

    it("give each open pool a name of its own", function()
      local first, second = cistern.workers(), cistern.workers()
      assert.same({ "workers", "workers-2" }, { first.name, second.name })
      assert.equal(second, cistern.workers.get "workers-2")
      fails("invalid", "already open", cistern.workers { name = "workers" })
      assert(first:close())
      fails("invalid", "no open workers named 'workers'", cistern.workers.get())
    end)

    it("change live, all or none", function()
      local workers = assert(cistern.workers { max = 1 })
      local gate = occupy(workers)
      local queued = assert(workers:submit(TASKS, "echo", "ran"))
      fails("invalid", "min (5)", workers:configure { min = 5, max = 2 })
      fails("invalid", "init cannot be changed", workers:configure { init = "other" })
      assert.same({ 0, 1 }, sizes(workers))
      assert(workers:configure { max = 2, keep_alive = "5ms" })
      assert.equal("ran", queued:wait())
      gate:open()
      eventually(function()
        return workers:stats().threads == 0
      end)
    end)
  end)

  it("run the highest priority first", function()
    local workers = assert(cistern.workers { max = 1, order = "priority" })
    local gate = occupy(workers)
    local last = workers:submit({ priority = -1 }, TASKS, "mark", "low")
    workers:submit(TASKS, "mark", "plain")
    workers:submit({ priority = 5 }, TASKS, "mark", "high")
    gate:open()
    assert.equal("high plain low", last:wait())
  end)

  describe("when full", function()
    local function full(on_full, submit_timeout)
      local workers =
        assert(cistern.workers { max = 1, queue = 1, on_full = on_full, submit_timeout = submit_timeout })
      return workers, occupy(workers), assert(workers:submit(TASKS, "echo", "queued"))
    end

    it("reject by default", function()
      local workers = full()
      assert.is_number(fails("overloaded", "are full", workers:submit(TASKS, "echo")).retry_after)
      assert.equal(1, workers:stats().rejected)
    end)

    it("drop the oldest", function()
      local workers, gate, oldest = full "drop_oldest"
      local newest = assert(workers:submit(TASKS, "echo", "new"))
      fails("cancelled", "dropped from a full queue", oldest:wait())
      gate:open()
      assert.equal("new", newest:wait())
    end)

    it("let the caller run the task, but not in an event loop", function()
      local workers = full "caller_runs"
      local future = assert(workers:submit(TASKS, "echo", "here"))
      assert.is_true(future:done())
      assert.equal("here", future:wait(0))
      in_cqueues(function()
        fails("overloaded", "inside an event loop", workers:submit(TASKS, "echo"))
      end)
    end)

    it("wait for room until the deadline", function()
      local workers = full("wait", "20ms")
      fails("timeout", "submit_timeout", workers:submit(TASKS, "echo"))
    end)

    it("yield while they wait for room and for the result", function()
      local workers, gate = full("wait", 20)
      local has_begun, answer
      in_cqueues(function()
        has_begun = true
        answer = call(workers, "echo", "let in")
      end, function()
        repeat
          cqueues.sleep(0)
        until has_begun
        gate:open()
      end)
      assert.equal("let in", answer)
    end)

    it("withdraw the task of a coroutine that vanished while it waited for room", function()
      local workers = full("wait", 20)
      local function abandon()
        local loop = cqueues.new()
        loop:wrap(workers.submit, workers, TASKS, "echo")
        assert(loop:step(0))
        loop:close()
      end
      abandon()
      eventually(function()
        collectgarbage()
        return workers:stats().rejected == 1
      end)
    end)
  end)

  describe("futures", function()
    it("are pending at a timeout, and can be waited for again", function()
      local gate, future = occupy(assert(cistern.workers()))
      fails("pending", "not done after 0 s", future:wait(0))
      fails("pending", "not done after 0.005 s", future:wait "5ms")
      fails("invalid", "timeout", future:wait(-1))
      assert.is_false(future:done())
      gate:open()
      assert.equal("opened", future:wait(math.huge))
      assert.equal("opened", future:wait(0))
    end)

    it("keep their own results while later tasks come and go", function()
      local workers, futures = assert(cistern.workers { max = 2 }), {}
      for round = 0, 2 do
        for n = round * 200 + 1, round * 200 + 200 do
          futures[n] = assert(workers:submit(TASKS, "echo", n, ("x"):rep(n % 40)))
        end
        for n, future in ipairs(futures) do
          assert.same({ n, ("x"):rep(n % 40) }, { future:wait() })
          assert.is_true(future:done() and not future:cancel())
        end
        collectgarbage()
      end
    end)

    it("cancel a queued task, and ask a running one to stop", function()
      local workers = assert(cistern.workers { preset = "single" })
      local _, running = occupy(workers)
      local queued = assert(workers:submit(TASKS, "mark", "cancelled"))
      assert.is_true(queued:cancel())
      assert.is_false(queued:cancel())
      fails("cancelled", "was cancelled", queued:wait())
      assert.is_false(running:cancel())
      assert.equal("stopped", running:wait())
      assert.equal("next", call(workers, "mark", "next"))
    end)

    it("can be waited for together", function()
      local workers = assert(cistern.workers())
      local slow_gate, slow = occupy(workers)
      local quick_gate, quick = occupy(workers)
      fails("pending", "none of the tasks", cistern.workers.wait_any({ slow, quick }, 0.002))
      quick_gate:open()
      assert.same({ quick, 2 }, { cistern.workers.wait_any { slow, quick } })
      fails("pending", "1 of 2 tasks", cistern.workers.wait_all({ slow, quick }, 0.002))
      slow_gate:open()
      assert.is_true(cistern.workers.wait_all { slow, quick })
      fails("invalid", "no future", cistern.workers.wait_any {})
      assert.error_matches(function()
        cistern.workers.wait_all { slow, "text" }
      end, "item 2 of the list is a string")
    end)
  end)

  describe("schedules", function()
    it("run a task after a delay", function()
      local workers, began = assert(cistern.workers()), cistern.now()
      assert.equal("late", workers:schedule({ after = "20ms" }, TASKS, "echo", "late"):wait())
      assert.is_true(cistern.now() - began >= 0.02)
      fails("invalid", "every must be longer than 0", workers:schedule({ every = 0 }, TASKS, "echo"))
      fails("invalid", "not both", workers:schedule({ every = 1, delay = 1 }, TASKS, "echo"))
    end)

    for _, kind in ipairs { "every", "delay" } do
      it("repeat with " .. kind .. " until they are cancelled or fail", function()
        local workers, log = assert(cistern.workers()), process.file("log", "")
        local future = assert(workers:schedule({ [kind] = 0.002 }, TASKS, "append", log, "x"))
        eventually(function()
          return #files.read(log) >= 3
        end)
        assert.is_true(future:cancel())
        fails("cancelled", "was cancelled", future:wait())
        assert.equal(#files.read(log), workers:stats().completed)
        fails("task_failed", "once", workers:schedule({ [kind] = 0.002 }, TASKS, "raise", "once"):wait())
      end)
    end
  end)

  it("report their figures and events", function()
    local workers, seen = assert(cistern.workers { max = 1, queue = 0 }), {}
    for name in ("task_start task_end task_failed rejected resize thread_start thread_stop"):gmatch "%S+" do
      workers:on(name, function(event)
        seen[name] = event
      end)
    end
    call(workers, "raise", "oops")
    local gate, future = occupy(workers)
    assert.equal(1, workers:stats().active)
    workers:submit(TASKS, "echo")
    cistern.sleep(0.01)
    gate:open()
    future:wait()
    assert(workers:configure { max = 2 })
    assert(workers:close())
    cistern.sleep(0)

    local stats = workers:stats()
    assert.same({ 2, 1, 1, 1 }, { stats.submitted, stats.completed, stats.failed, stats.rejected })
    assert.is_true(stats.run_seconds >= 0.01 and stats.run_p99 > 0.005 and stats.wait_mean > 0)
    assert.same({ TASKS, "hold" }, { seen.task_start.module, seen.task_end.name })
    assert.is_true(seen.task_end.run >= 0.01)
    assert.matches("oops", seen.task_failed.message)
    assert.same({ "echo", "overloaded" }, { seen.rejected.name, seen.rejected.code })
    assert.same({ 2, "closed" }, { seen.resize.max, seen.thread_stop.reason })
    assert.is_table(seen.thread_start)
  end)

  describe("closing", function()
    it("finishes what was accepted, and can be repeated after a timeout", function()
      local workers = assert(cistern.workers { preset = "single" })
      local gate = occupy(workers)
      local queued = assert(workers:submit(TASKS, "echo", "finished"))
      fails("timeout", "1 tasks running and 1 waiting", workers:close { timeout = 0.005 })
      fails("closed", "are closed", workers:submit(TASKS, "echo"))
      gate:open()
      assert.is_true(workers:close())
      assert.equal("finished", queued:wait(0))
    end)

    it("at once returns what never ran", function()
      local workers = assert(cistern.workers { preset = "single" })
      local _, running = occupy(workers)
      local queued = assert(workers:submit(TASKS, "echo", 1, nil, { 3 }))
      local closed, dropped = workers:close { now = true, timeout = 20 }
      assert.is_true(closed)
      assert.same({ { module = TASKS, name = "echo", args = { n = 3, 1, nil, { 3 } } } }, dropped)
      assert.equal("stopped", running:wait(0))
      fails("cancelled", "were closed", queued:wait(0))
    end)

    it("lets Lua exit while a task runs for ever, after the short ones are done", function()
      local log = process.file("log", "")
      local source = [[
        local cistern = require "cistern"
        local workers = assert(cistern.workers { max = 2 })
        assert(workers:submit("spec.workers.tasks", "spin", arg[1]))
        assert(workers:submit("spec.workers.tasks", "echo")):wait()
        assert(workers:submit("spec.workers.tasks", "append", arg[2], "written"))
      ]]
      assert.equal("", process.check(process.lua { source = source, kit.gate().path, log }))
      assert.equal("written", files.read(log))
    end)
  end)

  it("start again in a forked child, without the parent's tasks", function()
    local workers = assert(cistern.workers { preset = "single" })
    local gate = occupy(workers)
    local queued = assert(workers:submit(TASKS, "mark", "parent"))
    local child = process.fork(function()
      fails("cancelled", "forked from", queued:wait())
      assert.equal("child", call(workers, "mark", "child"))
    end)
    assert.equal(0, child:wait())
    gate:open()
    assert.equal("parent", queued:wait())
  end)
end)
