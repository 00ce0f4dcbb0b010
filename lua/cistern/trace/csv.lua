-- Cuts delimited text into rows of cells, and finds the separator.
local exceptions = require "cistern.base.exceptions"

local throw = exceptions.throw

local csv = {}

---@class cistern.trace.Row
---@field line integer where it starts in the file
---@field [integer] string its cells, trimmed; empty ones at the end are dropped

local SEPARATORS = { "\t", ";", "|", "," } -- a comma is last, as it also occurs inside numbers and dates
local SAMPLE_BYTES = 16384
local MAX_COLUMNS = 1024

local function trim(text)
  local first = text:find("%S")
  return first and text:match("^.*%S", first) or ""
end

-- Returns the text between the quote at `open` and its partner, and the position after that.
local function quoted(text, open)
  local close = text:find('"', open + 1, true)
  while close and text:byte(close + 1) == 34 do
    close = text:find('"', close + 2, true)
  end
  if close then
    return text:sub(open + 1, close - 1):gsub('""', '"'), close + 1
  end
end

-- Judged by the end of the file, which is data whatever the title and the header hold.
local function find_separator(text)
  local tail = text:sub(-SAMPLE_BYTES):gsub('"[^"\n]*"', "0")
  local lines, holding = 0, {}
  for line in tail:gmatch("[^\n]+") do
    if line:find("%d") then
      lines = lines + 1
      line = trim(line)
      for _, separator in ipairs(SEPARATORS) do
        holding[separator] = (holding[separator] or 0) + (line:find(separator, 1, true) and 1 or 0)
      end
    end
  end
  local best = ","
  for _, separator in ipairs(SEPARATORS) do
    if lines > 0 and holding[separator] * 2 > lines then
      return separator
    elseif lines > 0 and holding[separator] > holding[best] then
      best = separator
    end
  end
  return best
end

---Blank rows and `#` comments are left out.
---@param text string
---@param max_rows integer
---@return cistern.trace.Row[] rows
---@return string separator
function csv.rows(text, max_rows)
  text = text:gsub("^\239\187\191", ""):gsub("\r\n?", "\n"):gsub("\194\160", " "):gsub("\226\128\175", " ")
    .. "\n"
  if not text:find "[\t;|,]" then -- as awk prints them: the last word is the count
    text = text:gsub(" ([^ \n]+) *\n", "\t%1\n")
  end
  local separator = find_separator(text)
  local cell_end = "[\n" .. separator .. "]"
  local rows, row, line, at = {}, { line = 1 }, 1, 1

  while at <= #text do
    local cell, open = "", text:match('^ *()"', at)
    if open then
      local inside, after = quoted(text, open)
      if not inside then
        throw("line %d: a quote is opened and never closed", line)
      end
      cell, at, line = inside, after, line + select(2, inside:gsub("\n", ""))
    end
    local stop = text:find(cell_end, at)
    row[#row + 1] = trim(cell .. text:sub(at, stop - 1))
    if #row > MAX_COLUMNS then
      throw("line %d: more than %d columns", line, MAX_COLUMNS)
    end
    if text:byte(stop) == 10 then
      while row[#row] == "" do
        row[#row] = nil
      end
      if row[1] and (not row[1]:find("^#") or row[1]:find("^#[%u/0]+[!?]$")) then -- #REF! is no comment
        rows[#rows + 1] = row
      end
      if #rows > max_rows or line > 3 * max_rows then -- blank rows cost time too
        throw("line %d: more than %d rows; export a coarser step", line, max_rows)
      end
      line = line + 1
      row = { line = line }
    end
    at = stop + 1
  end
  return rows, separator
end

return csv
