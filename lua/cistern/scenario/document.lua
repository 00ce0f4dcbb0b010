-- Reads a file of Lua data without running it: `local` values, tables, arithmetic, and one `return`. So it can do no
-- I/O and cannot loop, and each table knows the line of each of its fields.

local exceptions = require "cistern.base.exceptions"
local files = require "cistern.base.files"
local schema = require "cistern.base.schema"
local terminal = require "cistern.output.terminal"

local document = {}

---The metatable of each table that was read.
---@class cistern.scenario.Place
---@field path string
---@field line integer of its opening brace
---@field lines table<string|integer, integer> by key
---@field keys (string|integer)[] in the file's order

local MAX_BYTES, DEEPEST, LONGEST_JOIN = 512 * 1024, 50, 1024
local ONLY_DATA = "a scenario is data: it has only `local` values, tables, arithmetic and one `return`"
local CONSTANTS = { ["true"] = { true }, ["false"] = { false }, ["nil"] = {} }
local KEYWORDS =
  " and break do else elseif end for function goto if in local not or repeat return then until while "

-- Each has Lua's priorities, on its left and on its right.
local OPERATORS = {
  [".."] = { 9, 8 },
  ["+"] = {
    10,
    10,
    function(a, b)
      return a + b
    end,
  },
  ["-"] = {
    10,
    10,
    function(a, b)
      return a - b
    end,
  },
  ["*"] = {
    11,
    11,
    function(a, b)
      return a * b
    end,
  },
  ["/"] = {
    11,
    11,
    function(a, b)
      return a / b
    end,
  },
  ["^"] = {
    14,
    13,
    function(a, b)
      return a ^ b
    end,
  },
}
local UNARY = 12

local function fail_at(path, line, format, ...)
  return exceptions.throw("%s", terminal.printable(("%s:%d: %s"):format(path, line, format:format(...))))
end

local function fail(reader, format, ...)
  return fail_at(reader.path, reader.token.line, format, ...)
end

-- A whole number is written alike on both runtimes.
local function tidy(number)
  return math.abs(number) < 2 ^ 53 and number % 1 == 0 and math.floor(number) or number
end

---- Tokens ----

local function long_bracket_end(reader, at, what)
  local equals = reader.text:match("^%[(=*)%[", at)
  if equals then
    local _, last = reader.text:find("]" .. equals .. "]", at, true)
    return last or fail_at(reader.path, reader.line, "this %s never ends", what)
  end
end

local function quote_end(reader, at)
  local stops = "[\\\n" .. reader.text:sub(at, at) .. "]"
  repeat
    at = reader.text:find(stops, at + 1) or #reader.text + 1
    local found = reader.text:sub(at, at)
    if found == "" or found == "\n" then
      fail_at(reader.path, reader.line, "this string never ends")
    end
    at = found == "\\" and at + 1 or at
  until found ~= "\\"
  return at
end

local function take(reader, last)
  local text = reader.text:sub(reader.at, last)
  reader.at, reader.line = last + 1, reader.line + select(2, text:gsub("\n", ""))
  return text
end

local function skip_blanks(reader)
  local text = reader.text
  take(reader, select(2, text:find("^%s*", reader.at)))
  while text:find("^%-%-", reader.at) do
    take(
      reader,
      long_bracket_end(reader, reader.at + 2, "comment") or text:find("\n", reader.at, true) or #text
    )
    take(reader, select(2, text:find("^%s*", reader.at)))
  end
end

