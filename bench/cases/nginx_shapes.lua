-- Other shapes of work in nginx, against pgmoon: larger results, a lone client, and a crowd.
local accounts = require "bench.harness.accounts"
local bench = require "bench.harness"
local lookups = require "bench.harness.lookups"

local database = accounts.start()

local function against_pgmoon(title, work, sizes, field)
  local results = bench.compare {
    title = title,
    unit = "requests",
    rounds = 3,
    lookups.cistern("cistern", database, work, sizes),
    lookups.pgmoon(database, work, sizes),
  }
  return bench.ratio(results.cistern, results.pgmoon, field)
end

local ratio = against_pgmoon("nginx, 100 rows, 256 clients", { clients = 256, rows = 100 }, { 4, 8, 16 })
bench.target("cistern against pgmoon", ratio, { at_least = 3 })

ratio = against_pgmoon("nginx, one row, 1 client", { clients = 1, rows = 1 }, { 1 })
bench.target("cistern against pgmoon", ratio, { at_least = 1.2 })

ratio = against_pgmoon("nginx, one row, 1,000 clients", { clients = 1000, rows = 1 }, { 8, 16, 32 }, "p99")
bench.target("cistern's p99 against pgmoon's", ratio, { at_most = 0.1 })
