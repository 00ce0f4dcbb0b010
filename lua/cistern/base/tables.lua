-- What Lua's own `table` lacks.
local tables = {}

---@generic T: table
---@param from T
---@return T
function tables.copy(from)
  local copy = {}
  for key, value in pairs(from) do
    copy[key] = value
  end
  return copy
end

---A new table with the fields of both, in which those of `over` win.
---@param under table
---@param over table
---@return table
function tables.merge(under, over)
  local merged = tables.copy(under)
  for key, value in pairs(over) do
    merged[key] = value
  end
  return merged
end

---A new table with only these fields.
---@param from table
---@param keys string[]
---@return table
function tables.pick(from, keys)
  local picked = {}
  for _, key in ipairs(keys) do
    picked[key] = from[key]
  end
  return picked
end

---@generic A, B
---@param list A[]
---@param convert fun(item: A): B
---@return B[]
function tables.map(list, convert)
  local converted = {}
  for index, item in ipairs(list) do
    converted[index] = convert(item)
  end
  return converted
end

---@param map table<string, any>
---@return string[] keys sorted
function tables.keys(map)
  local keys = {}
  for key in pairs(map) do
    keys[#keys + 1] = key
  end
  table.sort(keys)
  return keys
end

---@generic T
---@param map table<string, T>
---@return T[] values in the order of their keys
function tables.values(map)
  return tables.map(tables.keys(map), function(key)
    return map[key]
  end)
end

---@param numbers number[]
---@param share number above 0
---@return number? least the least that so many of them do not exceed
function tables.quantile(numbers, share)
  local sorted = tables.copy(numbers)
  table.sort(sorted)
  return sorted[math.ceil(#sorted * share)]
end

---Adds an item to a list, and takes out the least if it then has too many.
---@generic T
---@param list T[]
---@param item T
---@param most integer
---@param size_of fun(item: T): number
function tables.keep_greatest(list, item, most, size_of)
  list[#list + 1] = item
  if #list > most then
    local least = #list
    for i, other in ipairs(list) do
      least = size_of(other) < size_of(list[least]) and i or least
    end
    table.remove(list, least)
  end
end

---The first of NAME, NAME-2, NAME-3... that is not a key of `map`.
---@param map table<string, any>
---@param name string
---@return string
function tables.free_key(map, name)
  local key, number = name, 1
  while map[key] do
    number = number + 1
    key = name .. "-" .. number
  end
  return key
end

---The greatest index of a list, which `#` may miss if there is a hole.
---@param list table
---@return number
function tables.last_index(list)
  local last = #list
  for key in pairs(list) do
    last = type(key) == "number" and key > last and key or last
  end
  return last
end

---@param words string parted by white space
---@return table<string, true>
function tables.set_of(words)
  local set = {}
  for word in words:gmatch "%S+" do
    set[word] = true
  end
  return set
end

return tables
