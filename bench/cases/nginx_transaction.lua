-- A transaction of one update, 2 ms from the server, on 8 connections each.
local accounts = require "bench.harness.accounts"
local bench = require "bench.harness"
local lookups = require "bench.harness.lookups"
local proxy = require "spec.support.proxy"

local SIZE = 8

local database, links = accounts.start(), {}
local work = { clients = 64, rows = 1, path = "/update", is_capped = true }

local function distant()
  local link = proxy.start(database, { round_trip = 0.002 })
  links[#links + 1] = link
  return setmetatable({ url = link.url, port = link.port }, { __index = database })
end

local results = bench.compare {
  title = "nginx, a transaction of one update, 2 ms away, 8 connections",
  unit = "transactions",
  lookups.cistern("cistern", distant(), work, { SIZE }),
  lookups.adapter(distant(), work, SIZE),
  lookups.pgmoon(distant(), work, { SIZE }),
}
for _, link in ipairs(links) do
  assert(link:stats().peak <= SIZE, "a side had more connections than the others")
end
bench.ratio(results.cistern, results.pgmoon)
bench.ratio(results["the adapter"], results.pgmoon)
