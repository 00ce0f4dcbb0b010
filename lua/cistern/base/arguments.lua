-- Checking what callers pass. A wrong type is a programming mistake and raises; a wrong key is a failure.
local core = require "cistern.core"
local fail = require "cistern.base.fail"

local arguments = {}

---Raises, at the caller of the function that calls this, unless `value` has the type.
---@param value any
---@param wanted type
---@param what string
function arguments.expect(value, wanted, what)
  if type(value) ~= wanted then
    error(("%s must be a %s, not %s"):format(what, wanted, value == nil and "nil" or "a " .. type(value)), 3)
  end
end

---The greatest index of a list, which `#` may miss if there is a hole.
---@param list table
---@return number
function arguments.last_index(list)
  local last = #list
  for key in pairs(list) do
    last = type(key) == "number" and key > last and key or last
  end
  return last
end

---Refuses a key that is not in `names`, and suggests the nearest that is.
---@param options table
---@param names string[]
---@param what string what the options are for
---@return true? ok
---@return string? message
---@return string? code
---@return table? details
function arguments.known(options, names, what)
  for key in pairs(options) do
    local found = false
    for i = 1, #names do
      found = found or names[i] == key
    end
    if not found then
      local name = tostring(key)
      return fail(
        "invalid",
        "unknown %s option '%s': did you mean '%s'?",
        what,
        name,
        core.nearest(name, names)
      )
    end
  end
  return true
end

return arguments
