-- The token that switches actions on, and that statement text and addresses then need.
local access = {}

---@type string?
local token

---@param given? string
function access.set_token(given)
  token = given
end

---@return boolean
function access.has_token()
  return token ~= nil
end

---Takes a time that depends only on the length of `given`.
---@param given string
---@return boolean
function access.matches(given)
  local wanted = assert(token)
  local difference = math.abs(#given - #wanted)
  for index = 1, #given do
    local gap = given:byte(index) - wanted:byte((index - 1) % #wanted + 1)
    difference = difference + gap * gap
  end
  return difference == 0
end

local HIDDEN = "(address)"

local function hide_ipv6(word)
  local _, colons = word:gsub(":", "")
  return (colons >= 6 or word:find("::", 1, true) and word:find "%d") and HIDDEN or nil
end

---For readers who lack the token.
---@param words string
---@return string
function access.without_addresses(words)
  return (words:gsub("[%x:.]+", hide_ipv6):gsub("%f[%d]%d+%.%d+%.%d+%.%d+", HIDDEN))
end

return access
