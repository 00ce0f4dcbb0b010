local eventually = require "spec.support.eventually"
local files = require "spec.support.files"
local monitored = require "spec.nginx.monitor.kit"
local nginx = require "spec.support.nginx"
local paths = require "spec.support.paths"
local postgres = require "spec.support.postgres"

local cjson = require "cjson"

local database = postgres.shared()

describe("a policy in nginx", function()
  it("is found under the prefix, runs in each worker, and follows an edit", function()
    local function script(max)
      local calendar = '{ timezone = "Asia/Shanghai", { from = "00:00", to = "24:00", min = 3, max = %d } }'
      return 'return require("cistern.policy").calendar ' .. calendar:format(max)
    end
    local server = nginx.start {
      workers = 2,
      files = { ["festival.lua"] = script(7) },
      init = ('assert(require("cistern").pool { name = "shop", url = %q, policy = "festival.lua" })'):format(
        database.url
      ),
      init_worker = 'require("cistern").start()',
      locations = { ["/stats"] = 'ngx.say(require("cjson").encode(require("cistern").get("shop"):stats()))' },
    }
    finally(function()
      server:stop()
    end)
    local function all_reach(max)
      eventually(function()
        for _, response in pairs(server:from_each_worker "/stats") do
          local stats = cjson.decode(response.body)
          assert.same({ max, 0 }, { stats.max, stats.policy_errors })
        end
      end)
    end

    eventually(function()
      return database:sessions() == 6
    end, { what = "both workers to warm up before any request" })
    all_reach(7)
    files.write(server:json("/stats").policy, script(9))
    all_reach(9)
    assert.same({}, server:problems())
  end)

  it("runs, beside queries and the monitor, in workers that have none of the simulator's code", function()
    local server = monitored.start {
      files = { ["sizes.lua"] = 'return require("cistern.policy").adaptive { max = 8 }' },
      pool = 'policy = "sizes.lua"',
      locations = { ["/maps"] = 'ngx.print(io.open("/proc/self/maps"):read "*a")' },
    }
    finally(function()
      server:stop()
    end)
    eventually(function()
      return server:json("/stats").policy_runs > 0
    end)
    assert.equal("ok", server:text "/query")
    assert.matches("cistern_", server:text "/cistern/metrics")
    assert.matches("<html", server:text "/cistern/")
    local workers = 0
    for _, response in pairs(server:from_each_worker "/maps") do
      assert.matches("/cistern/core.so", response.body, 1, true)
      assert.is_nil(response.body:find("/cistern/simulator.so", 1, true))
      workers = workers + 1
    end
    assert.is_true(workers > 0)

    -- Nor is it compiled into the module that they do load. These name the simulator's types of userdata.
    for _, name in ipairs { "cistern.simulation\0", "cistern.load\0" } do
      assert.is_truthy(files.read(paths.build .. "/luajit/cistern/simulator.so"):find(name, 1, true))
      assert.is_nil(files.read(paths.build .. "/luajit/cistern/core.so"):find(name, 1, true))
    end
  end)
end)
