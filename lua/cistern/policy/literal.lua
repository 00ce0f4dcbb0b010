-- Writes plain values as a Lua table constructor, which is how they cross into the sandbox. Keys are sorted, so that
-- equal tables give equal texts.
local DEEPEST, LONGEST = 16, 256 * 1024

local SPECIAL = { [math.huge] = "1/0", [-math.huge] = "-1/0" }

local function scalar(value)
  if type(value) == "string" then
    return ("%q"):format(value)
  elseif type(value) == "boolean" then
    return tostring(value)
  elseif value ~= value then
    return "0/0"
  end
  local short = tostring(value)
  if value % 1 == 0 and value > -1e9 and value < 1e9 and not short:find(",", 1, true) then
    return short
  end
  return SPECIAL[value] or (tonumber(short) == value and short or ("%.17g"):format(value)):gsub(",", ".")
end

local PLAIN = { string = true, number = true, boolean = true }

---@param root table
---@param name? string what to call it in a message
---@return string? text
---@return string? message
return function(root, name)
  local parts, length = {}, 0
  local function add(text)
    parts[#parts + 1], length = text, length + #text
  end

  local function write(value, path, depth)
    if length > LONGEST then
      return
    elseif PLAIN[type(value)] then
      return add((scalar(value)))
    elseif type(value) ~= "table" then
      return ("%s is a %s; only strings, numbers, booleans and tables can reach a policy"):format(
        path,
        type(value)
      )
    elseif depth > DEEPEST then
      return ("%s is nested more than %d deep, or contains itself"):format(path, DEEPEST)
    end
    local texts, keys = {}, {}
    for key in pairs(value) do
      if not PLAIN[type(key)] then
        return ("%s has a key that is a %s"):format(path, type(key))
      elseif #texts > LONGEST / 4 then -- these are too long already
        break
      end
      local text = scalar(key)
      texts[#texts + 1], keys[text] = text, key
    end
    table.sort(texts)
    add("{")
    for _, text in ipairs(texts) do
      local key = keys[text]
      local item = value[key]
      if PLAIN[type(item)] then
        add("[" .. text .. "]=" .. scalar(item) .. ",")
      else
        add("[" .. text .. "]=")
        local problem = write(item, path .. "." .. tostring(key), depth + 1)
        if problem then
          return problem
        end
        add(",")
      end
    end
    add("}")
  end

  name = name or "the table"
  local problem = write(root, name, 1) or length > LONGEST and name .. " is larger than 256 kB"
  if problem then
    return nil, problem
  end
  return table.concat(parts)
end
