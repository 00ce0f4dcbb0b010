-- The few statistics that benchmarks report.
local stats = {}

---The value at or below which the share `q` of the values lie, or nil if there are none. Sorts `values`.
---@param values number[]
---@param q number
---@return number?
function stats.quantile(values, q)
  table.sort(values)
  return values[math.max(1, math.ceil(q * #values))]
end

---Nil if there are no values. Sorts `values`.
---@param values number[]
---@return number?
function stats.median(values)
  if #values == 0 then
    return nil
  end
  table.sort(values)
  local middle = (#values + 1) / 2
  return (values[math.floor(middle)] + values[math.ceil(middle)]) / 2
end

return stats
