-- A recording's files, through changes of the option, faults of the disk, and the ends of processes.
local cistern = require "cistern"
local eventually = require "spec.support.eventually"
local files = require "spec.support.files"
local kit = require "spec.record.kit"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local database = postgres.shared()

local function calls(folder)
  return kit.total(kit.read(folder).kinds, "arrivals")
end

local function script(folder, source)
  local start =
    'local cistern = require "cistern"; local pool = assert(cistern.pool { url = arg[1], record = arg[2] })\n'
  return process.lua { database.url, folder, source = start .. source }
end

describe("the option record", function()
  local open = pools.opener(database)

  it("is turned on, moved and turned off by configure", function()
    local root, pool = process.directory "recording", open()
    for count, record in ipairs { false, root .. "/a/b", root .. "/c", false } do
      assert(pool:configure { record = record })
      for _ = 1, count do
        assert(pool:query "select 1")
      end
    end
    assert(pool:close())
    assert.same({ 2, 3 }, { calls(root .. "/a"), calls(root .. "/c") })
    assert.equal(2, #kit.read(root).events["end"])
  end)

  it("takes only a folder, and not from a policy", function()
    for value, pattern in pairs {
      [true] = "path of a folder",
      [""] = "must not be empty",
      ["s3://a"] = "path of a folder",
    } do
      pools.fails("invalid", pattern, cistern.pool { url = database.url, record = value })
    end
    pools.fails("invalid", "at least 16384", cistern.pool { url = database.url, record_size = "1kB" })
    local policy = process.file("policy.lua", 'return function() return { record = "/elsewhere" } end')
    local pool = open { policy = policy }
    eventually(function()
      assert.matches("record", pool:stats().policy_error)
    end)
  end)

  it("writes the last part of a second at exit, for each fork and each worker's own pool", function()
    local folder = process.directory "recording"
    process.check(script(folder, 'assert(pool:query "select 1"); os.exit(0)'))
    local pool = open { record = folder }
    assert(pool:query "select 1")
    -- ASan's allocator stays locked in the child if a thread was in it, so fork when the pool's have just gone idle.
    eventually(function()
      return calls(folder) == 2 and pool:stats().idle == pool:stats().min
    end)
    local child = process.fork(function()
      assert(pool:query "select 1")
    end)
    assert.equal(0, child:wait())
    local workers = assert(cistern.workers { max = 1 })
    local task = workers:submit("spec.record.tasks", "query_own_pool", database.url, folder)
    assert.equal(1, assert(task):wait())
    assert(workers:close())
    assert(pool:close())
    eventually(function()
      local found = kit.read(folder)
      assert.same(
        { 4, 4, 4 },
        { kit.total(found.kinds, "arrivals"), #found.events.start, #found.events["end"] }
      )
    end)
  end)

  it("keeps all but the last second through kill -9", function()
    local folder = process.directory "recording"
    local child =
      process.spawn(script(folder, 'for _ = 1, 25 do pool:query "select 1" end cistern.sleep(60)'))
    eventually(function()
      return calls(folder) == 25
    end)
    child:stop "KILL"
    assert.same({ 25, 0 }, { calls(folder), #kit.read(folder).events["end"] })
  end)

  it("fails no query without its folder, says so once, and resumes", function()
    local folder = process.directory "recording" .. "/in-the-way"
    files.write(folder, "")
    local child = process.spawn(script(
      folder,
      [[pool:pause(); pool:resume()
      repeat assert(pool:query "select 1"); cistern.sleep(0.01) until pool:stats().record_error
      assert(os.remove(arg[2]))
      assert(pool:query "select 1")
      assert(pool:close())
      assert(not pool:stats().record_error)]]
    ))
    assert.equal(0, child:wait(), child:errors())
    assert.equal(
      ("cistern: pool 'default': cannot record in %s: Not a directory\n"):format(folder),
      child:errors()
    )
    local found = kit.read(folder)
    assert.is_true(kit.total(found.kinds, "arrivals") > 0)
    assert.same({ "pause", "resume" }, kit.each(found.events.action, "action"))
    assert.equal(1, #found.events.settings)
  end)

  it("is not killed by a limit on the size of files", function()
    local folder = process.directory "recording"
    local command = script(
      folder,
      'assert(pool:query "select 1"); pool:close(); os.exit(pool:stats().record_error:find "too large" and 0 or 3)'
    )
    for index, word in ipairs { "prlimit", "--fsize=300" } do
      table.insert(command, index, word)
    end
    process.check(command)
    assert.equal("", process.check { "ls", folder })
  end)
end)
