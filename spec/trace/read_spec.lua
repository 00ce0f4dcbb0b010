local process = require "spec.support.process"
local trace = require "cistern.trace"

local START = 1794355200 -- 2026-11-11 00:00:00 UTC
local COUNTS = { 600, 1234.5, 30, 12000 }

-- `time` is an os.date format or a function of Unix time; `row` places the time and the count.
local function rows(time, row, counts, start)
  local lines = {}
  for i, count in ipairs(counts or COUNTS) do
    local at = (start or START) + (i - 1) * 60
    local text = type(time) == "function" and time(at) or os.date("!" .. time, at)
    lines[i] = (row or "%s,%s"):format(text, count) .. "\n"
  end
  return table.concat(lines)
end

local ISO = "%Y-%m-%d %H:%M:%S"
local CLEAN = "time,count\n" .. rows(ISO)

local function rates(text, options)
  local list = {}
  for i, span in ipairs(assert(trace.parse(text, options)).spans) do
    list[i] = span.rate
  end
  return list
end

local function epoch(factor)
  return function(at)
    return ("%.0f"):format(at * factor)
  end
end

local function shifted(format, hours)
  return function(at)
    return os.date("!" .. format, at + hours * 3600)
  end
end

local function reversed(text)
  local lines = {}
  for line in text:gmatch "[^\n]*\n" do
    table.insert(lines, 1, line)
  end
  return table.concat(lines)
end

