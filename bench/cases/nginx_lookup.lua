-- One-row lookups in nginx at 256 clients, against pgmoon.
local accounts = require "bench.harness.accounts"
local bench = require "bench.harness"
local lookups = require "bench.harness.lookups"

local database, work = accounts.start(), { clients = 256, rows = 1 }

local results = bench.compare {
  title = "nginx, one row, 256 clients",
  unit = "requests",
  lookups.cistern("cistern, default settings", database, work),
  lookups.cistern("cistern, pipeline = 32", database, work, { 1, 2, 4 }, { pipeline = 32 }),
  lookups.cistern("cistern, group_reads = false", database, work, nil, { group_reads = false }),
  lookups.pgmoon(database, work, { 4, 8, 16, 32, 64 }),
  lookups.pgbouncer(database, work, { 4, 8, 16 }),
}

local pgmoon, pipelined = results.pgmoon, results["cistern, pipeline = 32"]
bench.ratio(results["cistern, default settings"], pgmoon)
bench.ratio(results["cistern, default settings"], pgmoon, "p99")
bench.ratio(results["cistern, group_reads = false"], pgmoon)
bench.ratio(pipelined, pgmoon)
bench.ratio(pipelined, results["pgmoon behind PgBouncer"])
