-- One unchanged policy.adaptive against the best fixed size, as the work changes under it: in one process, and
-- in eight that share the database. ADAPTIVE_PROCESSES=1 or 8 runs only that one; ADAPTIVE_TRACE=1 prints each
-- decision.
--
-- A machine's speed drifts. So the best fixed size runs straight after each window of the policy's, and the
-- result is the median of those pairs, from rounds that take the phases in different orders.
local bench = require "bench.harness"
local paths = require "spec.support.paths"
local process = require "spec.support.process"

local CLIENTS, LIMIT = 256, 64
local ADAPT, MEASURE = 15, tonumber(os.getenv "BENCH_SECONDS") or 3
local WARM_UP, TRIAL = 1, 1
local ROUNDS = tonumber(os.getenv "BENCH_ROUNDS") or 3
local ORDERS = { { 1, 2, 3 }, { 2, 1, 3 }, { 1, 3, 2 } }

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

-- Runs the steps, { work, size or "adaptive", seconds to warm up, seconds to measure }, in every process at once.
-- Gives each step its `rate` and its mean `size`: the busy connections in all.
local function run(processes, steps)
  local children, start, words, seconds = {}, bench.now() + 1, {}, 0
  for i, step in ipairs(steps) do
    words[i], seconds, step.rate, step.size = table.concat(step, ":"), seconds + step[3] + step[4], 0, 0
  end
  for i = 1, processes do
    local script = paths.root .. "/bench/programs/adaptive_clients.lua"
    local arguments = { script, database.url, policy, CLIENTS / processes, LIMIT, start, table.unpack(words) }
    children[i] = process.spawn(process.lua(arguments))
  end
  for _, child in ipairs(children) do
    assert(child:wait(seconds + 60) == 0, child:errors())
    io.stderr:write(child:errors())
    for number, rate, size in child:output():gmatch "(%d+) (%S+) (%S+)\n" do
      local step = steps[tonumber(number)]
      step.rate, step.size = step.rate + tonumber(rate), step.size + tonumber(size)
    end
  end
  for _, step in ipairs(steps) do
    assert(step.rate > 0, "nothing was done in the step " .. table.concat(step, ":"))
  end
end

-- Each size is tried on the way up and again on the way down, so that a steady drift favours none.
local function best_fixed_size(processes, phase)
  local sizes, steps = phase[processes], {}
  for i, size in ipairs(sizes) do
    steps[i] = { phase.work, size, WARM_UP, TRIAL }
    steps[2 * #sizes + 1 - i] = { phase.work, size, WARM_UP / 2, TRIAL }
  end
  run(processes, steps)
  local best, best_rate, points = nil, 0, {}
  for i, size in ipairs(sizes) do
    local rate = (steps[i].rate + steps[#steps + 1 - i].rate) / 2
    if rate > best_rate then
      best, best_rate = size, rate
    end
    points[i] = ("%d: %s"):format(size * processes, bench.number(rate))
  end
  print(("- %s, by fixed size in all: %s"):format(phase.name, table.concat(points, "; ")))
  return best
end

local function summarize(pairs_of_steps)
  local sizes, rates, fixed, shares = {}, {}, {}, {}
  for i, pair in ipairs(pairs_of_steps) do
    sizes[i], rates[i], fixed[i] = pair.adaptive.size, pair.adaptive.rate, pair.fixed.rate
    shares[i] = 100 * rates[i] / fixed[i]
  end
  local share = ("%.0f%% (%.0f%% to %.0f%%)"):format(
    bench.median(shares),
    bench.quantile(shares, 0),
    bench.quantile(shares, 1)
  )
  return share, bench.median(fixed), bench.median(sizes), bench.median(rates)
end

local function compare(processes)
  print(("\n### %d clients in %d process%s\n"):format(CLIENTS, processes, processes > 1 and "es" or ""))
  local best, measured, steps = {}, {}, {}
  for i, phase in ipairs(PHASES) do
    best[i], measured[i] = best_fixed_size(processes, phase), {}
  end
  for round = 1, ROUNDS do
    for _, i in ipairs(ORDERS[(round - 1) % #ORDERS + 1]) do
      local work = PHASES[i].work
      local pair =
        { adaptive = { work, "adaptive", ADAPT, MEASURE }, fixed = { work, best[i], WARM_UP, MEASURE } }
      measured[i][round] = pair
      -- The policy then gets this work back, so that the next change finds it under load.
      table.move({ pair.adaptive, pair.fixed, { work, "adaptive", WARM_UP, TRIAL } }, 1, 3, #steps + 1, steps)
    end
  end
  run(processes, steps)

  local rows, number = {}, bench.number
  for i, phase in ipairs(PHASES) do
    local share, fixed, size, rate = summarize(measured[i])
    rows[i] = { phase.name, number(best[i] * processes), number(fixed), number(size), number(rate), share }
  end
  print()
  local header = { "Phase", "Best fixed size", "Its rate", "Adaptive's size", "Its rate", "Ratio (range)" }
  bench.table(header, rows)
end

print(("The adaptive policy, from %g s to %g s after each change of work"):format(ADAPT, ADAPT + MEASURE))
for _, processes in ipairs { 1, 8 } do
  if processes == tonumber(os.getenv "ADAPTIVE_PROCESSES" or processes) then
    compare(processes)
  end
end
