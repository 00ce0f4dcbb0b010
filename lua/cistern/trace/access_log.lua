-- Reads an access log, in which each line is a request. It holds one block of the file at a time.
local exceptions = require "cistern.base.exceptions"
local stamps = require "cistern.trace.stamps"
local tables = require "cistern.base.tables"
local tally = require "cistern.trace.tally"
local times = require "cistern.trace.times"

local throw = exceptions.throw
local find, match, sub = string.find, string.match, string.sub

local access_log = {}

local LONGEST = 65536 -- of a line that spans blocks; the rest of it is dropped
local CACHED_MINUTES = 20000
local COUNT_HEADERS = { count = true, requests = true, hits = true, value = true }
local METHODS = tables.set_of "GET POST PUT PATCH DELETE HEAD OPTIONS"
local STATUSES =
  tables.set_of "200 201 202 204 206 301 302 303 304 307 400 401 403 404 429 499 500 502 503 504"

local function has_field(line, shape, set)
  for word in line:gmatch("%f[%w.+/-]" .. shape .. "%f[^%w.:/-]") do
    if set[word] then
      return true
    end
  end
  return false
end

local function has_request_line(line)
  return find(line, "%f[%u]%u%u%u+ %S+ HTTP\\?/%d") or find(line, "%S %[%d%d/%a%a%a/[%d:]+ [+-]%d+%] ")
end

local function is_request(line)
  if has_request_line(line) then
    return true
  end
  local method, status = has_field(line, "%u+", METHODS), has_field(line, "%d%d%d", STATUSES)
  local path, address = find(line, '[%s"|,;=]\\?/'), find(line, "%f[%d]%d+%.%d+%.%d+%.%d+")
  local unlike_table = find(line, '^%s*{%s*"') or not find(line, "[,;|\t]") and find(line, "%S +%S")
  return (method and path or status and (method or path or address or unlike_table)) and true or false
end

-- A busy log that was begun on the hour has many lines in its first second, so one minute alone shows nothing.
local function steps_by_minutes(pattern, ...)
  local first, has_another, count = nil, false, 0
  for _, lines in ipairs { ... } do
    for _, line in ipairs(lines) do
      local stamp, second = match(line, pattern)
      if stamp and tonumber(second or stamp) % 60 ~= 0 then
        return false
      elseif stamp then
        first, count = first or stamp, count + 1
        has_another = has_another or stamp ~= first
      end
    end
  end
  return has_another or count < 2
end

---A table of counts can name methods and statuses too, but it has a header, or times that step by whole minutes.
---@param sample string[] the first lines
---@param later string[] some from further on
---@return boolean
function access_log.recognizes(sample, later)
  local pattern = stamps.locate(sample)
  if not pattern then
    return false
  end
  local timed, requests, certain = 0, 0, 0
  for _, line in ipairs(sample) do
    if match(line, pattern) then
      timed = timed + 1
      requests, certain =
        requests + (is_request(line) and 1 or 0), certain + (has_request_line(line) and 1 or 0)
    elseif timed == 0 and find(line, "^[^,;|\t]*[,;|\t]") and not find(line, "%d%d:%d%d") then
      requests = -math.huge
      if has_field(line:lower():gsub("_", " "), "%a+", COUNT_HEADERS) then
        return false
      end
    end
    if find(line, '"count"%s*:') or find(line, '"requests"%s*:') then
      return false
    end
  end
  return certain * 2 > timed or requests * 2 > timed and not steps_by_minutes(pattern, sample, later)
end

-- Gives each line as a text and its bounds there. Making a string of each is slow, above all in LuaJIT, whose
-- hash samples too few bytes to tell a log's lines apart.
local function each_line(block, more, visit)
  local only_returns = find(block, "\r", 1, true) and not find(block, "\n", 1, true)
  local rest = ""
  while block do
    local text, from = rest .. (only_returns and block:gsub("\r", "\n") or block), 1
    local stop = find(text, "\n", 1, true)
    while stop do
      visit(text, from, stop - 1)
      from, stop = stop + 1, find(text, "\n", stop + 1, true)
    end
    rest, block = sub(text, from, from + LONGEST), more()
  end
  visit(rest, 1, #rest)
end

-- Returns a function from a pattern's captures to Unix time, which parses each minute once.
local function time_reader()
  local minutes, cached = {}, 0
  return function(stamp, second, offset)
    if not second then
      return tonumber(stamp)
    end
    local key = stamp .. offset
    if minutes[key] == nil then
      if cached == CACHED_MINUTES then
        minutes, cached = {}, 0
      end
      minutes[key], cached = times.parse(key, "ymd") or false, cached + 1
    end
    return minutes[key] and minutes[key] + tonumber(second)
  end
end

---@param sample string[] the first lines
---@param head string the first block
---@param more fun(): string? the next block
---@param options cistern.TraceOptions
---@param note cistern.trace.Note
---@return cistern.Trace
function access_log.read(sample, head, more, options, note)
  local pattern = stamps.locate(sample)
    or throw "line 1: no line has a $time_local, $time_iso8601 or $msec, so this is not an access log"
  if options.series or options.column then
    throw "an access log has no series or columns; choose its lines with grep, and pass --trace -"
  end
  local counts, time_of = tally.new(options.step), time_reader()
  local number, requests, skipped, first_skipped = 0, 0, 0, nil
  local run, time, last_stamp, last_second, last_offset = 0, nil, nil, nil, nil

  -- Logs that were joined may differ in format.
  local function relocate(line)
    if find(line, "\31\139\8", 1, true) then
      throw("line %d: a compressed file starts here; join logs with `zcat -f` in place of `cat`", number)
    end
    line = sub(line, 1, 8192)
    local other, sure = stamps.locate { line }
    if other and sure and is_request(line) then
      pattern = other
      return match(line, other)
    end
  end

  each_line(head, more, function(text, from, to)
    number = number + 1
    local stamp, second, offset = match(text, pattern, from)
    if not stamp then
      stamp, second, offset = relocate(sub(text, from, to))
    end
    if stamp ~= last_stamp or second ~= last_second or offset ~= last_offset then
      if time then
        counts:add(time, run)
      end
      run, time, last_stamp, last_second, last_offset =
        0, stamp and time_of(stamp, second, offset), stamp, second, offset
    end
    if time then
      run, requests = run + 1, requests + 1
    elseif find(text, "^[ \t\r]*%S", from) then
      skipped, first_skipped = skipped + 1, first_skipped or number
    end
  end)
  if time then
    counts:add(time, run)
  end

  if skipped >= requests then
    local message = "line %d: %d of %d lines have no time, as this one; keep only the access log's lines"
    throw(message, first_skipped or 1, skipped, skipped + requests)
  elseif skipped > 0 then
    note("lines with no time were left out (%d, the first is line %d)", skipped, first_skipped)
  end
  local trace = counts:trace(note)
  note("each line of the access log was read as one request, and counted in steps of %d s", trace.step)
  return trace
end

return access_log
