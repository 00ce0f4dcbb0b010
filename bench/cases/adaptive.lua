-- One unchanged policy.adaptive against the best fixed size, as the work changes under it: in one process, and
-- in eight that share the database. ADAPTIVE_PROCESSES=1 or 8 runs only that one; ADAPTIVE_TRACE=1 prints each
-- decision.
local bench = require "bench.harness"
local paths = require "spec.support.paths"
local process = require "spec.support.process"

local CLIENTS, LIMIT = 256, 64
local ADAPT, MEASURE = 15, 5
local SETTLE, FIXED = 1, tonumber(os.getenv "BENCH_SECONDS") or 2

-- The sizes that are worth trying, for each process.
local PHASES = {
  { name = "flash sale on one row", work = "hot_row", [1] = { 1, 2, 4, 16, 64 }, [8] = { 1, 2, 8 } },
  { name = "queries that wait 10 ms", work = "waiting", [1] = { 4, 32, 64 }, [8] = { 2, 16, 32 } },
  { name = "point reads", work = "reads", [1] = { 2, 4, 8, 16, 32, 64 }, [8] = { 1, 2, 4, 8, 32 } },
}

local database = bench.postgres { max_connections = 600 }
database:sql [[
  create table items (id int primary key, price int not null);
  insert into items select n, n * 7 from generate_series(1, 100000) n;
  create table stock (id int primary key, n bigint not null) with (fillfactor = 10);
  insert into stock values (1, 1e12);
  create table orders (n bigint not null);
  analyze]]
local policy = process.file("adaptive.lua", 'return require("cistern.policy").adaptive { min = 2, max = 64 }')

-- Runs the steps, "work:size:seconds to settle:seconds to measure", in every process at once. Returns each
-- step's throughput and mean size in all.
local function run(processes, steps)
  local children, start = {}, bench.now() + 1
  for i = 1, processes do
    local script = paths.root .. "/bench/programs/adaptive_clients.lua"
    local arguments = { script, database.url, policy, CLIENTS / processes, LIMIT, start, table.unpack(steps) }
    children[i] = process.spawn(process.lua(arguments))
  end
  local results = {}
  for _, child in ipairs(children) do
    assert(child:wait(300) == 0, child:errors())
    io.stderr:write(child:errors())
    for step, rate, size in child:output():gmatch "(%d+) (%S+) (%S+)\n" do
      local sum = results[tonumber(step)] or { rate = 0, size = 0 }
      results[tonumber(step)] = { rate = sum.rate + tonumber(rate), size = sum.size + tonumber(size) }
    end
  end
  return results
end

local function measure_fixed(processes, sizes_of)
  local steps, labels, rates = {}, {}, {}
  for _, phase in ipairs(PHASES) do
    rates[phase] = {}
    for _, size in ipairs(sizes_of(phase)) do
      steps[#steps + 1] = ("%s:%d:%g:%g"):format(phase.work, size, SETTLE, FIXED)
      labels[#steps] = { phase = phase, size = size }
    end
  end
  for i, result in ipairs(run(processes, steps)) do
    rates[labels[i].phase][labels[i].size] = result.rate
  end
  return rates
end

local function compare(processes, target)
  print(("\n### %d clients in %d process%s\n"):format(CLIENTS, processes, processes > 1 and "es" or ""))
  local curves, best = measure_fixed(processes, function(phase)
    return phase[processes]
  end), {}
  local steps = {}
  for i, phase in ipairs(PHASES) do
    local points = {}
    for _, size in ipairs(phase[processes]) do
      best[phase] = best[phase] and curves[phase][best[phase]] >= curves[phase][size] and best[phase] or size
      points[#points + 1] = ("%d: %s"):format(size * processes, bench.number(curves[phase][size]))
    end
    print(("- %s, by fixed size in all: %s"):format(phase.name, table.concat(points, "; ")))
    steps[i] = ("%s:adaptive:%d:%d"):format(phase.work, ADAPT, MEASURE)
  end

  local adaptive = run(processes, steps)
  -- The best of several noisy runs is too high on average, so the best size is measured once more.
  local again = measure_fixed(processes, function(phase)
    return { best[phase] }
  end)
  local rows, shares = {}, {}
  for i, phase in ipairs(PHASES) do
    local size = best[phase]
    local fixed = (curves[phase][size] + again[phase][size]) / 2
    shares[i] = 100 * adaptive[i].rate / fixed
    local figures = { size * processes, fixed, adaptive[i].size, adaptive[i].rate }
    rows[i] = { phase.name }
    for column, figure in ipairs(figures) do
      rows[i][column + 1] = bench.number(figure)
    end
  end
  print()
  bench.table(
    { "Phase", "Best fixed size", "Its work a second", "Adaptive's size", "Its work a second" },
    rows
  )
  print()
  for i, phase in ipairs(PHASES) do
    bench.target(phase.name, shares[i], { at_least = target, unit = "%" })
  end
end

print(("The adaptive policy, from %d s to %d s after each change of work"):format(ADAPT, ADAPT + MEASURE))
for _, case in ipairs { { processes = 1, target = 85 }, { processes = 8, target = 75 } } do
  if case.processes == tonumber(os.getenv "ADAPTIVE_PROCESSES" or case.processes) then
    compare(case.processes, case.target)
  end
end
