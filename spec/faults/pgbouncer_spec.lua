local everywhere = require "spec.faults.app"
local pgbouncer = require "spec.support.pgbouncer"
local postgres = require "spec.support.postgres"

local bouncer = pgbouncer.start(postgres.shared(), { default_pool_size = 2 })

everywhere("behind PgBouncer in transaction mode", function(app)
  it("queries and transactions work with no option set", function()
    app:open { url = bouncer.url, min = 4, max = 4, acquire_timeout = 20 }
    local stop = app:load(4, "select pg_sleep(0.001)")
    for _ = 1, 20 do
      assert(app:query("discard all").result)
      local outcome = app:run("transaction", "select pg_sleep(0.001)")
      assert(outcome.result, outcome.message)
    end
    app:await_queries(50)
    local tally = stop()
    assert.same({ ok = tally.ok }, tally)
  end)
end)
