-- Pages of 100 rows, sent to the client as JSON: rows = "json" against pgmoon and lua-cjson.
local accounts = require "bench.harness.accounts"
local bench = require "bench.harness"
local lookups = require "bench.harness.lookups"

local database, work = accounts.start(), { clients = 256, rows = 100, path = "/page" }

local results = bench.compare {
  title = "nginx, 100 rows as JSON, 256 clients",
  unit = "requests",
  lookups.cistern("cistern, default settings", database, work),
  lookups.pgmoon(database, work, { 4, 8, 16, 32 }),
}
bench.ratio(results["cistern, default settings"], results.pgmoon)