local function scan(reader)
  skip_blanks(reader)
  local text, at, token = reader.text, reader.at, { line = reader.line }
  local string_end = text:find("^['\"]", at) and quote_end(reader, at)
    or long_bracket_end(reader, at, "string")
  if string_end then
    local literal = load("return " .. take(reader, string_end), "=", "t", {}) -- one literal, for its escapes
    token.kind, token.text = "value", "a string"
    token.value = literal and literal() or fail_at(reader.path, token.line, "this string has a bad escape")
  elseif text:find("^%.?%d", at) then
    local _, last = text:find("^[%d.]+[eE][+-]%w*", at)
    token.kind, token.text = "value", take(reader, last or select(2, text:find("^[%w_.]+", at)))
    local message = '%s is not a number; a time with a unit goes in quotes, as "10ms" does'
    token.value =
      tidy(tonumber(token.text) or fail_at(reader.path, token.line, message, token.text:sub(1, 40)))
  else
    local word = text:match("^[A-Za-z_][A-Za-z0-9_]*", at)
    token.text =
      take(reader, at - 1 + #(word or text:match("^%.%.", at) or text:match("^.[\128-\191]*", at) or ""))
    token.kind = word and not KEYWORDS:find(" " .. word .. " ", 1, true) and "name" or token.text
  end
  return token
end

local function advance(reader)
  local token = reader.token
  reader.token, reader.following = reader.following or scan(reader), nil
  return token
end

local function accept(reader, kind)
  return reader.token.kind == kind and advance(reader) or nil
end

local function unexpected(reader, wanted)
  local token = reader.token
  local found = token.kind == "" and "the end of the file" or ("'%s'"):format(token.text:sub(1, 40))
  local is_code = token.kind == "("
    or token.kind == ":"
    or token.kind ~= "" and KEYWORDS:find(" " .. token.kind .. " ", 1, true)
  return fail(reader, "expected %s, not %s%s", wanted, found, is_code and "; " .. ONLY_DATA or "")
end

local function expect(reader, kind, wanted)
  return accept(reader, kind) or unexpected(reader, wanted or ("'%s'"):format(kind))
end

---- Values ----

local read_value

local function read_key(reader, depth)
  local key
  if accept(reader, "[") then
    key = read_value(reader, 0, depth)
    if type(key) ~= "string" then
      fail(reader, "a key must be a string, not %s", schema.show(key))
    end
    expect(reader, "]")
  elseif reader.token.kind == "name" then
    reader.following = reader.following or scan(reader)
    key = reader.following.kind == "=" and advance(reader).text or nil
  end
  return key and expect(reader, "=") and key
end

local function read_table(reader, depth)
  local place = { path = reader.path, line = advance(reader).line, lines = {}, keys = {} }
  local result, items = setmetatable({}, place), 0
  while not accept(reader, "}") do
    local line = reader.token.line
    local key = read_key(reader, depth)
    local value = read_value(reader, 0, depth)
    if not key then
      items = items + 1
      key = value ~= nil and items or fail_at(reader.path, line, "a list cannot have nil in it")
    elseif place.lines[key] then
      fail_at(reader.path, line, "%s is given twice, first on line %d", key, place.lines[key])
    end
    result[key], place.lines[key], place.keys[#place.keys + 1] = value, line, value ~= nil and key or nil
    if not (accept(reader, ",") or accept(reader, ";") or reader.token.kind == "}") then
      unexpected(reader, ("',' or the '}' of the table from line %d"):format(place.line))
    end
  end
  return result
end

local function read_name(reader)
  local name = reader.token.text
  local known = CONSTANTS[name] or reader.locals[name]
  local value = (known or fail(
    reader,
    "%s is not defined (text goes in quotes); %s",
    name:sub(1, 40),
    ONLY_DATA
  ))[1]
  advance(reader)
  while accept(reader, ".") do
    if type(value) ~= "table" or value[reader.token.text] == nil then
      fail(reader, "%s has no field %s", name, reader.token.text)
    end
    name = expect(reader, "name", "a name").text
    value = value[name]
  end
  return value
end

local function combine(reader, operator, a, b)
  local calculate = OPERATORS[operator.kind][3]
  for _, operand in ipairs { { a }, { b } } do
    if type(operand[1]) ~= "number" and (calculate or type(operand[1]) ~= "string") then
      fail_at(reader.path, operator.line, "'%s' cannot take %s", operator.kind, schema.show(operand[1]))
    end
  end
  local result = calculate and tidy(calculate(a + 0.0, b)) or a .. b
  if not calculate and #result > LONGEST_JOIN then
    fail_at(reader.path, operator.line, "'..' may make a string of at most %d bytes", LONGEST_JOIN)
  end
  return result
end

local function read_operand(reader, depth)
  local kind = reader.token.kind
  if kind == "value" then
    return advance(reader).value
  elseif kind == "name" then
    return read_name(reader)
  elseif kind == "{" then
    return read_table(reader, depth)
  elseif kind == "-" then
    return combine(reader, advance(reader), 0, read_value(reader, UNARY, depth))
  end
  expect(reader, "(", "a value")
  local value = read_value(reader, 0, depth)
  expect(reader, ")")
  return value
end

function read_value(reader, priority, depth)
  if depth > DEEPEST then
    fail(reader, "this is nested more than %d deep", DEEPEST)
  end
  local value = read_operand(reader, depth + 1)
  while OPERATORS[reader.token.kind] and OPERATORS[reader.token.kind][1] > priority do
    local operator = advance(reader)
    value = combine(reader, operator, value, read_value(reader, OPERATORS[operator.kind][2], depth + 1))
  end
  return value
end

---Throws for a mistake, with its line.
---@param path string
---@return table
function document.read(path)
  local text = exceptions.try(files.read(path, MAX_BYTES + 1, "the scenario"))
  if #text > MAX_BYTES then
    fail_at(path, 1, "a scenario may have at most %d kB; long traffic belongs in a trace", MAX_BYTES / 1024)
  elseif text:find "^\27" or text:find("\0", 1, true) then
    fail_at(path, 1, "this is not UTF-8 text")
  end
  local reader = { path = path, text = text:gsub("^\239\187\191", ""), at = 1, line = 1, locals = {} }
  advance(reader)
  while accept(reader, "local") do
    local name = expect(reader, "name", "a name").text
    expect(reader, "=")
    reader.locals[name] = { (read_value(reader, 0, 0)) }
    accept(reader, ";")
  end
  local line = expect(reader, "return", "'local' or 'return'").line
  local root = read_value(reader, 0, 0)
  accept(reader, ";")
  expect(reader, "", "the end of the file")
  return type(root) == "table" and root or fail_at(path, line, "a scenario must return a table")
end

---@param read table
---@return any[] keys in the file's order
function document.keys(read)
  return getmetatable(read).keys
end

---@param read table
---@param key? string|integer
---@return string place the file and the line of that field, or else of the table
function document.where(read, key)
  local place = getmetatable(read) ---@type cistern.scenario.Place
  return ("%s:%d"):format(place.path, place.lines[key] or place.line)
end

---Throws, with the line of that field, or else of the table.
---@param read table
---@param key? string|integer
---@param format string
---@param ... any
---@return any never
function document.fail(read, key, format, ...)
  local place = getmetatable(read) ---@type cistern.scenario.Place
  return fail_at(place.path, place.lines[key] or place.line, format, ...)
end

return document
