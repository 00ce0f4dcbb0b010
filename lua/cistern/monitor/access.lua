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

return access
