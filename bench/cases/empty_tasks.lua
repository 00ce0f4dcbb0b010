-- What the worker pool itself costs: tasks that do nothing, against the JDK's fixed thread pool.
local bench = require "bench.harness"

local THREADS = { 1, 2, 6 }

local jdk = bench.has "javac" and bench.resident { "java", bench.sources .. "EmptyTasks.java" }

local results = bench.compare {
  title = "Empty C tasks, from one submitter",
  unit = "tasks",
  seconds = 1,
  {
    name = "cistern",
    settings = THREADS,
    run = function(seconds, threads)
      return bench.measure { bench.programs .. "empty_tasks", seconds, threads }
    end,
  },
  { name = "JDK fixed pool", settings = THREADS, run = jdk, skip = not jdk and "no JDK is installed" },
}
bench.ratio(results.cistern, results["JDK fixed pool"])
