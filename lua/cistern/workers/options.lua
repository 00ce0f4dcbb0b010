-- Checks the options of a worker pool and of a task, and lays them over a preset or the current settings.
local core = require "cistern.core"
local exceptions = require "cistern.base.exceptions"
local schema = require "cistern.base.schema"
local tables = require "cistern.base.tables"

local throw, try = exceptions.throw, exceptions.try

---@class cistern.WorkersOptions
---@field name string? unique among open worker pools
---@field preset ("single"|"fixed"|"cached")?
---@field min integer?
---@field max integer?
---@field limit integer? the ceiling that no policy passes
---@field queue integer? how many tasks may wait once `max` threads are busy
---@field keep_alive (number|string)? how long a thread above `min` stays idle
---@field order ("fifo"|"lifo"|"priority")?
---@field on_full ("reject"|"wait"|"caller_runs"|"drop_oldest")?
---@field submit_timeout (number|string)? how long `on_full = "wait"` waits
---@field init string? a module that each thread requires first
---@field max_memory (number|string|false)? for each thread's Lua state

---@class cistern.TaskOptions
---@field priority integer? under `order = "priority"`, the highest runs first
---@field after (number|string)? the wait before the first run
---@field every (number|string)? repeats at this rate
---@field delay (number|string)? repeats this long after each run ends

local options = {}

local LARGEST = 2147483647

local function text(longest)
  return schema.where(("text of 1 to %d bytes"):format(longest), function(value)
    return type(value) == "string" and #value > 0 and #value <= longest and not value:find "%c"
  end)
end

local function period(name, value)
  local seconds, problem = schema.duration(name, value)
  return seconds, seconds == 0 and name .. " must be longer than 0" or problem
end

-- The binding reads sizes such as "64MB".
local function size(_, value)
  return type(value) == "number" and ("%.17g"):format(value) or tostring(value)
end

local LIVE = {
  min = schema.whole(0, LARGEST),
  max = schema.whole(1, LARGEST),
  limit = schema.whole(1, LARGEST),
  queue = schema.whole(0, LARGEST),
  keep_alive = schema.duration,
  submit_timeout = schema.duration,
  order = schema.one_of { "fifo", "lifo", "priority" },
  on_full = schema.one_of { "reject", "wait", "caller_runs", "drop_oldest" },
}
local AT_START = {
  name = text(63),
  preset = schema.one_of { "single", "fixed", "cached" },
  init = text(255),
  max_memory = size,
}

-- cistern.null is passed on, for a default to be put in its place.
local ALL = {}
for name, read in pairs(tables.merge(LIVE, AT_START)) do
  ALL[name] = schema.unless(core.null, read)
end

options.TASK =
  { priority = schema.whole(-LARGEST, LARGEST), after = schema.duration, every = period, delay = period }

local function defaults(preset)
  local settings = core.workers_preset(preset)
  settings.max_memory = "1GB"
  return settings
end

local function overlay(current, changes)
  local settings = tables.merge(current, changes)
  if settings.preset == "fixed" then
    settings.min = changes.min or changes.max or settings.min
    settings.max = changes.max or changes.min or settings.max
  elseif settings.preset == "single" then
    local is_strict = settings.order == "fifo" and settings.on_full ~= "caller_runs"
    if not is_strict or settings.max ~= 1 or settings.limit ~= 1 then
      throw(
        'preset "single" promises strict order, so max and limit are 1, order is "fifo" and on_full is not '
          .. '"caller_runs"'
      )
    end
  end
  if changes.limit and changes.limit < settings.max then
    throw("limit (%d) must not be below max (%d)", changes.limit, settings.max)
  end
  return settings
end

---The whole settings of a new worker pool. Throws if an option is wrong.
---@param given cistern.WorkersOptions
---@return table settings
function options.for_new(given)
  local changes = try(schema.read(ALL, given, "workers"))
  for name, value in pairs(changes) do
    changes[name] = value ~= core.null and value or nil
  end
  local preset = defaults(changes.preset)
  -- A default gives way to what was asked for.
  if changes.preset ~= "single" then
    preset.max = math.max(math.min(preset.max, changes.limit or LARGEST), changes.min or 1)
    preset.min = math.min(preset.min, preset.max)
  end
  return overlay(preset, changes)
end

---The whole settings after a change. Throws if an option is wrong.
---@param current table
---@param given cistern.WorkersOptions
---@return table settings
function options.for_change(current, given)
  local changes = try(schema.read(ALL, given, "workers"))
  local base, preset = {}, defaults(current.preset)
  for name in pairs(ALL) do
    base[name] = current[name]
    if changes[name] == core.null then
      base[name], changes[name] = preset[name], nil
    end
    if AT_START[name] and (changes[name] or base[name]) ~= current[name] then
      throw("%s cannot be changed once the workers are made", name)
    end
  end
  if given.max == core.null and current.preset == "fixed" then
    base.min = base.max
  elseif given.min == core.null and current.preset == "fixed" then
    base.min = changes.max or base.max
  elseif given.max == core.null and current.preset ~= "single" then
    base.max = math.max(base.max, changes.min or base.min)
  end
  return overlay(base, changes)
end

return options
