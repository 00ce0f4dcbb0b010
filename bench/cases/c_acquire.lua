-- Taking a connection and giving it back, with no query, from C against HikariCP.
local bench = require "bench.harness"
local compare = require "bench.harness.threads" "acquire"

for _, threads in ipairs { 1, 2, 8, 64 } do
  local title = ("Acquire and release, %d thread%s"):format(threads, threads > 1 and "s" or "")
  local cistern, hikari = compare(title, threads, threads > 8 and { 8, threads } or { 8 })
  bench.target("cistern against HikariCP", bench.ratio(cistern, hikari), { at_least = 1 })
end
