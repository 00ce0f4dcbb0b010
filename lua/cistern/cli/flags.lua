-- Declares a command's flags to argparse, with a reader from base/schema.lua to check each.
local schema = require "cistern.base.schema"

local flags = {}

local function read_pair(flag, text)
  local name, value = text:match("^([%a_][%w_]*)=(.*)$")
  return name and { name = name, value = value }, ("%s takes NAME=VALUE, not '%s'"):format(flag, text)
end

---Functions that each declare one kind of flag, from its name and its help, and return argparse's option.
---@param parser table
---@return table<"text"|"number"|"whole"|"duration"|"pairs", fun(flag: string, help: string, ...): table>
function flags.of(parser)
  local declare = {}
  function declare.text(flag, help, placeholder, read)
    local option = parser:option(flag, help):argname(placeholder)
    return not read and option or option:convert(function(text)
      return read(flag, text)
    end)
  end
  function declare.number(flag, help, low, high)
    return declare.text(flag, help, "X", schema.from_text(schema.number(low, high)))
  end
  function declare.whole(flag, help, low, high)
    return declare.text(flag, help, "N", schema.from_text(schema.whole(low, high)))
  end
  function declare.duration(flag, help, low, high, wanted)
    return declare.text(flag, help, "TIME", schema.duration_within(low or 0, high, wanted))
  end
  function declare.pairs(flag, help)
    return declare.text(flag, help, "NAME=VALUE", read_pair):count "*"
  end
  return declare
end

---Turns the pairs of `--param` into a script's parameters.
---@param list { name: string, value: string }[]
---@return table
function flags.params(list)
  local params = {}
  for _, param in ipairs(list) do
    local number = tonumber(param.value)
    params[param.name] = number and math.abs(number) < math.huge and number or param.value
    if param.value == "true" or param.value == "false" then
      params[param.name] = param.value == "true"
    end
  end
  return params
end

return flags
