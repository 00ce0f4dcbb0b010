-- The part of `cistern check` that runs inside a script's sandbox, before the script. It watches what the script
-- looks for in a sample and does not find. A real pool never loads it.
--
-- Its answers are lines, with tabs between their words.
local shape = require "cistern.policy.shape"

local concat, sort = table.concat, table.sort
local error, getmetatable, ipairs, next, pairs, pcall = error, getmetatable, ipairs, next, pairs, pcall
local setmetatable, type = setmetatable, type

local PAGE = 500 -- windows in one answer

local function line_of(words)
  for i, word in ipairs(words) do
    words[i] = ("%s"):format(word):gsub("%c", " ")
  end
  return concat(words, "\t")
end

-- The script's line that has led here, through any of the library's functions.
local function script_line()
  for level = 3, 16 do
    local _, place = pcall(error, "", level)
    local line = ("%s"):format(place):match "^policy:(%d+)"
    if line then
      return line
    end
  end
  return 0
end

local function nature_of(w, calendar, script)
  local is_own = type(calendar.default) ~= "function" or w.replaces_default
  return w.use and "use" or is_own and calendar.policy == script and "fixed" or "varies"
end

-- Two occurrences of each window from the one at `first` on, as cistern.check.agenda reads them.
local function list_windows(calendars, script, time, first)
  local occurrence, lines, number = require("cistern.policy.window").occurrence, {}, 0
  for calendar in pairs(calendars) do
    for position = math.max(1, first - number), math.min(#calendar, first + PAGE - 1 - number) do
      local w = calendar[position]
      local one = occurrence(w, time - w.cool_down)
      local nature = nature_of(w, calendar, script)
      local second = one and occurrence(w, one.to)
      for _, at in ipairs { one, second } do
        local warm_from, cool_until = at.from - w.warm_up, at.to + w.cool_down
        lines[#lines + 1] = line_of {
          number + position,
          number,
          warm_from,
          at.from,
          at.to,
          cool_until,
          w.rarity,
          nature,
          w.name,
        }
      end
    end
    number = number + #calendar
  end
  lines[#lines + 1] = first + PAGE <= number and "more\t" .. first + PAGE or nil
  return concat(lines, "\n")
end

---@param questions table to which it adds its own
---@param calendars table<cistern.Calendar, boolean>
---@param G table the script's globals
---@return fun(s: cistern.Sample) watch
return function(questions, calendars, G)
  local news, told, metatables, shapes = {}, {}, {}, {}

  local function tell(...)
    local line = line_of { ... }
    news[#news + 1], told[line] = not told[line] and line or nil, true
  end

  local function note_absent(of, key)
    local problem = shape.misread(of, key)
    if problem then
      tell("misread", script_line(), problem)
    elseif of == shape.of.params then
      tell("param", tostring(key))
    elseif type(key) == "string" and (of.each == shape.of.client or of.each == shape.of.kind) then
      tell("name", key)
    end
  end

  local function watch(value, of)
    if not metatables[of] then
      metatables[of] = {
        __index = function(_, key)
          note_absent(of, key)
        end,
      }
      shapes[metatables[of]] = of
    end
    for key, part in next, value do
      local inner = type(part) == "table" and (of.each or of.fields and of.fields[key])
      if type(inner) == "table" then
        watch(part, inner)
      end
    end
    setmetatable(value, metatables[of])
  end

  -- LuaJIT's would not look through the metatable.
  function G.ipairs(list)
    if type(list) ~= "table" and type(list) ~= "string" then
      error(("bad argument #1 to 'ipairs' (table expected, got %s)"):format(type(list)), 2)
    elseif shapes[getmetatable(list)] then
      note_absent(shapes[getmetatable(list)], 1)
    end
    return ipairs(list)
  end

  -- Lua's own order differs from one process to the next, and a check must not.
  function G.pairs(map)
    if type(map) ~= "table" then
      error(("bad argument #1 to 'pairs' (table expected, got %s)"):format(type(map)), 2)
    end
    local of, names, at = shapes[getmetatable(map)], {}, 0
    if not (of and of.each) then
      return pairs(map)
    end
    for name in next, map do
      if type(name) ~= "string" then
        return pairs(map)
      end
      names[#names + 1] = name
    end
    sort(names)
    return function()
      repeat
        at = at + 1
      until not names[at] or rawget(map, names[at]) ~= nil
      return names[at], names[at] and map[names[at]]
    end
  end

  local time = G.os.time
  function G.os.time(fields)
    local result = time(fields)
    if fields and result then
      tell("time", result)
    end
    return result
  end

  function questions.news()
    local answer = concat(news, "\n")
    news = {}
    return answer
  end

  function questions.occurrences(script, now, first)
    return list_windows(calendars, script, now, first)
  end

  return function(s)
    watch(s, shape.of.sample)
  end
end
