-- A noisy model of processes that share one database, each with a pool and a policy of its own.
--
-- A workload is a function from the number of busy connections, in all, to the throughput that they give.
local model = {}

local host = require "cistern.policy.host"

local STEP = 1 / 32

local function through(points)
  return function(busy)
    local from = { 0, 0 }
    for _, to in ipairs(points) do
      if busy <= to[1] then
        return from[2] + (to[2] - from[2]) * (busy - from[1]) / (to[1] - from[1])
      end
      from = to
    end
    return from[2] * (from[1] / busy) ^ (points.decay or 0)
  end
end

model.workloads = {
  hot_row = through {
    { 1, 2300 },
    { 2, 2833 },
    { 4, 2652 },
    { 8, 2351 },
    { 16, 1893 },
    { 32, 1262 },
    { 64, 1129 },
    decay = 0.5,
  },
  waiting = function(busy)
    return busy / (0.0104 + busy * 0.000008)
  end,
  reads = through {
    { 1, 9000 },
    { 2, 16000 },
    { 4, 21000 },
    { 8, 25000 },
    { 16, 27000 },
    { 32, 26000 },
    { 64, 23000 },
    decay = 0.25,
  },
  sharp_knee = through { { 21, 4200 }, decay = 0.7 },
  plateau = through { { 11, 2200 } },
  gentle = function(busy)
    return 1000 * math.min(busy, busy ^ 0.2)
  end,
  slow = through { { 12, 120 }, decay = 0.4 },
  scalable = function(busy)
    return 500 * busy / (1 + 0.03 * (busy - 1) + 0.002 * busy * math.abs(busy - 1))
  end,
  stalled = function()
    return 0
  end,
}

-- The mean hold time over the median. Waiting for a row's lock gives it a long tail.
local SKEW = { [model.workloads.hot_row] = 1.35 }

-- The same numbers on every runtime.
local function generator(seed)
  local state = seed * 7919 + 104729
  local function uniform()
    state = state * 48271 % 2147483647
    return state / 2147483647
  end
  return function()
    return math.sqrt(-2 * math.log(uniform())) * math.cos(2 * math.pi * uniform())
  end,
    uniform
end

---A workload that no one chose: its knee, its sharpness, its fall and its hold time all come from the seed.
function model.random_workload(seed)
  local _, uniform = generator(seed)
  uniform()
  local knee, hold = 100 ^ uniform(), 0.0002 * 200 ^ uniform()
  local kind, fall = uniform(), uniform()
  if kind < 0.4 then
    return through { { knee, knee / hold }, decay = math.max(0, fall * 1.3 - 0.3) }
  elseif kind < 0.8 then -- the universal scalability law
    local serial = fall * math.min(0.9, 2 / knee)
    return function(busy)
      return busy / hold / (1 + serial * (busy - 1) + (1 - serial) * (busy / knee) ^ 2)
    end
  end
  -- A cliff, with level ground below it.
  return through {
    { knee, knee / hold },
    { knee * 2, knee / hold },
    { knee * 5, knee / hold * (0.3 + fall / 2) },
  }
end

---The best throughput of any fixed size that is the same in every process.
function model.best(workload, processes, max, clients)
  local best = 0
  for size = 1, max do
    best = math.max(best, workload(math.min(size * processes, clients or math.huge)))
  end
  return best
end

local function new_tally()
  return { seconds = 0, busy = 0, done = 0, arrived = 0, opened = 0, rejected = 0, queued = 0 }
end

-- A count can fail, and is a little off when it does not.
local function count_peers(p, world)
  if p.asked and not world.blind and world.uniform() > world.noise / 2 then
    return math.floor((world.busy - p.busy) * math.exp(world.normal() * world.noise / 4) + 0.5)
  end
end

local function sample_of(p, time, world)
  local t = p.tally
  local busy, waiting = t.busy / t.seconds, math.floor(p.queue)
  local done = math.floor(t.done)
  local hold = done > 0 and t.busy / done or 0
  p.tally = new_tally()
  p.tally.done = t.done - done
  return {
    time = time,
    interval = t.seconds,
    min = 2,
    max = p.max,
    limit = 64,
    total = p.open + #p.opening,
    connecting = #p.opening,
    opened = t.opened,
    waiting = waiting,
    concurrency = busy,
    utilization = math.min(1, busy / p.max),
    throughput = done / t.seconds,
    arrival_rate = t.arrived / t.seconds,
    hold_mean = hold,
    hold_p50 = hold / (SKEW[world.phase.workload] or 1.05) * math.exp(world.normal() * world.noise),
    wait_p50 = done > 0 and t.queued / done or 0,
    errors = world.phase.failing and done or 0,
    rejected = math.floor(t.rejected),
    timeouts = 0,
    connect_errors = 0,
    server = world.max_connections and math.max(0, world.max_connections - world.open),
    peers = count_peers(p, world),
    configured = { min = 2, max = 10 },
  }
end

local function consult(p, time, world)
  local sample, original = sample_of(p, time, world), host.count_peers
  p.asked = false
  host.count_peers = function()
    p.asked = true
  end
  local decision = p.policy(sample)
  host.count_peers = original
  return decision
end

