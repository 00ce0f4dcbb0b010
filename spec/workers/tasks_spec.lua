local cistern = require "cistern"
local eventually = require "spec.support.eventually"
local files = require "spec.support.files"
local kit = require "spec.workers.kit"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local call, fails, TASKS = kit.call, kit.fails, kit.TASKS

describe("a Lua task", function()
  local path = package.path

  after_each(function()
    package.path = path
    kit.close_all()
  end)

  local function add_module(name, source)
    local directory = process.directory "modules"
    files.write(("%s/%s.lua"):format(directory, name), source)
    package.path = directory .. "/?.lua;" .. package.path
  end

  it("gives its error to the future, with the traceback", function()
    local workers = assert(cistern.workers())
    local details = fails("task_failed", "no paper", call(workers, "raise", "no paper"))
    assert.matches("^stack traceback:.*go_wrong", details.traceback)
    details = fails("task_failed", "sold out", call(workers, "raise", { message = "sold out", item = 7 }))
    assert.equal(7, details.error.item)
    fails("task_failed", "it raised a nil value", call(workers, "raise"))
    fails("task_failed", "os.exit", call(workers, "run", "os.exit(3)"))
    fails("task_failed", "stack overflow", call(workers, "run", "local function f() return 1 + f() end f()"))
    assert.equal(5, workers:stats().failed)
  end)

  it("names an unknown module or function", function()
    local workers = assert(cistern.workers { preset = "single" })
    add_module("bare", "")
    fails("task_failed", "module 'absent' not found", workers:submit("absent", "run"):wait())
    fails("task_failed", "module 'bare' returns a boolean", workers:submit("bare", "run"):wait())
    fails("task_failed", "has no function 'absent'", call(workers, "absent"))
    fails("task_failed", "has no function 'not_a_function'", call(workers, "not_a_function"))
    assert.error_matches(function()
      workers:submit(print)
    end, "a task is named by two strings")
  end)

  it("finds modules on the paths that its submitter has now", function()
    local workers = assert(cistern.workers { preset = "single" })
    call(workers, "echo")
    add_module("late", "return { answer = function() return 42 end }")
    assert.equal(42, workers:submit("late", "answer"):wait())
  end)

  it("runs in a state of its own, after the init module", function()
    add_module("setup", "return function() GREETING = (GREETING or '') .. 'hello' end")
    local workers = assert(cistern.workers { preset = "single", init = "setup" })
    call(workers, "echo")
    assert.same({ n = 2, "hello" }, kit.pack(call(workers, "run", "return GREETING, describe")))
    assert.is_nil(rawget(_G, "GREETING"))
  end)

  it("fails with the init module's error", function()
    add_module("broken", "error 'no settings'")
    local workers = assert(cistern.workers { init = "broken" })
    local _, message, code = call(workers, "echo", 1)
    assert.equal("task_failed", code)
    assert.matches("the init module broken failed: .*no settings", message)
  end)

  it("gets a new state after running out of memory", function()
    local workers = assert(cistern.workers { preset = "single", max_memory = "4MB" })
    local replaced
    workers:on("replaced", function(event)
      replaced = event
    end)
    assert.equal("old", call(workers, "mark", "old"))
    fails(
      "task_failed",
      "out of memory",
      call(workers, "run", "HOARD = {} for i = 1, 1e9 do HOARD[i] = { i } end")
    )
    assert.equal("new", call(workers, "mark", "new"))
    assert.equal(1, workers:stats().replaced)
    cistern.sleep(0)
    assert.equal("run", replaced.name)
  end)

  it("may have no memory limit", function()
    local workers = assert(cistern.workers { max_memory = false })
    assert.equal(8e6, call(workers, "run", "return #('x'):rep(8e6)"))
  end)

  -- LuaJIT does not collect when an allocation fails.
  if _VERSION ~= "Lua 5.1" then
    it("keeps its state if a collection made room", function()
      local workers = assert(cistern.workers { preset = "single", max_memory = "4MB" })
      local source = "collectgarbage 'stop' for i = 1, 2e5 do local _ = { i } end error 'no paper'"
      fails("task_failed", "run failed: ", call(workers, "run", source))
      assert.equal(0, workers:stats().replaced)
    end)
  end

  it("keeps its arguments and results through an error that `load` catches", function()
    local workers = assert(cistern.workers { preset = "single" })
    local source = "load(function() error { 'unreadable' } end) RUNS = (RUNS or 0) + 1 "
    assert.equal(5, call(workers, "run", source .. "return ...", 5))
    local repeating =
      workers:schedule({ every = 0.001 }, TASKS, "run", source .. "assert(RUNS < 4, 'enough')")
    fails("task_failed", "enough", repeating:wait(kit.PATIENCE))
  end)

  describe("with a pool", function()
    local database, pool, workers

    before_each(function()
      database = postgres.shared()
      pool = assert(cistern.pool { url = database.url, min = 1, max = 1 })
      workers = assert(cistern.workers { max = 4 })
    end)

    after_each(function()
      assert(pool:close())
    end)

    local QUERY = "local pool, sql = ... return pool:query(sql)"

    it("uses the same connections", function()
      local sql, futures = "select pg_backend_pid() as pid", {}
      local pid = assert(pool:query(sql))[1].pid
      for index = 1, 8 do
        futures[index] = assert(workers:submit(TASKS, "run", QUERY, pool, sql))
      end
      for _, future in ipairs(futures) do
        assert.equal(pid, assert(future:wait())[1].pid)
      end
      assert.equal(9, pool:stats().acquired)
    end)

    it("returns rows that still tell their columns and count", function()
      local rows = assert(call(workers, "run", QUERY, pool, "select 1 as a, 2 as b"))
      assert.same({ { a = 1, b = 2 } }, rows)
      assert.same(assert(pool:query "select 1 as a, 2 as b").columns, rows.columns)
      assert.equal(1, rows.affected)
    end)

    it("runs an atomic, whose results and failure come back whole", function()
      local source = "local pool, n = ... return pool:atomic { { 'values (1), (2)', expect = n } }"
      assert.equal("SELECT 2", assert(call(workers, "run", source, pool, 2))[1].tag)
      assert.equal(2, fails("unexpected_rows", "step 1", call(workers, "run", source, pool, 1)).actual)
    end)

    it("decodes as the pool does, except with functions", function()
      assert(pool:configure { types = { jsonb = "text", int4 = string.reverse } })
      local sql = "select '[1]'::jsonb, 12, true"
      assert.same({ { "[1]", 12, true } }, call(workers, "run", QUERY, pool:with { rows = "array" }, sql))
    end)

    it("is under the same limits, and a view's", function()
      local conn = assert(pool:acquire())
      fails("timeout", "", call(workers, "run", QUERY, pool:with { acquire_timeout = 0.02 }, "select 1"))
      conn:release()
      assert.equal(1, call(workers, "echo", { inner = pool }).inner:query("select 1 as n")[1].n)
    end)

    it("has a forgotten lease released and rolled back, even if it raises", function()
      database:sql "create table notes (text text)"
      for _, ending in ipairs { "return true", "error 'halfway'" } do
        local source = "KEPT = assert((...):acquire()) KEPT:query 'begin' "
          .. "assert(KEPT:query [[insert into notes values ('lost')]]) "
        call(workers, "run", source .. ending, pool)
        assert.equal(0, assert(pool:query "select count(*)::int as n from notes")[1].n)
      end
      assert.equal(1, workers:stats().failed)
    end)

    it("is scaled by the same policy as the pool", function()
      local policy = process.file(
        "festival.lua",
        [[return function(s)
          if s.workers.queued > 0 then
            return { max = 6, workers = { max = 3 }, reason = "festival" }
          end
        end]]
      )
      assert(workers:configure { max = 1 })
      local resized
      workers:on("resize", function(event)
        resized = event
      end)
      assert(pool:configure { policy = policy, policy_interval = 0.02, workers = workers })
      kit.occupy(workers)
      kit.occupy(workers)
      eventually(function()
        assert.equal(6, pool:stats().max)
        assert.same({ 3, "festival" }, { resized.max, resized.reason })
      end, { sleep = cistern.sleep })

      assert(pool:configure { policy = false })
      eventually(function()
        assert.equal(1, workers:stats().max)
      end)
    end)
  end)
end)
