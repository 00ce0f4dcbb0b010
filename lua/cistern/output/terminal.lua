-- Text for a terminal: made harmless, cut to a width, and lined up in columns.
local tables = require "cistern.base.tables"
local unicode = require "cistern.output.unicode"

local terminal = {}

local CHARACTER = "[^\128-\191][\128-\191]*"

---Control characters could steer the terminal, and direction marks could reorder a line.
---@param text any
---@return string
function terminal.printable(text)
  text = unicode.valid(tostring(text)):gsub("[\t\r\n]%s*", " "):gsub("[%z\1-\31\127]", unicode.hex)
  for _, pattern in ipairs { "\194[\128-\159]", "\226\128[\168-\174]", "\226\129[\166-\169]" } do
    text = text:gsub(pattern, unicode.hex)
  end
  return text
end

-- Near enough: East Asian scripts and emoji take two columns.
local function width_of(character)
  return (character:find "^[\227-\237]" or character:find "^\239[\188\189]" or #character == 4) and 2 or 1
end

---@param text string
---@param most number columns
---@return string text which ends in an ellipsis if it was too wide
---@return integer width
function terminal.cut(text, most)
  local used, kept = 0, 0
  for character in text:gmatch(CHARACTER) do
    used = used + width_of(character)
    if used > most then
      return terminal.cut(text:sub(1, kept) .. "…", most)
    end
    kept = kept + (used < most and #character or 0)
  end
  return text, used
end

---Breaks printable text at its spaces. A word that is wider than `most` has a line to itself.
---@param text string
---@param most number
---@return string[]
function terminal.wrap(text, most)
  local lines, used = {}, 0
  for word in text:gmatch "[^ ]+" do
    local _, width = terminal.cut(word, math.huge)
    if lines[1] and used + 1 + width <= most then
      lines[#lines], used = lines[#lines] .. " " .. word, used + 1 + width
    else
      lines[#lines + 1], used = word, width
    end
  end
  return lines
end

---A line for each row. A last column that is aligned to the left takes whatever room it needs.
---@param rows any[][]
---@param alignment string "<" or ">" for each column; the last one goes for the rest
---@param widest? integer the width to which other columns are cut
---@return string[]
function terminal.columns(rows, alignment, widest)
  local widths = {}
  widest = widest or math.huge
  rows = tables.map(rows, function(row)
    return tables.map(row, terminal.printable)
  end)
  for _, row in ipairs(rows) do
    for column, cell in ipairs(row) do
      widths[column] = math.max(widths[column] or 0, select(2, terminal.cut(cell, widest)))
    end
  end
  return tables.map(rows, function(row)
    for column, cell in ipairs(row) do
      local shown, used = terminal.cut(cell, widest)
      local padding, side = (" "):rep(widths[column] - used), math.min(column, #alignment)
      row[column] = alignment:sub(side, side) == ">" and padding .. shown
        or column == #widths and cell
        or shown .. padding
    end
    return (table.concat(row, "  "):gsub(" +$", ""))
  end)
end

return terminal
