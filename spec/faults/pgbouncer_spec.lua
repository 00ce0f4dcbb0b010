local everywhere = require "spec.faults.app"
local pgbouncer = require "spec.support.pgbouncer"
local postgres = require "spec.support.postgres"

local bouncer = pgbouncer.start(postgres.shared(), { default_pool_size = 2 })

everywhere("behind PgBouncer in transaction mode", function(app)
  for _, size in ipairs { 0, 128 } do
    it(
      ("with statement_cache = %d, queries work, and a transaction works or is told why"):format(size),
      function()
        app:open { url = bouncer.url, min = 4, max = 4, statement_cache = size, acquire_timeout = 20 }
        local stop = app:load(4, "select pg_sleep(0.001)")
        for _ = 1, 20 do
          assert(app:query("discard all").result)
          local outcome = app:run("transaction", "select pg_sleep(0.001)")
          assert(outcome.result or size > 0 and outcome.message:find "statement_cache = 0", outcome.message)
        end
        app:await_queries(50)
        local tally = stop()
        assert.same({ ok = tally.ok }, tally)
      end
    )
  end
end)
