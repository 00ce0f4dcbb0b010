local files = require "spec.support.files"
local http = require "spec.support.http"
local nginx = require "spec.support.nginx"
local process = require "spec.support.process"
local trace = require "cistern.trace"
local traces = require "spec.support.traces"

local START, expect, refused = traces.START, traces.expect, traces.refused
local SECONDS, BY_SECOND = { step = 1 }, { 2, 0, 0, 1, 3 }
local OLD_LOCAL, OLD_ISO = "[01/Jan/2020:00:00:00 +0000]", "2020-01-01T00:00:00+00:00"
local COMBINED = '10.0.0.1 - - [%d/%b/%Y:%H:%M:%S +0000] "GET /a HTTP/1.1" 200 5 "-" "curl/8"'
local JSON = '{"time":"%Y-%m-%dT%H:%M:%S+00:00","method":"GET","uri":"/a","status":200}'

local function log(format, counts, start)
  local parts = {}
  for i, count in ipairs(counts or BY_SECOND) do
    parts[i] = traces.lines(format, { "" }, (start or START) + i - 1):rep(count)
  end
  return table.concat(parts)
end

describe("an access log", function()
  for name, text in pairs {
    ["the combined format"] = log(COMBINED),
    ["the common format"] = log '::1 - bob [%d/%b/%Y:%H:%M:%S +0000] "-" 400 0',
    ["an offset"] = log(COMBINED:gsub("+0000", "+0530"), nil, START + 19800),
    ["$time_iso8601"] = log "%Y-%m-%dT%H:%M:%S+00:00 10.0.0.1 GET /a 200",
    ["$msec"] = log "#.999 200 0.004",
    ["tabs"] = log "10.0.0.1\t#.001\tGET /a HTTP/2.0\t200",
    ["keys and values"] = log 'ip=10.0.0.1 time="%d/%b/%Y:%H:%M:%S +0000" req="GET /a HTTP/1.1"',
    ["marks of its own between fields"] = log "10.0.0.1\1#.001\1/a\001200",
    ["single quotes"] = log "10.0.0.1 '%d/%b/%Y:%H:%M:%S +0000' 'GET /a HTTP/1.1' 200",
    ["no space before the time"] = log((COMBINED:gsub(" %[", "["))),
    ["the file's name that grep puts first"] = log 'access.log.1:%Y-%m-%dT%H:%M:%S+00:00 "GET /a HTTP/1.1" 200',
    ["a mark after a leading time"] = log "%Y-%m-%dT%H:%M:%S+00:00~10.0.0.1~GET /a HTTP/1.1~200",
    ["an old time in a URL, and marks of its own"] = log("GET /a?t=" .. OLD_LOCAL .. " HTTP/1.1~#.000~200"),
    ["JSON"] = log(JSON),
    ["JSON with $msec"] = log '{ "bytes": 1577836800, "msec": #.5, "status": "200" }',
    ["old times in JSON's strings"] = log(
      ('{"agent":"%s","uri":"/?q=\\"time\\":\\"%s\\"",'):format(OLD_ISO, OLD_ISO) .. JSON:sub(2)
    ),
    ["old times in quotes before its own"] = log(
      ('"GET /?t=%s HTTP/1.1" "x %s y" "%s" '):format(OLD_ISO, OLD_LOCAL, OLD_ISO) .. "#.000 200"
    ),
    ["old times after its own"] = log((COMBINED:gsub("curl/8", "x " .. OLD_LOCAL .. " y"))),
    ["an old time in a bare URL"] = log("GET /a?time=" .. OLD_ISO .. " 200 %Y-%m-%dT%H:%M:%SZ"),
    ["a BOM and CRLF"] = "\239\187\191" .. log(COMBINED .. "\r"),
    ["lines out of order"] = log(COMBINED, { 1, 0, 0, 0, 2 }) .. log(COMBINED, { 1, 0, 0, 1, 1 }),
    ["logs of two formats joined"] = log(COMBINED, { 1, 0, 0, 0, 3 }) .. log(JSON, { 1, 0, 0, 1 }),
  } do
    it("is counted with " .. name, function()
      local read = expect(BY_SECOND, text, SECONDS)
      assert.same({ START, true, 1 }, { read.start, read.dated, #read.notes })
    end)
  end

  it("leaves out junk and a torn last line, and says so", function()
    local junk = '2026/11/11 00:00:01 [error] 7: failed, request: "GET /' .. OLD_LOCAL .. ' HTTP/1.1"\n\n'
    expect(
      BY_SECOND,
      junk .. log(COMBINED) .. "10.0.0.1 - - [11/Nov/2026:00:0",
      SECONDS,
      "(2, the first is line 1)"
    )
    refused("line 7: 9 of 15 lines have no time", log(COMBINED) .. ("junk\n"):rep(9))
  end)

  it("reads a quiet hour as no traffic", function()
    local read = assert(trace.parse(log(COMBINED, { 3 }) .. log(COMBINED, { 3 }, START + 7199)))
    assert.same({ 7200, 0, 60 }, { read.duration, read.spans[60].rate, read.step })
    assert.near(6, read.requests, 1e-9)
    assert.matches("no request from 2026-11-11T00:01:00Z to 2026-11-11T01:59:00Z", read.notes[1], 1, true)
  end)

  it("keeps a rush of one second, and counts thin traffic by a longer step", function()
    local counts = {}
    for i = 1, 200 do
      counts[i] = 1
    end
    expect({ 62, 60, 78 }, log(COMBINED, counts, START - 2), nil, "steps of 60 s")
    counts[101] = 400
    local read = assert(trace.parse(log(COMBINED, counts)))
    assert.same({ 1, 400, 100 }, { read.step, read.peak, read.peak_offset })
  end)

  it("follows its offsets when the clocks go back, whatever the zone", function()
    local line = '10.0.0.1 - - [25/Oct/2026:%s] "GET / HTTP/1.1" 200 5\n'
    expect(
      { 1, 1 },
      line:format "02:59:59 +0200" .. line:format "02:00:00 +0100",
      traces.in_zone "Asia/Tokyo"
    )
  end)

  it("is not a table of counts that names methods, addresses or statuses", function()
    expect({ 200, 404 }, traces.lines("%Y-%m-%dT%H:%M:%SZ,10.0.0.1,GET /a,@", { 200, 404 }))
    expect(
      { 200, 404 },
      "time,path,n\n" .. traces.lines("%Y-%m-%dT%H:%M:%SZ,GET /a,@", { 200, 404 }, nil, 15)
    )
    expect({ 5, 7 }, "time,request,count\n" .. traces.lines("%Y-%m-%dT%H:%M:%SZ,GET / HTTP/1.1,@", { 5, 7 }))
    refused("more than one reply", log '{"time":"%Y-%m-%dT%H:%M:%SZ","status":200,"count":7}')
  end)

  it("can be named as one, and counts requests whatever --per says", function()
    refused("pass --format log", log "%Y-%m-%dT%H:%M:%SZ")
    expect(BY_SECOND, log "%Y-%m-%dT%H:%M:%SZ", { format = "log", step = 1, per = 60 }, "were not applied")
    refused("no line has a $time_local", "a\nb\n", { format = "log" })
  end)

  it("says what to do with a compressed file", function()
    local packed = process.check { "gzip", "-c", process.file("access.log", log(COMBINED)) }
    refused("compressed; run `zcat -f FILE... | cistern simulate ... --trace -`", packed)
    refused("line 7: a compressed file starts here", log(COMBINED) .. packed)
  end)

  it("refuses more steps than it can hold", function()
    refused("more than 100000 steps of 1 s", log(COMBINED) .. log(COMBINED, { 1 }, START + 200000), SECONDS)
  end)

  it("holds no more in memory for a longer log, from standard input", function()
    local script = [[
      local lines, time, most = LINES, 1794355200, 0
      io.stdin = { read = function()
        collectgarbage()
        most = math.max(most, collectgarbage "count")
        local block = {}
        for i = 1, math.min(lines, 20000) do
          block[i], time, lines = ("%d.000 GET /a 200\n"):format(time), time + 1, lines - 1
        end
        return block[1] and table.concat(block)
      end }
      local read = assert(require("cistern.trace").read "-")
      print(("%.0f %d %.0f"):format(read.requests, read.duration, most))]]
    local function run(lines)
      local command = process.lua { "-e", "LINES = " .. lines, "-e", script }
      local requests, duration, kilobytes = process.check(command):match "(%d+) (%d+) (%d+)"
      assert.same({ lines, lines }, { tonumber(requests), tonumber(duration) })
      return tonumber(kilobytes)
    end
    assert.is_true(run(260000) < run(110000) * 1.2)
  end)

  it("is known as one though it begins with a busy second on the hour", function()
    for _, format in ipairs { "/a|#.250|200|10.0.0.1", "%Y-%m-%dT%H:%M:%S+00:00,10.0.0.1,GET,/a,200" } do
      for _, counts in ipairs { { 5 }, { 300, 300, 300 }, { 20000, 10 } } do
        local read, total = assert(trace.parse(log(format, counts))), 0
        for _, count in ipairs(counts) do
          total = total + count
        end
        assert.near(total, read.requests, 1e-6)
      end
    end
  end)

  it("is not what a table is taken for that has hundreds of series and no header", function()
    local rows = {}
    for row = 0, 899 do
      local stamp = os.date("!%Y-%m-%dT%H:%M:%S+00:00", START + math.floor(row / 300) * 60)
      rows[row + 1] = ("%s,GET,/item/%d,7\n"):format(stamp, row % 300)
    end
    local text = table.concat(rows)
    assert.same({ trace.parse(text, { format = "csv" }) }, { trace.parse(text) })
  end)

  it("is read as a real nginx writes it", function()
    local formats = {
      iso = [['"$request" "$http_user_agent" $status $time_iso8601']],
      msec = [['$request_uri|$msec|$status|$remote_addr']],
      json = [[escape=json '{"agent":"$http_user_agent","time_local":"$time_local","request":"$request"}']],
    }
    local declared, logs = "", "access_log combined.log combined;"
    for name, format in pairs(formats) do
      declared = ("%s log_format %s %s;"):format(declared, name, format)
      logs = ("%s access_log %s.log %s;"):format(logs, name, name)
    end
    local server = nginx.start { http = declared, server = "location /a { " .. logs .. " return 204; }" }
    local before = os.time()
    for _ = 1, 5 do
      local agent = ('" %s "time_local":"%s" %s'):format(OLD_LOCAL, OLD_LOCAL:sub(2, -2), OLD_ISO)
      http.request { url = server.url .. "/a?t=" .. OLD_ISO, headers = { ["User-Agent"] = agent } }
    end
    server:stop()
    for _, name in ipairs { "combined", "iso", "msec", "json" } do
      local text = files.read(("%s/%s.log"):format(server.prefix, name))
      local read = assert(trace.parse(text))
      assert.near(5, read.requests, 1e-9)
      assert(read.start >= before - 1 and read.start <= os.time() + 1, text)
    end
  end)
end)
