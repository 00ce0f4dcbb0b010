-- What a script's own text says of the samples that it waits for: the fields that it names, and the numbers and
-- strings near them.
local dates = require "cistern.base.dates"
local host = require "cistern.base.host"
local shape = require("cistern.policy.shape").of
local source = require "cistern.check.source"
local tables = require "cistern.base.tables"

local is = source.is

local hints = {}

---The parts of a sample that have plain fields. A client and the kind of its name are one, as `work`.
---@type table<string, table<string, string|cistern.Shape>>
hints.PARTS = {
  pool = shape.sample.fields,
  work = tables.merge(shape.client.fields, shape.kind.fields),
  key = shape.key.fields,
  locks = shape.locks.fields,
  blocker = shape.blocker.fields,
  workers = shape.workers.fields,
  fleet = shape.fleet.fields,
  replica = shape.replica.fields,
}

---The part that the script means by each of these words.
hints.HOLDERS = {
  clients = "work",
  kinds = "work",
  keys = "key",
  locks = "locks",
  blockers = "blocker",
  workers = "workers",
  fleet = "fleet",
  budget = "fleet",
  replicas = "replica",
}

local PART_NAMES = tables.keys(hints.PARTS)
local OTHERS = { params = true, configured = true, date = true }

---@class cistern.check.Mention
---@field word string
---@field row integer
---@field parts string[] those with a plain field of this name
---@field part? string the one that the text points to
---@field name? string|integer and which of them

---@class cistern.check.Hints
---@field mentions cistern.check.Mention[] in the order of their rows
---@field words table<string, true> those that are mentioned
---@field counting table<integer, true> the rows that may count runs, as with `n = n + 1`
---@field values table<integer, (number|string)[]> by row: its literals, and those of the constants that it names
---@field numbers number[] of the whole script
---@field strings string[] the same, with the keys of its tables

-- The name or number in `.name`, `["name"]` or `[1]` that ends at this position, and the word before it.
local function step_back(tokens, at)
  local inner = is(tokens, at, "]") and is(tokens, at - 2, "[") and tokens[at - 1]
  if inner then
    local key = inner.type == "string" and inner.text
      or inner.type == "number" and tonumber(inner.text)
      or nil
    return key, tokens[at - 3].text
  end
  return tokens[at].text, is(tokens, at - 1, ".") and tokens[at - 2].text or nil
end

