-- One-row queries from many C threads, against HikariCP with pgJDBC in a JVM that stays warm.
local accounts = require "bench.harness.accounts"
local bench = require "bench.harness"
local class_path, no_hikari = require "bench.harness.hikari"()

local WARM_UP_SECONDS = 3

local database = accounts.start()
local jdbc_url = ("jdbc:postgresql://%s:%d/%s?user=%s"):format(
  database.host,
  database.port,
  database.database,
  database.user
)
local cistern = bench.resident { bench.programs .. "pool_threads", database.url, accounts.ONE, accounts.ROWS }
local hikari = class_path
  and bench.resident {
    "java",
    class_path,
    bench.sources .. "PoolThreads.java",
    jdbc_url,
    accounts.ONE,
    accounts.ROWS,
  }
if hikari then
  hikari(2, 8, WARM_UP_SECONDS)
end

local function side(name, program, threads)
  return {
    name = name,
    skip = not program and no_hikari,
    settings = bench.pool_sizes(threads > 16 and { 4, 16, 64 } or { 4, 16 }),
    run = function(seconds, setting)
      return program(threads, setting.size, seconds)
    end,
  }
end

for _, threads in ipairs { 16, 256, 1000 } do
  local results = bench.compare {
    title = ("One-row queries, %s threads"):format(bench.number(threads)),
    unit = "queries",
    rounds = 3,
    seconds = 1,
    side("cistern", cistern, threads),
    side("HikariCP", hikari, threads),
  }
  bench.ratio(results.cistern, results.HikariCP)
  bench.ratio(results.cistern, results.HikariCP, "p99")
  bench.figure("cistern's slowest query", bench.time(results.cistern.slowest))
  bench.figure("HikariCP's", bench.time(results.HikariCP and results.HikariCP.slowest))
end
