-- A transaction of one update, 2 ms from the server, on 8 connections each.
local accounts = require "bench.harness.accounts"
local bench = require "bench.harness"
local lookups = require "bench.harness.lookups"
local proxy = require "spec.support.proxy"

local database = accounts.start()
local link = proxy.start(database, { round_trip = 0.002 })
local distant = setmetatable({ url = link.url, port = link.port }, { __index = database })
local work = { clients = 64, rows = 1, path = "/update" }

local results = bench.compare {
  title = "nginx, a transaction of one update, 2 ms away, 8 connections",
  unit = "transactions",
  lookups.cistern("cistern", distant, work, { 8 }),
  lookups.adapter(distant, work, 8),
  lookups.pgmoon(distant, work, { 8 }),
}
bench.ratio(results.cistern, results.pgmoon)
bench.ratio(results["the adapter"], results.pgmoon)
