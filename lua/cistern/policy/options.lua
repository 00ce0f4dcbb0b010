-- Checks the options of the ready-made policies, so that a mistake is refused when the script loads.
local host = require "cistern.policy.host"

local options = {}

---@param what string such as "policy.adaptive"
---@param format string
function options.refuse(what, format, ...)
  error(what .. ": " .. format:format(...), 0)
end

local function number_from(low, high, whole)
  local wanted = (whole and "a whole number" or "a number")
    .. (high and (" from %g to %g"):format(low, high) or (" of at least %g"):format(low))
  return function(name, value)
    if type(value) == "number" and value >= low and value <= (high or 1e9) then
      if not whole or value == math.floor(value) then
        return whole and math.floor(value) or value
      end
    end
    return nil, ("%s must be %s, not %s"):format(name, wanted, options.show(value))
  end
end

local function of_type(wanted, description)
  return function(name, value)
    if type(value) == wanted then
      return value
    end
    return nil, ("%s must be %s, not %s"):format(name, description, options.show(value))
  end
end

---@param value any
---@return string
function options.show(value)
  if type(value) == "string" then
    return ('"%s"'):format(value)
  end
  return (type(value) == "table" or type(value) == "function") and "a " .. type(value) or tostring(value)
end

-- A kind takes an option's name and value, and returns the value to use, or nil and a message.
options.count = number_from(0, nil, true)
options.size = number_from(1, nil, true)
options.fraction = number_from(0, 1)
options.factor = number_from(1, 100)
options.text = of_type("string", "a string")
options.table = of_type("table", "a table")
options.policy = of_type("function", "a policy")

---@param name string
---@param value any
---@return number? seconds
---@return string? message
function options.duration(name, value)
  if type(value) == "string" then
    return host.duration(name, value)
  end
  return number_from(0)(name, value)
end

local function sorted_keys(map)
  local keys = {}
  for key in pairs(map) do
    keys[#keys + 1] = key
  end
  table.sort(keys)
  return keys
end

---Returns a checked copy of the named options. Items in the array part are the caller's, if it has `items`.
---@param what string
---@param given any
---@param kinds table<string, function>
---@param defaults? table
---@param items? boolean
---@return table
function options.check(what, given, kinds, defaults, items)
  if type(given) ~= "table" then
    options.refuse(what, "expected a table, not %s", options.show(given))
  end
  local checked = options.copy(defaults or {})
  for name, value in pairs(given) do
    if kinds[name] then
      local problem
      checked[name], problem = kinds[name](name, value)
      if checked[name] == nil then
        options.refuse(what, "%s", problem)
      end
    elseif type(name) == "string" then
      options.refuse(
        what,
        'unknown key "%s"; did you mean "%s"?',
        name,
        host.nearest(name, sorted_keys(kinds))
      )
    elseif not (items and type(name) == "number") then
      options.refuse(what, "%s has no key", options.show(value))
    end
  end
  if checked.min and checked.max and checked.min > checked.max then
    options.refuse(what, "min (%d) is above max (%d)", checked.min, checked.max)
  end
  return checked
end

---The array part of `given`. A nil in it, as a misspelt variable leaves, is refused.
---@param what string
---@param given table
---@return any[]
function options.items(what, given)
  local items, last = {}, 0
  for key in pairs(given) do
    last = type(key) == "number" and math.max(last, key) or last
  end
  for i = 1, math.ceil(last) do
    items[i] = given[i] or options.refuse(what, "item %d is %s", i, tostring(given[i]))
  end
  return items
end

---@generic T: table
---@param from T
---@return T
function options.copy(from)
  local copy = {}
  for key, value in pairs(from) do
    copy[key] = value
  end
  return copy
end

---@param value number
---@param low? number
---@param high? number
---@return number
function options.clamp(value, low, high)
  return math.min(math.max(value, low or value), high or math.huge)
end

---The `min` that a sizing policy keeps warm, and the range in which it may move `max`.
---@param settings { min?: integer, max?: integer }
---@param s cistern.Sample
---@return integer min
---@return integer floor
---@return integer ceiling
function options.range(settings, s)
  local ceiling = math.min(settings.max or s.limit, s.limit or math.huge)
  local min = math.min(settings.min or (s.configured or s).min, ceiling)
  return min, math.max(min, 1), ceiling
end

---The bounds that ready-made policies were given, from which a calendar knows what to warm up.
---@type table<function, { min?: integer, max?: integer }>
options.bounds = setmetatable({}, { __mode = "k" })

return options
