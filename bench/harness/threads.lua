-- The two sides of the benchmarks with many threads: cistern's C API, and HikariCP in a JVM that stays warm.
local accounts = require "bench.harness.accounts"
local bench = require "bench.harness"
local hikari_class_path = require "bench.harness.hikari"

local WARM_UP_SECONDS = 3

-- Returns the running program, or nil and why it cannot run.
local function start_hikari(database)
  local class_path, absent = hikari_class_path()
  if not class_path then
    return nil, absent
  end
  return bench.resident {
    "java",
    class_path,
    bench.sources .. "PoolThreads.java",
    ("jdbc:postgresql://%s:%d/%s?user=%s"):format(
      database.host,
      database.port,
      database.database,
      database.user
    ),
    accounts.ONE,
    accounts.ROWS,
  }
end

---Starts both programs. The function that this returns compares them.
---@param work "acquire"|"query"
---@return fun(title: string, threads: integer, sizes: integer[]): bench.Summary, bench.Summary?
return function(work)
  local database = accounts.start()
  local cistern =
    bench.resident { bench.programs .. "pool_threads", database.url, accounts.ONE, accounts.ROWS }
  local hikari, absent = start_hikari(database)
  if hikari then
    hikari(work, 2, 8, WARM_UP_SECONDS)
  end

  return function(title, threads, sizes)
    local settings = {}
    for index, size in ipairs(sizes) do
      settings[index] = { label = "pool of " .. size, size = size }
    end
    local function side(name, program)
      return {
        name = name,
        skip = not program and absent,
        settings = settings,
        run = function(seconds, setting)
          return program(work, threads, setting.size, seconds)
        end,
      }
    end
    local results = bench.compare {
      title = title,
      unit = work == "query" and "queries" or "leases",
      rounds = 3,
      seconds = work == "query" and 1 or 0.5,
      side("cistern", cistern),
      side("HikariCP", hikari),
    }
    return results.cistern, results.HikariCP
  end
end
