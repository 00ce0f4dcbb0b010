local eventually = require "spec.support.eventually"
local files = require "spec.support.files"
local nginx = require "spec.support.nginx"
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
end)
