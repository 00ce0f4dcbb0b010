-- The parameters of a pool's policy. What is set for a budget's fleet stands in for the configured values of the
-- same names, and what is set for one server stands in for both. Those two layers travel as JSON.
local core = require "cistern.core"
local exceptions = require "cistern.base.exceptions"
local json = require "cistern.values.json"
local literal = require "cistern.policy.literal"
local tables = require "cistern.base.tables"
local unicode = require "cistern.output.unicode"

local throw, try = exceptions.throw, exceptions.try

local params = {}

local LONGEST_NAME = 255

---The lowest first.
params.LAYERS = { "configured", "fleet", "server" }

-- The rule is also that of lua/sandbox/params.c.
local function fits(value, configured)
  return not (configured and value) or type(value) == type(configured)
end

local function read_layer(text, configured)
  local values = json.decode(text or "{}")
  for name, value in pairs(values) do
    if not fits(value, configured[name]) then
      values[name] = nil
    end
  end
  return values
end

---Without what the policy ignores for its type: the sender of a value may have another configuration.
---@param pool? cistern.Pool
---@return { configured: table, fleet: table, server: table }
function params.layers(pool)
  local configured, fleet, server
  if pool then
    configured, fleet, server = core.policy_params(pool.handle)
  end
  local base = assert(load("return " .. (configured or "{}"), "=policy_params", "t", {}))()
  return { configured = base, fleet = read_layer(fleet, base), server = read_layer(server, base) }
end

---What the script sees.
---@param layers table from `layers`
---@return table
function params.merge(layers)
  return tables.merge(tables.merge(layers.configured, layers.fleet), layers.server)
end

local function check_text(text, path)
  if text:find "%z" or unicode.valid(text) ~= text then
    throw("%s must be UTF-8 with no zero byte", path)
  end
end

local function check_plain(values)
  local text, problem = literal(values, "policy_params")
  return text or throw("%s", problem)
end

-- JSON's reader keeps the digits of an id that this Lua cannot hold, and jsonb spells a float of that size out.
local function reads_as_text(number)
  local digits = tostring(number):match "^%-?%d+$" or ("%.0f"):format(number)
  return math.abs(number) < 1e20 and type(json.decode(digits)) == "string"
end

-- It must come back from JSON as it went in.
local function check_value(value, path)
  if type(value) == "string" then
    check_text(value, path)
  elseif type(value) == "number" and value - value ~= 0 then
    throw("%s must be a finite number", path)
  elseif type(value) == "number" and reads_as_text(value) then
    throw("%s would be read back as text, for its size; give it as text", path)
  elseif type(value) == "table" then
    local count, names = 0, 0
    for key, item in pairs(value) do
      if type(key) == "string" then
        check_text(key, "a key of " .. path)
      end
      count, names = count + 1, names + (type(key) == "string" and 1 or 0)
      check_value(item, path .. "." .. tostring(key))
    end
    for index = 1, names == count and 0 or count do
      if value[index] == nil then
        throw("%s must be a list, or have only strings as keys", path)
      end
    end
  end
end

---@param name any
---@return string name or throws
function params.check_name(name)
  if type(name) ~= "string" or name == "" or #name > LONGEST_NAME then
    throw("a parameter's name must be text of 1 to %d bytes", LONGEST_NAME)
  end
  check_text(name, "a parameter's name")
  return name
end

---@class cistern.ParamChange
---@field set table<string, any>
---@field reset string[] the names that go back to the layer below
---@field resets_all? boolean

---Throws unless the policy can take all of these. No message shows a value, which may be a secret.
---@param layers table from `layers`
---@param given table values by name; cistern.null resets one
---@return cistern.ParamChange
function params.check(layers, given)
  local change = { set = {}, reset = {} }
  if next(given) == nil then
    throw "name at least one parameter"
  end
  for name, value in pairs(given) do
    local configured = layers.configured[params.check_name(name)]
    if value == core.null then
      table.insert(change.reset, name)
    elseif not fits(value, configured) then
      throw("%s must be a %s, as configured, or false; it is a %s", name, type(configured), type(value))
    else
      change.set[name] = value
    end
  end
  check_plain(change.set)
  check_value(change.set, "policy_params")
  if next(change.set) then
    check_plain(tables.merge(params.merge(layers), change.set))
  end
  table.sort(change.reset)
  return change
end

---@param values table<string, any> that have passed `check`
---@return string
function params.encode(values)
  return (try(json.encode(values)))
end

return params