describe("a trace", function()
  it("has a rate for each row", function()
    local read = assert(trace.parse(CLEAN))
    assert.same(
      { START, 60, 240, 13864.5, 200 },
      { read.start, read.step, read.duration, read.requests, read.peak }
    )
    assert.same({ offset = 120, duration = 60, rate = 0.5 }, read.spans[3])
    assert.equal(180, read.peak_offset)
  end)

  for name, text in pairs {
    ["no header"] = rows(ISO),
    ["a BOM and CRLF"] = "\239\187\191" .. CLEAN:gsub("\n", "\r\n"),
    ["a BOM and no header"] = "\239\187\191" .. rows(ISO),
    ["no last newline"] = CLEAN:sub(1, -2),
    ["tabs"] = CLEAN:gsub(",", "\t"),
    ["quotes"] = '"Time","sum(count(""x"", y))"\n' .. rows(ISO, '"%s","%s"'),
    ["semicolons and decimal commas"] = "Zeit;Anfragen\n" .. rows(ISO, "%s;%s"):gsub("%.", ","),
    ["quoted decimal commas"] = "t,n\n" .. rows(ISO, '%s,"%s"'):gsub("%.", ","),
    ["thousands separators"] = rows(ISO, '%s,"%s"', { "600", "1,234.5", "30", "12,000" }),
    ["German thousands"] = rows(ISO, "%s;%s", { "600", "1.234,5", "30", "12.000" }),
    ["French thousands"] = rows(ISO, "%s;%s", { "600", "1\194\160234,5", "30", "12 000" }),
    ["suffixes and exponents"] = rows(ISO, nil, { "6e2", "1.2345 K", "30", "1.2E+04" }),
    ["a title, blank rows and a total"] = "Requests; shop, 2026\n\n"
      .. CLEAN:gsub("\n", "\n,\n")
      .. "Total,13864.5\n",
    ["a date as its title"] = "2026-11-12\n" .. CLEAN,
    ["an export date above it"] = "Exported,2026-11-12 09:00\n" .. CLEAN,
    ["a quote in its title"] = '"Big day" traffic, 27" screen\n' .. CLEAN,
    ["CloudWatch's header"] = "Id,m1\nStatusCode,Complete\nMessages,\nLabel,Requests\n"
      .. rows "%Y/%m/%d %H:%M:%S",
    ["a repeated header"] = CLEAN:gsub("30\n", "30\ntime,count\n"),
    ["the newest row first"] = "time,count\n" .. reversed(rows(ISO)),
    ["the count first"] = CLEAN:gsub("([^\n,]*),([^\n]*)", "%2,%1"),
    ["a column of text"] = "series,time,count\n" .. rows(ISO, "web,%s,%s"),
    ["the date and the time apart"] = "date,time,count\n" .. rows "%Y-%m-%d,%H:%M",
    ["RFC 3339 times"] = rows "%Y-%m-%dT%H:%M:%S.000Z",
    ["compact times"] = rows "%Y%m%dT%H%M%SZ",
    ["an offset"] = rows(shifted("%Y-%m-%dT%H:%M:%S+08:00", 8)),
    ["a negative offset"] = rows(shifted("%a %b %d %Y %H:%M:%S GMT-0500 (EST)", -5)),
    ["epoch seconds"] = rows(epoch(1)),
    ["epoch milliseconds"] = "t,n\n" .. rows(epoch(1000)),
    ["a spreadsheet's day numbers"] = rows(function(at)
      return ("%.7f"):format(at / 86400 + 25569)
    end),
    ["twelve-hour times"] = rows "%m/%d/%Y %I:%M:%S %p",
    ["dotted dates"] = rows("%d.%m.%y %H:%M", "%s;%s"),
    ["month names"] = rows("%b %d, %Y %H:%M", '"%s",%s'),
    ["Chinese dates"] = rows "%Y年%m月%d日 %H:%M",
  } do
    it("is the same with " .. name, function()
      assert.same(assert(trace.parse(CLEAN)), assert(trace.parse(text)))
    end)
  end

  it("takes rates from an option or from the cells' unit", function()
    assert.same({ 5, 7 }, rates(rows(ISO, nil, { 5, 7 }), { per = 1 }))
    assert.same({ 5, 1200 }, rates(rows(ISO, nil, { "5 req/s", "1.2K req/s" })))
  end)

  it("picks one of several columns by header or number", function()
    local text = "time,errors,Requests\n" .. rows(ISO, "%s,6,%s", { 60, 120 })
    assert.same({ 1, 2 }, rates(text, { column = "requests" }))
    assert.same({ 0.1, 0.1 }, rates(text, { column = "2" }))
  end)

  it("interpolates a short gap and says so, or reads it as no traffic", function()
    local with_hole = rows(ISO, nil, { 60, 120, "", 240, 300 })
    for _, text in ipairs { with_hole, (with_hole:gsub("[^\n]*,\n", "")) } do
      assert.same({ 1, 2, 3, 4, 5 }, rates(text))
      assert.matches("interpolated %(1, the first after line 2%)", trace.parse(text).notes[1])
      assert.same({ 1, 2, 0, 4, 5 }, rates(text, { gaps = "zero" }))
    end
  end)

  it("says when it leaves out empty rows at an end", function()
    assert.matches("before line 2", trace.parse(rows(ISO, nil, { "null", 1, 2 })).notes[1])
  end)

  it("tells day from month when the rows cross midnight, or by an option", function()
    local eve = 1770076740 -- 2026-02-02 23:59
    assert.equal(eve, trace.parse(rows("%d/%m/%Y %H:%M", nil, nil, eve)).start)
    assert.equal(eve, trace.parse(rows("%m/%d/%Y %H:%M", nil, nil, eve)).start)
    assert.equal(
      eve + 60,
      trace.parse(rows("%m/%d/%Y %H:%M", nil, nil, eve + 60), { date_order = "mdy" }).start
    )
  end)

  it("follows times of day across midnight", function()
    local read = assert(trace.parse(rows("%H:%M", nil, nil, START - 120)))
    assert.same({ false, 86280, 240 }, { read.dated, read.start, read.duration })
  end)

  it("reads times from the start, in the header's unit", function()
    local day = { "time,count" }
    for second = 0, 86399, 600 do
      day[#day + 1] = second .. ",1200"
    end
    local read = assert(trace.parse(table.concat(day, "\n")))
    assert.same({ false, 86400, 2 }, { read.dated, read.duration, read.peak })
    assert.same({ 1, 3 }, rates "Elapsed (minutes),count\n0,60\n1,180")
  end)

  it("places only times without a zone in the given one", function()
    local options = {
      to_utc = function(wall)
        return wall - 3600
      end,
    }
    assert.equal(START - 3600, trace.parse(CLEAN, options).start)
    assert.equal(START, trace.parse(rows "%Y-%m-%dT%H:%MZ", options).start)
  end)

  for _, case in ipairs {
    { "", "line 1: the file is empty" },
    { "t\0i\0m\0e\0", "line 1: this is not UTF-8" },
    { "time,count\n", "line 1: no time in 'time,count'" },
    { rows(ISO, nil, { 5 }), "line 1: a trace needs at least two rows" },
    { rows(ISO, "%s"), "line 1: found a time, but no column of counts" },
    { CLEAN:gsub("30\n", "lots\n"), "line 4: the count 'lots' is not a number" },
    { CLEAN:gsub("30\n", "-30\n"), "line 4: the count '-30' is negative" },
    { CLEAN:gsub("30\n", '"30\n'), "line 4: a quote is opened and never closed" },
    { CLEAN:gsub("11 00:00", "31 00:00"), "line 2: cannot read the time '2026-11-31 00:00:00'" },
    { CLEAN:gsub("00:03:00", "00:63:00"), "line 5: cannot read the time" },
    { CLEAN:gsub("00:02:00", "00:02:00 CST"), "line 4: cannot read the time" },
    { CLEAN:gsub("00:02:00", "00:01:00"), "line 4: the same time as line 3" },
    { CLEAN:gsub("00:03:00", "01:03:00"), "line 5: 60 rows are missing between this one and line 4" },
    { CLEAN:gsub("%.", ","), "line 3: more cells than the header has" },
    { "t,a,b\n" .. rows(ISO, "%s,7,%s"), "line 2: several columns hold numbers (2 'a', 3 'b')" },
    { rows(ISO, "%s;%s", { "1,234", "2,345" }), "line 1: '1,234' may hold a decimal mark or a thousands" },
    { rows(ISO, "%s;%s", { "1,5", "2.5" }), "line 2: the count '2.5' is not a number with ','" },
    {
      rows("%d/%m/%Y %H:%M", nil, nil, START - 86400),
      "line 1: '10/11/2026 00:00' may have the day or the month",
    },
    { "a,b\n5,1\n3,1\n", "line 2: no time in '5,1'" },
    { ("x,"):rep(2000), "line 1: more than 1024 columns" },
  } do
    it("is refused with: " .. case[#case], function()
      local read, message = trace.parse(case[1])
      assert.is_nil(read)
      assert.matches(case[#case], message, 1, true)
    end)
  end

  it("names a file that cannot be read", function()
    assert.matches("cannot read the trace no.csv: No such file", select(2, trace.read "no.csv"))
    assert.matches("Is a directory", select(2, trace.read(process.directory "trace")))
  end)

  it("gives a sound trace or a line number, whatever happens to the file", function()
    local seeds = {
      CLEAN,
      "Title\n" .. rows("%d.%m.%Y %H:%M", '%s;"%s"'),
      rows(epoch(1000), "%s\t%s"),
      rows "%I:%M %p",
      "t,n\n0,5\n60,7\n120,1",
    }
    local pieces =
      { ",", ";", "\t", '"', "\n", "\r", ".", "-", ":", " ", "0", "9", "e9", "99999999999", "%", "\255", "" }
    local state = 1
    local function random(n)
      state = state * 16807 % 2147483647
      return state % n + 1
    end
    local accepted = 0
    for _ = 1, tonumber(os.getenv "FUZZ_ROUNDS" or 2000) do
      local text = seeds[random(#seeds)]
      for _ = 1, random(4) do
        local at = random(#text)
        text = text:sub(1, at - 1) .. pieces[random(#pieces)] .. text:sub(at + random(3) - 1)
      end
      local ok, read, message = pcall(trace.parse, text)
      assert(ok, text .. tostring(read))
      if read then
        accepted = accepted + 1
        assert(read.duration > 0 and read.requests >= 0 and read.requests < math.huge, text)
      else
        assert(message:find "^line %d+: ", message)
      end
    end
    assert.is_true(accepted > 50)
  end)
end)
