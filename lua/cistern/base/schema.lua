-- Declaring and checking options. A schema is a table with a reader for each option:
--
--   local CLOSE = { timeout = schema.duration, now = schema.boolean }
--   local options, message, code, details = schema.read(CLOSE, given, "close")
local fail = require "cistern.base.fail"
local host = require "cistern.base.host"
local tables = require "cistern.base.tables"

---Gives the value to use for an option, or nil and a message.
---@alias cistern.Reader fun(name: string, value: any): any, string?

local schema = {}

local SCALARS = { ["nil"] = true, boolean = true, number = true }

---A user's value, for a message. Text that could hold a password is left out.
---@param value any
---@return string
function schema.show(value)
  if type(value) == "string" then
    return (value:find "[@=]" or value:find "://") and "a string (not shown)" or ("%q"):format(value)
  end
  return SCALARS[type(value)] and tostring(value) or "a " .. type(value)
end

---@param wanted string follows "must be"
---@param accepts fun(value: any): any
---@param convert? fun(value: any): any, string? for a value that was accepted; it may still refuse it
---@return cistern.Reader
function schema.where(wanted, accepts, convert)
  return function(name, value)
    if not accepts(value) then
      return nil, ("%s must be %s, not %s"):format(name, wanted, schema.show(value))
    elseif convert then
      return convert(value)
    end
    return value
  end
end

---@param kind type
---@param wanted? string
---@param convert? fun(value: any): any, string?
---@return cistern.Reader
function schema.of_type(kind, wanted, convert)
  return schema.where(wanted or ("a " .. kind), function(value)
    return type(value) == kind
  end, convert)
end

schema.boolean = schema.of_type("boolean", "true or false")
schema.string = schema.of_type "string"
schema.table = schema.of_type "table"

---A string that C can take.
schema.text = schema.where("a string with no zero byte", function(value)
  return type(value) == "string" and not value:find("\0", 1, true)
end)

---For an option that is checked elsewhere, or that counts only as true or false.
---@type cistern.Reader
function schema.any(_, value)
  return value
end

local function range(kind, low, high)
  return (high and "%s from %.16g to %.16g" or "%s of at least %.16g"):format(kind, low, high)
end

---@param value any
---@param low number
---@param high? number
---@return boolean
function schema.is_within(value, low, high)
  return type(value) == "number" and value >= low and value <= (high or math.huge)
end

---@param low number
---@param high? number
---@param wanted? string in place of the range
---@return cistern.Reader
function schema.number(low, high, wanted)
  return schema.where(wanted or range("a number", low, high), function(value)
    return schema.is_within(value, low, high)
  end)
end

---@param low number
---@param high? number
---@param wanted? string in place of the range
---@return cistern.Reader
function schema.whole(low, high, wanted)
  return schema.where(wanted or range("a whole number", low, high), function(value)
    return schema.is_within(value, low, high) and value % 1 == 0
  end, math.floor)
end

---@param choices string[]
---@param wanted? string in place of the list
---@return cistern.Reader
function schema.one_of(choices, wanted)
  local allowed = {}
  for _, choice in ipairs(choices) do
    allowed[choice] = true
  end
  return schema.where(wanted or ('one of "%s"'):format(table.concat(choices, '", "')), function(value)
    return allowed[value]
  end)
end

---Seconds, from a number of them or from text such as "250ms".
---@type cistern.Reader
schema.duration = host.duration

---@param low number
---@param high number?
---@param wanted string
---@return cistern.Reader
function schema.duration_within(low, high, wanted)
  return function(name, value)
    local seconds, problem = schema.duration(name, value)
    if seconds and not schema.is_within(seconds, low, high) then
      return nil, ("%s must be %s"):format(name, wanted)
    end
    return seconds, problem
  end
end

---Lets one value, such as `false`, pass by a reader.
---@param special any
---@param read cistern.Reader
---@param meaning? any what it stands for, if not for itself
---@return cistern.Reader
function schema.unless(special, read, meaning)
  return function(name, value)
    if value == special then
      return meaning or special
    end
    return read(name, value)
  end
end

---For a number that a form or a command line gives as text.
---@param read cistern.Reader
---@return cistern.Reader
function schema.from_text(read)
  return function(name, value)
    return read(name, tonumber(value) or value)
  end
end

local function unknown(readers, name, what)
  local nearest = host.nearest(name, tables.keys(readers))
  return what and ("unknown %s option '%s': did you mean '%s'?"):format(what, name, nearest)
    or ('unknown key "%s"; did you mean "%s"?'):format(name, nearest)
end

---The values to use, in a new table. Options that `given` inherits through a metatable count too.
---@param readers table<string, cistern.Reader>
---@param given table
---@param what? string the call that takes the options; none for the keys of a user's file
---@return table? values
---@return string? message
---@return string? code
---@return table? details
function schema.read(readers, given, what)
  if getmetatable(given) then
    given = tables.merge(tables.pick(given, tables.keys(readers)), given)
  end
  local values = {}
  for name, value in pairs(given) do
    local problem
    if readers[name] then
      values[name], problem = readers[name](name, value)
    else
      problem = unknown(readers, tostring(name), what)
    end
    if problem then
      return fail("invalid", "%s", problem)
    end
  end
  return values
end

return schema
