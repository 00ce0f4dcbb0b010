local traces = require "spec.support.traces"

local START, expect, refused = traces.START, traces.expect, traces.refused

local function rows(values, prefix, start, step)
  return traces.lines((prefix or "") .. "%Y-%m-%d %H:%M:%S,@", values, start, step)
end

local function long(by_name)
  local text = "name,time,value\n"
  for name, values in pairs(by_name) do
    text = text .. rows(values, name .. ",")
  end
  return text
end

describe("series that a column names", function()
  local TWO = long { eu = { 10, 20, 30 }, us = { 1, 2, 3 } }

  it("are added up, or chosen", function()
    expect({ 11, 22, 33 }, TWO, nil, "2 series were added up")
    expect({ 1, 2, 3 }, TWO, { series = "US" })
    expect({ 11, 22 }, long { a = { 1, 2 }, b = { 10, 20 }, c = { 7, 7 } }, { series = { "a", "b" } })
    expect({ 11, 22 }, "status,time,n\n" .. rows({ 10, 20 }, "200,") .. rows({ 1, 2 }, "500,"))
  end)

  it("have no traffic where only they lack a row", function()
    local text = long { ok = { 10, 20, 30, 40 }, failed = { 2, false, 4 } }
    expect({ 12, 20, 34, 40 }, text, nil, "no traffic")
    expect({ 12, 23, 34, 40 }, text, { gaps = "interpolate" })
  end)

  it("are added up when each server is read at its own moment", function()
    local text = "host,time,rps\n" .. rows({ 1, 2, 3 }, "a,") .. rows({ 10, 10, 10 }, "b,", START + 20)
    expect({ 660, 720, 780 }, text)
  end)

  it("are one series if a column only describes the rows", function()
    local text = "status,time,n\n" .. rows({ 1, 2, 3 }, "ok,") .. rows({ 4, 5, 6 }, "error,", START + 180)
    assert.same({}, expect({ 1, 2, 3, 4, 5, 6 }, text).notes)
  end)

  it("never count a total with its parts", function()
    local text = TWO .. rows({ 11, 22, 33 }, "All regions,")
    expect({ 11, 22, 33 }, text, nil, "'All regions' is the total")
    expect({ 11, 22, 33 }, text, { sum = true })
    expect({ 15, 25, 35 }, TWO .. rows({ 15, 25, 35 }, "Total,"))
    refused("'Total' may be a total", TWO .. rows({ 5, 5, 5 }, "Total,"))
    refused("'world' is the sum of the other series", TWO .. rows({ 11, 22, 33 }, "world,"), { sum = true })
    expect({ 40, 80 }, long { web1 = { 10, 20 }, web2 = { 10, 20 }, web3 = { 20, 40 } })
  end)

  it("are not added up if they differ in what they measure, in unit or in step", function()
    local mixed = long { requests = { 10, 20 }, latency_ms = { 3, 4 } }
    refused("seem to measure different things", mixed)
    expect({ 13, 24 }, mixed, { sum = true })
    refused("have different units", long { ["a rps"] = { 1, 2 }, b = { 3, 4 } })
    local coarse = rows({ 1, 2, 3, 4 }, "b,", nil, 300)
    refused("'b' has a row every 300 s", long { a = { 1, 2, 3, 4, 5, 6, 7 } } .. coarse)
  end)
end)

