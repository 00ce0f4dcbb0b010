-- Runs pools through the simulator, side by side on threads, and waits for their outcomes.

local literal = require "cistern.policy.literal"
local model = require "cistern.simulate.model"
local schema = require "cistern.base.schema"
local simulator = require "cistern.simulator"
local tables = require "cistern.base.tables"

local runs = { STUCK_AFTER = 10, MOST_PARTS = 1024 }

---The options that say where to connect, and as whom.
runs.TARGET = { url = true, host = true, port = true, database = true, user = true, password = true }

---Gives seconds, or false for automatic.
---@type cistern.Reader
function runs.read_interval(name, text)
  if text == "auto" then
    return false
  end
  return schema.duration_within(0.01, nil, "auto, or at least 10ms")(name, text)
end

---@class cistern.simulate.Kind: cistern.simulator.Work
---@field spans? cistern.simulate.Spans its traffic; by default the trace's

---What every pool in a comparison meets.
---@class cistern.simulate.Setting
---@field trace cistern.Trace
---@field model cistern.Model
---@field kinds? cistern.simulate.Kind[] by default one, as the model and `client` describe it
---@field locks? cistern.simulator.Lock[]
---@field slowdowns? cistern.simulator.Slowdown[]
---@field options table<string, string> the pool's options, as text
---@field clients? table<string, table<string, string>> and its rules
---@field processes integer
---@field process_weights? number[] their shares of the requests; even by default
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
local SHORTEST = 0.001
local NO_TRAFFIC = { ends = { SHORTEST }, counts = { 0 } }

---The most connections that one process may hold.
---@param options table<string, string>
---@return integer
function runs.limit(options)
  return math.floor(tonumber(options.limit) or math.max(tonumber(options.max) or 0, DEFAULT_LIMIT))
end

---Lays options over a setting's own. A size that it had gives way to one that is given.
---@param setting cistern.simulate.Setting
---@param given table<string, string>
---@param processes? integer
---@param budget? integer
function runs.change_pools(setting, given, processes, budget)
  local options, sizes = tables.merge(setting.options, given), { "min", "max", "limit" }
  for i, name in ipairs(sizes) do
    for k, other in ipairs(sizes) do
      local size, inherited = tonumber(given[name]), not given[other] and tonumber(options[other])
      if size and inherited and (inherited - size) * (k - i) < 0 then
        options[other] = given[name]
      end
    end
  end
  if processes and processes ~= setting.processes then
    setting.processes, setting.process_weights = processes, nil
  end
  setting.options, setting.budget = options, budget or setting.budget
end

---Its kinds, each with its traffic and its variation.
---@param setting cistern.simulate.Setting
---@return cistern.simulate.Kind[]
function runs.kinds(setting)
  -- A trace does not say how many statements a request has, so no query_timeout can be applied to it.
  local only = { name = "all", work = "requests", client = setting.client, query_timeout = math.huge }
  return tables.map(setting.kinds or { only }, function(kind)
    return tables.merge({ spans = setting.trace.spans, variation = setting.model.variation }, kind)
  end)
end

---The names of its kinds, each once and in order.
---@param setting cistern.simulate.Setting
---@return string[]
function runs.names(setting)
  local names, seen = {}, {}
  for _, kind in ipairs(setting.kinds or { { name = "all" } }) do
    names[#names + 1], seen[kind.name] = not seen[kind.name] and kind.name or nil, true
  end
  return names
end

---A message that lists the names, unless this is one of them.
---@param name string
---@param names string[]
---@return string?
function runs.unknown_kind(name, names)
  for _, known in ipairs(names) do
    if known == name then
      return nil
    end
  end
  return ("no kind is named '%s'; the kinds are '%s'"):format(name, table.concat(names, "', '"))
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

local function with_counts(kind)
  local ends, counts = {}, {}
  local exact, given, time = 0, 0, 0
  for _, span in ipairs(kind.spans) do
    -- Fractions of a request carry over, so a thin or scaled trace keeps its total.
    exact, time = exact + span.rate * span.duration, time + span.duration
    local count = math.floor(exact + 0.5) - given
    local i = count == 0 and counts[#counts] == 0 and #counts or #counts + 1
    ends[i], counts[i], given = math.max(time, SHORTEST), count, given + count
  end
  return tables.merge(kind, #ends > 0 and { ends = ends, counts = counts } or NO_TRAFFIC)
end

local function start(setting, pool, kinds)
  local scenario = {
    start = setting.trace.start,
    seed = setting.seed,
    processes = setting.processes,
    process_weights = setting.process_weights,
    workers = setting.workers,
    options = options_of(setting, pool),
    clients = setting.clients,
    policy = pool.policy,
    params = setting.params and literal(setting.params),
    policy_interval = setting.policy_interval,
    connect_time = setting.model.connect_time,
    max_connections = setting.model.max_connections,
    locks = setting.locks,
    slowdowns = setting.slowdowns,
    kinds = kinds,
    holds = {},
    periods = 1,
  }
  for _, kind in ipairs(kinds) do
    scenario.periods = math.max(math.min(PERIODS, math.floor(kind.ends[#kind.ends])), scenario.periods)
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
---@return cistern.simulate.Outcome[]? outcomes
---@return string? message
function runs.all(setting, pools)
  local kinds = tables.map(runs.kinds(setting), with_counts)
  local simulations, outcomes, message = {}, {}, nil
  local function on_poll()
    local reached = 0
    for _, simulation in ipairs(simulations) do
      reached = reached + simulation:reached()
    end
    if setting.progress then
      setting.progress(reached / #pools / setting.trace.duration)
    end
  end
  for i, pool in ipairs(pools) do
    if not message then
      simulations[i], message = start(setting, pool, kinds)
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

---Shows a bad option, rule or policy in an empty moment, before any long run.
---@param setting cistern.simulate.Setting
---@param policy? string a path
---@return integer? max each pool's, before any decision
---@return string? message
function runs.check(setting, policy)
  local moment =
    tables.merge(setting, { kinds = { { name = "none", spans = {} } }, locks = {}, slowdowns = {} })
  moment.progress = nil
  local outcomes, message = runs.all(moment, { { name = "policy", kind = "policy", policy = policy } })
  return outcomes and outcomes[1].configured_max, message
end

return runs
