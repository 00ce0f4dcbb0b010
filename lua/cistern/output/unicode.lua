-- Makes other people's bytes valid UTF-8.
local unicode = {}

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
function unicode.hex(bytes)
  return (bytes:gsub(".", function(byte)
    return ("\\x%02X"):format(byte:byte())
  end))
end

local function repair(run)
  for _, pattern in ipairs(SEQUENCES) do
    local character = run:match(pattern)
    if character then
      return character .. unicode.hex(run:sub(#character + 1))
    end
  end
  return unicode.hex(run)
end

---Spells out the bytes that are not UTF-8, one of which would make Prometheus refuse a whole scrape.
---@param bytes string
---@return string
function unicode.valid(bytes)
  return (bytes:gsub("[\128-\255][\128-\191]*", repair))
end

return unicode