describe("series side by side", function()
  local BODY = rows { "10,1", "20,2" }

  it("are added up if their names are of one family", function()
    for _, names in ipairs { "web-a,web-b", "node1,node2", "2xx,5xx", "a:80,b:80", "{pod=a},{pod=b}" } do
      expect({ 11, 22 }, "time," .. names:gsub("=(%a)", '="%1"') .. "\n" .. BODY, nil, "added up")
    end
    expect({ 10, 22 }, "time,web-a,web-b\n" .. rows { "10,", "20,2" }, nil, "start late")
  end)

  it("otherwise need a flag", function()
    for _, names in ipairs { "requests,errors", "p50,p99", "2024,2025", "Day 1,Day 2" } do
      refused("choose one with --column, or add them with --sum", "time," .. names .. "\n" .. BODY)
    end
    expect({ 11, 22 }, "time,eu,us\n" .. BODY, { sum = true })
    expect({ 11, 22 }, "time,eu,us,change\n" .. rows { "10,1,-5", "20,2,-5" }, { series = { "eu", "us" } })
  end)

  it("give their total, if it is one", function()
    expect({ 11, 22 }, "time,eu,us,total\n" .. rows { "10,1,11", "20,2,22" }, nil, "is the total")
    refused("may be a total", "time,requests,total bytes\n" .. rows { "10,900", "20,1800" })
  end)
end)

describe("a total with no label", function()
  it("is left out, above or below the rows", function()
    assert.same({}, expect({ 5, 7 }, "time,n\n" .. rows { 5, 7 } .. ",12\n").notes)
    expect({ 300, 420 }, "time,rps\n,12\n" .. rows { 5, 7 }, { column = "rps" })
    expect({ 5, 7 }, "time,users\n" .. rows { 5, 7 } .. ",9\n", nil, "line 4 has no time")
  end)

  it("is not a row that has lost its time", function()
    refused("line 5: this row has no time", "time,n\n" .. rows { 5, 70, 9 } .. ",8\n")
    refused("line 2: this row has no time", "time,n\n#REF!,8\n" .. rows { 5, 70, 9 } .. ",84\n")
    expect({ 5, 70, 9 }, "Shop,Berlin\nPeriod,60\n" .. rows { 5, 70, 9 }, nil, "line 2 has no time")
  end)
end)

describe("the unit of a table", function()
  for header, per in pairs {
    ['"sum(rate(http_requests_total{path=""/a/m""}[5m]))"'] = 1,
    ["irate(x[1m]) * 60"] = 60,
    ["increase(http_requests_total[10m])"] = 600,
    ["increase(http_requests_total[$__interval])"] = 300,
    ["RPS"] = 1,
    ["rate5m"] = 1,
    ["avg_qps"] = 1,
    ["req/s"] = 1,
    ["Requests (1/sec)"] = 1,
    ["requestsPerSecond"] = 1,
    ["requests_per_minute"] = 60,
    ["Requests per 10 min"] = 600,
    ["Hits / hour"] = 3600,
    ["requests"] = 300,
    ["http_requests_total"] = 300,
    ["GET /m"] = 300,
    ["Requests per server"] = 300,
  } do
    it("is " .. per .. " s under " .. header, function()
      expect({ 36000 / per, 18000 / per }, "time," .. header .. "\n" .. rows({ 120, 60 }, nil, nil, 300))
    end)
  end

  it("may stand in a title, under the header, or in a column", function()
    expect(
      { 60, 120 },
      "Requests per second\ntime,value\n" .. rows { 1, 2 },
      nil,
      "'Requests per second' says"
    )
    expect({ 60, 120 }, "time,value\n,req/s\n" .. rows { 1, 2 })
    expect({ 60, 120 }, "unit,time,value\n" .. rows({ 1, 2 }, "Count/Second,"))
    expect({ 1, 2 }, "Traffic per day\ntime,value\n" .. rows { 1, 2 })
  end)

  it("yields to the flags, and needs one for a rate with no unit", function()
    local text = "time,request rate\n" .. rows { 1, 2 }
    refused("line 2: 'request rate' is a rate, but per what time?", text)
    expect({ 60, 120 }, text, { per = 1 })
    expect({ 1, 2 }, "time,rps\n" .. rows { 1, 2 }, { values = "counts" })
    refused("either --per or --values", text, { per = 1, values = "counts" })
  end)

  it("is a running total under a counter's name, if the values rise", function()
    expect({ 10, 20, 30 }, "time,http_requests_total\n" .. rows { 100, 110, 130, 160 }, nil, "running total")
    expect({ 100, 110, 130, 160 }, "time,requests\n" .. rows { 100, 110, 130, 160 })
  end)
end)
