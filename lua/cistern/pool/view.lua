-- The options of `pool:with`.
local core = require "cistern.core"
local fail = require "cistern.base.fail"
local schema = require "cistern.base.schema"
local tables = require "cistern.base.tables"
local types = require "cistern.values.types"

local MOST_SETTINGS = 64
-- To the core 0 means the pool's own setting, so no wait at all is the shortest one.
local SHORTEST = 1e-9

local function timeout(name, value)
  local seconds, problem = schema.duration(name, value)
  return seconds and math.max(seconds, SHORTEST), problem
end

local function setting_text(value)
  local text = type(value) ~= "table" and core.param_text(value)
  return text and not text:find("\0", 1, true) and text or nil
end

-- Gives the texts by name, which the server takes in any letter case.
local function read_settings(_, given)
  if type(given) ~= "table" then
    return nil, "settings must be a table of values by name, not a " .. type(given)
  end
  local settings = {}
  for name, value in pairs(given) do
    if type(name) ~= "string" or name == "" or not setting_text(name) then
      return nil, 'settings must be a table of values by name, such as { role = "app" }'
    elseif settings[name:lower()] then
      return nil, ("settings has %s twice"):format(name:lower())
    end
    settings[name:lower()] = setting_text(value)
    if not settings[name:lower()] then
      return nil, ("settings.%s must be a number, a boolean or a string with no zero byte"):format(name)
    end
  end
  return settings
end

-- The core refuses one that is too long, at the call, where a program that chains `with` can be told.
local function read_key(_, value)
  if type(value) == "number" then
    return core.param_text(value)
  elseif type(value) ~= "string" then
    return nil, "key must be a string, a number or false, not a " .. type(value)
  end
  return value
end

-- What a reader gives can be read again, as it is when a view goes to a task.
local OPTIONS = {
  client = schema.text,
  key = schema.unless(false, read_key),
  acquire_timeout = timeout,
  query_timeout = schema.unless(false, timeout, math.huge),
  max_hold = schema.unless(false, timeout, math.huge),
  deadline = schema.unless(false, timeout),
  rows = schema.one_of { "named", "array", "json" },
  types = schema.any,
  settings = read_settings,
  cache = schema.boolean,
  read_only = schema.boolean,
  trace = schema.boolean,
}

-- Names and values in turn, for the C module.
local function settings_list(settings)
  local list = {}
  for i, name in ipairs(tables.keys(settings)) do
    list[2 * i - 1], list[2 * i] = name, settings[name]
  end
  return list
end

---A view that has `given` laid over the options of `parent`.
---@param parent cistern.Pool
---@param given table
---@return cistern.Pool? view
---@return string? message
---@return string? code
---@return table? details
return function(parent, given)
  local own, message, code, details = schema.read(OPTIONS, given, "with")
  if not own then
    return nil, message, code, details
  end
  local inherited = parent.options
  local options = inherited and tables.merge(inherited, own) or own
  local settings = parent.view and parent.view.settings
  if own.settings then
    options.settings = tables.merge(inherited and inherited.settings or {}, own.settings)
    settings = settings_list(options.settings)
    if #settings > 2 * MOST_SETTINGS then
      return fail("invalid", "%d settings: a view takes at most %d", #settings / 2, MOST_SETTINGS)
    end
  end
  local decoding = parent.decoding
  if own.types ~= nil then
    decoding, message, code, details = types.new(own.types, decoding or parent.pool.root_decoding)
    if not decoding then
      return nil, message, code, details
    end
  end
  return (
    setmetatable({
      pool = parent.pool,
      handle = parent.handle,
      target = parent.handle,
      name = parent.name,
      options = options,
      view = core.view {
        client = options.client,
        key = options.key,
        acquire_timeout = options.acquire_timeout,
        query_timeout = options.query_timeout,
        max_hold = options.max_hold,
        no_cache = options.cache == false,
        read_only = options.read_only,
        settings = settings,
        untraced = options.trace == false,
      },
      deadline = options.deadline or nil,
      form = options.rows ~= "named" and options.rows or nil,
      decoding = decoding,
    }, getmetatable(parent.pool))
  )
end
