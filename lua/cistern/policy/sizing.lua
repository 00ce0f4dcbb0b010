-- The bounds within which the ready-made policies move a pool's sizes.
local sizing = {}

---@param value number
---@param low? number
---@param high? number
---@return number
function sizing.clamp(value, low, high)
  return math.min(math.max(value, low or value), high or math.huge)
end

---The `min` that a sizing policy keeps warm, and the range in which it may move `max`.
---@param settings { min?: integer, max?: integer }
---@param s cistern.Sample
---@return integer min
---@return integer floor
---@return integer ceiling
function sizing.range(settings, s)
  local ceiling = math.min(settings.max or s.limit, s.limit or math.huge)
  local min = math.min(settings.min or (s.configured or s).min, ceiling)
  return min, math.max(min, 1), ceiling
end

---The reason for a size that the bounds chose, and not the load.
---@param min integer
---@param max integer
---@return string
function sizing.by_bounds(min, max)
  return ("keeping to its bounds, %.0f to %.0f"):format(min, max)
end

---The bounds that ready-made policies were given, from which a calendar knows what to warm up.
---@type table<function, { min?: integer, max?: integer }>
sizing.bounds = setmetatable({}, { __mode = "k" })

return sizing
