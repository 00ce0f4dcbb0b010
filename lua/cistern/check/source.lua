-- A script's text as tokens, and laid out again with each branch on a row of its own. Lua tells only which lines
-- have run, so that layout is the one that is run: it shows how far into `a and b and c` a sample got.
local set_of = require("cistern.base.tables").set_of

local source = {}

---@class cistern.check.Token
---@field type "name"|"number"|"string"|"mark" a keyword is a mark
---@field text string a string's is its value
---@field line integer in the file
---@field row integer in the new layout

---@class cistern.check.Source
---@field tokens cistern.check.Token[]
---@field text string in the new layout
---@field lines integer[] for each row, its line in the file
---@field statements { first: integer, last: integer }[] the rows of those that are sure to have code

local KEYWORDS =
  set_of [[and break do else elseif end false for function goto if in local nil not or repeat return
  then true until while]]
local BREAK_AFTER, BREAK_BEFORE = set_of "and or then else do end", set_of "return if elseif end"
local ENDS_STATEMENT = set_of ") ] } ; ... end then else do repeat break true false nil"
local OPENS_STATEMENT = set_of "if elseif return for"
local CLOSES_STATEMENT = set_of "end else local function while repeat until do then break goto"
local ESCAPES = { n = "\n", t = "\t", r = "\r" }

-- These return the type of what starts at `at`, or nothing for a comment, then its last position and its text.
local function long_bracket(text, at)
  local level = text:match("^%[(=*)%[", at)
  if level then
    local first, last = text:find("]" .. level .. "]", at, true)
    return "string", last or #text, text:sub(at + #level + 2, (first or 0) - 1)
  end
end

local function quoted(text, at)
  local quote, last = text:sub(at, at), at - 1
  repeat
    last = text:find("[\\" .. quote .. "]", last + 2) or #text
    local is_closed = text:sub(last, last) ~= "\\"
  until is_closed or last == #text
  return "string",
    last,
    (text:sub(at + 1, last - 1):gsub("\\(.)", function(escaped)
      return ESCAPES[escaped] or escaped
    end))
end

local function scan(text, at)
  if text:find("^%-%-", at) then
    return nil, select(2, long_bracket(text, at + 2)) or (text:find("\n", at, true) or #text + 1) - 1
  elseif text:find("^[\"']", at) then
    return quoted(text, at)
  elseif text:find("^%[=*%[", at) then
    return long_bracket(text, at)
  end
  local word = text:match("^[%a_\128-\255][%w_\128-\255]*", at)
  local number = text:match("^%.?%d[%d.]*[eE][-+]%d+", at) or text:match("^%.?%d[%w.]*", at)
  local found = word or number or text:match("^[=~<>]=", at) or text:match("^%.+", at) or text:sub(at, at)
  return word and not KEYWORDS[word] and "name" or number and "number" or "mark", at + #found - 1, found
end

local function find_statements(tokens)
  local statements, open = {}, nil
  for i, token in ipairs(tokens) do
    local before, mark = tokens[i - 1], token.type == "mark" and token.text
    local follows_one = not before or before.type ~= "mark" or ENDS_STATEMENT[before.text]
    if OPENS_STATEMENT[mark] or token.type == "name" and follows_one then
      open = { first = token.row, last = token.row }
      statements[#statements + 1] = open
    elseif CLOSES_STATEMENT[mark] then
      if open and (mark == "function" and not follows_one or before.text == "true" and mark == "then") then
        statements[#statements] = nil -- a function is made on its last line, and a constant is not tested
      end
      open = nil
    elseif open then
      open.last = token.row
    end
  end
  return statements
end

---@param text string of a script that is known to compile
---@return cistern.check.Source
function source.read(text)
  text =
    text:gsub("^\239\187\191", ""):gsub("\r\n", "\n"):gsub("\n\r", "\n"):gsub("\r", "\n"):gsub("^#[^\n]*", "")
  local tokens, pieces, lines, line = {}, {}, { 1 }, 1
  local function add(piece)
    pieces[#pieces + 1] = piece
    for _ in piece:gmatch "\n" do
      line = line + 1
      lines[#lines + 1] = line
    end
  end
  local done, at, wants_break = 0, text:find "%S", false
  while at do
    local token_type, last, value = scan(text, at)
    add(text:sub(done + 1, at - 1))
    if token_type then
      local mark, before = token_type == "mark" and value, tokens[#tokens]
      if (wants_break or BREAK_BEFORE[mark]) and before and before.row == #lines then
        pieces[#pieces + 1], lines[#lines + 1] = "\n", line
      end
      tokens[#tokens + 1] = { type = token_type, text = value, line = line, row = #lines }
      wants_break = BREAK_AFTER[mark]
    end
    add(text:sub(at, last))
    done, at = last, text:find("%S", last + 1)
  end
  return { tokens = tokens, text = table.concat(pieces), lines = lines, statements = find_statements(tokens) }
end

---Whether the token at this position is this keyword or sign.
---@param tokens cistern.check.Token[]
---@param at integer
---@param ... string any of these
---@return boolean
function source.is(tokens, at, ...)
  local token = tokens[at]
  for i = 1, token and token.type == "mark" and select("#", ...) or 0 do
    if token.text == select(i, ...) then
      return true
    end
  end
  return false
end

local NEWER =
  set_of [[// << >> & | ~ math.tointeger math.type math.maxinteger math.mininteger math.ult string.pack
  string.unpack string.packsize]]

---The first use of each operator and function that only Lua 5.4 has.
---@param tokens cistern.check.Token[]
---@return { line: integer, text: string }[]
function source.beyond_luajit(tokens)
  local found, seen = {}, {}
  for at, token in ipairs(tokens) do
    local text = token.type == "name"
        and source.is(tokens, at + 1, ".")
        and token.text .. "." .. tokens[at + 2].text
      or token.type == "mark" and token.text:rep(source.is(tokens, at + 1, token.text) and 2 or 1)
    if text and NEWER[text] and not seen[text] then
      found[#found + 1], seen[text] = { line = token.line, text = text }, true
    end
  end
  return found
end

---The lines with a statement that has not run.
---@param script cistern.check.Source
---@param reached table<integer, any> by row
---@return integer[]
function source.unreached(script, reached)
  local lines = {}
  for _, statement in ipairs(script.statements) do
    local has_run, line = false, script.lines[statement.first]
    for row = statement.first, statement.last do
      has_run = has_run or reached[row] ~= nil
    end
    if not has_run and lines[#lines] ~= line then
      lines[#lines + 1] = line
    end
  end
  return lines
end

return source
