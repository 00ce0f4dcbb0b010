-- The policy parameters that operators set for this server, and how every layer's are shown.
local core = require "cistern.core"
local exceptions = require "cistern.base.exceptions"
local json = require "cistern.values.json"
local literal = require "cistern.policy.literal"
local pool_params = require "cistern.pool.params"
local store = require "cistern.monitor.store"
local tables = require "cistern.base.tables"
local terminal = require "cistern.output.terminal"
local unicode = require "cistern.output.unicode"

local throw = exceptions.throw

local params = {}

local MOST_SHOWN, WIDEST_VALUE = 100, 200
local SECRET_NAMES = { "passw", "secret", "token", "credential", "api_?key" }

-- A form has only text. It is read as JSON where it can be, unless the configured value is text too.
local function from_text(text, name, configured)
  local is_json, value = pcall(json.decode, text)
  if type(configured) == "string" then
    return is_json and type(value) == "string" and value or text
  elseif is_json then
    return value
  end
  return text:find '^%s*[%[{"]' and throw("the value of %s is not JSON: %s", name, value) or text
end

---What an action's fields ask for. Throws if that cannot be.
---@param action "set_params"|"reset_params"
---@param fields { params?: table, name?: string, value?: any }
---@param pool? cistern.Pool none if this worker does not have it open
---@return cistern.ParamChange
function params.read_change(action, fields, pool)
  local given, name, value = fields.params, fields.name, fields.value
  if action == "reset_params" then
    return {
      set = {},
      reset = { name ~= nil and pool_params.check_name(name) or nil },
      resets_all = name == nil,
    }
  elseif given and (name ~= nil or value ~= nil) or not given and (name == nil or value == nil) then
    throw "set_params needs either a name and a value, or params, a JSON object"
  end
  local layers = pool_params.layers(pool)
  if not given and type(value) == "string" then
    value = from_text(value, pool_params.check_name(name), layers.configured[name])
  end
  return pool_params.check(layers, given or { [name] = value })
end

---Changes those that are stored for a pool, under the lock of the orders, and then calls `confirm`. If either
---fails, they stay as they were.
---@param pool_name string
---@param change cistern.ParamChange
---@param confirm fun(): boolean
---@return boolean
function params.store(pool_name, change, confirm)
  local key = "params:" .. pool_name
  local before = store.get(key)
  local values = json.decode(not change.resets_all and before or "{}")
  for _, name in ipairs(change.reset) do
    values[name] = nil
  end
  values = tables.merge(values, change.set)
  if store.set(key, next(values) ~= nil and pool_params.encode(values) or nil) and confirm() then
    return true
  end
  store.set(key, before)
  return false
end

---Gives a pool's policy those that are stored for it.
---@param pool cistern.Pool
---@param memory cistern.PoolMemory
---@return true? ok
---@return string? message
function params.follow(pool, memory)
  local stored = store.get("params:" .. memory.name)
  if stored == memory.params then
    return true
  end
  local ok, message = core.set_server_params(pool.handle, stored)
  if ok then
    memory.params = stored
  end
  return ok, message
end

local function may_be_secret(name, text)
  for _, pattern in ipairs(SECRET_NAMES) do
    if name:lower():find(pattern) then
      return true
    end
  end
  local scheme_end = text:find("://", 1, true) -- as one pattern, a long list of URLs would take seconds
  return scheme_end and text:find("@", scheme_end, true) or text:lower():find "password%s*="
end

local function without_secrets(value, path)
  -- A form's digits are read as a number.
  local is_telling = type(value) == "string" or type(value) == "number" and math.abs(value) >= 1000
  if is_telling and may_be_secret(path, tostring(value)) then
    return "(not shown)"
  elseif type(value) ~= "table" then
    return value
  end
  local copy = setmetatable({}, getmetatable(value))
  for key, item in pairs(value) do
    copy[key] = without_secrets(item, path .. "." .. tostring(key))
  end
  return copy
end

---As JSON, or as Lua where that has no form for it; cut short, and without what looks like a password.
---@param value any
---@param name string
---@return string
function params.show(value, name)
  value = without_secrets(value, name)
  local text = json.encode(value) or type(value) == "table" and literal(value) or tostring(value)
  return (terminal.cut(unicode.valid(text), WIDEST_VALUE))
end

---Those in force, with the ones that were set first.
---@param pool cistern.Pool
---@return { name: string, source: string, value: string, configured?: string }[]
function params.list(pool)
  local layers, list, listed = pool_params.layers(pool), {}, {}
  for rank = #pool_params.LAYERS, 1, -1 do
    local source, by_name = pool_params.LAYERS[rank], {}
    for key in pairs(layers[source]) do
      by_name[tostring(key)] = not listed[key] and key or nil
    end
    for _, key in ipairs(tables.values(by_name)) do
      if #list == MOST_SHOWN then
        return list
      end
      local name, configured = tostring(key), layers.configured[key]
      listed[key], list[#list + 1] =
        true, {
          name = name,
          source = source,
          value = params.show(layers[source][key], name),
          configured = rank > 1 and configured ~= nil and params.show(configured, name) or nil,
        }
    end
  end
  return list
end

return params
