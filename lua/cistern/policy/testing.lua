-- Unit tests for policies: a stand-in for a pool, with a clock that the test moves. It needs no database.
local core = require "cistern.core"
local dates = require "cistern.base.dates"
local literal = require "cistern.policy.literal"
local options = require "cistern.policy.options"
local schema = require "cistern.base.schema"
local tables = require "cistern.base.tables"
local window = require "cistern.policy.window"
local zone = require "cistern.base.zone"

local testing = {}

---@class cistern.TestPool
---@field time number Unix time
---@field interval number what each step adds to it
---@field min integer
---@field max integer
---@field limit integer
---@field params table
---@field configured table
---@field settings table every setting that the decisions have left in force
---@field reason? string of the latest decision
---@field decisions table[] each with its `time`
---@field log string[]
---@field hash? string of the script
---@field package script? cistern.core.Script
---@field package policy? cistern.Policy
---@field private failed boolean
---@field private timezone string
local Pool = {}
Pool.__index = Pool

---Unix time for a date such as "2026-11-11 00:00" in a time zone.
---@param text string
---@param timezone? string the default is UTC
---@return number? time
---@return string? message
function testing.time(text, timezone)
  local place, problem = zone.find(timezone or "UTC")
  local moment = window.moment("time", text)
  if not place then
    return nil, problem
  elseif not (moment and moment.kind == "once") then
    return nil, ('%s is not a date and time such as "2026-11-11 00:00"'):format(schema.show(text))
  end
  return place:to_unix(dates.days(moment.year, moment.month, moment.day) * dates.DAY + moment.clock)
end

local function to_time(when, timezone)
  return type(when) == "number" and when or assert(testing.time(when, timezone))
end

local ZEROS =
  [[connecting waiting wait_p50 wait_p99 oldest_wait delayed timeouts rejected errors opened connect_errors
  connect_time]]

local USUAL_HOLD = 0.01

-- For a kind or a key. By Little's law, its rate and the connections that it holds imply each other.
local function complete_work(given, defaults)
  local hold, offered = given.hold_mean or USUAL_HOLD, given.throughput or given.arrival_rate
  local busy = given.concurrency or given.busy or (offered or 0) * hold
  local work = { busy = math.ceil(busy), waiting = 0, hold_mean = busy > 0 and hold or 0 }
  work.throughput = hold > 0 and busy / hold or 0
  return tables.merge(tables.merge(work, defaults(busy, offered or work.throughput)), given)
end

local function complete_kind(given)
  return complete_work(given, function(busy, offered)
    return {
      concurrency = busy,
      arrival_rate = offered,
      wait_p99 = 0,
      timeouts = 0,
      rejected = 0,
      mixed = false,
    }
  end)
end

local function complete_key(given)
  return complete_work(given, function()
    return { key = assert(given.key, "each of the keys needs its `key`"), refused = 0 }
  end)
end

local function complete_locks(given, time)
  local locks = { time = time, waiting = 0, longest = 0, blockers = {} }
  for index, blocker in ipairs(given.blockers or {}) do
    local blocked, is_table = blocker.blocked or 1, (blocker.lock or "relation") == "relation"
    locks.blockers[index] = tables.merge({
      pid = index,
      blocked = blocked,
      blocked_ours = blocked,
      blocking_for = blocker.age or given.longest or 0,
      ours = false,
      lock = "relation",
      mode = is_table and "AccessExclusiveLock" or "ExclusiveLock",
    }, blocker)
    locks.blockers[index].pid = locks.blockers[index].pid or nil -- `false` is a prepared transaction
    locks.waiting = locks.waiting + blocked
    locks.longest = math.max(locks.longest, locks.blockers[index].blocking_for)
  end
  return tables.merge(tables.merge(locks, given), { blockers = locks.blockers })
end

