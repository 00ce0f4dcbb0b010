-- One program on pgmoon and on the adapter: an object for each request, and values in the text, as Lapis has it.
local accounts = require "bench.harness.accounts"
local bench = require "bench.harness"
local lookups = require "bench.harness.lookups"

local DEFAULT_SIZE = 30 -- nginx's, and so the adapter's

local database = accounts.start()

for _, clients in ipairs { 256, 64, 16 } do
  local work = { clients = clients, rows = 1, path = "/find" }
  local results = bench.compare {
    title = ("nginx, a Lapis model's find, %d clients"):format(clients),
    unit = "requests",
    lookups.adapter(database, work, DEFAULT_SIZE),
    lookups.pgmoon(database, work, { 8, 16, 32 }),
  }
  bench.ratio(results["the adapter"], results.pgmoon)
end
