local eventually = require "spec.support.eventually"
local everywhere = require "spec.faults.app"
local postgres = require "spec.support.postgres"
local process = require "spec.support.process"

local database = postgres.shared()
database:sql "create table hot as select 0 as n"

local policy = process.file("adaptive.lua", 'return require("cistern.policy").adaptive { min = 2, max = 32 }')

everywhere("when a hot row is locked", function(app)
  it("the adaptive policy does not grow the pool for the callers that queue", function()
    local locker = database:connect()
    finally(function()
      locker:close()
    end)
    locker:sql "begin; update hot set n = 1"
    app:open { url = database.url, max = 2, policy = policy, policy_interval = 0.1, acquire_timeout = 60 }
    app:reach { idle = 2 }
    local stop = app:load(12, "update hot set n = n + 1")
    local function sample()
      local count = #app:run("events", "sample")
      eventually(function()
        return #app:run("events", "sample") >= count + 10
      end)
      return app:stats()
    end
    local early, late = sample(), sample()
    assert.is_true(late.max <= early.max and late.waiting > 0, late.max)
    locker:close()
    local tally = stop()
    assert.same({ ok = tally.ok }, tally)
  end)
end)