local function add_up(kinds)
  local sum, held = {}, 0
  for _, kind in pairs(kinds) do
    for name in ("arrival_rate throughput concurrency waiting timeouts rejected"):gmatch "%S+" do
      sum[name] = (sum[name] or 0) + kind[name]
    end
    sum.wait_p99, held = math.max(sum.wait_p99 or 0, kind.wait_p99), held + kind.hold_mean * kind.throughput
    sum.hold_mean = sum.throughput > 0 and held / sum.throughput or 0
  end
  return sum
end

-- The kinds give the pool's own figures, unless the test says how busy that is.
local function complete_parts(figures, time)
  local parts = { kinds = {}, keys = tables.map(figures.keys or {}, complete_key) }
  parts.locks = figures.locks and complete_locks(figures.locks, time) or nil
  for name, kind in pairs(figures.kinds or {}) do
    parts.kinds[name] = complete_kind(kind)
  end
  local has_load = figures.concurrency or figures.utilization or figures.throughput or figures.arrival_rate
  return tables.merge(tables.merge(has_load and {} or add_up(parts.kinds), figures), parts)
end

-- Whatever the figures leave out is made to agree with them.
local function complete_pool(self, figures)
  local hold = figures.hold_mean or USUAL_HOLD
  local offered = figures.throughput or figures.arrival_rate
  local busy = figures.concurrency
    or figures.utilization and figures.utilization * self.max
    or math.min(self.max, (offered or 0) * hold)
  local total = math.max(math.ceil(busy), self.min)
  local s = {
    interval = self.interval,
    min = self.min,
    max = self.max,
    limit = self.limit,
    max_waiting = self.settings.max_waiting,
    total = total,
    busy = math.ceil(busy),
    idle = total - math.ceil(busy),
    down = false,
    paused = false,
    overridden = false,
    concurrency = busy,
    utilization = busy / self.max,
    throughput = hold > 0 and busy / hold or 0,
    hold_mean = busy > 0 and hold or 0,
  }
  s.hold_p50 = s.hold_mean
  s.arrival_rate = offered or s.throughput
  for name in ZEROS:gmatch("%S+") do
    s[name] = 0
  end
  if (figures.waiting or 0) > 0 or (figures.wait_p50 or 0) >= 0.001 then
    s.delayed = math.ceil((figures.throughput or s.throughput) * self.interval)
  end
  return tables.merge(s, figures)
end

local function replica_size(sizes, name, place, key)
  for _, which in ipairs { name, place, "*" } do
    if sizes[which] and sizes[which][key] then
      return math.ceil(sizes[which][key])
    end
  end
end

local function complete_replica(self, given, place)
  local name, sizes = given.name or ("replica%d:5432"):format(place), self.settings.replicas or {}
  local own = tables.pick(self, { "interval", "limit", "settings" })
  own.max = math.min(given.max or replica_size(sizes, name, place, "max") or self.configured.max, self.limit)
  own.min = math.min(replica_size(sizes, name, place, "min") or self.configured.min, own.max)
  local is_late = (given.lag or 0) > (tonumber(self.settings.max_replica_lag) or math.huge)
  local state = given.down and "down" or is_late and "lagging" or "serving"
  return complete_pool(own, tables.merge({ name = name, state = state, lag = 0, resent = 0 }, given))
end

function Pool:sample(figures)
  local s = {
    time = self.time,
    failed = self.failed,
    params = self.params,
    configured = self.configured,
    clients = {},
  }
  s = tables.merge(s, complete_pool(self, complete_parts(figures, self.time)))
  s.replicas = {}
  for place, given in ipairs(figures.replicas or {}) do
    s.replicas[place] = complete_replica(self, given, place)
  end
  return s
end

