-- The options of `pool:with`.
local arguments = require "cistern.arguments"
local core = require "cistern.core"
local fail = require "cistern.fail"
local types = require "cistern.types"

local OPTIONS = { "client", "acquire_timeout", "query_timeout", "deadline", "rows", "types" }
local DURATIONS = { "acquire_timeout", "query_timeout", "deadline" }
-- To the core 0 means the pool's own setting, so no wait at all is the shortest one.
local SHORTEST = 1e-9

local function read_durations(options)
  local seconds = {}
  for _, name in ipairs(DURATIONS) do
    local value = options[name]
    if value == false and name == "query_timeout" then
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
    view = { client or false, seconds.acquire_timeout or false, seconds.query_timeout or false },
    deadline = seconds.deadline,
    arrays = options.rows == "array",
    decoding = decoding,
  }
end