local function move_connections(p, wanted, time, world)
  while p.opening[1] and p.opening[1] <= time do
    table.remove(p.opening, 1)
    p.open, p.tally.opened, p.window = p.open + 1, p.tally.opened + 1, math.min(p.window + 2, 32)
  end
  p.open = math.min(p.open, p.max)
  p.window = #p.opening == 0 and p.open >= math.min(wanted, p.max) and 2 or p.window
  while p.open + #p.opening < math.min(wanted, p.max) and #p.opening < p.window do
    p.opening[#p.opening + 1] = time + (world.connect_time or 0.01)
  end
end

-- The machine's speed wanders with a memory of half a second. With `swing`, it also jumps every few seconds,
-- within that factor.
local function change_speed(world)
  world.drift = world.drift * (1 - 2 * STEP) + world.normal() * world.noise * math.sqrt(4 * STEP)
  if world.swing and world.uniform() < STEP / 3 then
    world.level = world.swing ^ (world.uniform() - 0.5)
  end
  world.speed = math.exp(world.drift) * world.level
end

local function advance(world, time, since)
  local phase, busy, opening = world.phase, 0, 0
  local rate = phase.rate and phase.rate(since) / #world.processes
  world.open = 0
  for _, p in ipairs(world.processes) do
    -- Closed loops have a fixed number of clients; open ones have arrivals and a queue.
    p.callers = rate and rate * world.hold + p.queue or (phase.clients or 256) / #world.processes
    p.callers = time >= p.starts and p.callers or 0
    move_connections(p, math.ceil(p.callers), time, world)
    p.busy = math.min(p.open, p.callers)
    busy, opening, world.open = busy + p.busy, opening + #p.opening, world.open + p.open
  end
  world.busy = busy
  change_speed(world)
  -- Connects take some of the machine.
  local capacity = phase.workload(math.max(busy, 1e-9)) * world.speed / (1 + 0.03 * opening)
  world.hold = math.min(math.max(busy, 1e-9) / capacity, 10)
  local served = 0
  for _, p in ipairs(world.processes) do
    local t, mean = p.tally, capacity * STEP * p.busy / math.max(busy, 1e-9)
    -- The scheduler favours now one process and now another.
    mean = mean * math.max(0, 1 + (#world.processes > 1 and world.normal() * world.noise * 2 or 0))
    t.done = t.done + mean + world.normal() * math.sqrt(mean) * (rate and 0 or 0.5)
    t.done = math.max(t.done, 0)
    if rate then
      local queue = math.max(0, p.queue + rate * STEP - mean)
      p.queue = math.min(queue, 4096)
      t.rejected = t.rejected + queue - p.queue
    else
      p.queue = p.callers - p.busy
    end
    t.seconds, t.busy, t.queued = t.seconds + STEP, t.busy + p.busy * STEP, t.queued + p.queue * STEP
    t.arrived, served = t.arrived + (rate and rate * STEP or mean), served + mean
  end
  return served
end

---Returns, for each phase, a list with each second's `served`, `size` (in all), `queue`, `resizes` and the
---machine's `speed`. With `stagger`, the processes start over that many seconds.
function model.run(scenario)
  local normal, uniform = generator(scenario.seed or 1)
  local world = {
    normal = normal,
    uniform = uniform,
    swing = scenario.swing,
    level = 1,
    noise = scenario.noise or 0.06,
    connect_time = scenario.connect_time,
    max_connections = scenario.max_connections,
    blind = scenario.blind,
    drift = 0,
    hold = 0.001,
    processes = {},
  }
  local interval = scenario.interval or 0.25
  local time = 1800000000 + math.floor(uniform() * 4096) * STEP
  for i = 1, scenario.processes or 1 do
    local skew = math.floor(uniform() * (scenario.skew or 0) / STEP) * STEP
    world.processes[i] =
      { policy = scenario.policy(), max = 10, open = 2, opening = {}, window = 2, queue = 0, skew = skew }
    world.processes[i].tally = new_tally()
    world.processes[i].starts = time + (i > 1 and uniform() * (scenario.stagger or 0) or 0)
  end
  local results = {}
  for number, phase in ipairs(scenario) do
    world.phase, results[number] = phase, {}
    for second = 1, phase.seconds do
      local row = { served = 0, size = 0, queue = 0, resizes = 0, speed = 0 }
      for step = 1, 1 / STEP do
        time = time + STEP
        row.served = row.served + advance(world, time, second - 1 + step * STEP)
        row.speed = row.speed + world.speed * STEP
        local size, queue = 0, 0
        for _, p in ipairs(world.processes) do
          local is_due = time >= p.starts and (time + p.skew) % interval == 0
          local decision = is_due and consult(p, time + p.skew, world)
          if decision and decision.max ~= p.max then
            p.max, row.resizes = decision.max, row.resizes + 1
          end
          size, queue = size + p.max, queue + p.queue
        end
        row.size, row.queue = math.max(row.size, size), math.max(row.queue, queue)
      end
      results[number][second] = row
    end
  end
  return results
end

---What was served from one second to another, as a share of what `best` would have at the same speeds.
function model.share(rows, best, from, to)
  return model.mean(rows, "served", from, to) / model.mean(rows, "speed", from, to) / best
end

---The mean of a column from one second to another.
function model.mean(rows, column, from, to)
  local sum = 0
  for second = from, to do
    sum = sum + rows[second][column]
  end
  return sum / (to - from + 1)
end

return model
