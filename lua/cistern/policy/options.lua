-- The options of the ready-made policies. A mistake raises, so that it is refused when the script loads.
local schema = require "cistern.base.schema"
local tables = require "cistern.base.tables"

local LARGEST = 1e9

local options = {
  count = schema.whole(0, LARGEST, "a whole number of at least 0"),
  size = schema.whole(1, LARGEST, "a whole number of at least 1"),
  fraction = schema.number(0, 1),
  factor = schema.number(1, 100),
  policy = schema.of_type("function", "a policy"),
}

local seconds = schema.number(0, LARGEST, "a number of at least 0")

---@type cistern.Reader
function options.duration(name, value)
  return (type(value) == "string" and schema.duration or seconds)(name, value)
end

---@param what string such as "policy.adaptive"
---@param format string
function options.refuse(what, format, ...)
  error(what .. ": " .. format:format(...), 0)
end

---Returns a checked copy of the named options. Items in the array part are the caller's, if it has `items`.
---@param what string
---@param given any
---@param readers table<string, cistern.Reader>
---@param defaults? table
---@param items? boolean
---@return table
function options.check(what, given, readers, defaults, items)
  if type(given) ~= "table" then
    options.refuse(what, "expected a table, not %s", schema.show(given))
  end
  local named = {}
  for name, value in pairs(given) do
    if type(name) == "string" then
      named[name] = value
    elseif not (items and type(name) == "number") then
      options.refuse(what, "%s has no key", schema.show(value))
    end
  end
  local values, problem = schema.read(readers, named)
  if not values then
    error(what .. ": " .. problem, 0)
  end
  local checked = tables.merge(defaults or {}, values)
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
  local items = {}
  for i = 1, math.ceil(tables.last_index(given)) do
    items[i] = given[i] or options.refuse(what, "item %d is %s", i, tostring(given[i]))
  end
  return items
end

return options
