-- Runs pools through the simulator, side by side on threads, and waits for their outcomes.

local literal = require "cistern.policy.literal"
local model = require "cistern.simulate.model"
local simulator = require "cistern.simulator"
local tables = require "cistern.base.tables"

local runs = { STUCK_AFTER = 10 }

---@class cistern.simulate.Kind: cistern.simulator.Work
---@field spans? cistern.TraceSpan[] its traffic; by default the trace's

---What every pool in a comparison meets.
---@class cistern.simulate.Setting
---@field trace cistern.Trace
---@field model cistern.Model
---@field kinds? cistern.simulate.Kind[] by default one, as the model and `client` describe it
---@field locks? cistern.simulator.Lock[]
---@field options table<string, string> the pool's options, as text
---@field clients? table<string, table<string, string>> and its rules
---@field processes integer
---@field seed integer
---@field budget? integer
---@field client? string
---@field workers? integer the `max` of an idle worker pool for the script to see
---@field params? table `policy_params`
---@field policy_interval? number seconds; automatic without it
---@field progress? fun(fraction: number)

---@class cistern.simulate.Pool
---@field name string
---@field kind "policy"|"plain"|"fixed"
---@field min? integer
---@field max? integer
---@field policy? string a path

local PERIODS = 720
local DEFAULT_LIMIT = 64
local POLL = 0.1

---The most connections that one process may hold.
---@param options table<string, string>
---@return integer
function runs.limit(options)
  return math.floor(tonumber(options.limit) or math.max(tonumber(options.max) or 0, DEFAULT_LIMIT))
end

local function options_of(setting, pool)
  local options = tables.copy(setting.options)
  if setting.budget then
    options["budget.name"], options["budget.total"] = "simulated", ("%d"):format(setting.budget)
  end
  if pool.max then
    options.min, options.max = ("%d"):format(pool.min), ("%d"):format(pool.max)
    options.limit = ("%d"):format(math.max(runs.limit(setting.options), pool.max))
  end
  return options
end

local function kind_with_traffic(kind, spans)
  local ends, counts = {}, {}
  local exact, given, time = 0, 0, 0
  for i, span in ipairs(kind.spans or spans) do
    -- Fractions of a request carry over, so a thin or scaled trace keeps its total.
    exact, time = exact + span.rate * span.duration, time + span.duration
    ends[i], counts[i] = time, math.floor(exact + 0.5) - given
    given = given + counts[i]
  end
  return tables.merge(kind, { ends = ends, counts = counts }), time
end

local function start(setting, pool, spans)
  local scenario = {
    start = setting.trace.start,
    seed = setting.seed,
    processes = setting.processes,
    workers = setting.workers,
    options = options_of(setting, pool),
    clients = setting.clients,
    policy = pool.policy,
    params = setting.params and literal(setting.params),
    policy_interval = setting.policy_interval,
    connect_time = setting.model.connect_time,
    max_connections = setting.model.max_connections,
    locks = setting.locks,
    kinds = {},
    holds = {},
    periods = 1,
  }
  -- A trace does not say how many statements a request has, so no query_timeout can be applied to it.
  local only = { name = "all", work = "requests", client = setting.client, query_timeout = math.huge }
  for i, kind in ipairs(setting.kinds or { only }) do
    local duration
    scenario.kinds[i], duration = kind_with_traffic(kind, spans)
    scenario.kinds[i].variation = kind.variation or setting.model.variation
    scenario.periods = math.max(math.min(PERIODS, math.floor(duration)), scenario.periods)
  end
  for n = 1, runs.limit(scenario.options) * setting.processes do
    scenario.holds[n] = model.hold(setting.model, n)
  end
  return simulator.simulate(scenario)
end

-- No instruction budget stops a script inside a C function, so that shows only as a clock that stands still.
local function finish(simulation, pool, on_poll)
  local reached, still = -1, 0
  while not pool.policy or still * POLL < runs.STUCK_AFTER do
    local outcome, message = simulation:wait(POLL)
    if outcome ~= false then
      return outcome, message
    end
    still, reached = simulation:reached() == reached and still + 1 or 0, simulation:reached()
    on_poll()
  end
  return nil, ("%s is stuck %.0f s into the trace, and has not returned"):format(pool.policy, reached)
end

---@param setting cistern.simulate.Setting
---@param pools cistern.simulate.Pool[]
---@param excerpt? cistern.TraceSpan[] to replay instead of the whole trace
---@return cistern.simulate.Outcome[]? outcomes
---@return string? message
function runs.all(setting, pools, excerpt)
  local simulations, outcomes, message = {}, {}, nil
  local function on_poll()
    local reached = 0
    for _, simulation in ipairs(simulations) do
      reached = reached + simulation:reached()
    end
    if setting.progress and not excerpt then
      setting.progress(reached / #pools / setting.trace.duration)
    end
  end
  for i, pool in ipairs(pools) do
    if not message then
      simulations[i], message = start(setting, pool, excerpt or setting.trace.spans)
    end
  end
  for i, simulation in ipairs(simulations) do
    if not message then
      outcomes[i], message = finish(simulation, pools[i], on_poll)
    end
  end
  for _, simulation in ipairs(simulations) do
    simulation:close()
  end
  return not message and outcomes or nil, message
end

return runs
