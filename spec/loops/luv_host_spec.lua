-- What is particular to luv: its handles, its main thread, and coroutines that the application drives.
local cistern = require "cistern"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local uv = require "luv"

local database = postgres.shared()
local value = pools.value

-- Runs the loop until it has nothing left to do, which must happen.
local function run()
  local guard, stuck = uv.new_timer(), false
  guard:start(20000, 0, function()
    stuck = true
    uv.stop()
  end)
  guard:unref()
  uv.run()
  if not guard:is_closing() then
    guard:close()
  end
  uv.run "nowait" -- luv crashes at exit if a handle is still closing
  assert.is_false(stuck, "uv.run did not return")
end

local function start(body)
  local thread = coroutine.create(body)
  assert(coroutine.resume(thread))
  return thread
end

describe("luv", function()
  local opener = pools.opener(database)

  local function open(options)
    options.loop, options.acquire_timeout = "luv", 20
    return opener(options)
  end

  it("runs its own timers while a query waits, and returns once none does", function()
    local pool, gate, answer = open {}, database:connect(), nil
    gate:sql "select pg_advisory_lock(1)"
    start(function()
      answer = value(pool, "select 7 from pg_advisory_xact_lock(1)")
    end)
    local timer = uv.new_timer()
    timer:start(1, 1, function()
      if database:sessions "wait_event = 'advisory'" == 1 then
        timer:close()
        gate:close()
      end
    end)
    run()
    assert.equal(7, answer)
  end)

  it("blocks on the main thread, and loses no coroutine's wake-up to that", function()
    local pool, answers = open { min = 1, max = 1 }, {}
    for n = 1, 3 do
      start(function()
        answers[n] = value(pool, "select $1::int", n)
      end)
    end
    assert.equal(4, value(pool, "select 4"))
    assert.same({}, answers)
    run()
    assert.same({ 1, 2, 3 }, answers)
  end)

  it("keeps a waiting coroutine that nothing else refers to", function()
    local pool, answer = open {}, nil
    start(function()
      answer = value(pool, "select 1 from pg_sleep(0.02)")
    end)
    collectgarbage()
    collectgarbage()
    run()
    assert.equal(1, answer)
  end)

  it("is not misled by a resume from elsewhere", function()
    local pool, answer = open {}, nil
    local thread = start(function()
      answer = value(pool, "select 1")
    end)
    assert(coroutine.resume(thread, "stray"))
    assert.is_nil(answer)
    run()
    assert.equal(1, answer)
  end)

  it("goes on after the application closed every handle", function()
    local pool, answers = open {}, {}
    local function ask()
      local answer = value(pool, "select 1")
      answers[#answers + 1] = answer
    end
    for _ = 1, 2 do
      start(ask)
      uv.walk(function(handle)
        return handle:is_closing() or handle:close()
      end)
      run()
      start(ask)
      run()
    end
    assert.same({ 1, 1, 1, 1 }, answers)
  end)

  it("streams, batches, listens and waits for a worker side by side", function()
    local pool, done = open {}, {}
    local workers = assert(cistern.workers { max = 1 })
    start(function()
      local listener = assert(pool:listen "loaded")
      start(function()
        assert(pool:script "create table loaded (n int)")
        assert(pool:batch("insert into loaded values ($1)", { { 1 }, { 2 } }))
        assert(pool:query "notify loaded, 'yes'")
      end)
      done.heard = assert(listener:wait(20)).payload
      listener:close()
    end)
    start(function()
      done.sum = 0
      for row in assert(pool:stream "select generate_series(1, 10000) as n") do
        done.sum = done.sum + row.n
      end
    end)
    start(function()
      done.task = assert(workers:submit("string", "rep", "a", 3)):wait(20)
      assert(workers:close())
    end)
    run()
    assert.same({ heard = "yes", sum = 50005000, task = "aaa" }, done)
  end)

  it("refuses to wait under a C function", function()
    local pool, code = open {}, nil
    start(function()
      string.gsub("a", ".", function()
        code = select(3, pool:query "select 1")
      end)
    end)
    assert.equal("invalid", code)
  end)

  if coroutine.close then
    it("gives up the call of a coroutine that is closed", function()
      local pool = open { min = 1, max = 1 }
      assert(pool:wait_ready(20))
      local running = start(function()
        pool:query "select pg_sleep(60)"
      end)
      local queued = start(function()
        pool:acquire()
      end)
      assert(coroutine.close(queued) and coroutine.close(running))
      assert.equal(0, pool:stats().waiting)
      run()
      assert.equal(1, value(pool, "select 1"))
    end)
  end

  local function script(body)
    local prelude = [[
      local uv = require "luv"
      local pool = assert(require("cistern").pool { url = %q, loop = "luv", acquire_timeout = 20 })
    ]]
    return process.run(process.lua { source = prelude:format(database.url) .. body })
  end

  it("reports a coroutine's error as it does a callback's", function()
    local result = script [[
      coroutine.wrap(function() pool:query "select 1"; error "on purpose" end)()
      uv.run()
    ]]
    assert.matches("on purpose.*stack traceback", result.errors)
  end)

  it("lets a program end with a query under way", function()
    local result = script [[
      assert(pool:wait_ready(20))
      coroutine.wrap(function() pool:query "select pg_sleep(1)" end)()
      uv.run "nowait"
    ]]
    assert.same({ 0, "" }, { result.status, result.errors })
  end)
end)
