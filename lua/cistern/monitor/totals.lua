-- Adding up the figures of several processes, and reading the sums.
local core = require "cistern.core"
local metrics = require "cistern.monitor.metrics"
local tables = require "cistern.base.tables"

local totals = { OTHERS = "(other)" }

---The gauges that the plots show as they are.
totals.PLOTTED = { "min", "max", "limit", "total", "waiting" }

---Adds `figures` to `sum`, at every depth. A flag is set if any sets it, and the first text stays.
---@param sum table
---@param figures? table
---@return table sum
function totals.add(sum, figures)
  for key, value in pairs(figures or {}) do
    local before = sum[key]
    if type(value) == "table" then
      sum[key] = totals.add(before or {}, value)
    elseif type(value) == "number" and before then
      sum[key] = metrics.LARGEST[key] and math.max(before, value) or before + value
    else
      sum[key] = before or value
    end
  end
  return sum
end

---Times are kept in whole microseconds. Otherwise a sum could fall a little when its order changes, and
---Prometheus would take that for a restart.
---@param value number
---@return number
function totals.round(value)
  return value % 1 == 0 and value or math.floor(value * 1e6 + 0.5) / 1e6
end

---@param buckets number[] a histogram's, not cumulative
---@param quantile number
---@return number seconds
function totals.quantile(buckets, quantile)
  local rank = 0
  for _, count in ipairs(buckets) do
    rank = rank + count * quantile
  end
  for index, count in ipairs(buckets) do
    if count > 0 and rank <= count then
      local low, high = core.bucket_bounds[index - 1], core.bucket_bounds[index]
      return not low and 0 or totals.round(high == math.huge and low or low + (high - low) * rank / count)
    end
    rank = rank - count
  end
  return 0
end

---The figures of each pool of one kind, by name. Counters come from every snapshot, and gauges from those
---that are current. A pool that no current process has is left out.
---@param snapshots cistern.Snapshot[]
---@param kind "pools"|"worker_pools"
---@return table<string, table>
function totals.of(snapshots, kind)
  local sums = {}
  for _, snapshot in ipairs(snapshots) do
    for name, gauges in pairs(snapshot.current and snapshot.gauges[kind] or {}) do
      sums[name] = totals.add(sums[name] or {}, gauges)
    end
  end
  for _, snapshot in ipairs(snapshots) do
    for name, sum in pairs(sums) do
      totals.add(sum, snapshot.counters[kind][name])
    end
  end
  return sums
end

---A pool's last second, as the plots show it.
---@param pool table from totals.of
---@param time number
---@return table
function totals.point(pool, time)
  local recent = pool.recent
  local point = tables.pick(pool, totals.PLOTTED)
  point.time = time
  for name, rate in pairs(recent.rates) do
    point[name] = math.floor(rate * 100 + 0.5) / 100
  end
  for _, name in ipairs { "wait", "query" } do
    point[name .. "_p50"] = totals.quantile(recent[name], 0.5)
    point[name .. "_p99"] = totals.quantile(recent[name], 0.99)
  end
  return point
end

---Sorts by these fields, the largest first, and keeps at most `count`.
---@param list table[]
---@param count integer
---@param ... string
---@return table[] list
function totals.top(list, count, ...)
  local fields = { ... }
  table.sort(list, function(a, b)
    for _, field in ipairs(fields) do
      if a[field] ~= b[field] then
        return a[field] > b[field]
      end
    end
    return false
  end)
  for index = #list, count + 1, -1 do
    list[index] = nil
  end
  return list
end

---Keeps at most `count` named rows, of which the last then adds up all the others.
---@param list table[] in order
---@param count integer
---@return table[] list
function totals.fold(list, count)
  local kept, others, room = {}, { name = totals.OTHERS }, #list > count and count - 1 or count
  for _, row in ipairs(list) do
    if #kept < room and row.name ~= totals.OTHERS then
      kept[#kept + 1] = row
    else
      totals.add(others, row)
    end
  end
  others.is_client = others.is_client and false
  kept[#kept + 1] = #kept < #list and others or nil
  return kept
end

return totals