function Pool:consult(s)
  if self.policy then
    local decision = self.policy(s)
    return decision, core.check_decision(decision)
  end
  local decision, log = self.script:try(assert(literal(s, "the sample")), s.time)
  if decision == nil then
    return nil, log
  end
  for _, line in ipairs(log) do
    self.log[#self.log + 1] = line
  end
  return decision
end

function Pool:apply(decision)
  for name, value in pairs(decision) do
    if name == "replicas" then
      local sizes = tables.copy(self.settings.replicas or {})
      for which, own in pairs(value) do
        sizes[which] = tables.merge(sizes[which] or {}, own)
      end
      self.settings.replicas = sizes
    elseif name ~= "reason" then
      self.settings[name] = value
    end
  end
  local min, max = math.ceil(decision.min or self.min), math.ceil(decision.max or self.max)
  self.max = math.min(decision.max and max or math.max(min, max), self.limit)
  self.min = math.min(min, self.max)
  self.settings.min, self.settings.max, self.reason = self.min, self.max, decision.reason
  self.decisions[#self.decisions + 1] = tables.merge(decision, { time = self.time })
end

---@alias cistern.Figures table|fun(pool: cistern.TestPool): table

---Moves the clock by one interval, runs the policy and applies its decision. Raises if the policy fails.
---@param figures? cistern.Figures fields of the sample; with none, the pool is idle
---@return cistern.Decision?
function Pool:step(figures)
  self.time = self.time + self.interval
  local decision, problem =
    self:consult(self:sample(type(figures) == "function" and figures(self) or figures or {}))
  self.failed = problem ~= nil
  if problem then
    error(problem, 0)
  elseif decision then
    self:apply(decision)
  end
  return decision or nil
end

---Steps for this long.
---@param duration number|string
---@param figures? cistern.Figures
---@return cistern.TestPool
function Pool:run(duration, figures)
  for _ = 1, math.ceil(assert(options.duration("duration", duration)) / self.interval) do
    self:step(figures)
  end
  return self
end

---Sets the clock, and runs the policy once at that time.
---@param when number|string
---@param figures? cistern.Figures
---@return cistern.TestPool
function Pool:at(when, figures)
  self.time = to_time(when, self.timezone) - self.interval
  self:step(figures)
  return self
end

---The script's calendar windows that are under way or to come.
---@return table[]
function Pool:windows()
  return assert(assert(self.script, "only a policy file has windows to list"):windows(self.time))
end

local OPTIONS = {
  min = options.count,
  max = options.size,
  limit = options.size,
  interval = options.duration,
  params = schema.table,
  timezone = schema.string,
  time = function(name, value)
    if type(value) == "number" then
      return value
    end
    return schema.string(name, value)
  end,
}

-- The pool's defaults, which give way to the sizes that were chosen.
local function configure(sizes)
  local configured = {}
  for name, option in pairs(core.pool_options()) do
    configured[name] = option.policy_sees and option.default and tonumber(option.default) or nil
  end
  configured.max = sizes.max or math.max(sizes.min or 0, math.min(configured.max, sizes.limit or math.huge))
  configured.min = sizes.min or math.min(configured.min, configured.max)
  configured.limit = sizes.limit or math.max(configured.limit, configured.max)
  return configured
end

---@param policy string|cistern.Policy a file, which runs in the real sandbox, or a function
---@param given? table the pool's `min`, `max`, `limit` and `params`; `time`, its `timezone`, and `interval`
---@return cistern.TestPool? pool
---@return string? message
function testing.pool(policy, given)
  local o =
    options.check("testing.pool", given or {}, OPTIONS, { interval = 1, params = {}, timezone = "UTC" })
  local configured = configure(o)
  local self = setmetatable({
    time = to_time(o.time or "2026-01-01 00:00", o.timezone),
    interval = o.interval,
    timezone = o.timezone,
    min = configured.min,
    max = configured.max,
    limit = configured.limit,
    params = o.params,
    configured = configured,
    settings = tables.copy(configured),
    failed = false,
    decisions = {},
    log = {},
  }, Pool)
  if type(policy) == "function" then
    self.policy = policy
    return self
  end
  local script, problem = core.load_policy(policy, self.time)
  if not script then
    return nil, problem
  end
  self.script, self.hash = script, script:hash()
  return self
end

return testing
