local cjson = require "cjson"
local traces = require "spec.support.traces"

local START, expect, refused = traces.START, traces.expect, traces.refused

-- Each series is its labels, with its values as the list's items.
local function matrix(...)
  local results = {}
  for i, series in ipairs { ... } do
    results[i] = { metric = {}, values = {} }
    for key, value in pairs(series) do
      results[i].metric[key] = type(key) == "string" and value or nil
    end
    for k, value in ipairs(series) do
      table.insert(results[i].values, value and { START + (k - 1) * 60, tostring(value) } or nil)
    end
  end
  return cjson.encode { status = "success", data = { resultType = "matrix", result = results } }
end

local RATE = { per = 1 }

describe("a reply of Prometheus", function()
  it("needs to be told its unit, unless its name says it", function()
    refused("pass --per 1s for a rate()", matrix { 1, 2.5 })
    assert.equal(START, expect({ 60, 150 }, matrix { 1, 2.5 }, RATE).start)
    expect({ 1, 2.5 }, matrix { 1, 2.5 }, { values = "counts" })
    expect({ 60, 150 }, matrix { __name__ = "job:http_requests_total:rate5m", 1, 2.5 })
    expect({ 2, 4 }, matrix { __name__ = "job:http_requests:increase5m", 10, 20 })
    refused("does not say what", matrix { __name__ = "http_requests_total", 900, 800, 850, 700 })
  end)

  it("gives the differences of a counter, through a restart and a hole", function()
    local counter = matrix { __name__ = "http_requests_total", 900, 1000, 1200, 50, false, 450, 460 }
    expect({ 100, 200, 50, 200, 200, 10 }, counter, nil, "restarted")
    expect({ 1, 2, 3 }, matrix { __name__ = "http_requests_total", 0, 1, 3, 6 }, RATE, "running total")
    expect({ 5, 7 }, matrix { 0, 5, 12 }, { values = "counter" })
  end)

  it("knows a sum of counters by its values, and refuses one of which a part restarted", function()
    local sum, steps = { 1e6 }, {}
    for i = 1, 12 do
      sum[i + 1], steps[i] = sum[i] + i, i
    end
    expect(steps, matrix(sum), nil, "running total")
    sum[13] = 4e5
    refused("2026-11-11T00:12:00Z: the counter falls, but not to zero", matrix(sum))
  end)

  it("adds up series, each with its own restarts and lifetime", function()
    local a = { __name__ = "x_total", pod = "a", 10, 20, 5, 15 }
    local b = { __name__ = "x_total", pod = "b", false, 100, 300, 600 }
    expect({ 10, 205, 310 }, matrix(a, b), nil, "2 series were added up")
    expect({ 200, 300 }, matrix(a, b), { series = "pod=b" })
    refused([[no series is called 'c'; there are: 'x_total{pod="a"}']], matrix(a, b), { series = "c" })
    refused("choose among its series with --series", matrix(a, b), { column = "a" })
  end)

  it("counts nothing twice", function()
    expect({ 180, 420 }, matrix({ pod = "a", 1, 2 }, { pod = "b", 2, 5 }, { 3, 7 }), RATE, "is the total")
    expect({ 180, 420 }, matrix({ le = "0.1", 2, 5 }, { le = "+Inf", 3, 7 }), RATE, "buckets overlap")
    refused("different things", matrix({ __name__ = "requests", 1, 2 }, { __name__ = "errors", 1, 2 }), RATE)
    refused(
      "is the sum of the other",
      matrix({ x = "a", 10, 90 }, { x = "b", 50, 20 }, { x = "c", 60, 110 }),
      RATE
    )
  end)

  it("does not take a busy series for the total", function()
    local listing = matrix({ handler = "item", 1, 2 }, { handler = "list_all", 5, 7 })
    expect({ 360, 540 }, listing, RATE)
    local unrouted = matrix({ route = "a", 1, 2 }, { 5, 7 })
    refused("'{}' may be a total", unrouted, RATE)
    expect({ 360, 540 }, unrouted, { per = 1, sum = true })
    expect({ 300, 420 }, matrix({ route = "a", 1, 2 }, { route = "all", 5, 7 }), RATE, "is the total")
  end)

  it("spreads a counter's rise over the steps between two scrapes", function()
    local readings, even = { __name__ = "http_requests_total" }, {}
    for i = 1, 16 do
      readings[i], even[i] = 9000 + math.floor((i + 1) / 3) * 600, i <= 12 and 200 or nil
    end
    assert.equal(START + 60, expect(even, matrix(readings), nil, "read less often").start)
    expect(
      { 0, 600, 600, 0, 0, 0, 0, 600 },
      matrix { 0, 0, 600, 1200, 1200, 1200, 1200, 1200, 1800 },
      { values = "counter" }
    )
  end)

  it("interpolates NaN", function()
    expect({ 60, 120, 180 }, matrix { 1, "NaN", 3 }, RATE, "the first after 2026-11-11T00:00:00Z")
    expect({ 660, 720, 780 }, matrix({ x = "a", 1, "NaN", 3 }, { x = "b", 10, 10, 10 }), RATE, "interpolated")
  end)

  it("is read without its envelope, and passes on a warning", function()
    local reply = cjson.decode(matrix { 1, 2 })
    expect({ 60, 120 }, cjson.encode(reply.data.result), RATE)
    reply.warnings = { "a store is down\27[2J" }
    expect({ 60, 120 }, cjson.encode(reply), RATE, "a store is down\\x1B[2J")
  end)

  for message, text in pairs {
    ["an error (bad_data): too many points"] = '{"status":"error","errorType":"bad_data","error":"too many points"}',
    ["instant query (a vector)"] = '{"data":{"resultType":"vector","result":[{"metric":{},"value":[1,"1"]}]}}',
    ["instant query (a scalar)"] = '{"data":{"resultType":"scalar","result":[1,"1"]}}',
    ["result is empty"] = '{"status":"success","data":{"resultType":"matrix","result":[]}}',
    ["'+Inf' is not a number of requests"] = matrix { 1, "+Inf" },
    ["'-2' is not a number of requests"] = matrix { 1, -2 },
    ["or quantiles"] = matrix { quantile = "0.5", 1, 2 },
    ["line 1: this JSON is cut short"] = matrix({ 1, 2 }):sub(1, -9),
    ["this JSON is not from Prometheus"] = '{"rows":[1,2]}',
  } do
    it("is refused with: " .. message, function()
      refused(message, text, RATE)
    end)
  end
end)

