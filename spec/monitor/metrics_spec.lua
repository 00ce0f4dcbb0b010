local cistern = require "cistern"
local metrics = require "cistern.monitor.metrics"
local pools = require "spec.support.pools"
local postgres = require "spec.support.postgres"

describe("the table of metrics", function()
  local open = pools.opener(postgres.shared())

  -- A row with a misspelt field would only be left out of every report.
  it("names only fields that the statistics have", function()
    local pool, workers = open(), assert(cistern.workers())
    finally(function()
      workers:close()
    end)
    assert(pool:with({ client = "a" }):query "select 1")
    local stats = pool:stats()
    stats.last_error, stats.record_error = "absent while nothing has failed", "so is this"
    stats.credentials_error, stats.resent = "and this", "only a replica has it"
    for group, figures in pairs {
      POOL = stats,
      CLIENT = stats.clients.a,
      KIND = pool:kinds()[1],
      WORKERS = workers:stats(),
    } do
      assert.is_true(#metrics.fields(metrics[group], "counter") > 0)
      for _, kind in ipairs { "gauge", "counter", "histogram" } do
        for _, field in ipairs(metrics.fields(metrics[group], kind)) do
          assert.is_not_nil(figures[field], field)
        end
      end
    end
  end)
end)
