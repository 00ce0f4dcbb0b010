local cistern = require "cistern"
local kit = require "spec.workers.kit"

local call, fails, TASKS = kit.call, kit.fails, kit.TASKS

local function nested(depth)
  local value = {}
  for _ = 2, depth do
    value = { inner = value }
  end
  return value
end

describe("values that cross to a worker", function()
  local workers

  before_each(function()
    workers = assert(cistern.workers { preset = "single" })
  end)
  after_each(kit.close_all)

  it("keeps nils in the middle and at the end", function()
    assert.same({ n = 5, 1, nil, false, nil, nil }, kit.pack(call(workers, "echo", 1, nil, false, nil, nil)))
    assert.same({ n = 0 }, kit.pack(call(workers, "echo")))
  end)

  it("keeps numbers exactly", function()
    for _, number in ipairs { 3, 3.0, 0.1 + 0.2, -0.0, 2 ^ 53, 5e-324, math.huge, math.mininteger or -1 } do
      local copy = call(workers, "echo", number)
      assert.equal(number, copy)
      assert.equal(tostring(number), tostring(copy))
    end
    local nan = call(workers, "echo", 0 / 0)
    assert.is_true(nan ~= nan)
  end)

  it("keeps binary strings of any length", function()
    for _, length in ipairs { 0, 1, 6, 7, 8, 100, 300000 } do
      local bytes = ("\0\255\n\128"):rep(length)
      assert.is_true(call(workers, "echo", bytes) == bytes)
    end
  end)

  it("keeps nested tables, with holes and keys of every kind", function()
    local value =
      { 1, 2, nil, 4, [0] = "zero", [1.5] = true, [true] = { a = { cistern.null } }, deep = nested(199) }
    assert.same(value, call(workers, "echo", value))
    assert.same({ "key" }, (next(call(workers, "echo", { [{ "key" }] = 1 }))))
  end)

  it("copies a table that occurs twice only once", function()
    local doubled = {}
    for _ = 1, 100 do
      doubled = { doubled, doubled }
    end
    local first, second = call(workers, "echo", doubled, doubled[1])
    assert.is_true(rawequal(first[1], second) and rawequal(first[2], second))
  end)

  it("copies the arguments when the task is submitted", function()
    local gate = kit.occupy(workers)
    local order = { count = 1 }
    local future = assert(workers:submit(TASKS, "echo", order))
    order.count = 2
    gate:open()
    assert.same({ count = 1 }, future:wait())
  end)

  it("keeps the marks of parameters", function()
    for _, marked in ipairs { cistern.bytea "\0", cistern.array { 1 }, cistern.json { a = 1 } } do
      local copy = call(workers, "echo", marked)
      assert.same(marked, copy)
      assert.equal(getmetatable(marked), getmetatable(copy))
    end
  end)

  it("refuses an argument that cannot cross, by name and position", function()
    local cycle = { list = {} }
    cycle.list[1] = cycle
    for expected, value in pairs {
      ["argument 2 is a function"] = print,
      ["argument 2 is a coroutine"] = coroutine.create(function() end),
      ["argument 2 is a userdata"] = io.stdout,
      ["argument 2 at .items[2].done is a function"] = { items = { 1, { done = print } } },
      ["argument 2 at [a function key] is a function"] = { [print] = 1 },
      ["argument 2 at .list[1] is a table that contains itself"] = cycle,
      ["... is nested more than 200 deep"] = nested(100000),
    } do
      fails("invalid", expected, workers:submit(TASKS, "echo", "fine", value))
    end
    assert.equal(0, workers:stats().submitted)
  end)

  it("refuses arguments of more than 256 MB", function()
    local chunk, chunks = ("x"):rep(2 ^ 20), {}
    for index = 1, 100000 do
      chunks[index] = chunk
    end
    fails("too_large", "argument 1 at [256] passes 256 MB", workers:submit(TASKS, "echo", chunks))
  end)

  it("refuses a result that cannot cross, and goes on", function()
    fails("task_failed", "result 2 at .f is a function", call(workers, "run", "return 1, { f = print }"))
    fails("task_failed", "contains itself", call(workers, "run", "local t = {} t.t = t return t"))
    assert.equal("well", call(workers, "echo", "well"))
  end)
end)