-- A replica has most of the pool's fields, which are not its own in a script that has yet to speak of replicas.
local function read_mention(tokens, at, words)
  local word, parts = tokens[at].text, {}
  for _, part in ipairs(PART_NAMES) do
    local may_be_meant = part ~= "replica" or words.replicas
    parts[#parts + 1] = may_be_meant and type(hints.PARTS[part][word]) == "string" and part or nil
  end
  if not (parts[1] or hints.HOLDERS[word] or OTHERS[word]) then
    return nil
  end
  local mention = { word = word, row = tokens[at].row, parts = parts }
  if is(tokens, at - 1, ".") then
    local key, holder = step_back(tokens, at - 2)
    local part = hints.HOLDERS[holder] or hints.HOLDERS[key] or key == "s" and "pool"
    if part and type(hints.PARTS[part][word]) == "string" then
      mention.part, mention.name = part, hints.HOLDERS[holder] and key or nil
    end
  end
  return mention
end

-- A pattern also gives text that it matches, and a duration or a number in quotes its value.
local function string_values(text)
  local plain = text:gsub("^%^", ""):gsub("%$$", ""):gsub("%%d[+*]?", "1"):gsub("%%[awl][+*]?", "a")
  plain = plain:gsub("%%s[+*]?", " "):gsub("%.[-+*]", "x"):gsub("%%(%p)", "%1"):gsub("[()]", "")
  local values = { text }
  values[2] = plain ~= text and plain or nil
  values[#values + 1] = text:find "^%d" and (tonumber(text) or host.duration("", text)) or nil
  return values
end

local function literal_values(tokens, at)
  local token = tokens[at]
  if token.type == "string" then
    return #token.text < 200 and string_values(token.text) or {}
  elseif token.type == "name" then -- such as `checkout` in { checkout = 4 }
    return is(tokens, at - 1, "{", ",") and is(tokens, at + 1, "=") and { token.text } or {}
  end
  local number = token.type == "number" and tonumber(token.text)
  local factor = number and is(tokens, at - 1, "*") and tonumber(tokens[at - 2].text)
  return { number or nil, factor and factor * number or nil }
end

local MOST_IN_A_ROW = 24

local function add(list, value, most)
  local key = type(value) .. tostring(value)
  if not list[key] and #list < (most or math.huge) and (type(value) == "string" or value < 1e15) then
    list[#list + 1], list[key] = value, true
  end
end

local function list_at(map, key)
  map[key] = map[key] or {}
  return map[key]
end

---@param tokens cistern.check.Token[]
---@param params table those that were given, which stand for constants
---@return cistern.check.Hints
function hints.read(tokens, params)
  local found, by_line, constants =
    { mentions = {}, words = {}, counting = {}, values = {}, numbers = {}, strings = {} }, {}, {}
  for at, token in ipairs(tokens) do
    if is(tokens, at, "+", "-") and tokens[at + 1].text == "1" or token.text == "insert" then
      found.counting[token.row] = true
    end
    local is_word = token.type == "string" or token.type == "name" and is(tokens, at - 1, ".")
    local mention = is_word and read_mention(tokens, at, found.words)
    if mention then
      found.mentions[#found.mentions + 1], found.words[mention.word] = mention, true
    end
    for _, value in ipairs(literal_values(tokens, at)) do
      add(list_at(found.values, token.row), value, MOST_IN_A_ROW)
      add(list_at(by_line, token.line), value, MOST_IN_A_ROW)
      add(type(value) == "number" and found.numbers or found.strings, value)
    end
  end
  for at, token in ipairs(tokens) do
    if token.type == "name" and is(tokens, at + 1, "=", ",") and not constants[token.text] then
      constants[token.text] = by_line[token.line] or by_line[token.line + 1]
    end
  end
  for name, value in pairs(params) do
    constants[name] = type(value) ~= "boolean" and { value } or nil
  end
  for _, token in ipairs(tokens) do
    for _, value in ipairs(token.type == "name" and constants[token.text] or {}) do
      add(list_at(found.values, token.row), value, MOST_IN_A_ROW)
    end
  end
  return found
end

---How the script uses a parameter: as a "switch" that it only tests, with a "default", or else as a "value".
---@param tokens cistern.check.Token[]
---@param name string
---@return "switch"|"default"|"value"
function hints.use_of(tokens, name)
  local use = "switch"
  for at, token in ipairs(tokens) do
    if token.text == name and is(tokens, at - 1, ".", "[") then
      local after = at + (token.type == "string" and 2 or 1)
      local is_tested = is(tokens, after, "==", "~=", "and", "then")
        and not is(tokens, at - 5, "<", ">", "<=", ">=", "+", "-", "*", "/", "..")
      if not (is_tested or is(tokens, after, "or")) then
        return "value"
      end
      use = is_tested and use or "default"
    end
  end
  return use
end

---A time that the script's numbers and strings may stand for, such as 03:00 on a Friday or on the 11th.
---@param after number Unix time
---@param pick fun(least: integer, most: integer): integer one of those numbers in that range, or else any
---@param text? string
---@return number
function hints.time(after, pick, text)
  text = text or ""
  local year = dates.date(math.floor(after / dates.DAY))
  local month, day = text:match "(%d%d)%-(%d%d)%f[^%d-]"
  local hour, minute = text:match "(%d%d?):(%d%d)"
  month, day = tonumber(month) or 0, tonumber(day) or 0
  if month < 1 or month > 12 then
    month, day = pick(1, 12), pick(1, 31)
  end
  local clock = (tonumber(hour) or pick(0, 23)) * 3600 + (tonumber(minute) or pick(0, 59)) * 60
  local function in_year(number)
    return dates.days(number, month, day) * dates.DAY + clock
  end
  return in_year(tonumber(text:match "(%d%d%d%d)%-%d%d") or in_year(year) < after and year + 1 or year)
end

return hints
