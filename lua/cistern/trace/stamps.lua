-- Finds where the lines of an access log hold their time. A time counts only as a whole field, so one inside a
-- URL or a user agent does not.
local stamps = {}

-- $time_local, $time_iso8601, $msec, and Unix time in seconds or milliseconds, the likeliest first.
-- The captures are the minute, the second and the offset; or Unix time.
local SHAPES = {
  "(%d%d\\?/%a%a%a\\?/%d%d%d%d:%d%d:%d%d):([0-6]%d) ([+-]%d%d%d%d)",
  "(%d%d%d%d%-%d%d%-%d%d[T ]%d%d:%d%d):([0-6]%d)[.,%d]*([+-]%d%d:?%d%d)",
  "(%d%d%d%d%-%d%d%-%d%d[T ]%d%d:%d%d):([0-6]%d)[.,%d]*(Z)",
  "([12]%d%d%d%d%d%d%d%d%d)%.%d+",
  "([12]%d%d%d%d%d%d%d%d%d)%d?%d?%d?%f[%D]",
}
local MAX_QUOTES = 60

local function literal(text)
  return (text:gsub("%p", "%%%0"))
end

local function is_time_key(key)
  key = key:lower()
  return key:find "time" or key:find "date" or key:find "msec" or key:find "%f[%a]ts?%f[%A]"
end

-- Each returns the pattern that leads to the field that follows `before`, and how unlikely it is to be the time.
-- A key's quotes cannot occur inside a JSON string.
local function json_lead(before, bare_number)
  local key, opening = before:sub(-80):match '[{,]%s*"([^"\\]+)"%s*:%s*("?%[?)$'
  if key and (is_time_key(key) or not bare_number) then
    return '^[^\n]-"' .. literal(key) .. '" *: *' .. literal(opening), is_time_key(key) and 0 or 20
  end
end

local function past_quotes(field)
  local quotes = select(2, field:gsub('"', ""))
  return quotes % 2 == 0 and quotes <= MAX_QUOTES and ('[^"\n]*"'):rep(quotes) .. '[^"\n]-' or nil
end

-- A log_format may part its fields with anything, but a URL has times after its own marks.
local function loose_lead(before, bare_number)
  local mark = not bare_number and before:sub(-1):match "[^%w%s=/?&.%%]"
  local path = mark and not before:sub(-2):find "^=" and past_quotes(before:sub(1, -2))
  return path and "^" .. path .. literal(mark) or nil, 30
end

local function text_lead(before, bare_number)
  local tail = ("\n" .. before):sub(-80)
  local boundary, key, opening = tail:match '([%s|,;])([%a_@][%w_]*[=:])("?%[?)$'
  if not boundary then
    key, boundary, opening = "", tail:match '([%s|,;])("?%[?)$'
  end
  if not boundary or bare_number and boundary ~= "\n" and not is_time_key(key) then
    return nil
  end
  local path = past_quotes(before:sub(1, #before - #key - #opening))
  if not path then
    return nil
  end
  path = boundary == "\n" and "" or path .. literal(boundary)
  local doubt = key ~= "" and not is_time_key(key) and 20 or key == "" and opening:find '"' and 10 or 0
  return "^" .. path .. literal(key .. opening), doubt
end

-- Calls `found` with the pattern and the rank of each field of the line that is a time.
local function each_field(line, found)
  local lead_of = line:find '^%s*{%s*"' and json_lead or text_lead
  for rank, shape in ipairs(SHAPES) do
    local from, to = line:find(shape)
    for _ = 1, 8 do
      if not from then
        break
      end
      local before, bare_number = line:sub(1, from - 1), rank == #SHAPES
      local lead, doubt = lead_of(before, bare_number)
      if not lead and lead_of == text_lead then
        lead, doubt = loose_lead(before, bare_number)
      end
      local is_whole = not line:find('^[^%s%]"|,;}]', to + 1)
      if lead and (is_whole or not bare_number and not line:find("^[%w.]", to + 1)) then
        found(lead .. shape, doubt + rank + (is_whole and 0 or 30))
      end
      from, to = line:find(shape, to + 1)
    end
  end
end

---@param lines string[]
---@return string? pattern for the time of most of them, which starts at a line's start and stays within the line
---@return boolean? sure false if the field could be any text that a client sent
function stamps.locate(lines)
  local found, by_pattern, most = {}, {}, 0
  for _, line in ipairs(lines) do
    each_field(line, function(pattern, rank)
      local field = by_pattern[pattern] or { pattern = pattern, rank = rank, lines = 0 }
      found[#found + 1], by_pattern[pattern] = field.lines == 0 and field or nil, field
      field.lines = field.lines + (field.line == line and field.lines > 0 and 0 or 1)
      field.line, most = line, math.max(most, field.lines)
    end)
  end
  local best
  for _, field in ipairs(found) do
    best = field.lines >= 0.9 * most and (not best or field.rank < best.rank) and field or best
  end
  return best and best.pattern, best and best.rank < 10
end

return stamps
