-- The options of `pool:with`.
local arguments = require "cistern.base.arguments"
local core = require "cistern.core"
local fail = require "cistern.base.fail"
local types = require "cistern.values.types"

local OPTIONS = {
  "client",
  "acquire_timeout",
  "query_timeout",
  "deadline",
  "rows",
  "types",
  "settings",
  "cache",
  "max_hold",
}
local MOST_SETTINGS = 64
local DURATIONS = { "acquire_timeout", "query_timeout", "deadline", "max_hold" }
-- To the core 0 means the pool's own setting, so no wait at all is the shortest one.
local SHORTEST = 1e-9

local function read_durations(options)
  local seconds = {}
  for _, name in ipairs(DURATIONS) do
    local value = options[name]
    if value == false and (name == "query_timeout" or name == "max_hold") then
      seconds[name] = math.huge
    elseif value ~= nil and (value ~= false or name ~= "deadline") then
      local duration, message, code, details = core.duration(name, value)
      if not duration then
        return nil, message, code, details
      end
      seconds[name] = math.max(duration, SHORTEST)
    end
  end
  return seconds
end

local function setting_text(value)
  local text = type(value) ~= "table" and core.param_text(value)
  return text and not text:find("\0", 1, true) and text or nil
end

-- Gives the texts by name, which the server takes in any letter case, and the same as a list for the C module.
local function read_settings(inherited, given)
  if type(given) ~= "table" then
    return fail("invalid", "settings must be a table of values by name, not a %s", type(given))
  end
  local settings, names, list = {}, {}, {}
  for name, value in pairs(given) do
    if type(name) ~= "string" or name == "" or not setting_text(name) then
      return fail("invalid", 'settings must be a table of values by name, such as { role = "app" }')
    elseif settings[name:lower()] then
      return fail("invalid", "settings has %s twice", name:lower())
    end
    settings[name:lower()] = setting_text(value)
    if not settings[name:lower()] then
      return fail("invalid", "settings.%s must be a number, a boolean or a string with no zero byte", name)
    end
  end
  for name, text in pairs(inherited or {}) do
    settings[name] = settings[name] or text
  end
  for name in pairs(settings) do
    names[#names + 1] = name
  end
  if #names > MOST_SETTINGS then
    return fail("invalid", "%d settings: a view takes at most %d", #names, MOST_SETTINGS)
  end
  table.sort(names)
  for i, name in ipairs(names) do
    list[2 * i - 1], list[2 * i] = name, settings[name]
  end
  return settings, list
end

---The fields of a view that has `given` laid over the options of `parent`.
---@param parent cistern.Pool
---@param given table
---@return table? fields
---@return string? message
---@return string? code
---@return table? details
return function(parent, given)
  local known, message, code, details = arguments.known(given, OPTIONS, "with")
  if not known then
    return nil, message, code, details
  end
  local options = {}
  for _, layer in ipairs { parent.options or {}, given } do
    for name, value in pairs(layer) do
      options[name] = value
    end
  end
  local client = options.client
  if client ~= nil and (type(client) ~= "string" or client:find("\0", 1, true)) then
    return fail("invalid", "client must be a name or an address, as a string with no zero byte")
  elseif options.rows ~= nil and options.rows ~= "array" and options.rows ~= "named" then
    return fail("invalid", 'rows must be "named" or "array", not %s', tostring(options.rows))
  elseif options.cache ~= nil and type(options.cache) ~= "boolean" then
    return fail("invalid", "cache must be true or false, not %s", tostring(options.cache))
  end
  ---@type any
  local settings = parent.view and parent.view[6] or false
  if given.settings ~= nil then
    options.settings, settings, code, details = read_settings((parent.options or {}).settings, given.settings)
    if not options.settings then
      return nil, settings, code, details
    end
  end
  local decoding = parent.decoding
  local seconds
  seconds, message, code, details = read_durations(options)
  if seconds and given.types ~= nil then
    decoding, message, code, details = types.new(given.types, decoding or parent.pool.root_decoding)
  end
  if not seconds or message then
    return nil, message, code, details
  end
  return {
    pool = parent.pool,
    handle = parent.handle,
    target = parent.handle,
    name = parent.name,
    options = options,
    view = {
      client or false,
      seconds.acquire_timeout or false,
      seconds.query_timeout or false,
      false,
      options.cache == false,
      settings,
      seconds.max_hold or false,
    },
    deadline = seconds.deadline,
    arrays = options.rows == "array",
    decoding = decoding,
  }
end
