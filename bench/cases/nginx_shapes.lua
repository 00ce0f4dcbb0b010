-- Other shapes of work in nginx, against pgmoon: larger results, a lone client, and a crowd.
local accounts = require "bench.harness.accounts"
local bench = require "bench.harness"
local lookups = require "bench.harness.lookups"

local database = accounts.start()

local function against_pgmoon(title, work, sizes)
  local results = bench.compare {
    title = title,
    unit = "requests",
    rounds = 3,
    lookups.cistern("cistern", database, work, sizes),
    lookups.pgmoon(database, work, sizes),
  }
  bench.ratio(results.cistern, results.pgmoon)
  bench.ratio(results.cistern, results.pgmoon, "p99")
end

against_pgmoon("nginx, 100 rows, 256 clients", { clients = 256, rows = 100 }, { 4, 8, 16 })
against_pgmoon("nginx, one row, 1 client", { clients = 1, rows = 1 }, { 1 })
against_pgmoon("nginx, one row, 1,000 clients", { clients = 1000, rows = 1 }, { 8, 16, 32 })
