local eventually = require "spec.support.eventually"
local kit = require "spec.nginx.monitor.kit"
local lfs = require "lfs"

local POOLS = 200

describe("a pool for each of many tenants", function()
  after_each(kit.stop)

  it("takes no thread, and fits in the manual's dictionary with every figure right", function()
    local names = { "shop" }
    for n = 2, POOLS do
      names[n] = "tenant-" .. n
    end
    local server = kit.start { workers = 2, pools = names, pool = "min = 0, max = 3" }
    assert.equal("ok", server:text "/query")

    eventually(function()
      local samples = server:metrics()
      for _, name in ipairs(names) do
        assert.equal(6, samples[('max_connections{pool="%s"}'):format(name)])
        assert.equal(name == "shop" and 1 or 0, samples[('queries_total{pool="%s"}'):format(name)])
      end
      return true
    end)
    eventually(function()
      local _, status = server:pool "?since=0&runs=1"
      assert.equal(POOLS, #status.pools)
      for _, pool in ipairs(status.pools) do
        assert.equal(6, pool.history[#pool.history].max)
      end
      return true
    end)

    -- A folder of tasks has two links besides theirs: the worker's own, the manager and one helper.
    for _, pid in ipairs(server:workers()) do
      eventually(function()
        return lfs.attributes(("/proc/%d/task"):format(pid), "nlink") == 2 + 3
      end)
    end
  end)
end)
