-- Reads a reply of Prometheus's /api/v1/query_range, or the part of one that jq or promtool leaves.
local exceptions = require "cistern.base.exceptions"
local points = require "cistern.trace.points"
local tables = require "cistern.base.tables"

local throw = exceptions.throw

local prometheus = {}

local function table_or_empty(value)
  return type(value) == "table" and value or {}
end

-- As PromQL writes it: name{label="value"}.
local function name_of(labels)
  local texts = {}
  for _, key in ipairs(tables.keys(labels)) do
    texts[#texts + 1] = key ~= "__name__" and ('%s="%s"'):format(key, tostring(labels[key])) or nil
  end
  return ("%s{%s}"):format(tostring(labels.__name__ or ""), table.concat(texts, ","))
end

local function read_series(result)
  local labels, list = table_or_empty(result.metric), {}
  if result.value then
    throw "this is the reply to an instant query, with one moment; ask /api/v1/query_range"
  elseif result.histograms or labels.quantile then
    throw "this reply holds a native histogram or quantiles, and not requests; query the rate of their count"
  end
  for i, pair in ipairs(table_or_empty(result.values)) do
    pair = table_or_empty(pair)
    list[i] = points.of_reply(tonumber(pair[1]), pair[2])
  end
  return { name = name_of(labels), points = list }
end

---@param reply table decoded JSON
---@param note cistern.trace.Note
---@return cistern.trace.Reading? reading nil if it is not Prometheus's
function prometheus.read(reply, note)
  if reply.status == "error" then
    throw(
      "Prometheus answered with an error (%s): %s",
      tostring(reply.errorType),
      tostring(reply.error):sub(1, 200)
    )
  end
  local data = type(reply.data) == "table" and reply.data or reply
  local results = table_or_empty(data.result or data.metric and { data } or data)
  if data.resultType and data.resultType ~= "matrix" then
    local message = "this is the reply to an instant query (a %s), with one moment; ask /api/v1/query_range"
    throw(message, tostring(data.resultType):sub(1, 20))
  elseif not (data.resultType or table_or_empty(results[1]).metric) then
    return nil
  end
  for _, warning in ipairs(table_or_empty(reply.warnings)) do
    note("Prometheus warned: %s", tostring(warning):sub(1, 200))
  end

  local list = {}
  for _, result in ipairs(results) do
    result = table_or_empty(result)
    local bound = table_or_empty(result.metric).le
    if bound and bound ~= "+Inf" then
      note 'a histogram\'s buckets overlap, so only those with le="+Inf" were read'
    else
      list[#list + 1] = read_series(result)
    end
  end
  if #list == 0 then
    throw(
      results[1] and 'the histogram has no bucket with le="+Inf"'
        or "Prometheus's result is empty: the query matched no series in that time"
    )
  end
  return { series = list, dated = true, any_unit = true }
end

return prometheus
