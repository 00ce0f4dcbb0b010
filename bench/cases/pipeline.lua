-- What sharing connections gives when the database is far away and connections are few.
local accounts = require "bench.harness.accounts"
local bench = require "bench.harness"
local lookups = require "bench.harness.lookups"
local proxy = require "spec.support.proxy"

local distant, work = proxy.start(accounts.start(), { round_trip = 0.002 }), { clients = 256, rows = 1 }

local results = bench.compare {
  title = "nginx, one row, 256 clients, a round trip of 2 ms",
  unit = "requests",
  rounds = 3,
  lookups.cistern("group_reads = false", distant, work, { 4 }, { group_reads = false }),
  lookups.cistern("default settings", distant, work, { 4 }),
  lookups.cistern("pipeline = 32", distant, work, { 4 }, { pipeline = 32 }),
}
bench.ratio(results["default settings"], results["group_reads = false"])
bench.ratio(results["pipeline = 32"], results["group_reads = false"])
