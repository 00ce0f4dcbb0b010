-- Reads the JSON of `aws cloudwatch get-metric-data` and `get-metric-statistics`.
local exceptions = require "cistern.base.exceptions"
local points = require "cistern.trace.points"
local times = require "cistern.trace.times"

local throw = exceptions.throw

local cloudwatch = {}

local function list_of(value, what)
  return type(value) == "table" and value or throw("CloudWatch's reply has no proper %s", what)
end

local function point_of(stamp, value, options)
  local text = type(stamp) == "number" and ("%.3f"):format(stamp) or tostring(stamp)
  local time, kind = times.parse(text, "ymd")
  if not time or kind == "clock" then
    throw("cannot read the timestamp '%s'", text:sub(1, 60))
  end
  return points.of_reply(kind == "local" and options.to_utc and options.to_utc(time) or time, value)
end

local function note_messages(holder, note)
  for _, message in ipairs(type(holder.Messages) == "table" and holder.Messages or {}) do
    message = list_of(message, "Messages")
    note("CloudWatch warned: %s %s", tostring(message.Code):sub(1, 60), tostring(message.Value):sub(1, 200))
  end
end

-- The CLI joins the pages of a long reply, so an id can come again. Its last page says whether it is complete.
local function metric_data(results, options, note)
  local list, by_id = {}, {}
  for i, result in ipairs(list_of(results, "MetricDataResults")) do
    local id = list_of(result, "MetricDataResults").Id or i
    local name, status = tostring(result.Label or id), result.StatusCode or "Complete"
    if status ~= "Complete" and status ~= "PartialData" then
      throw("CloudWatch answered %s for '%s'", tostring(status):sub(1, 60), name:sub(1, 80))
    end
    local stamps, values = list_of(result.Timestamps, "Timestamps"), list_of(result.Values, "Values")
    if #stamps ~= #values then
      throw("'%s' has %d Timestamps and %d Values", name:sub(1, 80), #stamps, #values)
    end
    local key = tostring(id) .. " " .. name -- a SEARCH gives all its results one id
    local one = by_id[key] or { name = name, id = tostring(id), about = { tostring(id) }, points = {} }
    list[#list + 1], by_id[key] = not by_id[key] and one or nil, one
    one.partial = status == "PartialData"
    for k, stamp in ipairs(stamps) do
      one.points[#one.points + 1] = point_of(stamp, values[k], options)
    end
    note_messages(result, note)
  end
  for _, one in ipairs(list) do
    one.name = #list > 1 and one.id ~= one.name and ("%s (%s)"):format(one.name, one.id) or one.name
  end
  return list
end

local function statistics(reply, options)
  local data = list_of(reply.Datapoints, "Datapoints")
  local first = list_of(data[1] or {}, "Datapoints")
  local is_rate = first.Unit == "Count/Second"
  local statistic = options.column or is_rate and "Average" or "Sum"
  if
    data[1] and not (options.column or is_rate or (first.Unit or "None") == "None" or first.Unit == "Count")
  then
    throw(
      "the metric is in %s, and does not count requests; --column SampleCount counts its samples",
      tostring(first.Unit):sub(1, 40)
    )
  elseif data[1] and not first[statistic] then
    throw(
      "the Datapoints have no %s; ask for it with --statistics, or choose another with --column",
      statistic
    )
  end
  local one = { name = tostring(reply.Label or statistic), points = {} }
  one.per = is_rate and statistic ~= "SampleCount" and 1 or nil
  for i, datum in ipairs(data) do
    one.points[i] = point_of(list_of(datum, "Datapoints").Timestamp, datum[statistic], options)
  end
  return { one }
end

-- The reply does not state it, and where traffic is thin most points have a hole beside them.
local function period(list)
  local shortest = math.huge
  for _, one in ipairs(list) do
    one.points = points.sorted(one.points)
    for i, point in ipairs(one.points) do
      shortest = i > 1 and math.min(shortest, point.time - one.points[i - 1].time) or shortest
    end
  end
  return shortest < math.huge and shortest or nil
end

---@param reply table decoded JSON
---@param options cistern.TraceOptions
---@param note cistern.trace.Note
---@return cistern.trace.Reading? reading nil if it is not CloudWatch's
function cloudwatch.read(reply, options, note)
  local results = reply.MetricDataResults or type(reply[1]) == "table" and reply[1].Timestamps and reply
  local list = results and metric_data(results, options, note)
    or reply.Datapoints and statistics(reply, options)
  if not list then
    return nil
  end
  note_messages(reply, note)
  local count, ones, balancers = 0, 0, true
  for _, one in ipairs(list) do
    local is_balancer, fractions = one.name:find "RequestCount" ~= nil, 0
    for _, point in ipairs(one.points) do
      ones = ones + (point.value == 1 and 1 or 0)
      fractions = fractions + ((point.value or 0) % 1 ~= 0 and 1 or 0)
    end
    count, balancers = count + #one.points, balancers and is_balancer
    one.no_counts = not is_balancer and fractions * 2 > #one.points
  end
  if count == 0 then
    throw "CloudWatch's reply has no datapoints; check the metric's name, its dimensions and the time"
  elseif balancers and ones == count and count > 2 and not options.values then
    throw "every RequestCount is 1, as its Average, Minimum and Maximum always are; ask for its Sum"
  end
  -- A load balancer reports nothing while no request flows.
  return {
    series = list,
    dated = true,
    gaps = balancers and "zero" or nil,
    step = balancers and period(list) or nil,
  }
end

return cloudwatch
