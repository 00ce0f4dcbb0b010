-- Other people's text on its way out: made valid, and rid of addresses for readers who may not see them.
local cjson = require("cjson").new()

local text = { decode = cjson.decode }

local SEQUENCES = {
  "^[\194-\223][\128-\191]",
  "^\224[\160-\191][\128-\191]",
  "^[\225-\236\238\239][\128-\191][\128-\191]",
  "^\237[\128-\159][\128-\191]",
  "^\240[\144-\191][\128-\191][\128-\191]",
  "^[\241-\243][\128-\191][\128-\191][\128-\191]",
  "^\244[\128-\143][\128-\191][\128-\191]",
}

---@param bytes string
---@return string each byte as \xNN
function text.hex(bytes)
  return (bytes:gsub(".", function(byte)
    return ("\\x%02X"):format(byte:byte())
  end))
end

local function repair(run)
  for _, pattern in ipairs(SEQUENCES) do
    local character = run:match(pattern)
    if character then
      return character .. text.hex(run:sub(#character + 1))
    end
  end
  return text.hex(run)
end

---Spells out the bytes that are not UTF-8, one of which would make Prometheus refuse a whole scrape.
---@param bytes string
---@return string
function text.valid(bytes)
  return (bytes:gsub("[\128-\255][\128-\191]*", repair))
end

---Makes a table fit for JSON, in place: valid text, and no infinite number.
---@param fields table
---@return table fields
function text.tidy(fields)
  for key, value in pairs(fields) do
    if type(value) == "string" then
      fields[key] = text.valid(value)
    elseif type(value) == "table" then
      text.tidy(value)
    elseif type(value) == "number" and value - value ~= 0 then
      fields[key] = nil
    end
  end
  return fields
end

---JSON, in which a field's empty table is a list. Not every lua-cjson can be told that.
---@param value table
---@return string
function text.encode(value)
  -- Inside a string a quote follows a backslash, so this matches only the end of a key.
  return (cjson.encode(value):gsub('([%w_]":){}', "%1[]"))
end

local HIDDEN = "(address)"

local function hide_ipv6(word)
  local _, colons = word:gsub(":", "")
  return (colons >= 6 or word:find("::", 1, true) and word:find "%d") and HIDDEN or nil
end

---@param words string
---@return string
function text.without_addresses(words)
  return (words:gsub("[%x:.]+", hide_ipv6):gsub("%f[%d]%d+%.%d+%.%d+%.%d+", HIDDEN))
end

return text
