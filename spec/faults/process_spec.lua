-- The process's own life. Each test is a child script, which must end by itself with status 0.

local eventually = require "spec.support.eventually"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"
local proxies = require "spec.support.proxy"

local server = postgres.start { tls = true }

local function run(url, source, wrapper)
  local command =
    process.lua { source = ("local cistern, url = require 'cistern', %q\n"):format(url) .. source }
  for i, word in ipairs(wrapper or {}) do
    table.insert(command, i, word)
  end
  local child = process.run(command)
  assert.same({ 0, "" }, { child.status, child.errors })
  return child.output
end

local IN_FLIGHT = [[
  local pool = assert(cistern.pool { url = url, min = 2, max = 3, acquire_timeout = 60 })
  local conn = assert(pool:acquire())
  assert(conn:query "begin")
  local controller = require("cqueues").new()
  for _ = 1, 6 do
    controller:wrap(function() pool:query "select pg_sleep(3)" end)
  end
  repeat assert(controller:step(0.01)) until pool:stats().busy == 3
]]

describe("a process", function()
  after_each(function()
    eventually(function()
      return server:sessions "state <> 'active'" == 0
    end)
  end)

  for name, ending in pairs {
    ["closes Lua"] = "",
    exits = "os.exit(0)",
    ["closes Lua and exits"] = "os.exit(0, true)",
  } do
    it(name .. " with work in flight", function()
      run(server.url, IN_FLIGHT .. ending)
    end)

    it(name .. " while its workers read over TLS", function()
      run(server.url, [[
        local pool = assert(cistern.pool { url = url, acquire_timeout = 60 })
        local workers = assert(cistern.workers { min = 2, max = 2 })
        for _ = 1, 2 do assert(workers:submit("spec.faults.agent", "spin", pool)) end
        repeat cistern.sleep(0.005) until pool:stats().queries > 10
      ]] .. ending)
    end)

    it(name .. " while its threads are in TLS handshakes", function()
      for pause = 0, 9 do
        run(
          server.url,
          ("assert(cistern.pool { url = url, min = 8 }); cistern.sleep(%g); "):format(pause * 0.002) .. ending
        )
      end
    end)
  end

  it("ends while connects and cancels hang", function()
    local proxy = proxies.start(server, { cancel_delay = 600 })
    run(
      proxy.url,
      [[local pool = assert(cistern.pool { url = url, connect_timeout = 600, acquire_timeout = 20 })
      assert(select(3, pool:with({ query_timeout = 0.01 }):query "select pg_sleep(1)") == "query_timeout")]]
    )
    proxy:silence()
    run(proxy.url, "assert(cistern.pool { url = url, connect_timeout = 600 }); cistern.sleep(0.05)")
    proxy:stop()
  end)

  it("reports that it has no descriptor left, and recovers", function()
    local source = [[
      local files = {}
      local function exhaust()
        for file in function() return io.open "/dev/null" end do files[#files + 1] = file end
      end
      exhaust()
      print(select(2, cistern.pool { url = url }))
      for _ = 1, 8 do table.remove(files):close() end
      local pool = assert(cistern.pool { url = url, min = 0, acquire_timeout = 0.3 })
      exhaust()
      print(select(2, pool:query "select 1"))
      table.remove(files):close()
      cistern.sleep(0)
      repeat pool:query "select 1" until pool:stats().last_error
      print(pool:stats().last_error)
      for _, file in ipairs(files) do file:close() end
      repeat cistern.sleep(0.01) until pool:query "select 1"]]
    local output = run(server.url, source, { "prlimit", "--nofile=64" })
    assert.equal(3, select(2, output:gsub("Too many open files[^\n]*\n", "")), output)
  end)

  it("has the same descriptors and threads after many pools as after one", function()
    run(
      server.url,
      [[local function count(folder)
        local entries = 0
        for _ in require("lfs").dir("/proc/self/" .. folder) do entries = entries + 1 end
        return entries
      end
      cistern.sleep(0)
      local descriptors, threads = count "fd", count "task"
      for _ = 1, 15 do
        local pool = assert(cistern.pool { url = url, acquire_timeout = 20 })
        pool:with({ query_timeout = 0.005 }):query "select pg_sleep(60)"
        assert(pool:close { timeout = 20 })
      end
      require "spec.support.eventually"(function() return count "fd" == descriptors and count "task" == threads end)]]
    )
  end)

  it("forks again and again while its pool is connecting", function()
    run(
      server.url,
      [[local process = require "spec.support.process"
      local pool = assert(cistern.pool { url = url, min = 3, max_lifetime = 0.02, acquire_timeout = 20 })
      for _ = 1, 12 do
        assert(process.fork(function() assert(pool:query "select 1") end):wait() == 0)
        assert(pool:query "select 1")
      end]]
    )
  end)
end)