-- Newest first, as CloudWatch gives them.
local function result(id, label, values, status)
  local made = { Id = id, Label = label, Timestamps = {}, Values = {}, StatusCode = status or "Complete" }
  for i = #values, 1, -1 do
    table.insert(
      made.Timestamps,
      values[i] and os.date("!%Y-%m-%dT%H:%M:%S+00:00", START + (i - 1) * 60) or nil
    )
    table.insert(made.Values, values[i] or nil)
  end
  return made
end

local function metric_data(...)
  return cjson.encode { MetricDataResults = { ... } }
end

local function statistics(unit, statistic)
  local data = {}
  for i, minute in ipairs { 1, 2, 0 } do
    local stamp = os.date("!%Y-%m-%dT%H:%M:%SZ", START + minute * 60)
    data[i] = { Timestamp = stamp, Unit = unit, [statistic] = minute + 5 }
  end
  return cjson.encode { Label = "Hits", Datapoints = data }
end

describe("a reply of CloudWatch", function()
  it("gives counts, oldest first", function()
    assert.equal(START, expect({ 5, 7, 9 }, metric_data(result("m1", "RequestCount", { 5, 7, 9 }))).start)
    expect({ 300, 420 }, metric_data(result("e1", "Requests per second", { 5, 7 })))
  end)

  it("has no traffic where a load balancer reported nothing", function()
    expect({ 5, 7, 0, 9 }, metric_data(result("m1", "RequestCount", { 5, 7, false, 9 })), nil, "no traffic")
    expect({ 5, 7, 8, 9 }, metric_data(result("m1", "Hits", { 5, 7, false, 9 })), nil, "interpolated")
  end)

  it("has the period of its closest points, however thin the traffic", function()
    local thin = result("m1", "RequestCount", { 5, false, 6, false, 7, false, 8, 60 })
    expect({ 5, 0, 6, 0, 7, 0, 8, 60 }, metric_data(thin))
  end)

  it("does not take an expression's rate, or an average, for counts", function()
    local rate = result("e1", "Expression1", { 1.5, 2.25 })
    refused("'Expression1' has fractions", metric_data(rate))
    expect({ 90, 135 }, metric_data(rate), RATE)
    expect({ 90, 135 }, metric_data(result("requests_per_second", "Expression1", { 1.5, 2.25 })))
  end)

  it("adds up one metric of several sources, but not several metrics", function()
    local a, b = result("m1", "eu RequestCount", { 5, 7 }), result("m2", "us RequestCount", { 10, 30 })
    expect({ 15, 37 }, metric_data(a, b))
    expect({ 15, 37 }, metric_data(a, b, result("e1", "Total", { 15, 37 })), nil, "is the total")
    local mixed = metric_data(a, result("m2", "TargetResponseTime", { 0.1, 0.2 }))
    refused("different things", mixed)
    refused("different things", metric_data(result("m1", "Count", { 5, 7 }), result("m2", "4xx", { 1, 2 })))
    expect({ 5, 7 }, mixed, { series = "m1" })
  end)

  it("joins pages, and tells of a part that is missing", function()
    local newer = result("m1", "Hits", { false, false, 9, 11 }, "PartialData")
    assert.same({}, expect({ 5, 7, 9, 11 }, metric_data(newer, result("m1", "Hits", { 5, 7 }))).notes)
    expect({ 9, 11 }, metric_data(newer), nil, "PartialData")
    refused("'Hits (m1)' is PartialData", metric_data(newer, result("m2", "Hits", { 1, 2, 3, 4 })))
  end)

  it("takes the statistic that fits the unit from get-metric-statistics", function()
    expect({ 5, 6, 7 }, statistics("Count", "Sum"))
    expect({ 300, 360, 420 }, statistics("Count/Second", "Average"))
    expect({ 5, 6, 7 }, statistics("Seconds", "SampleCount"), { column = "SampleCount" })
  end)

  for message, text in pairs {
    ["answered Forbidden for 'Hits'"] = metric_data(result("m1", "Hits", {}, "Forbidden")),
    ["has no datapoints"] = metric_data(result("m1", "Hits", {})),
    ["ask for its Sum"] = metric_data(result("m1", "RequestCount", { 1, 1, 1 })),
    ["has 1 Timestamps and 2 Values"] = '{"MetricDataResults":[{"Timestamps":["x"],"Values":[1,2]}]}',
    ["cannot read the timestamp 'x'"] = '{"MetricDataResults":[{"Timestamps":["x"],"Values":[1]}]}',
    ["the Datapoints have no Sum"] = statistics("Count", "Average"),
    ["the metric is in Seconds"] = statistics("Seconds", "Sum"),
  } do
    it("is refused with: " .. message, function()
      refused(message, text)
    end)
  end
end)
