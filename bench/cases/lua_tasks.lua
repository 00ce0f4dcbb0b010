-- Small Lua tasks, with two numbers in and two out, against luv's new_work.
local bench = require "bench.harness"
local process = require "spec.support.process"

local function side(name, runtime)
  return {
    name = name,
    settings = { 1, 2, 4 },
    run = function(seconds, threads)
      return bench.measure(process.lua {
        bench.sources .. "lua_tasks.lua",
        name,
        seconds,
        threads,
        runtime = runtime,
        env = { UV_THREADPOOL_SIZE = threads },
      })
    end,
  }
end

for _, runtime in ipairs { "lua5.4", "luajit" } do
  local results = bench.compare {
    title = "Small Lua tasks on " .. runtime,
    unit = "tasks",
    seconds = 1,
    side("cistern", runtime),
    side("luv", runtime),
  }
  bench.ratio(results.cistern, results.luv)
end
