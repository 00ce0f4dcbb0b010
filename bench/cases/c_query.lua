-- One-row queries from many C threads, against HikariCP with pgJDBC.
local bench = require "bench.harness"
local compare = require "bench.harness.threads" "query"

for _, threads in ipairs { 16, 256, 1000 } do
  local title = ("One-row queries, %s threads"):format(bench.number(threads))
  local cistern, hikari = compare(title, threads, threads > 16 and { 4, 16, 64 } or { 4, 16 })
  bench.target("cistern against HikariCP", bench.ratio(cistern, hikari), { at_least = 1 })
  bench.target("its p99 against HikariCP's", bench.ratio(cistern, hikari, "p99"), { at_most = 1 })
  local slowest = "- the slowest query of a run: %s with cistern, %s with HikariCP"
  print(slowest:format(bench.time(cistern.slowest), bench.time(hikari and hikari.slowest)))
end
