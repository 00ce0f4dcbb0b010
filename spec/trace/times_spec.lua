local process = require "spec.support.process"
local traces = require "spec.support.traces"
local zones = require "cistern.base.zone"

local START, expect, lines, refused = traces.START, traces.expect, traces.lines, traces.refused

describe("a compact date", function()
  for format, step in pairs {
    ["%Y%m%d,@"] = 86400,
    ["%Y%m%d.0,@"] = 86400,
    ["%Y%m%d%H,@"] = 3600,
    ["%Y%m%d%H%M,@"] = 300,
    ["%Y%m%d%H%M%S,@"] = 5,
    ["%Y%m%d_%H%M,@"] = 60,
    ["%Y-%m-%d %H,@"] = 3600,
    ["%Y%m%d,%H:%M,@"] = 60,
  } do
    it("is read from " .. format, function()
      local read = expect({ 5, 7, 9 }, lines(format, { 5, 7, 9 }, START - step, step))
      assert.same({ START - step, step }, { read.start, read.step })
    end)
  end

  it("may leave its hour and minute to other columns", function()
    assert.equal(3600, expect({ 5, 7 }, "Date,Hour,Views\n20261110,23,5\n20261111,0,7\n").step)
    assert.equal(START, expect({ 5, 7 }, "Date,Hour,Minute,n\n2026-11-11,0,0,5\n2026-11-11,0,5,7\n").start)
  end)

  it("is told from Unix time by its column, with a note", function()
    local hours = "2026111100,5\n2026111101,7\n"
    expect({ 5, 7 }, hours, nil, "'2026111100' was read as 2026-11-11 00:00")
    assert.same({}, expect({ 5, 7 }, "YYYYMMDDHH,n\n" .. hours).notes)
    assert.equal(2026111100, expect({ 5, 7 }, "epoch,n\n" .. hours).start)
    assert.equal(60, expect({ 5, 7, 9 }, lines("#,@", { 5, 7, 9 }, 2026111100), nil, "as Unix time").step)
    refused("line 4: '2026111133' is not a date and an hour", hours .. "2026111102,1\n2026111133,1\n")
  end)

  it("are not taken for Unix time if they may have a short year", function()
    local minutes = lines("%y%m%d%H%M,@", { 5, 7, 9 })
    refused("line 2: '2611110000' may be a date with a short year", "time,n\n" .. minutes)
    assert.equal(2611110000, expect({ 5, 7, 9 }, "epoch,n\n" .. minutes).start)
  end)
end)

describe("a date that can be read in two ways", function()
  it("has a note of the way that the rows suggest", function()
    expect({ 5, 7 }, "01/02/2026,5\n02/02/2026,7\n", nil, "'01/02/2026' was read as 2026-02-01")
    expect({ 5, 7 }, "26/11/13 23:59,5\n26/11/14 00:00,7\n", nil, "was read as 2026-11-13 23:59")
    expect({ 5, 7 }, "26/11/13 10:00,5\n26/11/13 10:01,7\n", nil, "--date-order")
  end)
end)

describe("local times across a change of the clocks", function()
  local BERLIN, zone = traces.in_zone "Europe/Berlin", assert(zones.find "Europe/Berlin")
  local FORWARD, BACK = 1774746000, 1792890000 -- 01:00 UTC on 29 March and 25 October 2026

  -- Rows a quarter of an hour apart, from `first` to `last` of them after the change. Each counts its position.
  local function night(change, first, last, format)
    local rows, counts = {}, {}
    for i = 1, last - first + 1 do
      counts[i] = i
      rows[i] = lines(format or "%Y-%m-%d %H:%M,@", { i }, zone:to_wall(change + (first + i - 1) * 900))
    end
    return rows, counts, change + first * 900
  end

  local function each_order(rows, check)
    check(table.concat(rows))
    local reversed = {}
    for i, row in ipairs(rows) do
      reversed[#rows + 1 - i] = row
    end
    check(table.concat(reversed))
  end

  for _, format in ipairs { "%Y-%m-%d %H:%M,@", "  @ [%d/%b/%Y:%H:%M" } do
    it("are placed by the zone, as '" .. format .. "'", function()
      for _, case in ipairs {
        { FORWARD, -6, 6 },
        { BACK, -6, 6 },
        { BACK, -2, 6 },
        { BACK, -6, 1 },
        { BACK, 1, 9 },
      } do
        local rows, counts, start = night(case[1], case[2], case[3], format)
        each_order(rows, function(text)
          assert.equal(start, expect(counts, text, BERLIN).start)
        end)
      end
    end)

    it("ask for the zone, as '" .. format .. "'", function()
      for _, change in ipairs { FORWARD, BACK } do
        refused("pass --timezone", table.concat((night(change, -6, 6, format))))
      end
    end)
  end

  it("are placed when the rows were sorted by their text, or are hours", function()
    local rows, counts = night(BACK, -5, 3)
    table.sort(rows)
    expect(counts, table.concat(rows), BERLIN)
    expect({ 1, 2, 3, 4 }, "2026102501,1\n2026102502,2\n2026102502,3\n2026102503,4\n", BERLIN)
  end)

  it("are placed for each series", function()
    local a, b = night(BACK, -5, 3, "a,%Y-%m-%d %H:%M,@"), night(BACK, -5, 3, "b,%Y-%m-%d %H:%M,@0")
    expect({ 11, 22, 33, 44, 55, 66, 77, 88, 99 }, table.concat(a) .. table.concat(b), BERLIN)
  end)

  it("share an hour that uniq has merged", function()
    local text = "4 [25/Oct/2026:01\n10 [25/Oct/2026:02\n6 [25/Oct/2026:03\n"
    expect({ 4, 5, 5, 6 }, text, BERLIN, "shared equally")
  end)

  it("may have an empty row for the hour that was skipped, but no traffic in it", function()
    expect({ 1, 3 }, "2026032901,1\n2026032902,0\n2026032903,3\n", BERLIN)
    refused(
      "line 2: the clocks skipped 2026-03-29 02:00",
      "2026032901,1\n2026032902,2\n2026032903,3\n",
      BERLIN
    )
  end)

  it("need no zone if the rows name theirs", function()
    local read = expect({ 5, 7 }, "2026-10-25 02:59 CEST,5\n2026-10-25 02:00 CET,7\n")
    assert.same({ BACK - 60, 60 }, { read.start, read.step })
    assert.same(
      read,
      expect({ 5, 7 }, "time,offset,n\n2026-10-25 02:59,+02:00,5\n2026-10-25 02:00,+01:00,7\n")
    )
  end)

  it("take the zone from the command line, where UTC says that the clocks did not change", function()
    local policy = process.file("policy.lua", "return function() end")
    local path = process.file("night.csv", table.concat((night(FORWARD, -6, 5))))
    local function simulate(...)
      return process.run(
        process.lua { "lua/bin/cistern", "simulate", policy, "--trace", path, "--json", ... }
      )
    end
    assert.matches("pass --timezone", simulate().errors, 1, true)
    assert.equal(
      3 * 3600,
      require("cjson").decode(simulate("--timezone=Europe/Berlin").output).trace.duration
    )
    assert.equal(4 * 3600, require("cjson").decode(simulate("--timezone=UTC").output).trace.duration)
  end)
end)
